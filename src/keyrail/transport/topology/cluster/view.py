"""The interface of `ClusterTopology` that its scan and its replica counting depend on."""

from typing import Protocol

from keyrail.transport.connection.node import Node
from keyrail.transport.runtime import Runtime
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.topology.cluster.nodes import ClusterNodeEntry
from keyrail.transport.url import Address


class ClusterView(Protocol):
    """The cluster's slot owners and node table. Methods raise TransportError on failure."""

    settings: ConnectionSettings
    runtime: Runtime
    can_list_nodes: bool | None

    def get_node(self, address: Address) -> Node: ...

    def get_slot_owner(self, slot: int) -> Node: ...

    async def get_primaries(self, deadline: float) -> list[Node]: ...

    async def query_node_table(self, node: Node, deadline: float) -> list[ClusterNodeEntry]: ...
