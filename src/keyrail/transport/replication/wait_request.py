"""Build the commands that follow a group of writes, and interpret their replies.

WAIT covers only the last change that its own connection made, and the server does not count a pop
that it served after blocking. So WAIT would succeed at once after such a pop, or after a write that
changed nothing, such as a retried DEL. An empty marker message is therefore published first: it is
replicated, which gives WAIT an offset to wait for.

A cluster does not replicate messages, and an account may forbid them. In those cases INFO follows
WAIT instead, and the replicas' offsets must reach a required offset: that of the pop, or that of
the last writes for which WAIT fell short.

One WAIT blocks for a quarter of a second at most, and is then repeated with the current replica
count. A write with a long timeout therefore stops waiting for a replica that no longer counts.
Before Redis 7.2 each repeat waits for the primary's latest offset, which a lagging replica never
reaches in time. So the replicas' offsets in INFO confirm a repeated WAIT too.
"""

from collections.abc import Iterable
from functools import lru_cache
from time import monotonic
from typing import Any

from keyrail.catalog import Access
from keyrail.protocol.info import parse_info_fields
from keyrail.transport.call import Call, build_internal_call, get_raw_reply
from keyrail.transport.confirmation import WaitRequest
from keyrail.transport.error_value import ErrorValue

# WAIT gets this fraction of the remaining time, so that a short count arrives before the deadline.
_WAIT_TIME_FRACTION = 0.75
_MAX_WAIT_MS = 250

# The data accounts from `keyrail acl` may use this channel. Tracking clients and pattern
# subscribers do not receive messages from the sharded channel of the same name.
_MARKER_CALL = build_internal_call("SPUBLISH", "__redis__:invalidate", "")
_INFO_CALL = build_internal_call("INFO", "replication")


class WaitRequestBuilder:
    """Builds and evaluates the `WaitRequest`s of one primary."""

    def __init__(self, is_cluster: bool) -> None:
        self._uses_marker = not is_cluster
        self._can_use_info = False
        self._replication_id_line = b""
        self._unconfirmed_offset = 0

    def update_from_info(self, fields: dict[str, str]) -> None:
        """Record the primary's replication ID. `fields` is empty if INFO was refused."""
        self._can_use_info = "master_replid" in fields
        if self._can_use_info:
            id_line = f"master_replid:{fields['master_replid']}".encode()
            if id_line != self._replication_id_line:
                self._replication_id_line, self._unconfirmed_offset = id_line, 0

    def build_offset_query(self) -> list[Call[Any]]:
        """Return the calls to send after a blocking call, for `get_primary_offset`."""
        return [_copy_call(_INFO_CALL)] if self._can_use_info else []

    def build_request(
        self,
        writes: Iterable[Call[Any]],
        replica_count: int,
        deadline: float,
        required_offset: int,
        with_info: bool,
    ) -> WaitRequest:
        """Return the request that confirms `writes` on `replica_count` replicas."""
        now = monotonic()
        wait_seconds = (deadline - now) * _WAIT_TIME_FRACTION
        wait_call = _build_wait_call(replica_count, wait_seconds)
        # The admin account has no channels, and its one write always changes something.
        needs_marker = (
            replica_count
            and self._uses_marker
            and any(call.spec.access is not Access.ADMIN for call in writes)
        )
        calls = [_copy_call(_MARKER_CALL), wait_call] if needs_marker else [wait_call]
        if with_info or (
            replica_count and self._can_use_info and (required_offset or not self._uses_marker)
        ):
            calls.append(_copy_call(_INFO_CALL))
        # With no replica the ID is not checked, since it changes when the first one attaches.
        id_line = self._replication_id_line if replica_count else b""
        offset = required_offset or self._unconfirmed_offset
        return WaitRequest(calls, wait_call, replica_count, id_line, offset, now + wait_seconds)

    def build_retry(self, previous_request: WaitRequest, replica_count: int) -> WaitRequest:
        """Return a retry of `previous_request` for `replica_count`, for the same connection."""
        self._check_marker(previous_request)
        wait_call = _build_wait_call(replica_count, previous_request.wait_deadline - monotonic())
        calls = [wait_call, _copy_call(_INFO_CALL)] if self._can_use_info else [wait_call]
        offset = previous_request.write_offset or get_primary_offset(previous_request.calls[-1:])
        return previous_request._replace(
            calls=calls, wait_call=wait_call, required_count=replica_count, write_offset=offset
        )

    def get_failure_reason(self, request: WaitRequest) -> str | None:
        """Return why the answered `request` does not confirm its writes, or None if it does."""
        calls, wait_call, required_count, id_line, required_offset, _, _ = request
        confirmed_count, info = request.get_confirmed_count(), request.info_reply
        self._check_marker(request)
        if confirmed_count is None:
            if type(reply := wait_call.reply) is ErrorValue:
                return reply.to_exception(None, "").reason
            return "WAIT did not return a replica count"
        if info and id_line not in info and not _is_restarted_primary(info, id_line):
            return "the server has been a replica since the write"
        if confirmed_count < required_count:
            if info and not self._uses_marker:
                self._unconfirmed_offset = get_primary_offset(calls[-1:])
            return f"only {confirmed_count} of {required_count} replicas acknowledged it in time"
        if required_offset and request.is_lagging:
            return "the replicas have not reached the write's offset"
        if required_offset and required_offset >= self._unconfirmed_offset:
            self._unconfirmed_offset = 0
        return None

    def _check_marker(self, request: WaitRequest) -> None:
        first_call = request.calls[0]
        if first_call is not request.wait_call and _is_refusal(first_call.reply):
            self._uses_marker = False


def get_primary_offset(info_calls: list[Call[Any]]) -> int:
    """Return `master_repl_offset` from the reply to the first of `info_calls`, or 0."""
    fields = parse_info_fields(info_calls[0].reply) if info_calls else {}
    return int(fields.get("master_repl_offset", 0))


def _is_restarted_primary(info: bytes, previous_id_line: bytes) -> bool:
    """Return whether the new replication ID in `info` results from a restart, not a promotion.

    A restart precedes every write on this connection. It leaves the secondary ID empty or, from a
    snapshot, equal to the previous ID. A promotion sets it to the ID of the node that it followed.
    """
    fields = parse_info_fields(info)
    restart_ids = ("0" * 40, previous_id_line.decode()[-40:])
    return fields.get("role") == "master" and fields.get("master_replid2", "") in restart_ids


def _build_wait_call(replica_count: int, timeout: float) -> Call[Any]:
    timeout_ms = max(1, min(int(timeout * 1000), _MAX_WAIT_MS))  # 0 would block indefinitely
    return _copy_call(_get_wait_template(replica_count, timeout_ms))


@lru_cache(maxsize=64)
def _get_wait_template(replica_count: int, timeout_ms: int) -> Call[Any]:
    return build_internal_call("WAIT", replica_count, timeout_ms)


def _copy_call(template: Call[Any]) -> Call[Any]:
    return Call(template.spec, template.args, template.packet, get_raw_reply)


def _is_refusal(reply: object) -> bool:
    return type(reply) is ErrorValue and reply.code in ("NOPERM", "ERR")
