"""`EngineCore`, the engine interface that command handlers use through `session.engine`."""

import functools
import os
from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from keyrail.server.acl.log import DenialLog
from keyrail.server.acl.table import UserTable
from keyrail.server.engine.blocking import BlockedClients
from keyrail.server.engine.context import EngineContext
from keyrail.server.engine.memory import MemoryTracker
from keyrail.server.engine.monitor import CommandMonitor
from keyrail.server.engine.pubsub import PubSubBroker
from keyrail.server.engine.registry import CommandTable
from keyrail.server.engine.scripting import Scripting
from keyrail.server.engine.session_state import SessionState
from keyrail.server.engine.store import KeyspaceStore, SnapshotService
from keyrail.server.engine.tracking import InvalidationTracker
from keyrail.server.engine.watches import WatchedKeys
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.replies import encode_reply
from keyrail.server.settings import ServerSettings

SessionT = TypeVar("SessionT", bound=SessionState)


class ClientPause(NamedTuple):
    """The effect of CLIENT PAUSE."""

    ends_at: int
    includes_reads: bool


class EngineCore(EngineContext, Generic[SessionT]):
    """Owns the subsystems, and implements the operations that involve several of them.

    `SessionT` is always `Session`. It is a type parameter because `Session` depends on this class.
    """

    current_session: SessionT | None
    memory_tracker: MemoryTracker | None
    """Exists only while `maxmemory` is set."""

    def __init__(
        self,
        settings: ServerSettings,
        clock: Callable[[], int],
        store: KeyspaceStore | None,
        commands: CommandTable,
        create_scripting: Callable[["EngineCore[SessionT]"], Scripting],
    ) -> None:
        super().__init__(settings, clock, store, commands)
        self._create_scripting = create_scripting
        self.started_at = self.now
        self.peak_memory_bytes = 0
        """The highest `used_memory` that has been reported."""
        self.run_id = os.urandom(20).hex()

        self.port = 0
        """The TCP port that INFO reports. The frontend sets it."""
        self.poll_clients: Callable[[], None] = lambda: None
        """Serves other clients while `busy_error` is set. The frontend sets it."""
        self.get_output_size: Callable[[], int] = lambda: 0
        """Returns the bytes of memory that flushed but unsent output uses. The frontend sets it."""

        self.users = UserTable(settings)
        self.denial_log = DenialLog()
        self.blocked_clients = BlockedClients(self)
        self.broker = PubSubBroker(self)
        self.watched_keys = WatchedKeys(self)
        self.invalidation_tracker = InvalidationTracker(self)
        self.command_monitor = CommandMonitor(self)
        self.libraries: dict[bytes, bytes] = {}
        """The source of each function library, by name. Change it through `set_library`."""

        self.sessions: dict[int, SessionT] = {}
        self.unflushed_sessions: dict[SessionT, None] = {}
        """The sessions that have output for the next `Engine.flush`, as an ordered set."""
        self._unblocked_sessions: deque[SessionT] = deque()
        self.client_pause: ClientPause | None = None
        self.paused_sessions: dict[SessionT, None] = {}
        """The sessions whose backlog waits for the end of `client_pause`, as an ordered set."""
        self.snapshots: SnapshotService | None = None

        self.is_out_of_memory = False
        """Whether `maxmemory` was exceeded, with nothing left to evict, when the request began."""
        self.apply_settings()

    @functools.cached_property
    def scripting(self) -> Scripting:
        """The script runtime. It is created on first use, because loading Lua is slow."""
        return self._create_scripting(self)

    @property
    def is_scripting_loaded(self) -> bool:
        return "scripting" in vars(self)

    @property
    def fixed_users_reason(self) -> str:
        """Why ACL users cannot be changed at run time, or "" if they can."""
        return self.store.fixed_users_reason if self.store else ""

    def disconnect(self, session: SessionT, error: str = "") -> None:
        """End `session`. The next flush sends its queued output, then `error`, and closes it."""
        if session.closed:
            return
        session.closed = True
        session.request_slow_path()
        del self.sessions[session.id]
        if session.blocked_command:
            self.blocked_clients.remove(session.blocked_command)
        session.backlog.clear()
        self.paused_sessions.pop(session, None)
        self.reset_session(session)
        if error:
            session.output.append(encode_reply(CommandError(error), False))
        self.unflushed_sessions[session] = None

    def reset_session(self, session: SessionT) -> None:
        """Discard the transaction, tracking, MONITOR mode and subscriptions of `session`."""
        self.end_transaction(session)
        self.invalidation_tracker.disable_tracking(session)
        self.command_monitor.monitors.pop(session, None)
        self.broker.unsubscribe_all(session)

    def end_transaction(self, session: SessionT) -> None:
        """Discard the queued commands of `session`, and unwatch its keys."""
        session.transaction, session.transaction_size, session.transaction_failed = None, 0, False
        self.watched_keys.unwatch_all(session)

    def resume_session(self, session: SessionT) -> None:
        """Schedule the requests that arrived while `session` was blocked."""
        if session.backlog:
            self._unblocked_sessions.append(session)
            self.request_slow_path()

    def pause_clients(self, pause: ClientPause) -> None:
        """Start `pause`. If one is in effect, neither its end nor its scope is reduced."""
        previous_pause = self.client_pause or pause
        self.client_pause = ClientPause(
            max(pause.ends_at, previous_pause.ends_at),
            pause.includes_reads or previous_pause.includes_reads,
        )
        self.schedule_timer(pause.ends_at)
        self.request_slow_path()

    def unpause_clients(self) -> None:
        """End the pause, and schedule the requests that it delayed."""
        sessions, self.paused_sessions, self.client_pause = self.paused_sessions, {}, None
        for session in sessions:
            self.resume_session(session)

    def set_library(self, name: bytes, source: bytes | None) -> None:
        """Record a function library, or its deletion if `source` is None, and notify the store."""
        if source is None:
            del self.libraries[name]
        else:
            self.libraries[name] = source
        if self.store:
            self.store.on_library_changed(name, source)

    def publish_keyspace_event(self, db_index: int, event: bytes, key: bytes) -> None:
        if "K" in self.enabled_event_classes:
            self.broker.publish(b"__keyspace@%d__:%b" % (db_index, key), event)
        if "E" in self.enabled_event_classes:
            self.broker.publish(b"__keyevent@%d__:%b" % (db_index, event), key)

    def apply_settings(self) -> None:
        """Update the state that depends on `settings`, after they have changed."""
        events = self.settings.notify_keyspace_events
        has_channel = {"K", "E"} & set(events)
        self.enabled_event_classes = events.replace("A", "g$lshzxetd") if has_channel else ""
        if self.settings.maxmemory and self.memory_tracker is None:
            self.memory_tracker = MemoryTracker(self)
            self.set_observer_enabled(self.memory_tracker, True)
        elif not self.settings.maxmemory and self.memory_tracker is not None:
            self.set_observer_enabled(self.memory_tracker, False)
            self.memory_tracker = None
        self.invalidation_tracker.enforce_key_limit()
        if any(db.data for db in self.databases):  # import mode may have just ended
            self.schedule_timer(self.now)
        self.is_out_of_memory = not self.enforce_memory_limit()
        self.request_slow_path()

    def enforce_memory_limit(self) -> bool:
        """Free memory down to `maxmemory`, and return whether writes are allowed."""
        return self.memory_tracker is None or self.memory_tracker.enforce_limit()

    def run_deferred_work(self) -> None:
        """Evict keys, serve blocked clients and send broadcast invalidations.

        This runs between commands, and re-enables the fast path if nothing else prevents it.
        """
        if self.busy_error:
            return
        outer_session, self.current_session = self.current_session, None
        self.is_out_of_memory = not self.enforce_memory_limit()
        self.blocked_clients.serve_ready_keys()
        self.invalidation_tracker.send_broadcasts()
        self.current_session = outer_session
        self._reset_slow_path(
            self.is_out_of_memory
            or bool(self._unblocked_sessions or self.command_monitor.monitors or self.client_pause)
            # The fast path checks the slowlog threshold only once per millisecond.
            or 0 <= self.settings.slowlog_log_slower_than < 1000
        )
