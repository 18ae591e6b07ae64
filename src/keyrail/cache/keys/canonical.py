"""The canonical encoding: arguments that compare equal have the same one.

It may also be the same for arguments that differ, which only widens an invalidation. For integers,
text and containers of them it is identical to the exact encoding, so their entries need no anchor.
"""

import dataclasses
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath, PureWindowsPath
from typing import Any

from keyrail.cache.keys.encoding import (
    COLLECTION_TYPES,
    MAPPING_TYPES,
    NATIVE_PATH_TYPE,
    UnsupportedKeyError,
    encode_fields,
    encode_scalar,
    encode_value,
    get_field_names,
    get_scalar_base_name,
)
from keyrail.serialization.inspection import get_full_name, is_named_tuple

CANONICAL_TYPES = frozenset({type(None), int, str, bytes})
"""Every value of these types is its own canonical encoding."""

_MAX_INTEGER_DIGITS = 4000  # below the interpreter's limit for converting an int to text


def encode_canonical(value: Any) -> object:
    """Return the canonical encoding of `value`. Raises UnsupportedKeyError."""
    value_type: Any = type(value)
    if value_type in CANONICAL_TYPES:
        return value
    if value_type is set or value_type is frozenset:
        return ("set", *sorted(map(encode_canonical, value), key=ascii))
    if value_type in COLLECTION_TYPES or is_named_tuple(value_type):
        return ("list" if value_type is list else "tuple", *map(encode_canonical, value))
    if value_type in MAPPING_TYPES:
        return ("dict", *sorted(map(encode_canonical, value.items()), key=ascii))
    if isinstance(value, PurePath):
        text = str(value).lower() if isinstance(value, PureWindowsPath) else str(value)
        return NATIVE_PATH_TYPE.__name__, text
    if get_field_names(value_type) is not None and not isinstance(value, Enum):
        return _encode_record(value)
    try:
        base_name = get_scalar_base_name(value_type)
    except UnsupportedKeyError:  # a time zone, or an enum member that equals only itself
        return encode_value(value, exact=False)
    return _encode_scalar(base_name, value)


def _encode_scalar(base_name: str, value: Any) -> object:
    if base_name == "float":
        return int(value) if value.is_integer() else float(value)
    if base_name == "Decimal":
        return _encode_decimal(value)
    if base_name == "bytearray":
        return bytes(value)
    if base_name == "datetime":
        return _encode_datetime(value)
    if base_name == "time":
        return ("time",) if value.tzinfo else encode_scalar("time", value.replace(fold=0))
    return encode_scalar(base_name, value)


def _encode_decimal(number: Decimal) -> object:
    if number.is_nan():
        return "Decimal", str(number)
    if number.is_finite() and number == number.to_integral_value():
        if number.is_zero() or number.adjusted() < _MAX_INTEGER_DIGITS:
            return int(number)
    elif Decimal.from_float(float(number)) == number:
        return float(number)
    # normalize() would round to the context's precision.
    sign, digits, exponent = number.as_tuple()
    significant_digits = bytes(digits).rstrip(b"\0")
    exponent = int(exponent) + len(digits) - len(significant_digits)
    return "Decimal", str(Decimal((sign, tuple(significant_digits), exponent)))


def _encode_datetime(value: datetime) -> object:
    """Return the canonical encoding of the datetime `value`.

    Like datetime equality, it ignores `fold` and treats an aware value as an instant.
    """
    naive_datetime = datetime(*value.timetuple()[:6], value.microsecond)
    if (offset := value.replace(fold=0).utcoffset()) is None:
        return encode_scalar("datetime", naive_datetime)
    try:
        return encode_scalar("datetime", (naive_datetime - offset).replace(tzinfo=UTC))
    except OverflowError:
        return ("datetime",)


def _encode_record(record: Any) -> object:
    record_type: Any = type(record)
    class_name, field_names = _get_equality_fields(record_type)
    fields = [(name, encode_canonical(getattr(record, name, None))) for name in field_names]
    return class_name, encode_fields(fields)


@lru_cache(maxsize=1024)
def _get_equality_fields(record_type: Any) -> tuple[str, tuple[str, ...]]:
    """Return the class name and the fields that all equal instances of `record_type` share."""
    defining_class = next(base for base in record_type.__mro__ if "__eq__" in vars(base))
    code = getattr(defining_class.__eq__, "__code__", None)
    is_handwritten = code is not None and code.co_qualname.endswith(
        f"{defining_class.__name__}.__eq__"
    )
    if is_handwritten and not defining_class.__module__.startswith("pydantic."):
        return get_full_name(defining_class), ()
    ignored_names = {
        field.name
        for field in getattr(record_type, "__attrs_attrs__", ())
        if not field.eq or field.eq_key
    }
    if dataclasses.is_dataclass(record_type):
        ignored_names = {
            field.name for field in dataclasses.fields(record_type) if not field.compare
        }
    # A subclass that inherits a generated __eq__ compares only the fields of its base.
    compared_names = get_field_names(defining_class) if code and not is_handwritten else None
    field_names = compared_names or get_field_names(record_type) or ()
    origin = getattr(record_type, "__pydantic_generic_metadata__", {}).get("origin")
    class_name = get_full_name(origin or record_type)
    return class_name, tuple(name for name in field_names if name not in ignored_names)
