"""Traverses a declared type: for its schema fingerprint, and for the classes that it contains."""

import hashlib
import re
import sys
from collections.abc import Generator
from enum import Enum
from typing import Any, ForwardRef, Literal, get_args, get_origin, get_type_hints

from keyrail.serialization.inspection import get_unpatched_class, is_pydantic_model
from keyrail.signals import reraise_if_signalled

if sys.version_info >= (3, 14):
    import annotationlib

# Each level of nesting escapes the quotes of the next, which doubles their length. A description
# longer than this is replaced by its digest.
_MAX_DESCRIPTION_LENGTH = 2**18

_Description = Generator[Any, str, str]
"""Yields each nested type, receives its description, and returns its own."""


def compute_fingerprint(*parts: object) -> bytes:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:8]


class TypeGraph:
    """The types that are reachable from the roots passed to `describe`."""

    def __init__(self) -> None:
        self.classes: set[type] = set()
        self.unresolved_names: set[str] = set()
        """Names in annotations that cannot be evaluated, as when imported under TYPE_CHECKING."""
        self._field_types: dict[type, dict[str, Any]] = {}

    def describe(self, root: object, visited_types: set[Any] | None = None) -> str:
        """Return text that changes when a field of any type within `root` changes.

        Classes in `visited` are described by name alone, and each class is added to it. Stored
        entries hold a fingerprint of this text, so any change to its format makes them misses.
        """
        visited_types = set() if visited_types is None else visited_types
        # An explicit stack, because a chain of classes can be longer than the recursion limit.
        stack = [self._describe_type(root, visited_types)]
        description: Any = None
        while stack:
            try:
                stack.append(self._describe_type(stack[-1].send(description), visited_types))
                description = None
            except StopIteration as stop:
                stack.pop()
                description = stop.value
                if stack and len(description) > _MAX_DESCRIPTION_LENGTH:
                    description = compute_fingerprint(description).hex()
        return str(description)

    def describe_fields(self, cls: type) -> str:
        """Describe the fields of `cls` without the fields of their types."""
        if issubclass(cls, Enum):
            return _describe_enum(cls)
        # Not memoized, because a function can return a new class with every call.
        field_types = (self._field_types.get(cls) or _read_field_types(cls)).items()
        return str([(name, _describe_by_name(field_type)) for name, field_type in field_types])

    def _get_field_types(self, cls: type) -> dict[str, Any]:
        if (field_types := self._field_types.get(cls)) is None:
            field_types = self._field_types[cls] = _read_field_types(cls)
        return field_types

    def _describe_type(self, node: Any, visited_types: set[Any]) -> _Description:
        if (origin := get_origin(node)) is not None:
            name = (yield origin).replace("UnionType", "Union")
            arguments = []
            for argument in get_args(node):
                is_text = origin is Literal and type(argument) is str
                arguments.append(repr(argument) if is_text else (yield argument))
            return f"{name}[{','.join(arguments)}]"
        if isinstance(node, type):
            return (yield from self._describe_class(get_unpatched_class(node), visited_types))
        if isinstance(node, Enum):
            self.classes.add(type(node))
        elif isinstance(node, str | ForwardRef):
            text = node if isinstance(node, str) else node.__forward_arg__
            self.unresolved_names.update(re.findall(r"\w+", text))
        if isinstance(node, str | int | bytes | None):
            return repr(node)
        if (target := _get_alias_target(node)) is None:
            return str(getattr(node, "__name__", type(node).__name__))
        if node in visited_types:
            return ""
        visited_types.add(node)
        return (yield target)

    def _describe_class(self, cls: type, visited_types: set[Any]) -> _Description:
        self.classes.add(cls)
        if issubclass(cls, Enum):
            return _describe_enum(cls)
        if cls in visited_types:
            return cls.__name__
        visited_types.add(cls)
        fields = []
        for name, field_type in self._get_field_types(cls).items():
            fields.append((name, (yield field_type)))
        return f"{cls.__name__}{fields}"


def _describe_enum(cls: type[Enum]) -> str:
    return f"{cls.__name__}{[(member.name, _describe_by_name(member.value)) for member in cls]}"


def _describe_by_name(value: Any) -> str:
    if (origin := get_origin(value)) is not None:
        name = _describe_by_name(origin).replace("UnionType", "Union")
        return f"{name}[{','.join(map(_describe_by_name, get_args(value)))}]"
    if isinstance(value, type):
        value = get_unpatched_class(value)
    if isinstance(value, str | int | bytes | None):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))


def _get_alias_target(node: object) -> object:
    """Return the target type if `node` is a type alias or a NewType, and otherwise None."""
    try:
        return getattr(node, "__value__", None) or getattr(node, "__supertype__", None)
    except NameError as error:  # a `type` statement is evaluated lazily
        return error.name


def _read_field_types(cls: Any) -> dict[str, Any]:
    if is_pydantic_model(cls):
        _resolve_forward_references(cls)
        return {name: field.annotation for name, field in cls.model_fields.items()}
    try:
        hints = get_type_hints(cls)
    except Exception as error:  # an annotation can be any expression
        reraise_if_signalled(error)
        hints = {}
        for base in reversed(cls.__mro__):
            hints.update(_read_unevaluated_annotations(base))
    return dict.fromkeys(cls._fields) | hints if hasattr(cls, "_make") else hints


def _resolve_forward_references(model: Any) -> None:
    """Resolve the forward references of a Pydantic model before it is fingerprinted.

    Pydantic otherwise resolves them on first use, which would change the fingerprint.
    """
    # The first attribute, which is newer, skips a model that only has `defer_build` set.
    if not getattr(model, "__pydantic_fields_complete__", model.__pydantic_complete__):
        try:
            model.model_rebuild(raise_errors=False)
        except Exception as error:  # as when the referenced module is still being imported
            reraise_if_signalled(error)


def _read_unevaluated_annotations(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        return annotationlib.get_annotations(cls, format=annotationlib.Format.STRING)
    return dict(getattr(cls, "__annotations__", {}))
