"""A connection that one caller keeps, so that it can hold state such as WATCH or SELECT."""

from collections.abc import Sequence
from functools import partial
from math import inf
from os import getpid
from time import monotonic
from typing import Any

from keyrail.errors import Outcome
from keyrail.transport.call import Call, fail_calls
from keyrail.transport.connection.node import Node
from keyrail.transport.connection.push_connection import PushConnection
from keyrail.transport.connection.send import Exchange, send_calls
from keyrail.transport.error_resolution import resolve_errors
from keyrail.transport.error_value import ErrorValue, TransportError, make_connection_error
from keyrail.transport.retry import prepare_confirmation, report_node_errors, retry_transient_errors
from keyrail.transport.router import Router

_CLOSED_WHILE_IDLE = make_connection_error(None).with_outcome(Outcome.NOT_RUN)


class PinnedConnection(PushConnection):
    """A `PushConnection` that can also exchange ordinary calls. Create it with `connect`.

    It never reconnects or retries, because only its owner knows what state would be lost.
    """

    def __init__(self, router: Router, node: Node) -> None:
        super().__init__(node, ping_interval=inf, reply_timeout=router.settings.timeout)
        self.is_open = False
        self._router = router
        self._topology = router.get_topology()
        self._pid = getpid()

    @classmethod
    async def connect(
        cls, router: Router, calls: Sequence[Call[Any]], deadline: float
    ) -> "PinnedConnection":
        """Return a connection to the node that serves all `calls`. Raises TransportError."""
        attempt = partial(cls._connect_once, router, calls, deadline)
        return await retry_transient_errors(
            router.get_runtime(), attempt, deadline, router.settings.retry_seconds
        )

    @classmethod
    async def _connect_once(
        cls, router: Router, calls: Sequence[Call[Any]], deadline: float
    ) -> "PinnedConnection":
        node = (await router.get_topology().route(calls, True, deadline))[0][0]
        connection = cls(router, node)
        try:
            await connection.open(deadline)
            connection.is_open = True
        except TransportError as error:
            router.report_error(node, calls[0], error.value)
            raise
        finally:
            if not connection.is_open:
                connection.close()
        return connection

    @property
    def socket(self) -> Any:
        """The socket, for a caller that polls it. None for `memory://` and under asyncio."""
        return getattr(self._connection.stream, "pollable_socket", None)

    @property
    def is_in_own_context(self) -> bool:
        """Whether the caller is in the process and event loop that opened this connection."""
        try:
            return self._router.get_topology() is self._topology
        except RuntimeError:  # no event loop is running
            return False

    @property
    def is_idle(self) -> bool:
        """Whether the connection is usable, and has no unread data."""
        return (
            self.is_open
            and self.is_in_own_context
            and not (self.node.retired or self._connection.stream.is_closed_or_readable())
        )

    def serves_calls(self, calls: Sequence[Call[Any]]) -> bool:
        """Return False if any of `calls` is known to belong to another node."""
        return all(
            not call.has_ask_redirect and self._topology.get_known_node(call) in (self.node, None)
            for call in calls
        )

    async def exchange(
        self, calls: Sequence[Call[Any]], deadline: float, *, can_confirm: bool = True
    ) -> None:
        """Send `calls` once, and set the `reply` of each. A failure may clear `is_open`.

        Pass `can_confirm=False` if `calls` leave a MULTI open, since WAIT would then be queued.
        """
        node, connection = self.node, self._connection
        exchange: Exchange = connection.exchange
        for call in calls:
            call.address = node.name
        try:
            if can_confirm and node.write_confirmer:
                await prepare_confirmation(node.write_confirmer, calls, deadline)
                exchange = partial(node.write_confirmer.exchange, connection)
        except TransportError as error:
            fail_calls(calls, error.value)
            self.close()  # an EXEC or UNWATCH among the calls has not ended the server's state
            return
        if not self.is_idle:
            fail_calls(calls, _CLOSED_WHILE_IDLE)
            self.close()
            return
        try:
            await send_calls(
                exchange, calls, False, deadline + sum(call.block_seconds for call in calls)
            )
        finally:
            is_synchronized, connection.is_reusable = connection.is_reusable, False
            if not is_synchronized:
                self.close()
        if any(type(call.reply) is ErrorValue for call in calls):
            await resolve_errors(node, calls, deadline)
            report_node_errors(self._topology, [(node, calls)])

    def write(self, call: Call[Any], deadline: float) -> None:
        """Send `call` without expecting a prompt reply. Raises TransportError."""
        call.address = self.node.name
        self._connection.stream.write(call.packet, deadline)

    def start_pings(self, interval: float) -> None:
        """Send PING after each `interval` seconds without data. From now on, use only `send`."""
        self._ping_interval, self._next_ping_time = interval, monotonic() + interval

    def close(self) -> None:
        """Close the connection. It is safe to call from any thread, and from a finalizer."""
        self.is_open = False
        if self._pid != getpid():  # the socket is the parent's
            return
        if self.is_in_own_context:
            super().close()
        else:
            self._topology.runtime.call_soon_threadsafe(super().close)
