"""Parsing of the node addresses in redirects, CLUSTER SLOTS and CLUSTER NODES."""

import pytest

from keyrail.transport.error_replies import classify_error
from keyrail.transport.topology.cluster import nodes, slot_map
from keyrail.transport.url import Address

pytestmark = pytest.mark.topologies

REPLYING_NODE = Address("seed", 1)


@pytest.mark.parametrize(
    ("endpoint", "host"),
    [("10.0.0.1", "10.0.0.1"), ("n.example", "n.example"), ("", "seed"), ("fd00::1", "fd00::1")],
)
@pytest.mark.parametrize("code", ["MOVED", "ASK"])
def test_redirect_is_parsed_to_slot_and_address(code, endpoint, host):
    error = classify_error(f"{code} 7 {endpoint}:6380")
    assert error.is_redirect
    assert slot_map.parse_redirect(error, REPLYING_NODE) == (7, Address(host, 6380))


@pytest.mark.parametrize(
    ("preferred", "metadata", "host"),
    [
        (b"fd00::1", {b"hostname": b"n.example"}, "fd00::1"),
        (b"n.example", {b"ip": b"fd00::1"}, "n.example"),
        (b"n.example", [b"ip", b"fd00::1"], "n.example"),
        (None, {b"ip": b"fd00::1", b"hostname": b"n.example"}, "seed"),
    ],
)
def test_cluster_nodes_and_cluster_slots_give_the_same_address(preferred, metadata, host):
    address, endpoint_type = slot_map._parse_endpoint(
        [preferred, 6380, b"id", metadata], REPLYING_NODE
    )
    line = "id fd00::1:6380@16380,n.example myself,master - 0 0 1 connected 0-2 4 [4->-x] [9-<-y]"
    node = nodes._parse_entry(line.split(), REPLYING_NODE, endpoint_type)
    assert address == node.address == Address(host, 6380)
    assert (node.slots, node.get_migrating_slots("x"), node.importing_slots) == (
        0b10111,
        1 << 4,
        1 << 9,
    )
