"""Create, write and describe a series. Every operation that can create one takes a retention."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import msgspec

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_options
from keyrail.commands.base.command import Command, R, build_noop_command, build_scoped_command
from keyrail.commands.base.durations import Duration, to_milliseconds
from keyrail.commands.base.key import AnyKey, get_key_name
from keyrail.commands.base.module_support import (
    parse_map,
    raise_first_error,
    require_number,
)
from keyrail.commands.base.replies import parse_ok
from keyrail.commands.base.scope import Scope, decode_name
from keyrail.commands.timeseries.labels import OPTION_NAME, Labels, encode_labels, parse_labels
from keyrail.commands.timeseries.samples import (
    Aggregation,
    Timestamp,
    encode_aggregation,
    encode_timestamp,
)
from keyrail.errors import ArgumentError, ServerError

DuplicatePolicy = Literal["block", "first", "last", "min", "max", "sum"]
"""How a sample is handled if the series already has one with the same timestamp."""


class Rule(msgspec.Struct, frozen=True):
    """A compaction rule, which aggregates a series into the series `destination`."""

    destination: str
    aggregation: str
    bucket: float
    """The bucket duration in seconds."""


class SeriesInfo(msgspec.Struct, frozen=True):
    """The settings and the size of a series."""

    samples: int
    first_timestamp: int | None
    last_timestamp: int | None
    retention: float
    """In seconds. 0 means unlimited, which only another client can set."""
    labels: dict[str, str]
    rules: list[Rule]
    """The compaction rules whose destination this client may access."""
    size_bytes: int


def create(
    key: AnyKey,
    *,
    retention: Duration,
    labels: Labels | None = None,
    duplicates: DuplicatePolicy = "block",
) -> Command[bool]:
    """Create a series that keeps samples at most `retention` older than its newest sample.

    `duplicates` determines how a second sample with the same timestamp is handled.

    Raises:
        ServerError: If the key exists.
    """
    args = (
        key,
        *_encode_retention(retention),
        "DUPLICATE_POLICY",
        _require_duplicate_policy(duplicates),
    )
    return _build_labelled_command("TS.CREATE", args, labels, parse_ok)


def alter(
    key: AnyKey,
    *,
    retention: Duration | None = None,
    labels: Labels | None = None,
    duplicates: DuplicatePolicy | None = None,
) -> Command[bool]:
    """Change the settings that are not None. `labels` replaces all existing labels."""
    args = [
        key,
        *encode_options(duplicate_policy=duplicates and _require_duplicate_policy(duplicates)),
    ]
    args += () if retention is None else _encode_retention(retention)
    if labels is None:
        return Command(COMMAND_SPECS["TS.ALTER"], args, parse_ok)
    return _build_labelled_command("TS.ALTER", tuple(args), labels, parse_ok)


def add(
    key: AnyKey,
    timestamp: Timestamp | Literal["*"] | None,
    value: float,
    *,
    retention: Duration | None = None,
    labels: Labels | None = None,
) -> Command[int]:
    """Add a sample, and return its timestamp. A `timestamp` of None uses the server's clock.

    If `retention` is set, a missing series is created with it and with `labels`.

    Raises:
        ServerError: If the series is missing and `retention` is None.
    """
    args = (key, encode_timestamp(timestamp, "*"), require_number("value", value))
    if retention is not None:
        return _build_labelled_command(
            "TS.ADD", (*args, *_encode_retention(retention)), labels, int
        )
    if labels is not None:
        raise ArgumentError(
            "labels requires retention, because it applies only when add creates the series"
        )
    # Unlike TS.ADD, TS.MADD never creates a series.
    return Command(COMMAND_SPECS["TS.MADD"], args, _parse_single_timestamp)


def madd(
    samples: Iterable[tuple[AnyKey, Timestamp | Literal["*"] | None, float]],
) -> Command[list[int]]:
    """Add (key, timestamp, value) samples to existing series, and return their timestamps.

    Raises:
        ServerError: If a sample is rejected. The other samples are still added.
    """
    args: list[Any] = []
    for key, timestamp, value in samples:
        args += key, encode_timestamp(timestamp, "*"), require_number("value", value)
    return (
        Command(COMMAND_SPECS["TS.MADD"], args, _parse_timestamps)
        if args
        else build_noop_command([])
    )


def incrby(
    key: AnyKey,
    amount: float,
    *,
    retention: Duration,
    timestamp: Timestamp | None = None,
    labels: Labels | None = None,
) -> Command[int]:
    """Add a sample that is the newest value plus `amount`, creating the series if it is missing."""
    timestamp_args = ("TIMESTAMP", encode_timestamp(timestamp, "*"))
    args = (key, require_number("amount", amount), *timestamp_args, *_encode_retention(retention))
    return _build_labelled_command("TS.INCRBY", args, labels, int)


def delete(key: AnyKey, start: Timestamp, end: Timestamp) -> Command[int]:
    """Delete the samples from `start` to `end` inclusive, and return their number."""
    if start is None or end is None:
        raise ArgumentError("delete requires both start and end")
    args = (key, encode_timestamp(start, "-"), encode_timestamp(end, "+"))
    return Command(COMMAND_SPECS["TS.DEL"], args, int)


def createrule(
    source: AnyKey, destination: AnyKey, aggregation: Aggregation, bucket: Duration
) -> Command[bool]:
    """Aggregate each future `bucket` of `source` into `destination`. Both series must exist."""
    args = (source, destination, *encode_aggregation(aggregation, bucket))
    return Command(COMMAND_SPECS["TS.CREATERULE"], args, parse_ok)


def deleterule(source: AnyKey, destination: AnyKey) -> Command[bool]:
    """Delete a compaction rule. `destination` keeps its samples."""
    return Command(COMMAND_SPECS["TS.DELETERULE"], (source, destination), parse_ok)


def info(key: AnyKey) -> Command[SeriesInfo]:
    """Return the settings and size of a series. Raise ServerError if the key does not exist."""
    spec = COMMAND_SPECS["TS.INFO"]
    return build_scoped_command(
        spec, lambda scope: Command(spec, (key,), lambda reply: _parse_info(scope, reply))
    )


def _encode_retention(retention: Duration) -> tuple[str, int]:
    return "RETENTION", to_milliseconds(retention, "retention")


def _require_duplicate_policy(duplicates: str) -> str:
    if duplicates not in get_args(DuplicatePolicy):
        raise ArgumentError(
            f"duplicates must be one of {get_args(DuplicatePolicy)}, not {duplicates!r}"
        )
    return duplicates


def _build_labelled_command(
    command_name: str, args: tuple[Any, ...], labels: Labels | None, parse: Callable[[Any], R]
) -> Command[R]:
    def bind_scope(scope: Scope) -> Command[R]:
        if OPTION_NAME.match(scope.prefix + get_key_name(args[0])):
            raise ArgumentError(
                "key must not be an option name of the command: the server would parse it as one"
            )
        return Command(COMMAND_SPECS[command_name], (*args, *encode_labels(scope, labels)), parse)

    return build_scoped_command(COMMAND_SPECS[command_name], bind_scope)


def _parse_timestamps(reply: list[Any]) -> list[int]:
    try:
        return raise_first_error(reply)
    except ServerError as error:
        if "not a TSDB key" in error.detail:
            error.add_note("Create the series first, or pass retention= to add.")
        raise


def _parse_single_timestamp(reply: list[Any]) -> int:
    return reply[0] if type(reply[0]) is int else _parse_timestamps(reply)[0]


def _parse_info(scope: Scope, reply: object) -> SeriesInfo:
    fields = parse_map(reply)
    rules, sample_count = fields["rules"], fields["totalSamples"]
    if isinstance(rules, dict):
        rules = [(key, *rule) for key, rule in rules.items()]
    return SeriesInfo(
        samples=sample_count,
        first_timestamp=fields["firstTimestamp"] if sample_count else None,
        last_timestamp=fields["lastTimestamp"] if sample_count else None,
        retention=fields["retentionTime"] / 1000,
        labels=parse_labels(fields["labels"]),
        rules=[
            Rule(scope.strip_namespace(key), aggregation.decode().lower(), bucket / 1000)
            for key, bucket, aggregation, *_ in rules
            if scope.allows_name(decode_name(key))
        ],
        size_bytes=fields["memoryUsage"],
    )
