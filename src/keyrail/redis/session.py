"""redis-py's connection interface on a `PinnedConnection`, for threads and asyncio.

Stock pipelines, `PubSub`, `Monitor` and libraries such as kombu take a connection from the pool,
send commands on it, and read the replies later. Every command still becomes a `Call`, so the guard
sees it. A session handles commands in one of three ways:

Exchanged: sending waits for the replies, and queues them for `read_reply`. Writes are confirmed.
    Safe calls are retried on a new connection, unless a WATCH or MULTI would be lost with the old.
Deferred: a single blocking command is only written, since its caller may poll the socket.
Streamed: after SUBSCRIBE, MONITOR or CLIENT TRACKING, replies no longer match commands. Commands
    are only written, and whatever arrives is queued. This lasts until the connection closes.
"""

import copy
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from math import inf
from time import monotonic
from typing import Any

from hiredis import PushNotification
from msgspec import Struct

from keyrail.errors import ConnectionFailed, Outcome
from keyrail.redis.backend import Backend
from keyrail.redis.calls import convert_nested_errors
from keyrail.redis.exceptions import (
    build_exception,
    build_refusal,
    merge_batch_outcomes,
)
from keyrail.redis.specs import (
    SPECS,
    STATEFUL_SPECS,
    STREAMING_SPECS,
    SUBSCRIPTION_SPECS,
    UNKNOWN_SPEC,
    get_specs,
)
from keyrail.transport import (
    MAX_TIMEOUT_SECONDS,
    REPLY_TIMEOUT,
    Call,
    ErrorValue,
    PinnedConnection,
    RetryTimer,
    TransportError,
    build_internal_call,
    get_raw_reply,
    get_retryable_calls,
    has_error,
)

_PING_INTERVAL_SECONDS = 5.0
_NOT_CONNECTED = ErrorValue(ConnectionFailed, Outcome.UNKNOWN, "the connection is closed")
_SETTINGS_SPECS = get_specs("AUTH", "HELLO", "RESET", "SELECT")
_WRITING_EXEC_SPEC = copy.copy(SPECS["EXEC"])
_WRITING_EXEC_SPEC.is_write = True

Disconnect = Callable[[], Awaitable[None]]
"""Calls the owner's public `disconnect`, which libraries override to learn of a lost socket."""


class Reply(Struct):
    value: Any
    is_push: bool = False


