"""The state of one caller's request for one key."""

from collections.abc import Sequence
from typing import Any

import msgspec

from keyrail.cache.envelope import NO_REVISION, Entry
from keyrail.cache.keys.builder import EntryKeys
from keyrail.cache.outcomes import Status, WriteResult


class Lookup(msgspec.Struct, eq=False):
    """The state of a key whose read was not a fresh hit: its latest read, and its result."""

    entry_keys: EntryKeys
    start_sequence: int
    """A sequence number from before the caller's first read."""
    key: Any = None
    """The application's key, which is passed to a batch loader."""
    is_refresh: bool = False
    """The caller needs a new value. A stored one counts as stale, and is not served to it."""

    # The latest read.
    is_assumed_miss: bool = False
    """The key was not read. It is assumed to be missing, which acquiring the lease will verify."""
    entry_status: Status = Status.UNAVAILABLE
    head: bytes = b""
    """The first bytes of the stored value, which a compare-and-swap must match."""
    revision: bytes = NO_REVISION
    tokens: Sequence[bytes | None] | None = None
    """None if the server did not respond."""
    entry: Entry | None = None
    """The stored entry, or None if it is missing, unreadable or invalidated."""
    lease_id: bytes | None = None
    lease_seen_time: float = 0.0
    """The monotonic time at which this caller first read `lease_id`."""
    loads_without_lease: bool = False
    """The caller waited for a load that stored nothing, so it does not wait for the next lease."""

    # The result.
    is_done: bool = False
    status: Status = Status.UNAVAILABLE
    value: Any = None
    error: Exception | None = None
    write: WriteResult | None = None

    def __repr__(self) -> str:
        return f"<Lookup {self.entry_status}>"
