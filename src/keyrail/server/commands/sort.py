"""SORT and SORT_RO. ALPHA compares bytes, as Redis does in the C locale."""

import functools
import heapq
from collections.abc import Callable, Sequence
from itertools import islice

from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    require_double,
    require_int64,
    require_keyword,
)
from keyrail.server.protocol.errors import REPLY_TOO_LARGE, WRONG_TYPE, CommandError
from keyrail.server.protocol.replies import MAX_REPLY_BYTES, Reply
from keyrail.server.values.buffer import StringBuffer
from keyrail.server.values.hash import Hash
from keyrail.server.values.list import List
from keyrail.server.values.set import Set
from keyrail.server.values.sorted_set import SortedSet

_MAX_RESULT_COUNT = MAX_REPLY_BYTES // 8
_NOT_A_SCORE = "ERR One or more scores can't be converted into double"


class _SortOptions:
    def __init__(self, arguments: Sequence[bytes], readonly: bool) -> None:
        self.descending = self.alpha = self.unsorted = False
        self.offset, self.count = 0, -1
        self.by_pattern: bytes | None = None
        self.destination: bytes | None = None
        self.get_patterns: list[bytes] = []
        options = OptionReader(arguments)
        for option in options:
            if option == b"LIMIT" and options.remaining_count >= 2:
                self.offset = max(require_int64(options.read_value()), 0)
                self.count = require_int64(options.read_value())
            elif option == b"STORE" and not readonly:
                self.destination = options.read_value()
            elif option == b"BY":
                self.by_pattern = options.read_value()
                self.unsorted |= b"*" not in self.by_pattern
            elif option == b"GET":
                self.get_patterns.append(options.read_value())
            elif option == b"ALPHA":
                self.alpha = True
            else:
                self.descending = require_keyword(option, b"ASC", b"DESC") == b"DESC"

    def get_bounds(self, length: int) -> tuple[int, int]:
        stop = length if self.count < 0 else min(self.offset + self.count, length)
        return min(self.offset, length), stop


@command("SORT", "SORT_RO")
def sort(session: Session, key: bytes, *arguments: bytes) -> Reply:
    db, sort_options = session.db, _SortOptions(arguments, session.engine.command.readonly)
    _check_pattern_access(session, key, arguments, sort_options)
    value = db.lookup(key)
    if value is None:
        value = List()
    if not isinstance(value, List | Set | SortedSet):
        raise CommandError(WRONG_TYPE)
    in_script = session.peer is None
    if (
        sort_options.unsorted
        and isinstance(value, Set)
        and (in_script or sort_options.destination is not None)
    ):
        # Sort the set anyway, so that scripts and stored results are deterministic.
        sort_options.unsorted, sort_options.alpha, sort_options.by_pattern = False, True, None
    members = (
        _get_unsorted_members(value, sort_options)
        if sort_options.unsorted
        else _sort_members(db, value, sort_options)
    )
    results: Sequence[bytes | None] = members
    if len(members) * len(sort_options.get_patterns) > _MAX_RESULT_COUNT:
        raise CommandError(REPLY_TOO_LARGE)
    if sort_options.get_patterns:
        lookups = [_build_pattern_lookup(db, pattern) for pattern in sort_options.get_patterns]
        results = [lookup(member) for member in members for lookup in lookups]
    if sort_options.destination is None:
        return results
    result_list = List()
    result_list.push([result or b"" for result in results], at_head=False)
    db.put(sort_options.destination, result_list, "sortstore")
    return len(results)


def _slice_members(value: List | Set | SortedSet, start: int, stop: int) -> list[bytes]:
    if isinstance(value, Set):
        return list(islice(value, start, stop))
    return (
        value.get_range(start, stop) if isinstance(value, List) else value.get_members(start, stop)
    )


def _check_pattern_access(
    session: Session, key: bytes, arguments: Sequence[bytes], options: _SortOptions
) -> None:
    """Raise CommandError if BY or GET reads other keys, unless the user may read every key."""
    if not session.user.is_restricted:
        return
    spec, reads_weights = session.engine.command.spec, b"*" in (options.by_pattern or b"")
    if (reads_weights or options.get_patterns) and not session.user.can_read_all_keys(
        spec, [*spec.name_parts, key, *arguments]
    ):
        option = "BY" if reads_weights else "GET"
        raise CommandError(
            f"ERR {option} option of SORT denied due to insufficient ACL permissions."
        )


def _get_unsorted_members(value: List | Set | SortedSet, sort_options: _SortOptions) -> list[bytes]:
    length = len(value)
    start, stop = sort_options.get_bounds(length)
    if sort_options.descending and not isinstance(value, Set):
        return _slice_members(value, length - stop, length - start)[::-1]
    return _slice_members(value, start, stop)


def _sort_members(
    db: Database, value: List | Set | SortedSet, sort_options: _SortOptions
) -> list[bytes]:
    members = _slice_members(value, 0, len(value))
    weights: Sequence[bytes | None] = members
    if sort_options.by_pattern is not None:
        weights = list(map(_build_pattern_lookup(db, sort_options.by_pattern), members))
    if sort_options.alpha and sort_options.by_pattern is None:
        members.sort(reverse=sort_options.descending)
        return members[slice(*sort_options.get_bounds(len(members)))]
    if sort_options.alpha:  # a missing weight sorts before an empty string
        return _order_by_sort_keys(
            members, [() if text is None else (text,) for text in weights], sort_options
        )
    return _order_by_sort_keys(members, list(map(_parse_score, weights)), sort_options)


def _order_by_sort_keys(
    members: list[bytes],
    sort_keys: Sequence[tuple[bytes, ...]] | list[float],
    sort_options: _SortOptions,
) -> list[bytes]:
    """Return the LIMIT range of `members` ordered by `sort_keys`. Numeric ties sort by member."""
    start, stop = sort_options.get_bounds(len(members))
    order: Sequence[int] = range(len(members))
    if stop * 32 < len(members):
        select_top = heapq.nlargest if sort_options.descending else heapq.nsmallest
        key = (
            sort_keys.__getitem__
            if sort_options.alpha
            else lambda index: (sort_keys[index], members[index])
        )
        order = select_top(stop, order, key=key)
    else:  # two sorts by scalar keys take half the time of one sort by tuples
        if not sort_options.alpha and len(set(sort_keys)) < len(sort_keys):
            order = sorted(order, key=members.__getitem__, reverse=sort_options.descending)
        order = sorted(order, key=sort_keys.__getitem__, reverse=sort_options.descending)
    return list(map(members.__getitem__, order[start:stop]))


def _parse_score(weight: bytes | None) -> float:
    return require_double(weight.lstrip(), _NOT_A_SCORE) if weight else 0.0


def _build_pattern_lookup(db: Database, pattern: bytes) -> Callable[[bytes], bytes | None]:
    """Return a function that resolves `pattern` (`#`, `key*` or `key*->field`) for a member."""
    prefix, star, after_star = pattern.partition(b"*")
    if not star:
        return lambda member: member if pattern == b"#" else None
    suffix, _, field = after_star.partition(b"->")
    # Copy each buffer only once.
    to_bytes_cached = functools.cache(lambda buffer: bytes(buffer.data))

    def read_string(member: bytes) -> bytes | None:
        value = db.lookup(prefix + member + after_star, ())
        if isinstance(value, StringBuffer):
            return to_bytes_cached(value)
        return value if isinstance(value, bytes) else None

    def read_field(member: bytes) -> bytes | None:
        value = db.lookup(prefix + member + suffix, (field,))
        return value.members.get(field) if isinstance(value, Hash) else None

    return read_field if field else read_string
