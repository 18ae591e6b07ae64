"""DUMP and RESTORE, whose payloads are in Redis's format."""

from keyrail.server.commands.keys import install_key
from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    require_int64,
    require_keyword,
    require_non_negative,
)
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.numbers import INT64_MAX
from keyrail.server.protocol.replies import OK, Reply
from keyrail.server.rdb.conversion import convert_to_record, convert_to_value
from keyrail.server.rdb.errors import RdbError, RdbTrailerError
from keyrail.server.rdb.payloads import (
    INVALID_CONTENT_REPLY,
    INVALID_TRAILER_REPLY,
    decode_payload,
    encode_payload,
)


@command("DUMP")
def dump(session: Session, key: bytes) -> Reply:
    return dump_key(session.db, key)


def dump_key(db: Database, key: bytes) -> bytes | None:
    """Return the payload of the value of `key`, or None if it is missing."""
    value = db.lookup(key)
    return None if value is None else encode_payload(convert_to_record(value))


@command("RESTORE")
def restore(session: Session, key: bytes, ttl: bytes, payload: bytes, *arguments: bytes) -> Reply:
    db, flags = session.db, set()
    options = OptionReader(arguments)
    for option in options:
        flags.add(require_keyword(option, b"REPLACE", b"ABSTTL", b"IDLETIME", b"FREQ"))
        # Eviction hints, ignored because keyrail's LRU order is exact.
        if option in (b"IDLETIME", b"FREQ"):
            require_non_negative(
                options.read_value(), f"ERR Invalid {option.decode()} value, must be >= 0"
            )
    if b"REPLACE" not in flags and db.peek(key) is not None:
        raise CommandError("BUSYKEY Target key name already exists.")
    milliseconds = require_int64(ttl)
    expires_at = milliseconds if b"ABSTTL" in flags else milliseconds + session.engine.now
    if milliseconds < 0 or expires_at > INT64_MAX:
        raise CommandError("ERR Invalid TTL value, must be >= 0")
    try:
        value = convert_to_value(decode_payload(payload), session.engine.settings)
    except RdbTrailerError:
        raise CommandError(INVALID_TRAILER_REPLY) from None
    except RdbError as error:  # an error without an offset is about the whole value
        message = f"{INVALID_CONTENT_REPLY}: {error.reason}, at offset {error.offset or 0}"
        raise CommandError(message) from None
    if milliseconds and expires_at <= session.engine.now:
        db.delete(key)
    else:
        install_key(db, key, value, expires_at if milliseconds else None)
        db.notify("g", "restore", key)
    return OK
