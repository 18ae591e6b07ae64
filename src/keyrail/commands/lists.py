"""Lists. Items are encoded with the key's codec."""

from collections.abc import Sequence
from typing import Any, Literal

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import (
    encode_options,
    encode_values,
    prefix_with_count,
    to_list,
)
from keyrail.commands.base.command import Command
from keyrail.commands.base.durations import Duration, to_block_seconds
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec
from keyrail.commands.base.multi_key import build_multi_key_pop
from keyrail.commands.base.replies import parse_integers, parse_ok, parse_optional_int
from keyrail.serialization.codecs import Codec

ListEnd = Literal["LEFT", "RIGHT"]


def lpush(key: KeyOf[T], *values: T) -> Command[int]:
    """Insert each of `values` at the head, and return the new length."""
    return _build_push_command("LPUSH", key, values)


def rpush(key: KeyOf[T], *values: T) -> Command[int]:
    """Append `values` at the tail, and return the new length."""
    return _build_push_command("RPUSH", key, values)


def lpushx(key: KeyOf[T], *values: T) -> Command[int]:
    """Insert `values` at the head only if the list exists, and return its length."""
    return _build_push_command("LPUSHX", key, values)


def rpushx(key: KeyOf[T], *values: T) -> Command[int]:
    """Append `values` at the tail only if the list exists, and return its length."""
    return _build_push_command("RPUSHX", key, values)


def _build_push_command(command_name: str, key: KeyOf[T], values: Sequence[T]) -> Command[int]:
    if not values:
        return llen(key)
    return Command(COMMAND_SPECS[command_name], (key, *encode_values(key, values)), int)


def lpop(key: KeyOf[T]) -> Command[T | None]:
    """Remove and return the first item of the list at `key`, or None if it is empty."""
    return Command(COMMAND_SPECS["LPOP"], (key,), get_key_codec(key).decode_optional)


def rpop(key: KeyOf[T]) -> Command[T | None]:
    """Remove and return the last item of the list at `key`, or None if it is empty."""
    return Command(COMMAND_SPECS["RPOP"], (key,), get_key_codec(key).decode_optional)


def lpop_many(key: KeyOf[T], count: int) -> Command[list[T]]:
    """Remove and return up to `count` items from the head."""
    return Command(COMMAND_SPECS["LPOP"], (key, count), get_key_codec(key).decode_list)


def rpop_many(key: KeyOf[T], count: int) -> Command[list[T]]:
    """Remove and return up to `count` items from the tail, last item first."""
    return Command(COMMAND_SPECS["RPOP"], (key, count), get_key_codec(key).decode_list)


def blpop(keys: KeyOf[T] | Sequence[KeyOf[T]], timeout: Duration) -> Command[tuple[str, T] | None]:
    """Pop the head of the first non-empty list. Return (key, item), or None after `timeout`."""
    key_list, block_seconds = to_list(keys), to_block_seconds(timeout)
    return build_multi_key_pop(
        COMMAND_SPECS["BLPOP"],
        key_list,
        (*key_list, block_seconds),
        _parse_popped_item,
        block_seconds,
    )


def brpop(keys: KeyOf[T] | Sequence[KeyOf[T]], timeout: Duration) -> Command[tuple[str, T] | None]:
    """Pop the tail of the first non-empty list. Return (key, item), or None after `timeout`."""
    key_list, block_seconds = to_list(keys), to_block_seconds(timeout)
    return build_multi_key_pop(
        COMMAND_SPECS["BRPOP"],
        key_list,
        (*key_list, block_seconds),
        _parse_popped_item,
        block_seconds,
    )


def lmpop(
    keys: KeyOf[T] | Sequence[KeyOf[T]], *, direction: ListEnd = "LEFT", count: int = 1
) -> Command[tuple[str, list[T]] | None]:
    """Pop up to `count` items from the first non-empty list. Return (key, items), or None."""
    key_list = to_list(keys)
    return build_multi_key_pop(
        COMMAND_SPECS["LMPOP"],
        key_list,
        (*prefix_with_count(key_list), direction, "COUNT", count),
        _parse_popped_items,
    )


def blmpop(
    keys: KeyOf[T] | Sequence[KeyOf[T]],
    timeout: Duration,
    *,
    direction: ListEnd = "LEFT",
    count: int = 1,
) -> Command[tuple[str, list[T]] | None]:
    """Pop items as `lmpop` does, but block for up to `timeout` if all lists are empty."""
    key_list, block_seconds = to_list(keys), to_block_seconds(timeout)
    args = (block_seconds, *prefix_with_count(key_list), direction, "COUNT", count)
    return build_multi_key_pop(
        COMMAND_SPECS["BLMPOP"], key_list, args, _parse_popped_items, block_seconds
    )


