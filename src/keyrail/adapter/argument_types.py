"""The argument types of verbs, each with its converter and its JSON Schema.

Arguments come from command lines and workflow files, where every value may be a string. Numbers,
lists and mappings are therefore also accepted as JSON text. An argument whose type is text is
never parsed.
"""

import binascii
import json
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Annotated, Any

import msgspec

from keyrail.commands.base.scope import decode_name
from keyrail.commands.json.values import dump_json
from keyrail.serialization.text import describe_name

MAX_PAGE_SIZE = 10_000
MAX_WAIT_SECONDS = 60
_KEY_TYPES = (
    *("string", "hash", "list", "set", "zset", "stream", "array", "vectorset"),
    *("ReJSON-RL", "TSDB-TYPE", "MBbloom--", "MBbloomCF", "CMSk-TYPE", "TopK-TYPE", "TDIS-TYPE"),
)
_KEY_TYPE_BY_LOWERCASE_NAME = {name.lower(): name for name in _KEY_TYPES}


class InvalidArgumentError(Exception):
    """An argument does not match its type. The caller prefixes the parameter's name to the text."""


class ArgumentType(msgspec.Struct, frozen=True, eq=False):
    """The converter that validates an argument, and the JSON Schema that MCP hosts receive."""

    convert: Callable[[Any], object]
    schema: Mapping[str, Any]
    native_type: type | None = None
    """Arguments of exactly this type are passed on without conversion."""
    rejects_null: bool = False
    """Whether an explicit None is an error, instead of selecting the default."""


def _to_value(argument: object) -> str | bytes:
    if isinstance(argument, str | bytes):
        return argument
    if isinstance(argument, int | float) and not isinstance(argument, bool):
        return _to_text(argument)
    if isinstance(argument, bytearray | memoryview):
        return bytes(argument)
    if isinstance(argument, dict) and argument.keys() == {"base64"}:
        try:
            return binascii.a2b_base64(argument["base64"], strict_mode=True)
        except (ValueError, TypeError):
            raise InvalidArgumentError("is not valid base64") from None
    raise InvalidArgumentError(
        f'must be text, a number or {{"base64": ...}}, not {type(argument).__name__}; '
        "to store JSON, pass it as text"
    )


def _to_name(argument: object) -> str:
    name = _to_value(argument)
    return decode_name(name) if isinstance(name, bytes) else name


def _to_text(argument: object) -> str:
    if isinstance(argument, bool) or not isinstance(argument, str | int | float):
        raise InvalidArgumentError(f"must be text, not {type(argument).__name__}")
    try:
        return str(argument)
    except ValueError:
        raise InvalidArgumentError("is a number with too many digits; pass it as text") from None


def _to_number(argument: object) -> int | float:
    if isinstance(argument, str):
        try:
            argument = (
                int(argument) if argument.strip().lstrip("+-").isdecimal() else float(argument)
            )
        except ValueError:
            raise InvalidArgumentError("must be a number, not non-numeric text") from None
    if type(argument) is int or (type(argument) is float and math.isfinite(argument)):
        return argument
    actual_description = argument if type(argument) is float else type(argument).__name__
    raise InvalidArgumentError(f"must be a number, not {actual_description}")


def _format_number(number: float) -> str:
    """Format `number` for an error message. `str` fails for an `int` with too many digits."""
    if isinstance(number, int) and number.bit_length() > 128:
        return f"an integer of {number.bit_length():,} bits"
    return str(number)


def _make_integer_converter(minimum: int, maximum: float) -> Callable[[object], int]:
    def convert_integer(argument: object) -> int:
        number = _to_number(argument)
        if not minimum <= number <= maximum or number != int(number):
            bounds = (
                f"of at least {minimum:,}"
                if maximum == math.inf
                else f"from {minimum:,} to {maximum:,}"
            )
            raise InvalidArgumentError(f"must be an integer {bounds}, not {_format_number(number)}")
        return int(number)

    return convert_integer


