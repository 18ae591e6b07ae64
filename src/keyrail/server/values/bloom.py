"""A scalable Bloom filter: a chain of sub-filters with growing capacity and shrinking error rate.

The hash functions, sizes and header match RedisBloom's. Both therefore return the same results,
including false positives, and BF.SCANDUMP can transfer a filter in either direction. The bit arrays
of all sub-filters are concatenated in one bytearray.

Stored rows: the header is the BF.SCANDUMP header. Each 1 KiB chunk of the bytearray that is not all
zeros is one row, whose ID is the chunk index.
"""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from keyrail.server.algorithms.murmur import MULTIPLIER, UINT64_MASK, compute_murmur64a
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.numbers import INT64_MAX
from keyrail.server.values.base import Element, Value

MAX_FILTER_BYTES = 1 << 30
# No error rate can be halved this many times, and no sub-filter uses more hash functions.
_MAX_SUB_FILTERS = 1100
_CHUNK_BYTES = 1024
_TIGHTENING_RATIO = 0.5
_LN2_SQUARED = 0.480453013918201
CHAIN_HEADER = struct.Struct("<QIII")  # item count, sub-filter count, options, expansion
# Bytes, bits, item count, error rate, bits per item, hash count, capacity, 0.
SUB_FILTER_HEADER = struct.Struct("<QQQddIQB")
_SCALING_OPTIONS, _NONSCALING_OPTIONS = 5, 13


@dataclass(slots=True)
class SubFilter:
    start: int
    """The byte offset of this sub-filter in `BloomFilter.data`."""
    length: int
    error_rate: float
    bits_per_item: float
    hash_count: int
    capacity: int
    item_count: int = 0


