"""A set: a `MemberTable` whose members have no data.

Stored rows: one row per member, whose ID is the member. `MemberTable` defines the header.
"""

from collections.abc import Iterable, Iterator
from typing import Self

from keyrail.server.protocol.numbers import parse_integer
from keyrail.server.values.table import MemberTable

_MAX_INTSET_ENTRIES = 512


class Set(MemberTable):
    __slots__ = ()
    storage_type = type_name = "set"
    event_class = "s"

    @classmethod
    def from_members(cls, members: Iterable[bytes]) -> Self:
        return cls._from_dict(dict.fromkeys(members, b""))

    def __iter__(self) -> Iterator[bytes]:
        """Iterate over the members, in numeric order for a small set of integers.

        Redis's intset encoding has this order, and applications rely on it.
        """
        members = self.members
        if len(members) <= _MAX_INTSET_ENTRIES and None not in map(parse_integer, members):
            return iter(sorted(members, key=int))
        return iter(members)
