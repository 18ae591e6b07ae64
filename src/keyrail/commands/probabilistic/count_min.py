"""`db.count_min`: item counts that can be overestimated but never underestimated."""

import math
from collections.abc import Iterable, Mapping

import msgspec

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_values, prefix_with_count
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.key import AnyKey, KeyOf, T
from keyrail.commands.base.module_support import (
    parse_map,
    raise_first_error,
    require_integer,
)
from keyrail.commands.base.replies import parse_integers, parse_ok
from keyrail.commands.probabilistic import estimates
from keyrail.commands.probabilistic.estimates import (
    EstimatedCount,
    check_size_limit,
    encode_increments,
)


class CountMinInfo(msgspec.Struct, frozen=True):
    """The dimensions of a count-min sketch, and the sum of its increments."""

    width: int
    depth: int
    total: int


def initbydim(key: AnyKey, width: int, depth: int) -> Command[bool]:
    """Create a sketch of `depth` rows of `width` counters. Raise ServerError if the key exists."""
    check_size_limit(4 * require_integer("width", width) * require_integer("depth", depth))
    return Command(COMMAND_SPECS["CMS.INITBYDIM"], (key, width, depth), parse_ok)


def initbyprob(key: AnyKey, error: float, probability: float) -> Command[bool]:
    """Create a sketch that is sized for an error bound.

    `probability` is the maximum probability that a count is overestimated by more than the
    fraction `error` of the total.
    """
    error = estimates.require_probability("error", error)
    probability = estimates.require_probability("probability", probability)
    check_size_limit(4 * 2 / error * math.ceil(-math.log2(probability)))
    return Command(COMMAND_SPECS["CMS.INITBYPROB"], (key, error, probability), parse_ok)


def incrby(key: KeyOf[T], amounts: Mapping[T, int]) -> Command[list[EstimatedCount]]:
    """Add `amounts` to the item counts, and return the new estimates. The sketch must exist."""
    args = (key, *encode_increments(key, amounts, maximum=2**32 - 1))
    if not amounts:
        return build_noop_command([])
    return Command(COMMAND_SPECS["CMS.INCRBY"], args, raise_first_error)


def query(key: KeyOf[T], *items: T) -> Command[list[EstimatedCount]]:
    """Return the estimated count of each of `items`."""
    args = (key, *encode_values(key, items))
    return (
        Command(COMMAND_SPECS["CMS.QUERY"], args, parse_integers)
        if items
        else build_noop_command([])
    )


def merge(destination: AnyKey, sources: Iterable[AnyKey]) -> Command[bool]:
    """Replace the counts of `destination` with the sum of `sources`. All dimensions must match."""
    return Command(COMMAND_SPECS["CMS.MERGE"], (destination, *prefix_with_count(sources)), parse_ok)


def info(key: AnyKey) -> Command[CountMinInfo]:
    """Return the sketch's dimensions and total count. Raise ServerError if the key is missing."""
    return Command(COMMAND_SPECS["CMS.INFO"], (key,), _parse_info)


def _parse_info(reply: object) -> CountMinInfo:
    fields = parse_map(reply)
    return CountMinInfo(fields["width"], fields["depth"], fields["count"])
