"""List commands, including the blocking pops and moves."""

import sys
from collections.abc import Sequence
from itertools import islice

from keyrail.server.commands.member_selection import parse_multi_pop
from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    parse_timeout_seconds,
    require_int64,
    require_integer_in_range,
    require_keyword,
    require_non_negative,
    to_slice_bounds,
)
from keyrail.server.protocol.errors import NO_SUCH_KEY, CommandError
from keyrail.server.protocol.numbers import INT64_MAX
from keyrail.server.protocol.replies import NULL_ARRAY, OK, Reply
from keyrail.server.values.list import List

_ZERO_RANK = (
    "ERR RANK can't be zero: use 1 to start from the first match, 2 from the second ... "
    "or use negative to start from the end of the list"
)


@command("LPUSH", "RPUSH")
def lpush(session: Session, key: bytes, *items: bytes) -> Reply:
    db, name = session.db, session.engine.command.name
    list_value = db.get_or_create(key, List)
    length = list_value.push(items, name[0] == "l")
    db.mark_modified(key, list_value, name[:5])
    return length


@command("LPUSHX", "RPUSHX")
def lpushx(session: Session, key: bytes, *items: bytes) -> Reply:
    return 0 if session.db.get(key, List) is None else lpush(session, key, *items)


@command("LPOP", "RPOP")
def lpop(session: Session, key: bytes, count: bytes | None = None) -> Reply:
    at_head = session.engine.command.name == "lpop"
    if count is None:
        items = _pop_items(session.db, key, 1, at_head)
        return items[0] if items else None
    items = _pop_items(session.db, key, require_non_negative(count), at_head)
    return NULL_ARRAY if items is None else items


def _pop_items(db: Database, key: bytes, count: int, at_head: bool) -> list[bytes] | None:
    list_value = db.get(key, List)
    if list_value is None:
        return None
    items = list_value.pop(count, at_head)
    if items:
        db.mark_modified(key, list_value, "lpop" if at_head else "rpop")
    return items


@command("BLPOP", "BRPOP")
def blpop(session: Session, *arguments: bytes) -> Reply:
    keys, at_head = arguments[:-1], session.engine.command.name == "blpop"

    def try_pop() -> Reply:
        key_and_items = _pop_from_first_nonempty_list(session.db, keys, 1, at_head)
        return key_and_items and [key_and_items[0], key_and_items[1][0]]

    return session.block(
        keys, List, parse_timeout_seconds(arguments[-1], session.engine.now), try_pop
    )


@command("LMPOP")
def lmpop(session: Session, *arguments: bytes) -> Reply:
    keys, side, count = parse_multi_pop(arguments, b"LEFT", b"RIGHT")
    return _pop_from_first_nonempty_list(session.db, keys, count, side == b"LEFT") or NULL_ARRAY


@command("BLMPOP")
def blmpop(session: Session, timeout: bytes, *arguments: bytes) -> Reply:
    keys, side, count = parse_multi_pop(arguments, b"LEFT", b"RIGHT")
    timeout_ms = parse_timeout_seconds(timeout, session.engine.now)
    at_head = side == b"LEFT"
    return session.block(
        keys,
        List,
        timeout_ms,
        lambda: _pop_from_first_nonempty_list(session.db, keys, count, at_head),
    )


def _pop_from_first_nonempty_list(
    db: Database, keys: Sequence[bytes], count: int, at_head: bool
) -> tuple[bytes, list[bytes]] | None:
    for key in keys:
        if items := _pop_items(db, key, count, at_head):
            return key, items
    return None


@command("LMOVE", "RPOPLPUSH")
def lmove(
    session: Session,
    source: bytes,
    destination: bytes,
    from_side: bytes = b"RIGHT",
    to_side: bytes = b"LEFT",
) -> Reply:
    return _move_item(
        session.db, source, destination, _is_head_side(from_side), _is_head_side(to_side)
    )


@command("BLMOVE", "BRPOPLPUSH")
def blmove(session: Session, source: bytes, destination: bytes, *arguments: bytes) -> Reply:
    from_head, to_head = map(_is_head_side, arguments[:-1] or (b"RIGHT", b"LEFT"))
    timeout_ms = parse_timeout_seconds(arguments[-1], session.engine.now)
    return session.block(
        [source],
        List,
        timeout_ms,
        lambda: _move_item(session.db, source, destination, from_head, to_head),
        None,
    )


