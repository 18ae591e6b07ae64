"""Compute the `numreplicas` argument of WAIT.

A primary cannot distinguish a replica failure from a failover: both disconnect its replicas. The
count therefore increases as soon as any node reports a synced replica, and decreases only after a
majority of the sentinels or cluster primaries confirms that this node is still the primary. An
outdated count is then too high, which fails the write with `Unconfirmed`. A count that is too low
could lose an acknowledged write.

While the count omits a known replica, that confirmation must be renewed periodically, and a new
client needs it too: the replica may have been promoted without this client noticing.
"""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NamedTuple

from keyrail.errors import Outcome, Unconfirmed
from keyrail.transport.error_value import ErrorValue, TransportError
from keyrail.transport.refresher import STABLE_TTL_SECONDS
from keyrail.transport.replication.info import AttachedReplicas

_NO_MAJORITY = ", and no quorum of the other nodes confirms that this node is the primary"


def make_write_blocked_error(reason: str) -> ErrorValue:
    """Return the error for a write that is not sent because it could not be confirmed."""
    reason = f"the write was not sent: {reason}"
    return ErrorValue(Unconfirmed, Outcome.NOT_RUN, reason, is_transient=True)


class ReplicaStatus(NamedTuple):
    """A primary's replicas, as the other nodes report them."""

    synced_count: int
    max_count: int
    """How many would be synced if every replica were healthy."""
    is_unstable: bool
    """Whether another replica may soon become synced."""
    replica_claims_primary: bool
    verify_primary: Callable[[], Awaitable[bool]]
    """Returns whether a majority of the nodes that decide a failover still names this primary."""


ReplicaStatusProvider = Callable[[AttachedReplicas], Awaitable[ReplicaStatus]]
"""Takes the primary's own list of replicas. Raises TransportError if writes must not be sent."""


def make_unverified_status(synced_count: int, max_count: int) -> ReplicaStatus:
    """Return a status that no other node has contributed to, so it cannot lower the count."""

    async def verify_primary() -> bool:
        return False

    return ReplicaStatus(synced_count, max_count, False, False, verify_primary)


class RequiredReplicaCount:
    """`value` is the number of replicas that must confirm a write."""

    def __init__(self, status_provider: ReplicaStatusProvider | None) -> None:
        self.value = 0
        self._status_provider = status_provider
        self._accepted_count = self._max_count = 0
        self._verified_until = 0.0

    async def update_status(self, attached_replicas: AttachedReplicas) -> ReplicaStatus:
        """Recompute `value`. Raise TransportError if fewer replicas than that are online."""
        if self._status_provider:
            status = await self._status_provider(attached_replicas)
        else:  # no other node can verify a standalone primary, so it needs at least one replica
            self._accepted_count, status = (
                0,
                make_unverified_status(attached_replicas.online_count, 1),
            )
        synced_count, self._max_count = status.synced_count, status.max_count
        min_count = self._accepted_count
        if monotonic() >= self._verified_until:
            min_count = max(min_count, status.max_count)
        was_replica_promoted = status.replica_claims_primary and synced_count < self._accepted_count
        if synced_count >= min_count:
            self.value = self._accepted_count = synced_count
        elif not was_replica_promoted and await status.verify_primary():
            self.value = self._accepted_count = synced_count
            self._verified_until = monotonic() + STABLE_TTL_SECONDS
        else:
            self.value = min_count
        if attached_replicas.online_count < self.value:
            reason = (
                f"only {attached_replicas.online_count} of {self.value} replicas could confirm it"
            )
            if self._status_provider and self.value > synced_count:
                reason += _NO_MAJORITY
            raise TransportError(make_write_blocked_error(reason))
        return status

    def require_all_replicas(self) -> None:
        """Raise `value` to its maximum when no update is possible: a replica may have returned."""
        self.value = max(self.value, self._max_count)
