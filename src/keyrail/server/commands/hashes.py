"""Hash commands. The field expiration commands are in `hash_expiry`."""

from keyrail.server.commands.member_selection import get_random_members, scan_members
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import iter_pairs, require_int64, require_long_double
from keyrail.server.protocol.errors import OVERFLOW_ERROR, CommandError
from keyrail.server.protocol.numbers import INT64_MAX, INT64_MIN, add_long_doubles
from keyrail.server.protocol.replies import OK, Reply
from keyrail.server.values.hash import Hash


@command("HSET")
def hset(session: Session, key: bytes, *arguments: bytes) -> Reply:
    db, added_count = session.db, 0
    entries = iter_pairs(arguments, session.engine.command.name)
    hash_value = db.get_or_create(key, Hash, arguments[::2])
    for field, data in entries:
        added_count += hash_value.overwrite(field, data)
    db.mark_modified(key, hash_value, "hset")
    return added_count


@command("HMSET")
def hmset(session: Session, key: bytes, *arguments: bytes) -> Reply:
    hset(session, key, *arguments)
    return OK


@command("HSETNX")
def hsetnx(session: Session, key: bytes, field: bytes, data: bytes) -> Reply:
    return 0 if hexists(session, key, field) else hset(session, key, field, data)


@command("HDEL")
def hdel(session: Session, key: bytes, *fields: bytes) -> Reply:
    hash_value = session.db.get_or_create(key, Hash, fields)
    if removed_count := sum(map(hash_value.remove, fields)):
        session.db.mark_modified(key, hash_value, "hdel")
    return removed_count


@command("HINCRBY")
def hincrby(session: Session, key: bytes, field: bytes, amount: bytes) -> Reply:
    total = require_int64(amount)
    hash_value = session.db.get_or_create(key, Hash, (field,))
    total += require_int64(hash_value.members.get(field, b"0"), "ERR hash value is not an integer")
    if not INT64_MIN <= total <= INT64_MAX:
        raise CommandError(OVERFLOW_ERROR)
    hash_value.put(field, b"%d" % total)
    session.db.mark_modified(key, hash_value, "hincrby")
    return total


@command("HINCRBYFLOAT")
def hincrbyfloat(session: Session, key: bytes, field: bytes, amount: bytes) -> Reply:
    increment = require_long_double(amount)
    if isinstance(increment, float):
        raise CommandError("ERR value is NaN or Infinity")
    hash_value = session.db.get_or_create(key, Hash, (field,))
    old_value = require_long_double(
        hash_value.members.get(field, b"0"), "ERR hash value is not a float"
    )
    total = add_long_doubles(old_value, increment)
    if total is None:
        raise CommandError("ERR increment would produce NaN or Infinity")
    hash_value.put(field, total)
    session.db.mark_modified(key, hash_value, "hincrbyfloat")
    return total


@command("HGET")
def hget(session: Session, key: bytes, field: bytes) -> Reply:
    return session.db.get_or_create(key, Hash, (field,)).members.get(field)


@command("HMGET")
def hmget(session: Session, key: bytes, *fields: bytes) -> Reply:
    return list(map(session.db.get_or_create(key, Hash, fields).members.get, fields))


@command("HGETALL")
def hgetall(session: Session, key: bytes) -> Reply:
    return session.db.get_or_create(key, Hash).members


@command("HKEYS")
def hkeys(session: Session, key: bytes) -> Reply:
    return list(session.db.get_or_create(key, Hash).members)


@command("HVALS")
def hvals(session: Session, key: bytes) -> Reply:
    return list(session.db.get_or_create(key, Hash).members.values())


@command("HLEN")
def hlen(session: Session, key: bytes) -> Reply:
    return len(session.db.get_or_create(key, Hash, ()))


@command("HEXISTS")
def hexists(session: Session, key: bytes, field: bytes) -> Reply:
    return field in session.db.get_or_create(key, Hash, (field,)).members


@command("HSTRLEN")
def hstrlen(session: Session, key: bytes, field: bytes) -> Reply:
    return len(session.db.get_or_create(key, Hash, (field,)).members.get(field, b""))


@command("HRANDFIELD")
def hrandfield(session: Session, key: bytes, *arguments: bytes) -> Reply:
    return get_random_members(session.db, key, Hash, arguments, (b"WITHVALUES", _get_field_value))


@command("HSCAN")
def hscan(session: Session, key: bytes, *arguments: bytes) -> Reply:
    return scan_members(session.db, key, Hash, arguments, (b"NOVALUES", _get_field_value))


def _get_field_value(hash_value: Hash, field: bytes) -> bytes:
    return hash_value.members[field]
