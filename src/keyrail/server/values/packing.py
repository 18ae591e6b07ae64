"""The packed form of a small hash, set or sorted set: its dict, serialized to one bytes object.

A dict of 3 short fields takes about 500 bytes with its keys and values, and 100 when packed. A read
unpacks a temporary copy, so the limits below bound the time that packing adds to a command. A write
keeps the dict, until the database calls `Value.pack` at the next write to another value. A size
estimate anticipates that call, so it is too low for at most one small value in each database.

The packed form never leaves the process, so it is not part of any stored format.
"""

import marshal
from collections.abc import Callable
from typing import Any

from keyrail.server.values.allocation import BYTES_OVERHEAD

MAX_PACKED_MEMBERS = 8
MAX_PACKED_CONTENT_BYTES = 512

_MARSHAL_VERSION = 2  # later versions spend time on finding shared objects
_MAX_FRAMING_BYTES_PER_MEMBER = 14  # includes a score


def estimate_packed_size(member_count: int, content_bytes: int) -> int:
    return BYTES_OVERHEAD + _MAX_FRAMING_BYTES_PER_MEMBER * member_count + content_bytes


def pack_members(members: dict[bytes, bytes] | dict[bytes, float]) -> bytes:
    return marshal.dumps(members, _MARSHAL_VERSION)


unpack_members: Callable[[bytes], dict[bytes, Any]] = marshal.loads
"""Return a new dict with the contents and the order that `pack_members` was given."""
