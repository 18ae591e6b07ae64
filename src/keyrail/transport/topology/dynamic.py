"""The base of Sentinel and Cluster: a changing set of nodes, refreshed in the background."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any

from keyrail.transport.call import Call
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import CLOSED, ErrorValue, TransportError
from keyrail.transport.refresher import BackgroundRefresher
from keyrail.transport.runtime import Runtime
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.topology.base import Topology
from keyrail.transport.url import Address


class DynamicTopology(Topology):
    def __init__(self, settings: ConnectionSettings, runtime: Runtime) -> None:
        super().__init__(settings, runtime)
        self.refresher = BackgroundRefresher(runtime, self._refresh_state)
        self.closed = False
        self._nodes: dict[Address, Node] = {}

    @abstractmethod
    async def _refresh_state(self) -> float:
        """Find the primaries, and return the result's TTL. See `BackgroundRefresher`."""

    @abstractmethod
    def _create_node(self, address: Address) -> Node: ...

    def get_nodes(self) -> list[Node]:
        return list(self._nodes.values())

    def get_node(self, address: Address) -> Node:
        node = self._nodes.get(address) or self._nodes.setdefault(
            address, self._create_node(address)
        )
        if self.closed:
            node.close()
        return node

    def handle_error(self, node: Node, call: Call[Any], error_value: ErrorValue) -> None:
        # The replica count is not invalidated: writes wait for it, so failures would multiply.
        self.request_refresh()

    def request_refresh(self) -> None:
        self.refresher.invalidate()
        self.refresher.refresh_if_due()

    def close(self) -> None:
        self.closed = True
        super().close()

    def abort(self) -> None:
        self.closed = True
        super().abort()

    def _require_open(self) -> None:
        if self.closed:
            raise TransportError(CLOSED)

    def _retain_nodes(self, addresses: Collection[Address]) -> None:
        for address, node in list(self._nodes.items()):
            if address not in addresses and not node.is_in_use:
                self._remove_node(address)

    def _remove_node(self, address: Address) -> None:
        if (node := self._nodes.pop(address, None)) is not None:
            node.retire()
