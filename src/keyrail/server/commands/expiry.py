"""Commands that set and read the expiry time of a key."""

from collections.abc import Sequence

from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import require_int64
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.numbers import INT64_MAX, INT64_MIN
from keyrail.server.protocol.replies import Reply


@command("EXPIRE", "PEXPIRE", "EXPIREAT", "PEXPIREAT")
def expire(session: Session, key: bytes, amount: bytes, *options: bytes) -> Reply:
    db, name = session.db, session.engine.command.name
    conditions = _parse_conditions(options) if options else ()
    milliseconds = require_int64(amount) * (1 if name.startswith("p") else 1000)
    expires_at = milliseconds if name.endswith("at") else milliseconds + session.engine.now
    if milliseconds < INT64_MIN or expires_at > INT64_MAX:
        raise CommandError(f"ERR invalid expire time in '{name}' command")
    if db.peek(key) is None:
        return 0
    for condition in conditions:
        if not is_expiry_update_allowed(condition, db.expires.get(key), expires_at):
            return 0
    db.expire_at(key, expires_at)
    return 1


def is_expiry_update_allowed(condition: bytes, current_expiry: int | None, new_expiry: int) -> bool:
    """Return whether `new_expiry` can replace `current_expiry` under `condition`.

    `condition` is NX, XX, GT or LT.
    """
    if current_expiry is None:
        return condition in (b"NX", b"LT")
    if condition == b"GT":
        return new_expiry > current_expiry
    return new_expiry < current_expiry if condition == b"LT" else condition == b"XX"


def _parse_conditions(options: Sequence[bytes]) -> set[bytes]:
    for option in options:
        if option.upper() not in (b"NX", b"XX", b"GT", b"LT"):
            raise CommandError(f"ERR Unsupported option {format_argument(option)}")
    conditions = {option.upper() for option in options}
    if b"NX" in conditions and len(conditions) > 1:
        raise CommandError("ERR NX and XX, GT or LT options at the same time are not compatible")
    if {b"GT", b"LT"} <= conditions:
        raise CommandError("ERR GT and LT options at the same time are not compatible")
    return conditions


@command("TTL", "PTTL", "EXPIRETIME", "PEXPIRETIME")
def ttl(session: Session, key: bytes) -> Reply:
    name = session.engine.command.name
    if session.db.peek(key) is None:
        return -2
    expires_at = session.db.expires.get(key)
    if expires_at is None:
        return -1
    milliseconds = max(expires_at - session.engine.now, 0) if name.endswith("ttl") else expires_at
    return milliseconds if name.startswith("p") else (milliseconds + 500) // 1000


@command("PERSIST")
def persist(session: Session, key: bytes) -> Reply:
    return session.db.persist(key)
