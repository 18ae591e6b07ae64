"""Scanning, random sampling and argument parsing shared by the collection commands."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from keyrail.server.commands.scan_options import ScanOptions, parse_cursor
from keyrail.server.engine.keyspace import Database
from keyrail.server.protocol.arguments import (
    OptionReader,
    require_integer_in_range,
    require_keyword,
    require_non_negative,
)
from keyrail.server.protocol.errors import REPLY_TOO_LARGE, SYNTAX_ERROR, CommandError
from keyrail.server.protocol.numbers import INT64_MAX
from keyrail.server.protocol.replies import MAX_REPEATED_ITEMS, PairsReply, Reply
from keyrail.server.values.member_index import ChecksumIndex, ListIndex, MemberIndex
from keyrail.server.values.sorted_set import SortedSet
from keyrail.server.values.table import MAX_LISTPACK_ENTRIES, MemberTable

_NO_KEYS = "ERR numkeys should be greater than 0"
_MAX_UNINDEXED_MEMBERS = 32

V = TypeVar("V", bound=MemberTable | SortedSet)
ValueOption = tuple[bytes, Callable[[V, bytes], Reply]]
"""An option keyword such as WITHVALUES, and a function that returns a member's value or score."""


def get_member_index(db: Database, key: bytes, value: MemberTable | SortedSet) -> MemberIndex:
    """Return the `MemberIndex` of the collection `value`, building it on first use.

    A small collection gets a temporary index that is not retained.
    """
    if value.index is None:
        members = value.members if isinstance(value, MemberTable) else value.scores
        if len(members) <= _MAX_UNINDEXED_MEMBERS:
            return ListIndex(members)
        value.index = ChecksumIndex(members) if db.context.store else ListIndex(members)
        db.update_size(key)
    return value.index


def get_for_indexing(db: Database, key: bytes, value_type: type[V]) -> V | None:
    """Like `db.get`, for a caller that will use `get_member_index`.

    The index of a partial value is built while the value loads, which delays no other client.
    """
    value = db.get(key, value_type, ())
    if value is None or not value.is_partial:
        return value
    if value.index is None:
        value.index = ChecksumIndex(value)
    return db.get(key, value_type)


def scan_members(
    db: Database,
    key: bytes,
    value_type: type[V],
    arguments: Sequence[bytes],
    value_option: ValueOption[V] | None = None,
) -> Reply:
    """Return one HSCAN, SSCAN or ZSCAN page of the `value_type` collection at `key`.

    `arguments` is `cursor [MATCH pattern] [COUNT count] [keyword]`. Each member is followed by its
    value or score, unless the keyword of `value_option` is present.
    """
    cursor, value = parse_cursor(arguments[0]), get_for_indexing(db, key, value_type)
    if value is None:
        return [b"0", []]
    options = ScanOptions(arguments[1:], *value_option[:1] if value_option else ())
    if len(value) <= MAX_LISTPACK_ENTRIES:
        next_cursor, members = 0, options.filter_matches(value)
    else:
        index = get_member_index(db, key, value)
        if cursor and isinstance(index, ListIndex) and not index.is_own_cursor(cursor):
            # The value was replaced. If each replacement restarted the scan, it might never finish.
            index = value.index = ChecksumIndex(value)
            db.update_size(key)
        next_cursor, page = index.get_page(cursor, options.count)
        members = options.filter_matches(page)
    if value_option is None or options.names_only:
        return [b"%d" % next_cursor, members]
    get_value = value_option[1]
    return [
        b"%d" % next_cursor,
        [part for member in members for part in (member, get_value(value, member))],
    ]


def get_random_members(
    db: Database,
    key: bytes,
    value_type: type[V],
    arguments: Sequence[bytes],
    value_option: ValueOption[V] | None = None,
) -> Reply:
    """Return random members of the collection at `key`: HRANDFIELD, SRANDMEMBER or ZRANDMEMBER.

    `arguments` is `[count [keyword]]`, where the keyword is that of `value_option`. Returns one
    member without a count, up to `count` distinct members for a positive count, and exactly
    `-count` members, possibly repeated, for a negative count.
    """
    if not arguments:
        value = get_for_indexing(db, key, value_type)
        return None if value is None else get_member_index(db, key, value).choose_member()
    count, options = require_integer_in_range(arguments[0], -INT64_MAX), arguments[1:]
    if options and not (
        value_option and [argument.upper() for argument in options] == [value_option[0]]
    ):
        raise CommandError(SYNTAX_ERROR)
    if options and abs(count) > INT64_MAX // 2:
        raise CommandError("ERR value is out of range")
    if (value := get_for_indexing(db, key, value_type)) is None:
        return []
    if -count > MAX_REPEATED_ITEMS:
        raise CommandError(REPLY_TOO_LARGE)
    index = get_member_index(db, key, value)
    if count >= 0:
        members = index.sample_members(count)
    else:
        members = [index.choose_member() for _ in range(-count)]
    if not (value_option and options):
        return members
    return PairsReply((member, value_option[1](value, member)) for member in members)


def parse_multi_pop(
    arguments: Sequence[bytes], *sides: bytes
) -> tuple[Sequence[bytes], bytes, int]:
    """Parse `arguments` as `numkeys key... side [COUNT count]`. Return (keys, side, count)."""
    stop = 1 + require_integer_in_range(arguments[0], 1, error=_NO_KEYS)
    options = OptionReader(arguments[stop:])
    side, count = require_keyword(options.read_value(), *sides), 0
    for option in options:
        if option != b"COUNT" or count:
            raise CommandError(SYNTAX_ERROR)
        count = require_integer_in_range(
            options.read_value(), 1, error="ERR count should be greater than 0"
        )
    return arguments[1:stop], side, count or 1


def parse_intercard_arguments(arguments: Sequence[bytes]) -> tuple[Sequence[bytes], int]:
    """Parse `arguments` as `numkeys key... [LIMIT limit]`, and return the keys and the limit.

    The limit defaults to 0.
    """
    stop = 1 + require_integer_in_range(arguments[0], 1, error=_NO_KEYS)
    if stop > len(arguments):
        raise CommandError("ERR Number of keys can't be greater than number of args")
    options, limit = OptionReader(arguments[stop:]), 0
    for option in options:
        require_keyword(option, b"LIMIT")
        limit = require_non_negative(options.read_value(), "ERR LIMIT can't be negative")
    return arguments[1:stop], limit
