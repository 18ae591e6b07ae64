"""The interface that every value type implements.

A key holds either `bytes` (a plain string) or a `Value`. A store persists a `Value` as a short
header and a set of elements. Each element is one row, with an ID that is unique within the value.

Once a store has written a value's rows, it sets `dirty` to an empty set. From then on, every method
that adds, modifies or removes an element records that element's ID:

    if self.dirty is not None:
        self.dirty.add(field)

At each commit the store writes the header, calls `get_element` for each dirty ID, and clears the
set. Without a store, or before the value is first stored, `dirty` is None and tracking costs only
that check. Only a value's own methods modify its contents, so a command handler cannot skip the
tracking.

A store can open a large collection without reading its elements, and gives it a `source` for them.

- A *paged* list or stream (see `paged`) reads from its source by itself, so it behaves like a whole
  value.
- A *partial* hash, set or sorted set holds only some of its members, and only its length covers the
  others. `Database.lookup` loads the members that a handler names, or else all of them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple, Self, TypeAlias, final


class Element(NamedTuple):
    """One stored row of a value.

    `number` holds data that SQL queries need in numeric form: a score, or a time in milliseconds.
    """

    id: bytes
    data: bytes = b""
    number: float | None = None


Extent: TypeAlias = tuple[int, bytes, bytes]
"""A collection's length and, for a list or stream, inclusive bounds of its items' element IDs."""


class ElementSource(ABC):
    """Reads the stored elements of one paged or partial value. ID ranges include both bounds."""

    def __init__(
        self, dirty: set[bytes], element_count: int, stored_bytes: int, next_element_expiry: int
    ) -> None:
        self.dirty = dirty
        """The `dirty` set of the value."""
        self.unloaded_count = element_count
        """How much of the value's length is not in memory. The value maintains it."""
        self.unloaded_bytes = stored_bytes
        """The approximate stored size of the elements that are not in memory."""
        self.next_element_expiry = next_element_expiry
        """No element that is not in memory expires earlier. 0 if none of them expires."""
        self.deleted_ranges: list[tuple[bytes, bytes]] = []
        """The ID ranges that the store must delete before it writes the dirty elements."""

    @abstractmethod
    def read_page(
        self, low_id: bytes, high_id: bytes, reverse: bool, is_scan: bool
    ) -> tuple[list[bytes], list[bytes]]:
        """Return the IDs and data of the first elements of a range, or the last if `reverse`.

        They are in ascending order, and empty only if the range is. `is_scan` asks for more.
        """

    @abstractmethod
    def skip_elements(
        self, low_id: bytes, high_id: bytes, max_count: int, reverse: bool
    ) -> tuple[int, bytes]:
        """Count up to `max_count` elements of a range. Return the count and the last ID counted."""

    @abstractmethod
    def load_elements(self, value: Value, element_ids: Iterable[bytes]) -> None:
        """Load those of `element_ids` that exist into the partial `value`."""

    @abstractmethod
    def can_retain(self, size: int) -> bool:
        """Return whether a scan may add pages to a value that already uses `size` bytes."""

    @abstractmethod
    def defer_load(self, steps: Iterator[None]) -> None:
        """Abort the running command, run `steps` between other requests, and then restart it.

        If the command cannot be restarted, return without running `steps`.
        """

    @abstractmethod
    def report_growth(self) -> None:
        """Report that the value uses more memory, although it was not modified."""


