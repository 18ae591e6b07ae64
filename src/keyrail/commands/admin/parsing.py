"""Parsers that convert diagnostic replies to the result types in `records`."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from keyrail.commands.admin.records import AdminRecord, InfoValue
from keyrail.commands.base.replies import iterate_pairs
from keyrail.errors import DecodeError
from keyrail.protocol.info import iterate_info_fields, parse_assignments

R = TypeVar("R", bound=AdminRecord)

_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,19})(\.\d+)?")
_ASSIGNMENT = re.compile(r"[\w.-]+=")
# These fields can look like numbers by chance, and version 7.10 is not 7.1.
_TEXT_FIELD_SUFFIXES = ("_version", "_sha1", "_build_id", "run_id", "_replid", "_replid2")


def decode_strings(reply: Any) -> Any:
    """Decode the strings in `reply`, escaping invalid UTF-8: a name may contain any bytes."""
    if isinstance(reply, list):
        return [decode_strings(item) for item in reply]
    return reply.decode(errors="backslashreplace") if isinstance(reply, bytes) else reply


def parse_fields(reply: Any) -> dict[str, Any]:
    """Return a map reply as a dict whose keys have "_" in place of "-"."""
    return {decode_strings(name).replace("-", "_"): value for name, value in iterate_pairs(reply)}


def parse_record(record_type: type[R], reply: Any, **overrides: object) -> R:
    """Convert a map reply to `record_type`, dropping the fields that it does not declare.

    `overrides` are field values that the caller has already parsed.
    """
    declared_names = record_type.__struct_fields__
    declared_fields = {
        name: decode_strings(value)
        for name, value in parse_fields(reply).items()
        if name in declared_names
    }
    try:
        return msgspec.convert(declared_fields | overrides, record_type, strict=False)
    except msgspec.ValidationError:
        pass  # its message may quote the reply
    raise DecodeError(f"the reply is not a valid {record_type.__name__}")


def make_records_parser(record_type: type[R]) -> Callable[[list[Any]], list[R]]:
    return lambda reply: [parse_record(record_type, item) for item in reply]


def parse_timestamp(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def parse_info(reply: bytes) -> dict[str, InfoValue]:
    """Parse an INFO reply, converting numbers. A value of the form `a=1,b=2` becomes a dict."""
    info: dict[str, InfoValue] = {}
    for name, value in iterate_info_fields(reply):
        if value == "0":  # a fast path: about half of the values are 0
            info[name] = 0
        elif "=" in value and _ASSIGNMENT.match(value):
            assignments = parse_assignments(value, ",")
            nested_fields = {key: parse_scalar(text) for key, text in assignments.items()}
            if name == "module":  # INFO repeats this name for each module
                name = f"module_{nested_fields.get('name')}"
            info[name] = nested_fields
        else:
            info[name] = value if name.endswith(_TEXT_FIELD_SUFFIXES) else parse_scalar(value)
    return info


def parse_scalar(value: str) -> int | float | str:
    """Return `value` as an int or float if it is a number in canonical form, else unchanged."""
    if value.isdecimal() and value[0] != "0" and len(value) <= 20:
        return int(value)
    match = _NUMBER.fullmatch(value)
    if match is None:
        return value
    return float(value) if match[1] else int(value)
