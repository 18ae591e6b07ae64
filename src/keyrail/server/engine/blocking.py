"""Clients that are blocked in BLPOP, XREAD and similar commands.

A blocked command waits in a FIFO queue for each of its keys, and in a deadline queue if it has a
timeout. Modifying such a key only marks it as ready and requests the slow path. After the command,
transaction or script that modified it has finished, the engine calls `serve_ready_keys`, so a
blocked client never sees an intermediate state.

Serving a key retries its blocked commands in order. A retried command can modify other keys, as
BLMOVE does, so the loop continues until no key is ready. A blocked client's later requests
accumulate in its backlog, and the engine runs them after the client is released.
"""

from collections import OrderedDict

from keyrail.server.engine.context import EngineContext
from keyrail.server.engine.deadlines import DeadlineQueue
from keyrail.server.engine.keyspace import Database, KeyspaceObserver
from keyrail.server.engine.session_state import BlockedCommand
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.replies import Reply
from keyrail.server.values.base import get_type_name


class BlockedClients(KeyspaceObserver):
    def __init__(self, context: EngineContext) -> None:
        self.queues: dict[tuple[Database, bytes], OrderedDict[BlockedCommand, None]] = {}
        self.deadlines = DeadlineQueue[BlockedCommand](context.schedule_timer)
        self._ready_keys: dict[tuple[Database, bytes], None] = {}
        self._context = context

    def add(self, blocked_command: BlockedCommand, timeout_ms: int) -> None:
        """Block the session of `blocked_command`. A `timeout_ms` of 0 means no timeout."""
        blocked_command.session.blocked_command = blocked_command
        blocked_command.session.request_slow_path()
        for db_key in blocked_command.db_keys:
            self.queues.setdefault(db_key, OrderedDict())[blocked_command] = None
        if timeout_ms:
            self.deadlines.set(blocked_command, self._context.now + timeout_ms)
        self._context.set_observer_enabled(self, True)

    def remove(self, blocked_command: BlockedCommand) -> None:
        """Unblock the session of `blocked_command` without sending a reply."""
        blocked_command.session.blocked_command = None
        self.deadlines.discard(blocked_command)
        for db_key in blocked_command.db_keys:
            del self.queues[db_key][blocked_command]
            if not self.queues[db_key]:
                del self.queues[db_key]
        self._context.set_observer_enabled(self, bool(self.queues))

    def release(self, blocked_command: BlockedCommand, reply: Reply = None) -> None:
        """Unblock the session of `blocked_command` with `reply`, or its timeout reply if None."""
        if (
            blocked_command.session.blocked_command is not blocked_command
        ):  # the client has disconnected
            return
        self.remove(blocked_command)
        if isinstance(reply, CommandError):
            self._context.stats.count_error(reply, blocked_command.command)
        blocked_command.session.finish_blocked_command(
            blocked_command.timeout_reply if reply is None else reply
        )

    def release_timed_out_clients(self, max_count: int) -> None:
        for blocked_command in self.deadlines.pop_expired_items(self._context.now, max_count):
            self.release(blocked_command)

    def serve_ready_keys(self) -> None:
        while self._ready_keys:
            ready_keys, self._ready_keys = self._ready_keys, {}
            for db, key in ready_keys:
                self._serve_key(db, key)

    def _serve_key(self, db: Database, key: bytes) -> None:
        queue = self.queues.get((db, key), ())
        # Retry only the head while it succeeds, so that one push does not scan a long queue.
        while queue:
            key_existed = key in db.data
            if not self._retry_command(next(iter(queue)), db, key):
                break
            if key_existed and key not in db.data:
                self._ready_keys.pop((db, key), None)
                return
        for blocked_command in list(queue)[1:]:
            if blocked_command.session.blocked_command is blocked_command:
                self._retry_command(blocked_command, db, key)

    def _retry_command(self, blocked_command: BlockedCommand, db: Database, key: bytes) -> bool:
        """Retry `blocked_command` if `key` has the required type. Return whether it completed."""
        value, value_type = db.peek(key), blocked_command.value_type
        if value_type and (value is None or get_type_name(value) != value_type.type_name):
            return False
        context = self._context
        context.command, context.current_session = blocked_command.command, blocked_command.session
        try:
            reply = blocked_command.try_execute()
        except CommandError as error:
            reply = error
        finally:
            context.current_session = None
        if reply is None:
            blocked_command.session.send_deferred_pushes()
            return False
        self.release(blocked_command, reply)
        return True

    def on_key_modified(self, db: Database, key: bytes) -> None:
        if (db, key) in self.queues:
            self._ready_keys[db, key] = None
            self._context.request_slow_path()

    def before_flush(self, db: Database) -> None:
        for key_db, key in self.queues:
            if key_db is db:
                self.on_key_modified(db, key)

    def before_swap(self, first_db: Database, second_db: Database) -> None:
        self.before_flush(first_db)
        self.before_flush(second_db)
