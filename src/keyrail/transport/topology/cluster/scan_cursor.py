"""The cursor of a SCAN over a cluster whose slots may move during the scan.

The scan is a series of passes, each over one node. A pass completes only the slots that the node
held in full at every page, and the scan continues until all slots are complete. So a slot that
moves is scanned again on its new node.

A migration may stay unfinished indefinitely. Its keys move in one direction, so its slot is
completed by a pass over the source followed by a pass over the target.

A set of slots is an integer with one bit for each slot.
"""

from contextlib import suppress
from functools import lru_cache, reduce
from operator import xor
from typing import Annotated, Self
from zlib import crc32

import msgspec

from keyrail.protocol.hash_slots import SLOT_COUNT
from keyrail.transport.topology.cluster.nodes import ClusterNodeEntry

_Boundaries = tuple[Annotated[int, msgspec.Meta(ge=0, le=SLOT_COUNT)], ...]
_Packed = tuple[int, int, int, _Boundaries, _Boundaries, _Boundaries, _Boundaries]
_CHECKSUM_RANGE = 1 << 32


class ClusterScanCursor(msgspec.Struct):
    address_checksum: int = 0
    """A checksum of the address of this pass's node, so a forged cursor cannot name another host.
    """
    run_id_checksum: int = 0
    """Identifies the server process that returned `node_cursor`."""
    node_cursor: int = 0
    unscanned_slots: int = (1 << SLOT_COUNT) - 1
    stable_slots: int = 0
    """Unscanned slots that this node has held in full at every page of the pass."""
    migrating_slots: int = 0
    """Slots that this node still owns, but whose keys have begun to migrate away."""
    importing_slots: int = 0
    """Slots that were migrating from the previous pass's node to this one."""

    @property
    def can_make_progress(self) -> bool:
        """Whether finishing this pass could complete any slot."""
        return bool(self.stable_slots | self.migrating_slots | self.importing_slots)

    def update_slots(self, entry: ClusterNodeEntry) -> None:
        """Update the slot sets from the node's own `entry`, read right after a page."""
        migrating_slots = entry.get_migrating_slots()
        stable_slots = entry.slots & ~migrating_slots
        self.migrating_slots = (self.migrating_slots | self.stable_slots) & migrating_slots
        self.stable_slots &= stable_slots
        self.importing_slots &= stable_slots | entry.importing_slots

    def encode(self) -> int:
        """Return the cursor as an integer with a checksum, or 0 if the scan is complete."""
        if not self.unscanned_slots:
            return 0
        slot_sets = map(
            _to_boundaries,
            (self.unscanned_slots, self.stable_slots, self.migrating_slots, self.importing_slots),
        )
        packed_cursor = msgspec.msgpack.encode(
            [self.address_checksum, self.run_id_checksum, self.node_cursor, *slot_sets]
        )
        return int.from_bytes(packed_cursor) * _CHECKSUM_RANGE + crc32(packed_cursor)

    @classmethod
    def decode(cls, cursor: int) -> Self:
        """Decode `cursor`. A number that `encode` did not produce restarts the scan."""
        number, checksum = divmod(cursor, _CHECKSUM_RANGE)
        packed_cursor = number.to_bytes((number.bit_length() + 7) // 8)
        if crc32(packed_cursor) == checksum:
            with suppress(msgspec.DecodeError):
                address_checksum, run_id_checksum, node_cursor, *slot_sets = msgspec.msgpack.decode(
                    packed_cursor, type=_Packed
                )
                return cls(
                    address_checksum,
                    run_id_checksum,
                    node_cursor,
                    *map(_from_boundaries, slot_sets),
                )
        return cls()


def get_lowest_slot(slots: int) -> int:
    return (slots & -slots).bit_length() - 1


@lru_cache(maxsize=16)  # the sets seldom change from page to page
def _to_boundaries(slots: int) -> _Boundaries:
    """Return the indexes at which each range of `slots` begins and ends."""
    boundaries, changes = [], slots ^ (slots << 1)
    while changes:
        boundaries.append(get_lowest_slot(changes))
        changes &= changes - 1
    return tuple(boundaries)


@lru_cache(maxsize=16)
def _from_boundaries(boundaries: _Boundaries) -> int:
    return reduce(xor, [(1 << boundary) - 1 for boundary in boundaries], 0)
