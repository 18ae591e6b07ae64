"""The interfaces through which an engine persists its data."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from keyrail.server.engine.keyspace import Database, KeyspaceObserver
from keyrail.server.engine.registry import CommandEntry
from keyrail.server.engine.session_state import SessionState
from keyrail.server.protocol.errors import CommandError
from keyrail.server.values.base import LoadedValue, Value


class KeyspaceStore(KeyspaceObserver):
    """Persists the changes that it observes. An engine without a store keeps data only in memory.

    A store registers its keys with `Database.register_unloaded_key`. When it commits, it reads the
    current state of each modified key from `Database.data` and `Database.expires`.
    """

    replication_role = "master"
    """The `role` field of INFO, which load balancers check."""
    is_loading = False
    """The `loading` field of INFO. Some clients send no commands until it is 0."""
    fixed_settings: Mapping[str, str] = {}
    """The parameters that CONFIG SET cannot change on this store, each with the reason."""
    fixed_users_reason = ""
    """Why ACL users cannot be changed at run time on this store, or "" if they can."""

    @abstractmethod
    def load_value(self, db: Database, key: bytes) -> LoadedValue:
        """Return the value of the unloaded `key`. Raise StoreFailure if it cannot be read.

        The value can be paged or partial (see `values.base`).
        """

    def load_elements(
        self,
        db: Database,
        key: bytes,
        value: Value,
        element_ids: Iterable[bytes] | None,
        may_defer: bool,
    ) -> None:
        """Prepare `value`, which has a `source`, for a command that has looked it up under `key`.

        If it is partial, load `element_ids`, or all elements if that is None. Unless `may_defer`,
        the command must not be aborted and restarted. Raise StoreFailure if the read fails.
        """
        raise NotImplementedError

    @abstractmethod
    def can_unload(self, db: Database, key: bytes) -> bool:
        """Return whether the value of `key` is committed, and so can be dropped from memory."""

    def before_unload(self, db: Database, key: bytes) -> None:
        """Prepare for a placeholder to replace the loaded value of `key`."""

    @abstractmethod
    def on_library_changed(self, name: bytes, source: bytes | None) -> None:
        """Record that the library `name` was set to `source`, or deleted if `source` is None."""

    def on_command_failure(
        self, session: SessionState, command: CommandEntry, error: Exception
    ) -> None:
        """Handle an unexpected `error`. Raise StoreFailure if it may have left a partial write.

        `session` is the client that sent `command`, or that sent the script which called it.
        """

    def get_info_fields(self) -> Mapping[str, object]:
        """Return the store's `keyrail_*` fields for INFO."""
        return {}


class StoreFailure(BaseException):
    """Aborts the running command, and propagates through handlers and scripts to the frontend."""


class SnapshotService(Protocol):
    """Saves the data of an engine without a store to a file."""

    saved_at: int
    """When the last save succeeded, or else the engine started, in Unix milliseconds."""

    @property
    def is_saving(self) -> bool: ...

    def request_save(self, callback: Callable[[CommandError | None], None] | None = None) -> None:
        """Save in the background, and then call `callback` with the error, if there was one."""

    def save_before_exit(self) -> bool:
        """Save now, while no client is served. Return whether the file is up to date."""

    def stop_server(self, should_save: bool) -> None:
        """Stop serving. If `should_save`, save any remaining changes before the process exits."""

    def get_info_fields(self) -> Mapping[str, object]:
        """Return the `rdb_*` fields for INFO."""
