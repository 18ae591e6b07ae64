"""Drive an engine in the test's own process, without a thread or a socket."""

import time

from harness.differential import RespClient
from keyrail.server.engine.context import NO_TIMER
from keyrail.server.engine.memory import get_placeholder
from keyrail.server.engine.store import KeyspaceStore
from keyrail.server.factory import create_engine
from keyrail.server.protocol.requests import RequestParser
from keyrail.server.values.base import VALUE_CLASSES, get_type_name


class EngineDriver:
    """A frontend for tests, whose clock is real time plus `offset` nanoseconds."""

    def __init__(self, settings=None, store=None):
        self.offset = 0
        self.engine = create_engine(settings, lambda: time.time_ns() + self.offset, store)

    def connect(self):
        return DriverClient(self)

    def advance_clock(self, seconds):
        self.offset += int(seconds * 1e9)
        self.run_timers()

    def run_timers(self):
        while self.engine.next_timer_at <= self.engine.clock() // 1_000_000:
            self.engine.run_timers()
        self.flush_output()

    def flush_output(self):
        self.engine.flush()


class DriverClient(RespClient):
    address = local_address = "127.0.0.1:0"
    fd = -1
    unsent_bytes = 0

    def __init__(self, driver):
        super().__init__()
        self.write = self.received.extend
        self.session = driver.engine.connect(self)
        self._driver = driver
        self._parser = RequestParser(driver.engine.settings)

    def send_bytes(self, data):
        self._driver.engine.receive(self.session, self._parser, data)
        self._driver.flush_output()

    def receive_bytes(self):
        if self.session.closed:
            raise EOFError
        delay = self._driver.engine.get_timer_delay()
        assert self._driver.engine.next_timer_at != NO_TIMER, (
            "no reply is queued, and no timer is scheduled"
        )
        assert delay < 30, "no reply is queued, and the next timer is over 30 seconds away"
        time.sleep(max(delay, 0))
        self._driver.run_timers()

    def close_after_flush(self):
        pass

    def close(self):
        self._driver.engine.disconnect(self.session)
        self._driver.flush_output()


class StoreCheckingDriver(EngineDriver):
    """An engine on a FakeStore, whose records are compared with the keyspace after each command.

    Any test fails if it reaches a handler that does not report a modification, or a value that does
    not mark an element dirty or cannot be rebuilt from its rows.
    """

    def __init__(self, unload):
        super().__init__(store=FakeStore())
        self._unload_values = unload

    def flush_output(self):
        if not self.engine.busy_error:
            self.engine.store.commit(self.engine)
            if self._unload_values:
                self.engine.store.unload_all(self.engine)
        super().flush_output()


class FakeStore(KeyspaceStore):
    """An in-memory `KeyspaceStore` that updates its rows only from change notifications."""

    def __init__(self):
        self.records = {}  # (database, key) -> (type or None, header or string, rows, expiry)
        self._modified_keys = set()
        self._loaded_keys = set()
        self._dirty_sets = {}  # (database, key) -> the `dirty` set of its stored value

    def on_key_modified(self, db, key):
        self._modified_keys.add((db.index, key))

    on_metadata_modified = on_key_modified

    def before_flush(self, db):
        self._modified_keys.update(db_key for db_key in self.records if db_key[0] == db.index)

    def before_swap(self, first_db, second_db):
        new_indexes = {first_db.index: second_db.index, second_db.index: first_db.index}

        def swap_database(db_key):
            return new_indexes.get(db_key[0], db_key[0]), db_key[1]

        self.records = {swap_database(db_key): record for db_key, record in self.records.items()}
        self._dirty_sets = {
            swap_database(db_key): dirty_set for db_key, dirty_set in self._dirty_sets.items()
        }
        self._modified_keys = set(map(swap_database, self._modified_keys))
        self._loaded_keys = set(map(swap_database, self._loaded_keys))

    def load_value(self, db, key):
        storage_type, header, rows, _ = self.records[db.index, key]
        self._loaded_keys.add((db.index, key))
        if storage_type is None:
            return header
        value = VALUE_CLASSES[storage_type].from_elements(header, sorted(rows.values()))
        value.dirty = self._dirty_sets[db.index, key] = set()
        return value

    def can_unload(self, db, key):
        return (db.index, key) not in self._modified_keys

    def on_library_changed(self, name, source):
        pass

    def commit(self, engine):
        for db_key in self._modified_keys:
            self._write_record(engine.databases[db_key[0]], db_key)
        self._loaded_keys |= self._modified_keys
        self._modified_keys.clear()
        self._loaded_keys &= self.records.keys()
        assert len(self.records) == sum(len(db.data) for db in engine.databases)
        for index, key in self._loaded_keys:
            if record := _build_record(engine.databases[index], key):
                assert record == self.records[index, key], f"unreported change to {key!r}"

    def unload_all(self, engine):
        for index, key in self._loaded_keys:
            db = engine.databases[index]
            db.replace_value(key, get_placeholder(get_type_name(db.data[key])))
        self._loaded_keys.clear()

    def _write_record(self, db, db_key):
        key = db_key[1]
        value = db.data.get(key)
        if value is None:
            self.records.pop(db_key, None)
            self._dirty_sets.pop(db_key, None)
        elif not hasattr(value, "dirty"):
            self._dirty_sets.pop(db_key, None)
            self.records[db_key] = _build_record(db, key) or (
                *self.records[db_key][:3],
                db.expires.get(key),
            )
        elif value.dirty is None or value.dirty is not self._dirty_sets.get(db_key):
            self.records[db_key] = _build_record(db, key)
            value.dirty = self._dirty_sets[db_key] = set()
        else:
            rows = self.records[db_key][2]
            for element_id in value.dirty:
                rows.pop(element_id, None)
                if element := value.get_element(element_id):
                    rows[element_id] = element
            value.dirty.clear()
            self.records[db_key] = (
                value.storage_type,
                value.encode_header(),
                rows,
                db.expires.get(key),
            )


def _build_record(db, key):
    """Return the complete record of the value of `key`, or None if it is unloaded."""
    value = db.data[key]
    if isinstance(value, bytes):
        return None, value, {}, db.expires.get(key)
    if hasattr(value, "dirty"):
        rows = {element.id: element for element in value.iter_elements()}
        return value.storage_type, value.encode_header(), rows, db.expires.get(key)
    return None
