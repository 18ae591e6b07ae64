"""The recent denials and failed authentications, for ACL LOG."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

MAX_NAME_BYTES = 1024  # a longer key, channel or user name is truncated
_GROUPING_INTERVAL_MS = 60_000
_GROUPING_ENTRY_COUNT = 10


class DenialEvent(NamedTuple):
    """The fields that must be equal for two denials to share a log entry."""

    reason: str
    """One of "auth", "command", "key" and "channel"."""
    context: str
    """One of "toplevel", "multi" and "lua"."""
    object_name: bytes
    username: bytes


@dataclass(slots=True)
class DenialLogEntry:
    id: int
    event: DenialEvent
    created_at: int
    updated_at: int = 0
    count: int = 0
    client_info: bytes = b""


class DenialLog:
    def __init__(self) -> None:
        self.entries: deque[DenialLogEntry] = deque()
        """The most recently updated entry is first."""
        self._entry_ids = itertools.count()

    def record_event(self, event: DenialEvent, client_info: bytes, now: int, max_size: int) -> None:
        """Add `event`, or count it in a recent equal entry, and keep at most `max_size` entries."""
        for index, entry in enumerate(itertools.islice(self.entries, _GROUPING_ENTRY_COUNT)):
            if entry.event == event and now - entry.updated_at <= _GROUPING_INTERVAL_MS:
                del self.entries[index]
                break
        else:
            entry = DenialLogEntry(next(self._entry_ids), event, now)
        entry.count += 1
        entry.updated_at, entry.client_info = now, client_info
        self.entries.appendleft(entry)
        while len(self.entries) > max_size:
            self.entries.pop()
