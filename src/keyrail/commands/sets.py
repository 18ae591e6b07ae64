"""Sets. Members are encoded with the key's codec. To read a whole set, use `sscan_iter`."""

from collections.abc import Iterable

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import (
    encode_values,
    prefix_with_count,
    require_sample_size,
    to_list,
)
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec


def sadd(key: KeyOf[T], *members: T) -> Command[int]:
    """Add `members`, and return the number that were new."""
    if not members:
        return build_noop_command(0)
    return Command(COMMAND_SPECS["SADD"], (key, *encode_values(key, members)), int)


def srem(key: KeyOf[T], *members: T) -> Command[int]:
    """Remove `members`, and return the number that existed."""
    if not members:
        return build_noop_command(0)
    return Command(COMMAND_SPECS["SREM"], (key, *encode_values(key, members)), int)


def scard(key: AnyKey) -> Command[int]:
    """Return the number of members."""
    return Command(COMMAND_SPECS["SCARD"], (key,), int)


def sismember(key: KeyOf[T], member: T) -> Command[bool]:
    """Return whether `member` is in the set."""
    return Command(COMMAND_SPECS["SISMEMBER"], (key, get_key_codec(key).encode(member)), bool)


def smismember(key: KeyOf[T], members: Iterable[T]) -> Command[list[bool]]:
    """Return whether each of `members` is in the set, in argument order."""
    args = (key, *encode_values(key, to_list(members)))
    if len(args) == 1:
        return build_noop_command([])
    return Command(COMMAND_SPECS["SMISMEMBER"], args, lambda reply: list(map(bool, reply)))


def smove(source: KeyOf[T], destination: AnyKey, member: T) -> Command[bool]:
    """Move `member` from `source` to `destination`. Return False if it is not in `source`."""
    return Command(
        COMMAND_SPECS["SMOVE"], (source, destination, get_key_codec(source).encode(member)), bool
    )


def spop(key: KeyOf[T]) -> Command[T | None]:
    """Remove and return a random member, or None if the set is empty."""
    return Command(COMMAND_SPECS["SPOP"], (key,), get_key_codec(key).decode_optional)


def spop_many(key: KeyOf[T], count: int) -> Command[list[T]]:
    """Remove and return up to `count` random members."""
    return Command(COMMAND_SPECS["SPOP"], (key, count), get_key_codec(key).decode_list)


def srandmember(key: KeyOf[T]) -> Command[T | None]:
    """Return a random member, or None if the set is empty."""
    return Command(COMMAND_SPECS["SRANDMEMBER"], (key,), get_key_codec(key).decode_optional)


def srandmember_many(key: KeyOf[T], count: int) -> Command[list[T]]:
    """Return up to `count` distinct random members. A negative `count` allows duplicates."""
    args = (key, require_sample_size(count))
    return Command(COMMAND_SPECS["SRANDMEMBER"], args, get_key_codec(key).decode_list)


def sintercard(keys: Iterable[AnyKey], limit: int = 0) -> Command[int]:
    """Return the size of the intersection of `keys`, counting up to `limit` (0: no limit)."""
    return Command(COMMAND_SPECS["SINTERCARD"], (*prefix_with_count(keys), "LIMIT", limit), int)


def sinterstore(dest: AnyKey, keys: AnyKey | Iterable[AnyKey], *more: AnyKey) -> Command[int]:
    """Store the intersection of the sets in `dest`, and return its size."""
    return Command(COMMAND_SPECS["SINTERSTORE"], (dest, *to_list(keys), *more), int)


def sunionstore(dest: AnyKey, keys: AnyKey | Iterable[AnyKey], *more: AnyKey) -> Command[int]:
    """Store the union of the sets in `dest`, and return its size."""
    return Command(COMMAND_SPECS["SUNIONSTORE"], (dest, *to_list(keys), *more), int)


def sdiffstore(dest: AnyKey, keys: AnyKey | Iterable[AnyKey], *more: AnyKey) -> Command[int]:
    """Store the members that are only in the first set in `dest`, and return their number."""
    return Command(COMMAND_SPECS["SDIFFSTORE"], (dest, *to_list(keys), *more), int)
