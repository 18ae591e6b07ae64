"""`db.t_digest`: approximate quantiles and ranks. Queries on an empty digest return None."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_flags, prefix_with_count
from keyrail.commands.base.command import Command, R, build_noop_command
from keyrail.commands.base.key import AnyKey
from keyrail.commands.base.module_support import parse_map, require_integer, require_number
from keyrail.commands.base.replies import parse_ok
from keyrail.commands.probabilistic.estimates import EstimatedCount, EstimatedValue

_EMPTY_RANK = -2


class TDigestInfo(msgspec.Struct, frozen=True):
    """The compression, observation count and size of a t-digest."""

    compression: int
    observations: int
    size_bytes: int


def create(key: AnyKey, *, compression: int = 100) -> Command[bool]:
    """Create a digest. A higher `compression` is more accurate.

    Raises:
        ServerError: If the key exists.
    """
    args = (key, "COMPRESSION", require_integer("compression", compression, maximum=1_000_000))
    return Command(COMMAND_SPECS["TDIGEST.CREATE"], args, parse_ok)


def add(key: AnyKey, *values: float) -> Command[bool]:
    """Add `values` as observations. The digest must exist."""
    args = (key, *[require_number("a value", value) for value in values])
    return (
        Command(COMMAND_SPECS["TDIGEST.ADD"], args, parse_ok)
        if values
        else build_noop_command(True)
    )


def reset(key: AnyKey) -> Command[bool]:
    """Remove all observations."""
    return Command(COMMAND_SPECS["TDIGEST.RESET"], (key,), parse_ok)


def merge(
    destination: AnyKey, sources: Iterable[AnyKey], *, override: bool = False
) -> Command[bool]:
    """Merge `sources` into `destination`. With `override`, discard its own observations."""
    args = (destination, *prefix_with_count(sources), *encode_flags(override=override))
    return Command(COMMAND_SPECS["TDIGEST.MERGE"], args, parse_ok)


def quantile(key: AnyKey, *fractions: float) -> Command[list[EstimatedValue | None]]:
    """Return the estimated quantile for each of `fractions`, which are from 0 to 1."""
    return _build_query("TDIGEST.QUANTILE", key, fractions, _parse_value)


def cdf(key: AnyKey, *values: float) -> Command[list[EstimatedValue | None]]:
    """Return the estimated fraction of observations below each of `values`."""
    return _build_query("TDIGEST.CDF", key, values, _parse_value)


def rank(key: AnyKey, *values: float) -> Command[list[EstimatedCount | None]]:
    """Return the estimated number of observations below each value, or -1 if it is below all."""
    return _build_query("TDIGEST.RANK", key, values, _parse_rank)


def revrank(key: AnyKey, *values: float) -> Command[list[EstimatedCount | None]]:
    """Return the estimated number of observations above each value, or -1 if it is above all."""
    return _build_query("TDIGEST.REVRANK", key, values, _parse_rank)


def byrank(key: AnyKey, *ranks: int) -> Command[list[EstimatedValue | None]]:
    """Return the estimated value at each rank (0 is the smallest), or infinity if out of range."""
    return _build_query("TDIGEST.BYRANK", key, ranks, _parse_value)


def byrevrank(key: AnyKey, *ranks: int) -> Command[list[EstimatedValue | None]]:
    """Return the estimated value at each rank, where 0 is the largest."""
    return _build_query("TDIGEST.BYREVRANK", key, ranks, _parse_value)


def trimmed_mean(key: AnyKey, low: float, high: float) -> Command[EstimatedValue | None]:
    """Return the estimated mean of the observations between the quantiles `low` and `high`."""
    args = (key, require_number("low", low), require_number("high", high))
    return Command(COMMAND_SPECS["TDIGEST.TRIMMED_MEAN"], args, _parse_value)


def min(key: AnyKey) -> Command[float | None]:
    """Return the smallest observation, which is exact."""
    return Command(COMMAND_SPECS["TDIGEST.MIN"], (key,), _parse_value)


def max(key: AnyKey) -> Command[float | None]:
    """Return the largest observation, which is exact."""
    return Command(COMMAND_SPECS["TDIGEST.MAX"], (key,), _parse_value)


def info(key: AnyKey) -> Command[TDigestInfo]:
    """Return the digest's parameters and size. Raise ServerError if the key does not exist."""
    return Command(COMMAND_SPECS["TDIGEST.INFO"], (key,), _parse_info)


def _build_query(
    command_name: str, key: AnyKey, numbers: Sequence[float], parse: Callable[[Any], R]
) -> Command[list[R]]:
    if not numbers:
        return build_noop_command([])
    args = (key, *[require_number("each argument", number) for number in numbers])
    return Command(COMMAND_SPECS[command_name], args, lambda reply: list(map(parse, reply)))


def _parse_value(reply: bytes | float) -> float | None:
    return None if math.isnan(value := float(reply)) else value


def _parse_rank(reply: int) -> int | None:
    return None if reply == _EMPTY_RANK else reply


def _parse_info(reply: object) -> TDigestInfo:
    fields = parse_map(reply)
    return TDigestInfo(fields["Compression"], fields["Observations"], fields["Memory usage"])
