"""`db.top_k`: the approximately most frequent items, with false positives and false negatives."""

import builtins
from collections.abc import Mapping
from typing import Generic

import msgspec

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_values
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec
from keyrail.commands.base.module_support import parse_map, require_integer
from keyrail.commands.base.replies import iterate_pairs, parse_ok
from keyrail.commands.probabilistic.estimates import (
    MaybePresent,
    check_size_limit,
    encode_increments,
    parse_booleans,
    require_probability,
)


class TopKItem(msgspec.Struct, Generic[T], frozen=True):
    """An item of a top-k list, with an estimate of how often it was added."""

    item: T
    estimated_count: int


class TopKInfo(msgspec.Struct, frozen=True):
    """The parameters with which a top-k list was created."""

    k: int
    width: int
    depth: int
    decay: float


# The operation `list` shadows the built-in type in this module.
EvictedItems = builtins.list[T | None]
"""For each item added, the item that it evicted from the list, or None."""
TopKItems = builtins.list[TopKItem[T]]
MembershipResults = builtins.list[MaybePresent]


def reserve(
    key: AnyKey, k: int, *, width: int | None = None, depth: int = 7, decay: float = 0.9
) -> Command[bool]:
    """Create a structure that tracks the `k` most frequent items.

    Its accuracy depends on `depth` rows of `width` counters. `width` defaults to `8 * k`.

    Raises:
        ServerError: If the key exists.
    """
    require_integer("k", k, maximum=1_000_000)
    width = 8 * k if width is None else width
    check_size_limit(8 * require_integer("width", width) * require_integer("depth", depth))
    args = (key, k, width, depth, require_probability("decay", decay))
    return Command(COMMAND_SPECS["TOPK.RESERVE"], args, parse_ok)


def add(key: KeyOf[T], *items: T) -> Command[EvictedItems[T]]:
    """Increment the count of each of `items` by 1.

    Return one result per item: the item that it evicted from the top-k list, or None.
    """
    args = (key, *encode_values(key, items))
    if not items:
        return build_noop_command([])
    return Command(COMMAND_SPECS["TOPK.ADD"], args, get_key_codec(key).decode_optional_list)


def incrby(key: KeyOf[T], amounts: Mapping[T, int]) -> Command[EvictedItems[T]]:
    """Add `amounts`, each at most 100,000, to the item counts. The result is that of `add`."""
    args = (key, *encode_increments(key, amounts, maximum=100_000))
    parse = get_key_codec(key).decode_optional_list
    return Command(COMMAND_SPECS["TOPK.INCRBY"], args, parse) if amounts else build_noop_command([])


def query(key: KeyOf[T], *items: T) -> Command[MembershipResults]:
    """Return whether each item is probably among the most frequent."""
    args = (key, *encode_values(key, items))
    return (
        Command(COMMAND_SPECS["TOPK.QUERY"], args, parse_booleans)
        if items
        else build_noop_command([])
    )


def list(key: KeyOf[T]) -> Command[TopKItems[T]]:
    """Return the probably most frequent items with their estimated counts, highest first."""
    decode = get_key_codec(key).decode
    args = (key, "WITHCOUNT")
    return Command(
        COMMAND_SPECS["TOPK.LIST"],
        args,
        lambda reply: [TopKItem(decode(item), count) for item, count in iterate_pairs(reply)],
    )


def info(key: AnyKey) -> Command[TopKInfo]:
    """Return the structure's parameters. Raise ServerError if the key does not exist."""
    return Command(COMMAND_SPECS["TOPK.INFO"], (key,), _parse_info)


def _parse_info(reply: object) -> TopKInfo:
    fields = parse_map(reply)
    return TopKInfo(fields["k"], fields["width"], fields["depth"], float(fields["decay"]))
