"""The entries of a stream, sorted by ID.

Entries are grouped in blocks with the same size limits as the nodes of Redis's radix tree.
Appending takes constant time, and a lookup takes two binary searches. Approximate trimming (`~`)
removes only whole blocks, so it retains the same entries as Redis.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeAlias

from keyrail.server.values.allocation import BYTES_OVERHEAD

Fields: TypeAlias = Sequence[bytes]
Entry: TypeAlias = tuple[int, Fields]

_BYTES_PER_BLOCK = 300
_BYTES_PER_ENTRY = 120
_BYTES_PER_FIELD = BYTES_OVERHEAD + 8


class StreamLog(Protocol):
    """What `EntryLog` and `PagedEntryLog` have in common. `EntryLog` documents the members."""

    @property
    def length(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def first_id(self) -> int: ...
    @property
    def top_id(self) -> int: ...
    @property
    def block_count(self) -> int: ...
    def append(
        self, entry_id: int, fields: Fields, max_block_entries: int, max_block_bytes: int
    ) -> None: ...
    def get_fields(self, entry_id: int) -> Fields | None: ...
    def delete(self, entry_id: int) -> bool: ...
    def iter_range(self, start: int, end: int) -> Iterator[Entry]: ...
    def iter_range_reversed(self, start: int, end: int) -> Iterator[Entry]: ...
    def trim(
        self, max_count: int, min_id: int, full_blocks_only: bool
    ) -> tuple[int, list[int]]: ...


class _EntryBlock:
    __slots__ = ("appended_bytes", "appended_count", "fields", "ids")

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.fields: list[Fields] = []
        self.appended_count = self.appended_bytes = 0  # deletions do not decrease these


class EntryLog:
    __slots__ = ("_block_start_ids", "_blocks", "length", "size")

    def __init__(self) -> None:
        self._blocks: list[_EntryBlock] = []  # no block is empty
        self._block_start_ids: list[int] = []  # the first ID appended to each block
        self.length = 0
        self.size = 0

    @property
    def first_id(self) -> int:
        """The lowest entry ID, or 0 if the log is empty."""
        return self._blocks[0].ids[0] if self._blocks else 0

    @property
    def top_id(self) -> int:
        """The highest entry ID, or 0 if the log is empty."""
        return self._blocks[-1].ids[-1] if self._blocks else 0

    @property
    def block_count(self) -> int:
        return len(self._blocks)

    def append(
        self, entry_id: int, fields: Fields, max_block_entries: int, max_block_bytes: int
    ) -> None:
        """Append the entry `entry_id` with `fields`, starting a new block if the last one is full.

        `max_block_entries` and `max_block_bytes` limit the size of a block; 0 disables a limit.
        """
        field_bytes = sum(map(len, fields))
        block = self._blocks[-1] if self._blocks else None
        if (
            block is None
            or 0 < max_block_entries <= block.appended_count
            or 0 < max_block_bytes <= block.appended_bytes + field_bytes
        ):
            self._blocks.append(block := _EntryBlock())
            self._block_start_ids.append(entry_id)
            self.size += _BYTES_PER_BLOCK
        block.ids.append(entry_id)
        block.fields.append(fields)
        block.appended_count += 1
        block.appended_bytes += field_bytes
        self.length += 1
        self.size += _BYTES_PER_ENTRY + _BYTES_PER_FIELD * len(fields) + field_bytes

    def get_fields(self, entry_id: int) -> Fields | None:
        location = self._locate_entry(entry_id)
        return None if location is None else self._blocks[location[0]].fields[location[1]]

    def delete(self, entry_id: int) -> bool:
        location = self._locate_entry(entry_id)
        if location is not None:
            block_index, entry_index = location
            self._remove_from_block(self._blocks[block_index], entry_index, entry_index + 1)
            if not self._blocks[block_index].ids:
                del self._blocks[block_index], self._block_start_ids[block_index]
        return location is not None

    def _locate_entry(self, entry_id: int) -> tuple[int, int] | None:
        block_index = bisect_right(self._block_start_ids, entry_id) - 1
        if block_index < 0:
            return None
        ids = self._blocks[block_index].ids
        entry_index = bisect_left(ids, entry_id)
        return (
            (block_index, entry_index)
            if entry_index < len(ids) and ids[entry_index] == entry_id
            else None
        )

    def iter_range(self, start: int, end: int) -> Iterator[Entry]:
        """Yield the entries with IDs from `start` to `end` inclusive, in ascending order."""
        for block_index in range(
            max(bisect_right(self._block_start_ids, start) - 1, 0), len(self._blocks)
        ):
            ids, fields = self._blocks[block_index].ids, self._blocks[block_index].fields
            for entry_index in range(bisect_left(ids, start), bisect_right(ids, end)):
                yield ids[entry_index], fields[entry_index]
            if ids[-1] >= end:
                return

    def iter_range_reversed(self, start: int, end: int) -> Iterator[Entry]:
        """Yield the entries with IDs from `start` to `end` inclusive, in descending order."""
        for block_index in reversed(range(bisect_right(self._block_start_ids, end))):
            ids, fields = self._blocks[block_index].ids, self._blocks[block_index].fields
            for entry_index in reversed(range(bisect_left(ids, start), bisect_right(ids, end))):
                yield ids[entry_index], fields[entry_index]
            if ids[0] <= start:
                return

    def trim(self, max_count: int, min_id: int, full_blocks_only: bool) -> tuple[int, list[int]]:
        """Remove up to `max_count` of the oldest entries with IDs below `min_id`.

        If `full_blocks_only` is true, no block is partially removed. Returns the number removed,
        and the IDs whose rows the caller must mark as dirty.
        """
        removed_ids: list[int] = []
        emptied_count = 0
        for block in self._blocks:
            count = min(max_count - len(removed_ids), bisect_left(block.ids, min_id))
            if count <= 0 or (full_blocks_only and count < len(block.ids)):
                break
            removed_ids += block.ids[:count]
            self._remove_from_block(block, 0, count)
            emptied_count += not block.ids
        del self._blocks[:emptied_count], self._block_start_ids[:emptied_count]
        return len(removed_ids), removed_ids

    def _remove_from_block(self, block: _EntryBlock, start: int, stop: int) -> None:
        for fields in block.fields[start:stop]:
            self.size -= _BYTES_PER_ENTRY + _BYTES_PER_FIELD * len(fields) + sum(map(len, fields))
        self.length -= stop - start
        del block.ids[start:stop], block.fields[start:stop]
        if not block.ids:
            self.size -= _BYTES_PER_BLOCK
