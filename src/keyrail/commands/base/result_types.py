"""Conversion of a script's or raw command's reply to the result type that the caller declared.

This takes two steps. A converter, built once from the declared type, decodes the reply's byte
strings to `str`, JSON models or `bytes`, and turns flat arrays into dicts where required. Then
`msgspec.convert` validates the result against the type.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import inspect as type_inspection

from keyrail.commands.base.replies import split_columns
from keyrail.errors import ConfigError, DecodeError
from keyrail.serialization.codecs import get_codec
from keyrail.serialization.inspection import get_type_name

Parser = Callable[[Any], Any]
ConvertersByReplyType = dict[type, Parser]
"""Maps the Python type of a reply to the function that converts it."""

_NOT_UTF8 = (
    "the reply is not UTF-8 text; for binary data, give raw, Script or Function a result type "
    "with bytes, such as returns=bytes or returns=list[bytes]"
)
_MODEL_TYPES = (
    type_inspection.StructType,
    type_inspection.DataclassType,
    type_inspection.TypedDictType,
    type_inspection.CustomType,
)


def make_result_parser(returns: Any) -> Parser:
    """Return a parser that converts a reply to the type `returns`, or raises DecodeError.

    Raise ConfigError if `returns` is not a supported type.
    """
    if returns is Any:
        return _parse_untyped_result
    try:
        convert = _make_converter(type_inspection.type_info(returns))
    except (TypeError, NameError):
        raise ConfigError(
            f"returns must be a supported type, such as int or list[str], not {returns!r}"
        ) from None
    type_name = get_type_name(returns)

    def parse_result(reply: Any) -> Any:
        try:
            return msgspec.convert(convert(reply), returns, strict=False)
        except UnicodeDecodeError:
            reason = _NOT_UTF8
        except msgspec.MsgspecError:  # its message may quote the value
            reason = f"the reply ({type(reply).__name__}) is not a valid {type_name}"
        raise DecodeError(reason)

    return parse_result


def _parse_untyped_result(reply: Any) -> Any:
    try:
        return _decode_strings(reply)
    except UnicodeDecodeError:
        pass  # it holds the value, so it must not be chained
    raise DecodeError(_NOT_UTF8)


def _make_converter(type_info: type_inspection.Type) -> Parser:
    """Return a converter that decodes strings to `str`, unless `type_info` needs bytes or JSON."""
    alternatives = (
        type_info.types if isinstance(type_info, type_inspection.UnionType) else (type_info,)
    )
    converters: ConvertersByReplyType = {}
    for alternative in alternatives:
        converters |= _select_converters(alternative)
    if any(isinstance(alternative, type_inspection.NoneType) for alternative in alternatives):
        converters.pop(type(None), None)
    if any(isinstance(alternative, type_inspection.StrType) for alternative in alternatives):
        converters.pop(bytes, None)
    if not converters:
        return _decode_strings
    return lambda reply: converters.get(type(reply), _decode_strings)(reply)


def _select_converters(type_info: type_inspection.Type) -> ConvertersByReplyType:
    if isinstance(type_info, type_inspection.BytesType):
        return {bytes: bytes}
    if isinstance(type_info, type_inspection.BoolType):
        return {type(None): bool}  # Lua's true arrives as 1, and its false as null
    if isinstance(type_info, _MODEL_TYPES):
        return {bytes: get_codec(type_info.cls).decode}
    if isinstance(type_info, type_inspection.CollectionType):
        convert_item = _make_converter(type_info.item_type)
        if convert_item is _decode_strings:
            return {}
        return {list: lambda reply: list(map(convert_item, reply))}
    if isinstance(type_info, type_inspection.TupleType):
        item_converters = [_make_converter(item_type) for item_type in type_info.item_types]
        return {list: lambda reply: _convert_tuple_items(item_converters, reply)}
    if isinstance(type_info, type_inspection.DictType):
        convert_key = _make_converter(type_info.key_type)
        convert_value = _make_converter(type_info.value_type)

        def convert_mapping(reply: Any) -> dict[Any, Any]:
            return {
                convert_key(key): convert_value(value)
                for key, value in zip(*split_columns(reply), strict=True)
            }

        return {list: convert_mapping, dict: convert_mapping, bytes: msgspec.json.decode}
    return {}


def _convert_tuple_items(converters: list[Parser], reply: list[Any]) -> list[Any]:
    """Convert items by position. Surplus items are kept, so that validation rejects them."""
    return [
        *(convert(item) for convert, item in zip(converters, reply, strict=False)),
        *reply[len(converters) :],
    ]


def _decode_strings(reply: Any) -> Any:
    if isinstance(reply, bytes):
        return reply.decode()
    if isinstance(reply, list):
        try:
            return list(map(bytes.decode, reply))
        except TypeError:  # not every item is a string
            pass
        return [_decode_strings(item) for item in reply]
    if isinstance(reply, dict):
        return {_decode_strings(name): _decode_strings(item) for name, item in reply.items()}
    if isinstance(reply, msgspec.Struct):  # an error reply nested in the result
        raise DecodeError("the reply contains an error")
    return reply
