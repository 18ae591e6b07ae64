"""A list whose items are `PagedRows`. It has the same stored rows as `List`."""

from collections.abc import Iterator, Sequence

from keyrail.server.values.base import Element, ElementSource, Extent
from keyrail.server.values.list import (
    INITIAL_POSITION,
    POSITION_BYTES,
    POSITION_STEP,
    List,
    find_offsets,
    respace_positions,
)
from keyrail.server.values.paged.rows import PagedRows

_EMPTY_SIZE = 1000
_MAX_ID = (1 << POSITION_BYTES * 8) - 1


class PagedList(List):
    __slots__ = ("_rows", "source")

    def __init__(self, extent: Extent, source: ElementSource) -> None:
        super().__init__()
        self.source, self.dirty = source, source.dirty
        self._rows = PagedRows(source, extent, b"", POSITION_BYTES)

    def __len__(self) -> int:
        return self._rows.length

    def get_range(self, start: int, stop: int) -> list[bytes]:
        count = min(stop, len(self)) - start
        if count <= 0:
            return []
        # Reading backward from the last item avoids counting rows to find the first.
        reverse = start > 0 and start + count == len(self)
        _, page, offset = self._rows.locate_row(start + count - 1 if reverse else start, reverse)
        if reverse:
            items = page.items[max(offset + 1 - count, 0) : offset + 1][::-1]
            pages = self._rows.iter_pages(page.low_id - 1, 0, reverse)
        else:
            items = page.items[offset : offset + count]
            pages = self._rows.iter_pages(page.high_id + 1, _MAX_ID, reverse)
        while len(items) < count:
            items += next(pages).items[:: -1 if reverse else 1]
        del items[count:]
        if reverse:
            items.reverse()
        return items

    def find_indexes(self, item: bytes, max_length: int, from_tail: bool = False) -> Iterator[int]:
        scanned_count = 0
        start_id, end_id = (_MAX_ID, 0) if from_tail else (0, _MAX_ID)
        for page in self._rows.iter_pages(start_id, end_id, from_tail):
            block = page.items[:: -1 if from_tail else 1][: max_length - scanned_count]
            for offset in find_offsets(block, item):
                distance = scanned_count + offset
                yield len(self) - 1 - distance if from_tail else distance
            if (scanned_count := scanned_count + len(block)) >= max_length:
                return

    def push(self, items: Sequence[bytes], at_head: bool) -> int:
        rows = self._rows
        if len(items) == 1 and rows.try_push_row(items[0], POSITION_STEP, at_head):
            return rows.length
        span = len(items) * POSITION_STEP
        if not rows.segments:
            first_position = INITIAL_POSITION
        elif at_head:
            first_position = rows.segments[0].low_id - span
        else:
            first_position = rows.segments[-1].high_id + POSITION_STEP
        positions = range(first_position, first_position + span, POSITION_STEP)
        rows.extend(positions, items[::-1] if at_head else items, at_head)
        return rows.length

    def pop(self, count: int, at_head: bool) -> list[bytes]:
        rows = self._rows
        if count == 1 and rows.length:
            return [rows.pop_row(not at_head)]
        count = min(count, rows.length)
        if at_head:
            items = self.get_range(0, count)
        else:
            items = self.get_range(rows.length - count, rows.length)[::-1]
        self.discard(count, at_head)
        return items

    def discard(self, count: int, at_head: bool) -> None:
        self._rows.trim(min(count, len(self)), reverse=not at_head)

    def replace(self, index: int, item: bytes) -> None:
        _, page, offset = self._rows.locate_row(index)
        self._rows.replace_item(page, offset, item)

    def insert(self, index: int, item: bytes) -> None:
        if index in (0, len(self)):
            self.push([item], at_head=not index)
            return
        rows = self._rows
        start, new_positions = respace_positions(self._get_position, 0, len(self), index)
        moved_positions = list(new_positions)
        position = moved_positions.pop(index - start)
        locations = [rows.locate_row(start + shift) for shift in range(len(moved_positions))]
        _, target_page, target_offset = rows.locate_row(index)
        for (_, page, offset), moved_position in zip(locations, moved_positions, strict=True):
            rows.mark_dirty([page.ids[offset], moved_position])
            page.ids[offset] = moved_position
        rows.insert_rows(target_page, target_offset, [position], [item])

    def _get_position(self, index: int) -> int:
        _, page, offset = self._rows.locate_row(index)
        return page.ids[offset]

    def remove(self, indexes: Sequence[int]) -> None:
        self._rows.delete_by_index(indexes)

    def should_delete(self) -> bool:
        return not self._rows.length

    def estimate_size(self) -> int:
        return _EMPTY_SIZE + self._rows.estimate_size()

    def estimate_row_bytes(self) -> int:
        return self._rows.estimate_row_bytes()

    def get_extent(self) -> Extent:
        return self._rows.get_extent()

    def iter_elements(self) -> Iterator[Element]:
        for page in self._rows.iter_pages(0, _MAX_ID, reverse=False):
            yield from map(Element, map(self._rows.encode_id, page.ids), page.items)

    def get_element(self, element_id: bytes) -> Element | None:
        item = self._rows.get_item(int.from_bytes(element_id))
        return None if item is None else Element(element_id, item)
