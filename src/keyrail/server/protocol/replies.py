"""The reply types that handlers return, and their encoding as RESP2 or RESP3.

    bytes  bulk string     int, bool    integer     None  null      float  double
    str    simple string   list, tuple  array       dict  map       set    set

The classes below cover the other RESP types. A reply is encoded before the next command runs, so a
handler can return a stored container without copying it.
"""

from collections.abc import Collection, Mapping, Sequence, Set
from enum import Enum
from itertools import chain
from typing import Any, Final, TypeAlias

from keyrail.server.protocol.errors import REPLY_TOO_LARGE, CommandError
from keyrail.server.protocol.numbers import format_double

MAX_REPLY_BYTES = 1 << 30
MAX_REPEATED_ITEMS = 1 << 24
"""The maximum length of a reply whose length the client chooses (SRANDMEMBER key -N)."""


class SpecialReply(Enum):
    NULL_ARRAY = (b"*-1\r\n", b"_\r\n")
    TRUE = (b":1\r\n", b"#t\r\n")
    FALSE = (b":0\r\n", b"#f\r\n")
    NO_REPLY = (b"", b"")


Reply: TypeAlias = (
    "bytes | int | float | str | Sequence[Reply] | Mapping[Any, Reply] | Set[bytes] "
    "| SpecialReply | EncodedReply | CommandError | None"
)
OK: Final = "OK"
NULL_ARRAY: Final = SpecialReply.NULL_ARRAY
NO_REPLY: Final = SpecialReply.NO_REPLY


def to_boolean_reply(flag: bool) -> SpecialReply:
    """Return `flag` as a RESP3 boolean. A plain `bool` is encoded as an integer."""
    return SpecialReply.TRUE if flag else SpecialReply.FALSE


class SetReply(list[Reply]):
    """A RESP3 set, represented as a list."""


class FlatMapReply(list[Reply]):
    """A RESP3 map, represented as a list of alternating keys and values."""


class PairsReply(list[tuple[Reply, Reply]]):
    """An array of pairs in RESP3, flattened in RESP2 (ZRANGE WITHSCORES)."""


class PushMessage(list[Reply]):
    """An out-of-band message."""


class VerbatimString(bytes):
    """Human-readable text such as INFO's: a verbatim string in RESP3. It must not be nested."""


class EncodedReply:
    """A reply that is already encoded, and is sent unchanged."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data


BULK_HEADERS = [b"$%d" % size for size in range(1024)]
_BULK_PREFIXES = [header + b"\r\n" for header in BULK_HEADERS]


def encode_reply(reply: Reply, resp3: bool) -> bytes:
    """Encode `reply` as RESP3 or RESP2. Raise CommandError if it would exceed MAX_REPLY_BYTES."""
    if type(reply) is bytes:
        if (size := len(reply)) < 1024:
            return _BULK_PREFIXES[size] + reply + b"\r\n"
        return b"\r\n".join((b"$%d" % size, reply, b""))
    if reply is OK:
        return b"+OK\r\n"
    if isinstance(reply, int):
        return b":%d\r\n" % reply
    if reply is None:
        return b"_\r\n" if resp3 else b"$-1\r\n"
    if isinstance(reply, (list, tuple, dict, set)):
        return _encode_container(reply, resp3)
    return _encode_scalar(reply, resp3)


def _encode_scalar(reply: Reply, resp3: bool) -> bytes:
    if isinstance(reply, float):
        text = format_double(reply)
        return b",%b\r\n" % text if resp3 else b"$%d\r\n%b\r\n" % (len(text), text)
    if isinstance(reply, str):
        return b"+%b\r\n" % _encode_line(reply)
    if isinstance(reply, SpecialReply):
        return reply.value[resp3]
    if isinstance(reply, CommandError):
        return b"-%b\r\n" % _encode_line(reply.message)
    if isinstance(reply, EncodedReply):
        return reply.data
    if isinstance(reply, VerbatimString):
        return (
            b"=%d\r\ntxt:%b\r\n" % (len(reply) + 4, reply)
            if resp3
            else encode_reply(reply[:], False)
        )
    raise TypeError(f"cannot encode a value of type {type(reply).__name__} as a reply")


def _encode_line(text: str) -> bytes:
    return text.replace("\r", " ").replace("\n", " ").encode("latin-1", "replace")


def _encode_container(reply: Collection[Any], resp3: bool) -> bytes:
    reply_type = type(reply)
    if reply_type is list or reply_type is tuple:
        return _encode_array(reply, resp3)
    if isinstance(reply, dict):
        flat_items: list[Reply] = [None] * (2 * len(reply))
        flat_items[::2], flat_items[1::2] = reply, reply.values()
        reply_type, reply = FlatMapReply, flat_items
    elif reply_type is PairsReply and not resp3:
        reply = tuple(chain.from_iterable(reply))
    data = _encode_array(reply, resp3)
    if not resp3 or reply_type is PairsReply:
        return data
    if reply_type is FlatMapReply:
        return b"%%%d" % (len(reply) // 2) + data[data.index(b"\r") :]
    return (b">" if reply_type is PushMessage else b"~") + data[1:]


def _encode_array(items: Collection[Any], resp3: bool) -> bytes:
    if 3 < len(items) < MAX_REPLY_BYTES // len(BULK_HEADERS):
        try:  # most arrays hold only short bulk strings, and anything else fails here
            headers = [BULK_HEADERS[len(item)] for item in items]
            lines = [b""] * (2 * len(headers) + 2)
            lines[0], lines[1:-1:2], lines[2::2] = b"*%d" % len(headers), headers, items
            return b"\r\n".join(lines)
        except (TypeError, IndexError):
            pass
    parts = [b"*%d\r\n" % len(items)]
    size = 0
    for item in items:
        part = encode_reply(item, resp3)
        size += len(part)
        if size > MAX_REPLY_BYTES:
            raise CommandError(REPLY_TOO_LARGE)
        parts.append(part)
    return b"".join(parts)
