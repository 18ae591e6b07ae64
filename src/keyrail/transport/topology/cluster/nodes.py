"""Parse CLUSTER NODES. A set of slots is an integer with one bit for each slot."""

from typing import NamedTuple

from keyrail.errors import ConfigError, Outcome
from keyrail.transport.call import build_internal_call
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import ErrorValue, TransportError
from keyrail.transport.topology.cluster.slot_map import EndpointType, query_slot_ranges
from keyrail.transport.url import Address


class ClusterNodeEntry(NamedTuple):
    """One line of CLUSTER NODES."""

    id: str
    address: Address
    flags: frozenset[str]
    primary_id: str
    """The id of the node that it replicates."""
    connected: bool
    slot_ranges: list[str]
    migrations: list[str]
    """Such as "7->-ID" and "8-<-ID". A node lists only its own."""

    @property
    def is_healthy(self) -> bool:
        return self.connected and not self.flags & {"fail", "fail?"}

    @property
    def slots(self) -> int:
        bounds = (item.split("-") for item in self.slot_ranges)
        return sum((2 << int(item[-1])) - (1 << int(item[0])) for item in bounds)

    @property
    def importing_slots(self) -> int:
        return self._get_migration_slots("-<-")

    def get_migrating_slots(self, target_id: str = "") -> int:
        """Return the slots that are migrating to the node `target_id`, by default to any node."""
        return self._get_migration_slots(f"->-{target_id}")

    def _get_migration_slots(self, arrow: str) -> int:
        return sum(1 << int(item.partition("-")[0]) for item in self.migrations if arrow in item)


def get_myself_entry(table: list[ClusterNodeEntry]) -> ClusterNodeEntry:
    return next(item for item in table if "myself" in item.flags)


async def query_node_table(
    node: Node, endpoint_type: EndpointType, deadline: float
) -> list[ClusterNodeEntry]:
    """Return every node that `node` knows, with addresses as in CLUSTER SLOTS.

    Raises TransportError.
    """
    (reply,) = await node.query([build_internal_call("CLUSTER NODES")], deadline)
    if type(reply) is ErrorValue:
        reason = "the ACL account has no permission to run CLUSTER NODES"
        raise TransportError(ErrorValue(ConfigError, Outcome.NOT_RUN, reason))
    return [
        _parse_entry(line.split(), node.address, endpoint_type)
        for line in reply.decode().splitlines()
    ]


def parse_myself_entry(reply: bytes, address: Address) -> ClusterNodeEntry:
    """Parse only the `myself` line of `reply`, which is cheaper in a large cluster."""
    index = reply.index(b" myself")
    line = reply[reply.rfind(b"\n", 0, index) + 1 : reply.index(b"\n", index)]
    return _parse_entry(line.decode().split(), address, "unknown-endpoint")


async def get_entry_from_slot_map(node: Node, deadline: float) -> ClusterNodeEntry:
    """Build the entry of `node` from CLUSTER SLOTS, which omits migrations in progress.

    Raises TransportError.
    """
    own_ranges = [
        slot_range.slots
        for slot_range in await query_slot_ranges(node, deadline)
        if slot_range.primary == node.address
    ]
    ranges = [f"{slots[0]}-{slots[-1]}" for slots in own_ranges]
    return ClusterNodeEntry(
        "", node.address, frozenset(), "-", connected=True, slot_ranges=ranges, migrations=[]
    )


def _parse_entry(
    words: list[str], source_address: Address, endpoint_type: EndpointType
) -> ClusterNodeEntry:
    endpoint, name, *_ = [*words[1].split(","), ""]
    ip, _, port = endpoint.partition("@")[0].rpartition(":")
    host = {"ip": ip, "hostname": name or ip}.get(endpoint_type)
    return ClusterNodeEntry(
        words[0],
        Address(host or source_address.host, int(port)),
        flags=frozenset(words[2].split(",")),
        primary_id=words[3],
        connected=words[7] == "connected",
        slot_ranges=[word for word in words[8:] if word[0] != "["],
        migrations=[word[1:-1] for word in words[8:] if word[0] == "["],
    )
