"""String and counter commands."""

from collections.abc import Sequence
from itertools import repeat

from keyrail.server.engine.keyspace import to_string
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    iter_pairs,
    require_int64,
    require_long_double,
)
from keyrail.server.protocol.errors import OVERFLOW_ERROR, SYNTAX_ERROR, CommandError
from keyrail.server.protocol.numbers import INT64_MAX, INT64_MIN, add_long_doubles
from keyrail.server.protocol.replies import OK, Reply
from keyrail.server.values.buffer import StringBuffer

_EXPIRY_OPTIONS = (b"EX", b"PX", b"EXAT", b"PXAT")


@command("GET")
def get(session: Session, key: bytes) -> Reply:
    value = session.db.lookup(key, ())  # `get_string` would add a call to the commonest command
    return value if type(value) is bytes else to_string(value)


@command("SET")
def set_(session: Session, key: bytes, value: bytes, *options: bytes) -> Reply:
    db = session.db
    if not options:
        db.put(key, value, "set")
        return OK
    if len(options) == 2 and (unit := options[0].upper()) in _EXPIRY_OPTIONS:
        return _store_string(session, key, value, _parse_expiry_time(session, unit, options[1]))
    condition, expected_value, expiry_option, amount, return_old_value = _parse_set_options(options)
    expires_at = (
        _parse_expiry_time(session, expiry_option, amount)
        if expiry_option in _EXPIRY_OPTIONS
        else 0
    )
    old_value = db.get_string(key) if return_old_value or condition == b"IFEQ" else None
    if condition == b"IFEQ":
        is_allowed = old_value == expected_value
    else:
        is_allowed = not condition or (db.peek(key) is None) == (condition == b"NX")
    if is_allowed:
        _store_string(session, key, value, expires_at, keep_ttl=expiry_option == b"KEEPTTL")
    return old_value if return_old_value else OK if is_allowed else None


def _parse_set_options(arguments: Sequence[bytes]) -> tuple[bytes, bytes, bytes, bytes, bool]:
    condition = expected_value = expiry_option = amount = b""
    return_old_value = False
    options = OptionReader(arguments)
    for option in options:
        if option in _EXPIRY_OPTIONS and expiry_option in (b"", option):
            expiry_option, amount = option, options.read_value()
        elif option in (b"NX", b"XX") and condition in (b"", option):
            condition = option
        elif option == b"IFEQ" and not condition:
            condition, expected_value = option, options.read_value()
        elif option == b"KEEPTTL" and expiry_option in (b"", option):
            expiry_option = option
        elif option == b"GET":
            return_old_value = True
        else:
            raise CommandError(SYNTAX_ERROR)
    return condition, expected_value, expiry_option, amount, return_old_value


def _parse_expiry_time(session: Session, unit: bytes, amount: bytes) -> int:
    milliseconds = require_int64(amount) * (1000 if unit.startswith(b"E") else 1)
    expires_at = milliseconds if unit.endswith(b"AT") else milliseconds + session.engine.now
    if milliseconds <= 0 or expires_at > INT64_MAX:
        raise CommandError(f"ERR invalid expire time in '{session.engine.command.name}' command")
    return expires_at


def _store_string(
    session: Session, key: bytes, value: bytes, expires_at: int, keep_ttl: bool = False
) -> Reply:
    session.db.put(key, value, "set", keep_ttl=keep_ttl or expires_at > 0)
    if expires_at:
        session.db.set_expiry(key, expires_at)
    return OK


@command("SETEX")
def setex(session: Session, key: bytes, seconds: bytes, value: bytes) -> Reply:
    return _store_string(session, key, value, _parse_expiry_time(session, b"EX", seconds))


@command("PSETEX")
def psetex(session: Session, key: bytes, milliseconds: bytes, value: bytes) -> Reply:
    return _store_string(session, key, value, _parse_expiry_time(session, b"PX", milliseconds))


@command("GETSET")
def getset(session: Session, key: bytes, value: bytes) -> Reply:
    return set_(session, key, value, b"GET")


@command("GETDEL")
def getdel(session: Session, key: bytes) -> Reply:
    value = session.db.get_string(key)
    session.db.delete(key)
    return value


@command("DELIFEQ")
def delifeq(session: Session, key: bytes, expected_value: bytes) -> Reply:
    return session.db.get_string_view(key) == expected_value and session.db.delete(key)


