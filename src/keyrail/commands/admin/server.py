"""Server-wide diagnostics."""

import re
from datetime import datetime, timedelta
from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.options import INFO_SECTIONS
from keyrail.commands.admin.parsing import (
    decode_strings,
    make_records_parser,
    parse_fields,
    parse_info,
    parse_record,
    parse_timestamp,
)
from keyrail.commands.admin.records import (
    ClientInfo,
    FunctionInfo,
    FunctionStats,
    InfoValue,
    LatencyEvent,
    LatencyHistogram,
    Library,
    Module,
    RunningFunction,
    SlowCommand,
)
from keyrail.commands.base.arguments import encode_options
from keyrail.commands.base.command import Command
from keyrail.commands.base.replies import iterate_pairs
from keyrail.protocol.info import parse_assignments

_TRUNCATION_MARKER = re.compile(r"\.\.\. \((\d+) more arguments\)")


def info(*sections: str) -> Command[dict[str, InfoValue]]:
    """Return the fields of INFO by name, with numeric values converted to int or float."""
    return Command(
        INFO_SECTIONS if len(sections) > 1 else COMMAND_SPECS["INFO"], sections, parse_info
    )


def dbsize() -> Command[int]:
    """Return the number of keys in the database, across all namespaces."""
    return Command(COMMAND_SPECS["DBSIZE"], (), int)


def time() -> Command[datetime]:
    """Return the server's current time."""
    return Command(COMMAND_SPECS["TIME"], (), _parse_time)


def _parse_time(reply: list[bytes]) -> datetime:
    return parse_timestamp(int(reply[0])) + timedelta(microseconds=int(reply[1]))


def lastsave() -> Command[datetime]:
    """Return the time of the last successful snapshot."""
    return Command(COMMAND_SPECS["LASTSAVE"], (), parse_timestamp)


def acl_whoami() -> Command[str]:
    """Return the ACL user name of the admin connection."""
    return Command(COMMAND_SPECS["ACL WHOAMI"], (), decode_strings)


def module_list() -> Command[list[Module]]:
    """Return the loaded modules, without their paths and arguments."""
    return Command(COMMAND_SPECS["MODULE LIST"], (), make_records_parser(Module))


def slowlog_get(count: int = 10) -> Command[list[SlowCommand]]:
    """Return the latest `count` slow commands (-1 for all), newest first, without arguments."""
    return Command(
        COMMAND_SPECS["SLOWLOG GET"], (count,), lambda reply: list(map(_parse_slow_command, reply))
    )


def _parse_slow_command(entry: list[Any]) -> SlowCommand:
    entry_id, seconds, microseconds, argv, address, client_name = decode_strings(entry[:6])
    spec = COMMAND_SPECS.get(" ".join(argv[:2]).upper()) or COMMAND_SPECS.get(argv[0].upper())
    argument_count = len(argv) - (len(spec.name_parts) if spec else 1)
    # The slow log replaces the 32nd argument with the number of arguments that it omitted.
    if len(argv) == 32 and (truncation := _TRUNCATION_MARKER.fullmatch(argv[-1])):
        argument_count += int(truncation[1]) - 1
    command = spec.name if spec else "UNKNOWN"
    return SlowCommand(
        entry_id,
        parse_timestamp(seconds),
        microseconds,
        command,
        argument_count,
        address,
        client_name,
    )


def slowlog_len() -> Command[int]:
    """Return the number of entries in the slow log."""
    return Command(COMMAND_SPECS["SLOWLOG LEN"], (), int)


def latency_latest() -> Command[list[LatencyEvent]]:
    """Return the latest latency spike of each event type; empty if the latency monitor is off."""
    return Command(COMMAND_SPECS["LATENCY LATEST"], (), _parse_latency_events)


def _parse_latency_events(reply: list[Any]) -> list[LatencyEvent]:
    return [
        LatencyEvent(decode_strings(event[0]), parse_timestamp(event[1]), event[2], event[3])
        for event in reply
    ]


def latency_history(event: str) -> Command[list[tuple[datetime, int]]]:
    """Return the latency spikes of `event` as (time, duration in milliseconds) pairs."""
    return Command(COMMAND_SPECS["LATENCY HISTORY"], (event,), _parse_latency_history)


def _parse_latency_history(reply: list[Any]) -> list[tuple[datetime, int]]:
    return [(parse_timestamp(seconds), milliseconds) for seconds, milliseconds in reply]


def latency_histogram(*commands: str) -> Command[dict[str, LatencyHistogram]]:
    """Return the latency histograms of `commands`, or of every command that has run."""
    return Command(COMMAND_SPECS["LATENCY HISTOGRAM"], commands, _parse_histograms)


def _parse_histograms(reply: Any) -> dict[str, LatencyHistogram]:
    histograms = {
        decode_strings(name): parse_fields(histogram) for name, histogram in iterate_pairs(reply)
    }
    return {
        name: LatencyHistogram(histogram["calls"], dict(iterate_pairs(histogram["histogram_usec"])))
        for name, histogram in histograms.items()
    }


def memory_stats() -> Command[dict[str, int | float]]:
    """Return the fields of MEMORY STATS by name. Per-database names start with `db.N`."""
    return Command(COMMAND_SPECS["MEMORY STATS"], (), _parse_memory_stats)


def _parse_memory_stats(reply: Any, prefix: str = "") -> dict[str, int | float]:
    stats: dict[str, int | float] = {}
    for name, value in iterate_pairs(reply):
        if isinstance(value, list | dict):
            stats |= _parse_memory_stats(value, f"{prefix}{decode_strings(name)}.")
        else:
            stats[prefix + decode_strings(name)] = value if isinstance(value, int) else float(value)
    return stats


def client_list(type: str | None = None) -> Command[list[ClientInfo]]:
    """Return all connections, or those of one `type`: "normal", "master", "replica" or "pubsub"."""
    return Command(COMMAND_SPECS["CLIENT LIST"], encode_options(type=type), _parse_clients)


def client_info() -> Command[ClientInfo]:
    """Return information about the admin connection itself."""
    return Command(COMMAND_SPECS["CLIENT INFO"], (), lambda reply: _parse_clients(reply)[0])


def _parse_clients(reply: bytes) -> list[ClientInfo]:
    return [
        parse_record(ClientInfo, parse_assignments(line, " "))
        for line in decode_strings(reply).splitlines()
    ]


def function_list(library: str | None = None) -> Command[list[Library]]:
    """Return the libraries whose names match the glob pattern `library`, without their code."""
    return Command(
        COMMAND_SPECS["FUNCTION LIST"], encode_options(libraryname=library), _parse_libraries
    )


def _parse_libraries(reply: list[Any]) -> list[Library]:
    parse_functions = make_records_parser(FunctionInfo)
    return [
        parse_record(
            Library, library, functions=parse_functions(parse_fields(library)["functions"])
        )
        for library in reply
    ]


def function_stats() -> Command[FunctionStats]:
    """Return the library and function counts, and the running function without its arguments."""
    return Command(COMMAND_SPECS["FUNCTION STATS"], (), _parse_function_stats)


def _parse_function_stats(reply: Any) -> FunctionStats:
    stats = parse_fields(reply)
    engines = [parse_fields(counts) for _, counts in iterate_pairs(stats["engines"])]
    return FunctionStats(
        parse_record(RunningFunction, stats["running_script"]) if stats["running_script"] else None,
        sum(engine["libraries_count"] for engine in engines),
        sum(engine["functions_count"] for engine in engines),
    )
