"""Report the status of the replicas of one cluster primary.

CLUSTER NODES lists the replicas whether or not they are attached, which the primary's INFO does
not. When some are missing, they are queried directly, because a promoted replica is the first node
to know of its promotion.

A hung replica may resume and win an election. That is harmless if there is also a responsive
replica, since the highest offset is elected. Without one, the hung replica counts until the cluster
flags it as failed.
"""

from functools import partial
from time import monotonic
from typing import Literal

from keyrail.errors import ConfigError, DeadlineExceeded, Outcome
from keyrail.protocol.info import parse_info_fields
from keyrail.transport.call import build_internal_call
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import CONFIRMATION_OPT_OUT_HINT, ErrorValue, TransportError
from keyrail.transport.refresher import query_nodes
from keyrail.transport.replication.info import AttachedReplicas
from keyrail.transport.replication.replica_count import (
    ReplicaStatus,
    make_unverified_status,
    make_write_blocked_error,
)
from keyrail.transport.topology.cluster.nodes import ClusterNodeEntry, get_myself_entry
from keyrail.transport.topology.cluster.view import ClusterView

_ReplicaState = Literal["primary", "synced", "unsynced", "unreachable", "timed_out"]

_MAX_STRAGGLER_SECONDS = 0.25  # for the other replicas, once one has answered


class ShardStatusProvider:
    """The `ReplicaStatusProvider` for one primary of a cluster."""

    def __init__(self, cluster: ClusterView, primary: Node) -> None:
        self._cluster = cluster
        self._primary = primary
        self._all_live_count = 0
        """The number of replicas if all of them were live at the latest refresh, otherwise 0."""

    async def __call__(self, attached_replicas: AttachedReplicas) -> ReplicaStatus:
        if (
            attached_replicas.live_count == self._all_live_count > 0
            and not attached_replicas.syncing
        ):
            # CLUSTER NODES is slow in a large cluster.
            return make_unverified_status(
                attached_replicas.live_count, attached_replicas.live_count
            )
        table = await self._query_node_table()
        primary = get_myself_entry(table)
        replicas = [entry for entry in table if entry.primary_id == primary.id]
        promotable_replicas = [entry for entry in replicas if "nofailover" not in entry.flags]
        self._all_live_count = (
            attached_replicas.live_count
            if promotable_replicas and attached_replicas.live_count == len(replicas)
            else 0
        )
        candidates = [replica for replica in replicas if not replica.flags & {"fail", "noaddr"}]
        states = (
            {}
            if self._all_live_count or not promotable_replicas
            else await self._get_states(candidates)
        )
        if "primary" in states.values():  # the other primaries may not have heard of it yet
            raise TransportError(
                make_write_blocked_error("one of the primary's replicas has been promoted")
            )
        synced_count = (
            _count_required_replicas(attached_replicas, candidates, states)
            if promotable_replicas
            else 0
        )
        # A former primary attaches before it is listed.
        if has_unlisted_replica := attached_replicas.online_count > len(replicas):
            synced_count = attached_replicas.online_count
        return ReplicaStatus(
            synced_count,
            max_count=(len(replicas) if promotable_replicas else 0) + has_unlisted_replica,
            is_unstable=bool(promotable_replicas) and synced_count < len(replicas),
            replica_claims_primary=False,
            verify_primary=partial(self._verify_primary, primary, table),
        )

    async def _query_node_table(self) -> list[ClusterNodeEntry]:
        try:
            return await self._cluster.query_node_table(self._primary, self._get_deadline())
        except TransportError as error:
            if error.value.error_class is not ConfigError:
                raise
            reason = (
                f"{error.value.reason}, which lists the replicas: "
                f"allow it or, {CONFIRMATION_OPT_OUT_HINT}"
            )
            raise TransportError(ErrorValue(ConfigError, Outcome.NOT_RUN, reason)) from None

    async def _get_states(self, replicas: list[ClusterNodeEntry]) -> dict[str, _ReplicaState]:
        """Query `replicas`, and return their states by node ID."""
        deadline = self._get_deadline()
        node_ids = dict(
            zip(self._get_nodes(replicas), (entry.id for entry in replicas), strict=True)
        )
        states: dict[str, _ReplicaState] = {replica.id: "timed_out" for replica in replicas}

        async def query_state(node: Node) -> None:
            try:
                (info,) = await node.query([build_internal_call("INFO", "replication")], deadline)
            except TransportError as error:
                if error.value.error_class is not DeadlineExceeded:
                    states[node_ids[node]] = "unreachable"
                raise
            fields = parse_info_fields(info)
            if fields.get("role") == "master":
                states[node_ids[node]] = "primary"
            else:
                is_linked = fields.get("master_link_status", "up") == "up"
                states[node_ids[node]] = "synced" if is_linked else "unsynced"

        nodes, runtime = list(node_ids), self._cluster.runtime
        await query_nodes(runtime, nodes, query_state, len(nodes), deadline, _MAX_STRAGGLER_SECONDS)
        return dict(states)  # late answers must not change it

    async def _verify_primary(
        self, primary: ClusterNodeEntry, table: list[ClusterNodeEntry]
    ) -> bool:
        """Return whether a majority of the primaries, which vote on failovers, list `primary`."""
        deadline = self._get_deadline()

        async def query_vote(voter: Node) -> bool:
            voter_table = await self._cluster.query_node_table(voter, deadline)
            return any(
                entry.id == primary.id and entry.slot_ranges and entry.is_healthy
                for entry in voter_table
            )

        voters = self._get_nodes(
            [entry for entry in table if entry.slot_ranges and entry is not primary]
        )
        quorum = (len(voters) + 1) // 2
        votes = (
            await query_nodes(self._cluster.runtime, voters, query_vote, quorum, deadline)
        ).results
        return votes.count(True) >= quorum

    def _get_nodes(self, entries: list[ClusterNodeEntry]) -> list[Node]:
        return [self._cluster.get_node(entry.address) for entry in entries]

    def _get_deadline(self) -> float:
        return monotonic() + self._cluster.settings.timeout / 4


def _count_required_replicas(
    attached_replicas: AttachedReplicas,
    replicas: list[ClusterNodeEntry],
    states: dict[str, _ReplicaState],
) -> int:
    """Return how many of `replicas`, which are not flagged as failed, must confirm a write."""
    # A stalled replica may believe that its link is up.
    linked_count = list(states.values()).count("synced") - len(attached_replicas.stalled)
    responsive_count = max(attached_replicas.live_count, linked_count)
    promotable_states = [
        states.get(entry.id) for entry in replicas if "nofailover" not in entry.flags
    ]
    # WAIT does not say who answered, so replicas that cannot be promoted must answer too.
    if responsive_count > len(replicas) - len(promotable_states):
        return responsive_count
    # A replica that is resynchronizing may time out too, unless it is one of those that answered.
    silent_syncing_count = max(
        0, len(attached_replicas.syncing) - list(states.values()).count("unsynced")
    )
    has_hung_replica = promotable_states.count("timed_out") > silent_syncing_count or (
        bool(attached_replicas.stalled)
        and not {"synced", "unreachable"}.isdisjoint(promotable_states)
    )
    return responsive_count + has_hung_replica
