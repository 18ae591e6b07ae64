"""The topology of a single server, or of a proxy."""

from collections.abc import Callable
from typing import Any

from keyrail.errors import ConfigError, Outcome
from keyrail.transport.call import Call
from keyrail.transport.confirmation import WriteConfirmer
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import NOT_PRIMARY, ErrorValue
from keyrail.transport.runtime import Runtime
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.topology.base import Topology

_SERVER_IS_CLUSTER_NODE = ErrorValue(
    ConfigError, Outcome.NOT_RUN, "this server is one node of a cluster: use redis+cluster://"
)


class StandaloneTopology(Topology):
    def __init__(
        self,
        settings: ConnectionSettings,
        runtime: Runtime,
        create_write_confirmer: Callable[[Node], WriteConfirmer] | None = None,
    ) -> None:
        super().__init__(settings, runtime)
        self._node = Node(settings.target.addresses[0], settings, runtime)
        if create_write_confirmer is not None:
            self._node.write_confirmer = create_write_confirmer(self._node)

    def get_nodes(self) -> list[Node]:
        return [self._node]

    def get_known_node(self, call: Call[Any]) -> Node | None:
        return self._node

    async def get_primaries(self, deadline: float) -> list[Node]:
        return [self._node]

    def handle_error(self, node: Node, call: Call[Any], error_value: ErrorValue) -> None:
        if error_value.is_redirect:
            call.reply = _SERVER_IS_CLUSTER_NODE
        elif error_value.code in ("READONLY", "MASTERDOWN") or error_value is NOT_PRIMARY:
            # The host name may now resolve to a new primary, which only a new connection reaches.
            node.recycle_connections()
