"""The interface between executors and write confirmation, which `replication` implements."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from keyrail.catalog import COMMAND_SPECS
from keyrail.errors import Outcome
from keyrail.protocol.info import parse_info_fields, parse_replica_fields
from keyrail.transport.call import Call
from keyrail.transport.error_value import ErrorValue

_EXEC = COMMAND_SPECS["EXEC"]


class WaitRequest(NamedTuple):
    """The calls that follow a group of writes on its connection, to confirm them."""

    calls: list[Call[Any]]
    """WAIT, optionally preceded by a marker message and followed by INFO."""
    wait_call: Call[Any]
    required_count: int
    replication_id_line: bytes
    """The `master_replid` line that INFO must still contain.

    Valkey Cluster leaves a WAIT blocked when it demotes the node. If the node is promoted again,
    it answers that WAIT for a replication history that does not include the writes.
    """
    required_offset: int
    """The replication offset that the replicas must have reached, or 0."""
    wait_deadline: float
    """WAIT is repeated until this time."""
    write_offset: int = 0
    """The primary's offset in the first INFO after the writes, once WAIT has been repeated."""

    @property
    def info_reply(self) -> bytes:
        reply = self.calls[-1].reply
        return reply if type(reply) is bytes else b""

    @property
    def is_lagging(self) -> bool:
        """Whether INFO shows fewer than `required_count` replicas at `required_offset`."""
        if not (self.required_offset and self.info_reply):
            return False
        return self._count_replicas_at(self.required_offset) < self.required_count

    def get_confirmed_count(self) -> int | None:
        """Return how many replicas have the writes, or None if WAIT failed."""
        if type(confirmed_count := self.wait_call.reply) is not int:
            return None
        if confirmed_count < self.required_count and self.write_offset:
            return max(confirmed_count, self._count_replicas_at(self.write_offset))
        return confirmed_count

    def _count_replicas_at(self, offset: int) -> int:
        replicas = parse_replica_fields(parse_info_fields(self.info_reply))
        return sum(int(replica["offset"]) >= offset for replica in replicas)


class ExclusiveConnection(Protocol):
    """The subset of the `Connection` interface that a `WriteConfirmer` uses."""

    is_reusable: bool

    async def exchange(self, calls: Sequence[Call[Any]], deadline: float) -> None: ...


class WriteConfirmer(Protocol):
    """Confirms that the replicas of one primary have received its writes."""

    async def wait_until_ready(self, deadline: float) -> None:
        """Wait until `deadline` for a current replica count.

        Raises TransportError if writes must not be sent.
        """

    async def require_support(self, deadline: float) -> None:
        """Raise TransportError if the node can never confirm a write, as when it forbids WAIT.

        Writes that skip confirmation check this too. They are cache fills, and an entry must not
        be stored where its invalidation would be refused.
        """

    def invalidate(self) -> None:
        """Count the replicas again before the next write."""

    async def exchange(
        self, connection: ExclusiveConnection, calls: Sequence[Call[Any]], deadline: float
    ) -> None:
        """Send `calls` on `connection`, and confirm them if any of them needs confirmation.

        A multiplexer cannot wait on its connection, so it uses the four methods below instead.
        """

    def get_precondition_error(self) -> ErrorValue | None:
        """Return the error for a write that is about to be sent, or None if it may be sent."""

    def build_wait_request(self, calls: Iterable[Call[Any]], deadline: float) -> WaitRequest:
        """Return the request to send directly after the writes `calls`."""

    def build_wait_retry(self, request: WaitRequest) -> WaitRequest | None:
        """Return the next request if the WAIT of `request` timed out and there is time left."""

    def get_confirmation_error(self, request: WaitRequest) -> ErrorValue | None:
        """Return the error for the writes before the answered `request`, or None if confirmed."""


def mark_unconfirmed(call: Call[Any], reply: object, error: ErrorValue) -> object:
    """Return `error` in place of `reply`, unless `reply` shows that `call` wrote nothing."""
    if not may_have_written(call, reply):
        return reply
    call.save_reply(reply)
    return error


def may_have_written(call: Call[Any], reply: object) -> bool:
    """Return whether `reply` shows that `call` ran. False for a blocking call that timed out."""
    if type(reply) is ErrorValue:
        return reply.outcome is Outcome.RAN
    return reply is not None or not (call.block_seconds or call.spec is _EXEC)
