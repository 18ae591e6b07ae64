"""The compact containers in which Redis packs a small collection into one string.

Each decoder returns the items in order, with integers as their decimal text. It raises ValueError,
IndexError or struct.error for a malformed container, which `read_container` converts to RdbError.

A listpack item ends with its own size, the back length, in groups of 7 bits. For the largest size
that fits in 2, 3 or 4 groups, Redis 7.4 and Valkey 9.0 pad it with a zero byte, and Redis 8.8 and
Valkey 9.1 do not. Each misreads the other's form. The decoder accepts both, and the encoder must be
told which to write. Only a string with one of `AMBIGUOUS_STRING_SIZES` is affected.
"""

import re
import struct
from collections.abc import Callable, Iterator, Sequence

from keyrail.server.rdb.errors import RdbError
from keyrail.server.rdb.primitives import RdbReader

AMBIGUOUS_STRING_SIZES = [(1 << bits) - 1 - 5 for bits in (14, 21, 28)]  # its prefix has 5 bytes

_END = 0xFF
_UNKNOWN_COUNT = 0xFFFF
_LISTPACK_HEADER = struct.Struct("<IH")  # size, item count
_LISTPACK_INTEGER_SIZES = {0xF1: 2, 0xF2: 3, 0xF3: 4, 0xF4: 8}
_ZIPLIST_HEADER = struct.Struct("<IIH")  # size, offset of the last item, item count
_ZIPLIST_INTEGER_SIZES = {0xFE: 1, 0xC0: 2, 0xF0: 3, 0xD0: 4, 0xE0: 8}
_INTSET_HEADER = struct.Struct("<II")  # item size, item count
_INTSET_FORMATS = {2: "h", 4: "i", 8: "q"}
_LONG_LENGTH = 0xFE  # in a ziplist or a zipmap, 4 bytes of length follow
_SMALL_INTEGERS = [b"%d" % number for number in range(0x80)]

ContainerDecoder = Callable[[bytes], list[bytes]]


def read_container(reader: RdbReader, decode: ContainerDecoder) -> list[bytes]:
    """Read a string, and return the items that `decode` finds in it. Raise RdbError."""
    offset, data = reader.offset, reader.read_string()
    try:
        return decode(data)
    except ValueError as error:
        reason = str(error)
    except (IndexError, struct.error):
        reason = f"an item extends past its {len(data)} bytes"
    raise RdbError(f"invalid {decode.__name__.removeprefix('decode_')}: {reason}", offset)


def decode_listpack(data: bytes) -> list[bytes]:
    """Each item is a tag, its content, and their size for backward traversal."""
    size, count = _LISTPACK_HEADER.unpack_from(data)
    items, start = [], _LISTPACK_HEADER.size
    while (tag := data[start]) != _END:
        if tag < 0x80:
            end = start + 1
            items.append(_SMALL_INTEGERS[tag])
        elif tag < 0xC0:
            end = start + 1 + (tag & 0x3F)
            items.append(data[start + 1 : end])
        elif tag < 0xE0:  # a signed 13-bit integer
            end = start + 2
            items.append(b"%d" % (((tag & 0x0F) << 8 | data[start + 1]) - ((tag & 0x10) << 8)))
        elif tag < 0xF0:
            end = start + 2 + ((tag & 0x0F) << 8 | data[start + 1])
            items.append(data[start + 2 : end])
        elif tag == 0xF0:
            end = start + 5 + int.from_bytes(data[start + 1 : start + 5], "little")
            items.append(data[start + 5 : end])
        elif tag in _LISTPACK_INTEGER_SIZES:
            end = start + 1 + _LISTPACK_INTEGER_SIZES[tag]
            items.append(_format_integer(data[start + 1 : end]))
        else:
            raise ValueError(f"unknown item tag 0x{tag:02x}")
        start = end + 1 if end - start < 0x80 else _skip_back_length(data, start, end)
    _check_header(data, size, start, count, len(items))
    return items


def _skip_back_length(data: bytes, start: int, end: int) -> int:
    """Return the offset after the size field of the item from `start` to `end`."""
    field_size = ((end - start).bit_length() + 6) // 7
    return end + field_size + (data[end] == 0)


def iter_paddings(listpack: bytes) -> Iterator[bool]:
    """Yield whether each ambiguous item of `listpack` is padded, without decoding it.

    Content that only looks like the start of such an item adds a meaningless result.
    """
    for size in AMBIGUOUS_STRING_SIZES:
        for match in re.finditer(re.escape(_encode_long_prefix(size)), listpack):
            yield listpack.startswith(b"\x00", match.end() + size)


