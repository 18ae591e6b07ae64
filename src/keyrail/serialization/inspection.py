"""Inspection of classes: their names, their fields, and how they compare and decode."""

import dataclasses
import sys
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from types import FunctionType
from typing import Any, get_args, get_type_hints

import msgspec

_main_module_name: str | None = None


@lru_cache(maxsize=1024)
def get_full_name(definition: Any) -> str:
    """Return the dotted name of a class or function, whether its module is imported or run."""
    module = definition.__module__
    if module in ("__main__", "__mp_main__"):
        namespace = getattr(definition, "__globals__", None) or vars(sys.modules[module])
        module = _main_module_name or _get_import_name(namespace)
    return f"{module}.{definition.__qualname__}"


def get_type_name(value_type: object) -> str:
    """Return the name of a class or of a type such as `list[str]`, for an error message."""
    return value_type.__name__ if isinstance(value_type, type) else str(value_type)


def get_main_module_name() -> str:
    """Return the name that `get_full_name` uses for `__main__`."""
    return _main_module_name or _get_import_name(vars(sys.modules["__main__"]))


def set_main_module_name(name: str) -> None:
    """Set the name of `__main__`, in a worker that receives another process's module by value."""
    global _main_module_name
    if name != _main_module_name:
        _main_module_name = name
        get_full_name.cache_clear()


def _get_import_name(namespace: dict[str, Any]) -> str:
    if spec := namespace.get("__spec__"):
        return str(spec.name)
    path = Path(namespace.get("__file__", "__main__")).absolute()
    packages = takewhile(lambda directory: (directory / "__init__.py").exists(), path.parents)
    return ".".join([*reversed([package.name for package in packages]), path.stem])


def is_class(value: object) -> bool:
    """Return `isinstance(value, type)`, but without evaluating a lazy proxy."""
    return issubclass(type(value), type)


def is_record(cls: Any) -> bool:
    """Return whether `cls` is an enum, named tuple, dataclass, Struct, attrs class or model."""
    if not is_class(cls):
        return False
    return is_named_tuple(cls) or issubclass(cls, Enum) or get_field_names(cls) is not None


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_pydantic_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_extra__")


def uses_pydantic(value_type: Any) -> bool:
    """Return whether `value_type`, a type argument or a dataclass field has a Pydantic schema."""
    pending_types, visited_types = [value_type], set()
    while pending_types:
        node = pending_types.pop()
        if hasattr(node, "__pydantic_core_schema__"):
            return True
        pending_types += get_args(node)
        if isinstance(node, type) and dataclasses.is_dataclass(node) and node not in visited_types:
            visited_types.add(node)
            with suppress(TypeError, NameError):  # msgspec then rejects the class
                pending_types += get_type_hints(node).values()
    return False


def defines_equality(cls: type) -> bool:
    """Return whether `cls` overrides the identity comparison that it inherits from `object`."""
    return any("__eq__" in vars(base) for base in cls.__mro__[:-1])


def computes_state_when_decoded(cls: Any) -> bool:
    """Return whether decoding `cls` from JSON runs a hook, a validator or a default factory."""
    if hasattr(cls, "__post_init__") or hasattr(cls, "__attrs_post_init__"):
        return True
    if any(field.name.startswith("_") for field in getattr(cls, "__attrs_attrs__", ())):
        return True  # msgspec omits these fields
    if (decorators := getattr(cls, "__pydantic_decorators__", None)) is None:
        return False
    fields = getattr(cls, "__pydantic_fields__", None) or getattr(cls, "model_fields", {})
    return bool(
        getattr(cls, "__pydantic_post_init__", None)  # also set by private attributes
        or decorators.field_validators
        or decorators.model_validators
        or any(
            field.exclude
            or getattr(field, "init", None) is False
            or any(hasattr(constraint, "func") for constraint in field.metadata)
            for field in fields.values()
        )
    )


@lru_cache(maxsize=1024)
def get_field_names(cls: Any) -> tuple[str, ...] | None:
    """Return the fields of a dataclass, Struct, attrs class or Pydantic model, or else None."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if issubclass(cls, msgspec.Struct):
        return tuple(cls.__struct_fields__)
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    if is_pydantic_model(cls):
        return tuple(cls.model_fields)
    return None


@lru_cache(maxsize=1024)
def get_cached_property_names(cls: Any) -> frozenset[str]:
    members = {
        name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()
    }
    return frozenset(name for name in members if issubclass(type(members[name]), cached_property))


def get_library_name(cls: type) -> str:
    """Return "package.Class", which identifies a library's class without importing the library."""
    return f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}"


def get_unpatched_class(cls: type) -> Any:
    """Return the standard class for freezegun's replacements of `date` and `datetime`."""
    return cls.__bases__[0] if cls.__module__ == "freezegun.api" else cls


def get_closure_variables(function: object) -> dict[str, object]:
    """Return the closure variables of `function` that are already bound, by name."""
    variables = {}
    if isinstance(function, FunctionType):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):
                variables[name] = cell.cell_contents
    return variables
