"""Values as plain data, independent of both their RDB encoding and the engine's classes.

Two records are equal if they hold the same data, even if it was serialized in another order. Times
are Unix milliseconds, and a stream ID is one 128-bit integer, as in `values.stream_ids`.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from msgspec import Struct, field


class ListRecord(Struct, gc=False):
    items: list[bytes]


class SetRecord(Struct, gc=False):
    members: dict[bytes, None]
    """An ordered set."""


class SortedSetRecord(Struct, gc=False):
    scores: dict[bytes, float]


class HashRecord(Struct, gc=False):
    fields: dict[bytes, bytes]
    expiry_times: dict[bytes, int] = {}


class ConsumerRecord(NamedTuple):
    seen_at: int
    active_at: int
    """-1 if the consumer has never received an entry."""


class PendingRecord(NamedTuple):
    consumer_name: bytes
    delivered_at: int
    delivery_count: int


class GroupRecord(Struct, gc=False):
    last_id: int
    entries_read: int
    """-1 if unknown."""
    consumers: dict[bytes, ConsumerRecord] = {}
    pending: dict[int, PendingRecord] = {}


class DeduplicationRecord(Struct, gc=False):
    """The state with which XADD IDMP detects a repeated request. The defaults are Redis's."""

    retention_seconds: int = 100
    max_ids_per_producer: int = 100
    producers: dict[bytes, dict[bytes, int]] = {}
    """For each producer, the ID of the entry that each of its idempotent IDs added."""
    added_count: int = 0
    duplicate_count: int = 0

    @property
    def settings(self) -> tuple[int, int]:
        return self.retention_seconds, self.max_ids_per_producer


class StreamRecord(Struct, gc=False):
    entries: dict[int, Sequence[bytes]]
    """The alternating fields and values of each entry, in ascending order of ID."""
    last_id: int
    max_deleted_id: int
    entries_added: int
    groups: dict[bytes, GroupRecord] = {}
    deduplication: DeduplicationRecord = field(default_factory=DeduplicationRecord)


class ModuleField(NamedTuple):
    opcode: int
    value: int | float | bytes


class ModuleRecord(Struct, gc=False):
    """A value of a module's type, as the sequence of numbers and strings that the module saved."""

    type_name: str
    encoding_version: int
    fields: list[ModuleField]


Record: TypeAlias = (
    bytes | ListRecord | SetRecord | SortedSetRecord | HashRecord | StreamRecord | ModuleRecord
)