class PinnedSession:
    """The state of one redis-py connection. Its methods raise redis-py's exceptions."""

    def __init__(self) -> None:
        self.has_sent_write = False
        """Whether the latest commands included a write."""
        self.has_changed_settings = False
        """Whether the current borrower may have changed the database, user or protocol."""
        self.is_resp2_fallback = False
        self.backend: Backend
        self._connection: PinnedConnection | None = None
        self._answered_calls: deque[Call[Any]] = deque()
        self._deferred_calls: deque[Call[Any]] = deque()
        self._queued_calls: list[Call[Any]] | None = None  # those after an open MULTI
        self._is_watching = self._is_streaming = self._is_subscribed = False

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and self._connection.is_open

    @property
    def socket(self) -> Any:
        return self._connection.socket if self._connection and self._connection.is_open else None

    @property
    def has_state(self) -> bool:
        """Whether replacing the connection would lose something that the caller relies on."""
        return bool(
            self._is_watching
            or self._is_streaming
            or self._deferred_calls
            or self._queued_calls is not None
        )

    @property
    def has_reply(self) -> bool:
        return bool(self._answered_calls)

    def is_current(self, backend: Backend) -> bool:
        """Return whether the session is connected, and need not reconnect to use `backend`."""
        connection = self._connection
        return (
            connection is not None
            and connection.is_open
            and connection.is_in_own_context
            and (backend is self.backend or self.has_state)
        )

    async def connect(self, backend: Backend, calls: Sequence[Call[Any]] = ()) -> None:
        """Replace the connection by one to the node that serves `calls`."""
        router, previous_connection = backend.router, self._connection
        try:
            connection = await PinnedConnection.connect(
                router, calls or [build_internal_call("PING")], router.get_deadline(backend.timeout)
            )
        except TransportError as error:
            raise build_exception(error.value, address=router.name) from None
        if self._connection is not previous_connection and self.is_connected:
            connection.close()  # a concurrent caller has reconnected first
            return
        self.close()
        self.backend, self._connection = backend, connection
        hello = connection.node.hello
        self.is_resp2_fallback = backend.may_lack_resp3 and hello.get(b"proto") != 3

    def close(self) -> None:
        connection, self._connection = self._connection, None
        self._answered_calls, self._deferred_calls, self._queued_calls = deque(), deque(), None
        self._is_watching = self._is_streaming = self._is_subscribed = False
        if connection is not None:
            connection.close()

    async def send_commands(
        self, commands: Sequence[tuple[Any, ...]], disconnect: Disconnect, may_defer: bool
    ) -> None:
        """Send `commands`. Their replies and errors are returned by `read_reply`."""
        backend, self.has_sent_write = self.backend, False
        is_composite = False
        if len(commands) == 1:
            calls = [backend.codec.build_call(commands[0])]
            is_composite = calls[0].spec in backend.keyspace_specs
            if is_composite and self.has_state:
                is_composite = False
                if calls[0].spec.family != "scripting":  # a transaction loads scripts on its node
                    backend.refuse_composite_calls(calls)
        else:
            calls = backend.build_calls(commands)
        specs = {call.spec for call in calls}
        self.has_sent_write = any(spec.is_write for spec in specs)
        self.has_changed_settings |= not specs.isdisjoint(_SETTINGS_SPECS)
        is_routed = backend.is_cluster and not self.has_state and specs.isdisjoint(STATEFUL_SPECS)
        if self._is_streaming or not specs.isdisjoint(STREAMING_SPECS):
            await self._stream_calls(calls)
        elif self._deferred_calls or (
            may_defer and len(calls) == 1 and calls[0].block_seconds and not self.has_state
        ):
            await self._defer_calls(calls)
        else:
            if is_composite or (is_routed and len(calls) == 1):
                await backend.send_call(calls[0])
            elif is_routed:
                await backend.send_calls(calls, atomic=False)
            else:
                await self._exchange_calls(calls, disconnect)
            self._answered_calls.extend(calls)

    async def wait_for_reply(self, timeout: float | None) -> bool:
        """Return whether a reply is available within `timeout` seconds. None means no limit."""
        if self._answered_calls:
            return True
        connection, answered_calls = self._connection, self._answered_calls
        if connection is None or not connection.is_open:
            raise build_exception(_NOT_CONNECTED)
        if timeout == 0 and connection.is_idle:  # no PING: its reply would wake a polling caller
            return False
        deadline = inf if timeout is None else monotonic() + timeout
        try:
            while True:
                self._queue_replies(
                    await connection.receive(min(deadline, monotonic() + MAX_TIMEOUT_SECONDS))
                )
                if answered_calls or monotonic() >= deadline:
                    return bool(answered_calls)
        except TransportError as error:
            error_value = error.value
        connection.close()
        raise build_exception(error_value, address=connection.node.name)

    def get_read_timeout(self, socket_timeout: float | None) -> float | None:
        """Return `socket_timeout`, plus the time for which a deferred command may block."""
        if socket_timeout is None or not self._deferred_calls:
            return socket_timeout
        return socket_timeout + self._deferred_calls[0].block_seconds

    def build_timeout_error(self) -> Exception:
        return build_exception(REPLY_TIMEOUT, address=self.backend.router.name)

    def read_reply(self, disable_decoding: bool) -> Reply:
        """Return the next reply, or raise its error. Call it after `wait_for_reply`."""
        call = self._answered_calls.popleft()
        is_push = type(call.reply) is PushNotification
        if call.spec.name == "EXEC" and type(call.reply) is list:
            call.reply = convert_nested_errors(
                [
                    reply if type(reply) is ErrorValue else queued_call.parse(reply)
                    for queued_call, reply in zip(call.transaction_calls, call.reply, strict=True)
                ]
            )
        return Reply(self.backend.codec.convert_reply(call, disable_decoding), is_push)

    def _queue_replies(self, replies: list[Any]) -> None:
        guard = self.backend.codec.guard
        for reply in replies:
            if self._deferred_calls and type(reply) is not PushNotification:
                call = self._deferred_calls.popleft()
                call.reply = reply
            else:
                if guard and self._is_subscribed and isinstance(reply, list):
                    if (local_reply := guard.localize_push(reply)) is None:
                        continue
                    reply[:] = local_reply
                call = Call(UNKNOWN_SPEC, (), b"", get_raw_reply, reply=reply)
            self._answered_calls.append(call)

    async def _get_connection(self, calls: Sequence[Call[Any]]) -> PinnedConnection:
        """Return the connection, after moving it to the node of `calls` if nothing is lost."""
        connection = self._connection
        if connection is None or not (self.has_state or connection.serves_calls(calls)):
            answered_calls = self._answered_calls
            await self.connect(self.backend, calls)
            self._answered_calls = answered_calls
        assert self._connection is not None
        return self._connection

    async def _stream_calls(self, calls: Sequence[Call[Any]]) -> None:
        guard = self.backend.codec.guard
        for call in calls:
            if call.needs_confirmation and self.backend.router.settings.confirm_writes:
                reason = "a write cannot be confirmed on a connection that receives pushes"
                raise build_refusal(call.spec.name, reason)
            if guard and call.spec not in SUBSCRIPTION_SPECS and call.spec.name != "PING":
                reason = "with a namespace or policy, a subscribed connection takes only PING"
                raise build_refusal(call.spec.name, reason)
        connection = await self._get_connection(calls)
        self._is_streaming = True
        if not self._is_subscribed and any(call.spec in SUBSCRIPTION_SPECS for call in calls):
            self._is_subscribed = True
            connection.start_pings(_PING_INTERVAL_SECONDS)
        self._write_calls(connection, calls)

    async def _defer_calls(self, calls: Sequence[Call[Any]]) -> None:
        if any(call.spec in STATEFUL_SPECS for call in calls):
            raise build_refusal(calls[0].spec.name, "read the blocking command's reply first")
        connection = await self._get_connection(calls)
        self._deferred_calls.extend(calls)
        self._write_calls(connection, calls)

    def _write_calls(self, connection: PinnedConnection, calls: Sequence[Call[Any]]) -> None:
        try:
            for call in calls:
                if self._is_subscribed:
                    connection.send(call)
                else:
                    connection.write(call, monotonic() + self.backend.timeout)
        except TransportError as error:
            connection.close()
            raise build_exception(error.value, address=connection.node.name) from None

    async def _exchange_calls(self, calls: list[Call[Any]], disconnect: Disconnect) -> None:
        backend, router = self.backend, self.backend.router
        deadline = router.get_deadline(backend.get_timeout(len(calls)))
        timer = RetryTimer(router.get_runtime(), router.settings.retry_seconds)
        leaves_multi_open = self._link_transactions(calls)
        while True:
            had_state, connection = self.has_state, await self._get_connection(calls)
            with router.observe(calls, False):
                await connection.exchange(calls, deadline, can_confirm=not leaves_multi_open)
            if not has_error(calls):
                break
            if had_state or not _can_retry(calls) or not await timer.wait_for_retry(deadline):
                merge_batch_outcomes(calls)
                break
            answered_calls = self._answered_calls
            await disconnect()
            self._answered_calls = answered_calls
        self._update_state(calls)

    def _link_transactions(self, calls: list[Call[Any]]) -> bool:
        """Give each EXEC in `calls` its queued calls. Return whether a MULTI stays open."""
        queued_calls = copy.copy(self._queued_calls)
        for call in calls:
            name = call.spec.name
            if name == "MULTI":
                queued_calls = queued_calls or []
            elif name in ("EXEC", "DISCARD", "RESET"):
                if name == "EXEC" and queued_calls:
                    call.transaction_calls = queued_calls
                    if any(queued_call.spec.is_write for queued_call in queued_calls):
                        call.spec, self.has_sent_write = _WRITING_EXEC_SPEC, True
                queued_calls = None
            elif queued_calls is not None and name != "WATCH":
                call.block_seconds, call.confirm = 0.0, False  # EXEC is confirmed instead
                queued_calls.append(call)
        return queued_calls is not None

    def _update_state(self, calls: list[Call[Any]]) -> None:
        for call in calls:
            name, is_success = call.spec.name, type(call.reply) is not ErrorValue
            if name in ("EXEC", "DISCARD", "RESET"):
                self._is_watching &= not (is_success or self._queued_calls is not None)
                self._queued_calls = None
            elif not is_success:
                continue
            elif self._queued_calls is not None:
                self._queued_calls.append(call)
            elif name == "MULTI":
                self._queued_calls = []
            elif name in ("WATCH", "UNWATCH"):
                self._is_watching = name == "WATCH"


def _can_retry(calls: Sequence[Call[Any]]) -> bool:
    """Return whether all `calls` failed, and may be sent again."""
    retryable_calls = get_retryable_calls(calls, True, lambda call: (None,))
    return bool(retryable_calls) and all(call.reply.code != "NOSCRIPT" for call in calls)
