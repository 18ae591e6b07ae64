"""Bitmap commands. Bit 0 is the most significant bit of a string's first byte."""

import functools
import operator
import re

from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    require_int64,
    require_integer_in_range,
    require_keyword,
)
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError
from keyrail.server.protocol.replies import Reply
from keyrail.server.values.buffer import MAX_STRING_BYTES

_BLOCK_BYTES = 1 << 16  # bytes converted to one integer at a time, sized to fit the CPU cache
_SKIP_PATTERNS = (re.compile(rb"\xff*"), re.compile(rb"\x00*"))
_OPERATORS = {b"AND": operator.and_, b"OR": operator.or_, b"XOR": operator.xor}
_BITS_PER_UNIT = {b"BIT": 1, b"BYTE": 8}
_INVERSION_TABLE = bytes(range(255, -1, -1))


def parse_bit_offset(argument: bytes, scale: int = 1) -> int:
    error = "ERR bit offset is not an integer or out of range"
    return require_integer_in_range(argument, 0, (MAX_STRING_BYTES * 8 - 1) // scale, error) * scale


def read_bits(data: bytes | bytearray, offset: int, width: int) -> int:
    """Return `width` bits of `data`, starting at bit `offset`, as an unsigned integer.

    Bits past the end of `data` are 0.
    """
    start, stop = offset >> 3, (offset + width + 7) >> 3
    window = int.from_bytes(data[start:stop].ljust(stop - start, b"\0"))
    return window >> (stop * 8 - offset - width) & ((1 << width) - 1)


@command("GETBIT")
def getbit(session: Session, key: bytes, offset: bytes) -> Reply:
    position = parse_bit_offset(offset)
    return read_bits(session.db.get_string_view(key) or b"", position, 1)


@command("SETBIT")
def setbit(session: Session, key: bytes, offset: bytes, bit: bytes) -> Reply:
    index, shift = divmod(parse_bit_offset(offset), 8)
    new_bit = require_integer_in_range(bit, 0, 1, "ERR bit is not an integer or out of range")
    data = session.db.get_string_view(key) or b""
    needs_growth = index >= len(data)
    byte = 0 if needs_growth else data[index]
    old_bit = byte >> (7 - shift) & 1
    if needs_growth or old_bit != new_bit:
        buffer = session.db.get_string_buffer(key)
        buffer.write(index, (byte ^ (old_bit ^ new_bit) << (7 - shift)).to_bytes())
        session.db.mark_modified(key, buffer, "setbit")
    return old_bit


@command("BITCOUNT")
def bitcount(session: Session, key: bytes, *arguments: bytes) -> Reply:
    if len(arguments) > 3:
        raise CommandError(SYNTAX_ERROR)
    first_index, last_index, unit = _parse_range(*arguments)
    data = session.db.get_string_view(key) or b""
    start, stop = _to_bit_bounds(first_index, last_index, unit, len(data))
    if last_index < first_index < 0 or start >= stop:
        return 0
    end = (stop + 7) >> 3
    blocks = (
        data[offset : min(offset + _BLOCK_BYTES, end)]
        for offset in range(start >> 3, end, _BLOCK_BYTES)
    )
    total = sum(int.from_bytes(block).bit_count() for block in blocks)
    leading_bits = read_bits(data, start & ~7, start & 7)
    trailing_bits = read_bits(data, stop, -stop & 7)
    return total - leading_bits.bit_count() - trailing_bits.bit_count()


@command("BITPOS")
def bitpos(session: Session, key: bytes, bit: bytes, *arguments: bytes) -> Reply:
    search_bit = require_int64(bit)
    if search_bit not in (0, 1):
        raise CommandError("ERR The bit argument must be 1 or 0.")
    if len(arguments) > 3 or (len(arguments) == 3 and arguments[2].upper() not in _BITS_PER_UNIT):
        raise CommandError(SYNTAX_ERROR)
    first_index, last_index, unit = _parse_range(*arguments)
    data = session.db.get_string_view(key)
    if data is None:
        return -search_bit
    start, stop = _to_bit_bounds(first_index, last_index, unit, len(data))
    if start >= stop:
        return -1
    position = _find_bit(data, search_bit, start, stop)
    # If no end was specified, the string is treated as padded with zeros.
    return position if position < stop or (not search_bit and len(arguments) < 2) else -1


def _parse_range(
    first_index: bytes = b"0", last_index: bytes = b"-1", unit: bytes = b"BYTE"
) -> tuple[int, int, int]:
    """Return `first_index` and `last_index` as integers, and the number of bits per `unit`."""
    return (
        require_int64(first_index),
        require_int64(last_index),
        _BITS_PER_UNIT[require_keyword(unit, *_BITS_PER_UNIT)],
    )


def _to_bit_bounds(first_index: int, last_index: int, unit: int, size: int) -> tuple[int, int]:
    """Convert the inclusive range from `first_index` to `last_index` to slice bounds in bits.

    `unit` is the number of bits per index, and `size` is the length of the string in bytes.
    """
    length = size * 8 // unit
    first_index, last_index = (
        max(index + length, 0) if index < 0 else index for index in (first_index, last_index)
    )
    return first_index * unit, min(last_index + 1, length) * unit


def _find_bit(data: bytes | bytearray, search_bit: int, start: int, stop: int) -> int:
    """Return the offset of the first `search_bit` in `data`, or `stop` if there is none.

    The search covers the bit offsets in `range(start, stop)`.
    """
    while start < stop:
        width = min(8 - start % 8, stop - start)
        if bits := read_bits(data, start, width) ^ (0 if search_bit else (1 << width) - 1):
            return start + width - bits.bit_length()
        skip_match = _SKIP_PATTERNS[search_bit].match(data, (start >> 3) + 1, (stop + 7) >> 3)
        start = skip_match.end() * 8 if skip_match else stop
    return stop


@command("BITOP")
def bitop(session: Session, operation: bytes, destination: bytes, *keys: bytes) -> Reply:
    db, name = session.db, require_keyword(operation, b"NOT", *_OPERATORS)
    if name == b"NOT" and len(keys) > 1:
        raise CommandError("ERR BITOP NOT must be called with a single source key.")
    sources = [db.get_string_view(key) or b"" for key in keys]
    if name == b"NOT":
        result = bytes(sources[0].translate(_INVERSION_TABLE))
    else:
        result = _apply_bitwise_operation(name, sources)
    if result:
        db.put(destination, result, "set")
    else:
        db.delete(destination)
    return len(result)


def _apply_bitwise_operation(operation: bytes, sources: list[bytes | bytearray]) -> bytes:
    length, blocks = max(map(len, sources)), []
    for start in range(0, length, _BLOCK_BYTES):
        # Little-endian, so that a short source is padded with zeros at its end.
        numbers = (int.from_bytes(data[start : start + _BLOCK_BYTES], "little") for data in sources)
        block = functools.reduce(_OPERATORS[operation], numbers)
        blocks.append(block.to_bytes(min(_BLOCK_BYTES, length - start), "little"))
    return b"".join(blocks)
