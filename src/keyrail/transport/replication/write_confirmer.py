"""Confirm the writes to one primary with WAIT.

WAIT asks for the most recently computed `RequiredReplicaCount`, which a background refresh keeps
current. That count can be too low only when a replica has just attached. So while a replica is
missing, INFO is sent along with the writes, and any change in the primary's list of replicas forces
a new count before the next write.

A write that could not be confirmed is not sent at all, so that its outcome stays `not_run`.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

from keyrail.catalog import Access
from keyrail.errors import Outcome, Unconfirmed, UnsupportedError
from keyrail.protocol.info import parse_info_fields
from keyrail.transport.call import Call, build_internal_call, fail_calls
from keyrail.transport.confirmation import (
    ExclusiveConnection,
    WaitRequest,
    mark_unconfirmed,
    may_have_written,
)
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import (
    CONFIRMATION_OPT_OUT_HINT,
    NOT_PRIMARY,
    ErrorValue,
    TransportError,
)
from keyrail.transport.refresher import (
    STABLE_TTL_SECONDS,
    UNSTABLE_TTL_SECONDS,
    BackgroundRefresher,
)
from keyrail.transport.replication.info import AttachedReplicas, parse_attached_replicas
from keyrail.transport.replication.replica_count import (
    ReplicaStatusProvider,
    RequiredReplicaCount,
    make_write_blocked_error,
)
from keyrail.transport.replication.wait_request import WaitRequestBuilder, get_primary_offset

_INFO_INTERVAL_SECONDS = 0.005
_INITIAL_POLL_SECONDS = 0.0002
_MAX_POLL_SECONDS = 0.05


def _make_unconfirmed_error(detail: str) -> ErrorValue:
    return ErrorValue(Unconfirmed, Outcome.UNKNOWN, f"a failover may undo this write: {detail}")


_COUNT_EXPIRED = make_write_blocked_error("the replicas are being counted")
_WAIT_NOT_SENT = _make_unconfirmed_error("the connection was lost before WAIT could be sent")


class ReplicaWriteConfirmer:
    """The `WriteConfirmer` of the primary `node`. A standalone server has no `status_provider`."""

    def __init__(self, node: Node, status_provider: ReplicaStatusProvider | None = None) -> None:
        self._node = node
        self._required_count = RequiredReplicaCount(status_provider)
        self._refresher = BackgroundRefresher(node.runtime, self._refresh_count)
        self._attached: AttachedReplicas | None = None
        """The primary's own list at the latest refresh, or None if it refuses INFO."""
        self._next_info_time = inf
        self._next_ack_request_time = 0.0
        self._is_supported = False
        self._builder = WaitRequestBuilder(is_cluster=node.settings.target.topology == "cluster")
        self.invalidate = self._refresher.invalidate
        self.wait_until_ready = self._refresher.wait_until_current

    async def require_support(self, deadline: float) -> None:
        if not self._is_supported:
            try:
                await self.wait_until_ready(deadline)
            except TransportError:
                if not self._is_supported:
                    raise

    def get_precondition_error(self) -> ErrorValue | None:
        return self._refresher.error if self._refresher.refresh_if_due() else _COUNT_EXPIRED

    def build_wait_request(
        self, calls: Iterable[Call[Any]], deadline: float, required_offset: int = 0
    ) -> WaitRequest:
        if with_info := (now := monotonic()) >= self._next_info_time:
            self._next_info_time = now + _INFO_INTERVAL_SECONDS
        return self._builder.build_request(
            calls, self._required_count.value, deadline, required_offset, with_info
        )

    def build_wait_retry(self, request: WaitRequest) -> WaitRequest | None:
        confirmed_count = request.get_confirmed_count()
        if confirmed_count is None or confirmed_count >= request.required_count:
            return None
        if self._node.retired or monotonic() >= request.wait_deadline:
            return None
        self._refresher.start_refresh()
        return self._rebuild_request(request)

    def get_confirmation_error(self, request: WaitRequest) -> ErrorValue | None:
        info = self._next_info_time < inf and request.info_reply
        if info and parse_attached_replicas(parse_info_fields(info)) != self._attached:
            self.invalidate()
        was_replaced = self._node.retired and not request.required_count
        reason = NOT_PRIMARY.reason if was_replaced else self._builder.get_failure_reason(request)
        if reason is None:
            return None
        self.invalidate()
        return _make_unconfirmed_error(reason)

    async def exchange(
        self, connection: ExclusiveConnection, calls: Sequence[Call[Any]], deadline: float
    ) -> None:
        if not [call for call in calls if call.needs_confirmation]:
            await connection.exchange(calls, deadline)
        elif error := self.get_precondition_error():
            fail_calls(calls, error)
        elif [call for call in calls if call.block_seconds]:
            offset_query = self._builder.build_offset_query()
            await connection.exchange([*calls, *offset_query], deadline)
            if not connection.is_reusable:
                _fail_writes(calls, _WAIT_NOT_SENT)
            elif any(may_have_written(call, call.reply) for call in calls):
                offset = get_primary_offset(offset_query)
                _fail_writes(calls, await self._confirm_blocking_calls(connection, calls, offset))
        else:
            request = self.build_wait_request(calls, deadline)
            await connection.exchange([*calls, *request.calls], deadline)
            while connection.is_reusable and (retry := self.build_wait_retry(request)):
                request = retry
                await connection.exchange(request.calls, deadline)
            _fail_writes(calls, self.get_confirmation_error(request))

    def _rebuild_request(self, request: WaitRequest) -> WaitRequest:
        # A lower count applies even if it has expired, since it is newer than the writes.
        replica_count = self._required_count.value
        if not self._refresher.has_result:
            replica_count = max(replica_count, request.required_count)
        return self._builder.build_retry(request, replica_count)

    async def _confirm_blocking_calls(
        self, connection: ExclusiveConnection, calls: Sequence[Call[Any]], required_offset: int
    ) -> ErrorValue | None:
        """Confirm `calls` after their replies, since the count may change while they block."""
        runtime, deadline = self._node.runtime, monotonic() + self._node.settings.timeout
        try:
            await self.wait_until_ready(deadline)
        except TransportError:
            self._required_count.require_all_replicas()
        poll_delay = _INITIAL_POLL_SECONDS
        request = self.build_wait_request(calls, deadline, required_offset)
        while True:
            await connection.exchange(request.calls, deadline)
            if connection.is_reusable and (retry := self.build_wait_retry(request)):
                request = retry
                continue
            if not request.is_lagging or (now := monotonic()) + poll_delay >= request.wait_deadline:
                return self.get_confirmation_error(request)
            if now >= self._next_ack_request_time:
                self._next_ack_request_time = now + _MAX_POLL_SECONDS
                with suppress(RuntimeError):  # out of threads, or the interpreter is exiting
                    runtime.spawn(self._request_acknowledgements)
            await runtime.sleep(poll_delay)
            poll_delay = min(2 * poll_delay, _MAX_POLL_SECONDS)
            self._refresher.refresh_if_due()
            request = self._rebuild_request(request)

    async def _request_acknowledgements(self) -> None:
        """Send a blocking WAIT, so that replicas report their offsets immediately."""
        with suppress(TransportError):
            deadline = monotonic() + _MAX_POLL_SECONDS * 10
            await self._node.query([build_internal_call("WAIT", 2**30, 1)], deadline)
            self._next_ack_request_time = 0.0

    async def _refresh_count(self) -> float:
        try:
            status = await self._required_count.update_status(await self._query_attached_replicas())
        except TransportError as error:
            if error.value.error_class is Unconfirmed:  # only replicas are missing
                self._is_supported = True
            elif not error.value.is_transient:
                self._is_supported = False
                self._node.executor_cache[False].clear()  # it bypasses `require_support`
            raise
        self._is_supported = True
        expects_replica = status.is_unstable or not self._required_count.value
        self._next_info_time = 0.0 if self._attached is not None and expects_replica else inf
        return UNSTABLE_TTL_SECONDS if status.is_unstable else STABLE_TTL_SECONDS

    async def _query_attached_replicas(self) -> AttachedReplicas:
        """Return the attached replicas, after checking that every data account may run WAIT."""
        node = self._node
        deadline = monotonic() + node.settings.timeout
        for access in node.settings.providers.keys() - {Access.ORDINARY, Access.ADMIN}:
            _parse_online_count(
                *await node.query([build_internal_call("WAIT", 0, 1)], deadline, access)
            )
        calls = [build_internal_call("WAIT", 0, 1), build_internal_call("INFO", "replication")]
        wait_reply, info_reply = await node.query(calls, deadline)
        online_count, fields = _parse_online_count(wait_reply), parse_info_fields(info_reply)
        self._attached = parse_attached_replicas(fields)
        self._builder.update_from_info(fields)
        return self._attached or AttachedReplicas(online_count, online_count)


def _fail_writes(calls: Sequence[Call[Any]], error: ErrorValue | None) -> None:
    """If `error` is not None, set it as the reply of each of `calls` that may have written."""
    if error is not None:
        for call in calls:
            call.reply = mark_unconfirmed(call, call.reply, error)


def _parse_online_count(reply: object) -> int:
    """Return the online replica count in `reply`, from WAIT on a connection without writes."""
    if type(reply) is int:
        return reply
    if type(reply) is ErrorValue and reply.code and "replica instances" in reply.reason:
        raise TransportError(NOT_PRIMARY)
    reason = (
        "the server rejects WAIT, so writes cannot be confirmed: "
        f"allow it or, {CONFIRMATION_OPT_OUT_HINT}"
    )
    raise TransportError(ErrorValue(UnsupportedError, Outcome.NOT_RUN, reason))
