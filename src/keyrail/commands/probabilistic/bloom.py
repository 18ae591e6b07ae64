"""`db.bloom`: set membership with false positives, and no false negatives."""

import math

import msgspec

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_values
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec
from keyrail.commands.base.module_support import parse_map, require_integer
from keyrail.commands.base.replies import parse_ok
from keyrail.commands.probabilistic.estimates import (
    CertainlyNew,
    EstimatedCount,
    MaybePresent,
    check_size_limit,
    parse_booleans,
    require_probability,
)


class BloomInfo(msgspec.Struct, frozen=True):
    """The capacity, item count, sub-filter count and size of a Bloom filter."""

    capacity: int
    estimated_items: int
    filters: int
    size_bytes: int


def reserve(key: AnyKey, error_rate: float, capacity: int, *, expansion: int = 2) -> Command[bool]:
    """Create a filter for `capacity` items with the false positive rate `error_rate`.

    When the filter is full, the server adds a sub-filter that is `expansion` times larger. If
    `expansion` is 0, it rejects further items.

    Raises:
        ServerError: If the key exists.
    """
    rate = require_probability("error_rate", error_rate)
    check_size_limit(
        require_integer("capacity", capacity) * -math.log(rate / 2) / math.log(2) ** 2 / 8
    )
    scaling_args = (
        ("EXPANSION", expansion)
        if require_integer("expansion", expansion, 0, 64)
        else ("NONSCALING",)
    )
    return Command(COMMAND_SPECS["BF.RESERVE"], (key, rate, capacity, *scaling_args), parse_ok)


def add(key: KeyOf[T], item: T) -> Command[CertainlyNew]:
    """Add `item`, and return False if it was probably present already.

    A missing filter is created with the server's default sizes.
    """
    return Command(COMMAND_SPECS["BF.ADD"], (key, get_key_codec(key).encode(item)), bool)


def madd(key: KeyOf[T], *items: T) -> Command[list[CertainlyNew]]:
    """Add `items`, and return the result of `add` for each."""
    if not items:
        return build_noop_command([])
    return Command(COMMAND_SPECS["BF.MADD"], (key, *encode_values(key, items)), parse_booleans)


def exists(key: KeyOf[T], item: T) -> Command[MaybePresent]:
    """Return True if `item` was probably added, and False if it certainly was not."""
    return Command(COMMAND_SPECS["BF.EXISTS"], (key, get_key_codec(key).encode(item)), bool)


def mexists(key: KeyOf[T], *items: T) -> Command[list[MaybePresent]]:
    """Return the result of `exists` for each of `items`."""
    args = (key, *encode_values(key, items))
    return (
        Command(COMMAND_SPECS["BF.MEXISTS"], args, parse_booleans)
        if items
        else build_noop_command([])
    )


def card(key: AnyKey) -> Command[EstimatedCount]:
    """Return the estimated number of distinct items added. False positives make it slightly low."""
    return Command(COMMAND_SPECS["BF.CARD"], (key,), int)


def info(key: AnyKey) -> Command[BloomInfo]:
    """Return the filter's capacity and size. Raise ServerError if the key does not exist."""
    return Command(COMMAND_SPECS["BF.INFO"], (key,), _parse_info)


def _parse_info(reply: object) -> BloomInfo:
    names = ("Capacity", "Number of items inserted", "Number of filters", "Size")
    return BloomInfo(*map(parse_map(reply).__getitem__, names))
