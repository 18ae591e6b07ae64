"""Fetch one page of a SCAN over a cluster. `scan_cursor` explains how moving slots are covered."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from zlib import crc32

from keyrail.errors import ConfigError, ConnectionFailed, Outcome
from keyrail.transport.call import Call, build_internal_call
from keyrail.transport.connection.node import Node
from keyrail.transport.connection.probe import get_run_id_checksum
from keyrail.transport.error_value import ErrorValue, TransportError
from keyrail.transport.topology.cluster.nodes import (
    ClusterNodeEntry,
    get_entry_from_slot_map,
    get_myself_entry,
    parse_myself_entry,
)
from keyrail.transport.topology.cluster.scan_cursor import ClusterScanCursor, get_lowest_slot
from keyrail.transport.topology.cluster.view import ClusterView

R = TypeVar("R")

_SLOT_OWNER_MISMATCH = ErrorValue(
    ConnectionFailed,
    Outcome.NOT_RUN,
    "the nodes report different owners for a slot",
    is_transient=True,
)


class ClusterScanStep:
    """One attempt to fetch a page. Its methods raise TransportError."""

    def __init__(
        self,
        cluster: ClusterView,
        send_to_node: Callable[[Node, list[Call[Any]]], Awaitable[None]],
        deadline: float,
    ) -> None:
        self._cluster = cluster
        self._send_to_node = send_to_node
        self._deadline = deadline

    async def fetch_page(
        self, encoded_cursor: int, build_call: Callable[[int], Call[tuple[int, R]]]
    ) -> tuple[int, R]:
        """Return the next cursor and a page. `build_call` makes the SCAN for a node's cursor."""
        cursor = ClusterScanCursor.decode(encoded_cursor)
        node = await self._find_pass_node(cursor)
        if node is None:
            node, cursor = await self._begin_pass(cursor.unscanned_slots)
        (node_cursor, page), entry = await self._send_scan(node, build_call(cursor.node_cursor))
        run_id_checksum = await get_run_id_checksum(node, self._deadline)
        cursor.update_slots(entry)
        has_restarted = cursor.node_cursor and run_id_checksum != cursor.run_id_checksum
        if has_restarted or not cursor.can_make_progress:
            cursor = ClusterScanCursor(unscanned_slots=cursor.unscanned_slots)
        elif node_cursor:
            cursor.node_cursor, cursor.run_id_checksum = node_cursor, run_id_checksum
        else:
            cursor = await self._finish_pass(cursor, node)
        return cursor.encode(), page

    async def _send_scan(self, node: Node, call: Call[R]) -> tuple[R, ClusterNodeEntry]:
        """Return the result of `call`, and the node's own CLUSTER NODES entry right after it."""
        nodes_call = build_internal_call("CLUSTER NODES")
        if self._cluster.can_list_nodes:
            call.follow_up_calls = (nodes_call,)
        await self._send_to_node(node, [call])
        for reply in (call.reply, nodes_call.reply):
            if type(reply) is ErrorValue and reply.is_transient:
                raise TransportError(reply)
        result = call.result()
        if call.follow_up_calls:
            return result, parse_myself_entry(nodes_call.reply, node.address)
        return result, await self._query_own_entry(node)

    async def _find_pass_node(self, cursor: ClusterScanCursor) -> Node | None:
        """Return the node that `cursor` is scanning, or None if it is unset or not a primary."""
        for node in await self._cluster.get_primaries(self._deadline):
            if _hash_address(node.name) == cursor.address_checksum:
                return node
        if cursor.importing_slots:  # a node that imports its first slot is not in the slot map
            owner = self._cluster.get_slot_owner(get_lowest_slot(cursor.importing_slots))
            for entry in await self._query_node_table(owner):
                if _hash_address(str(entry.address)) == cursor.address_checksum:
                    return self._cluster.get_node(entry.address)
        return None

    async def _begin_pass(self, unscanned_slots: int) -> tuple[Node, ClusterScanCursor]:
        node = self._cluster.get_slot_owner(get_lowest_slot(unscanned_slots))
        if not (stable_slots := unscanned_slots & (await self._query_own_entry(node)).slots):
            raise TransportError(_SLOT_OWNER_MISMATCH)
        return node, ClusterScanCursor(
            _hash_address(node.name), unscanned_slots=unscanned_slots, stable_slots=stable_slots
        )

    async def _finish_pass(self, cursor: ClusterScanCursor, node: Node) -> ClusterScanCursor:
        """Mark the pass's slots as scanned in `cursor`. Begin a pass over a migration target."""
        unscanned_slots = cursor.unscanned_slots & ~(cursor.stable_slots | cursor.importing_slots)
        if not cursor.migrating_slots:
            return ClusterScanCursor(unscanned_slots=unscanned_slots)
        source = get_myself_entry(table := await self._query_node_table(node))
        for target in table:
            if migrating_slots := cursor.migrating_slots & source.get_migrating_slots(target.id):
                target_table = await self._query_node_table(self._cluster.get_node(target.address))
                target_entry = get_myself_entry(target_table)
                source_slots = sum(entry.slots for entry in target_table if entry.id == source.id)
                # A migration that the target has not begun, or has aborted, has moved no key.
                unscanned_slots &= ~(migrating_slots & source_slots & ~target_entry.importing_slots)
                if importing_slots := migrating_slots & unscanned_slots:
                    return ClusterScanCursor(
                        _hash_address(str(target.address)),
                        unscanned_slots=unscanned_slots,
                        stable_slots=unscanned_slots & target_entry.slots,
                        importing_slots=importing_slots,
                    )
        return ClusterScanCursor(unscanned_slots=unscanned_slots)

    async def _query_own_entry(self, node: Node) -> ClusterNodeEntry:
        """Return the entry of `node` itself, from CLUSTER SLOTS if CLUSTER NODES is forbidden."""
        if self._cluster.can_list_nodes is not False:
            try:
                entry = get_myself_entry(await self._query_node_table(node))
                self._cluster.can_list_nodes = True
                return entry
            except TransportError as error:
                if error.value.error_class is not ConfigError:
                    raise
                self._cluster.can_list_nodes = False
        return await get_entry_from_slot_map(node, self._deadline)

    async def _query_node_table(self, node: Node) -> list[ClusterNodeEntry]:
        return await self._cluster.query_node_table(node, self._deadline)


def _hash_address(address: str) -> int:
    return crc32(address.encode())
