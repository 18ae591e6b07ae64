"""The result types of lookups and writes, and the counters of a region."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)


class Status(StrEnum):
    """The state of an entry at lookup.

    After INCOMPATIBLE, MISS and UNAVAILABLE, the loader runs.
    """

    FRESH = "fresh"
    ABSENT = "absent"
    """A negative entry: the loader returned None, and that result is cached."""
    STALE = "stale"
    """The value is past its `ttl`, and was returned anyway."""
    REFRESHED = "refreshed"
    """The value was past its `ttl`, and was reloaded before this call returned."""
    INCOMPATIBLE = "incompatible"
    """The stored data is corrupt, or has another format or schema."""
    MISS = "miss"
    UNAVAILABLE = "unavailable"
    """The server did not respond, or the cache is disabled."""


class WriteStatus(StrEnum):
    """Whether the server stored a write. UNKNOWN means that its reply was lost."""

    YES = "recorded"
    NO = "not_recorded"
    UNKNOWN = "unknown"


class Reason(StrEnum):
    """The reason why a write was not recorded, or may not have been."""

    SUPERSEDED = "superseded"
    """The lease was revoked, or the entry has an equal or later revision."""
    PROVIDER_POLICY = "provider policy"
    """The revision is not an integer, so the server cannot compare it."""
    TOO_LARGE = "too large"
    UNCACHEABLE = "uncacheable"
    """The value is None, and `negative_ttl` is 0."""
    UNAVAILABLE = "unavailable"
    REFUSED = "refused"
    """The server replied with an error, or the client is read-only."""
    DISABLED = "disabled"


@dataclass(frozen=True, slots=True)
class WriteResult:
    """The result of a write or an invalidation. It is true only if the server recorded it.

    Attributes:
        status: Whether it was recorded.
        reason: Why not, or None if it was.
    """

    status: WriteStatus
    reason: Reason | None = None

    def __bool__(self) -> bool:
        return self.status is WriteStatus.YES

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.status.replace("_", " "), self.reason]))


RECORDED = WriteResult(WriteStatus.YES)
DISABLED = WriteResult(WriteStatus.NO, Reason.DISABLED)


@cache
def make_unrecorded_result(reason: Reason) -> WriteResult:
    return WriteResult(WriteStatus.NO, reason)


@dataclass(frozen=True, slots=True)
class FetchResult(Generic[T]):
    """The result of `Region.fetch`.

    Attributes:
        value: The cached or loaded value.
        status: The state of the entry at lookup.
        write: The result of storing the value, or None if this call did not load it.
    """

    value: T
    status: Status
    write: WriteResult | None = None


@dataclass(slots=True)
class Stats:
    """One region's counters, for this process."""

    hits: int = 0
    """Lookups that found a fresh value or a negative entry, in either tier."""
    local_hits: int = 0
    stale: int = 0
    """Lookups that found a value past its `ttl`."""
    misses: int = 0
    incompatible: int = 0
    """Misses that found an unreadable entry."""
    unavailable: int = 0
    """Lookups to which the server did not respond."""
    loads: int = 0
    """Calls of a loader."""
    load_failures: int = 0
    shared: int = 0
    """Results taken from another caller's load in this process."""
    rejected: int = 0
    """Keys rejected because a limit or a timeout of the policy was reached."""
    writes: int = 0
    unrecorded: int = 0
    """Writes that were not recorded, or may not have been."""
    invalidations: int = 0
    in_flight: int = 0
    """Keys that are being loaded or waited for now."""
