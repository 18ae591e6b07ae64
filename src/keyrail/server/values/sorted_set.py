"""A sorted set: a dict of scores by member, and a sorted list of (score, member) pairs.

Score ranges and lexicographical ranges are first converted to rank ranges, so `get_range` and
`remove_range` handle all three range types.

A small set keeps no sorted list, and sorts its members whenever a command needs their order. Its
dict is packed between commands (see `packing`).

Stored rows: one row per member. Its ID is the member and its number is the score. There is no
header.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Self, TypeAlias

from sortedcontainers import SortedList

from keyrail.server.values.allocation import (
    BYTES_OVERHEAD,
    SORTED_LIST_OVERHEAD,
    STORED_ROW_OVERHEAD,
    get_dict_size,
    is_sparse,
)
from keyrail.server.values.base import Element, MemberCollection
from keyrail.server.values.member_index import MemberIndex
from keyrail.server.values.packing import (
    MAX_PACKED_CONTENT_BYTES,
    MAX_PACKED_MEMBERS,
    estimate_packed_size,
    pack_members,
    unpack_members,
)

ScoredMember: TypeAlias = tuple[float, bytes]

_EMPTY_SIZE = 140
_BYTES_PER_MEMBER = BYTES_OVERHEAD + 106  # a tuple, a float and a list slot


class _SortedCopy(list[ScoredMember]):
    """The members of a small set in order, with the search methods of a `SortedList`."""

    __slots__ = ()

    def bisect_left(self, scored_member: ScoredMember) -> int:
        return bisect_left(self, scored_member)

    def irange(
        self, minimum: ScoredMember, maximum: ScoredMember, inclusive: tuple[bool, bool]
    ) -> Iterator[ScoredMember]:
        start = (bisect_left if inclusive[0] else bisect_right)(self, minimum)
        stop = (bisect_right if inclusive[1] else bisect_left)(self, maximum)
        return iter(self[start:stop])


class SortedSet(MemberCollection):
    __slots__ = ("_member_bytes", "_scores", "_sorted_members", "index")
    storage_type = type_name = "zset"
    event_class = "z"

    def __init__(self, members: Iterable[ScoredMember] = ()) -> None:
        super().__init__()
        scores = {member: score + 0.0 for score, member in members}
        self._scores: dict[bytes, float] | bytes = scores
        self._sorted_members = _build_sorted_list(scores)
        self._member_bytes = sum(map(len, scores))
        self.index: MemberIndex | None = None

    @property
    def scores(self) -> dict[bytes, float]:
        """The score of each member. It is read-only, and valid until the next modification."""
        scores = self._scores
        return unpack_members(scores) if isinstance(scores, bytes) else scores

    def _get_sorted_members(self) -> "SortedList[ScoredMember] | _SortedCopy":
        if self._sorted_members is not None:
            return self._sorted_members
        scores = self.scores
        return _SortedCopy(sorted(zip(scores.values(), scores, strict=True)))

    def __len__(self) -> int:
        return len(self.scores) + (self.source.unloaded_count if self.source else 0)

    def __iter__(self) -> Iterator[bytes]:
        return map(itemgetter(1), self._get_sorted_members())

    def put(self, member: bytes, score: float) -> None:
        score += 0.0  # turns -0 into 0
        scores = self._scores = self.scores
        old_score, sorted_members = scores.get(member), self._sorted_members
        if old_score is None:
            self._member_bytes += len(member)
            if self.index is not None:
                self.index.add(member)
        elif sorted_members is not None:
            # All structures must share one bytes object: the new one, or the one in `index`.
            if self.index is None:
                del scores[member]
            else:
                _, member = next(sorted_members.irange((old_score, member)))
            sorted_members.remove((old_score, member))
        scores[member] = score
        if sorted_members is None:
            self._sorted_members = _build_sorted_list(scores)
        else:
            sorted_members.add((score, member))
        if self.dirty is not None:
            self.dirty.add(member)

    def remove(self, member: bytes) -> bool:
        """Remove `member`, and return whether it existed."""
        score = self.scores.get(member)
        if score is None:
            return False
        if self._sorted_members is not None:
            self._sorted_members.remove((score, member))
        self._remove_from_lookups(member)
        return True

    def pop(self, pop_highest: bool, count: int) -> list[ScoredMember]:
        """Pop up to `count` members, highest score first if `pop_highest`, else lowest first."""
        if count == 1:
            scored_member = self._get_sorted_members().pop(-1 if pop_highest else 0)
            self._remove_from_lookups(scored_member[1])
            return [scored_member]
        if pop_highest:
            return self.remove_range(max(len(self) - count, 0), len(self))[::-1]
        return self.remove_range(0, count)

    def remove_range(self, start: int, stop: int) -> list[ScoredMember]:
        sorted_members = self._get_sorted_members()
        removed_members = sorted_members[start:stop]
        del sorted_members[start:stop]
        for _, member in removed_members:
            self._remove_from_lookups(member)
        return removed_members

    def _remove_from_lookups(self, member: bytes) -> None:
        scores = self.scores
        del scores[member]
        self._scores = dict(scores) if is_sparse(scores) else scores
        self._member_bytes -= len(member)
        if self.index is not None:
            self.index.remove(member)
        if self.dirty is not None:
            self.dirty.add(member)

    def get_range(self, start: int, stop: int) -> list[ScoredMember]:
        return self._get_sorted_members()[start:stop] if start < stop else []

    def get_members(self, start: int, stop: int) -> list[bytes]:
        return [member for _, member in self.get_range(start, stop)]

    def iter_score_range(self, min_score: float, max_score: float) -> Iterator[ScoredMember]:
        """Iterate lazily over the members with `min_score <= score < max_score`."""
        return self._get_sorted_members().irange(
            (min_score, b""), (max_score, b""), inclusive=(True, False)
        )

    def get_rank(self, member: bytes) -> int:
        return self._get_sorted_members().bisect_left((self.scores[member], member))

    def bisect_score(self, score: float, skip_equal: bool) -> int:
        """Return the first rank with a score >= `score`, or > `score` if `skip_equal`."""
        if skip_equal and score == math.inf:
            return len(self.scores)
        return self._get_sorted_members().bisect_left(
            (math.nextafter(score, math.inf) if skip_equal else score, b"")
        )

    def bisect_member(self, member: bytes, skip_equal: bool) -> int:
        """Return the first rank with a member >= `member`, or > `member` if `skip_equal`.

        The set must not be empty, and its score order must also be lexicographical order.
        """
        if skip_equal:
            member += b"\0"
        sorted_members = self._get_sorted_members()
        score = sorted_members[0][0]
        if score == sorted_members[-1][0]:
            return sorted_members.bisect_left((score, member))
        return bisect_left(sorted_members, member, key=itemgetter(1))

    def is_packable(self) -> bool:
        return isinstance(self._scores, bytes) or (
            0 < len(self._scores) <= MAX_PACKED_MEMBERS
            and self._member_bytes <= MAX_PACKED_CONTENT_BYTES
            and not self.is_partial
        )

    def pack(self) -> None:
        if isinstance(self._scores, dict) and self.is_packable():
            self._scores, self._sorted_members, self.index = pack_members(self._scores), None, None

    def should_delete(self) -> bool:
        return not self._scores and not self.is_partial

    def estimate_size(self) -> int:
        scores = self.scores
        if self.is_packable():
            return _EMPTY_SIZE + estimate_packed_size(len(scores), self._member_bytes)
        size = _EMPTY_SIZE + SORTED_LIST_OVERHEAD + get_dict_size(scores) + self._member_bytes
        size += _BYTES_PER_MEMBER * len(scores)
        return size if self.index is None else size + self.index.estimate_size()

    def estimate_row_bytes(self) -> int:
        return self._member_bytes + STORED_ROW_OVERHEAD * len(self.scores)

    def iter_elements(self) -> Iterator[Element]:
        return (Element(member, b"", score) for member, score in self.scores.items())

    def get_element(self, element_id: bytes) -> Element | None:
        score = self.scores.get(element_id)
        return None if score is None else Element(element_id, b"", score)

    @classmethod
    def from_elements(cls, header: bytes, elements: Iterable[Element]) -> Self:
        return cls(map(_to_scored_member, elements))

    def restore_element(self, element: Element) -> None:
        score, member = _to_scored_member(element)
        self.put(member, score)
        self._count_restored_element()

    def copy(self) -> Self:
        return type(self)(self._get_sorted_members())


def _build_sorted_list(scores: dict[bytes, float]) -> "SortedList[ScoredMember] | None":
    """Return the members in order, or None if they are few enough to be sorted on demand."""
    if len(scores) <= MAX_PACKED_MEMBERS:
        return None
    return SortedList(zip(scores.values(), scores, strict=True))


def _to_scored_member(element: Element) -> ScoredMember:
    if element.number is None or math.isnan(element.number):
        raise ValueError(f"sorted set row score must be a number, not {element.number}")
    return element.number, element.id
