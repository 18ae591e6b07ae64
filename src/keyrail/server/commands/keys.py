"""Generic commands, which operate on keys of any type and on databases."""

from keyrail.server.algorithms import glob
from keyrail.server.commands.scan_options import ScanOptions, parse_cursor
from keyrail.server.engine.keyspace import EXPIRY_QUOTA_PER_WRITE, Database
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    require_int64,
    require_integer_in_range,
    require_keyword,
)
from keyrail.server.protocol.errors import NO_SUCH_KEY, SYNTAX_ERROR, CommandError
from keyrail.server.protocol.replies import OK, Reply
from keyrail.server.settings import DATABASE_COUNT
from keyrail.server.values.base import LoadedValue, get_type_name

_SAME_OBJECT = "ERR source and destination objects are the same"
_INT32_RANGE = (-(1 << 31), (1 << 31) - 1)


@command("DEL", "UNLINK")
def delete(session: Session, *keys: bytes) -> Reply:
    return sum(map(session.db.delete, keys))


@command("EXISTS")
def exists(session: Session, *keys: bytes) -> Reply:
    return len(keys) - list(map(session.db.peek, keys)).count(None)


@command("TOUCH")
def touch(session: Session, *keys: bytes) -> Reply:
    return sum(session.db.lookup(key, ()) is not None for key in keys)


@command("TYPE")
def type_(session: Session, key: bytes) -> Reply:
    value = session.db.peek(key)
    return "none" if value is None else get_type_name(value)


@command("KEYS")
def keys(session: Session, pattern: bytes) -> Reply:
    db = session.db
    return _filter_unexpired_keys(db, list(filter(glob.compile_pattern(pattern), db.data)))


@command("SCAN")
def scan(session: Session, cursor: bytes, *arguments: bytes) -> Reply:
    db = session.db
    next_cursor = parse_cursor(cursor)
    options = ScanOptions(arguments, b"TYPE")
    next_cursor, page = db.get_key_index().get_page(next_cursor, options.count)
    matching_keys = _filter_unexpired_keys(db, options.filter_matches(page))
    if options.type_name is not None:
        required_type = options.type_name.decode("latin-1")
        matching_keys = [
            key for key in matching_keys if get_type_name(db.data[key]).lower() == required_type
        ]
    return [b"%d" % next_cursor, matching_keys]


def _filter_unexpired_keys(db: Database, keys: list[bytes]) -> list[bytes]:
    if db.expires or db.element_deadlines.deadline_by_item:
        return [key for key in keys if db.peek(key) is not None]
    return keys


@command("RANDOMKEY")
def randomkey(session: Session) -> Reply:
    db = session.db
    expired_count = 0  # expired keys that import mode retains
    while db.data and expired_count < 100:
        if db.peek(key := db.get_key_index().choose_member()) is not None:
            return key
        expired_count += key in db.data
    return None


@command("RENAME")
def rename(session: Session, source: bytes, destination: bytes) -> Reply:
    _rename_key(session.db, source, destination, replace=True)
    return OK


@command("RENAMENX")
def renamenx(session: Session, source: bytes, destination: bytes) -> Reply:
    return _rename_key(session.db, source, destination, replace=False)


def _rename_key(db: Database, source: bytes, destination: bytes, replace: bool) -> bool:
    value = db.lookup(source, ())
    if value is None:
        raise CommandError(NO_SUCH_KEY)
    if source == destination or (not replace and db.peek(destination) is not None):
        return False
    expires_at = db.expires.get(source)
    db.delete(source, "")
    install_key(db, destination, value, expires_at)
    db.notify("g", "rename_from", source)
    db.notify("g", "rename_to", destination)
    return True


@command("MOVE")
def move(session: Session, key: bytes, index: bytes) -> Reply:
    db, destination_db = session.db, _get_database(session, index)
    if db is destination_db:
        raise CommandError(_SAME_OBJECT)
    value = db.lookup(key, ())
    if value is None or destination_db.peek(key) is not None:
        return 0
    install_key(destination_db, key, value, db.expires.get(key))
    db.delete(key, "move_from")
    destination_db.notify("g", "move_to", key)
    return 1


@command("COPY")
def copy(session: Session, source: bytes, destination: bytes, *arguments: bytes) -> Reply:
    db = destination_db = session.db
    replace = False
    options = OptionReader(arguments)
    for option in options:
        if require_keyword(option, b"DB", b"REPLACE") == b"DB":
            destination_db = _get_database(session, options.read_value())
        else:
            replace = True
    if db is destination_db and source == destination:
        raise CommandError(_SAME_OBJECT)
    value = db.lookup(source)
    if value is None or (not replace and destination_db.peek(destination) is not None):
        return 0
    value_copy = value if isinstance(value, bytes) else value.copy()
    db.update_size(source)
    install_key(destination_db, destination, value_copy, db.expires.get(source))
    destination_db.notify("g", "copy_to", destination)
    return 1


def install_key(db: Database, key: bytes, value: LoadedValue, expires_at: int | None) -> None:
    """Create `key` with `value` and `expires_at`, replacing any existing key.

    The caller publishes the command's keyspace event.
    """
    db.delete(key, "")
    if expires_at is not None:
        db.deadlines.set(key, expires_at)
        db.context.expiry_quota += EXPIRY_QUOTA_PER_WRITE
    db.put(key, value, "", keep_ttl=True)


def _get_database(session: Session, index: bytes, error: str = "") -> Database:
    number = require_integer_in_range(index, *_INT32_RANGE, error=error)
    if not 0 <= number < DATABASE_COUNT:
        raise CommandError("ERR DB index is out of range")
    return session.engine.databases[number]


@command("SELECT")
def select(session: Session, index: bytes) -> Reply:
    session.db = _get_database(session, index)
    return OK


@command("SWAPDB")
def swapdb(session: Session, first_index: bytes, second_index: bytes) -> Reply:
    require_integer_in_range(first_index, *_INT32_RANGE, error="ERR invalid first DB index")
    second_db = _get_database(session, second_index, "ERR invalid second DB index")
    if require_int64(first_index) != second_db.index:
        _get_database(session, first_index).swap(second_db)
    return OK


@command("DBSIZE")
def dbsize(session: Session) -> Reply:
    return len(session.db.data)


@command("FLUSHDB")
def flushdb(session: Session, *mode: bytes) -> Reply:
    return _flush_databases(session, [session.db], mode)


@command("FLUSHALL")
def flushall(session: Session, *mode: bytes) -> Reply:
    return _flush_databases(session, session.engine.databases, mode)


def _flush_databases(session: Session, databases: list[Database], mode: tuple[bytes, ...]) -> Reply:
    if [option.upper() for option in mode] not in ([], [b"SYNC"], [b"ASYNC"]):
        raise CommandError(SYNTAX_ERROR)
    for db in databases:
        db.flush()
    session.engine.invalidation_tracker.invalidate_all()
    return OK
