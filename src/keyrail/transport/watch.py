"""WATCH, and the connection that it occupies until the transaction ends.

While keys are watched, the connection is marked as not reusable, so the pool closes it however the
checkout ends. It becomes reusable only once the server has confirmed that the watch is over.
"""

from collections.abc import Sequence
from functools import partial
from os import getpid
from typing import Any

from keyrail.catalog import Access
from keyrail.errors import ConflictError, Outcome
from keyrail.transport.call import Call, build_internal_call, fail_calls, get_specs
from keyrail.transport.connection.connection import Connection
from keyrail.transport.connection.node import Node, PoolType
from keyrail.transport.connection.pool import Checkout, Pool
from keyrail.transport.connection.probe import filter_supported_calls, needs_capability_check
from keyrail.transport.connection.proxy import WATCH_UNSUPPORTED
from keyrail.transport.connection.send import send_calls
from keyrail.transport.error_replies import convert_unsupported
from keyrail.transport.error_resolution import resolve_errors
from keyrail.transport.error_value import ABANDONED, CLOSED, NOT_SENT, ErrorValue, TransportError
from keyrail.transport.retry import prepare_confirmation, retry_transient_errors
from keyrail.transport.router import Router

_CONNECTION_LOST = ErrorValue(
    ConflictError, Outcome.NOT_RUN, "the connection that watched the keys was lost"
)


class Watch:
    """One attempt at an optimistic transaction, which starts with the WATCH command `call`.

    After `begin` has returned, end it with `commit`, `unwatch` or `release`.
    """

    _node: Node | None = None

    def __init__(self, router: Router, call: Call[Any]) -> None:
        self._pid = getpid()
        self._router = router
        self._topology = router.get_topology()
        self._watch_call = call
        self._checkout = Checkout()
        self._redirect = NOT_SENT
        """The ASK that WATCH followed, which the transaction must follow too."""

    async def begin(self) -> None:
        """Send WATCH, retrying transient errors. Raises TransportError, always `not_run`."""
        deadline = self._router.get_deadline()
        await retry_transient_errors(
            self._topology.runtime, partial(self._send_watch, deadline), deadline
        )

    async def commit(self, calls: Sequence[Call[Any]]) -> ErrorValue | None:
        """Set every call's `reply`. Return the error that stopped the whole transaction, if any."""
        marker = build_internal_call("PING")  # fails only if the transaction as a whole does
        all_calls = [*calls, marker]
        try:
            with self._router.observe(calls or all_calls, True):
                await self._send_transaction(all_calls, self._router.get_deadline())
        finally:
            self.release()
        return marker.reply if type(marker.reply) is ErrorValue else None

    async def unwatch(self) -> None:
        """Send UNWATCH, so that the connection can be reused, and release it."""
        call = build_internal_call("UNWATCH")
        try:
            if not (self._router.closed or self._connection.stream.is_closed_or_readable()):
                await self._connection.exchange([call], self._router.get_deadline())
                self._connection.is_reusable &= type(call.reply) is not ErrorValue
        finally:
            self.release()

    def release(self) -> None:
        """Release the connection without I/O. The pool closes it if it still watches keys."""
        self._router.primary_readers.discard(self)
        if (node := self._node) is not None:
            _get_transaction_pool(node).release(self._checkout)
            self._node = None

    def __del__(self) -> None:
        # A signal handler can raise between a `with` block and its `__exit__`.
        if self._node is not None and self._pid == getpid():
            self._topology.runtime.call_soon_threadsafe(self.release)

    @property
    def _connection(self) -> Connection:
        assert self._checkout.connection is not None
        return self._checkout.connection

    async def _send_watch(self, deadline: float) -> None:
        call, is_watching = self._watch_call, False
        try:
            node = self._node = await self._route_calls([], deadline)
            self._redirect = call.reply if call.has_ask_redirect else NOT_SENT
            await _get_transaction_pool(node).acquire(self._checkout, deadline)
            if node.is_proxy:
                raise TransportError(WATCH_UNSUPPORTED)
            await send_calls(self._connection.exchange, [call], False, deadline)
            self._connection.is_reusable = False
            if type(call.reply) is ErrorValue:
                raise TransportError(convert_unsupported(call))
            self._router.primary_readers.add(self)
            is_watching = True
        except TransportError as error:
            self._report_error(error.value)
            error.value = error.value.with_outcome(Outcome.NOT_RUN)
            raise
        finally:
            if not is_watching:
                self.release()

    async def _send_transaction(self, calls: list[Call[Any]], deadline: float) -> None:
        connection = self._connection
        calls[0].reply = self._redirect
        try:
            node = await self._route_calls(calls, deadline)
            for call in calls:
                call.address = node.name
            if needs_capability_check(node, get_specs(calls)) and not await filter_supported_calls(
                node, Access.ADVANCED, calls, True, deadline
            ):
                return
            if node.write_confirmer:
                await prepare_confirmation(node.write_confirmer, calls, deadline)
            if self._router.closed:
                raise TransportError(CLOSED)
            if node is not self._node or connection.stream.is_closed_or_readable():
                raise TransportError(_CONNECTION_LOST)
        except TransportError as error:
            fail_calls(calls, error.value)
            return
        exchange = partial(_get_transaction_pool(node).exchange_on_connection, connection)
        try:
            if not await send_calls(exchange, calls, True, deadline):
                node.recycle_connections()
            await resolve_errors(node, calls, deadline)
        except BaseException:
            fail_calls(calls, ABANDONED)
            raise
        if type(reply := calls[-1].reply) is ErrorValue and reply.error_class is not ConflictError:
            connection.is_reusable = False  # if EXEC was refused, the keys may still be watched
            self._report_error(reply)

    async def _route_calls(self, calls: Sequence[Call[Any]], deadline: float) -> Node:
        """Return the one node that serves both `calls` and the watched keys."""
        return (await self._topology.route([*calls, self._watch_call], True, deadline))[0][0]

    def _report_error(self, error: ErrorValue) -> None:
        if self._node is not None and error.is_transient:
            self._topology.handle_error(self._node, self._watch_call, error)


def _get_transaction_pool(node: Node) -> Pool:
    return node.get_pool(PoolType.TRANSACTION, Access.ADVANCED)
