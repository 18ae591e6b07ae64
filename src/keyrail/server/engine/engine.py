"""`Engine`, which executes commands and performs no I/O.

A frontend (`TcpServer`, or the embedded engine) owns the connections and drives the engine:

    engine.receive(session, ...)    when a client has sent data
    engine.run_timers()             when `next_timer_at` is reached
    engine.flush()                  after either, to write the queued output to the clients

Replies are only queued until `flush`, so a frontend with a store can commit the writes before any
client sees their results. The engine is not thread-safe, and it reads time only from the injected
clock. `now` is constant during a command, a transaction or a script, so no key expires halfway.

A command never evicts keys, serves blocked clients or sends broadcast invalidations itself. It
calls `request_slow_path`, and the engine runs that deferred work before the next request. Expired
keys are removed in three ways: on access, by the timer, and after requests that set TTLs.

The command handlers and the script runtime depend on the engine, so they are injected.
`keyrail.server.factory.create_engine` supplies the standard ones.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping

from keyrail.server.engine import dispatch
from keyrail.server.engine.context import NO_TIMER
from keyrail.server.engine.core import EngineCore
from keyrail.server.engine.registry import CommandTable, Handler
from keyrail.server.engine.scripting import Scripting
from keyrail.server.engine.session import Session
from keyrail.server.engine.session_state import Peer
from keyrail.server.engine.store import KeyspaceStore
from keyrail.server.protocol import direct_replies
from keyrail.server.protocol.requests import RequestParser
from keyrail.server.settings import ServerSettings

NOT_HANDLED = object()
"""Returned in place of a reply when a request was not run."""
_TIMER_BATCH_SIZE = 250  # items that one `run_timers` call expires before clients are served again


class Engine(EngineCore[Session]):
    def __init__(
        self,
        settings: ServerSettings | None = None,
        clock: Callable[[], int] = time.time_ns,
        store: KeyspaceStore | None = None,
        *,
        handlers: Mapping[str, Handler],
        create_scripting: Callable[[EngineCore[Session]], Scripting],
    ) -> None:
        """Create an engine with empty databases.

        `clock` returns nanoseconds since the epoch. `handlers` maps catalog names to command
        handlers. `create_scripting` is called once, when a command first needs the script runtime.
        Raise AclError if `settings.acl_file` cannot be loaded.
        """
        commands = CommandTable(handlers)
        super().__init__(settings or ServerSettings(), clock, store, commands, create_scripting)
        self._client_ids = itertools.count(1)

    def connect(self, peer: Peer) -> Session:
        """Create a session for `peer`. Unlike the other methods, this is thread-safe."""
        session = Session(self, peer, next(self._client_ids))
        self.sessions[session.id] = session
        self.stats.total_connections_received += 1
        return session

    def receive(self, session: Session, parser: RequestParser, data: bytes) -> None:
        """Feed `data` to `parser`, and run the requests that it completes."""
        while not session.authenticated and (requests := parser.feed(data, authenticated=False)):
            self.execute(session, requests)
            data = b""
        if session.authenticated:
            self.execute(session, parser.feed(data))
        if parser.error:
            self.disconnect(session, parser.error)

    def end_input(self, session: Session) -> None:
        """Disconnect `session`, whose input has ended, after the requests that it has sent."""
        self.disconnect(session)

    def execute(self, session: Session, requests: Iterable[list[bytes]]) -> None:
        """Run parsed `requests`, and queue their replies."""
        dispatch.run_requests(session, requests)
        if self.expiry_quota:
            self._consume_expiry_quota()
        if self.needs_slow_path:
            self._resume_unblocked_sessions()

    def execute_in_process(
        self, session: Session, arguments: list[bytes], max_reply_bytes: int
    ) -> object:
        """Run one request, and return its reply as converted by `direct_replies.copy_reply`.

        Return NOT_HANDLED, without running anything, if the request must go through `execute`.
        """
        command = self.commands.by_name.get(arguments[0])
        if self.needs_slow_path or session.needs_slow_path or not session.resp3 or command is None:
            return NOT_HANDLED
        if not (
            command.replies_immediately
            and command.min_arguments <= len(arguments) <= command.max_arguments
            and not session.user.is_restricted
        ):
            return NOT_HANDLED
        if not 0 < self.next_millisecond_ns - self.clock() <= 1_000_000:
            self.update_clock()
        session.last_active_at, session.last_command = self.now, command
        try:
            self.current_session = session
            reply = direct_replies.copy_reply(
                session, dispatch.call_command(session, command, arguments), max_reply_bytes
            )
        finally:
            self.current_session = None
        if self.expiry_quota:
            self._consume_expiry_quota()
        if self.needs_slow_path:
            self._resume_unblocked_sessions()
        return reply

    def run_timers(self) -> None:
        """Process one batch of timeouts and expired keys, and update `next_timer_at`."""
        self.update_clock()
        self.blocked_clients.release_timed_out_clients(_TIMER_BATCH_SIZE)
        self.remove_expired(_TIMER_BATCH_SIZE)
        if self.client_pause and self.client_pause.ends_at <= self.now:
            self.unpause_clients()
        self._resume_unblocked_sessions()
        timestamps = [self.blocked_clients.deadlines.get_next_check_time()]
        if self.client_pause:
            timestamps.append(self.client_pause.ends_at)
        for db in () if self.settings.import_mode else self.databases:
            timestamps.append(db.deadlines.get_next_check_time())
            timestamps.append(db.element_deadlines.get_next_check_time())
        self.next_timer_at = min(filter(None, timestamps), default=NO_TIMER)

    def get_timer_delay(self) -> float:
        """Return the seconds until `run_timers` must be called, negative if it is overdue."""
        return self.next_timer_at / 1000 - self.clock() / 1e9

    def flush(self) -> None:
        """Write all queued output to the peers, and close the peers of disconnected sessions."""
        while self.unflushed_sessions:
            session, _ = self.unflushed_sessions.popitem()
            assert session.peer is not None
            try:
                for data in session.take_output():
                    if data:
                        session.peer.write(data)
            except MemoryError:  # replies were lost, so later ones would match the wrong requests
                session.output.clear()
                self.disconnect(session)
            if session.closed:
                session.peer.close_after_flush()

    def _consume_expiry_quota(self) -> None:
        """Remove expired items in proportion to the TTLs that were just set.

        The expiry rate then scales with the write rate, even if the timer is delayed.
        """
        if not self.busy_error:
            quota, self.expiry_quota = self.expiry_quota, 0
            if self.next_timer_at <= self.now:
                self.remove_expired(quota)

    def _resume_unblocked_sessions(self) -> None:
        """Run the deferred work, and then the backlog of each session that it has unblocked."""
        self.run_deferred_work()
        while self._unblocked_sessions and not self.busy_error:
            session = self._unblocked_sessions.popleft()
            if not session.blocked_command:
                requests, session.backlog, session.backlog_size = session.backlog, deque(), 0
                dispatch.run_requests(session, requests)
            self.run_deferred_work()
