"""Parsing and formatting of stream entry IDs.

An ID is one 128-bit integer, with the milliseconds in the high 64 bits and the sequence number in
the low 64 bits. IDs can therefore be compared and incremented as integers.
"""

import re

from keyrail.server.protocol.errors import CommandError

SEQUENCE_BITS = 64
MAX_ID_PART = (1 << SEQUENCE_BITS) - 1
MAX_ID = (1 << 2 * SEQUENCE_BITS) - 1
ID_BYTES = 16
INVALID_ID = "ERR Invalid stream ID specified as stream command argument"

_ID_PATTERN = re.compile(rb"\s*+\+?(\d++)(?:-\s*+\+?(\d++))?")
_MAX_ID_TEXT_BYTES = 127


def format_id(entry_id: int) -> bytes:
    return b"%d-%d" % (entry_id >> SEQUENCE_BITS, entry_id & MAX_ID_PART)


def try_parse_id(text: bytes, default_sequence: int = 0) -> int | None:
    match = _ID_PATTERN.fullmatch(text) if len(text) <= _MAX_ID_TEXT_BYTES else None
    if match is None:
        return None
    milliseconds, sequence = int(match[1]), int(match[2] or default_sequence)
    if (milliseconds | sequence) > MAX_ID_PART:
        return None
    return milliseconds << SEQUENCE_BITS | sequence


def parse_id(text: bytes, default_sequence: int = 0) -> int:
    entry_id = try_parse_id(text, default_sequence)
    if entry_id is None:
        raise CommandError(INVALID_ID)
    return entry_id


def parse_range_bound(text: bytes, default_sequence: int = 0) -> int:
    """Parse `text` as an ID, or as `-` (the minimum ID) or `+` (the maximum ID).

    `default_sequence` is the sequence number if `text` omits it.
    """
    return 0 if text == b"-" else MAX_ID if text == b"+" else parse_id(text, default_sequence)


def parse_range_start(text: bytes) -> int:
    """Parse `text` into the first ID of a range. An ID with a `(` prefix is excluded."""
    if not text.startswith(b"("):
        return parse_range_bound(text)
    if (entry_id := parse_id(text[1:])) == MAX_ID:
        raise CommandError("ERR invalid start ID for the interval")
    return entry_id + 1


def parse_range_end(text: bytes) -> int:
    """Parse `text` into the last ID of a range. An ID with a `(` prefix is excluded."""
    if not text.startswith(b"("):
        return parse_range_bound(text, MAX_ID_PART)
    if (entry_id := parse_id(text[1:], MAX_ID_PART)) == 0:
        raise CommandError("ERR invalid end ID for the interval")
    return entry_id - 1
