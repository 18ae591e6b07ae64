"""The MEMORY subcommands. All sizes but RSS are the engine's estimates."""

import gc
import sys

from keyrail.server.commands.info import collect_info_fields
from keyrail.server.engine.memory import estimate_key_size
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import OptionReader, require_keyword, require_non_negative
from keyrail.server.protocol.errors import SYNTAX_ERROR
from keyrail.server.protocol.replies import Reply, VerbatimString

_NEAR_LIMIT_FRACTION = 0.9
_LARGE_OUTPUT_BYTES = 32 << 20


@command("MEMORY USAGE")
def memory_usage(session: Session, key: bytes, *arguments: bytes) -> Reply:
    options = OptionReader(arguments)
    for option in options:
        require_keyword(option, b"SAMPLES")
        require_non_negative(options.read_value(), SYNTAX_ERROR)
    if (value := session.db.lookup(key, ())) is None:
        return None
    source = None if isinstance(value, bytes) else value.source
    return estimate_key_size(session.db, key) + (source.unloaded_bytes if source else 0)


@command("MEMORY STATS")
def memory_stats(session: Session) -> Reply:
    sizes = _get_memory_sizes(session)
    used_bytes, data_bytes = sizes["used_memory"], sizes["used_memory_dataset"]
    key_count = sum(len(db.data) for db in session.engine.databases)
    stats: dict[bytes, Reply] = {
        b"peak.allocated": sizes["used_memory_peak"],
        b"total.allocated": used_bytes,
        b"clients.normal": sizes["mem_clients_normal"],
        b"keys.count": key_count,
        b"keys.bytes-per-key": data_bytes // key_count if key_count else 0,
        b"dataset.bytes": data_bytes,
        b"dataset.percentage": 100 * data_bytes / used_bytes,
        b"peak.percentage": 100 * used_bytes / sizes["used_memory_peak"],
    }
    if rss_bytes := sizes.get("used_memory_rss"):
        stats[b"fragmentation"] = rss_bytes / used_bytes
        stats[b"fragmentation.bytes"] = rss_bytes - used_bytes
    return stats


@command("MEMORY DOCTOR")
def memory_doctor(session: Session) -> Reply:
    sizes, findings = _get_memory_sizes(session), []
    data_bytes, max_bytes = sizes["used_memory_dataset"], sizes["maxmemory"]
    if not max_bytes:
        findings.append("There is no memory limit: set one with --max-memory.")
    elif session.engine.store is None and data_bytes > max_bytes * _NEAR_LIMIT_FRACTION:
        findings.append(f"The data uses {data_bytes} of the {max_bytes} bytes of --max-memory.")
    if (output_bytes := sizes["mem_clients_normal"]) > _LARGE_OUTPUT_BYTES:
        findings.append(f"Clients have {output_bytes} unread bytes: see `omem` in CLIENT LIST.")
    return VerbatimString("\n".join(findings or ["No memory problem was found."]).encode() + b"\n")


@command("MEMORY MALLOC-STATS")
def memory_malloc_stats(session: Session) -> Reply:
    """Report the statistics of Python's allocator and cycle collector."""
    lines = [f"allocated blocks: {sys.getallocatedblocks()}"]
    lines += [
        f"generation {index}: {stats['collections']} collections freed {stats['collected']} objects"
        for index, stats in enumerate(gc.get_stats())
    ]
    return VerbatimString("\n".join(lines).encode() + b"\n")


def _get_memory_sizes(session: Session) -> dict[str, int]:
    fields = collect_info_fields(session.engine, "Memory")
    return {name: value for name, value in fields.items() if isinstance(value, int)}
