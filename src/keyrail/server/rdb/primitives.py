"""The lengths, numbers and strings of the RDB format, and its checksum.

The two high bits of a length's first byte select its size: 6 bits, 14 bits, or 32 or 64 bits in the
following bytes. A string is a length and that many bytes. If both high bits are set, the string is
instead stored as an integer or compressed with LZF.
"""

import functools
import struct
from collections.abc import Callable
from typing import BinaryIO

import lzf

from keyrail.server.rdb.errors import RdbError

CHECKSUM_BYTES = 8
MAX_DECOMPRESSED_BYTES = 1 << 30

_LENGTH_14, _LENGTH_32, _LENGTH_64 = 0x40, 0x80, 0x81
_INTEGER_SIZES = {0xC0: 1, 0xC1: 2, 0xC2: 4}
_COMPRESSED = 0xC3
MAX_LZF_RATIO = 88  # the longest back reference is 3 bytes that stand for 264
_MIN_BYTES_TO_COMPRESS = 64
_DOUBLE = struct.Struct("<d")
_SHORT_LENGTHS = [bytes([length]) for length in range(_LENGTH_14)]


class RdbReader:
    """Reads the first `size` bytes of `stream`, which is at its start. Methods raise RdbError."""

    __slots__ = ("_read", "max_decompressed_bytes", "offset", "size")

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.offset = 0
        self.size = size
        self.max_decompressed_bytes = MAX_DECOMPRESSED_BYTES
        """The limit for one compressed string."""
        self._read = stream.read

    def read_bytes(self, count: int) -> bytes:
        end = self.offset + count
        if end > self.size or len(data := self._read(count)) < count:
            reason = (
                f"the data is truncated: {count} bytes are required, but it ends at {self.size}"
            )
            raise RdbError(reason, self.offset)
        self.offset = end
        return data

    def read_byte(self) -> int:
        return self.read_bytes(1)[0]

    def read_int64(self) -> int:
        return int.from_bytes(self.read_bytes(8), "little", signed=True)

    def read_double(self) -> float:
        number: float = _DOUBLE.unpack(self.read_bytes(8))[0]
        return number

    def read_length(self) -> int:
        """Read an unsigned integer in the variable-size encoding of lengths."""
        return self._finish_length(self.read_bytes(1)[0])

    def read_count(self) -> int:
        """Read the number of the following items, each of which takes at least one byte."""
        offset, count = self.offset, self.read_length()
        if count > self.size - self.offset:
            reason = (
                f"the data is truncated: {count} items are required, but it ends at {self.size}"
            )
            raise RdbError(reason, offset)
        return count

    def read_string(self) -> bytes:
        first_byte = self.read_bytes(1)[0]
        if first_byte < _LENGTH_14:
            return self.read_bytes(first_byte)
        if size := _INTEGER_SIZES.get(first_byte):
            return b"%d" % int.from_bytes(self.read_bytes(size), "little", signed=True)
        if first_byte == _COMPRESSED:
            return self._read_compressed_string()
        return self.read_bytes(self._finish_length(first_byte))

    def _finish_length(self, first_byte: int) -> int:
        if first_byte < _LENGTH_14:
            return first_byte
        if first_byte < _LENGTH_32:
            return (first_byte - _LENGTH_14) << 8 | self.read_byte()
        if first_byte > _LENGTH_64:
            raise RdbError(f"0x{first_byte:02x} does not start a length", self.offset - 1)
        return int.from_bytes(self.read_bytes(4 if first_byte == _LENGTH_32 else 8))

    def _read_compressed_string(self) -> bytes:
        offset, stored_size, size = self.offset - 1, self.read_length(), self.read_length()
        compressed_data = self.read_bytes(stored_size)
        max_size = min(stored_size * MAX_LZF_RATIO, self.max_decompressed_bytes)
        if not 0 < size <= max_size:
            reason = f"an LZF string must expand to between 1 and {max_size} bytes, not {size}"
            raise RdbError(reason, offset)
        try:
            data: bytes | None = lzf.decompress(compressed_data, size)
        except ValueError:
            data = None
        if data is None or len(data) != size:
            raise RdbError(f"an LZF string does not expand to its stated {size} bytes", offset)
        return data


def encode_length(length: int) -> bytes:
    if length < _LENGTH_14:
        return _SHORT_LENGTHS[length]
    if length < 1 << 14:
        return (_LENGTH_14 << 8 | length).to_bytes(2)
    if length < 1 << 32:
        return (_LENGTH_32 << 32 | length).to_bytes(5)
    return (_LENGTH_64 << 64 | length).to_bytes(9)


def encode_string(data: bytes) -> bytes:
    """Encode `data`, compressed if that saves at least an eighth of its size."""
    if (size := len(data)) < _MIN_BYTES_TO_COMPRESS:
        return _SHORT_LENGTHS[size] + data
    compressed_data: bytes | None = lzf.compress(data, size - size // 8)
    if compressed_data is None:
        return encode_length(size) + data
    sizes = encode_length(len(compressed_data)) + encode_length(size)
    return bytes([_COMPRESSED]) + sizes + compressed_data


def encode_int64(number: int) -> bytes:
    return number.to_bytes(8, "little", signed=True)


encode_double = _DOUBLE.pack


def compute_checksum(data: bytes | memoryview, previous_checksum: int = 0) -> int:
    """Return the CRC-64 of `data`, which follows data whose checksum is `previous_checksum`."""
    return _load_crc_function()(data, previous_checksum)


@functools.cache
def _load_crc_function() -> Callable[[bytes | memoryview, int], int]:
    import anycrc  # most engines never need it, and it would slow the start of each one

    function: Callable[[bytes | memoryview, int], int] = anycrc.Model("CRC64-REDIS").calc
    return function
