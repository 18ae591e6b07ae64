"""Sorted sets: members with scores. Members are encoded with the key's codec."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.options import ZRANK_WITHSCORE, ZREVRANK_WITHSCORE
from keyrail.commands.base.arguments import (
    encode_exclusive_flags,
    encode_flags,
    encode_options,
    encode_values,
    prefix_with_count,
    require_sample_size,
    to_list,
    to_pairs,
)
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.durations import Duration, to_block_seconds
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec
from keyrail.commands.base.multi_key import build_multi_key_pop
from keyrail.commands.base.replies import (
    make_scored_parser,
    parse_optional_float,
    parse_optional_int,
)
from keyrail.serialization.codecs import Codec

Aggregate = Literal["SUM", "MIN", "MAX"]
WeightedKeys = Iterable[AnyKey] | Mapping[Any, float]
"""Keys, or a mapping from each key to the weight by which its scores are multiplied."""


def zadd(
    key: KeyOf[T],
    mapping: Mapping[T, float] | Iterable[tuple[T, float]],
    *,
    nx: bool = False,
    xx: bool = False,
    gt: bool = False,
    lt: bool = False,
    ch: bool = False,
) -> Command[int]:
    """Set the scores of members, and return the number added (with `ch`, added or changed).

    `nx` only adds new members, and `xx` only updates existing ones. `gt` and `lt` update a score
    only if the new score is greater or less.
    """
    encode = get_key_codec(key).encode
    items: list[Any] = []
    for member, score in to_pairs(mapping, "mapping", "members to scores"):
        items += score, encode(member)
    if not items:
        return build_noop_command(0)
    if nx or xx or gt or lt or ch:
        items[:0] = encode_flags(nx=nx, xx=xx, gt=gt, lt=lt, ch=ch)
    return Command(COMMAND_SPECS["ZADD"], (key, *items), int)


def zadd_incr(
    key: KeyOf[T],
    amount: float,
    member: T,
    *,
    nx: bool = False,
    xx: bool = False,
    gt: bool = False,
    lt: bool = False,
) -> Command[float | None]:
    """Add `amount` to a score and return the new score, or None if the condition is not met."""
    conditions = encode_flags(nx=nx, xx=xx, gt=gt, lt=lt)
    args = (key, *conditions, "INCR", amount, get_key_codec(key).encode(member))
    return Command(COMMAND_SPECS["ZADD"], args, parse_optional_float)


def zincrby(key: KeyOf[T], amount: float, member: T) -> Command[float]:
    """Add `amount` to the score of `member`, which defaults to 0, and return the new score."""
    return Command(
        COMMAND_SPECS["ZINCRBY"], (key, amount, get_key_codec(key).encode(member)), float
    )


def zrem(key: KeyOf[T], *members: T) -> Command[int]:
    """Remove `members`, and return the number that existed."""
    if not members:
        return build_noop_command(0)
    return Command(COMMAND_SPECS["ZREM"], (key, *encode_values(key, members)), int)


def zcard(key: AnyKey) -> Command[int]:
    """Return the number of members."""
    return Command(COMMAND_SPECS["ZCARD"], (key,), int)


def zscore(key: KeyOf[T], member: T) -> Command[float | None]:
    """Return the score of `member`, or None if it is missing."""
    return Command(
        COMMAND_SPECS["ZSCORE"], (key, get_key_codec(key).encode(member)), parse_optional_float
    )


def zmscore(key: KeyOf[T], members: Iterable[T]) -> Command[list[float | None]]:
    """Return the score of each member in argument order, or None for a missing member."""
    args = (key, *encode_values(key, to_list(members)))
    if len(args) == 1:
        return build_noop_command([])
    return Command(
        COMMAND_SPECS["ZMSCORE"], args, lambda reply: list(map(parse_optional_float, reply))
    )


def zrank(key: KeyOf[T], member: T) -> Command[int | None]:
    """Return the rank of `member`, where 0 has the lowest score, or None if it is missing."""
    return Command(
        COMMAND_SPECS["ZRANK"], (key, get_key_codec(key).encode(member)), parse_optional_int
    )


def zrevrank(key: KeyOf[T], member: T) -> Command[int | None]:
    """Return the rank of `member`, where 0 has the highest score, or None if it is missing."""
    return Command(
        COMMAND_SPECS["ZREVRANK"], (key, get_key_codec(key).encode(member)), parse_optional_int
    )


def zrank_with_score(key: KeyOf[T], member: T) -> Command[tuple[int, float] | None]:
    """Return (rank, score) for `member`, ranked as in `zrank`, or None if it is missing."""
    args = (key, get_key_codec(key).encode(member), "WITHSCORE")
    return Command(ZRANK_WITHSCORE, args, _parse_rank_and_score)


def zrevrank_with_score(key: KeyOf[T], member: T) -> Command[tuple[int, float] | None]:
    """Return (rank, score) for `member`, ranked as in `zrevrank`, or None if it is missing."""
    args = (key, get_key_codec(key).encode(member), "WITHSCORE")
    return Command(ZREVRANK_WITHSCORE, args, _parse_rank_and_score)


def _parse_rank_and_score(reply: list[Any] | None) -> tuple[int, float] | None:
    return None if reply is None else (reply[0], float(reply[1]))


def zrandmember(key: KeyOf[T]) -> Command[T | None]:
    """Return a random member, or None if the set is empty."""
    return Command(COMMAND_SPECS["ZRANDMEMBER"], (key,), get_key_codec(key).decode_optional)


def zrandmember_many(key: KeyOf[T], count: int) -> Command[list[T]]:
    """Return up to `count` distinct random members. A negative `count` allows duplicates."""
    args = (key, require_sample_size(count))
    return Command(COMMAND_SPECS["ZRANDMEMBER"], args, get_key_codec(key).decode_list)


def zrandmember_with_scores(key: KeyOf[T], count: int) -> Command[list[tuple[T, float]]]:
    """Return random (member, score) pairs. `count` is interpreted as in `zrandmember_many`."""
    args = (key, require_sample_size(count), "WITHSCORES")
    return Command(COMMAND_SPECS["ZRANDMEMBER"], args, make_scored_parser(get_key_codec(key)))


def zpopmin(key: KeyOf[T], count: int = 1) -> Command[list[tuple[T, float]]]:
    """Remove and return up to `count` (member, score) pairs with the lowest scores."""
    return Command(COMMAND_SPECS["ZPOPMIN"], (key, count), make_scored_parser(get_key_codec(key)))


def zpopmax(key: KeyOf[T], count: int = 1) -> Command[list[tuple[T, float]]]:
    """Remove and return up to `count` (member, score) pairs with the highest scores."""
    return Command(COMMAND_SPECS["ZPOPMAX"], (key, count), make_scored_parser(get_key_codec(key)))


def bzpopmin(
    keys: KeyOf[T] | Sequence[KeyOf[T]], timeout: Duration
) -> Command[tuple[str, T, float] | None]:
    """Pop the lowest member of the first non-empty set. Return (key, member, score), or None.

    The call blocks for up to `timeout` if all sets are empty.
    """
    key_list, block_seconds = to_list(keys), to_block_seconds(timeout)
    return build_multi_key_pop(
        COMMAND_SPECS["BZPOPMIN"],
        key_list,
        (*key_list, block_seconds),
        _parse_popped_member,
        block_seconds,
    )


def bzpopmax(
    keys: KeyOf[T] | Sequence[KeyOf[T]], timeout: Duration
) -> Command[tuple[str, T, float] | None]:
    """Pop the highest member of the first non-empty set. Return (key, member, score), or None.

    The call blocks for up to `timeout` if all sets are empty.
    """
    key_list, block_seconds = to_list(keys), to_block_seconds(timeout)
    return build_multi_key_pop(
        COMMAND_SPECS["BZPOPMAX"],
        key_list,
        (*key_list, block_seconds),
        _parse_popped_member,
        block_seconds,
    )


def zmpop(
    keys: KeyOf[T] | Sequence[KeyOf[T]], *, min: bool = False, max: bool = False, count: int = 1
) -> Command[tuple[str, list[tuple[T, float]]] | None]:
    """Pop up to `count` members of the first non-empty set. Return (key, pairs), or None.

    The members with the lowest scores are popped, or with `max`, those with the highest.
    """
    key_list = to_list(keys)
    return build_multi_key_pop(
        COMMAND_SPECS["ZMPOP"],
        key_list,
        _encode_mpop_args(key_list, min, max, count),
        _parse_popped_members,
    )


def bzmpop(
    keys: KeyOf[T] | Sequence[KeyOf[T]],
    timeout: Duration,
    *,
    min: bool = False,
    max: bool = False,
    count: int = 1,
) -> Command[tuple[str, list[tuple[T, float]]] | None]:
    """Pop members as `zmpop` does, but block for up to `timeout` if all sets are empty."""
    key_list, block_seconds = to_list(keys), to_block_seconds(timeout)
    args = (block_seconds, *_encode_mpop_args(key_list, min, max, count))
    return build_multi_key_pop(
        COMMAND_SPECS["BZMPOP"], key_list, args, _parse_popped_members, block_seconds
    )


def _encode_mpop_args(keys: list[AnyKey], pop_min: bool, pop_max: bool, count: int) -> list[Any]:
    return [
        *prefix_with_count(keys),
        *(encode_exclusive_flags(min=pop_min, max=pop_max) or ["MIN"]),
        "COUNT",
        count,
    ]


def _parse_popped_member(key_name: str, codec: Codec[T], reply: list[Any]) -> tuple[str, T, float]:
    return key_name, codec.decode(reply[1]), float(reply[2])


def _parse_popped_members(
    key_name: str, codec: Codec[T], reply: list[Any]
) -> tuple[str, list[tuple[T, float]]]:
    return key_name, make_scored_parser(codec)(reply[1])


def zintercard(keys: Iterable[AnyKey], limit: int = 0) -> Command[int]:
    """Return the size of the intersection of `keys`, counting up to `limit` (0: no limit)."""
    return Command(COMMAND_SPECS["ZINTERCARD"], (*prefix_with_count(keys), "LIMIT", limit), int)


def zinterstore(
    dest: AnyKey, keys: WeightedKeys, aggregate: Aggregate | None = None
) -> Command[int]:
    """Store the intersection of the sorted sets in `dest`, and return its size."""
    return _build_store_command("ZINTERSTORE", dest, keys, aggregate)


def zunionstore(
    dest: AnyKey, keys: WeightedKeys, aggregate: Aggregate | None = None
) -> Command[int]:
    """Store the union of the sorted sets in `dest`, and return its size."""
    return _build_store_command("ZUNIONSTORE", dest, keys, aggregate)


def zdiffstore(dest: AnyKey, keys: Iterable[AnyKey]) -> Command[int]:
    """Store the members that are only in the first set in `dest`, and return their number."""
    return Command(COMMAND_SPECS["ZDIFFSTORE"], (dest, *prefix_with_count(keys)), int)


def _build_store_command(
    command_name: str, dest: AnyKey, keys: WeightedKeys, aggregate: Aggregate | None
) -> Command[int]:
    weights = ("WEIGHTS", *keys.values()) if isinstance(keys, Mapping) else ()
    args = (dest, *prefix_with_count(keys), *weights, *encode_options(aggregate=aggregate))
    return Command(COMMAND_SPECS[command_name], args, int)
