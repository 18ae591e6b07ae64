"""A shard's replica count just after a takeover, a state too brief to test on real nodes."""

import pytest

from keyrail.transport.error_value import TransportError
from keyrail.transport.replication.info import AttachedReplicas
from keyrail.transport.replication.replica_count import RequiredReplicaCount
from keyrail.transport.runtime import run_sync
from keyrail.transport.topology.cluster.nodes import ClusterNodeEntry
from keyrail.transport.topology.cluster.replica_status import ShardStatusProvider

pytestmark = pytest.mark.topologies


class StaleReplicaStatusProvider(ShardStatusProvider):
    """The primary and the voters still list the replica under this primary."""

    replica_state = "unsynced"

    async def _query_node_table(self):
        return [
            ClusterNodeEntry(
                "a", None, frozenset({"myself", "master"}), "-", True, ["0-16383"], []
            ),
            ClusterNodeEntry("b", None, frozenset({"slave"}), "a", True, [], []),
        ]

    async def _get_states(self, replicas):
        return {"b": self.replica_state}

    async def _verify_primary(self, primary, table):
        return True


def test_writes_are_blocked_when_an_uncounted_replica_is_promoted():
    provider = StaleReplicaStatusProvider(cluster=None, primary=None)
    replica_count = RequiredReplicaCount(provider)
    run_sync(replica_count.update_status(AttachedReplicas(0, 0)))
    assert replica_count.value == 0
    provider.replica_state = "primary"
    with pytest.raises(TransportError) as error_info:
        run_sync(replica_count.update_status(AttachedReplicas(0, 0)))
    assert error_info.value.value.outcome == "not_run"
