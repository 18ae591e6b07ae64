"""The records that the client process sends to the supervisor, as JSON lines on its stdout.

The client process retains none of them, so that any growth in its memory is keyrail's.
"""

import os

import msgspec

WRITE_LOG_KEY, JOBS, STREAM = "write-log", "jobs", "stream"
OK = "ok"


class Write(msgspec.Struct, tag=True):
    """Tokens sent in one write. Times are from `time.monotonic`, which is system-wide."""

    tokens: list[str]
    outcomes: list[str]
    """For each token: OK, or the error's outcome."""
    is_atomic: bool
    started_at: float
    ended_at: float


class DeliveryRecord(msgspec.Struct, tag=True):
    """A queue delivered this token to a consumer as a new item."""

    token: str


class Event(msgspec.Struct, tag=True):
    """An occurrence that the supervisor counts by name."""

    name: str


class Finding(msgspec.Struct, tag=True):
    """A violation of a guarantee."""

    category: str
    detail: str


class ResourceSample(msgspec.Struct, tag=True):
    """The client process's resource usage, by resource name."""

    usage: dict[str, int]


Record = Write | DeliveryRecord | Event | Finding | ResourceSample
decode = msgspec.json.Decoder(Record).decode


def emit_record(record: Record) -> None:
    """Write `record` in one short write, which is atomic among threads and forked children."""
    os.write(1, msgspec.json.encode(record) + b"\n")
