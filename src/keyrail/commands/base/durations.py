"""Validation of durations and timestamps, and their conversion to the units that Redis uses."""

import math
from datetime import datetime, timedelta

from keyrail.errors import ArgumentError
from keyrail.serialization.integers import describe_number, to_integer

Duration = int | float | timedelta
"""Seconds, or a timedelta."""

Millis = int | timedelta
"""Integer milliseconds, or a timedelta: for arguments that Redis defines in milliseconds."""

AbsoluteTime = int | float | datetime
"""Seconds since the Unix epoch, or a datetime that has a time zone."""

MIN_BLOCK_SECONDS = 0.002
"""Redis 6.2 truncates 0.001 to 0 milliseconds, which means no timeout."""

_MAX_DURATION_SECONDS = 2**46 / 1000  # Redis's limit for a hash field: over 2,000 years
_ZERO_DURATION = timedelta()


def to_seconds(duration: Duration, name: str = "ttl") -> float:
    """Return `duration` in seconds. Raise ArgumentError unless it is positive and finite.

    `name` is the parameter name for the error message, here and in the functions below.
    """
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    elif not isinstance(duration, float):
        if (integer := to_integer(duration)) is None:
            type_name = type(duration).__name__
            raise ArgumentError(f"{name} must be seconds or a timedelta, not {type_name}")
        duration = integer
    if not 0 < duration < _MAX_DURATION_SECONDS:
        raise ArgumentError(
            f"{name} must be finite and more than 0, not {describe_number(duration)}"
        )
    return duration


def to_milliseconds(duration: Duration, name: str = "ttl") -> int:
    """Return `duration` in milliseconds, rounded up so that it is never 0."""
    if type(duration) is int and 0 < duration < _MAX_DURATION_SECONDS:
        return duration * 1000
    return max(1, math.ceil(round(to_seconds(duration, name) * 1000, 3)))


def to_timestamp_ms(timestamp: AbsoluteTime, name: str) -> int:
    """Convert `timestamp`, in Unix seconds or an aware datetime, to Unix milliseconds."""
    if isinstance(timestamp, datetime):
        if timestamp.utcoffset() is None:
            raise ArgumentError(f"{name} must be a timezone-aware datetime, not a naive one")
        timestamp = timestamp.timestamp()
    return to_milliseconds(timestamp, name)


def require_milliseconds(duration: Millis, name: str, minimum: int = 1) -> int:
    """Return `duration` in milliseconds, or raise ArgumentError if it is below `minimum`.

    `duration` is integer milliseconds or a timedelta. A float is rejected, because the caller
    probably meant seconds.
    """
    if isinstance(duration, timedelta):
        duration = math.ceil(duration / timedelta(milliseconds=1))
    duration_ms = to_integer(duration)
    if duration_ms is None or not minimum <= duration_ms < _MAX_DURATION_SECONDS * 1000:
        raise ArgumentError(
            f"{name} must be integer milliseconds, {minimum} or more, or a timedelta, "
            f"not {describe_number(duration)}"
        )
    return duration_ms


def require_timestamp_ms(timestamp: int | datetime, name: str) -> int:
    """Convert integer Unix milliseconds or an aware datetime to Unix milliseconds."""
    if isinstance(timestamp, datetime):
        return to_timestamp_ms(timestamp, name)
    return require_milliseconds(timestamp, name)


def encode_expiry(
    ttl: Duration | None,
    ex: Duration | None,
    px: Millis | None,
    exat: AbsoluteTime | None,
    pxat: int | datetime | None,
    **exclusive_flags: bool,
) -> list[str | int]:
    """Return the expiry option of SET, GETEX and similar commands, or an empty list.

    `exclusive_flags` are alternatives to an expiry, such as `keepttl`. Raise ArgumentError if more
    than one option or flag is set.
    """
    options: list[list[str | int]] = [
        [name.upper()] for name, is_set in exclusive_flags.items() if is_set
    ]
    options += [["PX", to_milliseconds(duration)] for duration in (ttl, ex) if duration is not None]
    if px is not None:
        options.append(["PX", require_milliseconds(px, "px")])
    if exat is not None:
        options.append(["PXAT", to_timestamp_ms(exat, "exat")])
    if pxat is not None:
        options.append(["PXAT", require_timestamp_ms(pxat, "pxat")])
    if len(options) > 1:
        raise ArgumentError(
            f"ttl, ex, px, exat, pxat and {', '.join(exclusive_flags)} cannot be combined"
            f" (got {len(options)} of them)"
        )
    return options[0] if options else []


def to_block_seconds(timeout: Duration) -> float:
    """Return a blocking command's timeout, rounded up so that the server never reads it as 0."""
    return max(MIN_BLOCK_SECONDS, to_milliseconds(timeout, "timeout") / 1000)


def to_seconds_or_zero(duration: Duration, name: str) -> float:
    """Return `duration` as `to_seconds` does, but also accept zero."""
    return 0.0 if duration in (0, _ZERO_DURATION) else to_seconds(duration, name)
