"""The state that the engine's subsystems share."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from keyrail.server.engine.keyspace import Database, KeyspaceObserver, KeyUsageTracker
from keyrail.server.engine.registry import CommandTable
from keyrail.server.engine.session_state import SessionState
from keyrail.server.engine.stats import ServerStats
from keyrail.server.engine.store import KeyspaceStore
from keyrail.server.settings import DATABASE_COUNT, ServerSettings

NO_TIMER = sys.maxsize
"""The value of `next_timer_at` while no timer is scheduled."""


class EngineContext(ABC):
    """The settings, clock, timer, databases and running command of one engine.

    Subsystems such as blocking and pub/sub depend on this class, so they cannot reach each other.
    The engine inherits from it instead of containing it, which saves an attribute lookup on each
    use of `now` or `command`.
    """

    sessions: Mapping[int, SessionState]
    """The connected clients, by client ID."""

    def __init__(
        self,
        settings: ServerSettings,
        clock: Callable[[], int],
        store: KeyspaceStore | None,
        commands: CommandTable,
    ) -> None:
        self.settings = settings
        self.clock = clock
        """Returns nanoseconds since the epoch."""
        self.store = store
        self.commands = commands
        self.stats = ServerStats()

        self.command = commands.by_name[b"PING"]
        """The command that is running, or that ran last."""
        self.current_session: SessionState | None = None
        """The client whose command is running. During a script, this is the script's caller."""
        self.busy_error = ""
        """The BUSY error for other clients while a script exceeds `busy-reply-threshold`."""
        self.needs_slow_path = False
        """Whether every request needs dispatch's full checks. Only this class assigns it."""

        self.now = 0
        """Milliseconds since the epoch. Constant during a command, transaction or script."""
        self.next_millisecond_ns = 0
        """The reading of `clock` at which `now` becomes out of date."""
        self.update_clock()
        self.next_timer_at = NO_TIMER
        """The value of `now` at which the frontend must call `Engine.run_timers`."""
        self.on_timer_scheduled: Callable[[], None] = lambda: None
        """Called when `next_timer_at` moves earlier. The frontend sets it."""
        self.expiry_quota = 0
        """How many expired items to remove after the current requests. Setting a TTL raises it."""

        self.enabled_event_classes = ""
        """The letters of `notify-keyspace-events` with "A" expanded, or "" if disabled."""
        self.observers: tuple[KeyspaceObserver, ...] = (store,) if store else ()
        self.memory_tracker: KeyUsageTracker | None = None
        self.on_key_used: Callable[[Database, bytes], None] | None = None
        """Called for each lookup that finds a key. Only a store may set it."""
        self.databases = [Database(self, index) for index in range(DATABASE_COUNT)]

    def request_slow_path(self) -> None:
        """Make the engine run its deferred work before the next request. This is always safe."""
        self.needs_slow_path = True

    def _reset_slow_path(self, is_still_needed: bool) -> None:
        """Return to the fast path, unless `is_still_needed`. Deferred work must have run."""
        self.needs_slow_path = is_still_needed

    def set_busy_error(self, message: str) -> None:
        """Reject other clients' commands with `message`, or accept them again if it is empty."""
        self.busy_error = message
        self.request_slow_path()

    def update_clock(self) -> int:
        """Update `now`, unless a script is running, and return the reading of `clock`."""
        timestamp_ns = self.clock()
        if not self.busy_error:
            self.now = timestamp_ns // 1_000_000
            self.next_millisecond_ns = (self.now + 1) * 1_000_000
        return timestamp_ns

    def schedule_timer(self, timestamp_ms: int) -> None:
        """Ask the frontend to run the timers no later than `timestamp_ms`."""
        if timestamp_ms < self.next_timer_at:
            self.next_timer_at = timestamp_ms
            self.on_timer_scheduled()

    def set_observer_enabled(self, observer: KeyspaceObserver, enabled: bool) -> None:
        """Add or remove `observer`. A loop that is iterating over `observers` is unaffected."""
        if enabled != (observer in self.observers):
            other_observers = tuple(
                other_observer
                for other_observer in self.observers
                if other_observer is not observer
            )
            self.observers = (*other_observers, observer) if enabled else other_observers

    def remove_expired(self, max_count: int) -> int:
        """Remove up to `max_count` expired keys and hash fields. Return 0 if none has expired."""
        if self.now < self.next_timer_at or self.settings.import_mode:
            return 0
        removed_count = 0
        for db in self.databases:
            if db.data:
                removed_count += db.remove_expired(max_count - removed_count)
        return removed_count

    @abstractmethod
    def publish_keyspace_event(self, db_index: int, event: bytes, key: bytes) -> None:
        """Publish a keyspace notification to its subscribers."""
