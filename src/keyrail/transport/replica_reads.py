"""`read_from="replica"`: try a replica for half of the timeout, then the primary."""

from collections.abc import Sequence
from functools import lru_cache
from time import monotonic
from typing import Any

from keyrail.catalog import Access, CommandSpec
from keyrail.errors import ConnectionFailed, Outcome, ReplyTooLarge
from keyrail.transport.call import Call, fail_calls
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import NOT_SENT, ErrorValue
from keyrail.transport.retry import execute_with_retry
from keyrail.transport.topology.base import Route, Topology
from keyrail.transport.topology.replica_set import ReplicaSet

# A cursor is valid on one server only, and TOUCH is sent for its effect on the primary's eviction.
# Each server builds its own index, and `search.ensure` waits for the primary's.
_PRIMARY_ONLY_COMMANDS = frozenset(
    {"HSCAN", "SSCAN", "ZSCAN", "BF.SCANDUMP", "FT.AGGREGATE", "TOUCH", "FT.INFO"}
)
_NO_REPLICA = ErrorValue(ConnectionFailed, Outcome.NOT_RUN, "no replica could serve the read")


def is_replica_read(call: Call[Any]) -> bool:
    return not call.block_seconds and _is_replica_command(call.spec)


@lru_cache(maxsize=1024)
def _is_replica_command(spec: CommandSpec) -> bool:
    return (
        "readonly" in spec.flags
        and not spec.is_write
        and bool(spec.keys)
        and spec.access is not Access.ADMIN
        and spec.name not in _PRIMARY_ONLY_COMMANDS
    )


async def read_with_fallback(
    topology: Topology, calls: Sequence[Call[Any]], deadline: float
) -> None:
    """Set the `reply` of every call, from a replica if one can serve it, else from the primary."""
    split = topology.split_calls(calls)
    calls = split.calls if split else calls
    await _read_from_replicas(topology, calls, (monotonic() + deadline) / 2)
    if failed_calls := [call for call in calls if _needs_fallback(call.reply)]:
        fail_calls(failed_calls, NOT_SENT)
        await execute_with_retry(topology, failed_calls, False, deadline)
    if split:
        split.merge_replies()


async def _read_from_replicas(
    topology: Topology, calls: Sequence[Call[Any]], deadline: float
) -> None:
    first_attempt: list[Route] | None = None
    # The fast path of `Router.send_call`, for one read whose node and executor are known.
    if len(calls) == 1 and (primary := topology.get_known_node(call := calls[0])):
        replica = primary.replica_set and primary.replica_set.select()
        if replica and (executor := replica.executor_cache[call.confirm].get(call.spec)):
            call.address = replica.name
            await executor.exchange(calls, deadline)
            if type(call.reply) is not ErrorValue:
                return
            first_attempt = [(replica, calls)]
        elif replica:
            await execute_with_retry(
                _ReplicaTopology(topology), calls, False, deadline, pinned_node=replica
            )
            return
    await execute_with_retry(_ReplicaTopology(topology), calls, False, deadline, first_attempt)


def _needs_fallback(reply: object) -> bool:
    return type(reply) is ErrorValue and reply.error_class is not ReplyTooLarge


class _ReplicaTopology(Topology):
    """Routes each call to a replica of the primary that `topology` would choose."""

    def __init__(self, topology: Topology) -> None:
        super().__init__(topology.settings, topology.runtime)
        self._topology = topology

    def get_nodes(self) -> list[Node]:
        return self._topology.get_nodes()

    def get_known_node(self, call: Call[Any]) -> Node | None:
        return None

    async def get_primaries(self, deadline: float) -> list[Node]:
        return await self._topology.get_primaries(deadline)

    async def route(self, calls: Sequence[Call[Any]], atomic: bool, deadline: float) -> list[Route]:
        routes: list[Route] = []
        for primary, group in await self._topology.route(calls, atomic, deadline):
            replica_set = primary.replica_set = primary.replica_set or ReplicaSet(
                primary, self._topology
            )
            await replica_set.wait_until_current(deadline)
            if replica := replica_set.select():
                routes.append((replica, group))
            else:
                fail_calls(group, _NO_REPLICA)
        return routes

    def handle_error(self, node: Node, call: Call[Any], error_value: ErrorValue) -> None:
        if error_value.code != "NOSCRIPT":  # that call is sent again with the script's source
            call.reply = _NO_REPLICA
            for primary in self.get_nodes():
                if primary.replica_set:
                    primary.replica_set.exclude(node)