class Value:
    __slots__ = ("dirty",)

    storage_type: ClassVar[str]
    """Identifies the class in a store and in DUMP payloads. Part of the stored format."""
    type_name: ClassVar[str]
    """The type name that the TYPE command returns."""
    event_class: ClassVar[str]
    """The `notify-keyspace-events` flag that enables this type's keyspace notifications."""

    next_element_expiry: int = 0
    """The earliest expiry time of any element, in Unix milliseconds, or 0 if none expires.

    A subclass whose elements expire must add this attribute to its `__slots__`.
    """

    source: ElementSource | None = None
    """Set only on a paged or partial value. A subclass that can be one adds it to `__slots__`."""
    is_partial: bool = False
    """Whether `get_element` can return None for an element that is only in the store."""
    first_partial_id: ClassVar[bytes] = b""
    """The elements that a partial value can lack have this ID or a higher one."""

    def __init_subclass__(cls) -> None:
        if "storage_type" in vars(cls):
            VALUE_CLASSES[cls.storage_type] = cls

    def __init__(self) -> None:
        """Create an empty value. Subclass constructors must also accept no arguments."""
        self.dirty: set[bytes] | None = None

    @abstractmethod
    def should_delete(self) -> bool:
        """Return whether the key must be deleted, as it is when a list becomes empty."""

    @abstractmethod
    def estimate_size(self) -> int:
        """Return the approximate memory usage in bytes. Must run in constant time."""

    def estimate_row_bytes(self) -> int:
        """Return the approximate stored size of the loaded elements, in constant time."""
        return self.estimate_size()

    @final
    def estimate_stored_size(self) -> int:
        """Return the approximate stored size of all elements, in constant time."""
        return self.estimate_row_bytes() + (self.source.unloaded_bytes if self.source else 0)

    def pack(self) -> None:
        """Switch a small value to its packed form (see `packing`). This is not a modification."""

    def encode_header(self) -> bytes:
        """Return the stored state that is not part of any element.

        The store rewrites the header after every change, so its size must be bounded.
        """
        return b""

    def get_extent(self) -> Extent:
        """Return what a store needs to open this collection without reading its elements."""
        return 0, b"", b""

    @abstractmethod
    def iter_elements(self) -> Iterator[Element]:
        """Iterate over all elements, in any order."""

    @abstractmethod
    def get_element(self, element_id: bytes) -> Element | None:
        """Return the element identified by `element_id`, or None if it has been removed."""

    @classmethod
    @abstractmethod
    def from_elements(cls, header: bytes, elements: Iterable[Element]) -> Self:
        """Rebuild a value from its stored `header` and `elements`, which are sorted by ID."""

    def restore_element(self, element: Element) -> None:
        """Add a stored `element` that this partial value lacks. Raise ValueError if invalid."""
        raise NotImplementedError

    def finish_loading(self) -> None:
        """Record that this partial value now has all of its elements."""
        raise NotImplementedError

    def copy(self) -> Value:
        """Return an independent copy that has not been stored."""
        value_class = VALUE_CLASSES[self.storage_type]
        return value_class.from_elements(self.encode_header(), sorted(self.iter_elements()))

    def expire_elements(self, now: int, limit: int) -> int:
        """Remove up to `limit` elements that expired before `now`, and return the number removed.

        Also updates `next_element_expiry`.
        """
        return 0


class MemberCollection(Value):
    """A value whose element IDs are its members, so that it can be partial."""

    __slots__ = ("is_partial", "source")

    def __init__(self) -> None:
        self.dirty = self.source = None
        self.is_partial = False

    @classmethod
    def open_partial(cls, source: ElementSource) -> Self:
        """Return a partial value that has no member in memory."""
        value = cls()
        value.source, value.dirty, value.is_partial = source, source.dirty, True
        return value

    @abstractmethod
    def __len__(self) -> int: ...

    def get_extent(self) -> Extent:
        return len(self), b"", b""

    def finish_loading(self) -> None:
        self.source, self.is_partial = None, False

    def _count_restored_element(self) -> None:
        assert self.source is not None
        self.source.unloaded_count -= 1
        self.is_partial = self.source.unloaded_count > 0


LoadedValue: TypeAlias = bytes | Value
VALUE_CLASSES: dict[str, type[Value]] = {}


@final
class UnloadedValue:
    """A placeholder for a value that exists in the store but is not in memory."""

    __slots__ = ("type_name",)

    def __init__(self, type_name: str) -> None:
        self.type_name = type_name


def get_type_name(value: LoadedValue | UnloadedValue) -> str:
    return "string" if isinstance(value, bytes) else value.type_name
