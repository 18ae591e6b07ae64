"""`db.cuckoo`: set membership with false positives, from which items can be removed."""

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
)
from keyrail.errors import Outcome, ServerError


class CuckooInfo(msgspec.Struct, frozen=True):
    """The item counts, sub-filter count and size of a cuckoo filter."""

    items: int
    deleted: int
    filters: int
    size_bytes: int


def reserve(
    key: AnyKey, capacity: int, *, bucket_size: int = 2, expansion: int = 1
) -> Command[bool]:
    """Create a filter for `capacity` items.

    When the filter is full, the server adds a sub-filter that is `expansion` times larger. If
    `expansion` is 0, it rejects further items. A larger `bucket_size` raises both the fill rate and
    the false positive rate.

    Raises:
        ServerError: If the key exists.
    """
    check_size_limit(require_integer("capacity", capacity))
    bucket_args = ("BUCKETSIZE", require_integer("bucket_size", bucket_size, 1, 255))
    scaling_args = ("EXPANSION", require_integer("expansion", expansion, 0, 64))
    return Command(
        COMMAND_SPECS["CF.RESERVE"], (key, capacity, *bucket_args, *scaling_args), parse_ok
    )


def add(key: KeyOf[T], item: T) -> Command[bool]:
    """Add `item`, even if it is already present. Raise ServerError if the filter is full."""
    return Command(COMMAND_SPECS["CF.ADD"], (key, get_key_codec(key).encode(item)), bool)


def addnx(key: KeyOf[T], item: T) -> Command[CertainlyNew]:
    """Add `item` unless it is probably present, and return whether it was added."""
    return Command(COMMAND_SPECS["CF.ADDNX"], (key, get_key_codec(key).encode(item)), bool)


def insert(key: KeyOf[T], *items: T) -> Command[list[bool]]:
    """Add `items`, and return one bool per item: False if the filter was full."""
    args = (key, "ITEMS", *encode_values(key, items))
    return (
        Command(COMMAND_SPECS["CF.INSERT"], args, parse_booleans)
        if items
        else build_noop_command([])
    )


def insertnx(key: KeyOf[T], *items: T) -> Command[list[CertainlyNew]]:
    """Return the result of `addnx` for each of `items`. Raise ServerError if the filter is full."""
    args = (key, "ITEMS", *encode_values(key, items))
    if not items:
        return build_noop_command([])
    return Command(COMMAND_SPECS["CF.INSERTNX"], args, _parse_insertnx_reply)


def exists(key: KeyOf[T], item: T) -> Command[MaybePresent]:
    """Return True if `item` is probably present, and False if it is not."""
    return Command(COMMAND_SPECS["CF.EXISTS"], (key, get_key_codec(key).encode(item)), bool)


def mexists(key: KeyOf[T], *items: T) -> Command[list[MaybePresent]]:
    """Return the result of `exists` for each of `items`."""
    args = (key, *encode_values(key, items))
    return (
        Command(COMMAND_SPECS["CF.MEXISTS"], args, parse_booleans)
        if items
        else build_noop_command([])
    )


def count(key: KeyOf[T], item: T) -> Command[EstimatedCount]:
    """Return the estimated number of copies of `item`, which can be too high."""
    return Command(COMMAND_SPECS["CF.COUNT"], (key, get_key_codec(key).encode(item)), int)


def delete(key: KeyOf[T], item: T) -> Command[bool]:
    """Remove one copy of `item`. Deleting an item that was never added can remove another item."""
    return Command(COMMAND_SPECS["CF.DEL"], (key, get_key_codec(key).encode(item)), bool)


def info(key: AnyKey) -> Command[CuckooInfo]:
    """Return the filter's item counts and size. Raise ServerError if the key does not exist."""
    return Command(COMMAND_SPECS["CF.INFO"], (key,), _parse_info)


def _parse_insertnx_reply(reply: list[int]) -> list[bool]:
    if -1 in reply:
        reason = f"the filter is full: the first item not added is at index {reply.index(-1)}"
        raise ServerError(reason, outcome=Outcome.RAN, command="CF.INSERTNX")
    return parse_booleans(reply)


def _parse_info(reply: object) -> CuckooInfo:
    names = ("Number of items inserted", "Number of items deleted", "Number of filters", "Size")
    return CuckooInfo(*map(parse_map(reply).__getitem__, names))
