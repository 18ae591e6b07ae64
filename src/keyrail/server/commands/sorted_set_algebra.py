"""Union, intersection and difference of sorted sets. Members of a plain set have score 1."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from keyrail.server.commands.sorted_set_ranges import format_members
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    require_double,
    require_int64,
    require_keyword,
    require_non_negative,
)
from keyrail.server.protocol.errors import SYNTAX_ERROR, WRONG_TYPE, CommandError
from keyrail.server.protocol.replies import Reply
from keyrail.server.values.base import LoadedValue
from keyrail.server.values.set import Set
from keyrail.server.values.sorted_set import ScoredMember, SortedSet


def _replace_nan_with_zero(score: float) -> float:
    return 0.0 if math.isnan(score) else score


_AGGREGATES: dict[bytes, Callable[[float, float], float]] = {
    b"SUM": lambda first_score, second_score: _replace_nan_with_zero(first_score + second_score),
    b"MIN": min,
    b"MAX": max,
}


class _WeightedSource:
    def __init__(self, value: LoadedValue | None) -> None:
        self.weight = 1.0
        self.members: Mapping[bytes, object] = {}
        self._scores: Mapping[bytes, float] = {}
        if isinstance(value, SortedSet):
            self.members = self._scores = value.scores
        elif isinstance(value, Set):
            self.members = value.members
        elif value is not None:
            raise CommandError(WRONG_TYPE)

    def get_score(self, member: bytes) -> float:
        return self._scores.get(member, 1.0) * self.weight


class _SetOperationRequest:
    """The parsed arguments `numkeys key... [option...]`, limited to `allowed_options`."""

    def __init__(
        self, session: Session, arguments: Sequence[bytes], *allowed_options: bytes
    ) -> None:
        key_count = require_int64(arguments[0])
        if key_count < 1:
            name = session.engine.command.name
            raise CommandError(f"ERR at least 1 input key is needed for '{name}' command")
        if key_count >= len(arguments):
            raise CommandError(SYNTAX_ERROR)
        self.sources = [
            _WeightedSource(session.db.lookup(key)) for key in arguments[1 : key_count + 1]
        ]
        self.aggregate = _AGGREGATES[b"SUM"]
        self.with_scores = False
        self.limit = 0
        options = OptionReader(arguments[key_count + 1 :])
        for option in options:
            if require_keyword(option, *allowed_options) == b"WEIGHTS":
                if options.remaining_count < key_count:
                    raise CommandError(SYNTAX_ERROR)
                for source in self.sources:
                    source.weight = require_double(
                        options.read_value(), "ERR weight value is not a float"
                    )
            elif option == b"AGGREGATE":
                self.aggregate = _AGGREGATES[require_keyword(options.read_value(), *_AGGREGATES)]
            elif option == b"LIMIT":
                self.limit = require_non_negative(
                    options.read_value(), "ERR LIMIT can't be negative"
                )
            else:
                self.with_scores = True

    def sort_sources_by_size(self) -> list[_WeightedSource]:
        """Return the sources, smallest first.

        Redis adds scores in this order, which determines how a sum is rounded.
        """
        return sorted(self.sources, key=lambda source: len(source.members))


def _compute_union(request: _SetOperationRequest) -> list[ScoredMember]:
    totals: dict[bytes, float] = {}
    for source in request.sort_sources_by_size():
        for member in source.members:
            score = _replace_nan_with_zero(source.get_score(member))
            totals[member] = request.aggregate(totals[member], score) if member in totals else score
    return list(zip(totals.values(), totals, strict=True))


def _iter_common_members(
    first_source: _WeightedSource, *other_sources: _WeightedSource
) -> Iterator[bytes]:
    return (
        member
        for member in first_source.members
        if all(member in source.members for source in other_sources)
    )


def _compute_intersection(request: _SetOperationRequest) -> list[ScoredMember]:
    first_source, *other_sources = request.sort_sources_by_size()
    members = list(_iter_common_members(first_source, *other_sources))
    scores = list(map(_replace_nan_with_zero, map(first_source.get_score, members)))
    for source in other_sources:
        scores = list(map(request.aggregate, scores, map(source.get_score, members)))
    return list(zip(scores, members, strict=True))


def _compute_difference(request: _SetOperationRequest) -> list[ScoredMember]:
    first_source, *other_sources = request.sources
    members = set(first_source.members)
    for source in other_sources:
        members -= source.members.keys() & members  # iterates over the smaller operand
    return [(first_source.get_score(member), member) for member in members]


_SCORE_OPTIONS = (b"WEIGHTS", b"AGGREGATE")
_OPERATIONS: dict[
    str, tuple[Callable[[_SetOperationRequest], list[ScoredMember]], tuple[bytes, ...]]
] = {
    "ZUNION": (_compute_union, _SCORE_OPTIONS),
    "ZINTER": (_compute_intersection, _SCORE_OPTIONS),
    "ZDIFF": (_compute_difference, ()),
}


@command(*_OPERATIONS)
def combine_sorted_sets(session: Session, *arguments: bytes) -> Reply:
    operation, allowed_options = _OPERATIONS[session.engine.command.spec.name]
    request = _SetOperationRequest(session, arguments, b"WITHSCORES", *allowed_options)
    return format_members(sorted(operation(request)), request.with_scores)


@command(*(f"{name}STORE" for name in _OPERATIONS))
def combine_and_store_sorted_sets(session: Session, destination: bytes, *arguments: bytes) -> Reply:
    operation, allowed_options = _OPERATIONS[session.engine.command.spec.name.removesuffix("STORE")]
    result = SortedSet(operation(_SetOperationRequest(session, arguments, *allowed_options)))
    session.db.put(destination, result, session.engine.command.name)
    return len(result)


@command("ZINTERCARD")
def zintercard(session: Session, *arguments: bytes) -> Reply:
    request = _SetOperationRequest(session, arguments, b"LIMIT")
    members = _iter_common_members(*request.sort_sources_by_size())
    return sum(1 for _ in islice(members, request.limit or None))
