"""JSON parsing, serialization and comparison, using Python's built-in types for values."""

import json
import re
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from typing import Any, TypeAlias

import msgspec

from keyrail.server.protocol.errors import REPLY_TOO_LARGE, CommandError
from keyrail.server.protocol.numbers import INT64_MIN
from keyrail.server.protocol.replies import MAX_REPLY_BYTES

Json: TypeAlias = Any
"""None, bool, int, float, str, list or dict. Callers dispatch on the exact type."""

MAX_DEPTH = 128
DEPTH_LIMIT_ERROR = f"ERR recursion limit exceeded: a document nests at most {MAX_DEPTH} deep"
TYPE_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}

_decode = msgspec.json.Decoder().decode
serialize_json = msgspec.json.Encoder().encode
_UNIFORM_DIGITS = bytes.maketrans(b"123456789", b"000000000")
_MINUS_ZERO = re.compile(rb"-0(?![.\deE])")


def parse_json(text: bytes) -> Json:
    """Parse `text`. Raises CommandError if it is invalid or nests deeper than `MAX_DEPTH`."""
    try:
        value = _decode(text)
        if b"0" * 19 in text.translate(_UNIFORM_DIGITS) or _MINUS_ZERO.search(text):
            value = json.loads(text, parse_int=_parse_integer)
    except RecursionError:
        raise CommandError(DEPTH_LIMIT_ERROR) from None
    except (ValueError, OverflowError, msgspec.DecodeError) as error:
        raise CommandError(f"ERR invalid JSON: {error}") from None
    if len(text) > 2 * MAX_DEPTH and measure_depth(value, text) > MAX_DEPTH:
        raise CommandError(DEPTH_LIMIT_ERROR)
    return value


def _parse_integer(digits: str) -> int | float:
    """Parse `digits` as an int, or as a float if it is -0 or does not fit in 64 bits."""
    number = int(digits)
    if digits == "-0":
        return -0.0
    return number if INT64_MIN <= number < 1 << 64 else float(number)


def measure_depth(value: Json, text: bytes, max_depth: int = MAX_DEPTH) -> int:
    """Return the nesting depth of `value`, whose serialized form is `text`.

    If `text` has at most `max_depth` opening brackets, returns that count as an upper bound instead
    of traversing `value`.
    """
    if (bracket_count := text.count(b"[") + text.count(b"{")) <= max_depth:
        return bracket_count
    depth, level = 0, [value]
    while level := [item for item in level if type(item) is dict or type(item) is list]:
        depth += 1
        level = list(
            chain.from_iterable(
                container.values() if type(container) is dict else container for container in level
            )
        )
    return depth


def get_json_type(value: Json) -> type:
    """Return the type of `value`, treating int as float."""
    return float if type(value) is int else type(value)


def are_values_equal(
    first_value: Json, second_value: Json, get_type: Callable[[Json], type] = type
) -> bool:
    """Return whether `first_value` equals `second_value`, including their types.

    `get_type` must return the same type for both at every nesting level. Python's `==` is not
    sufficient, because `1 == True`.
    """
    if get_type(first_value) is not get_type(second_value):
        return False
    if type(first_value) is dict:
        names = first_value.keys()
        return names == second_value.keys() and all(
            are_values_equal(first_value[name], second_value[name], get_type) for name in names
        )
    if type(first_value) is list:
        return len(first_value) == len(second_value) and all(
            map(are_values_equal, first_value, second_value, repeat(get_type))
        )
    return bool(first_value == second_value)


def format_json(value: Json, indent: bytes, newline: bytes, space: bytes) -> bytes:
    """Serialize `value` with the INDENT, NEWLINE and SPACE options of JSON.GET.

    Raises CommandError if the result could exceed `MAX_REPLY_BYTES`.
    """
    text = serialize_json(value)
    if not (indent or newline or space):
        return text
    line_count = sum(map(text.count, b",[]{}"))
    if (
        line_count * (len(newline + space) + len(indent) * measure_depth(value, text, 0))
        > MAX_REPLY_BYTES
    ):
        raise CommandError(REPLY_TOO_LARGE)

    def format_value(value: Json, margin: bytes) -> bytes:
        if not value or type(value) not in (list, dict):
            return serialize_json(value)
        child_margin = margin + indent
        items: Iterable[bytes]
        if type(value) is list:
            template, items = b"[%b%b%b]", (format_value(item, child_margin) for item in value)
        else:
            template = b"{%b%b%b}"
            items = (
                serialize_json(name) + b":" + space + format_value(value[name], child_margin)
                for name in value
            )
        return template % (child_margin, (b"," + child_margin).join(items), margin)

    return format_value(value, newline)
