"""Convert a reply for an in-process client to the value that it would have parsed from RESP3.

Encoding a reply and parsing it again would be most of the cost of a `memory://` call, so replies
of common types are copied instead. Other replies, and those that might exceed the client's size
limit, are encoded, so that only the client's reader handles errors and enforces that limit.
"""

from collections.abc import Collection
from operator import length_hint
from types import NoneType
from typing import Any, Protocol

from keyrail.server.protocol.replies import OK, EncodedReply, PairsReply, Reply, SetReply

_MAX_FRAMING_BYTES = 40  # bounds RESP's overhead for a string or array, and a number's size
_SCALAR_TYPES = {bytes, int, float, NoneType}
_ARRAY_TYPES = {list, tuple, set, SetReply, PairsReply}


class ReplyEncoder(Protocol):
    """The part of `Session` that encodes a reply which cannot be copied."""

    def encode(self, reply: Reply) -> bytes: ...


class _UnsupportedReplyType(Exception):
    pass


def copy_reply(encoder: ReplyEncoder, reply: Reply, max_reply_bytes: int) -> object:
    """Return a copy of `reply` that shares no container with the engine, or an `EncodedReply`."""
    value: object = reply
    try:
        if type(reply) is bytes:
            size = len(reply)
        elif reply is OK:
            value, size = b"OK", 0
        elif type(reply) in _SCALAR_TYPES:
            size = 0
        else:
            value, size = _copy_value(reply)
        if size + _MAX_FRAMING_BYTES <= max_reply_bytes:
            return value
    except (_UnsupportedReplyType, MemoryError):
        pass
    return EncodedReply(encoder.encode(reply))


def _copy_value(reply: Any) -> tuple[object, int]:
    """Return a copy of `reply`, and an upper bound on its RESP size without its own framing."""
    reply_type = type(reply)
    if reply_type in _ARRAY_TYPES:
        return _copy_array(reply)
    if reply_type in _SCALAR_TYPES:
        return reply, length_hint(reply)
    if reply is OK:
        return b"OK", 0
    if reply_type is bool:
        return int(reply), 0
    if reply_type is dict:
        try:  # join checks the types and measures the size in one pass
            size = len(b"".join(reply)) + len(b"".join(reply.values()))
        except TypeError:
            raise _UnsupportedReplyType from None
        return reply.copy(), size + 2 * _MAX_FRAMING_BYTES * len(reply)
    raise _UnsupportedReplyType


def _copy_array(items: Collection[Any]) -> tuple[list[Any], int]:
    item_types = set(map(type, items))
    if item_types <= _SCALAR_TYPES:
        strings = items if bytes in item_types else ()
        size = sum(map(len if len(item_types) == 1 else length_hint, strings))
        return list(items), size + _MAX_FRAMING_BYTES * len(items)
    row_lengths = set(map(len, items)) if item_types <= {list, tuple} else set()
    if len(row_lengths) == 1 and 0 < row_lengths.pop() < len(items):  # a table: copy by column
        columns, sizes = zip(*map(_copy_array, zip(*items, strict=True)), strict=True)
        copies = list(map(list, zip(*columns, strict=True)))
    else:
        parts, sizes = zip(*map(_copy_value, items), strict=True)
        copies = list(parts)
    return copies, sum(sizes) + _MAX_FRAMING_BYTES * len(items)
