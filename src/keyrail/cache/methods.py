"""Cached methods, which bind `invalidate`, `peek`, `refresh` and `put` to the instance too.

A plain function cannot do that, because a bound method reads attributes from the unbound function.
So a cached method is a descriptor. It and its bound form forward every attribute, `__class__`
included, to a real function and a real method. `inspect`, `unittest.mock`, `pickle` and `weakref`
therefore treat them as a function and a method.
"""

from functools import partial
from types import MethodType
from typing import Any

_get_own_attribute = object.__getattribute__
_set_own_attribute = object.__setattr__


class _ForwardingProxy:
    __slots__ = ("__weakref__", "_target")

    def __init__(self, target: Any) -> None:
        _set_own_attribute(self, "_target", target)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _get_own_attribute(self, "_target")(*args, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_get_own_attribute(self, "_target"), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_get_own_attribute(self, "_target"), name)

    def __dir__(self) -> list[str]:
        return dir(_get_own_attribute(self, "_target"))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _ForwardingProxy):
            other = _get_own_attribute(other, "_target")
        return bool(_get_own_attribute(self, "_target") == other)

    def __hash__(self) -> int:
        return hash(_get_own_attribute(self, "_target"))

    def __repr__(self) -> str:
        return repr(_get_own_attribute(self, "_target"))


class CachedMethod(_ForwardingProxy):
    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = _get_own_attribute(self, "_target")
        return function if instance is None else BoundCachedMethod(function, instance)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__get__", "__reduce_ex__"):
            return _get_own_attribute(self, name)
        return getattr(_get_own_attribute(self, "_target"), name)

    def __reduce_ex__(self, protocol: object) -> str:
        """Pickle by name. Under `staticmethod`, the name refers to this object."""
        return str(self.__qualname__)


class BoundCachedMethod(_ForwardingProxy):
    __slots__ = ()

    def __init__(self, function: Any, instance: object) -> None:
        """Bind `function` to `instance`. `weakref.WeakMethod` requires `MethodType`'s signature."""
        _set_own_attribute(self, "_target", MethodType(function, instance))

    def __getattribute__(self, name: str) -> Any:
        method = _get_own_attribute(self, "_target")
        if name == "invalidate":
            return partial(method._cached_function.invalidate_bound, method.__self__)
        if name == "_get_targets":
            return partial(method._cached_function.get_bound_targets, method.__self__)
        if name in ("peek", "refresh"):
            return partial(getattr(method, name), method.__self__)
        if name == "put":
            return partial(_put_bound, method)
        return getattr(method, name)


def _put_bound(method: Any, value: object, /, *args: Any, **kwargs: Any) -> Any:
    return method.put(value, method.__self__, *args, **kwargs)


class CachedClassMethod(classmethod):  # type: ignore[type-arg]  # not generic at run time
    """A `classmethod` that binds `invalidate` too.

    From Python 3.13, `classmethod` no longer calls the `__get__` of the object that it wraps.
    """

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return BoundCachedMethod(self.__func__, owner or type(instance))

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedClassMethod, (self.__func__,)
