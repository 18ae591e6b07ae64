"""A stream: an `EntryLog` of entries, and its consumer groups.

A group's lag is `entries_added` minus the group's `entries_read`. Deleting an entry from the middle
of the stream invalidates `entries_read`. It is then UNKNOWN until the group reaches an ID whose
distance from the first entry ever added can be computed again.

Stored rows: one row per entry, group, consumer and pending entry. `stream_rows` defines the layout.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Self

from keyrail.server.protocol.numbers import INT64_MAX
from keyrail.server.settings import ServerSettings
from keyrail.server.values import stream_rows as rows
from keyrail.server.values.base import Element, Extent, Value
from keyrail.server.values.stream_group import UNKNOWN, ConsumerGroup, StreamAccounting
from keyrail.server.values.stream_ids import ID_BYTES, MAX_ID
from keyrail.server.values.stream_log import Entry, EntryLog, Fields, StreamLog

_EMPTY_SIZE = 600


class StreamValue(Value):
    __slots__ = ("_accounting", "entries_added", "groups", "last_id", "log", "max_deleted_id")
    storage_type = type_name = "stream"
    event_class = "t"

    def __init__(self) -> None:
        super().__init__()
        self.log: StreamLog = EntryLog()
        self.last_id = self.max_deleted_id = self.entries_added = 0
        self.groups: dict[bytes, ConsumerGroup] = {}
        """Read-only. Use `get_group` to obtain a group that will be modified."""
        self._accounting = StreamAccounting()

    def append(self, entry_id: int, fields: Fields, settings: ServerSettings) -> None:
        self.log.append(
            entry_id, fields, settings.stream_node_max_entries, settings.stream_node_max_bytes
        )
        self.last_id = entry_id
        if self.entries_added < INT64_MAX:
            self.entries_added += 1
        if self.dirty is not None:
            self.dirty.add(_encode_entry_row_id(entry_id))

    def delete(self, entry_id: int) -> bool:
        """Delete the entry `entry_id`, and return whether it existed."""
        if not self.log.delete(entry_id):
            return False
        self.max_deleted_id = max(self.max_deleted_id, entry_id)
        if self.dirty is not None:
            self.dirty.add(_encode_entry_row_id(entry_id))
        return True

    def trim(self, max_count: int, min_id: int, full_blocks_only: bool) -> int:
        """Remove up to `max_count` of the oldest entries with IDs below `min_id`.

        If `full_blocks_only` is true, no block is partially removed. Returns the number removed.
        """
        removed_count, removed_ids = self.log.trim(max_count, min_id, full_blocks_only)
        if self.dirty is not None:
            self.dirty.update(map(_encode_entry_row_id, removed_ids))
        return removed_count

    def set_metadata(self, last_id: int, max_deleted_id: int, entries_added: int) -> None:
        self.last_id = last_id
        self.max_deleted_id = max_deleted_id
        self.entries_added = entries_added

    # Consumer groups

    def get_group(self, name: bytes) -> ConsumerGroup | None:
        self._accounting.dirty = self.dirty  # the store may have replaced the dirty set
        return self.groups.get(name)

    def add_group(self, name: bytes) -> ConsumerGroup:
        self._accounting.dirty = self.dirty
        group = self.groups[name] = ConsumerGroup(name, self._accounting)
        return group

    def load_pending_entries(self, group: ConsumerGroup, entry_ids: Iterable[int]) -> None:
        """If the stream is partial, load those of `entry_ids` that are pending in `group`."""

    def remove_group(self, group: ConsumerGroup) -> None:
        group.delete_contents()
        del self.groups[group.name]

    def read_new_entries(self, group: ConsumerGroup, count: int | None) -> list[Entry]:
        """Return up to `count` undelivered entries, and advance `group`'s last delivered ID."""
        entries = list(islice(self.log.iter_range(group.last_id + 1, MAX_ID), count))
        last_id, entries_read, first_id = group.last_id, group.entries_read, self.log.first_id
        for entry_id, _ in entries:
            if (
                entries_read != UNKNOWN
                and last_id >= first_id
                and not self._has_deletions_from(last_id)
            ):
                entries_read = min(entries_read + 1, INT64_MAX)
            elif self.entries_added:
                entries_read = self._count_added_through(entry_id)
            last_id = entry_id
        group.set_position(last_id, entries_read)
        return entries

    def compute_lag(self, group: ConsumerGroup) -> int | None:
        """Return the number of entries not yet delivered to `group`, or None if it is unknown."""
        if not self.entries_added or not self.log.length:
            return 0
        if max(group.last_id, self.max_deleted_id) < self.log.first_id:
            return self.log.length
        entries_read = group.entries_read
        if entries_read == UNKNOWN or self._has_deletions_from(group.last_id):
            entries_read = self._count_added_through(group.last_id)
        return None if entries_read == UNKNOWN else self.entries_added - entries_read

    def _has_deletions_from(self, entry_id: int) -> bool:
        return self.max_deleted_id >= max(entry_id, 1)

    def _count_added_through(self, entry_id: int) -> int:
        """Return the number of entries ever added up to and including `entry_id`, or UNKNOWN.

        The stream must not be empty.
        """
        first_id = self.log.first_id
        if 0 < entry_id < self.max_deleted_id:
            return UNKNOWN
        if entry_id == self.last_id:
            return self.entries_added
        if entry_id > first_id or self.max_deleted_id >= first_id:
            return UNKNOWN
        return self.entries_added - self.log.length + (entry_id == first_id)

    # Value interface

    def should_delete(self) -> bool:
        return False

    def estimate_size(self) -> int:
        return _EMPTY_SIZE + self.log.size + self._accounting.size

    def encode_header(self) -> bytes:
        ids = self.last_id.to_bytes(ID_BYTES) + self.max_deleted_id.to_bytes(ID_BYTES)
        return ids + rows.pack_integer(self.entries_added)

    def get_extent(self) -> Extent:
        log = self.log
        return log.length, _encode_entry_row_id(log.first_id), _encode_entry_row_id(log.top_id)

    def iter_elements(self) -> Iterator[Element]:
        for entry_id, fields in self.log.iter_range(0, MAX_ID):
            yield _build_entry_row(entry_id, fields)
        for group in self.groups.values():
            yield from group.iter_elements()

    def get_element(self, element_id: bytes) -> Element | None:
        tag, id_suffix = element_id[:1], element_id[1:]
        if tag == rows.ENTRY:
            fields = self.log.get_fields(entry_id := int.from_bytes(id_suffix))
            return None if fields is None else _build_entry_row(entry_id, fields)
        if tag == rows.GROUP:
            return self.groups[id_suffix].build_group_row() if id_suffix in self.groups else None
        name, id_suffix = rows.split_prefixed_string(id_suffix)
        return self.groups[name].get_child_row(tag, id_suffix) if name in self.groups else None

    @classmethod
    def from_elements(cls, header: bytes, elements: Iterable[Element]) -> Self:
        stream, settings = cls(), ServerSettings()
        for row in elements:
            if row.id[:1] == rows.ENTRY:
                entry_id = int.from_bytes(row.id[1:])
                fields = rows.decode_fields(row.data)
                if entry_id <= stream.last_id or not fields or len(fields) & 1:
                    raise ValueError(
                        "stream entry must have an ID greater than the previous entry's ID and a "
                        f"positive, even number of strings; it has {len(fields)} strings"
                    )
                stream.append(entry_id, fields, settings)
            else:
                stream.restore_element(row)
        stream._restore_header(header)
        if stream.last_id < stream.log.top_id or stream.entries_added < stream.log.length:
            raise ValueError(
                "stream header must have last_id >= the highest entry ID and entries_added >= "
                f"{stream.log.length}; entries_added is {stream.entries_added}"
            )
        return stream

    def restore_element(self, element: Element) -> None:
        """Restore the row of a group, a consumer or a pending entry."""
        tag, id_suffix = element.id[:1], element.id[1:]
        if tag == rows.GROUP:
            self.add_group(id_suffix).restore_group_row(element.data)
        else:
            name, id_suffix = rows.split_prefixed_string(id_suffix)
            self.groups[name].restore_child_row(tag, id_suffix, element)

    def _restore_header(self, header: bytes) -> None:
        self.set_metadata(
            int.from_bytes(header[:ID_BYTES]),
            int.from_bytes(header[ID_BYTES : 2 * ID_BYTES]),
            rows.unpack_integer(header[2 * ID_BYTES :]),
        )


def _encode_entry_row_id(entry_id: int) -> bytes:
    return rows.ENTRY + entry_id.to_bytes(ID_BYTES)


def _build_entry_row(entry_id: int, fields: Fields) -> Element:
    return Element(_encode_entry_row_id(entry_id), rows.encode_fields(fields))
