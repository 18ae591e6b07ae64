"""Route calls by hash slot, and follow slots as they move.

Each MOVED corrects the slot map at once, and any failure triggers a background refresh. ASK does
not change the map: it stays in the call's `reply`, where the next routing finds it. Every refresh
also queries some of the URL's addresses, since a deployment's DNS name outlives its nodes.
"""

import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from msgspec.structs import replace

from keyrail.errors import ConnectionFailed, CrossSlotError, Outcome
from keyrail.protocol.hash_slots import SLOT_COUNT, get_key_slot
from keyrail.transport.call import Call
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import NOT_SENT, ErrorValue, TransportError
from keyrail.transport.refresher import STABLE_TTL_SECONDS, query_nodes
from keyrail.transport.replication.write_confirmer import ReplicaWriteConfirmer
from keyrail.transport.runtime import Runtime
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.topology.base import R, Route, Split
from keyrail.transport.topology.cluster import slot_map, splitting
from keyrail.transport.topology.cluster.nodes import ClusterNodeEntry, query_node_table
from keyrail.transport.topology.cluster.replica_status import ShardStatusProvider
from keyrail.transport.topology.cluster.scan import ClusterScanStep
from keyrail.transport.topology.cluster.slots import get_call_slots, get_routing_keys
from keyrail.transport.topology.dynamic import DynamicTopology
from keyrail.transport.url import Address

_SAMPLE_SIZE = 2  # known primaries, and as many seeds, for each refresh
_CROSS_SLOT = ErrorValue(
    CrossSlotError,
    Outcome.NOT_RUN,
    "the keys are in different slots of the cluster: give them one {tag}, or send them separately",
)
_SLOT_NOT_SERVED = ErrorValue(
    ConnectionFailed, Outcome.NOT_RUN, "no node serves the slot", is_transient=True
)
_random = random.SystemRandom()  # does not disturb the application's seeded generator


