"""Copy a value that matches its declared type exactly, without decoding its JSON.

A miss returns what a hit will decode. In general that takes three passes: encode, decode and
compare. For the types here it is known in advance which values JSON restores exactly, so one pass
checks that the value is one of them and builds the same objects that the decoder would.

Annotations are not trusted. The exact type of every element is checked, so a subclass, a tuple in
a list field, an int in a float field, NaN or an additional attribute raises `MismatchError`. The
caller then uses the general path.

The pass is compiled from the declared type, because a function call for each field would be slower
than decoding. For `list[int]` the source is:

    def copy_value(v0):
        if not (type(v0) is list): raise MismatchError
        v1 = []
        for v2 in v0:
            if not (type(v2) is int and v2.bit_length() < 64): raise MismatchError
            v1.append(v2)
        return v1
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC
from decimal import Decimal
from math import inf
from operator import is_
from types import MemberDescriptorType
from typing import Any
from uuid import UUID, SafeUUID

from msgspec import inspect as nodes

from keyrail.serialization.adapters import get_slots
from keyrail.serialization.builtin_types import DATE_TYPES
from keyrail.serialization.inspection import computes_state_when_decoded, get_field_names, is_class
from keyrail.serialization.json_format import create_json_format

_MAX_DEPTH = 16  # Python allows 20 nested blocks. This also rejects recursive types
_MAX_LINES = 2000

# For each immutable type, the values that JSON restores. A node with constraints equals no key.
_JSON_CONDITIONS: list[tuple[nodes.Type, str]] = [
    (nodes.StrType(), "type({0}) is str"),  # the encoder rejects a lone surrogate
    (nodes.IntType(), "type({0}) is int and {0}.bit_length() < 64"),
    (nodes.FloatType(), "type({0}) is float and -inf < {0} < inf"),
    (nodes.BoolType(), "type({0}) is bool"),
    (nodes.NoneType(), "{0} is None"),
]
_SCALAR_CONDITIONS: list[tuple[nodes.Type, str]] = [
    *_JSON_CONDITIONS,
    (nodes.DecimalType(), "type({0}) is Decimal and {0}.is_finite()"),
    (nodes.UUIDType(), "type({0}) is UUID and {0}.is_safe is SafeUUID.unknown"),
    (nodes.DateType(), "type({0}) is date"),
    (
        nodes.DateTimeType(),
        "type({0}) is datetime and not {0}.fold and ({0}.tzinfo is None or {0}.tzinfo is UTC)",
    ),
]


class MismatchError(Exception):
    """The value does not match its declared type exactly."""


class _UnsupportedTypeError(Exception):
    """The declared type contains a type for which no condition is known."""


def compile_copier(value_type: Any) -> Callable[[Any], Any] | None:
    """Return a function that copies a value of `value_type`, or None if the type is unsupported.

    The function raises an exception, usually `MismatchError`, unless msgspec's JSON of `value_type`
    restores the value exactly.
    """
    try:
        return _Compiler().compile_function(nodes.type_info(value_type))
    except (_UnsupportedTypeError, TypeError, NameError, ValueError):  # the others are msgspec's
        return None
    except RecursionError:  # a dataclass field opens no block, so `_MAX_DEPTH` does not limit it
        return None


class _Compiler:
    """Each `_emit_*` method writes the statements that copy the variable `source`.

    It returns the name of the variable that holds the copy.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0
        self._variable_names = map("v{}".format, itertools.count())
        self._scope: dict[str, Any] = {
            **{cls.__name__: cls for cls in (MismatchError, Decimal, UUID, SafeUUID, *DATE_TYPES)},
            "UTC": UTC,
            "inf": inf,
            "new_object": object.__new__,
            "set_attribute": object.__setattr__,
        }

    def compile_function(self, node: nodes.Type) -> Callable[[Any], Any]:
        self._emit_untyped_function()
        source = next(self._variable_names)
        with self._emit_block(f"def copy_value({source}):"):
            self._emit_line(f"return {self._emit_copy(node, source)}")
        exec("\n".join(self._lines), self._scope)
        function: Callable[[Any], Any] = self._scope["copy_value"]
        return function

    def _emit_untyped_function(self) -> None:
        """Define `copy_untyped`, for the lists and dicts within a value whose type is `Any`."""
        with self._emit_block("def copy_untyped(value):"):
            with self._emit_block("if type(value) is list:"):
                self._emit_line(f"return {self._emit_list(nodes.AnyType(), 'value')}")
            self._emit_line(f"return {self._emit_dict(nodes.StrType(), nodes.AnyType(), 'value')}")

    def _emit_copy(self, node: nodes.Type, source: str) -> str:
        if condition := self._get_scalar_condition(node):
            self._emit_check(condition.format(source))
            return source
        match node:
            case nodes.Metadata():
                return self._emit_copy(node.type, source)
            case nodes.AnyType():
                is_scalar = " or ".join(text for _, text in _JSON_CONDITIONS).format(source)
                return self._emit_assignment(f"{source} if {is_scalar} else copy_untyped({source})")
            case nodes.UnionType(types=(item, nodes.NoneType()) | (nodes.NoneType(), item)):
                return self._emit_optional(item, source)
            case nodes.ListType(min_length=None, max_length=None):
                return self._emit_list(node.item_type, source)
            case nodes.VarTupleType(min_length=None, max_length=None):
                items = self._emit_list(node.item_type, source, "tuple")
                return self._emit_assignment(f"tuple({items})")
            case nodes.DictType(min_length=None, max_length=None):
                return self._emit_dict(node.key_type, node.value_type, source)
            case nodes.DataclassType() if _is_plain_dataclass(node):
                return self._emit_dataclass(node, source)
        raise _UnsupportedTypeError

    def _get_scalar_condition(self, node: nodes.Type) -> str | None:
        if isinstance(node, nodes.EnumType) and (json := create_json_format(node.cls)):
            # The scope keeps the members alive, so that no other object can have one of the IDs.
            members = {
                id(member): member for member in node.cls if json.encode_verified_json(member, is_)
            }
            return f"id({{0}}) in {self._bind_constant(members)}"
        if isinstance(node, nodes.LiteralType):
            return f"type({{0}}) is str and {{0}} in {self._bind_constant(frozenset(node.values))}"
        return next((text for scalar, text in _SCALAR_CONDITIONS if scalar == node), None)

    def _emit_optional(self, item_node: nodes.Type, source: str) -> str:
        copy = self._emit_assignment("None")
        with self._emit_block(f"if {source} is not None:"):
            self._emit_line(f"{copy} = {self._emit_copy(item_node, source)}")
        return copy

    def _emit_list(self, item_node: nodes.Type, source: str, class_name: str = "list") -> str:
        self._emit_check(f"type({source}) is {class_name}")
        copy, item = self._emit_assignment("[]"), next(self._variable_names)
        with self._emit_block(f"for {item} in {source}:"):
            self._emit_line(f"{copy}.append({self._emit_copy(item_node, item)})")
        return copy

    def _emit_dict(self, key_node: nodes.Type, item_node: nodes.Type, source: str) -> str:
        if key_node == nodes.AnyType():  # JSON's keys are strings
            key_node = nodes.StrType()
        if key_node not in (nodes.StrType(), nodes.IntType()):
            raise _UnsupportedTypeError
        self._emit_check(f"type({source}) is dict")
        copy = self._emit_assignment("{}")
        key, item = next(self._variable_names), next(self._variable_names)
        with self._emit_block(f"for {key}, {item} in {source}.items():"):
            self._emit_copy(key_node, key)
            self._emit_line(f"{copy}[{key}] = {self._emit_copy(item_node, item)}")
        return copy

    def _emit_dataclass(self, node: nodes.DataclassType, source: str) -> str:
        """Restore the instance as the decoder does, without `__init__` or `__setattr__`."""
        cls: Any = node.cls
        class_name = self._bind_constant(cls)
        self._emit_check(f"type({source}) is {class_name}")
        if cls.__dictoffset__:  # an attribute lookup would not notice a missing field's default
            attributes = self._emit_assignment(f"{source}.__dict__")
            self._emit_check(f"len({attributes}) == {len(node.fields)}")
        copy = self._emit_assignment(f"new_object({class_name})")
        field_nodes = {field.name: field.type for field in node.fields}
        for name in get_field_names(cls) or ():  # the order of the JSON, unlike `node.fields`
            getter = f"{attributes}[{name!r}]" if cls.__dictoffset__ else f"{source}.{name}"
            item = self._emit_copy(field_nodes[name], self._emit_assignment(getter))
            if cls.__setattr__ is object.__setattr__:
                self._emit_line(f"{copy}.{name} = {item}")
            else:
                self._emit_line(f"set_attribute({copy}, {name!r}, {item})")
        return copy

    def _emit_check(self, condition: str) -> None:
        self._emit_line(f"if not ({condition}): raise MismatchError")

    def _emit_assignment(self, expression: str) -> str:
        name = next(self._variable_names)
        self._emit_line(f"{name} = {expression}")
        return name

    @contextmanager
    def _emit_block(self, header: str) -> Iterator[None]:
        self._emit_line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def _emit_line(self, line: str) -> None:
        if self._depth > _MAX_DEPTH or len(self._lines) > _MAX_LINES:
            raise _UnsupportedTypeError
        self._lines.append("    " * self._depth + line)

    def _bind_constant(self, value: object) -> str:
        name = next(self._variable_names)
        self._scope[name] = value
        return name


def _is_plain_dataclass(node: nodes.DataclassType) -> bool:
    """Return whether an instance's whole state is its fields, and accessing them runs no code."""
    cls: Any = node.cls
    is_dataclass = is_class(cls) and dataclasses.is_dataclass(cls)
    if not is_dataclass or computes_state_when_decoded(cls):
        return False
    names = {field.name for field in node.fields}
    members = {name: member for base in cls.__mro__[-2::-1] for name, member in vars(base).items()}
    return (
        get_slots(cls).keys() == (set() if cls.__dictoffset__ else names)
        and members.keys().isdisjoint(("__getattr__", "__getattribute__"))
        and all(name.isascii() and name.isidentifier() and name[0] != "_" for name in names)
        and all(
            type(members[name]) is MemberDescriptorType or not _is_descriptor(members[name])
            for name in names & members.keys()
        )
    )


def _is_descriptor(member: object) -> bool:
    return hasattr(type(member), "__get__") or hasattr(type(member), "__set__")