_to_positive_integer = _make_integer_converter(1, math.inf)
_MAX_CURSOR_DIGITS = 250_000


def _to_cursor(argument: object) -> int:
    # The cursor of a cluster with fragmented slot ranges can exceed the digit limit of `int`.
    if isinstance(argument, str) and argument.isdecimal() and len(argument) <= _MAX_CURSOR_DIGITS:
        return int(Decimal(argument))
    return _make_integer_converter(0, math.inf)(argument)


def _to_timeout(argument: object) -> float:
    if not 0 <= (seconds := _to_number(argument)) <= MAX_WAIT_SECONDS:
        raise InvalidArgumentError(
            f"must be from 0 to {MAX_WAIT_SECONDS} seconds, not {_format_number(seconds)}"
        )
    return seconds


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise InvalidArgumentError("has a JSON object that repeats a name")
    return mapping


class DecimalLiteral(str):
    """A non-integer JSON number, kept as text. Only a JSON document converts it to a float."""


def parse_json(text: str, parse_float: Callable[[str], object] = DecimalLiteral) -> Any:
    """Parse JSON `text`, or raise InvalidArgumentError.

    The default `parse_float` keeps non-integer numbers as text, so that 1.50 is not stored as 1.5.
    """
    text = text.removeprefix("\ufeff")
    try:
        return json.loads(text, parse_float=parse_float, object_pairs_hook=_build_json_object)
    except json.JSONDecodeError as error:
        location = f"line {error.lineno}, column {error.colno}"
        raise InvalidArgumentError(f"is not valid JSON ({error.msg}: {location})") from None
    except (RecursionError, ValueError):
        raise InvalidArgumentError(
            "is JSON that nests too deeply or has a number with too many digits"
        ) from None


def _describe_type(argument: object) -> str:
    """Return the type name of `argument` for an error message, noting whether it is empty."""
    is_empty = isinstance(argument, list | tuple | Mapping) and not argument
    return f"{'an empty ' if is_empty else ''}{type(argument).__name__}"


def _to_list(argument: object) -> list[Any]:
    items = parse_json(argument) if isinstance(argument, str) else argument
    if not isinstance(items, list | tuple) or not items:
        raise InvalidArgumentError(f"must be a non-empty list, not {_describe_type(items)}")
    return list(items)


def _is_json_list(text: str) -> bool:
    return text.lstrip("\ufeff \t\r\n").startswith("[")


def _to_text_list(argument: object) -> list[str]:
    if isinstance(argument, str) and not _is_json_list(argument):
        return [argument]
    items = _to_list(argument)
    return items if set(map(type, items)) == {str} else list(map(_to_text, items))


def _to_value_list(argument: object) -> list[str | bytes]:
    is_list = isinstance(argument, list | tuple) or (
        isinstance(argument, str) and _is_json_list(argument)
    )
    return list(map(_to_value, _to_list(argument) if is_list else [argument]))


def _to_scored_members(argument: object) -> list[tuple[str | bytes, float]]:
    members = parse_json(argument) if isinstance(argument, str) else argument
    if isinstance(members, list | tuple) and all(
        isinstance(item, Mapping) and item.keys() == {"member", "score"} for item in members
    ):
        pairs = [(item["member"], item["score"]) for item in members]
    else:
        pairs = list(members.items()) if isinstance(members, Mapping) else []
    if not pairs:
        raise InvalidArgumentError(
            "must be a non-empty mapping of members to scores, or list of "
            f'{{"member": ..., "score": ...}} (got {_describe_type(members)})'
        )
    return [(_to_value(member), _to_score(score)) for member, score in pairs]


def _to_score(argument: object) -> float:
    if argument in ("inf", "+inf", "-inf", math.inf, -math.inf):  # zrange returns these as text
        return float(str(argument))
    try:
        return _to_number(argument)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"has a score that {error}") from None


def _to_vector(argument: object) -> list[float]:
    components = _to_list(argument)
    try:
        return list(map(_to_number, components))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"has a component that {error}") from None


