"""Parse CLUSTER SLOTS and redirects.

Both name a node by the cluster's preferred endpoint type: its IP address, its host name, or
nothing, which means the host that the client connected to. "?" is a host name that was never
announced.
"""

from typing import Any, Literal, NamedTuple

from keyrail.errors import ConfigError, Outcome
from keyrail.transport.call import build_internal_call
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import ErrorValue, TransportError
from keyrail.transport.url import Address

EndpointType = Literal["ip", "hostname", "unknown-endpoint"]

UNKNOWN_HOST = "?"


class SlotRange(NamedTuple):
    slots: range
    primary: Address
    endpoint_type: EndpointType
    replicas: list[Address]


async def query_slot_ranges(node: Node, deadline: float) -> list[SlotRange]:
    """Return the slot ranges and their nodes, as `node` reports them. Raises TransportError."""
    (reply,) = await node.query([build_internal_call("CLUSTER SLOTS")], deadline)
    if type(reply) is ErrorValue:
        if reply.code == "NOPERM":
            reason = (
                "the ACL account has no permission to run CLUSTER SLOTS, which routing requires"
            )
        else:
            reason = f"{node.name} is not part of a cluster: use redis://"
        raise TransportError(ErrorValue(ConfigError, Outcome.NOT_RUN, reason))
    slot_ranges = (
        SlotRange(
            range(first_slot, last_slot + 1),
            *_parse_endpoint(entry, node.address),
            replicas=[_parse_endpoint(replica, node.address)[0] for replica in replica_entries],
        )
        for first_slot, last_slot, entry, *replica_entries in reply
    )
    return [
        slot_range
        for slot_range in slot_ranges
        if slot_range.primary.port and slot_range.primary.host != UNKNOWN_HOST
    ]


def _parse_endpoint(entry: list[Any], source_address: Address) -> tuple[Address, EndpointType]:
    preferred_endpoint, port, metadata = entry[0], entry[1], entry[3] if len(entry) > 3 else {}
    if type(metadata) is list:
        metadata = dict(zip(metadata[::2], metadata[1::2], strict=True))
    host, ip = (
        (preferred_endpoint or b"").decode(),
        metadata.get(b"ip"),
    )  # listed unless it is preferred
    endpoint_type: EndpointType = "ip" if ip is None else "hostname" if host else "unknown-endpoint"
    if host == UNKNOWN_HOST and ip:
        host = ip.decode()
    return Address(host or source_address.host, port), endpoint_type


def parse_redirect(error_value: ErrorValue, sender: Address) -> tuple[int, Address]:
    """Return the slot and address in `error_value`, a MOVED or ASK error from `sender`."""
    _, slot, endpoint = error_value.reason.split()
    host, _, port = endpoint.rpartition(":")
    return int(slot), Address(host.strip("[]") or sender.host, int(port))
