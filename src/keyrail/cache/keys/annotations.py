"""Infer the type of an argument from its parameter's annotation and default."""

import inspect
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from enum import Enum
from numbers import Number
from types import SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from keyrail.cache.keys.canonical import CANONICAL_TYPES, encode_canonical
from keyrail.cache.keys.encoding import encode_value


def get_signature(function: Any, as_text: bool = False) -> inspect.Signature:
    """Return the signature of `function`, even if its annotations name undefined types.

    Python 3.14 evaluates annotations lazily. There, an undefined name becomes a forward reference,
    and `as_text` returns every annotation as a string.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        annotation_format = Format.STRING if as_text else Format.FORWARDREF
        return inspect.signature(function, annotation_format=annotation_format)
    return inspect.signature(function)


class ParameterType:
    """The declared type of one component of a key. By default, any type."""

    def __init__(self, annotation: object = Any, default: object = None) -> None:
        self._annotation = annotation
        self._default = default
        classes = [get_origin(member) or member for member in _list_union_members(annotation)]
        self.name = " | ".join(sorted(getattr(member, "__name__", "") for member in classes))
        candidates = [type(default)] if annotation is Any else classes
        self._preferred_type: Any = next(filter(_is_equal_to_primitives, candidates), None)
        """If set, equal arguments are canonical in this type, so that those need no anchor."""

    @classmethod
    def resolve(cls, parameter: inspect.Parameter, namespace: dict[str, Any]) -> "ParameterType":
        """Evaluate `parameter`'s annotation in `namespace`. An undefined name means any type."""
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.annotation is not parameter.empty and not is_variadic:
            with suppress(NameError, AttributeError, SyntaxError, TypeError):
                annotated_object = SimpleNamespace(__annotations__={"value": parameter.annotation})
                return cls(get_type_hints(annotated_object, namespace)["value"], parameter.default)
        return cls(Any, parameter.default)

    @property
    def canonical_types(self) -> frozenset[type]:
        """The primitive types whose values all encode as themselves in `encode_canonical`."""
        if self._preferred_type is None:
            return CANONICAL_TYPES
        return frozenset({type(None), bool} if self._preferred_type is bool else {type(None)})

    def encode_canonical(self, value: object) -> object:
        encoded_value = encode_canonical(value)
        if self._preferred_type is not None and type(encoded_value) in (int, str):
            with suppress(ValueError, OverflowError):
                is_enum = issubclass(
                    self._preferred_type, Enum
                )  # calling one would run `_missing_`
                for candidate in (
                    self._preferred_type if is_enum else [self._preferred_type(encoded_value)]
                ):
                    if candidate == encoded_value:
                        return encode_value(candidate)
        return encoded_value

    def accepts(self, value: object) -> bool:
        """Return False only if `value` is known not to match the annotated type."""
        return (
            value is None or value is self._default or _matches_annotation(value, self._annotation)
        )


def _is_equal_to_primitives(candidate: object) -> bool:
    if not isinstance(candidate, type):
        return False
    is_mixed_in_enum = issubclass(candidate, Enum) and issubclass(candidate, int | str)
    return candidate in (bool, float) or is_mixed_in_enum


def _list_union_members(annotation: Any) -> list[Any]:
    while underlying_type := getattr(
        annotation, "__supertype__", getattr(annotation, "__value__", None)
    ):
        annotation = underlying_type  # a NewType or a type alias
    if get_origin(annotation) in (Union, UnionType):
        return [leaf for member in get_args(annotation) for leaf in _list_union_members(member)]
    return [annotation]


def _matches_annotation(value: Any, annotation: object) -> bool:
    try:
        members = _list_union_members(annotation)
    except NameError:  # an alias of a type that only checkers import
        return True
    return any(_matches_member(value, member) for member in members)


def _matches_member(value: Any, annotation: Any) -> bool:
    expected_type, parameters = get_origin(annotation) or annotation, get_args(annotation)
    if expected_type is Literal:
        return any(_matches_member(value, type(literal)) for literal in parameters)
    try:
        if not isinstance(value, expected_type):
            return _can_equal_instance(value, expected_type)
    except TypeError:  # Any, a TypeVar, a Protocol or a TypedDict
        return True
    if len(parameters) == 1 and isinstance(value, Collection) and not isinstance(value, Mapping):
        return all(item is None or _matches_annotation(item, parameters[0]) for item in value)
    return True


def _can_equal_instance(value: object, expected_type: type) -> bool:
    if issubclass(expected_type, Enum):
        return any(member == value for member in expected_type)
    comparable_groups = (Number, str, bytes | bytearray, set | frozenset, tuple, Mapping)
    return any(
        isinstance(value, type_group) and issubclass(expected_type, type_group)
        for type_group in comparable_groups
    )
