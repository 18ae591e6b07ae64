"""The engine's store for one epoch. After any failure, it and its engine are discarded."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from keyrail.server.engine.engine import Engine
from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.memory import DataLimit, get_placeholder
from keyrail.server.engine.registry import CommandEntry
from keyrail.server.engine.session_state import SessionState
from keyrail.server.engine.store import KeyspaceStore, StoreFailure
from keyrail.server.postgres import statements
from keyrail.server.postgres.changes import ChangeSet, StoredDatabase
from keyrail.server.postgres.connection import PostgresConnection
from keyrail.server.postgres.cron import ExpiryJob
from keyrail.server.postgres.loading.deallocator import Deallocator
from keyrail.server.postgres.loading.loader import PostgresLoader
from keyrail.server.postgres.loading.reader import RowReader
from keyrail.server.postgres.settings_monitor import SettingsMonitor
from keyrail.server.protocol.errors import CommandError
from keyrail.server.values.base import LoadedValue, Value

_KEYS_PER_FETCH = 50_000
_RECENT_COMMIT_COUNT = 100
_log = logging.getLogger("keyrail.server")

FIXED_SETTINGS = {
    "requirepass": (
        "a failover would restore the old password. Change --password-file or KEYRAIL_PASSWORD "
        "on every gateway, and restart them"
    ),
    "acl-pubsub-default": "every gateway must read its ACL file alike. Set it with --config",
    "maxmemory-policy": (
        "without --max-data, the PostgreSQL store never evicts a key, and past maxmemory only "
        "unloads values. Set --max-data on every gateway, or give keys a TTL"
    ),
}


class CommandFailure(StoreFailure):
    """A command raised an unexpected exception, so memory may hold a partial write."""

    def __init__(self, session: SessionState, cause: str) -> None:
        super().__init__(cause)
        self.session = session
        self.reply = CommandError(f"EXECABORT Transaction discarded because of: {cause}")
        """The reply to `session`. It is not retryable: a retry could end the next epoch too."""


class _CommitSample(NamedTuple):
    request_count: int
    seconds: float


class PostgresStore(KeyspaceStore):
    fixed_settings = FIXED_SETTINGS
    fixed_users_reason = (
        "other gateways would not see the change, so a failover would undo it. Change --acl-file "
        "on every gateway, and then restart the owner"
    )

    def __init__(self, connection: PostgresConnection, epoch: int) -> None:
        """Read the database numbering. Raise StoreUnavailableError if `connection` fails."""
        self.connection = connection
        self.epoch = epoch
        self.expiry_job = ExpiryJob(connection.config)
        self.settings_monitor = SettingsMonitor(connection.config)
        self.sequence = 0
        """The sequence number of the last transaction that was begun."""
        self.in_doubt = False
        """Whether that transaction's COMMIT may have been sent, and its result is unknown."""
        self.commit_count = 0
        self.data_limit: DataLimit | None = None
        """Exists after `load_keys` if `--max-data` is set."""
        self.commit_callbacks: list[Callable[[], None]] = []
        """Each is called once, after the next commit."""
        self.get_outbox_info_fields: Callable[[], Mapping[str, object]] = dict
        rows = connection.query("select space from {schema}.databases order by db")
        self.changes = ChangeSet([StoredDatabase(int.from_bytes(space_id)) for (space_id,) in rows])
        self._spaces = self.changes.spaces
        self._recent_commits: deque[_CommitSample] = deque(maxlen=_RECENT_COMMIT_COUNT)
        reader = RowReader(connection, lambda: (self.epoch, self.sequence))
        self.loader = PostgresLoader(reader, self._spaces)
        self.deallocator = Deallocator()

    def load_keys(self, engine: Engine) -> None:
        """Load all key names, without their values, and the function libraries into a new `engine`.

        Raise StoreUnavailableError if the connection fails.
        """
        size_column = "null"
        if max_data_bytes := self.connection.config.max_data_bytes:
            self.data_limit, size_column = (
                DataLimit(engine, max_data_bytes),
                "coalesce(size, length(value))",
            )
            self.fixed_settings = {
                name: reason
                for name, reason in FIXED_SETTINGS.items()
                if name != "maxmemory-policy"
            }
            engine.set_observer_enabled(self.data_limit, True)
            engine.on_key_used = self.data_limit.touch_key
        self.connection.send_statement(
            "declare listing no scroll cursor for select space, coalesce(long_key, handle), type, "
            f"expires_ms, element_expires_ms, value_id, {size_column} from {{schema}}.stored_keys"
        )
        databases_by_space_id = {
            space.id.to_bytes(2): (db, space)
            for db, space in zip(engine.databases, self._spaces, strict=True)
        }
        while rows := self.connection.query(f"fetch {_KEYS_PER_FETCH} from listing"):
            for space_id, key, type_name, expires_ms, element_expires_ms, value_id, size in rows:
                db, space = databases_by_space_id[space_id]
                expires_at = None if expires_ms is None else int.from_bytes(expires_ms, signed=True)
                db.register_unloaded_key(
                    key,
                    get_placeholder(type_name.decode()),
                    expires_at,
                    int.from_bytes(element_expires_ms or b""),
                )
                if value_id is not None:
                    space.value_ids[key] = int.from_bytes(value_id)
                if self.data_limit is not None:
                    self.data_limit.add_key(db, key, int.from_bytes(size))
        self.connection.send_statement("close listing", is_last=True)
        value_ids = itertools.chain.from_iterable(
            space.value_ids.values() for space in self._spaces
        )
        self.changes.last_value_id = max(value_ids, default=0)
        rows = self.connection.query("select name, source from {schema}.stored_libraries")
        engine.libraries = dict(rows)

    @property
    def has_writes(self) -> bool:
        """Whether memory contains any uncommitted change."""
        return self.changes.is_pending or self.connection.in_transaction

    def is_committed(self, db: Database, key: bytes) -> bool:
        """Return whether `key`, or its absence, is the same in memory as in the last commit."""
        space, value = self._spaces[db.index], db.data.get(key)
        return not (
            key in space.modified_keys
            or key in space.sent_keys
            or key in space.expiry_changed_keys
            or self.changes.has_database_changes
            or (  # the running command is modifying it
                isinstance(value, Value)
                and (value.dirty or (value.source is not None and value.source.deleted_ranges))
            )
        )

    def send_partial_batch(self, engine: Engine) -> None:
        """Send the pending changes without committing. Raise StoreUnavailableError on failure."""
        for statement in self._build_statements(engine) if self.changes.is_pending else ():
            self.connection.send_statement(statement.text, statement.parameters)

    def commit(self, engine: Engine, request_count: int) -> None:
        """Commit all changes in one transaction. `request_count` is recorded for INFO.

        Raise StoreUnavailableError on failure. `in_doubt` is then True if the outcome is unknown.
        """
        started_at = time.perf_counter()
        for statement in self._build_statements(engine):
            self.in_doubt = statement.is_last
            self.connection.send_statement(
                statement.text, statement.parameters, is_last=statement.is_last
            )
        self.in_doubt, self.commit_count = False, self.sequence
        self.changes.finish_commit()
        seconds = time.perf_counter() - started_at
        self._recent_commits.append(_CommitSample(request_count, seconds))
        engine.stats.commits.record_commit(seconds)
        while self.commit_callbacks:
            self.commit_callbacks.pop()()

    def verify_last_commit(self) -> None:
        """Raise StoreUnavailableError unless PostgreSQL has this store's last commit."""
        self.connection.query(f"select {{schema}}.require_commit({self.epoch}, {self.sequence})")

    def _build_statements(self, engine: Engine) -> Iterator[statements.Statement]:
        initial_calls = []
        if not self.connection.in_transaction:
            self.sequence += 1
            initial_calls.append(statements.build_call("advance", self.epoch, self.sequence))
        return statements.build_statements(
            itertools.chain(initial_calls, self.changes.drain_calls(engine.databases))
        )

    # KeyspaceStore interface

    def load_value(self, db: Database, key: bytes) -> LoadedValue:
        return self.loader.load_value(db, key)

    def load_elements(
        self,
        db: Database,
        key: bytes,
        value: Value,
        element_ids: Iterable[bytes] | None,
        may_defer: bool,
    ) -> None:
        self.loader.load_elements(db, key, value, element_ids, may_defer)

    def can_unload(self, db: Database, key: bytes) -> bool:
        space = self._spaces[db.index]
        is_pinned = self.loader.scheduler.is_pinned(space.value_ids.get(key))
        return key not in space.modified_keys and not is_pinned

    def before_unload(self, db: Database, key: bytes) -> None:
        if isinstance(value := db.data[key], Value):
            self.deallocator.add_value(value)

    def on_key_modified(self, db: Database, key: bytes) -> None:
        self._spaces[db.index].modified_keys.add(key)
        self.changes.is_pending = True

    on_metadata_modified = on_key_expired_or_evicted = on_key_modified

    def on_expiry_changed(self, db: Database, key: bytes) -> None:
        self.changes.record_expiry_change(db, key)

    def before_flush(self, db: Database) -> None:
        self.changes.record_flush(db)

    def before_swap(self, first_db: Database, second_db: Database) -> None:
        self.changes.record_swap(first_db.index, second_db.index)

    def on_library_changed(self, name: bytes, source: bytes | None) -> None:
        self.changes.record_library_change(name, source)

    def on_command_failure(
        self, session: SessionState, command: CommandEntry, error: Exception
    ) -> None:
        """End the epoch if `command` is a write, or may have run part of a transaction."""
        if "write" not in command.spec.flags and (command.readonly or not self.has_writes):
            return
        if isinstance(error, MemoryError):
            cause = f"OOM the gateway could not allocate memory for '{command.name}'"
        else:
            cause = f"internal error in '{command.name}': {type(error).__name__}"
            _log.error("%s failed", command.name, exc_info=error)
        raise CommandFailure(session, cause) from None

    def get_info_fields(self) -> Mapping[str, object]:
        samples = self._recent_commits or [_CommitSample(0, 0)]
        latencies = [commit.seconds * 1000 for commit in samples]
        batch_size = sum(commit.request_count for commit in samples) / len(samples)
        return {
            "keyrail_store": "postgresql",
            "keyrail_role": "owner",
            "keyrail_schema": self.connection.config.schema,
            "keyrail_unlogged": int(self.connection.config.unlogged),
            "keyrail_epoch": self.epoch,
            "keyrail_commits": self.commit_count,
            "keyrail_commit_batch_size": f"{batch_size:.1f}",
            "keyrail_commit_latency_ms": f"{sum(latencies) / len(latencies):.3f}",
            "keyrail_commit_latency_max_ms": f"{max(latencies):.3f}",
            "keyrail_loads": self.loader.reader.query_count,
            "keyrail_loaded_keys": self.loader.key_count,
            "keyrail_loaded_elements": self.loader.reader.element_count,
            "keyrail_background_loads": len(self.loader.scheduler.loads),
            "keyrail_max_data": self.connection.config.max_data_bytes,
            **({"keyrail_used_data": self.data_limit.used_bytes} if self.data_limit else {}),
            "keyrail_cron_job": self.expiry_job.status,
            **self.settings_monitor.info_fields,
            **self.get_outbox_info_fields(),
        }
