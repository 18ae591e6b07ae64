"""Cluster diagnostics."""

from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.admin.parsing import (
    decode_strings,
    make_records_parser,
    parse_fields,
    parse_info,
)
from keyrail.commands.admin.records import ClusterNode, InfoValue, Shard, ShardNode
from keyrail.commands.base.command import Command, build_scoped_command
from keyrail.commands.base.key import AnyKey, get_key_name
from keyrail.commands.base.scope import Scope


def cluster_info() -> Command[dict[str, InfoValue]]:
    """Return the cluster's state and counters, as reported by one node."""
    return Command(COMMAND_SPECS["CLUSTER INFO"], (), parse_info)


def cluster_myid() -> Command[str]:
    """Return the ID of the node that receives the command."""
    return Command(COMMAND_SPECS["CLUSTER MYID"], (), decode_strings)


def cluster_nodes() -> Command[list[ClusterNode]]:
    """Return every node, with its flags and slots."""
    return Command(COMMAND_SPECS["CLUSTER NODES"], (), _parse_nodes)


def _parse_nodes(reply: bytes) -> list[ClusterNode]:
    nodes = []
    for line in decode_strings(reply).splitlines():
        node_id, address, flags, primary, _, _, _, link_state, *slots = line.split()
        # An entry that starts with "[" describes a migration, not an assigned slot.
        slot_ranges = (slot_range.split("-") for slot_range in slots if slot_range[0] != "[")
        nodes.append(
            ClusterNode(
                node_id,
                address.partition("@")[0],
                flags.split(","),
                None if primary == "-" else primary,
                link_state == "connected",
                [range(int(bounds[0]), int(bounds[-1]) + 1) for bounds in slot_ranges],
            )
        )
    return nodes


def cluster_shards() -> Command[list[Shard]]:
    """Return the slots and nodes of each shard."""
    return Command(
        COMMAND_SPECS["CLUSTER SHARDS"],
        (),
        lambda reply: list(map(_parse_shard, map(parse_fields, reply))),
    )


def _parse_shard(shard: dict[str, Any]) -> Shard:
    slot_ranges = zip(shard["slots"][::2], shard["slots"][1::2], strict=True)
    slots = [range(first_slot, last_slot + 1) for first_slot, last_slot in slot_ranges]
    return Shard(slots, make_records_parser(ShardNode)(shard["nodes"]))


def cluster_keyslot(key: AnyKey) -> Command[int]:
    """Return the hash slot of `key`, including its namespace."""
    encoded_name = get_key_name(key).encode(errors="surrogateescape")

    def bind_scope(scope: Scope) -> Command[int]:
        return Command(
            COMMAND_SPECS["CLUSTER KEYSLOT"], (scope.prefix.encode() + encoded_name,), int
        )

    return build_scoped_command(COMMAND_SPECS["CLUSTER KEYSLOT"], bind_scope)


def cluster_countkeysinslot(slot: int) -> Command[int]:
    """Return the number of keys in `slot` on the node that receives the command."""
    return Command(COMMAND_SPECS["CLUSTER COUNTKEYSINSLOT"], (slot,), int)