def encode_listpack(items: Sequence[bytes | int], pads_back_lengths: bool) -> bytes:
    """Encode `items`. Integers must fit in 64 signed bits."""
    body = b"".join([_encode_listpack_item(item, pads_back_lengths) for item in items])
    size, count = _LISTPACK_HEADER.size + len(body) + 1, min(len(items), _UNKNOWN_COUNT)
    return _LISTPACK_HEADER.pack(size, count) + body + bytes([_END])


def _encode_listpack_item(item: bytes | int, pads_back_lengths: bool) -> bytes:
    if isinstance(item, int):
        if 0 <= item < 0x80:
            return bytes([item, 1])
        if -0x1000 <= item < 0x1000:
            return (0xC000 | item & 0x1FFF).to_bytes(2) + b"\x02"
        return b"\xf4" + item.to_bytes(8, "little", signed=True) + b"\x09"
    if (size := len(item)) < 0x40:
        return b"%c%b%c" % (0x80 | size, item, size + 1)
    prefix = (0xE000 | size).to_bytes(2) if size < 0x1000 else _encode_long_prefix(size)
    is_padded = pads_back_lengths and size in AMBIGUOUS_STRING_SIZES
    return prefix + item + _encode_back_length(len(prefix) + size, is_padded)


def _encode_long_prefix(string_size: int) -> bytes:
    return b"\xf0" + string_size.to_bytes(4, "little")


def _encode_back_length(size: int, is_padded: bool) -> bytes:
    """Encode `size` in groups of 7 bits. Every byte but the first has its high bit set."""
    field_size = (size.bit_length() + 6) // 7 + is_padded
    first_group, *groups = (size >> 7 * index & 0x7F for index in reversed(range(field_size)))
    return bytes([first_group, *(group | 0x80 for group in groups)])


def decode_ziplist(data: bytes) -> list[bytes]:
    """Each item is the size of the previous item, a tag, and its content."""
    size, _, count = _ZIPLIST_HEADER.unpack_from(data)
    items, end = [], _ZIPLIST_HEADER.size
    while data[end] != _END:
        start = end + (5 if data[end] == _LONG_LENGTH else 1)
        if (tag := data[start]) < 0x40:
            end = start + 1 + tag
            items.append(data[start + 1 : end])
        elif tag < 0x80:
            end = start + 2 + ((tag & 0x3F) << 8 | data[start + 1])
            items.append(data[start + 2 : end])
        elif tag < 0xC0:
            end = start + 5 + int.from_bytes(data[start + 1 : start + 5])
            items.append(data[start + 5 : end])
        elif tag in _ZIPLIST_INTEGER_SIZES:
            end = start + 1 + _ZIPLIST_INTEGER_SIZES[tag]
            items.append(_format_integer(data[start + 1 : end]))
        elif 0xF1 <= tag <= 0xFD:
            end = start + 1
            items.append(_SMALL_INTEGERS[tag - 0xF1])
        else:
            raise ValueError(f"unknown item tag 0x{tag:02x}")
    _check_header(data, size, end, count, len(items))
    return items


def decode_intset(data: bytes) -> list[bytes]:
    item_size, count = _INTSET_HEADER.unpack_from(data)
    if item_size not in _INTSET_FORMATS or len(data) != _INTSET_HEADER.size + item_size * count:
        raise ValueError(f"{len(data)} bytes do not hold {count} integers of {item_size} bytes")
    numbers = struct.unpack_from(f"<{count}{_INTSET_FORMATS[item_size]}", data, _INTSET_HEADER.size)
    return [b"%d" % number for number in numbers]


def decode_zipmap(data: bytes) -> list[bytes]:
    """Each item is a length and its content. A value also has a count of padding bytes."""
    items: list[bytes] = []
    start = 1
    while (size := data[start]) != _END:
        if size == _LONG_LENGTH:
            size, start = int.from_bytes(data[start + 1 : start + 5], "little"), start + 4
        padding_size, start = (data[start + 1], start + 2) if len(items) & 1 else (0, start + 1)
        items.append(data[start : start + size])
        start += size + padding_size
    _check_header(data, len(data), start, _UNKNOWN_COUNT, len(items))
    return items


def _format_integer(data: bytes) -> bytes:
    return b"%d" % int.from_bytes(data, "little", signed=True)


def _check_header(data: bytes, size: int, end_offset: int, count: int, item_count: int) -> None:
    if not len(data) == size == end_offset + 1:
        raise ValueError(f"it has {len(data)} bytes, states {size} and ends after {end_offset + 1}")
    if count not in (item_count, _UNKNOWN_COUNT):
        raise ValueError(f"it has {item_count} items, but states {count}")