class ClusterTopology(DynamicTopology):
    def __init__(self, settings: ConnectionSettings, runtime: Runtime) -> None:
        super().__init__(settings, runtime)
        self.can_list_nodes: bool | None = None
        """Whether the account may run CLUSTER NODES. None until a scan has tried it."""
        self._owners: list[Node | None] = [None] * SLOT_COUNT
        self._primaries: list[Node] = []
        self._has_full_coverage = False
        self._endpoint_type: slot_map.EndpointType = "ip"
        self._default_node: Node | None = None
        """The node for calls that have no key."""

    def get_known_node(self, call: Call[Any]) -> Node | None:
        if type(call) is splitting.SlotCall:
            return self._owners[call.slot]
        if index := call.spec.keys.single_index:
            return self._owners[get_key_slot(call.args[index])]
        slots = map(get_key_slot, get_routing_keys(call))
        first_slot = next(slots, None)
        return (
            self._owners[first_slot]
            if first_slot is not None and all(map(first_slot.__eq__, slots))
            else None
        )

    async def get_primaries(self, deadline: float) -> list[Node]:
        self._require_open()
        await self.refresher.wait_until_current(deadline)
        if not self._has_full_coverage:
            self.refresher.invalidate()
            raise TransportError(_SLOT_NOT_SERVED)
        return self._primaries

    def get_slot_owner(self, slot: int) -> Node:
        """Return the primary that serves `slot`. Raises TransportError if there is none."""
        return self._require_node(self._owners[slot])

    async def query_node_table(self, node: Node, deadline: float) -> list[ClusterNodeEntry]:
        """Return the CLUSTER NODES entries of `node`. Raises TransportError."""
        return await query_node_table(node, self._endpoint_type, deadline)

    async def list_replicas(
        self, primary: Node, primary_info: dict[str, str], deadline: float
    ) -> list[Address]:
        slot_ranges = await slot_map.query_slot_ranges(primary, deadline)
        return next(
            (
                slot_range.replicas
                for slot_range in slot_ranges
                if slot_range.primary == primary.address
            ),
            [],
        )

    async def list_all_replicas(
        self, primaries: list[Node], deadline: float
    ) -> list[Address] | None:
        query = partial(self.query_node_table, deadline=deadline)
        tables = (await query_nodes(self.runtime, primaries, query, 1, deadline)).results
        return [entry.address for entry in tables[0] if not entry.slot_ranges] if tables else None

    async def scan_page(
        self,
        cursor: int,
        build_call: Callable[[int], Call[tuple[int, R]]],
        send_to_node: Callable[[Node, list[Call[Any]]], Awaitable[None]],
        deadline: float,
    ) -> tuple[int, R]:
        try:
            return await ClusterScanStep(self, send_to_node, deadline).fetch_page(
                cursor, build_call
            )
        except TransportError:
            self.refresher.invalidate()
            raise

    async def route(self, calls: Sequence[Call[Any]], atomic: bool, deadline: float) -> list[Route]:
        self._require_open()
        if atomic and len(slots := set[int]().union(*map(get_call_slots, calls))) > 1:
            raise TransportError(_CROSS_SLOT)
        if not self._primaries:
            await self.refresher.wait_until_current(deadline)
        if atomic:
            return [(self._select_node(calls[0], slots), calls)]
        routes: defaultdict[Node, list[Call[Any]]] = defaultdict(list)
        for call in calls:
            node = self.get_known_node(call) if call.reply is NOT_SENT else None
            try:
                routes[node or self._select_node(call, get_call_slots(call))].append(call)
            except TransportError as error:
                call.reply, call.address = error.value, str(self.settings.target)
        return list(routes.items())

    def split_calls(self, calls: Sequence[Call[Any]]) -> Split | None:
        return splitting.split_calls(calls, self.settings.max_reply_bytes)

    def get_ordering_keys(self, call: Call[Any]) -> Iterable[Hashable]:
        return get_routing_keys(call)

    def handle_error(self, node: Node, call: Call[Any], error_value: ErrorValue) -> None:
        if error_value.is_redirect:
            slot, address = slot_map.parse_redirect(error_value, node.address)
            if address.host == slot_map.UNKNOWN_HOST:  # only a refresh can locate it
                call.reply = replace(error_value, reason=f"MOVED {slot} {address}")
            elif error_value.code == "ASK":  # routing needs the host, and does not know the sender
                call.reply = replace(error_value, reason=f"ASK {slot} {address}")
                return
            else:
                self._owners[slot] = self.get_node(address)
        elif error_value.code in ("NOSCRIPT", "TRYAGAIN"):
            return
        elif node is self._default_node:
            self._default_node = _random.choice(self._primaries)
        super().handle_error(node, call, error_value)

    def _select_node(self, call: Call[Any], slots: set[int]) -> Node:
        if len(slots) > 1:
            raise TransportError(_CROSS_SLOT)
        if call.has_ask_redirect:
            return self.get_node(
                slot_map.parse_redirect(call.reply, self.settings.target.addresses[0])[1]
            )
        if slots:
            node = self._owners[slots.pop()]
        elif not call.spec.has_patterns and (
            channels := call.spec.channels.find_indexes(call.args)
        ):
            # Any node would do, but PUBLISH counts only the subscribers of its own.
            node = self._owners[get_key_slot(call.args[channels[0]])] or self._default_node
        else:
            node = self._default_node
        return self._require_node(node)

    def _require_node(self, node: Node | None) -> Node:
        if node is None:
            self.request_refresh()
            raise TransportError(_SLOT_NOT_SERVED)
        return node

    def _create_node(self, address: Address) -> Node:
        node = Node(address, self.settings, self.runtime)
        if self.settings.confirm_writes:
            node.write_confirmer = ReplicaWriteConfirmer(node, ShardStatusProvider(self, node))
        return node

    async def _refresh_state(self) -> float:
        seeds = list(self.settings.target.addresses)
        if primary_addresses := [node.address for node in self._primaries]:
            seeds = _sample_addresses(primary_addresses) + _sample_addresses(seeds)
        deadline = monotonic() + self.settings.timeout
        nodes = [self.get_node(address) for address in dict.fromkeys(seeds)]
        query = partial(slot_map.query_slot_ranges, deadline=deadline)
        slot_maps, error_value = await query_nodes(self.runtime, nodes, query, 1, deadline)
        if not slot_maps:
            raise TransportError(error_value)
        _random.shuffle(slot_maps)  # the first to reply may be partitioned from the rest
        self._apply_slot_map(max(slot_maps, key=_count_slots))
        return STABLE_TTL_SECONDS / 2

    def _apply_slot_map(self, slot_ranges: list[slot_map.SlotRange]) -> None:
        nodes = {
            slot_range.primary: self.get_node(slot_range.primary) for slot_range in slot_ranges
        }
        if not nodes:
            raise TransportError(_SLOT_NOT_SERVED)
        owners: list[Node | None] = [None] * SLOT_COUNT
        for slots, primary, *_ in slot_ranges:
            owners[slots.start : slots.stop] = [nodes[primary]] * len(slots)
        self._owners, self._primaries = owners, list(nodes.values())
        self._has_full_coverage, self._endpoint_type = (
            _count_slots(slot_ranges) == SLOT_COUNT,
            slot_ranges[0].endpoint_type,
        )
        if self._default_node not in self._primaries:
            self._default_node = _random.choice(self._primaries)
        self._retain_nodes(nodes)


def _sample_addresses(addresses: list[Address]) -> list[Address]:
    return _random.sample(addresses, min(_SAMPLE_SIZE, len(addresses)))


def _count_slots(slot_ranges: list[slot_map.SlotRange]) -> int:
    return sum(len(slot_range.slots) for slot_range in slot_ranges)
