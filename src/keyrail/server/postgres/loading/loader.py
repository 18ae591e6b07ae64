"""Turn the stored rows of a key into a whole, paged or partial value."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.store import StoreFailure
from keyrail.server.postgres.changes import DirtyElements, StoredDatabase
from keyrail.server.postgres.loading.reader import RowReader, decode_number
from keyrail.server.postgres.loading.scheduler import LoadScheduler
from keyrail.server.postgres.loading.source import StoredElements
from keyrail.server.protocol.errors import DAMAGED_VALUE, CommandError
from keyrail.server.values import stream_rows
from keyrail.server.values.base import (
    VALUE_CLASSES,
    Element,
    LoadedValue,
    MemberCollection,
    UnloadedValue,
    Value,
)
from keyrail.server.values.paged.list import PagedList
from keyrail.server.values.paged.stream import PagedStream

_SUMMARY = struct.Struct("!qqq")  # size, element count and next element expiry


class PostgresLoader:
    def __init__(self, reader: RowReader, spaces: list[StoredDatabase]) -> None:
        self.reader = reader
        self.scheduler = LoadScheduler()
        self.key_count = 0
        """The number of values that were loaded or opened."""
        self.get_prefetch_keys: Callable[[Database], Iterable[bytes]] = lambda db: ()
        """Returns the keys that queued requests will read. The engine sets it."""
        self._spaces = spaces

    def load_value(self, db: Database, key: bytes) -> LoadedValue:
        """Implement `KeyspaceStore.load_value`, and prefetch the group's other small values."""
        self.reader.max_memory = db.context.settings.maxmemory
        space = self._spaces[db.index]
        prefetch_keys = (
            other_key
            for other_key in self.get_prefetch_keys(db)
            if type(db.data.get(other_key)) is UnloadedValue
        )
        keys = list(dict.fromkeys([key, *prefetch_keys]))
        values: dict[bytes, LoadedValue | None] = {}
        headers, elements = [], defaultdict(list)
        for key_number, data, storage_type, element_id, number in self.reader.read_values(
            space.id, keys
        ):
            if storage_type is not None:
                headers.append((key_number, storage_type.decode(), data, element_id))
            elif element_id is not None:
                elements[key_number].append(Element(element_id, data, decode_number(number)))
            else:
                values[keys[int.from_bytes(key_number) - 1]] = data
        self.key_count += len(values) + len(headers)
        large_value = None
        for key_number, storage_type, header, summary in headers:
            header_key = keys[int.from_bytes(key_number) - 1]
            if summary is not None:
                large_value = storage_type, header, summary
                continue
            self.reader.element_count += len(elements[key_number])
            value_id = space.value_ids[header_key]
            values[header_key] = _decode_value(storage_type, header, elements[key_number], value_id)
        for other_key, value in values.items():
            if value is not None and other_key != key:
                db.replace_value(other_key, value)
        if large_value:
            return self._open_large_value(db, key, *large_value)
        if key not in values:
            raise StoreFailure("PostgreSQL is missing a key that this gateway committed")
        if (value := values[key]) is None:
            raise CommandError(DAMAGED_VALUE)
        return value

    def load_elements(
        self,
        db: Database,
        key: bytes,
        value: Value,
        element_ids: Iterable[bytes] | None,
        may_defer: bool,
    ) -> None:
        """Implement `KeyspaceStore.load_elements`."""
        source = value.source
        assert isinstance(source, StoredElements)
        source.location, self.reader.max_memory = (db, key), db.context.settings.maxmemory
        if not value.is_partial:
            return
        if element_ids is None:
            source.load_remaining_elements(value, may_defer)
        else:
            source.load_elements(value, element_ids)

    def _open_large_value(
        self,
        db: Database,
        key: bytes,
        storage_type: str,
        header: bytes,
        summary: bytes,
    ) -> LoadedValue:
        value_id = self._spaces[db.index].value_ids[key]
        if (value_class := VALUE_CLASSES.get(storage_type)) is None:
            raise CommandError(DAMAGED_VALUE)
        size, count, next_expiry = _SUMMARY.unpack_from(summary)
        id_bounds = summary[_SUMMARY.size :]
        extent = count, id_bounds[: len(id_bounds) // 2], id_bounds[len(id_bounds) // 2 :]
        source = StoredElements(self.reader, self.scheduler, value_id, count, size, next_expiry)
        if issubclass(value_class, MemberCollection):
            return value_class.open_partial(source)
        if storage_type == PagedList.storage_type:
            return PagedList(extent, source)
        if storage_type == PagedStream.storage_type:
            stream = PagedStream(header, extent, source)
            for last_id in source.iter_load_steps(stream):
                if last_id >= stream_rows.PENDING:
                    break
            return stream
        steps = self._iter_complete_load_steps(db, key, storage_type, header, value_id)
        self.scheduler.defer_command(value_id, steps, is_lookup=True)
        self.scheduler.loads.pop(value_id, None)  # its elements would be stale after a write
        for _ in steps:
            pass
        value = db.data[key]
        assert isinstance(value, Value)
        return value

    def _iter_complete_load_steps(
        self, db: Database, key: bytes, storage_type: str, header: bytes, value_id: int
    ) -> Iterator[None]:
        """Load a value that cannot be partial, such as a bitmap, unless `key` loses it first."""

        def is_still_unloaded() -> bool:
            is_placeholder = type(db.data.get(key)) is UnloadedValue
            return is_placeholder and self._spaces[db.index].value_ids.get(key) == value_id

        pages, has_more = self.reader.iter_pages(value_id, b""), True
        elements: list[Element] = []
        while has_more:
            yield
            if not is_still_unloaded():
                return
            page, last_id = next(pages)
            elements += page
            has_more = last_id is not None
        if (value := _decode_value(storage_type, header, elements, value_id)) is None:
            raise CommandError(DAMAGED_VALUE)
        db.replace_value(key, value)
        db.pin_large_value(key)


def _decode_value(
    storage_type: str, header: bytes, elements: list[Element], value_id: int
) -> Value | None:
    """Return the value, or None if this release cannot decode it."""
    elements.sort()
    try:
        value = VALUE_CLASSES[storage_type].from_elements(header, elements)
    except (LookupError, ValueError):
        return None
    value.dirty = DirtyElements(value_id)
    return value
