"""Sorted set commands that add, read, pop and sample members."""

import functools
import math
from collections.abc import Collection, Sequence
from operator import itemgetter

from keyrail.server.commands.member_selection import (
    get_random_members,
    parse_multi_pop,
    scan_members,
)
from keyrail.server.commands.sorted_set_ranges import format_members
from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    parse_timeout_seconds,
    require_double,
    require_keyword,
    require_non_negative,
)
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError
from keyrail.server.protocol.numbers import format_double
from keyrail.server.protocol.replies import NULL_ARRAY, Reply
from keyrail.server.values.sorted_set import ScoredMember, SortedSet

_ZADD_FLAGS = frozenset((b"NX", b"XX", b"GT", b"LT", b"CH", b"INCR"))
_get_member = itemgetter(1)


@command("ZADD")
def zadd(session: Session, key: bytes, *arguments: bytes) -> Reply:
    if len(arguments) == 2 and arguments[0].upper() not in _ZADD_FLAGS:
        return add_members(session.db, key, [(require_double(arguments[0]), arguments[1])], ())
    flags, score_member_pairs = split_leading_flags(arguments, _ZADD_FLAGS)
    if not score_member_pairs or len(score_member_pairs) & 1:
        raise CommandError(SYNTAX_ERROR)
    if {b"NX", b"XX"} <= flags:
        raise CommandError("ERR XX and NX options at the same time are not compatible")
    if len(flags & {b"GT", b"LT", b"NX"}) > 1:
        raise CommandError("ERR GT, LT, and/or NX options at the same time are not compatible")
    if b"INCR" not in flags:
        members = list(
            zip(map(require_double, score_member_pairs[::2]), score_member_pairs[1::2], strict=True)
        )
        return add_members(session.db, key, members, flags)
    if len(score_member_pairs) > 2:
        raise CommandError("ERR INCR option supports a single increment-element pair")
    return _increment_score(
        session.db, key, require_double(score_member_pairs[0]), score_member_pairs[1], flags
    )


def split_leading_flags(
    arguments: Sequence[bytes], valid_flags: Collection[bytes]
) -> tuple[set[bytes], Sequence[bytes]]:
    """Return the leading `arguments` that are in `valid_flags`, and the remaining arguments."""
    flags: set[bytes] = set()
    for index, argument in enumerate(arguments):
        if (flag := argument.upper()) not in valid_flags:
            return flags, arguments[index:]
        flags.add(flag)
    return flags, ()


def add_members(
    db: Database, key: bytes, members: Sequence[ScoredMember], flags: Collection[bytes]
) -> int:
    """Add or update `members` in the sorted set at `key`, and return the number added.

    If `flags` contains CH, the result also counts the updated members.
    """
    zset = db.get_or_create(key, SortedSet, map(_get_member, members))
    added_count = changed_count = 0
    for score, member in members:
        old_score = zset.scores.get(member)
        if score != old_score and (not flags or _is_update_allowed(flags, old_score, score)):
            zset.put(member, score)
            added_count += old_score is None
            changed_count += 1
    if changed_count:
        db.mark_modified(key, zset, "zadd")
    return changed_count if b"CH" in flags else added_count


def _is_update_allowed(flags: Collection[bytes], old_score: float | None, new_score: float) -> bool:
    if old_score is None:
        return b"XX" not in flags
    return not (
        b"NX" in flags
        or (b"GT" in flags and new_score <= old_score)
        or (b"LT" in flags and new_score >= old_score)
    )


@command("ZINCRBY")
def zincrby(session: Session, key: bytes, amount: bytes, member: bytes) -> Reply:
    return _increment_score(session.db, key, require_double(amount), member, ())


def _increment_score(
    db: Database, key: bytes, amount: float, member: bytes, flags: Collection[bytes]
) -> Reply:
    zset = db.get_or_create(key, SortedSet, (member,))
    old_score = zset.scores.get(member)
    score = amount if old_score is None else old_score + amount
    if not _is_update_allowed(flags, old_score, score):
        return None
    if math.isnan(score):
        raise CommandError("ERR resulting score is not a number (NaN)")
    if score != old_score:
        zset.put(member, score)
        db.mark_modified(key, zset, "zincr")
    return score


