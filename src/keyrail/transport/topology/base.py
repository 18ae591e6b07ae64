"""The base class of topologies, which select the node for each call."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from keyrail.protocol.info import parse_info_fields
from keyrail.transport.call import Call, build_internal_call
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import ErrorValue
from keyrail.transport.replication.info import parse_replica_entries
from keyrail.transport.runtime import Runtime
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.url import Address

R = TypeVar("R")
Route = tuple[Node, Sequence[Call[Any]]]


class Split(NamedTuple):
    """Calls in which each multi-slot read is replaced by one call for each slot."""

    calls: Sequence[Call[Any]]
    merge_replies: Callable[[], None]


class Topology(ABC):
    """The nodes, for one runtime. Methods that wait raise TransportError, always `not_run`."""

    def __init__(self, settings: ConnectionSettings, runtime: Runtime) -> None:
        self.settings = settings
        self.runtime = runtime

    @abstractmethod
    def get_nodes(self) -> list[Node]:
        """Return every node that may have connections, except replicas that serve reads."""

    @abstractmethod
    def get_known_node(self, call: Call[Any]) -> Node | None:
        """Return the node for `call`, or None if finding it would require I/O."""

    @abstractmethod
    async def get_primaries(self, deadline: float) -> list[Node]:
        """Return the nodes that together hold every key."""

    @abstractmethod
    def handle_error(self, node: Node, call: Call[Any], error_value: ErrorValue) -> None:
        """Update the topology after `call` failed on `node`, before it is retried."""

    async def route(self, calls: Sequence[Call[Any]], atomic: bool, deadline: float) -> list[Route]:
        """Group `calls` by node, keeping their order. A call that is left out has its error set.

        `atomic` calls stay together, and always have a route unless this raises.
        """
        return [((await self.get_primaries(deadline))[0], calls)]

    async def list_replicas(
        self, primary: Node, primary_info: dict[str, str], deadline: float
    ) -> list[Address]:
        """Return the replicas that may serve reads for `primary`, whose INFO is `primary_info`."""
        return list(parse_replica_entries(primary_info))

    async def list_all_replicas(
        self, primaries: list[Node], deadline: float
    ) -> list[Address] | None:
        """Return all replicas of `primaries`, even failed ones, or None if the query is refused."""
        (reply,) = await primaries[0].query([build_internal_call("INFO", "replication")], deadline)
        return list(parse_replica_entries(fields)) if (fields := parse_info_fields(reply)) else None

    def get_current_node(self, call: Call[Any]) -> Node | None:
        """Return `get_known_node(call)`, or None if a failover could have gone unnoticed."""
        return self.get_known_node(call)

    async def get_current_nodes(self, deadline: float) -> list[Node]:
        """Return the nodes whose replies are authoritative. It never raises TransportError."""
        return self.get_nodes()

    async def scan_page(
        self,
        cursor: int,
        build_call: Callable[[int], Call[tuple[int, R]]],
        send_to_node: Callable[[Node, list[Call[Any]]], Awaitable[None]],
        deadline: float,
    ) -> tuple[int, R]:
        """Return the next cursor and the SCAN page at `cursor`, without retrying.

        See `Router.scan_cluster`.
        """
        raise NotImplementedError("scan_page requires a Cluster topology")

    def request_refresh(self) -> None:
        """Check in the background whether the primaries have changed."""
        return

    def get_all_nodes(self) -> list[Node]:
        """Return `get_nodes()`, plus the replicas that serve reads for them."""
        return [
            node for parent in self.get_nodes() for node in (parent, *parent.replica_nodes.values())
        ]

    def split_calls(self, calls: Sequence[Call[Any]]) -> Split | None:
        """Return a `Split` of the reads in `calls` that span nodes, or None if there are none."""
        return None

    def get_ordering_keys(self, call: Call[Any]) -> Iterable[Hashable]:
        """Return the keys that order `call`: two calls of a batch that share one run in order."""
        return (None,)

    def close(self) -> None:
        for node in self.get_all_nodes():
            node.close()

    def abort(self) -> None:
        for node in self.get_all_nodes():
            node.abort()
        self.runtime.cancel_background_tasks()


TopologyFactory = Callable[[ConnectionSettings, Runtime], Topology]