def _parse_popped_item(key_name: str, codec: Codec[T], reply: list[Any]) -> tuple[str, T]:
    return key_name, codec.decode(reply[1])


def _parse_popped_items(key_name: str, codec: Codec[T], reply: list[Any]) -> tuple[str, list[T]]:
    return key_name, codec.decode_list(reply[1])


def lmove(
    source: KeyOf[T], destination: AnyKey, src: ListEnd = "LEFT", dest: ListEnd = "RIGHT"
) -> Command[T | None]:
    """Move one item from `source` to `destination` and return it, or None if `source` is empty.

    `src` is the end of `source` to pop from, and `dest` the end of `destination` to push to.
    """
    args = (source, destination, src, dest)
    return Command(COMMAND_SPECS["LMOVE"], args, get_key_codec(source).decode_optional)


def blmove(
    source: KeyOf[T],
    destination: AnyKey,
    timeout: Duration,
    src: ListEnd = "LEFT",
    dest: ListEnd = "RIGHT",
) -> Command[T | None]:
    """Move one item as `lmove` does, but block for up to `timeout` if `source` is empty."""
    block_seconds = to_block_seconds(timeout)
    args = (source, destination, src, dest, block_seconds)
    return Command(
        COMMAND_SPECS["BLMOVE"], args, get_key_codec(source).decode_optional, block_seconds
    )


def rpoplpush(source: KeyOf[T], destination: AnyKey) -> Command[T | None]:
    """Move the tail of `source` to the head of `destination`, and return it or None."""
    return lmove(source, destination, "RIGHT", "LEFT")


def brpoplpush(source: KeyOf[T], destination: AnyKey, timeout: Duration) -> Command[T | None]:
    """Move one item as `rpoplpush` does, but block for up to `timeout` if `source` is empty."""
    return blmove(source, destination, timeout, "RIGHT", "LEFT")


def llen(key: AnyKey) -> Command[int]:
    """Return the length of the list."""
    return Command(COMMAND_SPECS["LLEN"], (key,), int)


def lrange(key: KeyOf[T], start: int, end: int) -> Command[list[T]]:
    """Return the items from index `start` to `end` inclusive. -1 is the last item."""
    return Command(COMMAND_SPECS["LRANGE"], (key, start, end), get_key_codec(key).decode_list)


def lindex(key: KeyOf[T], index: int) -> Command[T | None]:
    """Return the item at `index`, or None if `index` is out of range."""
    return Command(COMMAND_SPECS["LINDEX"], (key, index), get_key_codec(key).decode_optional)


def lset(key: KeyOf[T], index: int, value: T) -> Command[bool]:
    """Replace the item at `index`."""
    return Command(COMMAND_SPECS["LSET"], (key, index, get_key_codec(key).encode(value)), parse_ok)


def lrem(key: KeyOf[T], count: int, value: T) -> Command[int]:
    """Remove up to `count` items equal to `value` (0: all; negative: from the tail).

    Returns:
        The number of items removed.
    """
    return Command(COMMAND_SPECS["LREM"], (key, count, get_key_codec(key).encode(value)), int)


def ltrim(key: AnyKey, start: int, end: int) -> Command[bool]:
    """Trim the list to the items from index `start` to `end` inclusive."""
    return Command(COMMAND_SPECS["LTRIM"], (key, start, end), parse_ok)


def linsert(key: KeyOf[T], where: Literal["BEFORE", "AFTER"], pivot: T, value: T) -> Command[int]:
    """Insert `value` next to the first `pivot`. Return the new length, or -1 without a `pivot`."""
    return Command(COMMAND_SPECS["LINSERT"], (key, where, *encode_values(key, (pivot, value))), int)


def lpos(
    key: KeyOf[T], value: T, rank: int | None = None, *, maxlen: int | None = None
) -> Command[int | None]:
    """Return the index of the `rank`th item equal to `value` (negative: from the tail), or None."""
    args = (key, get_key_codec(key).encode(value), *encode_options(rank=rank, maxlen=maxlen))
    return Command(COMMAND_SPECS["LPOS"], args, parse_optional_int)


def lpos_many(
    key: KeyOf[T], value: T, count: int, *, rank: int | None = None, maxlen: int | None = None
) -> Command[list[int]]:
    """Return the indexes of up to `count` items equal to `value` (0: all)."""
    args = (*lpos(key, value, rank, maxlen=maxlen).args, "COUNT", count)
    return Command(COMMAND_SPECS["LPOS"], args, parse_integers)
