"""The INFO command, with one function for each section."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from itertools import islice, starmap

from keyrail.server.engine.core import EngineCore
from keyrail.server.engine.memory import estimate_used_memory
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.modules import MODULE_VERSIONS
from keyrail.server.process import read_rss
from keyrail.server.protocol.errors import format_argument
from keyrail.server.protocol.replies import Reply, VerbatimString
from keyrail.server.settings import REDIS_VERSION
from keyrail.version import VERSION

InfoFields = Mapping[str, object]


@command("INFO")
def info(session: Session, *names: bytes) -> Reply:
    requested_names = {format_argument(name).lower() for name in names} or {"default"}
    sections = []
    for title, get_fields in _SECTIONS.items():
        matching_names = {title.lower(), "all", "everything"}
        if title != "Commandstats":
            matching_names.add("default")
        if requested_names & matching_names:
            lines = starmap(_format_field, get_fields(session.engine).items())
            sections.append(f"# {title}\r\n{''.join(lines)}")
    return VerbatimString("\r\n".join(sections).encode("latin-1", "replace"))


def _format_field(name: str, value: object) -> str:
    """Return the line of a field, or one line for each item if `value` is a list."""
    if isinstance(value, list):
        return "".join(_format_field(name, item) for item in value)
    return f"{name}:{value}\r\n"


def collect_info_fields(engine: EngineCore[Session], *titles: str) -> InfoFields:
    """Return the fields of the sections `titles`, such as "Memory", without formatting them."""
    return {name: value for title in titles for name, value in _SECTIONS[title](engine).items()}


def _get_server_fields(engine: EngineCore[Session]) -> InfoFields:
    uptime = (engine.now - engine.started_at) // 1000
    return {
        "redis_version": REDIS_VERSION,
        "redis_mode": "standalone",
        "os": sys.platform,
        "arch_bits": sys.maxsize.bit_length() + 1,
        "process_id": os.getpid(),
        "run_id": engine.run_id,
        "tcp_port": engine.port,
        "server_time_usec": engine.clock() // 1000,
        "uptime_in_seconds": uptime,
        "uptime_in_days": uptime // 86400,
        "availability_zone": format_argument(engine.settings.availability_zone).partition("\r")[0],
        "keyrail_version": VERSION,
        **(engine.store.get_info_fields() if engine.store else {"keyrail_store": "memory"}),
    }


def _get_client_fields(engine: EngineCore[Session]) -> InfoFields:
    sessions, queues = list(engine.sessions.values()), engine.blocked_clients.queues
    return {
        "connected_clients": len(sessions),
        "maxclients": engine.settings.maxclients,
        "blocked_clients": sum(session.blocked_command is not None for session in sessions)
        + len(engine.paused_sessions),
        "tracking_clients": len(engine.invalidation_tracker.sessions),
        "pubsub_clients": sum(session.subscription_count > 0 for session in sessions),
        "watching_clients": len(engine.watched_keys.keys_by_session),
        "clients_in_timeout_table": len(engine.blocked_clients.deadlines.deadline_by_item),
        "total_watched_keys": len(engine.watched_keys.sessions_by_key),
        "total_blocking_keys": len(queues),
        "total_blocking_keys_on_nokey": sum(
            any(blocked_command.value_type is None for blocked_command in queue)
            for queue in queues.values()
        ),
    }


def _get_memory_fields(engine: EngineCore[Session]) -> InfoFields:
    data_size, output_size = estimate_used_memory(engine), engine.get_output_size()
    used_bytes = data_size + output_size
    engine.peak_memory_bytes = max(engine.peak_memory_bytes, used_bytes)
    has_lua = engine.is_scripting_loaded or engine.libraries  # INFO must not load Lua
    return {
        "used_memory": used_bytes,
        "used_memory_human": _format_size(used_bytes),
        "used_memory_peak": engine.peak_memory_bytes,
        "used_memory_peak_human": _format_size(engine.peak_memory_bytes),
        **_get_system_memory_fields(used_bytes),
        "used_memory_dataset": data_size,
        "mem_clients_normal": output_size,
        "maxmemory": engine.settings.maxmemory,
        "maxmemory_human": _format_size(engine.settings.maxmemory),
        "maxmemory_policy": engine.settings.maxmemory_policy,
        "mem_allocator": "python",
        "lazyfree_pending_objects": 0,
        **(engine.scripting.get_memory_info() if has_lua else {}),
    }


def _get_system_memory_fields(used_bytes: int) -> InfoFields:
    with contextlib.suppress(OSError):  # these need Linux's /proc
        rss_bytes = read_rss()
        return {
            "used_memory_rss": rss_bytes,
            "used_memory_rss_human": _format_size(rss_bytes),
            "mem_fragmentation_ratio": f"{rss_bytes / used_bytes:.2f}",
            "total_system_memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        }
    return {}


def _format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.2f}{'BKMGT'[power]}" if power else f"{size}B"


def _get_stats_fields(engine: EngineCore[Session]) -> InfoFields:
    commands, stats = engine.commands.entries, engine.stats
    counters = {
        field.name: getattr(stats, field.name) for field in fields(stats) if field.type is int
    }
    command_count = sum(entry.calls for entry in commands)
    return counters | {
        "total_commands_processed": command_count,
        "instantaneous_ops_per_sec": round(
            stats.command_rate.measure_rate(command_count, engine.now)
        ),
        "keyspace_hits": sum(entry.hits for entry in commands if entry.readonly),
        "keyspace_misses": sum(entry.misses for entry in commands if entry.readonly),
        "pubsub_channels": len(engine.broker.channels.subscribers),
        "pubsub_patterns": len(engine.broker.patterns.subscribers),
        "pubsubshard_channels": len(engine.broker.shard_channels.subscribers),
        "tracking_total_keys": len(engine.invalidation_tracker.client_ids_by_key),
        "tracking_total_items": sum(
            map(len, engine.invalidation_tracker.client_ids_by_key.values())
        ),
        "tracking_total_prefixes": len(engine.invalidation_tracker.client_ids_by_prefix),
    }


def _get_command_fields(engine: EngineCore[Session]) -> InfoFields:
    return {
        f"cmdstat_{entry.name}": (
            f"calls={entry.calls},usec={entry.total_duration_ns // 1000},"
            f"usec_per_call={entry.total_duration_ns / 1000 / (entry.calls or 1):.2f},"
            f"rejected_calls={entry.rejected_calls},failed_calls={entry.failed_calls}"
        )
        for entry in engine.commands.entries
        if entry.calls or entry.rejected_calls or entry.failed_calls
    }


def _get_keyspace_fields(engine: EngineCore[Session]) -> InfoFields:
    lines = {}
    for db in engine.databases:
        if db.data:
            sample_ttls = [
                max(expires_at - engine.now, 0) for expires_at in islice(db.expires.values(), 100)
            ]
            lines[f"db{db.index}"] = (
                f"keys={len(db.data)},expires={len(db.expires)},"
                f"avg_ttl={sum(sample_ttls) // (len(sample_ttls) or 1)},"
                f"subexpiry={len(db.element_deadlines.deadline_by_item)}"
            )
    return lines


_SECTIONS: dict[str, Callable[[EngineCore[Session]], InfoFields]] = {
    "Server": _get_server_fields,
    "Clients": _get_client_fields,
    "Memory": _get_memory_fields,
    "Persistence": lambda engine: {
        "loading": int(engine.store is not None and engine.store.is_loading),
        "rdb_bgsave_in_progress": 0,
        "aof_enabled": 0,
        **(engine.snapshots.get_info_fields() if engine.snapshots else {}),
    },
    "Stats": _get_stats_fields,
    "Replication": lambda engine: {
        "role": engine.store.replication_role if engine.store else "master",
        "connected_slaves": 0,
        "master_repl_offset": 0,
    },
    "CPU": lambda engine: {
        "used_cpu_sys": f"{os.times().system:.6f}",
        "used_cpu_user": f"{os.times().user:.6f}",
        "used_cpu_sys_children": f"{os.times().children_system:.6f}",
        "used_cpu_user_children": f"{os.times().children_user:.6f}",
    },
    "Modules": lambda engine: {
        "module": [
            f"name={name.decode()},ver={version}" for name, version in MODULE_VERSIONS.items()
        ]
    },
    "Commandstats": _get_command_fields,
    "Errorstats": lambda engine: {
        f"errorstat_{code}": f"count={count}" for code, count in sorted(engine.stats.errors.items())
    },
    "Cluster": lambda engine: {"cluster_enabled": 0},
    "Keyspace": _get_keyspace_fields,
}
