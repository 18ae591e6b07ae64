"""Convert replies to Lua values, and Lua values to replies."""

from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from itertools import chain
from typing import TypeAlias

from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.numbers import INT64_MIN, format_double
from keyrail.server.protocol.replies import (
    EncodedReply,
    FlatMapReply,
    PairsReply,
    Reply,
    SetReply,
    SpecialReply,
    VerbatimString,
)

Scalar: TypeAlias = bytes | int | float | bool | None
TableFactory: TypeAlias = Callable[[Iterable[object] | Mapping[object, object]], object]

_PASS_THROUGH_TYPES = {bytes, int}
_NEWLINES_TO_SPACES = bytes.maketrans(b"\r\n", b"  ")


class ReplyTag(IntEnum):
    """Identifies the type of a value passed between Lua and Python. Lua reads these from `host`."""

    STATUS = 1
    ERROR = 2
    SCALAR = 3
    ARRAY = 4
    MAP = 5
    SET = 6
    DOUBLE = 7
    BIG_NUMBER = 8
    VERBATIM = 9
    FOLDED = 10
    FAILED = 11


def reply_to_lua(reply: Reply, resp3: bool, create_table: TableFactory) -> object:
    """Convert `reply` to the result of `redis.call`. `resp3` is set by `redis.setresp`."""
    if type(reply) in _PASS_THROUGH_TYPES:
        return reply
    if reply is None or reply is SpecialReply.NULL_ARRAY:
        return None if resp3 else False
    if isinstance(reply, (list, tuple, dict, set)):
        return _container_to_lua(reply, resp3, create_table)
    if isinstance(reply, int):
        return int(reply)
    if isinstance(reply, float):
        return create_table({b"double": reply}) if resp3 else format_double(reply)
    if isinstance(reply, str):
        return create_table({b"ok": reply.encode("latin-1")})
    if isinstance(reply, CommandError):
        return create_table({b"err": reply.message.encode("latin-1")})
    if isinstance(reply, SpecialReply):
        return reply is SpecialReply.TRUE if resp3 else int(reply is SpecialReply.TRUE)
    if isinstance(reply, VerbatimString):
        text = {b"string": reply, b"format": b"txt"}
        return create_table({b"verbatim_string": create_table(text)}) if resp3 else reply
    # Anything else would reach the script as a Python object.
    raise TypeError(f"cannot convert a reply of type {type(reply).__name__} to a Lua value")


def _container_to_lua(reply: Iterable[Reply], resp3: bool, create_table: TableFactory) -> object:
    items = reply
    if isinstance(reply, dict):
        items = list(chain.from_iterable(reply.items()))
    elif isinstance(reply, PairsReply) and not resp3:
        items = list(chain.from_iterable(reply))
    values: Iterable[object] = items
    if not _PASS_THROUGH_TYPES.issuperset(map(type, items)):
        values = [reply_to_lua(item, resp3, create_table) for item in items]
    if resp3 and isinstance(reply, (dict, FlatMapReply)):
        iterator = iter(values)
        return create_table({b"map": create_table(dict(zip(iterator, iterator, strict=True)))})
    if resp3 and isinstance(reply, (set, SetReply)):
        return create_table({b"set": create_table(dict.fromkeys(values, True))})
    return create_table(values)


def scalar_to_reply(value: Scalar, script_resp3: bool) -> Reply:
    """Convert `value`, a Lua string, number, boolean or nil, to a reply."""
    if value is True:
        return SpecialReply.TRUE if script_resp3 else 1
    if value is False:
        return SpecialReply.FALSE if script_resp3 else None
    if isinstance(value, float):
        return int(value) if abs(value) < 2**63 else INT64_MIN  # as a C cast does on x86
    return value


def table_to_reply(tag: int, parts: list[Reply], client_resp3: bool) -> Reply:
    """Build the reply for a Lua table from the `parts` that replies.lua pushed for it."""
    match tag, parts:
        case ReplyTag.ARRAY, _:
            return parts
        case ReplyTag.STATUS, [bytes(text)]:
            return _decode_c_string(text)
        case ReplyTag.ERROR, [bytes(text)]:
            return CommandError(_decode_c_string(text))
        case ReplyTag.MAP, _:
            return FlatMapReply(parts)
        case ReplyTag.SET, _:
            return SetReply(parts)
        case ReplyTag.DOUBLE, [int(number) | float(number) | bytes(number)]:
            return float(number)
        case ReplyTag.BIG_NUMBER, [bytes(text)]:
            digits = text.translate(_NEWLINES_TO_SPACES)
            return EncodedReply(b"(%b\r\n" % digits) if client_resp3 else digits
        case ReplyTag.VERBATIM, [bytes(text_format), bytes(text)]:
            body = b"%-3.3b:%b" % (text_format.partition(b"\0")[0], text)
            return EncodedReply(b"=%d\r\n%b\r\n" % (len(body), body)) if client_resp3 else text
    raise TypeError(f"parts (length {len(parts)}) does not match the structure of ReplyTag {tag}")


def _decode_c_string(text: bytes) -> str:
    return text.partition(b"\0")[0].decode("latin-1")
