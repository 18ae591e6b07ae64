"""The rows of a list or a stream, sorted by integer ID, of which only some are in memory.

The rows are a sequence of disjoint segments. A *page* holds its rows. A *gap* is a range of IDs
whose rows are only in the store:

    [page] [gap: 9,998,500 rows] [page] [page]

A row is changed only after its page has been loaded, so the store is always correct for every ID in
a gap, whatever is uncommitted elsewhere. Gaps therefore only shrink: reading splits a page off one,
and trimming deletes a range of it without reading the rows.

Pages are not unloaded individually. The memory tracker drops the whole value, and opening it again
costs one query. A scan stops retaining pages once the value uses its share of memory, but still
splits the gap at each page, so that a later access by index need not count those rows again.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import TypeAlias, final

from keyrail.server.protocol.errors import DAMAGED_VALUE, CommandError
from keyrail.server.values.allocation import BYTES_OVERHEAD, STORED_ROW_OVERHEAD
from keyrail.server.values.base import ElementSource, Extent

_PAGE_ROWS = 512  # a page of new rows is full at this size
_PAGES_BEFORE_SCAN = 2  # an iteration that needs more pages from the store is a scan
_BYTES_PER_ROW = BYTES_OVERHEAD + 48 + 2 * 9  # the data, the ID and two list slots
_BYTES_PER_SEGMENT = 200


@final
class Page:
    """Consecutive rows. A page in `PagedRows.segments` is never empty."""

    __slots__ = ("ids", "items")

    def __init__(self, ids: list[int], items: list[bytes]) -> None:
        self.ids = ids
        self.items = items

    @property
    def low_id(self) -> int:
        return self.ids[0]

    @property
    def high_id(self) -> int:
        return self.ids[-1]

    @property
    def row_count(self) -> int:
        return len(self.ids)


@final
class UnloadedRange:
    """The stored rows with IDs from `low_id` to `high_id`. Neither bound needs to be a row's ID."""

    __slots__ = ("high_id", "low_id", "row_count")

    def __init__(self, low_id: int, high_id: int, row_count: int | None) -> None:
        self.low_id = low_id
        self.high_id = high_id
        self.row_count = row_count
        """None after a read by ID has split the gap, which happens only in a stream."""

    def get_start_id(self, reverse: bool) -> int:
        return self.high_id if reverse else self.low_id


Segment: TypeAlias = Page | UnloadedRange
_get_low_id, _get_high_id = attrgetter("low_id"), attrgetter("high_id")


