"""Encode an argument as nested tuples of primitives, whose `ascii()` text names its entry.

A primitive encodes as itself, and any other value as a tuple that starts with its type's name. The
exact encoding keeps all that a function can observe. The unordered encoding omits the order of dict
items, a model's unset fields and a time zone's class and name. Both are stored formats, since key
names are their digests, and they are identical for most values.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from datetime import timedelta, timezone, tzinfo
from enum import Enum
from functools import lru_cache
from numbers import Integral
from pathlib import Path, PurePath
from typing import Any

from keyrail.serialization import inspection
from keyrail.serialization.inspection import get_full_name, is_named_tuple

PRIMITIVE_TYPES = frozenset({type(None), bool, int, float, str, bytes})
COLLECTION_TYPES = frozenset({tuple, list, set, frozenset})
MAPPING_TYPES = frozenset({dict, OrderedDict, Counter})
NATIVE_PATH_TYPE = type(Path())

_PYDANTIC_STATE = ("__pydantic_extra__", "__pydantic_private__")


class UnsupportedKeyError(Exception):
    """A value has no encoding. The only argument is the name of its type."""


def encode_value(value: Any, exact: bool = True) -> object:
    """Return the exact or the unordered encoding of `value`. Raises UnsupportedKeyError."""
    value_type: Any = type(value)
    if value_type in PRIMITIVE_TYPES:
        return value
    if value_type in COLLECTION_TYPES:
        items = [encode_value(item, exact) for item in value]
        if value_type is set or value_type is frozenset:
            items.sort(key=ascii)
        return (value_type.__name__, *items)
    if value_type in MAPPING_TYPES:
        items = [
            ("tuple", encode_value(key, exact), encode_value(item, exact))
            for key, item in value.items()
        ]
        if not (exact or value_type is OrderedDict):
            items.sort(key=ascii)
        return (value_type.__name__, *items)
    if isinstance(value, Enum):
        return get_full_name(value_type), encode_value(value.name or value.value, exact)
    if get_field_names(value_type) is not None:
        return _encode_record(value, exact)
    if is_named_tuple(value_type):
        return get_full_name(value_type), encode_value(tuple(value), exact)
    if isinstance(value, PurePath):
        is_native = value_type is NATIVE_PATH_TYPE
        return value_type.__name__ if is_native else get_full_name(value_type), str(value)
    if isinstance(value, tzinfo):
        return _encode_time_zone(value, exact)
    base_name = get_scalar_base_name(value_type)
    encoded_value = encode_scalar(base_name, value, exact)
    if value_type.__name__ == base_name and _get_qualified_name(value_type) in _SCALAR_BASES:
        return encoded_value
    # repr() covers state that an extension type keeps outside __dict__, such as nanoseconds.
    attributes = encode_value(getattr(value, "__dict__", None) or None, exact)
    return get_full_name(value_type), encoded_value, repr(value), attributes


def encode_scalar(base_name: str, value: Any, exact: bool = False) -> object:
    """Encode `value` as an instance of the scalar type named `base_name`."""
    if base_name == "datetime":
        return base_name, encode_scalar("date", value), encode_scalar("time", value, exact)
    if base_name == "time":
        text = f"{value.hour:02}:{value.minute:02}:{value.second:02}"
        text += f".{value.microsecond:06}" if value.microsecond else ""
        return base_name, text, encode_value(value.tzinfo, exact), value.fold
    return _SCALAR_ENCODERS[base_name](value)


_SCALAR_ENCODERS: dict[str, Callable[[Any], object]] = {
    "str": str.__str__,
    "bytes": bytes,
    "int": int,
    "float": float,
    "bytearray": lambda value: ("bytearray", bytes(value)),
    "Decimal": lambda value: ("Decimal", str(value)),
    "UUID": lambda value: ("UUID", value.hex),
    "date": lambda value: ("date", value.toordinal()),
    "timedelta": lambda value: ("timedelta", value.days, value.seconds, value.microseconds),
}
# Matched by name, because freezegun replaces the date classes in every module's globals.
_SCALAR_BASES = {
    *(f"builtins.{name}" for name in ("str", "bytes", "int", "float", "bytearray")),
    *(f"datetime.{name}" for name in ("date", "time", "datetime", "timedelta")),
    "decimal.Decimal",
    "uuid.UUID",
}


@lru_cache(maxsize=1024)
def get_scalar_base_name(value_type: type) -> str:
    """Return the name of the scalar type that `value_type` is or extends.

    Raises UnsupportedKeyError if there is none.
    """
    for base in value_type.__mro__:
        if _get_qualified_name(base) in _SCALAR_BASES:
            return base.__name__
    if issubclass(value_type, Integral):  # NumPy's integers do not extend int
        return "int"
    raise UnsupportedKeyError(value_type.__name__)


@lru_cache(maxsize=1024)
def get_field_names(value_type: Any) -> tuple[str, ...] | None:
    """Return the field names of `value_type`, or None if it is not a record class."""
    names = inspection.get_field_names(value_type)
    if names is not None and inspection.is_pydantic_model(value_type):
        return (*names, *_PYDANTIC_STATE)
    return names


def encode_fields(fields: Iterable[tuple[str, object]]) -> object:
    """Return the encoding of a record from `fields`, its (name, encoded value) pairs."""
    return ("dict", *[("tuple", *pair) for pair in sorted(fields, key=lambda pair: ascii(pair[0]))])


def _encode_record(record: Any, exact: bool) -> object:
    record_type: Any = type(record)
    state = {name: getattr(record, name, None) for name in get_field_names(record_type) or ()}
    attributes = getattr(record, "__dict__", {})
    ignored_names = {"__orig_class__", *inspection.get_cached_property_names(record_type)}
    for name in attributes.keys() - state.keys() - ignored_names:
        state[name] = attributes[name]
    fields = encode_fields([(name, encode_value(value, exact)) for name, value in state.items()])
    is_exact_model = exact and inspection.is_pydantic_model(record_type)
    if is_exact_model and (
        unset_fields := record_type.model_fields.keys() - record.model_fields_set
    ):
        return get_full_name(record_type), fields, ("unset", *sorted(unset_fields))
    return get_full_name(record_type), fields


def _encode_time_zone(zone: Any, exact: bool) -> object:
    zone_type: Any = type(zone)
    if _get_qualified_name(zone_type) == "zoneinfo.ZoneInfo" and zone.key:
        return "ZoneInfo", zone.key
    offset: timedelta | None = zone.utcoffset(None)
    if offset is None:
        if " at 0x" in repr(zone):
            raise UnsupportedKeyError(zone_type.__name__)
        return get_full_name(zone_type), repr(zone)
    encoded_zone = "timezone", encode_scalar("timedelta", offset)
    if not exact or (zone_type is timezone and zone.tzname(None) == timezone(offset).tzname(None)):
        return encoded_zone
    return *encoded_zone, get_full_name(zone_type), zone.tzname(None)


def _get_qualified_name(value_type: type) -> str:
    return f"{value_type.__module__}.{value_type.__name__}"