class BloomFilter(Value):
    __slots__ = ("data", "expansion", "scaling", "sub_filters")
    storage_type = "bloom"
    type_name = "MBbloom--"
    event_class = "d"

    def __init__(self, expansion: int = 2, scaling: bool = True) -> None:
        super().__init__()
        self.expansion = expansion
        self.scaling = scaling
        self.sub_filters: list[SubFilter] = []
        self.data = bytearray()

    def add_sub_filter(self, capacity: int, error_rate: float) -> None:
        """Append a sub-filter for `capacity` items.

        The sub-filter is sized to keep the total false positive rate within `error_rate`. Raises
        CommandError if the filter cannot grow any further.
        """
        error_rate *= _TIGHTENING_RATIO if self.scaling else 1
        if not error_rate or len(self.sub_filters) >= _MAX_SUB_FILTERS:
            raise CommandError("ERR problem inserting into filter")
        bits_per_item = -math.log(error_rate) / _LN2_SQUARED
        length = (max(int(capacity * bits_per_item), 1) + 63) // 64 * 8
        if len(self.data) + length > MAX_FILTER_BYTES:
            raise CommandError(f"ERR the filter would exceed {MAX_FILTER_BYTES} bytes")
        hash_count = math.ceil(math.log(2) * bits_per_item)
        sub_filter = SubFilter(
            len(self.data), length, error_rate, bits_per_item, hash_count, capacity
        )
        self.data += bytes(length)
        self.sub_filters.append(sub_filter)

    def __contains__(self, item: bytes) -> bool:
        return self._contains_hash(*_hash_item(item))

    def _contains_hash(self, first_hash: int, stride: int) -> bool:
        data = self.data
        for sub_filter in reversed(self.sub_filters):
            start, bit_count, hash_value = sub_filter.start, sub_filter.length * 8, first_hash
            for _ in range(sub_filter.hash_count):
                bit_index = hash_value % bit_count
                if not data[start + (bit_index >> 3)] >> (bit_index & 7) & 1:
                    break
                hash_value = hash_value + stride & UINT64_MASK
            else:
                return True
        return False

    def add(self, item: bytes) -> bool:
        """Add `item`, and return True if it was definitely absent before.

        Raises CommandError if the filter is full and cannot grow.
        """
        hash_value, stride = _hash_item(item)
        if self._contains_hash(hash_value, stride):
            return False
        sub_filter = self.sub_filters[-1]
        if sub_filter.item_count >= sub_filter.capacity:
            if not self.scaling:
                raise CommandError("ERR non scaling filter is full")
            self.add_sub_filter(sub_filter.capacity * self.expansion, sub_filter.error_rate)
            sub_filter = self.sub_filters[-1]
        data, dirty_ids = self.data, self.dirty
        start, bit_count = sub_filter.start, sub_filter.length * 8
        for _ in range(sub_filter.hash_count):
            bit_index = hash_value % bit_count
            data[byte_index := start + (bit_index >> 3)] |= 1 << (bit_index & 7)
            if dirty_ids is not None:
                dirty_ids.add(_encode_chunk_id(byte_index // _CHUNK_BYTES))
            hash_value = hash_value + stride & UINT64_MASK
        sub_filter.item_count += 1
        return True

    def write(self, offset: int, data: bytes) -> None:
        """Overwrite existing bytes of the bit array with `data`, starting at `offset`."""
        self.data[offset : offset + len(data)] = data
        if self.dirty is not None:
            self.dirty.update(map(_encode_chunk_id, _get_chunk_indexes(offset, offset + len(data))))

    def count_items(self) -> int:
        return sum(sub_filter.item_count for sub_filter in self.sub_filters)

    def should_delete(self) -> bool:
        return False

    def estimate_size(self) -> int:
        return 200 + 240 * len(self.sub_filters) + self.data.__sizeof__()

    def encode_header(self) -> bytes:
        options = _SCALING_OPTIONS if self.scaling else _NONSCALING_OPTIONS
        parts = [
            CHAIN_HEADER.pack(self.count_items(), len(self.sub_filters), options, self.expansion)
        ]
        for sub_filter in self.sub_filters:
            sizes = sub_filter.length, sub_filter.length * 8, sub_filter.item_count
            rates = sub_filter.error_rate, sub_filter.bits_per_item, sub_filter.hash_count
            parts.append(SUB_FILTER_HEADER.pack(*sizes, *rates, sub_filter.capacity, 0))
        return b"".join(parts)

    def iter_elements(self) -> Iterator[Element]:
        chunk_ids = map(_encode_chunk_id, _get_chunk_indexes(0, len(self.data)))
        return filter(None, map(self.get_element, chunk_ids))

    def get_element(self, element_id: bytes) -> Element | None:
        offset = int.from_bytes(element_id) * _CHUNK_BYTES
        chunk = bytes(self.data[offset : offset + _CHUNK_BYTES])
        return None if chunk == bytes(len(chunk)) else Element(element_id, chunk)

    @classmethod
    def from_elements(cls, header: bytes, elements: Iterable[Element]) -> Self:
        """Rebuild a filter. Raises ValueError or struct.error if `header` is invalid.

        `header` is untrusted, because clients supply it through BF.LOADCHUNK.
        """
        _, _, options, expansion = CHAIN_HEADER.unpack_from(header)
        bloom, end = cls(expansion, options == _SCALING_OPTIONS), 0
        for fields in SUB_FILTER_HEADER.iter_unpack(header[CHAIN_HEADER.size :]):
            length, _, item_count, error_rate, bits_per_item, hash_count, capacity, _ = fields
            if not (
                length and capacity and 0 < error_rate < 1 and 0 < hash_count <= _MAX_SUB_FILTERS
            ):
                raise ValueError(
                    "sub-filter must have length > 0, capacity > 0, 0 < error_rate < 1 and "
                    f"0 < hash_count <= {_MAX_SUB_FILTERS}, "
                    f"not {length=}, {capacity=}, {error_rate=}, {hash_count=}"
                )
            bloom.sub_filters.append(
                SubFilter(end, length, error_rate, bits_per_item, hash_count, capacity, item_count)
            )
            end += length
        within_limits = end <= MAX_FILTER_BYTES and bloom.count_items() <= INT64_MAX
        is_usable = 0 < len(bloom.sub_filters) <= _MAX_SUB_FILTERS and (
            expansion or not bloom.scaling
        )
        if not (within_limits and is_usable and bloom.encode_header() == header):
            raise ValueError(
                f"Bloom filter header must be canonical, with 1 to {_MAX_SUB_FILTERS} sub-filters, "
                f"at most {MAX_FILTER_BYTES} bytes and {INT64_MAX} items, and expansion > 0 if "
                f"scaling; it has {len(bloom.sub_filters)} sub-filters, {end} bytes, "
                f"{bloom.count_items()} items and {expansion=}"
            )
        bloom.data = bytearray(end)
        with memoryview(bloom.data) as view:  # a memoryview rejects a chunk that overruns the array
            for element_id, chunk, _ in elements:
                offset = int.from_bytes(element_id) * _CHUNK_BYTES
                view[offset : offset + len(chunk)] = chunk
        return bloom


def _hash_item(item: bytes) -> tuple[int, int]:
    """Return the initial hash of `item` and the stride, for double hashing."""
    first_hash = compute_murmur64a(item, MULTIPLIER)
    return first_hash, compute_murmur64a(item, first_hash)


def _get_chunk_indexes(start: int, stop: int) -> range:
    return range(start // _CHUNK_BYTES, (stop + _CHUNK_BYTES - 1) // _CHUNK_BYTES)


def _encode_chunk_id(chunk_index: int) -> bytes:
    return chunk_index.to_bytes(4)
