"""The server's configuration."""

from dataclasses import dataclass, field
from pathlib import Path

DATABASE_COUNT = 16
REDIS_VERSION = "7.4.0"  # the version whose behaviour the engine implements


@dataclass(slots=True)
class ServerSettings:
    """The parameters of CONFIG GET and CONFIG SET, with underscores in place of hyphens.

    Sizes are in bytes. A field that has no description means the same as in redis.conf.
    """

    requirepass: bytes = field(default=b"", repr=False)
    maxclients: int = 10_000
    timeout: int = 0
    maxmemory: int = 0
    maxmemory_policy: str = "noeviction"
    notify_keyspace_events: str = ""
    save: str = ""
    busy_reply_threshold: int = 5000
    """Milliseconds that a script runs before other clients receive BUSY and can kill it."""
    script_time_limit: int = 0
    """Milliseconds after which a script is aborted, even if it has written. 0 disables this."""
    lua_memory_limit: int = 1 << 30
    """The heap limit of each of the two Lua interpreters, for scripts and for functions."""
    proto_max_bulk_len: int = 512 << 20
    client_query_buffer_limit: int = 1 << 30
    normal_output_limit: int = 1 << 30
    pubsub_output_limit: int = 32 << 20
    tracking_table_max_keys: int = 1_000_000
    availability_zone: bytes = b""
    import_mode: bool = False
    """Whether expired keys are hidden instead of deleted, while data is imported."""
    slowlog_log_slower_than: int = 10_000
    slowlog_max_len: int = 128
    latency_monitor_threshold: int = 0
    stream_node_max_entries: int = 100
    stream_node_max_bytes: int = 4096
    """The size of the blocks in which trimming with `~` removes entries. 0 means no limit."""
    acllog_max_len: int = 128
    acl_pubsub_default: str = "resetchannels"
    acl_file: Path | None = None
    """The file of ACL users. It is not a parameter, because ACL SAVE writes to it."""
    requires_password: bool = False
    """Whether the default user must have a password or be off. It is not a parameter."""
    tuning: dict[str, bytes] = field(default_factory=dict)
    """The values that CONFIG SET received for parameters that have no effect."""
