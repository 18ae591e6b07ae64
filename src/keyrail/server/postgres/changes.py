"""Convert the keys that a group modified into the SQL function calls that store them.

Only the final state of each key is written. A value other than a plain string has a value ID, under
which its elements are stored. The ID belongs to the value, not the key, so RENAME and MOVE rewrite
no element. Every modified key first releases its previous ID; the elements of the IDs that no key
then claims are deleted.

A list or stream mostly changes at its ends. An item outside the previous bounds of its IDs is
inserted without a check for an existing row, and the items outside the new bounds are deleted as
one range.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

from keyrail.server.engine.keyspace import Database
from keyrail.server.postgres.statements import (
    SqlCall,
    SqlFunction,
    SqlRow,
    encode_bytea_array,
    encode_float8_array,
    encode_int8_array,
)
from keyrail.server.values.base import Extent, UnloadedValue, Value

_LONG_STRING_BYTES = 2000  # about the size at which PostgreSQL moves a value to TOAST storage
_MIN_RANGE_ROWS = 4  # each range costs a statement

_NUMBER_DATABASES = SqlFunction("number_databases", encode_int8_array, encode_int8_array)
_EMPTY_SPACES = SqlFunction("empty_spaces", encode_int8_array)
_DELETE_KEYS = SqlFunction("delete_keys", encode_bytea_array)
_PUT_STRINGS = SqlFunction("put_strings", encode_bytea_array, encode_bytea_array, encode_int8_array)
_PUT_HEADERS = SqlFunction(
    "put_headers",
    encode_bytea_array,
    encode_bytea_array,
    encode_int8_array,
    encode_bytea_array,
    encode_bytea_array,
    encode_int8_array,
    encode_int8_array,
    encode_int8_array,
    encode_int8_array,
    encode_bytea_array,
    encode_bytea_array,
)
_PUT_EXPIRIES = SqlFunction("put_expiries", encode_bytea_array, encode_int8_array)
_DELETE_VALUES = SqlFunction("delete_values", encode_int8_array)
_DELETE_RANGES = SqlFunction(
    "delete_element_ranges", encode_int8_array, encode_bytea_array, encode_bytea_array
)
_DELETE_ELEMENTS = SqlFunction("delete_elements", encode_int8_array, encode_bytea_array)
_ELEMENT_COLUMNS = encode_int8_array, encode_bytea_array, encode_bytea_array, encode_float8_array
_PUT_ELEMENTS = SqlFunction("put_elements", *_ELEMENT_COLUMNS)
_INSERT_ELEMENTS = SqlFunction("insert_elements", *_ELEMENT_COLUMNS)
_PUT_LIBRARIES = SqlFunction("put_libraries", encode_bytea_array, encode_bytea_array)


class DirtyElements(set[bytes]):
    """The `dirty` attribute of a stored value: its modified element IDs, and its value ID."""

    __slots__ = ("stored_extent", "value_id")

    def __init__(self, value_id: int) -> None:
        self.value_id = value_id
        self.stored_extent: Extent | None = None
        """The extent of the rows that were sent. None until the value's first change is sent."""


@dataclass(slots=True)
class StoredDatabase:
    """The storage state of one database, which the SQL schema calls a space.

    Rows refer to the space's `id` instead of the database index, so SWAPDB rewrites no key.
    """

    id: int
    value_ids: dict[bytes, int] = field(default_factory=dict)
    """The value ID of each key, as of the last `drain_calls`."""
    modified_keys: set[bytes] = field(default_factory=set)
    expiry_changed_keys: set[bytes] = field(default_factory=set)
    """Keys for which only the expiry is written, unless they are also in `modified_keys`."""
    sent_keys: set[bytes] = field(default_factory=set)
    """The keys that the open transaction has written."""