def _to_key_type(argument: object) -> str | None:
    if (name := _to_text(argument).strip().lower()) and name not in _KEY_TYPE_BY_LOWERCASE_NAME:
        raise InvalidArgumentError(
            f"must be one of {', '.join(_KEY_TYPES)} (got {describe_name(argument)})"
        )
    return _KEY_TYPE_BY_LOWERCASE_NAME.get(name)


def _to_idle_seconds(argument: object) -> float:
    if (seconds := _to_number(argument)) < 0:
        raise InvalidArgumentError(f"must be at least 0 seconds, not {_format_number(seconds)}")
    return seconds


def _to_fields(argument: object) -> dict[str, str | bytes]:
    fields = parse_json(argument) if isinstance(argument, str) else argument
    if not isinstance(fields, Mapping) or not fields:
        raise InvalidArgumentError(
            f"must be a non-empty mapping of names to values, not {_describe_type(fields)}"
        )
    return {_to_text(name): _to_value(value) for name, value in fields.items()}


def _to_document(argument: object) -> bytes:
    document = parse_json(argument, float) if isinstance(argument, str) else argument
    try:
        return dump_json(_convert_decimal_literals(document))
    except RecursionError:
        raise InvalidArgumentError("nests too deeply: it exceeds the recursion limit") from None


def _convert_decimal_literals(json_value: object) -> object:
    if isinstance(json_value, Mapping):
        return {name: _convert_decimal_literals(value) for name, value in json_value.items()}
    if isinstance(json_value, list | tuple):
        return list(map(_convert_decimal_literals, json_value))
    return float(json_value) if isinstance(json_value, DecimalLiteral) else json_value


def _to_filters(argument: object) -> dict[str, Any]:
    filters = json.loads(_to_document(argument))
    if not isinstance(filters, dict):
        raise InvalidArgumentError(
            f"must be a mapping of field names to values, not {type(filters).__name__}"
        )
    return filters


def _to_flag(argument: object) -> bool:
    if (flag_text := str(argument).lower()) not in ("true", "false"):
        raise InvalidArgumentError(f"must be true or false (got {type(argument).__name__})")
    return flag_text == "true"


def _to_steps(argument: object) -> list[tuple[Any, Any]]:
    steps = _to_list(argument)
    for step_number, step in enumerate(steps, 1):
        if not isinstance(step, Mapping) or "verb" not in step or step.keys() - {"verb", "args"}:
            raise InvalidArgumentError(
                f'must each be {{"verb": ..., "args": [...]}}; step {step_number} is not valid'
            )
    return [(step["verb"], step.get("args")) for step in steps]


def _build_object_schema(*required: str, **properties: object) -> dict[str, Any]:
    constraints = {"required": list(required), "additionalProperties": False}
    return {"type": "object", "properties": properties, **constraints}


