"""Track which of one primary's replicas are current enough to serve reads.

Each refresh reads the primary's replication ID and offset, then each replica's. A replica is
usable if it has that ID and has reached the offset of the previous refresh. Its own link status
is not sufficient: after a partition it stays "up" for `repl-timeout`, a minute by default.
"""

import itertools
from contextlib import suppress
from math import inf
from time import monotonic
from typing import NamedTuple

from keyrail.protocol.info import parse_info_fields
from keyrail.transport.call import build_internal_call
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import TransportError
from keyrail.transport.refresher import (
    STABLE_TTL_SECONDS,
    UNSTABLE_TTL_SECONDS,
    BackgroundRefresher,
    query_nodes,
)
from keyrail.transport.topology.base import Topology

_MAX_CHECKPOINT_AGE_SECONDS = 3.0


class _Checkpoint(NamedTuple):
    """The primary's replication offset, with a timestamp."""

    offset: int
    timestamp: float


class ReplicaSet:
    def __init__(self, primary: Node, topology: Topology) -> None:
        self._primary = primary
        self._topology = topology
        self._refresher = BackgroundRefresher(topology.runtime, self._refresh_replicas)
        self._usable: list[Node] = []
        self._checkpoint = _Checkpoint(0, -inf)
        self._should_await_refresh = True
        """False once a refresh has found no usable replica, so that reads do not wait for more."""
        self._counter = itertools.count()

    def select(self) -> Node | None:
        """Return the next usable replica in rotation. None if there is none or the list expired."""
        if self._refresher.refresh_if_due() and (usable_replicas := self._usable):
            return usable_replicas[next(self._counter) % len(usable_replicas)]
        return None

    async def wait_until_current(self, deadline: float) -> None:
        if self._should_await_refresh:
            with suppress(TransportError):
                await self._refresher.wait_until_current(deadline)

    def exclude(self, replica: Node) -> None:
        """Stop using `replica` until a refresh finds it usable."""
        self._usable = [node for node in self._usable if node is not replica]

    async def _refresh_replicas(self) -> float:
        ttl = STABLE_TTL_SECONDS
        try:
            primary_info = await self._query_replication(self._primary)
            await self._update_nodes(primary_info)
        except TransportError:
            # The replicas that were current are the best source until a failover ends.
            self._topology.request_refresh()
            replies = await self._query_replicas(self._usable)
            self._usable = [node for node, info in replies if info.get("role") != "master"]
        else:
            now = monotonic()
            current_checkpoint = _Checkpoint(int(primary_info.get("master_repl_offset", 0)), now)
            checkpoint, self._checkpoint = self._checkpoint, current_checkpoint
            if now - checkpoint.timestamp > _MAX_CHECKPOINT_AGE_SECONDS:
                # A healthy replica may trail the current offset, so check again soon.
                checkpoint, ttl = current_checkpoint, UNSTABLE_TTL_SECONDS
            replies = await self._query_replicas(list(self._primary.replica_nodes.values()))
            self._usable = [
                node for node, info in replies if _is_current(info, primary_info, checkpoint.offset)
            ]
        self._should_await_refresh = bool(self._usable)
        return ttl

    async def _update_nodes(self, primary_info: dict[str, str]) -> None:
        if primary_info.get("connected_slaves") != str(len(self._usable)):
            addresses = await self._topology.list_replicas(
                self._primary, primary_info, self._get_deadline()
            )
            self._primary.set_replicas(addresses)

    async def _query_replicas(self, nodes: list[Node]) -> list[tuple[Node, dict[str, str]]]:
        async def query_replica(node: Node) -> tuple[Node, dict[str, str]]:
            return node, await self._query_replication(node)

        runtime = self._topology.runtime
        return (await query_nodes(runtime, nodes, query_replica, 1, self._get_deadline())).results

    async def _query_replication(self, node: Node) -> dict[str, str]:
        (reply,) = await node.query(
            [build_internal_call("INFO", "replication")], self._get_deadline()
        )
        return parse_info_fields(reply)

    def _get_deadline(self) -> float:
        return monotonic() + self._topology.settings.timeout / 4


def _is_current(info: dict[str, str], primary_info: dict[str, str], required_offset: int) -> bool:
    if not (info and primary_info):  # INFO is forbidden, so trust the topology's list
        return True
    return (
        primary_info.get("role") == "master"
        and info.get("master_link_status") == "up"
        and info.get("master_replid") == primary_info.get("master_replid")
        and int(info.get("master_repl_offset", 0)) >= required_offset
    )
