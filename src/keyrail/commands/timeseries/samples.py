"""Samples, and the timestamp and aggregation arguments that select them."""

from datetime import UTC, datetime, timedelta
from typing import Any, Literal, get_args

from keyrail.commands.base.durations import Duration, to_milliseconds
from keyrail.commands.base.module_support import require_integer
from keyrail.errors import ArgumentError
from keyrail.protocol.parse_hints import ParseHint, attach_parse_hint

Timestamp = int | datetime
"""Milliseconds since the Unix epoch, or a datetime that has a time zone."""

Sample = tuple[int, float]
"""A tuple of a timestamp in Unix milliseconds and a value."""

Aggregation = Literal[
    "avg",
    "sum",
    "min",
    "max",
    "range",
    "count",
    "first",
    "last",
    "twa",
    "std.p",
    "std.s",
    "var.p",
    "var.s",
]

_AGGREGATIONS = get_args(Aggregation)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def encode_timestamp(timestamp: object, default: str) -> int | str:
    """Return `timestamp` in milliseconds, or `default` ("*", "-" or "+") if it is None."""
    if timestamp is None or timestamp == default:
        return default
    if isinstance(timestamp, datetime):
        if timestamp.utcoffset() is None:
            raise ArgumentError("timestamp must be a timezone-aware datetime, not a naive one")
        timestamp = (timestamp - _EPOCH) // _MILLISECOND
    return require_integer("timestamp (in milliseconds)", timestamp, 0, 2**62)


def encode_aggregation(
    aggregation: Aggregation | None, bucket: Duration | None
) -> tuple[str | int, ...]:
    """Return the AGGREGATION option, or an empty tuple if neither argument is set."""
    if aggregation is None and bucket is None:
        return ()
    if aggregation is None or bucket is None or aggregation not in _AGGREGATIONS:
        raise ArgumentError(
            "bucket and aggregation must be passed together, and aggregation must be one of "
            f"{_AGGREGATIONS} (got aggregation={aggregation!r}, bucket={bucket!r})"
        )
    return "AGGREGATION", aggregation, to_milliseconds(bucket, "bucket")


def parse_sample(reply: list[Any]) -> Sample | None:
    return (reply[0], float(reply[1])) if reply else None


def parse_samples(reply: list[Any]) -> list[Sample]:
    if reply and type(reply[0][1]) is float:
        return list(map(tuple, reply))
    return [(timestamp, float(value)) for timestamp, value in reply]


attach_parse_hint(parse_samples, ParseHint(items=parse_samples))
