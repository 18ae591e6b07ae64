"""The base class of hashes and sets: an insertion-ordered dict from member to data.

The dict of a small table is packed between commands (see `packing`).

Stored rows: one row per member, whose ID is the member. For a small table, the header records the
insertion order, because Redis preserves that order in its listpack encoding.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import partial
from typing import ClassVar, Self

from keyrail.server.values.allocation import (
    BYTES_OVERHEAD,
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

MAX_LISTPACK_ENTRIES = 128
"""Redis's default listpack limit. A collection up to this size is scanned in one page, and a
table up to this size stores its insertion order. Part of the stored format.
"""
_EMPTY_SIZE = 140


class MemberTable(MemberCollection):
    __slots__ = ("_content_bytes", "_members", "index")
    _member_overhead: ClassVar[int] = BYTES_OVERHEAD

    def __init__(self) -> None:
        super().__init__()
        self._members: dict[bytes, bytes] | bytes = {}
        self._content_bytes = 0
        self.index: MemberIndex | None = None

    @property
    def members(self) -> dict[bytes, bytes]:
        """The data of each member. It is read-only, and valid until the next modification."""
        members = self._members
        return unpack_members(members) if isinstance(members, bytes) else members

    def __len__(self) -> int:
        return len(self.members) + (self.source.unloaded_count if self.source else 0)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.members)

    def put(self, member: bytes, data: bytes = b"") -> bool:
        """Add `member` or replace its data, and return whether it is new."""
        members = self.members
        old_data = members.get(member)
        if old_data == data:
            return False
        members[member] = data
        self._members = members
        if self.dirty is not None:
            self.dirty.add(member)
        if old_data is not None:
            self._content_bytes += len(data) - len(old_data)
            return False
        self._content_bytes += len(member) + len(data)
        if self.index is not None:
            self.index.add(member)
        return True

    def remove(self, member: bytes) -> bool:
        """Remove `member`, and return whether it existed."""
        members = self.members
        old_data = members.pop(member, None)
        if old_data is None:
            return False
        self._members = dict(members) if is_sparse(members) else members
        self._content_bytes -= len(member) + len(old_data)
        if self.dirty is not None:
            self.dirty.add(member)
        if self.index is not None:
            self.index.remove(member)
        return True

    def is_packable(self) -> bool:
        return isinstance(self._members, bytes) or (
            0 < len(self._members) <= MAX_PACKED_MEMBERS
            and self._content_bytes <= MAX_PACKED_CONTENT_BYTES
            and not self.is_partial
        )

    def pack(self) -> None:
        if isinstance(self._members, dict) and self.is_packable():
            self._members, self.index = pack_members(self._members), None

    def should_delete(self) -> bool:
        return not self._members and not self.is_partial

    def estimate_size(self) -> int:
        members = self.members
        if self.is_packable():
            return _EMPTY_SIZE + estimate_packed_size(len(members), self._content_bytes)
        size = _EMPTY_SIZE + get_dict_size(members) + self._content_bytes
        size += self._member_overhead * len(members)
        return size if self.index is None else size + self.index.estimate_size()

    def estimate_row_bytes(self) -> int:
        return self._content_bytes + STORED_ROW_OVERHEAD * len(self.members)

    def encode_header(self) -> bytes:
        """Encode the insertion order of a small table as each member's index in the sorted rows."""
        members = self.members
        if len(members) > MAX_LISTPACK_ENTRIES or self.is_partial:
            return b""
        return bytes(map(partial(bisect_left, sorted(members)), members))

    def iter_elements(self) -> Iterator[Element]:
        members = self.members
        return map(Element, members, members.values())

    def get_element(self, element_id: bytes) -> Element | None:
        data = self.members.get(element_id)
        return None if data is None else Element(element_id, data)

    @classmethod
    def from_elements(cls, header: bytes, elements: Iterable[Element]) -> Self:
        rows = list(elements)
        if header:
            rows = [rows[row_index] for row_index in header]
        return cls._from_dict({row.id: row.data for row in rows})

    def restore_element(self, element: Element) -> None:
        self.put(element.id, element.data)
        self._count_restored_element()

    def copy(self) -> Self:
        return self._from_dict(dict(self.members))

    @classmethod
    def _from_dict(cls, members: dict[bytes, bytes]) -> Self:
        value = cls()
        value._members = members
        value._content_bytes = sum(map(len, members)) + sum(map(len, members.values()))
        return value