class ChangeSet:
    """The changes that have not yet been sent to PostgreSQL."""

    def __init__(self, spaces: list[StoredDatabase]) -> None:
        self.spaces = spaces
        self.last_value_id = 0
        self.is_pending = False
        self.has_database_changes = False
        """Whether there is an uncommitted flush or swap, which can affect any key."""
        self._libraries: dict[bytes, bytes] = {}
        self._flushed_space_ids: set[int] = set()
        self._has_swaps = False
        self._unclaimed_value_ids: set[int] = set()
        self._new_elements: list[SqlRow] = []
        self._modified_elements: list[SqlRow] = []
        self._deleted_elements: list[SqlRow] = []
        self._deleted_ranges: list[SqlRow] = []
        self._other_rows: dict[SqlFunction, list[SqlRow]] = {}

    def record_rows(self, function: SqlFunction, rows: list[SqlRow]) -> None:
        """Pass `rows` to `function` in the transaction that stores the changes made so far."""
        self._other_rows.setdefault(function, []).extend(rows)
        self.is_pending = True

    def record_flush(self, db: Database) -> None:
        space = self.spaces[db.index]
        if db.data or space.modified_keys:
            self._unclaimed_value_ids.update(space.value_ids.values())
            self.spaces[db.index] = StoredDatabase(space.id)
            self._flushed_space_ids.add(space.id)
            self.is_pending = self.has_database_changes = True

    def record_expiry_change(self, db: Database, key: bytes) -> None:
        """Record a new expiry for `key`. A long or unloaded value is not written again."""
        space, value = self.spaces[db.index], db.data[key]
        is_long = isinstance(value, bytes) and len(value) > _LONG_STRING_BYTES
        if is_long or isinstance(value, UnloadedValue):
            space.expiry_changed_keys.add(key)
        else:
            space.modified_keys.add(key)
        self.is_pending = True

    def record_swap(self, first_index: int, second_index: int) -> None:
        spaces = self.spaces
        spaces[first_index], spaces[second_index] = spaces[second_index], spaces[first_index]
        self.is_pending = self.has_database_changes = self._has_swaps = True

    def record_library_change(self, name: bytes, source: bytes | None) -> None:
        self._libraries[name] = source or b""
        self.is_pending = True

    def drain_calls(self, databases: list[Database]) -> Iterator[SqlCall]:
        """Yield the SQL function calls that store the changes to `databases`, and clear them."""
        pairs = zip(databases, self.spaces, strict=True)
        modified_databases = [
            (db, space) for db, space in pairs if space.modified_keys or space.expiry_changed_keys
        ]
        if self._has_swaps:
            yield from _NUMBER_DATABASES.build_calls(
                list(enumerate(space.id for space in self.spaces))
            )
        yield from _EMPTY_SPACES.build_calls(list(zip(self._flushed_space_ids)))
        for _, space in modified_databases:
            self._release_value_ids(space)
        for db, space in modified_databases:
            yield from self._build_key_calls(db, space)
        yield from _DELETE_VALUES.build_calls(list(zip(self._unclaimed_value_ids)))
        yield from _DELETE_RANGES.build_calls(self._deleted_ranges)
        yield from _DELETE_ELEMENTS.build_calls(self._deleted_elements)
        yield from _PUT_ELEMENTS.build_calls(self._modified_elements)
        yield from _INSERT_ELEMENTS.build_calls(self._new_elements)
        yield from _PUT_LIBRARIES.build_calls(list(self._libraries.items()))
        while self._other_rows:
            function, rows = self._other_rows.popitem()
            yield from function.build_calls(rows)
        self._libraries, self._flushed_space_ids, self._unclaimed_value_ids = {}, set(), set()
        self._new_elements, self._modified_elements = [], []
        self._deleted_elements, self._deleted_ranges = [], []
        self.is_pending = self._has_swaps = False

    def finish_commit(self) -> None:
        """Record that everything from `drain_calls` is committed."""
        self.has_database_changes = False
        for space in self.spaces:
            if space.sent_keys:
                space.sent_keys = set()

    def _release_value_ids(self, space: StoredDatabase) -> None:
        for key in space.value_ids.keys() & space.modified_keys:
            self._unclaimed_value_ids.add(space.value_ids.pop(key))

    def _build_key_calls(self, db: Database, space: StoredDatabase) -> Iterator[SqlCall]:
        """Yield the calls that write or delete the rows of the modified keys of `db`."""
        string_rows: list[SqlRow] = []
        header_rows: list[SqlRow] = []
        deleted_rows: list[SqlRow] = []
        get_value, get_expiry = db.data.get, db.expires.get
        for key in space.modified_keys:
            value = get_value(key)
            if isinstance(value, bytes):
                string_rows.append((key, value, get_expiry(key)))
            elif value is None:
                deleted_rows.append((key,))
            else:
                assert isinstance(value, Value), "a modified key must not be unloaded"
                extent = value.get_extent()
                value_id = space.value_ids[key] = self._collect_elements(value, extent)
                db.update_size(key)  # storing a value for the first time can build an index
                type_columns = value.type_name.encode(), value.storage_type.encode()
                integer_columns = (
                    value_id,
                    value.estimate_stored_size(),
                    value.next_element_expiry or None,
                )
                key_columns = key, value.encode_header(), get_expiry(key)
                header_rows.append(key_columns + type_columns + integer_columns + extent)
        expiry_rows = [
            (key, get_expiry(key)) for key in space.expiry_changed_keys - space.modified_keys
        ]
        space.sent_keys.update(space.modified_keys, space.expiry_changed_keys)
        space.modified_keys, space.expiry_changed_keys = set(), set()
        yield from _DELETE_KEYS.build_calls(deleted_rows, space.id)
        yield from _PUT_STRINGS.build_calls(string_rows, space.id)
        yield from _PUT_HEADERS.build_calls(header_rows, space.id)
        yield from _PUT_EXPIRIES.build_calls(expiry_rows, space.id)

    def _collect_elements(self, value: Value, extent: Extent) -> int:
        """Queue the modified elements of `value` (all, if it is new), and return its value ID."""
        dirty_elements = value.dirty
        if (
            isinstance(dirty_elements, DirtyElements)
            and dirty_elements.value_id in self._unclaimed_value_ids
        ):
            value_id = dirty_elements.value_id
            self._unclaimed_value_ids.remove(value_id)
            self._collect_dirty_elements(value, dirty_elements, extent)
            while value.source is not None and value.source.deleted_ranges:
                self._deleted_ranges.append((value_id, *value.source.deleted_ranges.pop()))
        else:
            value_id = self.last_value_id = self.last_value_id + 1
            self._new_elements += [(value_id, *element) for element in value.iter_elements()]
            value.dirty = DirtyElements(value_id)
        return value_id

    def _collect_dirty_elements(
        self, value: Value, dirty_elements: DirtyElements, extent: Extent
    ) -> None:
        value_id = dirty_elements.value_id
        element_ids = sorted(dirty_elements)  # PostgreSQL is faster in index order
        _, low_id, high_id = extent
        _, old_low_id, old_high_id = dirty_elements.stored_extent or extent
        dirty_elements.clear()
        dirty_elements.stored_extent = extent
        for bisect, start_id, stop_id in (
            (bisect_left, old_low_id, low_id),
            (bisect_right, high_id, old_high_id),
        ):
            start, stop = bisect(element_ids, start_id), bisect(element_ids, stop_id)
            if stop - start >= _MIN_RANGE_ROWS:
                self._deleted_ranges.append((value_id, element_ids[start], element_ids[stop - 1]))
                del element_ids[start:stop]
        for element_id in element_ids:
            if (element := value.get_element(element_id)) is None:
                self._deleted_elements.append((value_id, element_id))
            elif low_id <= element_id <= high_id and not old_low_id <= element_id <= old_high_id:
                self._new_elements.append((value_id, *element))
            else:
                self._modified_elements.append((value_id, *element))
