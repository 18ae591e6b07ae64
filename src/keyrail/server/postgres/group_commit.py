"""An engine that queues requests as they arrive, and executes them as a group.

Group commit shares one PostgreSQL transaction among the requests of many clients.

1. `receive` parses each client's input and queues it.
2. `execute_queued_requests` executes the queue in memory. Replies accumulate in the sessions. If a
   value must be loaded, one query also prefetches the other keys that the queue will read.
3. The owner commits the store's changes (see `owner` and `commit_scheduler`).
4. `flush` sends the replies.

A command that needs a long load is deferred (see `loading`). It leaves its group, together with
its client's later requests, and joins the group that is open when the load has finished.

No output that may depend on a write is sent before step 4. The engine counts each session's pending
replies, so that if the epoch ends first, every unanswered request can get an error instead
(`refuse_pending_requests`). If the commit's outcome is unknown, neither a reply nor an error would
be accurate, and the group's clients are disconnected (`abandon_group`).
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from operator import length_hint
from weakref import WeakSet

from keyrail.server.engine.engine import Engine
from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.session import Session
from keyrail.server.factory import create_scripting, load_handlers
from keyrail.server.postgres import refusals
from keyrail.server.postgres.loading.deferred_inputs import (
    DeferredInput,
    QueuedInput,
    is_restartable,
)
from keyrail.server.postgres.loading.scheduler import CommandDeferred
from keyrail.server.postgres.store import CommandFailure, PostgresStore
from keyrail.server.protocol.errors import format_argument
from keyrail.server.protocol.replies import encode_reply
from keyrail.server.protocol.requests import RequestParser
from keyrail.server.settings import ServerSettings

_COMMANDS_WITHOUT_VALUE_READS = {
    *("set", "setex", "psetex", "setnx", "mset", "msetnx", "restore", "del", "unlink"),
    *("expire", "pexpire", "expireat", "pexpireat", "persist"),
    *("exists", "type", "watch", "ttl", "pttl", "expiretime", "pexpiretime"),
}
_IOREDIS_READY_CHECK = [b"info"]  # identifies the versions that send no library name


class GroupCommitEngine(Engine):
    def __init__(self, settings: ServerSettings, store: PostgresStore) -> None:
        """Create an engine with the key names of `store`, or raise StoreUnavailableError."""
        self.postgres_store = store
        super().__init__(
            settings, store=store, handlers=load_handlers(), create_scripting=create_scripting
        )
        store.load_keys(self)
        store.loader.get_prefetch_keys = self._iter_prefetch_keys
        self._load_scheduler = store.loader.scheduler
        self._load_scheduler.is_command_restartable = self._is_command_restartable
        self.group_requests: dict[Session, list[list[bytes]]] = defaultdict(list)
        """The requests of each client in the current group."""
        self.request_count = 0
        """The number of requests in the current group."""
        self.on_progress: Callable[[], None] = lambda: None
        """Called after each queued input is executed. The owner sets it."""
        self._input_queue: deque[QueuedInput] = deque()
        self._ended_sessions: set[Session] = set()  # disconnected after their input runs
        self._current_input: QueuedInput | None = None
        self._prefetched_databases: set[Database] = set()
        self._pending_reply_counts: dict[Session, int] = defaultdict(int)
        self._deferred_inputs: dict[Session, DeferredInput] = {}
        self._deferrable_session: Session | None = None  # set while its queued input runs
        self._pre_write_reply_counts: dict[Session, int] = {}  # output before the first write
        self._ready_check_sessions = WeakSet[Session]()

    def receive(self, session: Session, parser: RequestParser, data: bytes) -> None:
        if session.authenticated:
            requests = parser.feed(data)
            self._register_requests(session, requests)
            self._input_queue.append((session, parser, requests, b""))
        else:
            self._register_requests(session, [])
            self._input_queue.append((session, parser, [], data))

    def end_input(self, session: Session) -> None:
        if session in self._deferred_inputs or any(
            queued_input[0] is session for queued_input in self._input_queue
        ):
            self._ended_sessions.add(session)
        else:
            self.disconnect(session)

    def execute(self, session: Session, requests: Iterable[list[bytes]]) -> None:
        """Execute `requests`. Only input that `receive` left unparsed reaches this method."""
        requests = list(requests)
        self._register_requests(session, requests)
        super().execute(session, requests)

    def is_idle(self, session: Session) -> bool:
        """Return whether `session` has no pending request or output, and can use the fast path."""
        is_pending = session in self._pending_reply_counts or session.output
        return not (
            is_pending
            or session.needs_slow_path
            or self.busy_error
            or self.client_pause
            or self.command_monitor.monitors
        )

    def has_only_replies(self, session: Session) -> bool:
        """Return whether the output of `session` is exactly its replies in the current group."""
        reply_count = len(self.group_requests[session])
        pending_count = self._pending_reply_counts.get(session)
        return not session.needs_slow_path and len(session.output) == pending_count == reply_count

    def enforce_memory_limit(self) -> bool:
        """Unload values, evict keys past `--max-data`, and return whether writes are allowed."""
        self.unload_values()
        data_limit = self.postgres_store.data_limit
        return data_limit is None or data_limit.enforce_limit()

    def unload_values(self) -> None:
        """Unload values down to `maxmemory`. Unlike eviction, this needs no commit."""
        super().enforce_memory_limit()

    @property
    def has_background_work(self) -> bool:
        """Whether `run_load_step` has anything to do."""
        pending_objects = self.postgres_store.deallocator.pending_objects
        return bool(self._load_scheduler.loads or self._deferred_inputs or pending_objects)

    def run_load_step(self) -> None:
        """Load one page, then execute the deferred commands that can run, but send no reply."""
        self.postgres_store.deallocator.run_step()
        self._load_scheduler.run_step()
        for session, deferred_input in list(self._deferred_inputs.items()):
            if deferred_input.is_ready(self._load_scheduler):
                self._resume_input(session, deferred_input)
        self.unload_values()

    def execute_queued_requests(self) -> None:
        """Execute all queued requests, but send no reply. Raise StoreFailure to end the epoch."""
        store, has_writes = self.postgres_store, False
        while self._input_queue:
            self._current_input = queued_input = self._input_queue.popleft()
            self._execute_input(queued_input)
            if not (has_writes := has_writes or store.has_writes):
                self._pre_write_reply_counts[queued_input[0]] = len(queued_input[0].output)
            self.on_progress()
        self._current_input = None
        self._prefetched_databases.clear()
        if self._ended_sessions:
            for session in self._ended_sessions - self._deferred_inputs.keys():
                self._ended_sessions.remove(session)
                self.disconnect(session)

    def send_busy_replies(self) -> None:
        """Serve other clients during a long script, but send nothing that may reveal a write."""
        pre_write_counts, self._pre_write_reply_counts = self._pre_write_reply_counts, {}
        held_sessions = dict.fromkeys(
            session
            for session in self.unflushed_sessions
            if len(session.output) != pre_write_counts.get(session)
        )
        for _ in range(len(self._input_queue)):
            if (queued_input := self._input_queue.popleft())[0] is self.current_session:
                self._input_queue.append(queued_input)
            else:
                self._execute_input(queued_input)
        if self.current_session is not None:
            held_sessions[self.current_session] = None
        self.flush_sessions(list(self.unflushed_sessions.keys() - held_sessions))
        self.unflushed_sessions |= held_sessions

    def flush_sessions(self, sessions: list[Session]) -> None:
        """Send the output of `sessions`, which must reveal no write, ahead of their group."""
        held_sessions, self.unflushed_sessions = self.unflushed_sessions, dict.fromkeys(sessions)
        for session in sessions:
            held_sessions.pop(session, None)
            self.group_requests.pop(session, None)
        self._clear_pending_replies(sessions)
        super().flush()
        self.unflushed_sessions = held_sessions

    def flush(self) -> None:
        """Send the group's output. Its changes must already be committed."""
        self._clear_pending_replies(self.unflushed_sessions | self.group_requests)
        self._pre_write_reply_counts, self.request_count = {}, 0
        self.group_requests.clear()
        super().flush()

    def abandon_group(self) -> None:
        """Disconnect, without a reply, every client that has a request or output in the group."""
        for session in (*self.group_requests, *self.unflushed_sessions):
            session.output.clear()
            self._pending_reply_counts.pop(session, None)
            self.disconnect(session)
        super().flush()

    def refuse_pending_requests(self, failure: CommandFailure | None) -> None:
        """Replace all pending output with one error reply for each unanswered request.

        `failure` is the command failure that ended the epoch, if there was one.
        """
        self._input_queue.clear()
        self._deferred_inputs.clear()
        for session in self.unflushed_sessions:
            session.output.clear()
        for session, reply_count in self._pending_reply_counts.items():
            if session.blocked_command:
                self.blocked_clients.remove(session.blocked_command)
            session.output.clear()
            self.unflushed_sessions[session] = None
            if failure is not None and session is failure.session:
                session.output.append(encode_reply(failure.reply, False) * reply_count)
            elif self._should_close_without_reply(session):
                self.disconnect(session)
            else:
                reply = refusals.make_refusal(session, refusals.EPOCH_ENDED)
                session.output.append(encode_reply(reply, False) * reply_count)
        self._pending_reply_counts.clear()

    def _should_close_without_reply(self, session: Session) -> bool:
        """Return whether the client recovers from a closed connection, but not from LOADING.

        ioredis resends unanswered commands after it reconnects, but treats an error reply as
        final: BullMQ would record a successful job as failed. Any library may treat an error
        during its handshake as fatal.
        """
        if refusals.is_keyrail_client(session):
            return False
        requests = self.group_requests.get(session)
        last_command_name = format_argument(requests[-1][0]).lower() if requests else ""
        return (
            session.library_name.startswith(b"ioredis")
            or (not session.library_name and session in self._ready_check_sessions)
            or last_command_name in refusals.CONNECTION_COMMANDS
        )

    def _execute_input(self, queued_input: QueuedInput) -> None:
        session, parser, requests, unparsed_data = queued_input
        if unparsed_data:
            super().receive(session, parser, unparsed_data)
            return
        if deferred_input := self._deferred_inputs.get(session):
            deferred_input.append(queued_input)
            if deferred_input.size > self.settings.client_query_buffer_limit:
                self.stats.client_query_buffer_limit_disconnections += 1
                self.disconnect(session, "ERR client query buffer limit reached")
            return
        remaining_requests, self._deferrable_session = iter(requests), session
        try:
            Engine.execute(self, session, remaining_requests)
        except CommandDeferred as deferral:
            deferred_input = self._deferred_inputs[session] = DeferredInput([deferral.value_id])
            deferred_input.append(
                (session, parser, requests[-1 - length_hint(remaining_requests) :], b"")
            )
            self._load_scheduler.pin_counts[deferral.value_id] += 1
            Engine.execute(self, session, ())  # the deferred work of the earlier requests
        else:
            if parser.error:
                self.disconnect(session, parser.error)
        finally:
            self._deferrable_session = None

    def _resume_input(self, session: Session, deferred_input: DeferredInput) -> None:
        del self._deferred_inputs[session]
        for queued_input in deferred_input.inputs:
            self.group_requests[session] += queued_input[2]
            self._execute_input(queued_input)
        next_input = self._deferred_inputs.get(session)
        if next_input and next_input.get_first_request() is deferred_input.get_first_request():
            next_input.value_ids[:0] = deferred_input.value_ids
        else:
            self._load_scheduler.pin_counts -= Counter(deferred_input.value_ids)

    def _is_command_restartable(self, is_lookup: bool) -> bool:
        session = self.current_session
        return (
            session is not None
            and session is self._deferrable_session
            and not self.command_monitor.monitors  # they would see the command twice
            and is_restartable(session, is_lookup)
        )

    def _resume_unblocked_sessions(self) -> None:
        self._deferrable_session = None  # a backlog is not part of the queued input
        super()._resume_unblocked_sessions()

    def _register_requests(self, session: Session, requests: list[list[bytes]]) -> None:
        self._pending_reply_counts[session] += len(requests)
        self.group_requests[session] += requests
        self.request_count += len(requests)
        if _IOREDIS_READY_CHECK in requests:
            self._ready_check_sessions.add(session)

    def _clear_pending_replies(self, sessions: Iterable[Session]) -> None:
        """Reset the pending reply counts of `sessions` to the requests that still wait."""
        for session in sessions:
            reply_count = (1 if session.blocked_command else 0) + len(session.backlog)
            if session in self._deferred_inputs:
                reply_count += self._deferred_inputs[session].request_count
            if reply_count:
                self._pending_reply_counts[session] = reply_count
            else:
                self._pending_reply_counts.pop(session, None)

    def _iter_prefetch_keys(self, db: Database) -> Iterator[bytes]:
        """Yield the keys of `db` that queued requests will read, once per group and database."""
        if db in self._prefetched_databases:
            return
        self._prefetched_databases.add(db)
        commands = self.commands.by_name
        for session, _, requests, _ in filter(None, [self._current_input, *self._input_queue]):
            for arguments in requests if session.db is db else ():
                command = commands.get(arguments[0])
                if command is not None and command.name not in _COMMANDS_WITHOUT_VALUE_READS:
                    yield from map(arguments.__getitem__, command.spec.keys.find_indexes(arguments))
