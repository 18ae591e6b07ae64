"""A bounded pool of exclusive connections, served in FIFO order.

Callers queue in a dict, and the first `size` of them may hold a connection. Joining and leaving are
single dict operations, and leaving is idempotent. So the pool needs no lock that a finalizer or
a fork could deadlock on, and no cancellation or signal can leak a slot.
"""

from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import Any

import msgspec

from keyrail.errors import Outcome, Overloaded
from keyrail.transport.call import Call, fail_calls
from keyrail.transport.connection.connection import Connection, ConnectionExchange, Connector
from keyrail.transport.error_value import (
    ABANDONED,
    CLOSED,
    ErrorValue,
    TransportError,
    make_queue_timeout_error,
)
from keyrail.transport.runtime import (
    ExecutorUsage,
    OneShotEvent,
    Runtime,
    WaiterSet,
    list_first_items,
)

QUEUE_FULL = ErrorValue(
    Overloaded, Outcome.NOT_RUN, "the number of waiting calls exceeds Limits.max_waiting"
)
_POOL_TIMEOUT = make_queue_timeout_error("waiting for a free connection; see keyrail.Limits")


class Checkout(msgspec.Struct, eq=False):
    """One caller's slot in a pool. Always `release` it, whether or not `acquire` finished."""

    connection: Connection | None = None
    event: OneShotEvent | None = None


class Pool:
    def __init__(
        self,
        runtime: Runtime,
        connect: Connector,
        size: int,
        max_waiting: int,
        exchange_on_connection: ConnectionExchange = Connection.exchange,
    ) -> None:
        self.exchange_on_connection = exchange_on_connection
        self._runtime = runtime
        self._connector = connect
        self._size = size
        self._max_waiting = max_waiting
        self._checkouts: dict[Checkout, None] = {}
        self._idle: list[Connection] = []
        self._closed = False
        self.idle_waiters = WaiterSet()
        self._aborted = False

    @property
    def is_busy(self) -> bool:
        return bool(self._checkouts)

    async def exchange(self, calls: Sequence[Call[Any]], deadline: float) -> None:
        checkout = Checkout()
        try:
            connection = await self.acquire(checkout, deadline)
            await self.exchange_on_connection(
                connection, calls, deadline + sum([call.block_seconds for call in calls])
            )
            if not connection.is_reusable:
                self._handle_lost_connection(calls)
        except TransportError as error:
            fail_calls(calls, error.value)
        finally:
            try:
                self.release(checkout)
            except BaseException:  # a signal handler may have raised before the release
                self.release(checkout)
                raise

    async def acquire(self, checkout: Checkout, deadline: float) -> Connection:
        """Return a connection for the exclusive use of `checkout`.

        Raises TransportError with the outcome `not_run` if none is available by `deadline`.
        """
        self._checkouts[checkout] = None
        if len(self._checkouts) > self._size:
            await self._wait_for_slot(checkout, deadline)
        connection = self._pop_idle_connection(inf)
        if connection is None and not self._closed:
            connection = await self._connector(deadline)
        checkout.connection = connection
        if connection is None or self._closed:
            raise TransportError(CLOSED)
        if monotonic() >= deadline:
            raise TransportError(_POOL_TIMEOUT)
        connection.stream.is_sole_caller = len(self._checkouts) == 1
        return connection

    def release(self, checkout: Checkout) -> None:
        """Free the slot of `checkout`. Its connection is kept only if it `is_reusable`."""
        try:
            connection, checkout.connection = checkout.connection, None
            if connection is not None:
                if connection.is_reusable:
                    connection.idle_since = monotonic()
                    self._idle.append(connection)
                    if self._closed:
                        self._close_idle_connections()
                else:
                    connection.stream.close()
        finally:
            self._checkouts.pop(checkout, None)
            if len(self._checkouts) >= self._size:
                self._wake_waiters(self._get_active_checkouts())
            if self._closed:
                self.idle_waiters.notify_all()

    def get_usage(self) -> ExecutorUsage:
        caller_count = len(self._checkouts)
        used_count = min(caller_count, self._size)
        return ExecutorUsage(self._size, used_count, len(self._idle), caller_count - used_count)

    def recycle_connections(self) -> None:
        self._close_idle_connections()

    def close(self) -> None:
        self._closed = True
        self._wake_waiters(list(self._checkouts))
        self._close_idle_connections()

    def abort(self) -> None:
        self._aborted = True
        self.disconnect_all()

    def disconnect_all(self) -> None:
        self._close_idle_connections()
        for checkout in list(self._checkouts):
            if (connection := checkout.connection) is not None:
                connection.stream.interrupt()

    async def _wait_for_slot(self, checkout: Checkout, deadline: float) -> None:
        if len(self._checkouts) > self._size + self._max_waiting:
            raise TransportError(QUEUE_FULL)
        event = checkout.event = self._runtime.create_event()
        has_slot = self._closed or checkout in self._get_active_checkouts()
        if not (has_slot or await event.wait(deadline)):
            raise TransportError(_POOL_TIMEOUT)

    def _get_active_checkouts(self) -> list[Checkout]:
        """Return the checkouts that may hold a connection."""
        return list_first_items(self._checkouts, self._size)

    def _wake_waiters(self, checkouts: list[Checkout]) -> None:
        for checkout in checkouts:
            if (event := checkout.event) is not None:
                checkout.event = None
                event.set()

    def _pop_idle_connection(self, trusted_since: float) -> Connection | None:
        """Return an idle connection, or None.

        The liveness check is skipped for a connection that was used after `trusted_since`.
        """
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if (
                connection.idle_since > trusted_since
                or not connection.stream.is_closed_or_readable()
            ):
                return connection
            connection.stream.close()

    def _handle_lost_connection(self, calls: Sequence[Call[Any]]) -> None:
        self._close_idle_connections()  # what broke one connection has likely broken the others
        if self._aborted:
            failed_calls = (
                call for call in calls if type(call.reply) is ErrorValue and call.reply.is_transient
            )
            fail_calls(
                (call for call in failed_calls if call.reply.outcome is Outcome.UNKNOWN), ABANDONED
            )

    def _close_idle_connections(self) -> None:
        while (connection := self._pop_idle_connection(0.0)) is not None:
            connection.stream.close()