class PagedRows:
    """In every method, `reverse` means from the highest ID toward the lowest."""

    __slots__ = (
        "_id_bytes",
        "_id_prefix",
        "_item_bytes",
        "_source",
        "length",
        "segments",
    )

    def __init__(
        self, source: ElementSource, extent: Extent, id_prefix: bytes, id_bytes: int
    ) -> None:
        """Open the rows in `extent`. An element ID is `id_prefix` and an `id_bytes` integer."""
        self._source = source
        self._id_prefix = id_prefix
        self._id_bytes = id_bytes
        self._item_bytes = 0
        self.length, low_id, high_id = extent
        self.segments: list[Segment] = []
        if self.length:
            self.segments.append(
                UnloadedRange(self.decode_id(low_id), self.decode_id(high_id), self.length)
            )

    def encode_id(self, row_id: int) -> bytes:
        return self._id_prefix + row_id.to_bytes(self._id_bytes)

    def decode_id(self, element_id: bytes) -> int:
        return int.from_bytes(element_id[len(self._id_prefix) :])

    def get_extent(self) -> Extent:
        if not self.segments:
            return 0, b"", b""
        low_id, high_id = self.segments[0].low_id, self.segments[-1].high_id
        return self.length, self.encode_id(low_id), self.encode_id(high_id)

    def estimate_size(self) -> int:
        row_bytes = _BYTES_PER_ROW * (self.length - self._source.unloaded_count)
        return self._item_bytes + row_bytes + _BYTES_PER_SEGMENT * len(self.segments)

    def estimate_row_bytes(self) -> int:
        return self._item_bytes + STORED_ROW_OVERHEAD * (self.length - self._source.unloaded_count)

    # Reading

    def find_row(self, row_id: int) -> tuple[int, Page, int] | None:
        """Return the segment index, page and offset of `row_id`, or None if it does not exist."""
        index = bisect_right(self.segments, row_id, key=_get_low_id) - 1
        if index < 0 or (segment := self.segments[index]).high_id < row_id:
            return None
        if isinstance(segment, UnloadedRange):
            self._load_page(index, row_id, reverse=False)
            return self.find_row(row_id)
        offset = bisect_left(segment.ids, row_id)
        return (index, segment, offset) if segment.ids[offset] == row_id else None

    def get_item(self, row_id: int) -> bytes | None:
        page = self.segments[-1] if self.segments else None
        if type(page) is Page and row_id >= page.ids[0]:  # the usual case: an appended row
            offset = bisect_left(page.ids, row_id)
            is_found = offset < len(page.ids) and page.ids[offset] == row_id
            return page.items[offset] if is_found else None
        location = self.find_row(row_id)
        return None if location is None else location[1].items[location[2]]

    def locate_row(self, row_index: int, reverse: bool = False) -> tuple[int, Page, int]:
        """Return the segment index, page and offset of the row at `row_index`, which must exist.

        If that row is in a gap, a page is loaded from it in the direction of `reverse`.
        """
        index, offset = self._find_offset(row_index)
        if isinstance(segment := self.segments[index], Page):
            return index, segment, offset
        if reverse:
            self._split_gap(index, offset + 1)
        else:
            index += self._split_gap(index, offset)
        self.load_gap_edge(index, reverse)
        return self.locate_row(row_index)

    def get_end_page(self, reverse: bool) -> Page:
        """Return the first page, or the last if `reverse`. There must be at least one row."""
        while True:
            if not self.segments:
                raise CommandError(DAMAGED_VALUE)
            if type(segment := self.segments[-1 if reverse else 0]) is Page:
                return segment
            self.load_gap_edge(len(self.segments) - 1 if reverse else 0, reverse)

    def iter_pages(self, start_id: int, end_id: int, reverse: bool) -> Iterator[Page]:
        """Yield the pages that overlap the IDs from `start_id` to `end_id`, in that order.

        The caller must not modify them, because a scan does not retain every page.
        """
        loaded_page_count = row_count = 0
        while (index := self._find_next_segment(start_id, end_id, reverse)) is not None:
            page: Segment | None = self.segments[index]
            if isinstance(page, UnloadedRange):
                is_scan = loaded_page_count >= _PAGES_BEFORE_SCAN
                should_retain = not is_scan or self._source.can_retain(self.estimate_size())
                if is_scan and should_retain:
                    self._source.defer_load(self._read_ahead(start_id, end_id, reverse, row_count))
                page = self._load_page(index, start_id, reverse, is_scan, should_retain)
                loaded_page_count += 1
            if page is not None:
                row_count += len(page.ids)
                start_id = page.ids[0] - 1 if reverse else page.ids[-1] + 1
                yield page

    def count_rows(self, max_count: int, end_id: int) -> int:
        """Return the number of rows with IDs up to `end_id`, but at most `max_count`."""
        if not self.segments or self.segments[-1].high_id <= end_id:
            return min(self.length, max_count)
        index, count, can_load = 0, 0, True
        while count < max_count and index < len(self.segments):
            if (segment := self.segments[index]).low_id > end_id:
                break
            if isinstance(segment, Page):
                count += bisect_right(segment.ids, end_id)
            elif can_load:  # XADD trims a few rows each time, which should not need a query
                self.load_gap_edge(index, reverse=False)
                can_load = False
                continue
            else:
                high_id = min(segment.high_id, end_id)
                count += self._skip_rows(segment.low_id, high_id, max_count - count)[0]
            index += 1
        return min(count, max_count)

    # Writing

    def extend(self, ids: Sequence[int], items: Sequence[bytes], at_start: bool) -> None:
        """Add rows, in ascending order, before or after all others."""
        if len(ids) > _PAGE_ROWS:
            for start in range(0, len(ids), _PAGE_ROWS)[:: -1 if at_start else 1]:
                stop = start + _PAGE_ROWS
                self.extend(ids[start:stop], items[start:stop], at_start)
            return
        if not self.length:
            self.segments.clear()  # gaps that have no rows
        page = self.segments[0 if at_start else -1] if self.segments else None
        if type(page) is not Page or len(page.ids) >= _PAGE_ROWS:
            self.segments.insert(0 if at_start else len(self.segments), page := Page([], []))
        self.insert_rows(page, 0 if at_start else len(page.ids), ids, items)

    def try_push_row(self, item: bytes, id_step: int, at_start: bool) -> bool:
        """Add a row `id_step` beyond an end, or return False unless a page there has capacity."""
        page = self.segments[0 if at_start else -1] if self.segments else None
        if type(page) is not Page or (row_count := len(page.ids)) >= _PAGE_ROWS:
            return False
        offset, row_id = (
            (0, page.ids[0] - id_step) if at_start else (row_count, page.ids[-1] + id_step)
        )
        page.ids.insert(offset, row_id)
        page.items.insert(offset, item)
        self.length += 1
        self._item_bytes += len(item)
        self._source.dirty.add(self._id_prefix + row_id.to_bytes(self._id_bytes))
        return True

    def pop_row(self, reverse: bool) -> bytes:
        """Delete and return the first item, or the last if `reverse`. There must be one."""
        page, index = self.get_end_page(reverse), -1 if reverse else 0
        row_id, item = page.ids.pop(index), page.items.pop(index)
        self.length -= 1
        self._item_bytes -= len(item)
        self._source.dirty.add(self._id_prefix + row_id.to_bytes(self._id_bytes))
        if not page.ids:
            del self.segments[index]
        return item

    def insert_rows(
        self, page: Page, offset: int, ids: Sequence[int], items: Sequence[bytes]
    ) -> None:
        page.ids[offset:offset], page.items[offset:offset] = ids, items
        self.length += len(ids)
        self._item_bytes += sum(map(len, items))
        self.mark_dirty(ids)

    def replace_item(self, page: Page, offset: int, item: bytes) -> None:
        self._item_bytes += len(item) - len(page.items[offset])
        page.items[offset] = item
        self.mark_dirty([page.ids[offset]])

    def delete_rows(self, index: int, page: Page, start: int, stop: int) -> list[bytes]:
        """Delete and return the items of `page`, the segment at `index`, from `start` to `stop`."""
        items = page.items[start:stop]
        self.mark_dirty(page.ids[start:stop])
        self.length -= len(items)
        self._item_bytes -= sum(map(len, items))
        del page.ids[start:stop], page.items[start:stop]
        if not page.ids:
            del self.segments[index]
        return items

    def delete_by_index(self, row_indexes: Sequence[int]) -> None:
        """Delete the rows at the distinct `row_indexes`, which a scan has just found."""
        remaining_indexes = sorted(row_indexes)
        index, start = len(self.segments), self.length
        while remaining_indexes:
            index, end = index - 1, start
            page: Segment | None = self.segments[index]
            start -= self._get_row_count(index)
            if remaining_indexes[-1] < start:
                continue
            should_unload = isinstance(page, UnloadedRange) and not self._source.can_retain(
                self.estimate_size()
            )
            if isinstance(page, UnloadedRange):
                page = self._load_page(index, page.high_id, reverse=True, is_scan=True)
                index += self.segments[index] is not page
            assert page is not None
            start, deleted_ids = end - len(page.ids), []
            while remaining_indexes and (offset := remaining_indexes[-1] - start) >= 0:
                deleted_ids.append(page.ids[offset])
                self.delete_rows(index, page, offset, offset + 1)
                remaining_indexes.pop()
            if should_unload and page.ids:
                self._unload_page(index, page, deleted_ids)

    def trim(self, count: int, reverse: bool) -> None:
        """Delete the first `count` rows, or the last if `reverse`, loading at most one page."""
        can_load = count <= _PAGE_ROWS  # a page serves several small trims
        while count > 0:
            index = len(self.segments) - 1 if reverse else 0
            segment = self.segments[index]
            if isinstance(segment, Page):
                start = max(len(segment.ids) - count, 0) if reverse else 0
                count -= len(self.delete_rows(index, segment, start, start + count))
            elif segment.row_count is not None and segment.row_count <= count:
                count -= self._delete_gap(index)
            elif can_load:
                self.load_gap_edge(index, reverse)
                can_load = False
            elif segment.row_count is None:
                self._split_uncounted_gap(index, count)
            else:
                self._split_gap(index, segment.row_count - count if reverse else count)

    def mark_dirty(self, ids: Sequence[int]) -> None:
        prefix, id_bytes, dirty = self._id_prefix, self._id_bytes, self._source.dirty
        for row_id in ids:
            dirty.add(prefix + row_id.to_bytes(id_bytes))

    # Gaps

    def load_gap_edge(self, index: int, reverse: bool) -> None:
        """Load the first page of the gap at `index`, or its last page if `reverse`."""
        self._load_page(index, self._get_gap(index).get_start_id(reverse), reverse)

    def _get_gap(self, index: int) -> UnloadedRange:
        gap = self.segments[index]
        assert isinstance(gap, UnloadedRange)
        return gap

    def _get_row_count(self, index: int) -> int:
        row_count = self.segments[index].row_count
        assert row_count is not None, "access by index requires the size of every gap"
        return row_count

    def _find_offset(self, row_index: int) -> tuple[int, int]:
        """Return the index of the segment that holds `row_index`, and the offset within it."""
        reverse = row_index * 2 > self.length
        remaining_count = self.length - 1 - row_index if reverse else row_index
        indexes = range(len(self.segments))
        for index in reversed(indexes) if reverse else indexes:
            row_count = self._get_row_count(index)
            if remaining_count < row_count:
                return index, row_count - 1 - remaining_count if reverse else remaining_count
            remaining_count -= row_count
        raise IndexError(f"row_index must be less than {self.length}, not {row_index}")

    def _find_next_segment(self, start_id: int, end_id: int, reverse: bool) -> int | None:
        """Return the index of the first segment that overlaps the IDs `start_id` to `end_id`."""
        if reverse:
            index = bisect_right(self.segments, start_id, key=_get_low_id) - 1
            is_found = index >= 0 and min(start_id, self.segments[index].high_id) >= end_id
        else:
            index = bisect_left(self.segments, start_id, key=_get_high_id)
            is_found = (
                index < len(self.segments) and max(start_id, self.segments[index].low_id) <= end_id
            )
        return index if is_found else None

    def _load_page(
        self,
        index: int,
        start_id: int,
        reverse: bool,
        is_scan: bool = False,
        should_retain: bool = True,
    ) -> Page | None:
        """Read a page from `start_id` in the gap at `index`. Return None if no row is there."""
        gap, source = self._get_gap(index), self._source
        low_id = gap.low_id if reverse else max(gap.low_id, start_id)
        high_id = min(gap.high_id, start_id) if reverse else gap.high_id
        element_ids, items = source.read_page(
            self.encode_id(low_id), self.encode_id(high_id), reverse, is_scan
        )
        is_at_edge = (low_id, high_id) == (gap.low_id, gap.high_id)
        row_count = gap.row_count if is_at_edge else None
        page = Page(list(map(self.decode_id, element_ids)), items)
        if row_count is not None and len(items) != row_count:
            reaches_end = not items or (
                page.low_id <= low_id if reverse else page.high_id >= high_id
            )
            if reaches_end or len(items) > row_count:
                raise CommandError(DAMAGED_VALUE)
        # The new segments, in the direction of the read.
        parts: list[Segment] = []
        if not is_at_edge:
            parts.append(
                UnloadedRange(high_id + 1, gap.high_id, None)
                if reverse
                else UnloadedRange(gap.low_id, low_id - 1, None)
            )
        if items:
            parts.append(
                page if should_retain else UnloadedRange(page.low_id, page.high_id, len(items))
            )
            low_id, high_id = (low_id, page.low_id - 1) if reverse else (page.high_id + 1, high_id)
            if row_count is None:
                parts += [UnloadedRange(low_id, high_id, None)] if low_id <= high_id else []
            elif row_count > len(items):
                parts.append(UnloadedRange(low_id, high_id, row_count - len(items)))
        self.segments[index : index + 1] = parts[::-1] if reverse else parts
        if should_retain:
            self._item_bytes += (item_bytes := sum(map(len, items)))
            self._count_loaded_rows(len(items), item_bytes + STORED_ROW_OVERHEAD * len(items))
        source.report_growth()
        return page if items else None

    def _unload_page(self, index: int, page: Page, deleted_ids: list[int]) -> None:
        """Replace `page` with gaps that exclude `deleted_ids`, which must be its only change."""
        offsets = {0, len(page.ids), *(bisect_left(page.ids, row_id) for row_id in deleted_ids)}
        self.segments[index : index + 1] = [
            UnloadedRange(page.ids[start], page.ids[stop - 1], stop - start)
            for start, stop in pairwise(sorted(offsets))
        ]
        self._item_bytes -= (item_bytes := sum(map(len, page.items)))
        self._source.unloaded_count += len(page.ids)
        self._source.unloaded_bytes += item_bytes + STORED_ROW_OVERHEAD * len(page.ids)

    def _read_ahead(self, start_id: int, end_id: int, reverse: bool, count: int) -> Iterator[None]:
        """Load about `count` rows from `start_id`, one page for each step, while memory allows.

        `count` is what the scan has already read, so its restarts take linear time in total.
        """
        while count > 0 and self._source.can_retain(self.estimate_size()):
            if (index := self._find_next_segment(start_id, end_id, reverse)) is None:
                return
            page: Segment | None = self.segments[index]
            if is_gap := isinstance(page, UnloadedRange):
                page = self._load_page(index, start_id, reverse, is_scan=True)
            if isinstance(page, Page):
                count -= len(page.ids) * is_gap
                start_id = page.ids[0] - 1 if reverse else page.ids[-1] + 1
            if is_gap:
                yield

    def _skip_rows(
        self, low_id: int, high_id: int, max_count: int, reverse: bool = False
    ) -> tuple[int, int]:
        count, element_id = self._source.skip_elements(
            self.encode_id(low_id), self.encode_id(high_id), max_count, reverse
        )
        return count, self.decode_id(element_id)

    def _split_gap(self, index: int, count: int) -> bool:
        """Split the gap at `index` after `count` rows. Return False if one side would be empty."""
        gap = self._get_gap(index)
        assert gap.row_count is not None
        if not 0 < count < gap.row_count:
            return False
        reverse = count * 2 > gap.row_count
        expected_count = gap.row_count - count if reverse else count
        skipped_count, last_id = self._skip_rows(gap.low_id, gap.high_id, expected_count, reverse)
        if skipped_count != expected_count:
            raise CommandError(DAMAGED_VALUE)
        self.segments[index : index + 1] = [
            UnloadedRange(gap.low_id, last_id - reverse, count),
            UnloadedRange(last_id - reverse + 1, gap.high_id, gap.row_count - count),
        ]
        return True

    def _split_uncounted_gap(self, index: int, max_count: int) -> None:
        """Give the first `max_count` rows of the gap at `index`, or all of them, a counted gap."""
        gap = self._get_gap(index)
        count, last_id = self._skip_rows(gap.low_id, gap.high_id, max_count)
        parts = [UnloadedRange(gap.low_id, last_id, count)] if count else []
        if count == max_count and last_id < gap.high_id:
            parts.append(UnloadedRange(last_id + 1, gap.high_id, None))
        self.segments[index : index + 1] = parts

    def _delete_gap(self, index: int) -> int:
        gap, source = self._get_gap(index), self._source
        assert gap.row_count is not None
        source.deleted_ranges.append((self.encode_id(gap.low_id), self.encode_id(gap.high_id)))
        del self.segments[index]
        self.length -= gap.row_count
        row_bytes = source.unloaded_bytes * gap.row_count // source.unloaded_count
        self._count_loaded_rows(gap.row_count, row_bytes)
        return gap.row_count

    def _count_loaded_rows(self, row_count: int, row_bytes: int) -> None:
        """Record that `row_count` rows of `row_bytes` in total are no longer in any gap."""
        source = self._source
        source.unloaded_count -= row_count
        source.unloaded_bytes = source.unloaded_count and max(source.unloaded_bytes - row_bytes, 0)
