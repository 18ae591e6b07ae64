"""Encode a command as RESP.

`hiredis.pack_command` is not used. It is slower for short commands, holds up to four copies of its
input, and crashes the process when `repr` of a number fails.
"""

import operator
import sys
from collections.abc import Sequence
from typing import Any, SupportsIndex

SHORT_ARGUMENT_LENGTH = 1024
"""`pack_short_command` accepts a `str` or `bytes` that is shorter than this."""

_MAX_UNMEASURED_ARGUMENTS = 1024
_STRING_TYPES = (str, bytes)
_MAX_SHORT_BYTES = 4 * SHORT_ARGUMENT_LENGTH  # in UTF-8
_BULK_HEADERS = [b"$%d" % size for size in range(_MAX_SHORT_BYTES)]
_join_lines = b"\r\n".join


def pack_arguments(args: Sequence[Any], limit: int = sys.maxsize) -> bytes:
    """Return `args` as a RESP array.

    To avoid copying a large command, it may return b"" if the result would exceed `limit` bytes.
    Raises TypeError for an argument that is not text, bytes or a number, and ValueError for one
    that cannot be encoded as UTF-8.
    """
    if len(args) > _MAX_UNMEASURED_ARGUMENTS and (
        sum(len(arg) for arg in args if isinstance(arg, _STRING_TYPES)) > limit
    ):
        return b""
    lines = [b"*%d" % len(args)]
    for arg in args:
        if type(arg) is str:
            if len(arg) >= limit:
                return b""
            arg = arg.encode()
        elif type(arg) is not bytes:
            if type(arg) is int:
                arg = b"%d" % arg
            elif isinstance(arg, _STRING_TYPES) and len(arg) >= limit:
                return b""
            else:
                arg = _convert_to_bytes(arg)
        if (size := len(arg)) < _MAX_SHORT_BYTES:
            lines.append(_BULK_HEADERS[size])
        elif (limit := limit - size) > 0:
            lines.append(b"$%d" % size)
        else:
            return b""
        lines.append(arg)
    lines.append(b"")
    return _join_lines(lines)


def pack_short_command(name: bytes, key: str, value: str | bytes | None = None) -> bytes:
    """Return the result of `pack_arguments` for `name`, `key` and any `value`, in half the time.

    Each must be shorter than `SHORT_ARGUMENT_LENGTH`.
    """
    headers, key_data = _BULK_HEADERS, key.encode()
    name_header, key_header = headers[len(name)], headers[len(key_data)]
    if value is None:
        return _join_lines((b"*2", name_header, name, key_header, key_data, b""))
    data = value.encode() if isinstance(value, str) else value
    return _join_lines(
        (b"*3", name_header, name, key_header, key_data, headers[len(data)], data, b"")
    )


def _convert_to_bytes(arg: object) -> bytes:
    if isinstance(arg, float):
        return float.__repr__(arg).encode()
    if isinstance(arg, str):
        return str.encode(arg)
    if isinstance(arg, bytes | memoryview):
        return bytes(memoryview(arg))
    if isinstance(arg, SupportsIndex) and not isinstance(arg, bool):  # such as an IntEnum
        return b"%d" % operator.index(arg)
    raise TypeError(type(arg).__name__)
