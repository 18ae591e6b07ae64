"""The stored row layout of a stream. Part of the stored format. All integers are big-endian.

    row        ID                         data                                  number
    entry      1, entry ID                prefixed fields and values
    group      2, group                   last ID, entries read (-1: unknown)
    consumer   3, prefixed group, name    active time (-1: never)               seen time
    pending    4, prefixed group, ID      delivery count, consumer name         delivery time

The first byte of a row ID is the tag shown above. An entry ID takes 16 bytes, and every other
integer in the data takes 8. A prefixed string is preceded by its length in 4 bytes. The header
contains the last ID, the maximum deleted ID and the number of entries ever added. When rows are
sorted by ID, each row comes after the rows that it refers to.
"""

from collections.abc import Iterable

ENTRY, GROUP, CONSUMER, PENDING = b"\x01", b"\x02", b"\x03", b"\x04"

_LENGTH_PREFIX_BYTES = 4
INTEGER_BYTES = 8


def prefix_with_length(text: bytes) -> bytes:
    return len(text).to_bytes(_LENGTH_PREFIX_BYTES) + text


def split_prefixed_string(data: bytes) -> tuple[bytes, bytes]:
    """Return the length-prefixed string at the start of `data`, and the remaining bytes."""
    end = _LENGTH_PREFIX_BYTES + int.from_bytes(data[:_LENGTH_PREFIX_BYTES])
    return data[_LENGTH_PREFIX_BYTES:end], data[end:]


def encode_fields(fields: Iterable[bytes]) -> bytes:
    return b"".join(map(prefix_with_length, fields))


def decode_fields(data: bytes) -> tuple[bytes, ...]:
    fields, end = [], 0
    while end < len(data):
        start = end + _LENGTH_PREFIX_BYTES
        end = start + int.from_bytes(data[end:start])
        fields.append(data[start:end])
    return tuple(fields)


def pack_integer(number: int) -> bytes:
    return number.to_bytes(INTEGER_BYTES, signed=True)


def unpack_integer(data: bytes) -> int:
    return int.from_bytes(data[:INTEGER_BYTES], signed=True)
