"""Find the hash slots of a call."""

from collections.abc import Sequence
from typing import Any

from keyrail.protocol.hash_slots import get_key_slot
from keyrail.transport.call import Call

_SHARDED = "SHARDED_PUBSUB"


def get_routing_keys(call: Call[Any]) -> Sequence[Any]:
    """Return the keys, or the sharded channels, that determine the slots of `call`."""
    spec, args = call.spec, call.args
    if index := spec.keys.single_index:
        return (args[index],)
    names = spec.channels if spec.capability == _SHARDED else spec.keys
    return [args[index] for index in names.find_indexes(args)]


def get_call_slots(call: Call[Any]) -> set[int]:
    return set(map(get_key_slot, get_routing_keys(call)))
