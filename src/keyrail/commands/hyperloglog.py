"""HyperLogLog: an estimate of the number of distinct items, in at most 12 KiB per key."""

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_values
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.key import AnyKey, KeyOf, T
from keyrail.commands.base.replies import parse_ok


def pfadd(key: KeyOf[T], *items: T) -> Command[bool]:
    """Add `items`, and return whether the estimate may have changed."""
    return Command(COMMAND_SPECS["PFADD"], (key, *encode_values(key, items)), bool)


def pfcount(*keys: AnyKey) -> Command[int]:
    """Return the estimated cardinality of the union of `keys`. The standard error is 0.81%."""
    return Command(COMMAND_SPECS["PFCOUNT"], keys, int) if keys else build_noop_command(0)


def pfmerge(dest: AnyKey, *sources: AnyKey) -> Command[bool]:
    """Merge `sources` into `dest`."""
    return Command(COMMAND_SPECS["PFMERGE"], (dest, *sources), parse_ok)
