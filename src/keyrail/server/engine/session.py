"""A client's session: its state, its engine and its output queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from keyrail.server.acl.log import MAX_NAME_BYTES, DenialEvent
from keyrail.server.acl.user import create_unrestricted_user
from keyrail.server.engine.core import EngineCore
from keyrail.server.engine.session_state import BlockedCommand, Peer, SessionState
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.replies import NO_REPLY, NULL_ARRAY, Reply, encode_reply
from keyrail.server.values.base import Value

_MAX_OUTPUT_BYTES_BEFORE_AUTH = 1 << 20
_MAX_JOINED_OUTPUT_BYTES = 16 << 20


class Session(SessionState):
    """One client's session, created by `Engine.connect`.

    An internal session, such as a script's, has no peer and starts with an unrestricted user.
    """

    def __init__(
        self, engine: EngineCore[Session], peer: Peer | None = None, client_id: int = 0
    ) -> None:
        user = create_unrestricted_user() if peer is None else engine.users.default_user
        super().__init__(client_id, peer, engine.databases[0], user, engine.clock() // 1_000_000)
        self.engine = engine

    def block(
        self,
        keys: Sequence[bytes],
        value_type: type[Value] | None,
        timeout_ms: int,
        try_execute: Callable[[], Reply],
        nonblocking_reply: Reply = NULL_ARRAY,
        timeout_reply: Reply = NULL_ARRAY,
    ) -> Reply:
        """Run a blocking command, and return the value that its handler must return.

        `try_execute` runs the command, or returns None if it must wait. It is called now, and again
        whenever a command modifies one of `keys` and leaves a `value_type` there. If `value_type`
        is None, any modification counts, including deletion. Clients are retried in the order in
        which they blocked.

        After `timeout_ms`, unless that is 0, the client receives `timeout_reply`. A transaction or
        script cannot block, and receives `nonblocking_reply` instead.
        """
        reply = try_execute()
        if reply is not None:
            return reply
        if not self.can_block:
            return nonblocking_reply
        engine, db_keys = self.engine, [(self.db, key) for key in dict.fromkeys(keys)]
        engine.blocked_clients.add(
            BlockedCommand(self, engine.command, db_keys, value_type, try_execute, timeout_reply),
            timeout_ms,
        )
        return NO_REPLY

    def finish_blocked_command(self, reply: Reply) -> None:
        self.queue_reply(self.encode(reply))
        self.engine.resume_session(self)

    def encode(self, reply: Reply) -> bytes:
        """Encode `reply` in this session's protocol version, or an error if it is too large."""
        try:
            return encode_reply(reply, self.resp3)
        except CommandError as error:
            return encode_reply(error, False)
        except MemoryError:  # only a disconnection tells the client that a reply was lost
            self.engine.disconnect(self)
            return b""

    def queue_reply(self, data: bytes) -> None:
        """Queue a command's encoded reply, followed by the messages that the command caused."""
        if not self.replies_to_skip:
            self.write(data)
        elif not self.blocked_command:
            self.replies_to_skip -= 1
        self.send_deferred_pushes()
        if self.close_after_reply:
            self.engine.disconnect(self)

    def push(self, message: Reply) -> None:
        if self is self.engine.current_session:
            self.deferred_pushes.append(message)
            self.request_slow_path()
        else:
            self.write(self.encode(message))

    def send_deferred_pushes(self) -> None:
        if self.deferred_pushes:
            messages, self.deferred_pushes = self.deferred_pushes, []
            for message in messages:
                self.write(self.encode(message))

    def write(self, data: bytes) -> None:
        self.output_size += len(data)
        if self.enforce_output_limit():
            self.output.append(data)
            self.engine.unflushed_sessions[self] = None

    def take_output(self) -> list[bytes]:
        """Remove and return the queued output, joined into one chunk unless it is too large."""
        should_join = self.output_size < _MAX_JOINED_OUTPUT_BYTES
        chunks = [b"".join(self.output)] if should_join else self.output.copy()
        self.output.clear()
        self.output_size = 0
        return chunks

    def enforce_output_limit(self) -> bool:
        """Disconnect the client if its unsent output exceeds the limit.

        Return whether the session can still receive output.
        """
        if self.peer is None or self.closed:
            return False
        if not self.authenticated:
            max_bytes = _MAX_OUTPUT_BYTES_BEFORE_AUTH
        elif self.subscription_count:
            max_bytes = self.engine.settings.pubsub_output_limit
        else:
            max_bytes = self.engine.settings.normal_output_limit
        if self.output_size + self.peer.unsent_bytes > max_bytes:
            self.engine.stats.client_output_buffer_limit_disconnections += 1
            self.engine.disconnect(self, "ERR client output buffer limit reached")
        return not self.closed

    def close(self) -> None:
        """Disconnect the client. If its own command is running, send that reply first."""
        if self is self.engine.current_session:
            self.close_after_reply = True
            self.request_slow_path()
        else:
            self.engine.disconnect(self)

    def log_denial(self, reason: str, object_name: bytes, username: bytes, context: str) -> None:
        """Count an ACL denial, and add it to ACL LOG. `DenialEvent` describes the arguments."""
        engine = self.engine
        client = self if self.peer else engine.current_session  # a script's caller
        client_info = client.format_info().rstrip(b"\n") if client and client.peer else b""
        event = DenialEvent(
            reason, context, object_name[:MAX_NAME_BYTES], username[:MAX_NAME_BYTES]
        )
        engine.denial_log.record_event(
            event, client_info, engine.now, engine.settings.acllog_max_len
        )
        engine.stats.count_denial(reason)

    def format_info(self) -> bytes:
        """Return this client's line in CLIENT LIST. The session must have a peer."""
        engine, peer, tracking = self.engine, self.peer, self.tracking
        assert peer is not None
        flags = {
            "O": self in engine.command_monitor.monitors,
            "P": self.subscription_count,
            "x": self.transaction is not None,
            "b": self.blocked_command or self in engine.paused_sessions,
            "t": tracking,
            "R": tracking and tracking.is_redirect_broken,
            "B": tracking and tracking.prefixes,
            "I": self.is_import_source,
            "e": self.no_evict,
            "T": self.no_touch,
            "d": self in engine.watched_keys.dirty_sessions,
        }
        backlog_bytes, output_bytes = self.backlog_size, self.output_size + peer.unsent_bytes
        fields = {
            "id": self.id,
            "addr": peer.address,
            "laddr": peer.local_address,
            "fd": peer.fd,
            "name": self.name.decode(),
            "age": (engine.now - self.created_at) // 1000,
            "idle": (engine.now - self.last_active_at) // 1000,
            "flags": "".join(letter for letter, is_set in flags.items() if is_set) or "N",
            "db": self.db.index,
            "sub": engine.broker.channels.count_subscriptions(self),
            "psub": engine.broker.patterns.count_subscriptions(self),
            "ssub": engine.broker.shard_channels.count_subscriptions(self),
            "multi": -1 if self.transaction is None else len(self.transaction),
            "watch": len(engine.watched_keys.keys_by_session.get(self, ())),
            "qbuf": backlog_bytes,
            "qbuf-free": 0,  # clients parse these four, but the engine has no such buffers
            "argv-mem": 0,
            "obl": 0,
            "oll": 0,
            "multi-mem": self.transaction_size,
            "omem": output_bytes,
            "tot-mem": backlog_bytes + output_bytes + self.transaction_size,
            "events": "rw" if peer.unsent_bytes else "r",
            "cmd": self.last_command.name if self.last_command else "NULL",
            "user": format_argument(self.user.name, MAX_NAME_BYTES),
            "redir": tracking.redirect_id if tracking else -1,
            "resp": 2 + self.resp3,
            "lib-name": self.library_name.decode(),
            "lib-ver": self.library_version.decode(),
        }
        return (
            " ".join(f"{name}={value}" for name, value in fields.items()).encode("latin-1") + b"\n"
        )
