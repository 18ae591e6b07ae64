"""Memory accounting, eviction and unloading.

Python cannot report cheaply how much memory a value uses, so sizes are estimates: each value type
maintains its own, and the constants below add the overhead of the tables that refer to it.

`MemoryTracker` observes the keyspace, and keeps the size of every loaded value in least recently
used order. It exists only while `maxmemory` is set, so a server without a limit has no cost. A
write that exceeds the limit only requests the slow path; `enforce_limit` runs after the command.

Without a store, `enforce_limit` removes expired data first, and then evicts keys according to
`maxmemory-policy`. If that is not enough, the engine rejects writes with OOM. With a store, no data
is lost and no write is rejected: committed values are replaced by placeholders, and are loaded
again on their next use.

`DataLimit` applies the same policy to the size of a store's rows. Its evictions are ordinary
deletions, so they are committed with the write that caused them. The order of use is not stored: a
new engine starts from the order in which it reads the keys.
"""

import functools
from collections import OrderedDict
from itertools import islice

from keyrail.server.engine.context import EngineContext
from keyrail.server.engine.keyspace import Database, KeyspaceObserver
from keyrail.server.values.allocation import BYTES_OVERHEAD, STORED_ROW_OVERHEAD, is_sparse
from keyrail.server.values.base import UnloadedValue, get_type_name

_EMPTY_KEYSPACE_BYTES = 1024
_BYTES_PER_KEY = 120  # includes the key's share of the database's scan index
_BYTES_PER_EXPIRY = 180
_BYTES_PER_STORED_VALUE = 320  # the set of dirty elements, and the value's ID
_BYTES_PER_LRU_ENTRY = 300  # includes the spare capacity that hash tables keep under churn
_BYTES_PER_VOLATILE_LRU_ENTRY = 160
_SAMPLE_KEY_COUNT = 1000
_EXPIRY_BATCH_SIZE = 16

get_placeholder = functools.cache(UnloadedValue)
"""Return the shared placeholder for the unloaded values of a type name."""


def estimate_key_size(db: Database, key: bytes) -> int:
    """Return the bytes that `key` and its value use, or 0 if it is missing or unloaded."""
    value = db.data.get(key)
    if value is None or isinstance(value, UnloadedValue):
        return 0
    if isinstance(value, bytes):
        size = BYTES_OVERHEAD + len(value)
    else:
        size = value.estimate_size() + (_BYTES_PER_STORED_VALUE if db.context.store else 0)
    return size + _BYTES_PER_KEY + len(key) + (_BYTES_PER_EXPIRY if key in db.expires else 0)


def _estimate_tracked_size(db: Database, key: bytes) -> int:
    """Add the tracker's entries to `estimate_key_size`. Each can hold its own copy of `key`."""
    if not (size := estimate_key_size(db, key)):
        return 0
    size += _BYTES_PER_LRU_ENTRY + len(key)
    return size + _BYTES_PER_VOLATILE_LRU_ENTRY + len(key) if key in db.expires else size


def estimate_used_memory(context: EngineContext) -> int:
    """Return the size of all data: from the tracker, or else from a sample of each database."""
    if context.memory_tracker is not None:
        return context.memory_tracker.used_bytes
    total_bytes = _EMPTY_KEYSPACE_BYTES
    for db in context.databases:
        sample_keys = islice(reversed(db.data), _SAMPLE_KEY_COUNT)
        if sizes := [estimate_key_size(db, key) for key in sample_keys]:
            total_bytes += sum(sizes) * len(db.data) // len(sizes)
    return total_bytes


class KeySizeTracker(KeyspaceObserver):
    """A size for each key, in least recently used order, by database index and key."""

    def __init__(self, context: EngineContext) -> None:
        self.used_bytes = 0
        self._context = context
        self._sizes: OrderedDict[tuple[int, bytes], int] = OrderedDict()
        self._volatile_keys: OrderedDict[tuple[int, bytes], None] = OrderedDict()

    def touch_key(self, db: Database, key: bytes) -> None:
        """Mark the tracked `key` as most recently used, unless CLIENT NO-TOUCH applies."""
        session = self._context.current_session
        if session and session.no_touch and self._context.command.name != "touch":
            return
        db_key = (db.index, key)
        self._sizes.move_to_end(db_key)
        if db_key in self._volatile_keys:
            self._volatile_keys.move_to_end(db_key)

    def _set_size(self, db: Database, key: bytes, size: int) -> None:
        """Track `key` with `size` as the most recently used, or stop tracking it if `size` is 0."""
        db_key = (db.index, key)
        self.used_bytes += size - self._sizes.pop(db_key, 0)
        self._volatile_keys.pop(db_key, None)
        if not size:
            self._shrink_tables()
            return
        self._sizes[db_key] = size
        if key in db.expires:
            self._volatile_keys[db_key] = None

    def _evict_keys(self, max_bytes: int) -> bool:
        """Expire, then evict by `maxmemory-policy`. Return whether `max_bytes` was reached."""
        context, policy = self._context, self._context.settings.maxmemory_policy
        while self.used_bytes > max_bytes and context.remove_expired(_EXPIRY_BATCH_SIZE):
            pass
        while policy != "noeviction" and self.used_bytes > max_bytes:
            if not (candidates := self._volatile_keys if policy == "volatile-lru" else self._sizes):
                break
            db_index, key = next(iter(candidates))
            context.stats.evicted_keys += 1
            context.databases[db_index].remove_key(key, "e", "evicted")
        return self.used_bytes <= max_bytes

    def _shrink_tables(self) -> None:
        if is_sparse(self._sizes):
            self._sizes = self._sizes.copy()
        if is_sparse(self._volatile_keys):
            self._volatile_keys = self._volatile_keys.copy()

    def before_flush(self, db: Database) -> None:
        for key in db.data:
            self.used_bytes -= self._sizes.pop((db.index, key), 0)
            self._volatile_keys.pop((db.index, key), None)
        self._shrink_tables()

    def before_swap(self, first_db: Database, second_db: Database) -> None:
        new_indexes = {first_db.index: second_db.index, second_db.index: first_db.index}
        self._sizes = OrderedDict(
            ((new_indexes.get(index, index), key), size)
            for (index, key), size in self._sizes.items()
        )
        self._volatile_keys = OrderedDict.fromkeys(
            (new_indexes.get(index, index), key) for index, key in self._volatile_keys
        )


