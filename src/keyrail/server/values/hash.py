"""A hash: a `MemberTable` of fields and values, with an optional expiry time for each field.

Stored rows: one row per field. Its ID is the field, its data is the value, and its number is the
expiry time in Unix milliseconds, if any. `MemberTable` defines the header.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Self

from sortedcontainers import SortedList

from keyrail.server.values.allocation import (
    BYTES_OVERHEAD,
    SORTED_LIST_OVERHEAD,
    get_dict_size,
    is_sparse,
)
from keyrail.server.values.base import Element, ElementSource
from keyrail.server.values.table import MemberTable

MAX_FIELD_EXPIRY_MS = (1 << 46) - 1
# Includes the key's entry in the database's deadlines.
_EMPTY_EXPIRIES_SIZE = SORTED_LIST_OVERHEAD + 300
_BYTES_PER_EXPIRY = 104 + BYTES_OVERHEAD


class _FieldExpiries:
    """Field expiry times, indexed by field and sorted by time.

    Both structures refer to the same bytes object for each field.
    """

    __slots__ = ("_field_bytes", "expiry_times", "sorted_by_time")

    def __init__(self, expiry_times: dict[bytes, int]) -> None:
        self.expiry_times = expiry_times
        self.sorted_by_time = SortedList(zip(expiry_times.values(), expiry_times, strict=True))
        self._field_bytes = sum(map(len, expiry_times))

    def set_expiry_time(self, field: bytes, expires_at: int) -> None:
        if field in self.expiry_times:
            self.remove_field(field)
        self.expiry_times[field] = expires_at
        self.sorted_by_time.add((expires_at, field))
        self._field_bytes += len(field)

    def remove_field(self, field: bytes) -> None:
        self.sorted_by_time.remove((self._pop_expiry_time(field), field))

    def pop_expired_fields(self, now: int, limit: int) -> list[bytes]:
        """Remove and return up to `limit` fields that expired before `now`."""
        expired_entries = self.sorted_by_time.irange(maximum=(now, b""), inclusive=(True, False))
        fields = [field for _, field in islice(expired_entries, limit)]
        del self.sorted_by_time[: len(fields)]
        for field in fields:
            self._pop_expiry_time(field)
        return fields

    def estimate_size(self) -> int:
        entries_size = _BYTES_PER_EXPIRY * len(self.expiry_times) + self._field_bytes
        return _EMPTY_EXPIRIES_SIZE + get_dict_size(self.expiry_times) + entries_size

    def _pop_expiry_time(self, field: bytes) -> int:
        expires_at = self.expiry_times.pop(field)
        self._field_bytes -= len(field)
        if is_sparse(self.expiry_times):
            self.expiry_times = dict(self.expiry_times)
        return expires_at


class Hash(MemberTable):
    __slots__ = ("_expiries", "next_element_expiry")
    storage_type = type_name = "hash"
    event_class = "h"
    _member_overhead = 2 * BYTES_OVERHEAD

    def __init__(self) -> None:
        super().__init__()
        self.next_element_expiry = 0
        self._expiries: _FieldExpiries | None = None

    def overwrite(self, field: bytes, data: bytes) -> bool:
        """Set `field` to `data` and clear its expiry time. Return whether the field is new."""
        if self.next_element_expiry:
            self.persist(field)
        return self.put(field, data)

    def remove(self, member: bytes) -> bool:
        if self.next_element_expiry:
            self.persist(member)
        return super().remove(member)

    def get_expiry(self, field: bytes) -> int | None:
        return None if self._expiries is None else self._expiries.expiry_times.get(field)

    def set_expiry(self, field: bytes, expires_at: int) -> None:
        """Set the expiry time of an existing `field`, in Unix milliseconds."""
        self._expiries = self._expiries or _FieldExpiries({})
        self._expiries.set_expiry_time(field, expires_at)
        self._record_expiry_change(field)

    def persist(self, field: bytes) -> bool:
        """Remove the expiry time of `field`, and return whether it had one."""
        expiries = self._expiries
        if expiries is None or field not in expiries.expiry_times:
            return False
        expiries.remove_field(field)
        self._record_expiry_change(field)
        return True

    def _record_expiry_change(self, field: bytes) -> None:
        if self.dirty is not None:
            self.dirty.add(field)
        self._update_next_expiry()

    def _update_next_expiry(self) -> None:
        if self._expiries is not None and self._expiries.expiry_times:
            self.next_element_expiry = self._expiries.sorted_by_time[0][0]
        else:
            self.next_element_expiry, self._expiries = 0, None
        if self.source is not None and (unloaded_expiry := self.source.next_element_expiry):
            self.next_element_expiry = min(
                self.next_element_expiry or unloaded_expiry, unloaded_expiry
            )

    def _load_expiries(self, expiry_times: dict[bytes, int]) -> None:
        if expiry_times:
            self._expiries = _FieldExpiries(expiry_times)
            self._update_next_expiry()

    def expire_elements(self, now: int, limit: int) -> int:
        if self._expiries is None:
            return 0
        fields = self._expiries.pop_expired_fields(now, limit)
        for field in fields:
            MemberTable.remove(self, field)
        self._update_next_expiry()
        return len(fields)

    def estimate_size(self) -> int:
        return super().estimate_size() + (
            0 if self._expiries is None else self._expiries.estimate_size()
        )

    def iter_elements(self) -> Iterator[Element]:
        members = self.members
        return map(Element, members, members.values(), map(self.get_expiry, members))

    def get_element(self, element_id: bytes) -> Element | None:
        data = self.members.get(element_id)
        return None if data is None else Element(element_id, data, self.get_expiry(element_id))

    @classmethod
    def from_elements(cls, header: bytes, elements: Iterable[Element]) -> Self:
        rows = list(elements)
        expiry_times = {
            row.id: _to_expiry_time(row.number) for row in rows if row.number is not None
        }
        value = super().from_elements(header, rows)
        value._load_expiries(expiry_times)
        return value

    @classmethod
    def open_partial(cls, source: ElementSource) -> Self:
        value = super().open_partial(source)
        value._update_next_expiry()
        return value

    def restore_element(self, element: Element) -> None:
        if element.number is not None:
            self.set_expiry(element.id, _to_expiry_time(element.number))
        super().restore_element(element)

    def finish_loading(self) -> None:
        super().finish_loading()
        self._update_next_expiry()

    def copy(self) -> Self:
        value = super().copy()
        if self._expiries is not None:
            value._load_expiries(dict(self._expiries.expiry_times))
        return value


def _to_expiry_time(number: float) -> int:
    if not 1 <= number <= MAX_FIELD_EXPIRY_MS:
        raise ValueError(
            f"hash field expiry time must be from 1 to {MAX_FIELD_EXPIRY_MS} ms, not {number}"
        )
    return int(number)
