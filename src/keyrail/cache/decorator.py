"""The decorator that `Cache.cached` returns, and its static types."""

import inspect
from collections.abc import Callable, Coroutine
from functools import partial, update_wrapper
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from keyrail.cache.cached_function import (
    CachedFunction,
    FunctionDefinition,
    MaybeAsyncCachedFunction,
    get_defining_class_name,
)
from keyrail.cache.keys.annotations import get_signature
from keyrail.cache.keys.scheme import has_receiver
from keyrail.cache.methods import CachedClassMethod, CachedMethod
from keyrail.cache.outcomes import FetchResult, Stats, WriteResult
from keyrail.cache.registry import RegionRegistry
from keyrail.commands.base.durations import Duration
from keyrail.errors import ArgumentError

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
W_co = TypeVar("W_co", covariant=True)
F_co = TypeVar("F_co", covariant=True)
V_contra = TypeVar("V_contra", contravariant=True)
S = TypeVar("S")


class Cached(Protocol[P, V_contra, R_co, F_co, W_co]):
    """A cached function. When it is async, every method except `stats` is awaited too."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def invalidate(self, *args: P.args, **kwargs: P.kwargs) -> W_co:
        """Invalidate the entries of every call whose arguments equal `args` and `kwargs`.

        No call that starts afterwards returns a value that was loaded before. Raises keyrail.Error
        if the server does not confirm the invalidation.
        """

    def clear(self) -> W_co:
        """Invalidate the entries of all calls with one write."""

    def peek(self, *args: P.args, **kwargs: P.kwargs) -> F_co:
        """Return what is cached for the call, with its status, without loading anything."""

    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Call the function now, and store and return its result."""

    @overload
    def put(self, value: V_contra, /, *args: P.args, **kwargs: P.kwargs) -> W_co:
        """Store `value` as the result of the call. The keyword `ttl` overrides its lifetime."""

    @overload
    def put(self, value: V_contra, /, *args: Any, ttl: Duration, **kwargs: Any) -> W_co: ...

    def stats(self) -> Stats:
        """Return a snapshot of this process's counters for the function."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Cached[Concatenate[S, Q], V_contra, R_co, F_co, W_co]", instance: S, owner: type, /
    ) -> "Cached[Q, V_contra, R_co, F_co, W_co]": ...


class Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]  # an async function takes the first
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Cached[
        P,
        R,
        Coroutine[Any, Any, R],
        Coroutine[Any, Any, FetchResult[R | None]],
        Coroutine[Any, Any, WriteResult],
    ]: ...
    @overload
    def __call__(
        self, function: Callable[P, R], /
    ) -> Cached[P, R, R, FetchResult[R | None], WriteResult]: ...


def decorate_function(
    registry: RegionRegistry, create_definition: Callable[[Any], FunctionDefinition], function: Any
) -> Any:
    """Return a caching wrapper of `function`, with its region in `registry`.

    `function` may be a function, a method, a `classmethod` or a `staticmethod`.
    """
    if isinstance(function, classmethod | staticmethod):
        wrapper = _create_wrapper(registry, create_definition(function.__func__))
        return (
            CachedClassMethod(wrapper)
            if isinstance(function, classmethod)
            else staticmethod(wrapper)
        )
    wrapper = _create_wrapper(registry, create_definition(function))
    is_in_class_body = get_defining_class_name(function) and not inspect.ismethod(function)
    is_method = is_in_class_body or has_receiver(get_signature(function))
    return CachedMethod(wrapper) if is_method else wrapper


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _create_wrapper(registry: RegionRegistry, definition: FunctionDefinition) -> Any:
    function = definition.function
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ArgumentError(
            f"a generator function cannot be cached: return a list from {definition.name} instead"
        )
    wraps_async = not definition.is_async and is_async(inspect.unwrap(function, stop=is_async))
    state = (MaybeAsyncCachedFunction if wraps_async else CachedFunction)(registry, definition)
    wrapper = update_wrapper(state.create_wrapper(), function)
    for method in (
        state.invalidate,
        state.clear,
        state.peek,
        state.refresh,
        state.put,
        state.stats,
    ):
        setattr(wrapper, method.__name__, update_wrapper(partial(method), method))
    vars(wrapper).update(_cached_function=state, _get_targets=state.get_targets)
    return wrapper
