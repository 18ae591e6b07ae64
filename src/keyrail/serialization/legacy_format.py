"""Decodes the payload bodies of keyrail 0.2, and rejects those whose encoding may be lossy.

A body is either JSON with no leading space, or a MessagePack array of one node. A node is a scalar,
or an array of a type's label and then its arguments.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from datetime import time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from keyrail.errors import DecodeError
from keyrail.serialization.builtin_types import DATE_TYPES
from keyrail.serialization.class_registry import ClassRegistry
from keyrail.serialization.equality import SCALAR_TYPES
from keyrail.serialization.inspection import (
    get_field_names,
    get_full_name,
    is_pydantic_model,
    is_record,
)
from keyrail.serialization.json_format import JsonFormat
from keyrail.serialization.type_graph import TypeGraph, compute_fingerprint

_SINGLE_ITEM_ARRAY_BYTE = 0x91

_CONTAINERS: dict[str, Callable[[list[Any]], object]] = {
    "Counter": lambda pairs: Counter(dict(pairs)),
    **{cls.__name__: cls for cls in (tuple, list, set, frozenset, dict, OrderedDict)},
}
_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "bytearray": lambda data: bytearray(memoryview(data)),
    "date": DATE_TYPES[0].fromordinal,
    "datetime": DATE_TYPES[1].combine,
    "time": lambda text, zone, fold: time.fromisoformat(text).replace(tzinfo=zone, fold=fold),
    **{cls.__name__: cls for cls in (Decimal, type(Path()), UUID, timedelta, timezone, ZoneInfo)},
}


class LegacyFormat:
    def __init__(self, json: JsonFormat, graph: TypeGraph, registry: ClassRegistry) -> None:
        self._json = json
        self._graph = graph
        self._registry = registry
        self._classes: dict[str, type] = {}
        self._has_floats = float in graph.classes
        self._has_models = any(map(is_pydantic_model, graph.classes))

    def decode(self, body: bytes) -> Any:
        if body[0] == _SINGLE_ITEM_ARRAY_BYTE:
            return self._restore_node(msgspec.msgpack.decode(body)[0])
        value = self._json.decode(body)
        # An int that was declared as float is decoded as a float, which encodes with a fraction.
        if self._has_floats and len(self._json.encode(value)) != len(body):
            raise DecodeError("the entry contains an int where its type declares a float")
        if self._has_models and _may_have_unset_fields(value):
            raise DecodeError("the entry does not record which fields of a model were set")
        return value

    def _restore_node(self, node: Any) -> Any:
        if type(node) in SCALAR_TYPES:
            return node
        label, nodes = node[0], node[1:]
        if label in _CONTAINERS:
            return _CONTAINERS[label](list(map(self._restore_node, nodes)))
        if label in _CONSTRUCTORS:
            return _CONSTRUCTORS[label](*map(self._restore_node, nodes))
        cls = self._resolve_label(label)  # first, because it allows the classes of its fields
        return _restore_record(cls, self._restore_node(nodes[0]))

    def _resolve_label(self, label: str) -> type:
        if label not in self._classes:
            name, _, digest = label.rpartition(" ")

            def is_match(cls: type) -> bool:
                description = self._graph.describe(cls)
                return (
                    is_record(cls)
                    and compute_fingerprint(get_full_name(cls), description).hex() == digest
                )

            self._classes[label] = self._registry.find_class("", name, is_match)
        return self._classes[label]


def _restore_record(cls: Any, state: Any) -> object:
    if issubclass(cls, Enum):
        return cls(state) if issubclass(cls, Flag) else cls[state]
    if issubclass(cls, tuple):
        return tuple.__new__(cls, state)
    attributes, slots = state
    is_struct = issubclass(cls, msgspec.Struct)
    record = cls(**slots) if is_struct else object.__new__(cls)
    set_attribute: Any = msgspec.structs.force_setattr if is_struct else object.__setattr__
    for name, value in slots.items():
        set_attribute(record, name, value)
    if attributes:
        vars(record).update(attributes)
    return record


def _may_have_unset_fields(root: object) -> bool:
    pending_values: list[Any] = [root]
    while pending_values:
        cls: Any = type(value := pending_values.pop())
        if isinstance(value, dict):
            pending_values += value.values()
        elif isinstance(value, list | tuple | set | frozenset):
            pending_values += value
        elif names := get_field_names(cls):
            fields = cls.model_fields.items() if is_pydantic_model(cls) else ()
            if any(_may_be_default(field, getattr(value, name)) for name, field in fields):
                return True
            pending_values += [getattr(value, name) for name in names]
    return False


def _may_be_default(field: Any, value: object) -> bool:
    if field.default_factory is not None:
        return field.default_factory not in (list, dict, set) or not value
    return not field.is_required() and bool(field.validate_default or value == field.default)
