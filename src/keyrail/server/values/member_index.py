"""Indexes that add scan cursors and random sampling to a dict, which supports neither.

A container builds an index of its members when it is first scanned or sampled, and then reports
every addition and removal to it. Cursors need no server-side state, and indexes are never stored.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import filterfalse
from zlib import crc32

from sortedcontainers import SortedKeyList

from keyrail.server.values.allocation import SORTED_LIST_OVERHEAD

_POSITION_BITS = 32
_GENERATION_BITS = 20  # JavaScript clients read cursors as doubles
_MIN_GENERATION = 2  # so that every cursor of a ListIndex is above those of a ChecksumIndex
_TOMBSTONE_OVERHEAD = 160
_MAX_GARBAGE_PER_MEMBER = 32
_random = random.Random()  # not the global generator, which the application may have seeded


class MemberIndex(ABC):
    __slots__ = ()

    @abstractmethod
    def __init__(self, members: Iterable[bytes]) -> None: ...

    @abstractmethod
    def add(self, member: bytes) -> None:
        """Record the addition of `member`, which must not already be in the container."""

    @abstractmethod
    def remove(self, member: bytes) -> None:
        """Record the removal of `member`, which must have been in the container."""

    @abstractmethod
    def get_page(self, cursor: int, count: int) -> tuple[int, list[bytes]]:
        """Return the next cursor and approximately `count` members, starting at `cursor`.

        The next cursor is 0 when the scan is complete.
        """

    @abstractmethod
    def choose_member(self) -> bytes:
        """Return a uniformly random member. The container must not be empty."""

    @abstractmethod
    def sample_members(self, count: int) -> list[bytes]:
        """Return up to `count` distinct random members."""

    @abstractmethod
    def estimate_size(self) -> int:
        """Return the approximate memory usage of the index, in bytes."""


class ListIndex(MemberIndex):
    """Members in insertion order. Cheaper to build and to update than `ChecksumIndex`.

    A removed member stays in the list, with a tombstone, until there is enough garbage to amortize
    an order-preserving compaction. Members therefore move only toward the front, so a cursor that
    moves from back to front skips none of them. A cursor also encodes the generation of its index.
    A cursor from another generation restarts from the back, which can repeat members but never
    skips one.
    """

    __slots__ = ("_garbage_size", "_generation", "_members", "_reinserted", "_tombstones")

    def __init__(self, members: Iterable[bytes]) -> None:
        self._members = list(members)
        self._tombstones: set[bytes] = set()
        # The container's bytes objects, which replace the list's at compaction.
        self._reinserted: dict[bytes, bytes] = {}
        self._garbage_size = 0
        self._generation = _random.randrange(_MIN_GENERATION, 1 << _GENERATION_BITS)

    def add(self, member: bytes) -> None:
        if member in self._tombstones:
            self._tombstones.remove(member)
            self._reinserted[member] = member
        else:
            self._members.append(member)

    def remove(self, member: bytes) -> None:
        self._tombstones.add(member)
        self._reinserted.pop(member, None)
        self._garbage_size += _TOMBSTONE_OVERHEAD + 2 * len(member)  # the list has its own copy
        if self._garbage_size > _MAX_GARBAGE_PER_MEMBER * len(self._members):
            self._compact_members()

    def is_own_cursor(self, cursor: int) -> bool:
        return cursor >> _POSITION_BITS == self._generation

    def get_page(self, cursor: int, count: int) -> tuple[int, list[bytes]]:
        end = cursor % (1 << _POSITION_BITS)
        if not self.is_own_cursor(cursor) or end > len(self._members):
            end = len(self._members)
        start = max(end - count, 0)
        next_cursor = self._generation << _POSITION_BITS | start if start else 0
        return next_cursor, self._filter_live_members(self._members[start:end])

    def choose_member(self) -> bytes:
        while (member := _random.choice(self._members)) in self._tombstones:
            pass
        return member

    def sample_members(self, count: int) -> list[bytes]:
        live_count = len(self._members) - len(self._tombstones)
        if count * 3 > live_count:
            return _random.sample(self._filter_live_members(self._members), min(count, live_count))
        sampled_members: dict[bytes, None] = {}
        while len(sampled_members) < count:
            sampled_members[self.choose_member()] = None
        return list(sampled_members)

    def estimate_size(self) -> int:
        return 400 + self._members.__sizeof__() + self._garbage_size

    def _compact_members(self) -> None:
        members = self._filter_live_members(self._members)
        if self._reinserted:
            members = list(map(self._reinserted.get, members, members))
        self._members, self._tombstones, self._reinserted = members, set(), {}
        self._garbage_size = 0

    def _filter_live_members(self, members: list[bytes]) -> list[bytes]:
        return list(filterfalse(self._tombstones.__contains__, members))


class ChecksumIndex(MemberIndex):
    """Members in CRC-32 order, for collections that can be unloaded or replaced during a scan.

    A cursor is the lowest checksum that has not been returned yet. It is independent of the index
    instance and of the process, so it remains valid after the value is modified or reloaded, and
    after a failover to a standby.
    """

    __slots__ = ("_members",)

    def __init__(self, members: Iterable[bytes]) -> None:
        self._members = SortedKeyList(members, key=crc32)

    def add(self, member: bytes) -> None:
        self._members.add(member)

    def remove(self, member: bytes) -> None:
        self._members.remove(member)

    def get_page(self, cursor: int, count: int) -> tuple[int, list[bytes]]:
        members = self._members
        start = (
            0 if cursor >> _POSITION_BITS >= _MIN_GENERATION else members.bisect_key_left(cursor)
        )
        if start + count >= len(members):
            return 0, members[start:]
        next_cursor = crc32(members[start + count - 1]) + 1
        return next_cursor, members[start : members.bisect_key_left(next_cursor)]

    def choose_member(self) -> bytes:
        return self._members[_random.randrange(len(self._members))]

    def sample_members(self, count: int) -> list[bytes]:
        size = len(self._members)
        return [self._members[index] for index in _random.sample(range(size), min(count, size))]

    def estimate_size(self) -> int:
        return 2 * SORTED_LIST_OVERHEAD + 52 * len(self._members)
