"""A dedicated connection that receives server pushes, and detects a dead server with PING.

Subscriptions, client-side caching and Sentinel announcements all use it. The server answers
requests in order, so the connection counts the replies that each request still expects. It sends
PING only when that count is zero, which makes the next reply that is not a push the PING's own.
"""

from collections import deque
from threading import RLock
from time import monotonic
from typing import Any

from keyrail.errors import ConnectionFailed, Outcome, ReplyTooLarge
from keyrail.transport.call import Call, build_internal_call
from keyrail.transport.connection.connection import Connection
from keyrail.transport.connection.node import Node, PoolType
from keyrail.transport.connection.pool import Checkout
from keyrail.transport.error_value import ErrorValue, TransportError

_PUSH_TYPES = (b"message", b"pmessage", b"smessage", b"invalidate")
_PING_PACKET = build_internal_call("PING").packet
_UNRESPONSIVE = ErrorValue(
    ConnectionFailed, Outcome.UNKNOWN, "the server stopped answering", is_transient=True
)


class PushConnection:
    """One connection from the pub/sub pool of `node`, for one caller at a time.

    A PING is sent after `ping_interval` seconds without data. The connection counts as dead after
    `reply_timeout` seconds without data while a request or a PING is unanswered.

    With `requires_pong`, other data does not show that the server is alive: a PING is sent every
    `ping_interval` seconds, and it must succeed within `reply_timeout` seconds.
    """

    _connection: Connection

    def __init__(
        self, node: Node, *, ping_interval: float, reply_timeout: float, requires_pong: bool = False
    ) -> None:
        self.node = node
        self.last_ping_time = 0.0
        """When the most recently answered PING was sent, or 0.0 if none has been answered."""
        self._ping_interval = ping_interval
        self._reply_timeout = reply_timeout
        self._requires_pong = requires_pong
        self._pool = node.get_pool(PoolType.PUBSUB)
        self._checkout = Checkout()
        self._is_wakeable = False
        self._pending_reply_counts: deque[int] = deque()
        self._write_lock = RLock()  # one thread may send while another receives
        self._pending_ping_time = 0.0
        self._next_ping_time = 0.0
        self._reply_deadline = 0.0

    async def open(self, deadline: float) -> None:
        """Check out a connection, or raise TransportError. Call `close` in either case."""
        connection = self._connection = await self._pool.acquire(self._checkout, deadline)
        connection.is_reusable = False
        connection.stream.is_sole_caller = False  # no reply is imminent, so do not spin
        if not self._requires_pong:
            self._next_ping_time = monotonic() + self._ping_interval

    async def query(self, call: Call[Any], deadline: float) -> Any:
        """Return the reply to `call`, or raise TransportError. Use it only before `send`."""
        await self._connection.exchange([call], deadline)
        self._connection.is_reusable = False
        if type(call.reply) is ErrorValue:
            raise TransportError(call.reply)
        return call.reply

    def send(self, call: Call[Any]) -> None:
        """Write `call`, or raise TransportError. `receive` returns its replies."""
        # (UN)SUBSCRIBE is acknowledged once for each name.
        is_subscription = call.spec.name.endswith("SUBSCRIBE")
        with self._write_lock:
            self._write(call.packet, len(call.args) - 1 if is_subscription else 1)

    async def receive(self, deadline: float) -> list[Any]:
        """Return the next pushes and replies in order, without the replies to automatic PINGs.

        The list may be empty even before `deadline`. Raises TransportError if the connection is
        lost or the server is unresponsive.
        """
        if self._requires_pong:
            self._send_ping_if_due()
        timer = self._reply_deadline if self._pending_reply_counts else self._next_ping_time
        replies = await self._connection.receive(min(deadline, timer))
        now = monotonic()
        if replies:
            if not self._requires_pong:
                self._next_ping_time = now + self._ping_interval
                self._reply_deadline = now + self._reply_timeout
            if self._pending_reply_counts:
                replies = [reply for reply in replies if not self._consume_reply(reply)]
        elif not self._requires_pong:
            self._send_ping_if_due()
        # Data that was just read is returned first, so that no push is lost.
        if self._pending_reply_counts and now >= self._reply_deadline and not replies:
            raise TransportError(_UNRESPONSIVE)
        return replies

    def enable_wake(self) -> None:
        """Allow `wake` on this open connection. Raises TransportError."""
        self._connection.stream.enable_wake()
        self._is_wakeable = True

    def wake(self) -> None:
        """Make the current or next `receive` return without waiting. The connection stays open.

        With the thread runtime it is safe from any thread. It has no effect before `enable_wake`.
        """
        if self._is_wakeable:
            self._connection.stream.wake()

    def interrupt(self) -> None:
        """End a `receive` that another thread or task is waiting in."""
        if (connection := self._checkout.connection) is not None:
            connection.stream.interrupt()

    def close(self) -> None:
        """Close the connection and free its slot in the pool. This method is idempotent."""
        self._pool.release(self._checkout)

    def _send_ping_if_due(self) -> None:
        if (now := monotonic()) >= self._next_ping_time:
            with self._write_lock:
                if not self._pending_reply_counts:
                    self._pending_ping_time, self._next_ping_time = now, now + self._ping_interval
                    self._write(_PING_PACKET, 1)

    def _write(self, packet: bytes, reply_count: int) -> None:
        deadline = monotonic() + self._reply_timeout
        if not self._pending_reply_counts:
            self._reply_deadline = deadline
        self._pending_reply_counts.append(reply_count)
        self._connection.stream.write(packet, deadline)

    def _consume_reply(self, reply: Any) -> bool:
        """Count `reply` against the oldest request. Return True if it answers an automatic PING."""
        reply_counts, is_error = self._pending_reply_counts, type(reply) is ErrorValue
        reply_type = reply[0] if isinstance(reply, list) and reply else reply
        is_push = reply.error_class is ReplyTooLarge if is_error else reply_type in _PUSH_TYPES
        if is_push or not reply_counts:
            return False
        if not self._pending_ping_time:
            reply_counts[0] = 0 if is_error else reply_counts[0] - 1
            if reply_counts[0] <= 0:
                reply_counts.popleft()
            return False
        if not is_error and reply_type not in (b"PONG", b"pong"):  # such as a forced unsubscribe
            return False
        if is_error and (self._requires_pong or reply.is_transient):
            return False  # the caller handles the preceding pushes, and then disconnects
        reply_counts.popleft()
        self.last_ping_time, self._pending_ping_time = self._pending_ping_time, 0.0
        return True
