"""Answer the requests that need not wait for a commit.

A reply can be sent *early* if it reveals no uncommitted write, and if its client has no earlier
request pending. That holds for PING and ECHO, and for a read of keys that the open transaction has
not changed: for those keys memory equals the database, whether or not the commit succeeds. The read
takes effect before the writes of the group, none of which has been acknowledged.

Such a request can arrive at three times.

- With its group. It runs in order, and `release_read_replies` sends its reply before the commit.
- After a write of its group, while the commit is delayed. It is answered at once.
- While the owner is busy: waiting for PostgreSQL, or executing a long group. The sockets are then
  polled from here. Any other input that this reads is deferred, unparsed, to a later group.

In the last case the engine can be in the middle of a commit or of another command, so a read that
bypasses its group must have no side effect. It waits if it would expire a key or need a query.
"""

import re
import selectors
import sys
import time

from keyrail.server.engine import dispatch
from keyrail.server.engine.registry import CommandEntry
from keyrail.server.engine.session import Session
from keyrail.server.frontends.tcp_connection import TcpConnection
from keyrail.server.postgres.group_commit import GroupCommitEngine
from keyrail.server.postgres.lease import OwnerLease
from keyrail.server.postgres.loading.reader import ConnectionBusy
from keyrail.server.protocol.requests import RequestParser

POLL_INTERVAL_SECONDS = 0.002
_MAX_INPUT_BYTES = 16 << 10  # a longer pipeline would delay the commit's replies

# PFCOUNT stores its result, and SORT_RO can read keys that it does not name.
_EXCLUDED_READS = {"pfcount", "sort_ro"}
_PING_NAMES = {b"PING", b"ping", b"ECHO", b"echo"}
_match_command_name = re.compile(rb"(?:\*\d+\r\n\$\d+\r\n)?([\w.]+)\s").match


class EarlyReplier:
    def __init__(self, engine: GroupCommitEngine, lease: OwnerLease) -> None:
        self._engine = engine
        self._store = engine.postgres_store
        self._lease = lease
        self._commands = {
            name: command
            for name, command in engine.commands.by_name.items()
            if name in _PING_NAMES or _reads_only_its_keys(command)
        }
        self._parser = RequestParser(engine.settings)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._store.connection.fileno(), selectors.EVENT_READ)
        self._paused_connections: set[TcpConnection] = set()
        self._next_poll_at = 0.0
        self._is_polling = False

    def add_connection(self, connection: TcpConnection) -> None:
        self._selector.register(connection.fd, selectors.EVENT_READ, connection)

    def remove_connection(self, connection: TcpConnection) -> None:
        if connection in self._paused_connections:
            self._paused_connections.remove(connection)
        else:
            self._selector.unregister(connection.fd)

    def remove_store_connection(self) -> None:
        """Stop polling PostgreSQL. If libpq closed its socket, a client can get that descriptor."""
        self._selector.unregister(self._store.connection.fileno())

    def close(self) -> None:
        self._selector.close()

    def start_group(self) -> None:
        """Record that the event loop has just polled the sockets."""
        self._next_poll_at = time.monotonic() + POLL_INTERVAL_SECONDS
        while self._paused_connections:
            self.add_connection(self._paused_connections.pop())

    def poll_if_due(self) -> None:
        """Read the sockets that are ready, at most once in `POLL_INTERVAL_SECONDS`."""
        if time.monotonic() >= self._next_poll_at and not self._engine.busy_error:
            self._poll_sockets(0)

    def wait_for_store(self, timeout: float) -> bool:
        """Serve clients for up to `timeout` seconds. Return True once PostgreSQL has sent data."""
        if self._engine.busy_error:
            return self._store.connection.wait_until_ready(timeout)
        deadline = time.monotonic() + timeout
        while not (is_readable := self._poll_sockets(timeout)):
            if (timeout := deadline - time.monotonic()) <= 0:
                break
        return is_readable

    def answer_input(self, connection: TcpConnection, data: bytes) -> bool:
        """Reply and return True if `data` consists of requests that can bypass the group."""
        if (match := _match_command_name(data)) is None or match[1] not in self._commands:
            return False
        if not (self._is_polling or match[1] in _PING_NAMES or self._store.has_writes):
            return False  # its group may need no commit
        session = connection.session
        if len(data) > _MAX_INPUT_BYTES or not (
            connection.parser.is_idle and self._engine.is_idle(session) and self._lease.is_valid()
        ):
            return False
        requests = self._parser.feed(data)
        if self._parser.error or not self._parser.is_idle:
            self._parser = RequestParser(self._engine.settings)
            return False
        if (replies := self._execute_requests(session, requests)) is None:
            return False
        connection.write(replies)
        return True

    def release_read_replies(self) -> None:
        """Send the replies of the clients whose requests in the group were all early reads."""
        engine = self._engine
        sessions = [
            session
            for session, requests in engine.group_requests.items()
            if requests
            and requests[0][0] in self._commands  # saves a call for most writers
            and self._can_reply_early(session, requests)
            and engine.has_only_replies(session)
        ]
        if sessions and self._lease.is_valid():
            engine.flush_sessions(sessions)

    def _poll_sockets(self, timeout: float) -> bool:
        """Read the clients' sockets, and return whether PostgreSQL's is readable."""
        is_store_readable, self._is_polling = False, True
        try:
            for key, _ in self._selector.select(timeout):
                if (connection := key.data) is None:
                    is_store_readable = True
                elif not connection.read_ahead() and timeout:  # it would stay readable
                    self._selector.unregister(connection.fd)
                    self._paused_connections.add(connection)
        finally:
            self._is_polling = False
        self._next_poll_at = time.monotonic() + POLL_INTERVAL_SECONDS
        return is_store_readable

    def _execute_requests(self, session: Session, requests: list[list[bytes]]) -> bytes | None:
        """Return the encoded replies to `requests`, or None if they must wait."""
        engine, reader = self._engine, self._store.loader.reader
        outer_state = engine.now, engine.current_session  # `now` is constant during a command
        engine.now, engine.current_session = engine.clock() // 1_000_000, session
        reader.is_busy = True
        try:
            if not self._can_reply_early(session, requests):
                return None
            session.last_active_at, replies, size = engine.now, [], 0
            for arguments in requests:
                command = session.last_command = self._commands[arguments[0]]
                replies.append(session.encode(dispatch.call_command(session, command, arguments)))
                if (size := size + len(replies[-1])) > engine.settings.normal_output_limit:
                    return None
        except ConnectionBusy:
            return None
        finally:
            engine.now, engine.current_session = outer_state
            reader.is_busy = False
        return b"".join(replies)

    def _can_reply_early(self, session: Session, requests: list[list[bytes]]) -> bool:
        db, user, now = session.db, session.user, self._engine.now
        for arguments in requests:
            command = self._commands.get(arguments[0])
            if (
                command is None
                or not command.min_arguments <= len(arguments) <= command.max_arguments
                or (user.is_restricted and user.find_denial(command.spec, arguments))
            ):
                return False
            for index in command.spec.keys.find_indexes(arguments):
                if (
                    not self._store.is_committed(db, key := arguments[index])
                    or db.expires.get(key, sys.maxsize) < now
                    or db.element_deadlines.deadline_by_item.get(key, sys.maxsize) < now
                ):
                    return False
        return True


def _reads_only_its_keys(command: CommandEntry) -> bool:
    return (
        command.readonly
        and command.replies_immediately
        and bool(command.spec.keys)
        and not command.runs_script
        and command.name not in _EXCLUDED_READS
    )