@command("GETEX")
def getex(session: Session, key: bytes, *arguments: bytes) -> Reply:
    expiry_option = amount = b""
    options = OptionReader(arguments)
    for option in options:
        if option not in (*_EXPIRY_OPTIONS, b"PERSIST") or expiry_option not in (b"", option):
            raise CommandError(SYNTAX_ERROR)
        expiry_option, amount = option, options.read_value() if option in _EXPIRY_OPTIONS else b""
    value = session.db.get_string(key)
    if value is not None and expiry_option == b"PERSIST":
        session.db.persist(key)
    elif value is not None and expiry_option:
        session.db.expire_at(key, _parse_expiry_time(session, expiry_option, amount))
    return value


@command("MGET")
def mget(session: Session, *keys: bytes) -> Reply:
    copies: dict[StringBuffer, bytes] = {}  # copy each buffer once, even if its key is repeated
    values: list[bytes | None] = []
    for value in map(session.db.lookup, keys, repeat(())):
        if isinstance(value, StringBuffer):
            value = copies[value] = copies.get(value) or bytes(value.data)
        values.append(value if isinstance(value, bytes) else None)
    return values


@command("MSET")
def mset(session: Session, *arguments: bytes) -> Reply:
    session.db.put_strings(iter_pairs(arguments, session.engine.command.name))
    return OK


@command("MSETNX", "SETNX")
def msetnx(session: Session, *arguments: bytes) -> Reply:
    if any(session.db.peek(key) is not None for key, _ in iter_pairs(arguments, "msetnx")):
        return 0
    mset(session, *arguments)
    return 1


@command("STRLEN")
def strlen(session: Session, key: bytes) -> Reply:
    return len(session.db.get_string_view(key) or b"")


@command("APPEND")
def append(session: Session, key: bytes, value: bytes) -> Reply:
    buffer = session.db.get_string_buffer(key)
    buffer.write(len(buffer.data), value)
    session.db.mark_modified(key, buffer, "append")
    return len(buffer.data)


@command("SETRANGE")
def setrange(session: Session, key: bytes, offset: bytes, value: bytes) -> Reply:
    start = require_int64(offset)
    if start < 0:
        raise CommandError("ERR offset is out of range")
    if not value:
        return strlen(session, key)
    buffer = session.db.get_string_buffer(key)
    buffer.write(start, value)
    session.db.mark_modified(key, buffer, "setrange")
    return len(buffer.data)


@command("GETRANGE", "SUBSTR")
def getrange(session: Session, key: bytes, start_argument: bytes, end_argument: bytes) -> Reply:
    start, end = require_int64(start_argument), require_int64(end_argument)
    value = session.db.get_string_view(key) or b""
    if end < start < 0:
        return b""
    start, end = (max(index + len(value), 0) if index < 0 else index for index in (start, end))
    return bytes(value[start : end + 1])


@command("INCR")
def incr(session: Session, key: bytes) -> Reply:
    return _increment_counter(session, key, 1)


@command("DECR")
def decr(session: Session, key: bytes) -> Reply:
    return _increment_counter(session, key, -1)


@command("INCRBY")
def incrby(session: Session, key: bytes, amount: bytes) -> Reply:
    return _increment_counter(session, key, require_int64(amount))


@command("DECRBY")
def decrby(session: Session, key: bytes, amount: bytes) -> Reply:
    number = require_int64(amount)
    if number == INT64_MIN:
        raise CommandError("ERR decrement would overflow")
    return _increment_counter(session, key, -number)


def _increment_counter(session: Session, key: bytes, amount: int) -> int:
    old_value = session.db.get_string(key)
    total = amount if old_value is None else require_int64(old_value) + amount
    if not INT64_MIN <= total <= INT64_MAX:
        raise CommandError(OVERFLOW_ERROR)
    session.db.put(key, b"%d" % total, "incrby", keep_ttl=True)
    return total


@command("INCRBYFLOAT")
def incrbyfloat(session: Session, key: bytes, amount: bytes) -> Reply:
    old_value = session.db.get_string(key)
    total = add_long_doubles(
        require_long_double(b"0" if old_value is None else old_value), require_long_double(amount)
    )
    if total is None:
        raise CommandError("ERR increment would produce NaN or Infinity")
    session.db.put(key, total, "incrbyfloat", keep_ttl=True)
    return total