@command("ZREM")
def zrem(session: Session, key: bytes, *members: bytes) -> Reply:
    zset = session.db.get(key, SortedSet, members)
    if zset is None:
        return 0
    if removed_count := sum(map(zset.remove, members)):
        session.db.mark_modified(key, zset, "zrem")
    return removed_count


@command("ZCARD")
def zcard(session: Session, key: bytes) -> Reply:
    return len(session.db.get(key, SortedSet, ()) or ())


@command("ZSCORE")
def zscore(session: Session, key: bytes, member: bytes) -> Reply:
    zset = session.db.get(key, SortedSet, (member,))
    return None if zset is None else zset.scores.get(member)


@command("ZMSCORE")
def zmscore(session: Session, key: bytes, *members: bytes) -> Reply:
    return list(map(session.db.get_or_create(key, SortedSet, members).scores.get, members))


@command("ZRANK", "ZREVRANK")
def zrank(session: Session, key: bytes, member: bytes, option: bytes | None = None) -> Reply:
    if option is not None:
        require_keyword(option, b"WITHSCORE")
    zset = session.db.get(key, SortedSet)
    if zset is None or member not in zset.scores:
        return NULL_ARRAY if option else None
    rank = zset.get_rank(member)
    if session.engine.command.name == "zrevrank":
        rank = len(zset) - 1 - rank
    return [rank, zset.scores[member]] if option else rank


def _pop_members(db: Database, key: bytes, pop_highest: bool, count: int) -> list[ScoredMember]:
    zset = db.get(key, SortedSet)
    if zset is None or not count:
        return []
    popped_members = zset.pop(pop_highest, count)
    db.mark_modified(key, zset, "zpopmax" if pop_highest else "zpopmin")
    return popped_members


@command("ZPOPMIN", "ZPOPMAX")
def zpop(session: Session, key: bytes, *count: bytes) -> Reply:
    pop_highest = session.engine.command.name == "zpopmax"
    if not count:
        popped_members = _pop_members(session.db, key, pop_highest, 1)
        return popped_members[0][::-1] if popped_members else ()
    if len(count) > 1:
        raise CommandError(SYNTAX_ERROR)
    return format_members(
        _pop_members(session.db, key, pop_highest, require_non_negative(count[0])), with_scores=True
    )


@command("BZPOPMIN", "BZPOPMAX")
def bzpop(session: Session, *arguments: bytes) -> Reply:
    keys, pop_highest = arguments[:-1], session.engine.command.name == "bzpopmax"

    def try_pop() -> Reply:
        for key in keys:
            for score, member in _pop_members(session.db, key, pop_highest, 1):
                return key, member, score
        return None

    timeout_ms = parse_timeout_seconds(arguments[-1], session.engine.now)
    return session.block(keys, SortedSet, timeout_ms, try_pop)


def _pop_from_first_nonempty_zset(
    db: Database, keys: Sequence[bytes], side: bytes, count: int
) -> Reply:
    for key in keys:
        if popped_members := _pop_members(db, key, side == b"MAX", count):
            return key, [(member, score) for score, member in popped_members]
    return None


@command("ZMPOP")
def zmpop(session: Session, *arguments: bytes) -> Reply:
    return (
        _pop_from_first_nonempty_zset(session.db, *parse_multi_pop(arguments, b"MIN", b"MAX"))
        or NULL_ARRAY
    )


@command("BZMPOP")
def bzmpop(session: Session, timeout: bytes, *arguments: bytes) -> Reply:
    keys, side, count = parse_multi_pop(arguments, b"MIN", b"MAX")
    try_pop = functools.partial(_pop_from_first_nonempty_zset, session.db, keys, side, count)
    return session.block(
        keys, SortedSet, parse_timeout_seconds(timeout, session.engine.now), try_pop
    )


@command("ZRANDMEMBER")
def zrandmember(session: Session, key: bytes, *arguments: bytes) -> Reply:
    return get_random_members(session.db, key, SortedSet, arguments, (b"WITHSCORES", _get_score))


@command("ZSCAN")
def zscan(session: Session, key: bytes, *arguments: bytes) -> Reply:
    return scan_members(session.db, key, SortedSet, arguments, (b"NOSCORES", _format_score))


def _get_score(zset: SortedSet, member: bytes) -> float:
    return zset.scores[member]


def _format_score(zset: SortedSet, member: bytes) -> bytes:
    return format_double(zset.scores[member])
