"""Ranges of a sorted set: by rank, by score or lexicographic. Every read is sent as ZRANGE."""

from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_exclusive_flags
from keyrail.commands.base.command import Command
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec
from keyrail.commands.base.replies import make_scored_parser
from keyrail.errors import ArgumentError

RangeBound = float | str | bytes
"""A rank, a score (1.5, "(1.5", "-inf") or a lexicographic bound ("[a", "(a", "-", "+")."""


def zrange(
    key: KeyOf[T],
    start: RangeBound,
    end: RangeBound,
    desc: bool = False,
    *,
    byscore: bool = False,
    bylex: bool = False,
    offset: int | None = None,
    num: int | None = None,
) -> Command[list[T]]:
    """Return the members from `start` to `end`: by rank, or with `byscore` or `bylex`.

    With `desc`, the order is descending, and `start` is the upper bound of a score or lexicographic
    range. `offset` and `num` select a page of such a range.
    """
    args = _encode_range(key, start, end, desc, byscore, bylex, offset, num)
    return Command(COMMAND_SPECS["ZRANGE"], args, get_key_codec(key).decode_list)


def zrange_with_scores(
    key: KeyOf[T],
    start: RangeBound,
    end: RangeBound,
    desc: bool = False,
    *,
    byscore: bool = False,
    offset: int | None = None,
    num: int | None = None,
) -> Command[list[tuple[T, float]]]:
    """Return the range that `zrange` selects, as (member, score) pairs."""
    args = (*_encode_range(key, start, end, desc, byscore, False, offset, num), "WITHSCORES")
    return Command(COMMAND_SPECS["ZRANGE"], args, make_scored_parser(get_key_codec(key)))


def zrangestore(
    dest: AnyKey,
    key: AnyKey,
    start: RangeBound,
    end: RangeBound,
    *,
    byscore: bool = False,
    bylex: bool = False,
    desc: bool = False,
    offset: int | None = None,
    num: int | None = None,
) -> Command[int]:
    """Store the range that `zrange` selects in `dest`, and return the number of members."""
    args = (dest, *_encode_range(key, start, end, desc, byscore, bylex, offset, num))
    return Command(COMMAND_SPECS["ZRANGESTORE"], args, int)


def _encode_range(
    key: AnyKey,
    start: RangeBound,
    end: RangeBound,
    desc: bool,
    byscore: bool,
    bylex: bool,
    offset: int | None,
    num: int | None,
) -> list[Any]:
    args: list[Any] = [key, start, end]
    if byscore or bylex:
        args += encode_exclusive_flags(byscore=byscore, bylex=bylex)
    if desc:
        args.append("REV")
    if offset is not None or num is not None:
        if not (byscore or bylex):  # Redis would ignore an offset that has no count
            raise ArgumentError("offset and num require byscore or bylex")
        args += "LIMIT", offset or 0, -1 if num is None else num
    return args


def zrevrange(key: KeyOf[T], start: int, end: int) -> Command[list[T]]:
    """Return the members from rank `start` to `end`, where rank 0 has the highest score."""
    return zrange(key, start, end, desc=True)


def zrevrange_with_scores(key: KeyOf[T], start: int, end: int) -> Command[list[tuple[T, float]]]:
    """Return the range that `zrevrange` selects, as (member, score) pairs."""
    return zrange_with_scores(key, start, end, desc=True)


def zrangebyscore(
    key: KeyOf[T],
    min: RangeBound,
    max: RangeBound,
    start: int | None = None,
    num: int | None = None,
) -> Command[list[T]]:
    """Return the members with scores from `min` to `max`. `start` and `num` select a page."""
    return zrange(key, min, max, byscore=True, offset=start, num=num)


def zrangebyscore_with_scores(
    key: KeyOf[T],
    min: RangeBound,
    max: RangeBound,
    start: int | None = None,
    num: int | None = None,
) -> Command[list[tuple[T, float]]]:
    """Return the range that `zrangebyscore` selects, as (member, score) pairs."""
    return zrange_with_scores(key, min, max, byscore=True, offset=start, num=num)


def zrevrangebyscore(
    key: KeyOf[T],
    max: RangeBound,
    min: RangeBound,
    start: int | None = None,
    num: int | None = None,
) -> Command[list[T]]:
    """Return the members with scores from `max` down to `min`. `start` and `num` select a page."""
    return zrange(key, max, min, desc=True, byscore=True, offset=start, num=num)


def zrevrangebyscore_with_scores(
    key: KeyOf[T],
    max: RangeBound,
    min: RangeBound,
    start: int | None = None,
    num: int | None = None,
) -> Command[list[tuple[T, float]]]:
    """Return the range that `zrevrangebyscore` selects, as (member, score) pairs."""
    return zrange_with_scores(key, max, min, desc=True, byscore=True, offset=start, num=num)


def zrangebylex(
    key: KeyOf[T],
    min: RangeBound,
    max: RangeBound,
    start: int | None = None,
    num: int | None = None,
) -> Command[list[T]]:
    """Return the members from `min` to `max` in lexicographic order. All scores must be equal."""
    return zrange(key, min, max, bylex=True, offset=start, num=num)


def zrevrangebylex(
    key: KeyOf[T],
    max: RangeBound,
    min: RangeBound,
    start: int | None = None,
    num: int | None = None,
) -> Command[list[T]]:
    """Return the members from `max` down to `min` in reverse lexicographic order."""
    return zrange(key, max, min, desc=True, bylex=True, offset=start, num=num)


def zcount(key: AnyKey, min: RangeBound, max: RangeBound) -> Command[int]:
    """Return the number of members with scores from `min` to `max`."""
    return Command(COMMAND_SPECS["ZCOUNT"], (key, min, max), int)


def zlexcount(key: AnyKey, min: RangeBound, max: RangeBound) -> Command[int]:
    """Return the number of members in the lexicographic range from `min` to `max`."""
    return Command(COMMAND_SPECS["ZLEXCOUNT"], (key, min, max), int)


def zremrangebyrank(key: AnyKey, min: int, max: int) -> Command[int]:
    """Remove the members with ranks from `min` to `max`, and return their number."""
    return Command(COMMAND_SPECS["ZREMRANGEBYRANK"], (key, min, max), int)


def zremrangebyscore(key: AnyKey, min: RangeBound, max: RangeBound) -> Command[int]:
    """Remove the members with scores from `min` to `max`, and return their number."""
    return Command(COMMAND_SPECS["ZREMRANGEBYSCORE"], (key, min, max), int)


def zremrangebylex(key: AnyKey, min: RangeBound, max: RangeBound) -> Command[int]:
    """Remove the members in the lexicographic range `min` to `max`, and return their number."""
    return Command(COMMAND_SPECS["ZREMRANGEBYLEX"], (key, min, max), int)
