"""Hash field expiration commands. HGETEX, HSETEX and HGETDEL follow Redis 8."""

from collections.abc import Sequence

from keyrail.server.commands.expiry import is_expiry_update_allowed
from keyrail.server.engine.keyspace import EXPIRY_QUOTA_PER_WRITE
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    iter_pairs,
    require_int64,
    require_integer_in_range,
)
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.replies import Reply
from keyrail.server.values.hash import MAX_FIELD_EXPIRY_MS, Hash

_NO_FIELD, _NO_EXPIRY, _CONDITION_NOT_MET, _UPDATED, _DELETED = -2, -1, 0, 1, 2
_UNIT_BY_COMMAND = {
    "hexpire": b"EX",
    "hpexpire": b"PX",
    "hexpireat": b"EXAT",
    "hpexpireat": b"PXAT",
}


@command("HEXPIRE", "HPEXPIRE", "HEXPIREAT", "HPEXPIREAT")
def hexpire(session: Session, key: bytes, amount: bytes, *arguments: bytes) -> Reply:
    hash_value = session.db.get_or_create(key, Hash, arguments[2:])
    expires_at = _parse_expiry_time(session, _UNIT_BY_COMMAND[session.engine.command.name], amount)
    condition = arguments[0].upper()
    has_condition = condition in (b"NX", b"XX", b"GT", b"LT")
    fields = _parse_fields(
        arguments[has_condition:], "ERR Parameter `numFields` should be greater than 0"
    )
    results = []
    for field in fields:
        if field not in hash_value.members:
            results.append(_NO_FIELD)
        elif has_condition and not is_expiry_update_allowed(
            condition, hash_value.get_expiry(field), expires_at
        ):
            results.append(_CONDITION_NOT_MET)
        else:
            results.append(_expire_field(session, hash_value, field, expires_at))
    if _UPDATED in results or _DELETED in results:
        session.db.mark_modified(key, hash_value, _get_expiry_event(session, expires_at))
    return results


@command("HTTL", "HPTTL", "HEXPIRETIME", "HPEXPIRETIME")
def httl(session: Session, key: bytes, *arguments: bytes) -> Reply:
    hash_value, name = (
        session.db.get_or_create(key, Hash, arguments[2:]),
        session.engine.command.name,
    )
    base_time_ms = session.engine.now if name.endswith("ttl") else 0
    milliseconds_per_unit = 1 if name.startswith("hp") else 1000

    def get_field_expiry(field: bytes) -> int:
        if (expires_at := hash_value.get_expiry(field)) is not None:
            return (expires_at - base_time_ms + milliseconds_per_unit - 1) // milliseconds_per_unit
        return _NO_EXPIRY if field in hash_value.members else _NO_FIELD

    return list(map(get_field_expiry, _parse_fields(arguments)))


@command("HPERSIST")
def hpersist(session: Session, key: bytes, *arguments: bytes) -> Reply:
    hash_value = session.db.get_or_create(key, Hash, arguments[2:])
    results = []
    for field in _parse_fields(arguments):
        if hash_value.persist(field):
            results.append(_UPDATED)
        else:
            results.append(_NO_EXPIRY if field in hash_value.members else _NO_FIELD)
    if _UPDATED in results:
        session.db.mark_modified(key, hash_value, "hpersist")
    return results


@command("HGETDEL")
def hgetdel(session: Session, key: bytes, *arguments: bytes) -> Reply:
    hash_value = session.db.get_or_create(key, Hash, arguments[2:])
    field_values, removed_count = [], 0
    for field in _parse_fields(arguments):
        field_values.append(hash_value.members.get(field))
        removed_count += hash_value.remove(field)
    if removed_count:
        session.db.mark_modified(key, hash_value, "hdel")
    return field_values


@command("HGETEX")
def hgetex(session: Session, key: bytes, *arguments: bytes) -> Reply:
    hash_value = session.db.get_or_create(key, Hash, arguments)
    request = _FieldExpiryRequest(session, arguments, is_write=False)
    field_values, event = [], ""
    for field in request.fields:
        field_values.append(hash_value.members.get(field))
        if request.expires_at is not None and field in hash_value.members:
            _expire_field(session, hash_value, field, request.expires_at)
            event = _get_expiry_event(session, request.expires_at)
        elif request.expiry_option == b"PERSIST" and hash_value.persist(field):
            event = "hpersist"
    if event:
        session.db.mark_modified(key, hash_value, event)
    return field_values