def _build_list_schema(item_schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": item_schema, "minItems": 1}


_STRING_SCHEMA = {"type": "string"}
_BINARY_SCHEMA = {"anyOf": [_STRING_SCHEMA, _build_object_schema("base64", base64=_STRING_SCHEMA)]}
_DOCUMENT_SCHEMA = {"description": 'JSON data. A string is JSON text, and null is written "null".'}
_ARRAY_SCHEMA = {"type": "array", "items": {}}  # some MCP hosts require `items`
_STEP_SCHEMA = _build_object_schema(
    "verb", verb=_STRING_SCHEMA, args={"anyOf": [_ARRAY_SCHEMA, {"type": "object"}]}
)
_SCORE_SCHEMA = {"anyOf": [{"type": "number"}, {"type": "string", "enum": ["inf", "-inf"]}]}
_SCORED_MEMBER_SCHEMA = _build_object_schema(
    "member", "score", member=_BINARY_SCHEMA, score=_SCORE_SCHEMA
)
_SCORED_MEMBERS_SCHEMA = {
    "anyOf": [
        {"type": "object", "additionalProperties": _SCORE_SCHEMA},
        _build_list_schema(_SCORED_MEMBER_SCHEMA),
    ]
}
_FETCH_COUNT_SCHEMA = {"type": "integer", "minimum": 1, "description": "Set by a page's next call."}

Name = Annotated[str, ArgumentType(_to_name, _BINARY_SCHEMA, str)]
"""A key or a channel."""
Value = Annotated[str | bytes, ArgumentType(_to_value, _BINARY_SCHEMA, str)]
ExpectedValue = Annotated[
    str | bytes, ArgumentType(_to_value, _BINARY_SCHEMA, str, rejects_null=True)
]
"""A write's condition. A null, such as the result of a `get`, must not make it unconditional."""
Text = Annotated[str, ArgumentType(_to_text, _STRING_SCHEMA, str)]
TextList = Annotated[list[str], ArgumentType(_to_text_list, _build_list_schema(_STRING_SCHEMA))]
ValueList = Annotated[
    list[str | bytes], ArgumentType(_to_value_list, _build_list_schema(_BINARY_SCHEMA))
]
ScoredMembers = Annotated[
    list[tuple[str | bytes, float]], ArgumentType(_to_scored_members, _SCORED_MEMBERS_SCHEMA)
]
Vector = Annotated[list[float], ArgumentType(_to_vector, _build_list_schema({"type": "number"}))]
KeyType = Annotated[str, ArgumentType(_to_key_type, {"type": "string", "enum": list(_KEY_TYPES)})]
Fields = Annotated[
    dict[str, str | bytes],
    ArgumentType(_to_fields, {"type": "object", "additionalProperties": _BINARY_SCHEMA}),
]
Steps = Annotated[list[tuple[Any, Any]], ArgumentType(_to_steps, _build_list_schema(_STEP_SCHEMA))]
Document = Annotated[bytes, ArgumentType(_to_document, _DOCUMENT_SCHEMA)]
Filters = Annotated[dict[str, Any], ArgumentType(_to_filters, {"type": "object"})]
Flag = Annotated[bool, ArgumentType(_to_flag, {"type": "boolean"}, bool)]
Number = Annotated[float, ArgumentType(_to_number, {"type": "number"}, int)]
Integer = Annotated[
    int, ArgumentType(_make_integer_converter(-(2**63), 2**63 - 1), {"type": "integer"})
]
Offset = Annotated[
    int, ArgumentType(_make_integer_converter(0, math.inf), {"type": "integer", "minimum": 0})
]
Cursor = Annotated[int, ArgumentType(_to_cursor, _STRING_SCHEMA)]
"""A string in JSON, because a number this large would lose precision."""
PositiveInteger = Annotated[
    int, ArgumentType(_to_positive_integer, {"type": "integer", "minimum": 1})
]
PageSize = Annotated[
    int,
    ArgumentType(
        lambda argument: min(_to_positive_integer(argument), MAX_PAGE_SIZE),
        {"type": "integer", "minimum": 1},
    ),
]
"""Clamped to MAX_PAGE_SIZE. That loses nothing, because a page reports whether it is the last."""
FetchCount = Annotated[int, ArgumentType(_to_positive_integer, _FETCH_COUNT_SCHEMA)]
"""The number of items to request first, if fewer than a page's `count` are expected to fit."""
MessageCount = Annotated[
    int,
    ArgumentType(
        _make_integer_converter(1, MAX_PAGE_SIZE),
        {"type": "integer", "minimum": 1, "maximum": MAX_PAGE_SIZE},
    ),
]
Seconds = Annotated[float, ArgumentType(_to_number, {"type": "number", "exclusiveMinimum": 0}, int)]
IdleSeconds = Annotated[float, ArgumentType(_to_idle_seconds, {"type": "number", "minimum": 0})]
Timeout = Annotated[
    float, ArgumentType(_to_timeout, {"type": "number", "minimum": 0, "maximum": MAX_WAIT_SECONDS})
]
