"""Set commands."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice

from keyrail.server.commands.member_selection import (
    get_for_indexing,
    get_member_index,
    get_random_members,
    parse_intercard_arguments,
    scan_members,
)
from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import require_non_negative
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError
from keyrail.server.protocol.replies import Reply, SetReply
from keyrail.server.values.set import Set

_MAX_FILTER_DEPTH = 64  # nested filters recurse on the C stack


@command("SADD")
def sadd(session: Session, key: bytes, *members: bytes) -> Reply:
    set_value = session.db.get_or_create(key, Set, members)
    if added_count := sum(map(set_value.put, members)):
        session.db.mark_modified(key, set_value, "sadd")
    return added_count


@command("SREM")
def srem(session: Session, key: bytes, *members: bytes) -> Reply:
    return _remove_members(
        session.db, key, session.db.get_or_create(key, Set, members), members, "srem"
    )


def _remove_members(
    db: Database, key: bytes, set_value: Set, members: Iterable[bytes], event: str
) -> int:
    if removed_count := sum(map(set_value.remove, members)):
        db.mark_modified(key, set_value, event)
    return removed_count


@command("SMOVE")
def smove(session: Session, source: bytes, destination: bytes, member: bytes) -> Reply:
    db = session.db
    source_set = db.get(source, Set, (member,))
    if source_set is None:
        return 0
    if db.get(destination, Set, (member,)) is source_set:
        return member in source_set.members
    if moved_count := _remove_members(db, source, source_set, [member], "srem"):
        sadd(session, destination, member)
    return moved_count


@command("SPOP")
def spop(session: Session, key: bytes, *arguments: bytes) -> Reply:
    if len(arguments) > 1:
        raise CommandError(SYNTAX_ERROR)
    count = require_non_negative(arguments[0]) if arguments else 1
    set_value = get_for_indexing(session.db, key, Set)
    if set_value is None:
        return SetReply() if arguments else None
    if count >= len(set_value):
        members = list(set_value)
    else:
        members = get_member_index(session.db, key, set_value).sample_members(count)
    _remove_members(session.db, key, set_value, members, "spop")
    return SetReply(members) if arguments else members[0]


@command("SRANDMEMBER")
def srandmember(session: Session, key: bytes, *arguments: bytes) -> Reply:
    if len(arguments) > 1:  # takes precedence over an invalid count
        raise CommandError(SYNTAX_ERROR)
    return get_random_members(session.db, key, Set, arguments)


@command("SCARD")
def scard(session: Session, key: bytes) -> Reply:
    return len(session.db.get_or_create(key, Set, ()))


@command("SISMEMBER")
def sismember(session: Session, key: bytes, member: bytes) -> Reply:
    return member in session.db.get_or_create(key, Set, (member,)).members


@command("SMISMEMBER")
def smismember(session: Session, key: bytes, *members: bytes) -> Reply:
    return list(map(session.db.get_or_create(key, Set, members).members.__contains__, members))


@command("SMEMBERS")
def smembers(session: Session, key: bytes) -> Reply:
    return SetReply(session.db.get_or_create(key, Set))


@command("SSCAN")
def sscan(session: Session, key: bytes, *arguments: bytes) -> Reply:
    return scan_members(session.db, key, Set, arguments)


@command("SINTER", "SUNION", "SDIFF")
def combine_sets(session: Session, *keys: bytes) -> Reply:
    return SetReply(_apply_set_operation(session, keys))


@command("SINTERSTORE", "SUNIONSTORE", "SDIFFSTORE")
def combine_and_store_sets(session: Session, destination: bytes, *keys: bytes) -> Reply:
    result = _apply_set_operation(session, keys)
    session.db.put(destination, result, session.engine.command.name)
    return len(result)


@command("SINTERCARD")
def sintercard(session: Session, *arguments: bytes) -> Reply:
    keys, limit = parse_intercard_arguments(arguments)
    return len(list(islice(_intersect_sets(_get_member_dicts(session.db, keys)), limit or None)))


def _get_member_dicts(db: Database, keys: Sequence[bytes]) -> list[dict[bytes, bytes]]:
    return [db.get_or_create(key, Set).members for key in dict.fromkeys(keys)]


def _apply_set_operation(session: Session, keys: Sequence[bytes]) -> Set:
    name, sets = session.engine.command.name, _get_member_dicts(session.db, keys)
    if name.startswith("sinter"):
        return Set.from_members(_intersect_sets(sets))
    if name.startswith("sunion"):
        return Set.from_members(chain.from_iterable(sets))
    return Set() if keys[0] in keys[1:] else Set.from_members(_subtract_sets(*sets))


def _intersect_sets(sets: list[dict[bytes, bytes]]) -> Iterable[bytes]:
    """Return the intersection of `sets` lazily, so that SINTERCARD can stop at its LIMIT."""
    smallest_set, *other_sets = sorted(sets, key=len)
    members: Iterable[bytes] = smallest_set
    for depth, other_set in enumerate(other_sets, 1):
        members = filter(other_set.__contains__, members)
        if not depth % _MAX_FILTER_DEPTH:
            members = list(members)
    return members


def _subtract_sets(
    first_set: dict[bytes, bytes], *other_sets: dict[bytes, bytes]
) -> Iterable[bytes]:
    remaining_members = dict(first_set)
    for other_set in other_sets:
        for member in (
            remaining_members.keys() & other_set.keys()
        ):  # iterates over the smaller operand
            del remaining_members[member]
    return remaining_members