class MemoryTracker(KeySizeTracker):
    """Tracks the memory usage of the loaded values."""

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self.used_bytes = _EMPTY_KEYSPACE_BYTES
        self._pinned_large_key: tuple[int, bytes] | None = None
        self._max_pinned_bytes = 0
        for db in context.databases:
            for key in db.data:
                self.on_key_modified(db, key)

    def enforce_limit(self) -> bool:
        """Expire, evict or unload values down to `maxmemory`. Return whether writes are allowed."""
        max_bytes = self._context.settings.maxmemory
        if not max_bytes or self.used_bytes <= max_bytes:
            return True
        if self._context.store is None:
            return self._evict_keys(max_bytes)
        self._unload_values(max_bytes)
        return True

    def pin_large_value(self, db: Database, key: bytes) -> None:
        """Keep the value of `key` loaded, on top of the limit, while it exceeds half of the limit.

        Otherwise every command that needs all of it would load it again. Only the most recent such
        value is pinned, and only until it has doubled in size.
        """
        if (size := self._sizes[db.index, key]) * 2 > self._context.settings.maxmemory:
            self._pinned_large_key, self._max_pinned_bytes = (db.index, key), 2 * size

    def _unload_values(self, max_bytes: int) -> None:
        """Replace the least recently used values with placeholders, down to `max_bytes`."""
        assert self._context.store is not None
        pinned_bytes = self._sizes.get(self._pinned_large_key, 0) if self._pinned_large_key else 0
        if not max_bytes < pinned_bytes * 2 <= self._max_pinned_bytes * 2:
            self._pinned_large_key, pinned_bytes = None, 0
        max_bytes += pinned_bytes
        while self.used_bytes > max_bytes and self._sizes:
            db_index, key = db_key = next(iter(self._sizes))
            if db_key == self._pinned_large_key:
                if len(self._sizes) == 1:
                    return
                self._sizes.move_to_end(db_key)
                continue
            db = self._context.databases[db_index]
            if not self._context.store.can_unload(db, key):
                self._sizes.move_to_end(db_key)  # it is in use, and must not block later calls
                return
            self._context.store.before_unload(db, key)
            db.replace_value(key, get_placeholder(get_type_name(db.data[key])))

    def on_key_modified(self, db: Database, key: bytes) -> None:
        self._set_size(db, key, size := _estimate_tracked_size(db, key))
        if not size:
            if self._pinned_large_key == (db.index, key):
                self._pinned_large_key = None
        elif 0 < self._context.settings.maxmemory < self.used_bytes:
            self._context.request_slow_path()

    on_metadata_modified = on_key_modified

    def update_size(self, db: Database, key: bytes) -> None:
        """Estimate the size of the loaded `key` again, without changing the LRU order."""
        db_key = (db.index, key)
        size = _estimate_tracked_size(db, key)
        self.used_bytes += size - self._sizes[db_key]
        self._sizes[db_key] = size
        if 0 < self._context.settings.maxmemory < self.used_bytes:
            self._context.request_slow_path()


class DataLimit(KeySizeTracker):
    """The stored size and LRU order of every key, whether or not its value is loaded."""

    def __init__(self, context: EngineContext, max_bytes: int) -> None:
        super().__init__(context)
        self.max_bytes = max_bytes

    def add_key(self, db: Database, key: bytes, value_bytes: int) -> None:
        """Record that the value of `key` takes `value_bytes`, and mark it most recently used."""
        # The key is both in its row and in the index.
        self._set_size(db, key, STORED_ROW_OVERHEAD + 2 * len(key) + value_bytes)

    def enforce_limit(self) -> bool:
        """Expire or evict keys down to `max_bytes`. Return whether writes are allowed."""
        return self._evict_keys(self.max_bytes)

    def on_key_modified(self, db: Database, key: bytes) -> None:
        value = db.data.get(key)
        if value is None:
            self._set_size(db, key, 0)
        elif isinstance(value, UnloadedValue):  # only its expiry has changed
            self._set_size(db, key, self._sizes[db.index, key])
        else:
            size = len(value) if isinstance(value, bytes) else value.estimate_stored_size()
            self.add_key(db, key, size)
        if self.used_bytes > self.max_bytes:
            self._context.request_slow_path()

    on_metadata_modified = on_key_modified
