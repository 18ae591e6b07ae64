"""Parse the replication section of a primary's INFO."""

from typing import NamedTuple

from keyrail.protocol.info import parse_replica_fields
from keyrail.transport.url import Address

_MAX_LAG_SECONDS = 2  # a replica reports once a second


class AttachedReplicas(NamedTuple):
    """The replicas that are connected to a primary. It does not list disconnected ones."""

    live_count: int
    """The number of replicas that are acknowledging writes."""
    online_count: int
    """The live replicas, plus those that have received a snapshot and may still be loading it."""
    syncing: frozenset[Address] = frozenset()
    stalled: frozenset[Address] = frozenset()
    """The replicas that are connected but have stopped acknowledging."""


def parse_replica_entries(fields: dict[str, str]) -> dict[Address, dict[str, str]]:
    """Return the attributes of each attached replica in a primary's INFO `fields`, by address."""
    entries = parse_replica_fields(fields)
    return {Address(entry["ip"], int(entry["port"])): entry for entry in entries}


def parse_attached_replicas(fields: dict[str, str]) -> AttachedReplicas | None:
    """Summarize the replicas in the INFO `fields`. Return None if that section is missing."""
    if "master_repl_offset" not in fields:
        return None
    replicas = parse_replica_entries(fields)
    syncing_addresses = frozenset(
        address for address, entry in replicas.items() if entry["state"] != "online"
    )
    online_replicas = {
        address: entry for address, entry in replicas.items() if address not in syncing_addresses
    }
    stalled_addresses = frozenset(
        address
        for address, entry in online_replicas.items()
        if int(entry["lag"]) > _MAX_LAG_SECONDS
    )
    offsets = [
        entry["offset"]
        for address, entry in online_replicas.items()
        if address not in stalled_addresses
    ]
    has_writes = fields["master_repl_offset"] != "0"
    live_count = sum(offset != "0" or not has_writes for offset in offsets)
    return AttachedReplicas(live_count, len(offsets), syncing_addresses, stalled_addresses)
