"""A stream whose entries are `PagedRows`. It has the same stored rows as `StreamValue`.

Its groups and consumers are always in memory. It is partial (see `base`) while some of their
pending entries are not, which XADD, XACK and reading new entries do not need.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from keyrail.server.settings import ServerSettings
from keyrail.server.values import stream_rows
from keyrail.server.values.base import Element, ElementSource, Extent
from keyrail.server.values.paged.rows import PagedRows
from keyrail.server.values.stream import StreamValue
from keyrail.server.values.stream_group import ConsumerGroup
from keyrail.server.values.stream_ids import ID_BYTES
from keyrail.server.values.stream_log import Entry, Fields

_DEFAULT_SETTINGS = ServerSettings()


class PagedEntryLog:
    """Implements `StreamLog`. Entries stay encoded, and are decoded when they are read."""

    __slots__ = ("_removed_count", "rows")

    def __init__(self, rows: PagedRows, entries_added: int) -> None:
        self.rows = rows
        self._removed_count = entries_added - rows.length

    @property
    def length(self) -> int:
        return self.rows.length

    @property
    def size(self) -> int:
        return self.rows.estimate_size()

    @property
    def first_id(self) -> int:
        return self.rows.get_end_page(reverse=False).ids[0] if self.rows.length else 0

    @property
    def top_id(self) -> int:
        return self.rows.get_end_page(reverse=True).ids[-1] if self.rows.length else 0

    @property
    def block_count(self) -> int:
        return -(-self.length // _DEFAULT_SETTINGS.stream_node_max_entries)

    def append(
        self, entry_id: int, fields: Fields, max_block_entries: int, max_block_bytes: int
    ) -> None:
        self.rows.extend([entry_id], [stream_rows.encode_fields(fields)], at_start=False)

    def get_fields(self, entry_id: int) -> Fields | None:
        data = self.rows.get_item(entry_id)
        return None if data is None else stream_rows.decode_fields(data)

    def delete(self, entry_id: int) -> bool:
        if (location := self.rows.find_row(entry_id)) is None:
            return False
        index, page, offset = location
        self.rows.delete_rows(index, page, offset, offset + 1)
        return True

    def iter_range(self, start: int, end: int) -> Iterator[Entry]:
        for page in self.rows.iter_pages(start, end, reverse=False):
            for offset in range(bisect_left(page.ids, start), bisect_right(page.ids, end)):
                yield page.ids[offset], stream_rows.decode_fields(page.items[offset])

    def iter_range_reversed(self, start: int, end: int) -> Iterator[Entry]:
        for page in self.rows.iter_pages(end, start, reverse=True):
            offsets = range(bisect_left(page.ids, start), bisect_right(page.ids, end))
            for offset in reversed(offsets):
                yield page.ids[offset], stream_rows.decode_fields(page.items[offset])

    def trim(self, max_count: int, min_id: int, full_blocks_only: bool) -> tuple[int, list[int]]:
        """Blocks are not stored, so `full_blocks_only` assumes that all have the same size."""
        count = self.rows.count_rows(max_count, min_id - 1)
        if full_blocks_only and 0 < count < self.length:
            entry_bytes = len(self.rows.get_end_page(reverse=False).items[0])
            block_entries = max(_DEFAULT_SETTINGS.stream_node_max_bytes // entry_bytes, 1)
            block_entries = min(block_entries, _DEFAULT_SETTINGS.stream_node_max_entries)
            count = max(count - (self._removed_count + count) % block_entries, 0)
        self.rows.trim(count, reverse=False)
        self._removed_count += count
        return count, []


class PagedStream(StreamValue):
    __slots__ = ("_rows", "is_partial", "source")
    first_partial_id = stream_rows.GROUP

    def __init__(self, header: bytes, extent: Extent, source: ElementSource) -> None:
        """Open the stream without its groups, which the caller must pass to `restore_element`."""
        super().__init__()
        self.source, self.dirty = source, source.dirty
        self.is_partial = True
        self._rows = PagedRows(source, extent, stream_rows.ENTRY, ID_BYTES)
        self._restore_header(header)
        self.log = PagedEntryLog(self._rows, self.entries_added)

    def load_pending_entries(self, group: ConsumerGroup, entry_ids: Iterable[int]) -> None:
        if self.is_partial and self.source is not None:
            self.source.load_elements(self, map(group.encode_pending_row_id, entry_ids))

    def finish_loading(self) -> None:
        self.is_partial = False

    def estimate_row_bytes(self) -> int:
        return self._rows.estimate_row_bytes() + self._accounting.size

    def get_extent(self) -> Extent:
        return self._rows.get_extent()

    def get_element(self, element_id: bytes) -> Element | None:
        if element_id[:1] != stream_rows.ENTRY:
            return super().get_element(element_id)
        data = self._rows.get_item(self._rows.decode_id(element_id))
        return None if data is None else Element(element_id, data)
