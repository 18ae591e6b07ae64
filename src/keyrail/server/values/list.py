"""A list, implemented as a Python list with unused slots before the first item.

The first `_head` slots are padding. Pushing and popping at either end therefore take amortized
constant time, and indexing and slicing are direct, which a deque does not support.

Stored rows: one row per item, whose ID is a 96-bit position. There is no header. Positions increase
along the list and start far apart, so inserting or removing an item in the middle does not change
other rows. When two adjacent positions have no gap left, the smallest surrounding range that is
sparse enough is renumbered evenly. `_positions` is parallel to `_items`, and is allocated only when
rows are first requested.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from operator import lt
from typing import Self

from keyrail.server.values.allocation import BYTES_OVERHEAD, STORED_ROW_OVERHEAD
from keyrail.server.values.base import Element, Extent, Value

POSITION_BYTES = 12
INITIAL_POSITION = 1 << (POSITION_BYTES * 8 - 1)
POSITION_STEP = 1 << 32
_MIN_POSITION = INITIAL_POSITION // 2
_MAX_POSITION = 2 * INITIAL_POSITION - _MIN_POSITION
_INITIAL_SEARCH_BLOCK_ITEMS = 64
_MIN_PADDING_TO_TRIM = 64
_EMPTY_SIZE = 140
_BYTES_PER_POSITION = 48


class List(Value):
    __slots__ = ("_head", "_item_bytes", "_items", "_positions")
    storage_type = type_name = "list"
    event_class = "l"

    def __init__(self) -> None:
        super().__init__()
        self._items: list[bytes] = []
        self._positions: list[int] | None = None
        self._head = self._item_bytes = 0

    def __len__(self) -> int:
        return len(self._items) - self._head

    def get_range(self, start: int, stop: int) -> list[bytes]:
        """Return the items from index `start` up to `stop`. Both must be non-negative."""
        return self._items[self._head + start : self._head + stop]

    def find_indexes(self, item: bytes, max_length: int, from_tail: bool = False) -> Iterator[int]:
        """Yield the indexes of `item` among the first `max_length` items.

        If `from_tail` is true, search the last `max_length` items, starting from the tail.
        """
        length, scanned_count = len(self), 0
        max_length = min(max_length, length)
        # Search blocks of growing size, so that an early match is cheap.
        while scanned_count < max_length:
            stop = min(scanned_count * 2 + _INITIAL_SEARCH_BLOCK_ITEMS, max_length)
            if from_tail:
                block = self.get_range(length - stop, length - scanned_count)[::-1]
            else:
                block = self.get_range(scanned_count, stop)
            for offset in find_offsets(block, item):
                yield length - 1 - scanned_count - offset if from_tail else scanned_count + offset
            scanned_count = stop

    def push(self, items: Sequence[bytes], at_head: bool) -> int:
        """Push each of `items` at the head if `at_head`, else at the tail. Return the length."""
        count = len(items)
        self._item_bytes += len(items[0]) if count == 1 else sum(map(len, items))
        if at_head:
            if self._head < count:
                self._resize_padding(count + len(self) // 2)
            self._head = start = self._head - count
            self._items[start : start + count] = items[::-1]
        else:
            start = len(self._items)
            self._items += items
        if self._positions is not None:
            self._assign_pushed_positions(self._positions, start, count, at_head)
        return len(self._items) - self._head

    def pop(self, count: int, at_head: bool) -> list[bytes]:
        """Pop up to `count` items from the head if `at_head`, else from the tail, in pop order."""
        items, start = self._items, self._head
        if at_head:
            popped_items = items[start : start + count]
            self._head = stop = start + len(popped_items)
            items[start:stop] = [b""] * len(popped_items)
        else:
            start, stop = max(len(items) - count, start), len(items)
            popped_items = items[start:][::-1]
            del items[start:]
        self._item_bytes -= (
            len(popped_items[0]) if len(popped_items) == 1 else sum(map(len, popped_items))
        )
        if self._positions is not None:
            self._mark_dirty(self._positions[start:stop])
            del self._positions[len(items) :]
        if self._head > _MIN_PADDING_TO_TRIM:
            self._trim_padding()
        return popped_items

    def discard(self, count: int, at_head: bool) -> None:
        """Like `pop`, for a caller that does not need the items."""
        self.pop(count, at_head)

    def replace(self, index: int, item: bytes) -> None:
        slot = self._head + index
        self._item_bytes += len(item) - len(self._items[slot])
        self._items[slot] = item
        if self._positions is not None:
            self._mark_dirty([self._positions[slot]])

    def insert(self, index: int, item: bytes) -> None:
        if index in (0, len(self)):
            self.push([item], at_head=not index)
            return
        slot = self._head + index
        self._item_bytes += len(item)
        self._items.insert(slot, item)
        if self._positions is not None:
            self._assign_inserted_position(self._positions, slot)

    def remove(self, indexes: Sequence[int]) -> None:
        """Remove the items at `indexes`, which must be distinct."""
        slots = sorted(self._head + index for index in indexes)
        self._item_bytes -= sum(len(self._items[slot]) for slot in slots)
        if self._positions is not None:
            self._mark_dirty([self._positions[slot] for slot in slots])
        start, stop = slots[0], slots[-1] + 1
        is_closer_to_head = start - self._head < len(self._items) - stop
        if is_closer_to_head:  # close the gaps by shifting the shorter side
            start = self._head
            self._head += len(slots)
        keep_mask = bytearray(b"\1") * (stop - start)
        for slot in slots:
            keep_mask[slot - start] = 0
        padding_count = len(slots) * is_closer_to_head
        self._items[start:stop] = [b""] * padding_count + list(
            compress(self._items[start:stop], keep_mask)
        )
        if (positions := self._positions) is not None:
            positions[start:stop] = [0] * padding_count + list(
                compress(positions[start:stop], keep_mask)
            )
        self._trim_padding()

    def _trim_padding(self) -> None:
        if self._head * 3 > len(self._items) * 2:
            self._resize_padding(0)

    def _resize_padding(self, slot_count: int) -> None:
        self._items[: self._head] = [b""] * slot_count
        if self._positions is not None:
            self._positions[: self._head] = [0] * slot_count
        self._head = slot_count

    # Stored rows

    def _assign_pushed_positions(
        self, positions: list[int], start: int, count: int, at_head: bool
    ) -> None:
        if count == len(self):
            first_position = INITIAL_POSITION
        elif at_head:
            first_position = positions[start + count] - count * POSITION_STEP
        else:
            first_position = positions[-1] + POSITION_STEP
        positions[start : start + count] = new_positions = range(
            first_position, first_position + count * POSITION_STEP, POSITION_STEP
        )
        self._mark_dirty(new_positions)

    def _assign_inserted_position(self, positions: list[int], slot: int) -> None:
        start, new_positions = respace_positions(
            positions.__getitem__, self._head, len(positions), slot
        )
        moved_slots = slice(start, start + len(new_positions) - 1)
        self._mark_dirty(positions[moved_slots])
        positions[moved_slots] = new_positions
        self._mark_dirty(new_positions)

    def _mark_dirty(self, positions: Iterable[int]) -> None:
        if self.dirty is not None:
            for position in positions:
                self.dirty.add(position.to_bytes(POSITION_BYTES))

    def _get_or_create_positions(self) -> list[int]:
        if self._positions is None:
            new_positions = range(
                INITIAL_POSITION, INITIAL_POSITION + len(self) * POSITION_STEP, POSITION_STEP
            )
            self._positions = [0] * self._head + list(new_positions)
        return self._positions

    def should_delete(self) -> bool:
        return len(self._items) == self._head

    def estimate_size(self) -> int:
        size = (
            _EMPTY_SIZE + self._items.__sizeof__() + self._item_bytes + BYTES_OVERHEAD * len(self)
        )
        if self._positions is not None:
            size += self._positions.__sizeof__() + _BYTES_PER_POSITION * len(self)
        return size

    def estimate_row_bytes(self) -> int:
        return self._item_bytes + STORED_ROW_OVERHEAD * len(self)

    def get_extent(self) -> Extent:
        positions = self._get_or_create_positions()
        low_position, high_position = positions[self._head], positions[-1]
        return (
            len(self),
            low_position.to_bytes(POSITION_BYTES),
            high_position.to_bytes(POSITION_BYTES),
        )

    def iter_elements(self) -> Iterator[Element]:
        ids = (
            position.to_bytes(POSITION_BYTES)
            for position in self._get_or_create_positions()[self._head :]
        )
        return map(Element, ids, self._items[self._head :])

    def get_element(self, element_id: bytes) -> Element | None:
        positions, position = self._get_or_create_positions(), int.from_bytes(element_id)
        slot = bisect_left(positions, position, self._head)
        if slot == len(positions) or positions[slot] != position:
            return None
        return Element(element_id, self._items[slot])

    @classmethod
    def from_elements(cls, header: bytes, elements: Iterable[Element]) -> Self:
        value = cls()
        value._positions = []
        for element in elements:
            value._positions.append(int.from_bytes(element.id))
            value._items.append(element.data)
        if value._positions and not (
            all(map(lt, value._positions, value._positions[1:]))
            and _MIN_POSITION < value._positions[0] <= value._positions[-1] < _MAX_POSITION
        ):
            raise ValueError(
                "list row positions must be strictly increasing, "
                f"greater than {_MIN_POSITION} and less than {_MAX_POSITION}; got "
                f"positions from {value._positions[0]} to {value._positions[-1]}"
            )
        value._item_bytes = sum(map(len, value._items))
        return value

    def copy(self) -> "List":
        value = List()
        value.push(self.get_range(0, len(self)), at_head=False)
        return value


def find_offsets(block: list[bytes], item: bytes) -> Iterator[int]:
    """Yield the offset of each occurrence of `item` in `block`."""
    offset = -1
    for _ in range(block.count(item)):
        yield (offset := block.index(item, offset + 1))


def respace_positions(
    get_position: Callable[[int], int], first_index: int, end_index: int, index: int
) -> tuple[int, range]:
    """Find positions for an item that is inserted before `index`, and for the items that must move.

    The existing items have the indexes from `first_index` up to `end_index`. Return the index of
    the first affected item, and the new positions from there on, including that of the new item.
    """
    radius = 0
    while True:
        start, stop = max(index - radius, first_index), min(index + radius, end_index)
        count = stop - start + 1
        margin = count * POSITION_STEP
        lower_position = (
            get_position(start - 1) if start > first_index else get_position(start) - margin
        )
        upper_position = get_position(stop) if stop < end_index else get_position(stop - 1) + margin
        gap = (upper_position - lower_position) // (count + 1)
        # Requiring larger gaps in wider ranges keeps the amortized cost logarithmic.
        if gap >= count:
            return start, range(lower_position + gap, lower_position + gap * (count + 1), gap)
        radius = radius * 2 + 1
