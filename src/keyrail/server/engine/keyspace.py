"""A database: keys, their values and their expiry times.

A handler looks a value up (`get`, `get_or_create`, `get_string_buffer`), modifies it through its
methods, and then calls `mark_modified`. That call inserts the key if it is new, deletes it if the
value is now empty, publishes the keyspace notification and notifies the observers: WATCH, tracking,
blocked clients, memory accounting and the store. A new value enters the keyspace only at that
point, so a command that fails halfway leaves no empty key behind.

Every lookup removes the key first if it has expired, so handlers never see expired data, however
late the timer runs. With a store, `data` can hold a placeholder in place of a value. `lookup` then
loads the value synchronously, whereas `peek` returns the placeholder. A handler that uses only some
members of a collection passes them as `element_ids`, so that the others can stay in the store.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from keyrail.server.engine.deadlines import DeadlineQueue
from keyrail.server.engine.registry import CommandEntry
from keyrail.server.engine.stats import ServerStats
from keyrail.server.protocol.errors import WRONG_TYPE, CommandError
from keyrail.server.settings import ServerSettings
from keyrail.server.values.allocation import is_sparse
from keyrail.server.values.base import LoadedValue, UnloadedValue, Value
from keyrail.server.values.buffer import StringBuffer
from keyrail.server.values.member_index import ListIndex

V = TypeVar("V", bound=Value)

EXPIRY_QUOTA_PER_WRITE = 2
"""Added to `expiry_quota` for each TTL that is set. It exceeds 1 so that a backlog shrinks."""
_SHRINK_CHECK_INTERVAL = 64


class KeyspaceObserver:
    """Receives changes to the keyspace. It is enabled only while needed, to keep writes cheap."""

    def on_key_modified(self, db: Database, key: bytes) -> None:
        """Handle the creation, modification or deletion of `key`."""

    def on_expiry_changed(self, db: Database, key: bytes) -> None:
        """Handle a change to the expiry time of `key` that left its value unchanged."""
        self.on_key_modified(db, key)

    def on_key_expired_or_evicted(self, db: Database, key: bytes) -> None:
        """Handle a removal of `key` that no client requested."""
        self.on_key_modified(db, key)

    def on_metadata_modified(self, db: Database, key: bytes) -> None:
        """Handle a change to `key` that WATCH and tracking ignore, such as consumer group state."""

    def before_flush(self, db: Database) -> None:
        """Prepare for the removal of all keys in `db`."""

    def before_swap(self, first_db: Database, second_db: Database) -> None:
        """Prepare for `first_db` and `second_db` to exchange their contents."""


class KeyUsageTracker(Protocol):
    """The part of `MemoryTracker` that is visible outside the engine core."""

    used_bytes: int

    def touch_key(self, db: Database, key: bytes) -> None: ...
    def update_size(self, db: Database, key: bytes) -> None: ...
    def pin_large_value(self, db: Database, key: bytes) -> None: ...
    def on_key_modified(self, db: Database, key: bytes) -> None: ...


class ValueLoader(Protocol):
    """The part of `KeyspaceStore` that a database uses."""

    def load_value(self, db: Database, key: bytes) -> LoadedValue: ...
    def load_elements(
        self,
        db: Database,
        key: bytes,
        value: Value,
        element_ids: Iterable[bytes] | None,
        may_defer: bool,
    ) -> None: ...


class KeyspaceClient(Protocol):
    """The part of `SessionState` that a database uses."""

    is_import_source: bool


class KeyspaceContext(Protocol):
    """The part of `EngineContext` that a database uses. That class documents the members."""

    settings: ServerSettings
    stats: ServerStats
    command: CommandEntry
    now: int
    expiry_quota: int
    enabled_event_classes: str
    observers: tuple[KeyspaceObserver, ...]
    memory_tracker: KeyUsageTracker | None
    on_key_used: Callable[[Database, bytes], None] | None

    @property
    def store(self) -> ValueLoader | None: ...
    @property
    def current_session(self) -> KeyspaceClient | None: ...
    def schedule_timer(self, timestamp_ms: int) -> None: ...
    def publish_keyspace_event(self, db_index: int, event: bytes, key: bytes) -> None: ...


class Database:
    def __init__(self, context: KeyspaceContext, index: int) -> None:
        self.context = context
        self.index = index
        self._reset_tables()

    def _reset_tables(self) -> None:
        self.data: dict[bytes, LoadedValue | UnloadedValue] = {}
        self.deadlines = DeadlineQueue[bytes](self.context.schedule_timer)
        self.element_deadlines = DeadlineQueue[bytes](self.context.schedule_timer)
        """For each hash with expiring fields, the earliest of their expiry times."""
        self.expires = self.deadlines.deadline_by_item
        self._key_index: ListIndex | None = None
        self._unpacked_key = b""
        """The key of the last `mark_modified`. Writes often repeat, so it is not packed yet."""

    # Reading

    def peek(self, key: bytes) -> LoadedValue | UnloadedValue | None:
        """Return the value of `key` without loading it or updating the LRU order and statistics."""
        if key in self.expires and self.expires[key] < self.context.now:
            context = self.context
            if context.settings.import_mode:
                if context.current_session and context.current_session.is_import_source:
                    return self.data[key]
                if context.command.readonly:
                    return None
            self._expire_key(key)
        elif self.element_deadlines.deadline_by_item.get(key, sys.maxsize) < self.context.now:
            self._expire_elements(key, sys.maxsize)
        return self.data.get(key)

    def lookup(self, key: bytes, element_ids: Iterable[bytes] | None = None) -> LoadedValue | None:
        """Return the value of `key`, of any type, or None. This counts as a hit or a miss.

        If `element_ids` is given, the value can be partial: the caller may use only its length and
        those elements. For a stream, `()` leaves out only the pending entries.
        """
        context = self.context
        if key in self.expires or key in self.element_deadlines.deadline_by_item:
            value = self.peek(key)
        else:
            value = self.data.get(key)
        if value is None:
            context.command.misses += 1
            if context.enabled_event_classes and context.command.readonly:
                self.notify("m", "keymiss", key)
            return None
        context.command.hits += 1
        if type(value) is UnloadedValue:
            value = self._load_value(key)
        elif context.memory_tracker is not None:
            context.memory_tracker.touch_key(self, key)
        if context.store is not None:
            if context.on_key_used is not None:
                context.on_key_used(self, key)
            if not isinstance(value, bytes) and value.source is not None:
                context.store.load_elements(self, key, value, element_ids, True)
        return value

    def get(
        self, key: bytes, value_type: type[V], element_ids: Iterable[bytes] | None = None
    ) -> V | None:
        """Like `lookup`, but raise WRONGTYPE if the value is not a `value_type`."""
        value = self.lookup(key, element_ids)
        if value is None or isinstance(value, value_type):
            return value
        raise CommandError(WRONG_TYPE)

    def get_or_create(
        self, key: bytes, value_type: type[V], element_ids: Iterable[bytes] | None = None
    ) -> V:
        """Like `get`, but for a missing `key` return a new value, which `mark_modified` inserts."""
        value = self.lookup(key, element_ids)
        if isinstance(value, value_type):
            return value
        if value is None:
            return value_type()
        raise CommandError(WRONG_TYPE)

    def get_string(self, key: bytes) -> bytes | None:
        """Return the string value of `key`, or None. Raise WRONGTYPE for another type."""
        value = self.lookup(key, ())
        return value if type(value) is bytes else to_string(value)

    def get_string_view(self, key: bytes) -> bytes | bytearray | None:
        """Like `get_string`, but never copy the value. The caller must not modify it."""
        value = self.lookup(key, ())
        return value if type(value) is bytes or value is None else _require_buffer(value).data

    def get_string_buffer(self, key: bytes) -> StringBuffer:
        """Return a mutable string, empty if `key` is missing, which `mark_modified` inserts."""
        value = self.lookup(key, ())
        if value is None:
            return StringBuffer()
        return StringBuffer(value) if isinstance(value, bytes) else _require_buffer(value)

    def get_key_index(self) -> ListIndex:
        """Return an index of the keys, for scanning and sampling. It can include expired keys."""
        if self._key_index is None:
            self._key_index = ListIndex(self.data)
        return self._key_index

    # Writing

    def mark_modified(self, key: bytes, value: Value, event: str) -> None:
        """Report a change to `value`, which was just looked up under `key`.

        `event` names the keyspace notification, such as "hset". If it is empty, none is published.
        """
        if self.data.get(key) is not value:
            if value.should_delete():
                return
            self._insert_value(key, value)
        if value.next_element_expiry or self.element_deadlines.deadline_by_item:
            self._schedule_element_expiry(key, value.next_element_expiry)
        if self.context.enabled_event_classes:
            self.notify(value.event_class, event, key)
        if value.should_delete():
            self.remove_key(key, "g", "del")
        else:
            for observer in self.context.observers:
                observer.on_key_modified(self, key)
            if key != self._unpacked_key:
                previous_value, self._unpacked_key = self.data.get(self._unpacked_key), key
                if isinstance(previous_value, Value):
                    previous_value.pack()

    def mark_metadata_modified(self, key: bytes) -> None:
        """Report a change to `key` that is persisted, but is not a write for WATCH or tracking."""
        for observer in self.context.observers:
            observer.on_metadata_modified(self, key)

    def update_size(self, key: bytes) -> None:
        """Report that the size of the value of `key` changed without a write (an index build)."""
        if self.context.memory_tracker is not None:
            self.context.memory_tracker.update_size(self, key)

    def pin_large_value(self, key: bytes) -> None:
        """Report that a command needed the whole value of `key`, which is costly to load again."""
        if self.context.memory_tracker is not None:
            self.context.memory_tracker.pin_large_value(self, key)

    def put(self, key: bytes, value: LoadedValue, event: str, keep_ttl: bool = False) -> None:
        """Set `key` to `value`, replacing a value of any type. An empty collection deletes it."""
        if key in self.expires:
            self.peek(key)
            if not keep_ttl:
                self.deadlines.discard(key)
        if not isinstance(value, bytes):
            if value.should_delete():
                self.delete(key)
            else:
                self.mark_modified(key, value, event)
            return
        context = self.context
        if (
            self._key_index is not None
            or context.enabled_event_classes
            or self.element_deadlines.deadline_by_item
        ):
            self.element_deadlines.discard(key)
            self._insert_value(key, value)
            self.notify("$", event, key)
        else:
            self.data[key] = value
        if context.observers:
            for observer in context.observers:
                observer.on_key_modified(self, key)

    def put_strings(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        """Call `put` with the event "set" for each key and value in `pairs`."""
        has_expiries = self.expires or self.element_deadlines.deadline_by_item
        is_observed = self.context.observers or self.context.enabled_event_classes
        if has_expiries or is_observed or self._key_index is not None:
            for key, value in pairs:
                self.put(key, value, "set")
        else:
            self.data.update(pairs)

    def delete(self, key: bytes, event: str = "del") -> bool:
        """Delete `key`, and return whether it existed."""
        if self.peek(key) is None:
            return False
        self.remove_key(key, "g", event)
        return True

    def remove_key(self, key: bytes, event_class: str, event: str) -> None:
        """Delete `key`, which must be in `data`, without checking whether it has expired."""
        del self.data[key]
        if key in self.expires:
            self.deadlines.discard(key)
        if key in self.element_deadlines.deadline_by_item:
            self.element_deadlines.discard(key)
        if self._key_index is not None:
            self._key_index.remove(key)
        if self.context.enabled_event_classes:
            self.notify(event_class, event, key)
        for observer in self.context.observers:
            if event_class in "xe":
                observer.on_key_expired_or_evicted(self, key)
            else:
                observer.on_key_modified(self, key)
        if not len(self.data) % _SHRINK_CHECK_INTERVAL:
            self._shrink_tables()

    def expire_at(self, key: bytes, timestamp_ms: int, event: str = "expire") -> None:
        """Set the expiry time of an existing `key`, or delete it if `timestamp_ms` has passed."""
        if timestamp_ms <= self.context.now and not self.context.settings.import_mode:
            self.context.stats.expired_keys += self.delete(key)
        else:
            self.set_expiry(key, timestamp_ms, event)

    def set_expiry(self, key: bytes, timestamp_ms: int, event: str = "expire") -> None:
        """Like `expire_at`, but if `timestamp_ms` has passed, let `key` expire normally."""
        self.deadlines.set(key, timestamp_ms)
        self.context.expiry_quota += EXPIRY_QUOTA_PER_WRITE
        self._notify_expiry_changed(key, event)

    def persist(self, key: bytes) -> bool:
        """Remove the expiry time of `key`, and return whether it had one."""
        if self.peek(key) is None or not self.deadlines.discard(key):
            return False
        self._notify_expiry_changed(key, "persist")
        return True

    def notify(self, event_class: str, event: str, key: bytes) -> None:
        """Publish a keyspace notification if `notify-keyspace-events` enables `event_class`."""
        if event and event_class in self.context.enabled_event_classes:
            self.context.publish_keyspace_event(self.index, event.encode(), key)

    def flush(self) -> None:
        for observer in self.context.observers:
            observer.before_flush(self)
        self._reset_tables()

    def swap(self, other_db: Database) -> None:
        """Exchange all keys with `other_db`. Each database keeps its index and its clients."""
        for observer in self.context.observers:
            observer.before_swap(self, other_db)
        for name in ("data", "deadlines", "element_deadlines", "expires", "_key_index"):
            own_table, other_table = getattr(self, name), getattr(other_db, name)
            setattr(self, name, other_table)
            setattr(other_db, name, own_table)
        self._unpacked_key, other_db._unpacked_key = other_db._unpacked_key, self._unpacked_key

    def register_unloaded_key(
        self, key: bytes, value: UnloadedValue, expires_at: int | None, next_element_expiry: int
    ) -> None:
        """Add a `key` whose value is in the store, without notifying observers or subscribers."""
        if self._key_index is not None:
            self._key_index.add(key)
        self.data[key] = value
        if expires_at is not None:
            self.deadlines.set(key, expires_at)
        self._schedule_element_expiry(key, next_element_expiry)

    def replace_value(self, key: bytes, value: LoadedValue | UnloadedValue) -> None:
        """Replace the value of `key` with the loaded or placeholder `value`, without notifying."""
        if isinstance(value, Value):
            value.pack()
        self.data[key] = value
        if self.context.memory_tracker is not None:
            self.context.memory_tracker.on_key_modified(self, key)

    def _load_value(self, key: bytes) -> LoadedValue:
        assert self.context.store is not None
        self.replace_value(key, value := self.context.store.load_value(self, key))
        return value

    def _insert_value(self, key: bytes, value: LoadedValue) -> None:
        if key not in self.data:
            if self._key_index is not None:
                self._key_index.add(key)
            self.notify("n", "new", key)
        self.data[key] = value

    def _shrink_tables(self) -> None:
        if is_sparse(self.data):
            self.data = dict(self.data)
        self.deadlines.shrink_tables()
        self.element_deadlines.shrink_tables()
        self.expires = self.deadlines.deadline_by_item

    def _notify_expiry_changed(self, key: bytes, event: str) -> None:
        if self.context.enabled_event_classes:
            self.notify("g", event, key)
        for observer in self.context.observers:
            observer.on_expiry_changed(self, key)

    # Expiry

    def remove_expired(self, max_count: int) -> int:
        """Remove up to `max_count` expired keys and elements. Return how many were processed."""
        keys = self.deadlines.pop_expired_items(self.context.now, max_count)
        for key in keys:
            self._expire_key(key)
        processed_count = len(keys)
        while processed_count < max_count and (
            keys := self.element_deadlines.pop_expired_items(self.context.now, 1)
        ):
            removed_count = 0
            # A corrupt stored value raises here. Clients get that error when they read the key.
            with contextlib.suppress(CommandError):
                removed_count = self._expire_elements(keys[0], max_count - processed_count)
            processed_count += max(removed_count, 1)
        return processed_count

    def _expire_key(self, key: bytes) -> None:
        self.context.stats.expired_keys += 1
        self.remove_key(key, "x", "expired")

    def _expire_elements(self, key: bytes, max_count: int) -> int:
        value = self.data[key]
        if type(value) is UnloadedValue:
            value = self._load_value(key)
        assert isinstance(value, Value)
        if value.is_partial and self.context.store is not None:
            self.context.store.load_elements(self, key, value, None, False)
        removed_count = value.expire_elements(self.context.now, max_count)
        self.context.stats.expired_subkeys += removed_count
        self._schedule_element_expiry(key, value.next_element_expiry)
        if removed_count:
            self.mark_modified(key, value, "hexpired")
        return removed_count

    def _schedule_element_expiry(self, key: bytes, timestamp_ms: int) -> None:
        if timestamp_ms:
            self.element_deadlines.set(key, timestamp_ms)
        else:
            self.element_deadlines.discard(key)


def to_string(value: LoadedValue | None) -> bytes | None:
    """Return the result of a lookup as a string or None. Raise WRONGTYPE for another type."""
    if value is None or isinstance(value, bytes):
        return value
    return bytes(_require_buffer(value).data)


def _require_buffer(value: LoadedValue) -> StringBuffer:
    if not isinstance(value, StringBuffer):
        raise CommandError(WRONG_TYPE)
    return value
