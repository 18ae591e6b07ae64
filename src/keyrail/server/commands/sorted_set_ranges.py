"""Sorted set range commands: by rank, by score and lexicographical."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import OptionReader, require_int64, to_slice_bounds
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError
from keyrail.server.protocol.numbers import parse_double
from keyrail.server.protocol.replies import PairsReply, Reply
from keyrail.server.values.sorted_set import ScoredMember, SortedSet

RangeSpec: TypeAlias = Callable[[SortedSet], tuple[int, int]]
"""A parsed range: a function that returns its ranks in a sorted set, as slice bounds."""
RangeParser: TypeAlias = Callable[[bytes, bytes], RangeSpec]


def _parse_rank_range(start_argument: bytes, stop_argument: bytes) -> RangeSpec:
    start, stop = require_int64(start_argument), require_int64(stop_argument)
    return lambda zset: to_slice_bounds(start, stop, len(zset))


def _parse_score_range(min_bound: bytes, max_bound: bytes) -> RangeSpec:
    min_score, max_score = _parse_score_bound(min_bound), _parse_score_bound(max_bound)
    return lambda zset: (
        zset.bisect_score(min_score, skip_equal=min_bound[:1] == b"("),
        zset.bisect_score(max_score, skip_equal=max_bound[:1] != b"("),
    )


def _parse_score_bound(argument: bytes) -> float:
    """Parse `argument` as the minimum or maximum of a score range.

    Unlike a score, a bound can be empty, have leading spaces or overflow a double.
    """
    text = argument.removeprefix(b"(")
    number = parse_double(text.lstrip()) if text else 0.0
    if number is None and text[-1:].isdigit() and b"_" not in text:
        try:
            number = float(text)
        except ValueError:
            pass
    if number is None:
        raise CommandError("ERR min or max is not a float")
    return number


def _parse_lex_range(min_bound: bytes, max_bound: bytes) -> RangeSpec:
    if not all(
        bound in (b"-", b"+") or bound.startswith((b"(", b"[")) for bound in (min_bound, max_bound)
    ):
        raise CommandError("ERR min or max not valid string range item")
    return lambda zset: (
        _resolve_lex_bound(zset, min_bound, b"("),
        _resolve_lex_bound(zset, max_bound, b"["),
    )


def _resolve_lex_bound(zset: SortedSet, bound: bytes, after_prefix: bytes) -> int:
    if bound in (b"-", b"+"):
        return 0 if bound == b"-" else len(zset)
    return zset.bisect_member(bound[1:], bound[:1] == after_prefix)


_PARSER_BY_OPTION = {b"BYSCORE": _parse_score_range, b"BYLEX": _parse_lex_range}


class _RangeQuery(NamedTuple):
    parse_range: RangeParser | None = None
    reverse: bool | None = None
    with_scores: bool | None = None
    offset: int = 0
    limit: int = -1


# The settings implied by each command name. Options can set the fields that are None.
_QUERY_BY_COMMAND = {
    "ZRANGE": _RangeQuery(),
    "ZREVRANGE": _RangeQuery(_parse_rank_range, reverse=True),
    "ZRANGEBYSCORE": _RangeQuery(_parse_score_range, reverse=False),
    "ZREVRANGEBYSCORE": _RangeQuery(_parse_score_range, reverse=True),
    "ZRANGEBYLEX": _RangeQuery(_parse_lex_range, reverse=False),
    "ZREVRANGEBYLEX": _RangeQuery(_parse_lex_range, reverse=True),
}
_REMOVE_RANGE_PARSERS = {
    "ZREMRANGEBYRANK": _parse_rank_range,
    "ZREMRANGEBYSCORE": _parse_score_range,
    "ZREMRANGEBYLEX": _parse_lex_range,
}
_COUNT_RANGE_PARSERS = {"ZCOUNT": _parse_score_range, "ZLEXCOUNT": _parse_lex_range}


def _apply_options(query: _RangeQuery, arguments: Sequence[bytes]) -> _RangeQuery:
    if not arguments:
        return query
    parse_range, reverse, with_scores, offset, limit = query
    options = OptionReader(arguments)
    for option in options:
        if option == b"WITHSCORES" and with_scores is not False:
            with_scores = True
        elif option == b"LIMIT" and options.remaining_count >= 2:
            offset, limit = require_int64(options.read_value()), require_int64(options.read_value())
        elif option == b"REV" and reverse is None:
            reverse = True
        elif option in _PARSER_BY_OPTION and parse_range is None:
            parse_range = _PARSER_BY_OPTION[option]
        else:
            raise CommandError(SYNTAX_ERROR)
    if parse_range in (None, _parse_rank_range):
        if limit != -1:
            raise CommandError(
                f"{SYNTAX_ERROR}, LIMIT is only supported in combination with either "
                "BYSCORE or BYLEX"
            )
        offset = 0
    if with_scores and parse_range is _parse_lex_range:
        raise CommandError(f"{SYNTAX_ERROR}, WITHSCORES not supported in combination with BYLEX")
    return _RangeQuery(parse_range, reverse, with_scores, offset, limit)


def _select_range(
    session: Session, key: bytes, start_argument: bytes, stop_argument: bytes, query: _RangeQuery
) -> list[ScoredMember]:
    parse_range = query.parse_range or _parse_rank_range
    has_swapped_bounds = query.reverse and parse_range is not _parse_rank_range
    range_spec = (
        parse_range(stop_argument, start_argument)
        if has_swapped_bounds
        else parse_range(start_argument, stop_argument)
    )
    zset = session.db.get(key, SortedSet)
    if zset is None or query.offset < 0:
        return []
    start, stop = range_spec(zset)
    size = len(zset)
    if has_swapped_bounds:  # convert to ranks counted from the highest member
        start, stop = size - stop, size - start
    start += query.offset
    if query.limit >= 0:
        stop = min(stop, start + query.limit)
    if query.reverse:
        return zset.get_range(size - stop, size - start)[::-1]
    return zset.get_range(start, stop)


def format_members(members: Sequence[ScoredMember], with_scores: bool | None) -> Reply:
    if with_scores:
        return PairsReply([(member, score) for score, member in members])
    return [member for _, member in members]


@command(*_QUERY_BY_COMMAND)
def zrange(
    session: Session, key: bytes, start_argument: bytes, stop_argument: bytes, *options: bytes
) -> Reply:
    query = _apply_options(_QUERY_BY_COMMAND[session.engine.command.spec.name], options)
    return format_members(
        _select_range(session, key, start_argument, stop_argument, query), query.with_scores
    )


@command("ZRANGESTORE")
def zrangestore(
    session: Session,
    destination: bytes,
    key: bytes,
    start_argument: bytes,
    stop_argument: bytes,
    *options: bytes,
) -> Reply:
    members = _select_range(
        session,
        key,
        start_argument,
        stop_argument,
        _apply_options(_RangeQuery(with_scores=False), options),
    )
    session.db.put(destination, SortedSet(members), "zrangestore")
    return len(members)


@command(*_COUNT_RANGE_PARSERS)
def zcount(session: Session, key: bytes, min_bound: bytes, max_bound: bytes) -> Reply:
    range_spec = _COUNT_RANGE_PARSERS[session.engine.command.spec.name](min_bound, max_bound)
    zset = session.db.get(key, SortedSet)
    return 0 if zset is None else len(range(*range_spec(zset)))


@command(*_REMOVE_RANGE_PARSERS)
def zremrange(session: Session, key: bytes, min_bound: bytes, max_bound: bytes) -> Reply:
    range_spec = _REMOVE_RANGE_PARSERS[session.engine.command.spec.name](min_bound, max_bound)
    zset = session.db.get(key, SortedSet)
    if zset is None:
        return 0
    start, stop = range_spec(zset)
    if start >= stop:
        return 0
    zset.remove_range(start, stop)
    session.db.mark_modified(key, zset, session.engine.command.name)
    return stop - start