@command("HSETEX")
def hsetex(session: Session, key: bytes, *arguments: bytes) -> Reply:
    db = session.db
    request = _FieldExpiryRequest(session, arguments, is_write=True)
    hash_value, fields = db.get_or_create(key, Hash, request.fields[::2]), request.fields[::2]
    must_exist = request.condition == b"FXX"
    if request.condition and any((field in hash_value.members) != must_exist for field in fields):
        return 0
    set_field = hash_value.put if request.expiry_option else hash_value.overwrite
    for field, data in iter_pairs(request.fields, "hsetex"):
        set_field(field, data)
    db.mark_modified(key, hash_value, "hset")
    if request.expires_at is not None:
        for field in fields:
            _expire_field(session, hash_value, field, request.expires_at)
        db.mark_modified(key, hash_value, _get_expiry_event(session, request.expires_at))
    return 1


class _FieldExpiryRequest:
    """The parsed arguments of HGETEX or HSETEX. For HSETEX, `fields` also contains the values."""

    def __init__(self, session: Session, arguments: Sequence[bytes], is_write: bool) -> None:
        self.fields: Sequence[bytes] = ()
        self.condition = self.expiry_option = b""
        self.expires_at: int | None = None
        no_expiry_option = b"KEEPTTL" if is_write else b"PERSIST"
        options = OptionReader(arguments)
        for option in options:
            if option == b"FIELDS":
                self._parse_field_list(options, 2 if is_write else 1)
            elif option == no_expiry_option or option in _UNIT_BY_COMMAND.values():
                if self.expiry_option:
                    raise _build_conflict_error(
                        f"EX, PX, EXAT, PXAT or {no_expiry_option.decode()}"
                    )
                self.expiry_option = option
                if option != no_expiry_option:
                    amount = options.read_value("ERR missing expire time")
                    self.expires_at = _parse_expiry_time(session, option, amount)
            elif is_write and option in (b"FNX", b"FXX"):
                if self.condition:
                    raise _build_conflict_error("FXX or FNX")
                self.condition = option
            else:
                raise CommandError(
                    f"ERR unknown argument: {format_argument(options.last_argument)}"
                )
        if not self.fields:
            raise CommandError("ERR missing FIELDS argument")

    def _parse_field_list(self, options: OptionReader, arguments_per_field: int) -> None:
        if self.fields:
            raise CommandError("ERR FIELDS keyword specified multiple times")
        arity_error = "ERR wrong number of arguments"
        count = require_integer_in_range(
            options.read_value(arity_error), 1, (1 << 31) - 1, "ERR invalid number of fields"
        )
        self.fields = [options.read_value(arity_error) for _ in range(count * arguments_per_field)]


def _build_conflict_error(option_names: str) -> CommandError:
    return CommandError(f"ERR Only one of {option_names} arguments can be specified")


def _parse_fields(
    arguments: Sequence[bytes], count_error: str = "ERR Number of fields must be a positive integer"
) -> Sequence[bytes]:
    """Parse `arguments` as `FIELDS numfields field...`, and return the fields.

    `count_error` is the error message if `numfields` is not a positive integer.
    """
    if arguments[0].upper() != b"FIELDS":
        raise CommandError("ERR Mandatory argument FIELDS is missing or not at the right position")
    if require_integer_in_range(arguments[1], 1, error=count_error) != len(arguments) - 2:
        raise CommandError("ERR The `numfields` parameter must match the number of arguments")
    return arguments[2:]


def _parse_expiry_time(session: Session, unit: bytes, amount: bytes) -> int:
    milliseconds = require_int64(amount) * (1000 if unit.startswith(b"E") else 1)
    if milliseconds < 0:
        raise CommandError("ERR invalid expire time, must be >= 0")
    expires_at = milliseconds if unit.endswith(b"AT") else milliseconds + session.engine.now
    if expires_at > MAX_FIELD_EXPIRY_MS:
        raise CommandError(f"ERR invalid expire time in '{session.engine.command.name}' command")
    return expires_at


def _expire_field(session: Session, hash_value: Hash, field: bytes, expires_at: int) -> int:
    if expires_at <= session.engine.now:
        hash_value.remove(field)
        return _DELETED
    hash_value.set_expiry(field, expires_at)
    session.engine.expiry_quota += EXPIRY_QUOTA_PER_WRITE
    return _UPDATED


def _get_expiry_event(session: Session, expires_at: int) -> str:
    return "hdel" if expires_at <= session.engine.now else "hexpire"