def _is_head_side(side: bytes) -> bool:
    return require_keyword(side, b"LEFT", b"RIGHT") == b"LEFT"


def _move_item(
    db: Database, source: bytes, destination: bytes, from_head: bool, to_head: bool
) -> Reply:
    source_list = db.get(source, List)
    if source_list is None:
        return None
    destination_list = db.get_or_create(destination, List)
    items = source_list.pop(1, from_head)
    destination_list.push(items, to_head)
    db.mark_modified(destination, destination_list, "lpush" if to_head else "rpush")
    db.mark_modified(source, source_list, "lpop" if from_head else "rpop")
    return items[0]


@command("LLEN")
def llen(session: Session, key: bytes) -> Reply:
    return len(session.db.get_or_create(key, List))


@command("LRANGE")
def lrange(session: Session, key: bytes, start_argument: bytes, stop_argument: bytes) -> Reply:
    start, stop = require_int64(start_argument), require_int64(stop_argument)
    list_value = session.db.get_or_create(key, List)
    return list_value.get_range(*to_slice_bounds(start, stop, len(list_value)))


@command("LINDEX")
def lindex(session: Session, key: bytes, index: bytes) -> Reply:
    list_value = session.db.get(key, List)
    if list_value is None or (item_index := _resolve_index(list_value, index)) is None:
        return None
    return list_value.get_range(item_index, item_index + 1)[0]


@command("LSET")
def lset(session: Session, key: bytes, index: bytes, item: bytes) -> Reply:
    list_value = session.db.get(key, List)
    if list_value is None:
        raise CommandError(NO_SUCH_KEY)
    if (item_index := _resolve_index(list_value, index)) is None:
        raise CommandError("ERR index out of range")
    list_value.replace(item_index, item)
    session.db.mark_modified(key, list_value, "lset")
    return OK


def _resolve_index(list_value: List, index: bytes) -> int | None:
    number, length = require_int64(index), len(list_value)
    return number % length if -length <= number < length else None


@command("LTRIM")
def ltrim(session: Session, key: bytes, start_argument: bytes, stop_argument: bytes) -> Reply:
    start, stop = require_int64(start_argument), require_int64(stop_argument)
    list_value = session.db.get_or_create(key, List)
    start, stop = to_slice_bounds(start, stop, len(list_value))
    list_value.discard(len(list_value) - stop, at_head=False)
    list_value.discard(start, at_head=True)
    session.db.mark_modified(key, list_value, "ltrim")
    return OK


@command("LINSERT")
def linsert(session: Session, key: bytes, side: bytes, pivot: bytes, item: bytes) -> Reply:
    is_after = require_keyword(side, b"BEFORE", b"AFTER") == b"AFTER"
    list_value = session.db.get(key, List)
    if list_value is None:
        return 0
    index = next(list_value.find_indexes(pivot, len(list_value)), None)
    if index is None:
        return -1
    list_value.insert(index + is_after, item)
    session.db.mark_modified(key, list_value, "linsert")
    return len(list_value)


@command("LREM")
def lrem(session: Session, key: bytes, count: bytes, item: bytes) -> Reply:
    signed_count = require_integer_in_range(count, -INT64_MAX)
    list_value = session.db.get_or_create(key, List)
    matches = list_value.find_indexes(item, len(list_value), from_tail=signed_count < 0)
    indexes = list(islice(matches, abs(signed_count) or None))
    if indexes:
        list_value.remove(indexes)
        session.db.mark_modified(key, list_value, "lrem")
    return len(indexes)


@command("LPOS")
def lpos(session: Session, key: bytes, item: bytes, *arguments: bytes) -> Reply:
    rank, count, max_length = 1, None, 0
    options = OptionReader(arguments)
    for option in options:
        if require_keyword(option, b"RANK", b"COUNT", b"MAXLEN") == b"COUNT":
            count = require_non_negative(options.read_value(), "ERR COUNT can't be negative")
        elif option == b"MAXLEN":
            max_length = require_non_negative(options.read_value(), "ERR MAXLEN can't be negative")
        elif not (rank := require_integer_in_range(options.read_value(), -INT64_MAX)):
            raise CommandError(_ZERO_RANK)
    matches = session.db.get_or_create(key, List).find_indexes(
        item, max_length or sys.maxsize, from_tail=rank < 0
    )
    matches = islice(matches, abs(rank) - 1, None)
    return next(matches, None) if count is None else list(islice(matches, count or None))
