"""Result types of `db.admin`. Fields that a record does not declare are dropped from the reply."""

from datetime import datetime

import msgspec

InfoValue = int | float | str | dict[str, int | float | str]


class AdminRecord(msgspec.Struct, frozen=True):
    """The base class of the result types."""


class SlowCommand(AdminRecord, frozen=True):
    """An entry of the slow log."""

    id: int
    at: datetime
    microseconds: int
    command: str
    """The command's name in the catalog, or "UNKNOWN"."""
    arguments: int
    """The number of arguments. Their values are not exposed."""
    client_address: str
    client_name: str


class LatencyEvent(AdminRecord, frozen=True):
    """The latest and the longest latency spike of one event type."""

    name: str
    at: datetime
    latest_ms: int
    worst_ms: int


class LatencyHistogram(AdminRecord, frozen=True):
    """The latency distribution of one command."""

    calls: int
    microseconds: dict[int, int]
    """Maps each upper bound to the number of calls that took at most that long."""


class ClientInfo(AdminRecord, frozen=True):
    """A client connection, with the field names of CLIENT LIST."""

    id: int
    addr: str
    name: str = ""
    user: str = ""
    db: int = 0
    age: int = 0
    """In seconds, like `idle`."""
    idle: int = 0
    flags: str = ""
    cmd: str = ""
    """The name of the last command on this connection."""
    sub: int = 0
    psub: int = 0
    ssub: int = 0
    omem: int = 0
    """The size of the output buffer, in bytes."""
    tot_mem: int = 0
    resp: int = 2
    lib_name: str = ""
    lib_ver: str = ""


class StreamInfo(AdminRecord, frozen=True):
    """The summary of a stream from XINFO STREAM, without its entries."""

    length: int
    groups: int
    entries_added: int | None = None
    """None before Redis 7.0, as are `recorded_first_entry_id` and `max_deleted_entry_id`."""
    recorded_first_entry_id: str | None = None
    last_generated_id: str = "0-0"
    max_deleted_entry_id: str | None = None


class GroupInfo(AdminRecord, frozen=True):
    """A consumer group, from XINFO GROUPS."""

    name: str
    consumers: int
    pending: int
    last_delivered_id: str
    entries_read: int | None = None
    lag: int | None = None
    """Entries not yet delivered. None before Redis 7.0, or if deletions make it unknown."""


class ConsumerInfo(AdminRecord, frozen=True):
    """A consumer of a group, from XINFO CONSUMERS."""

    name: str
    pending: int
    idle: int
    """Milliseconds since the consumer's last attempt to read."""
    inactive: int | None = None
    """Milliseconds since the consumer last received an entry, or -1. None before Redis 7.2."""


class FunctionInfo(AdminRecord, frozen=True):
    """A function in a `Library`."""

    name: str
    description: str | None
    flags: list[str]


class Library(AdminRecord, frozen=True):
    """A function library, without its source code."""

    library_name: str
    engine: str
    functions: list[FunctionInfo]


class RunningFunction(AdminRecord, frozen=True):
    """The function that the server is executing, without its arguments."""

    name: str
    duration_ms: int


class FunctionStats(AdminRecord, frozen=True):
    """The running function, if any, and the numbers of loaded libraries and functions."""

    running: RunningFunction | None
    libraries: int
    functions: int


class Module(AdminRecord, frozen=True):
    """A loaded module. `ver` is its version number."""

    name: str
    ver: int


class ClusterNode(AdminRecord, frozen=True):
    """A line of CLUSTER NODES."""

    id: str
    address: str
    flags: list[str]
    primary: str | None
    """For a replica, the ID of its primary."""
    connected: bool
    slots: list[range]


class ShardNode(AdminRecord, frozen=True):
    """A primary or a replica in a `Shard`."""

    id: str
    endpoint: str
    role: str
    health: str
    replication_offset: int
    port: int | None = None
    tls_port: int | None = None


class Shard(AdminRecord, frozen=True):
    """An element of CLUSTER SHARDS."""

    slots: list[range]
    nodes: list[ShardNode]
