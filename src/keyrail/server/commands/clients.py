"""The CLIENT subcommands that list and control connections."""

from collections.abc import Callable

from keyrail.server.engine.core import ClientPause
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    parse_timeout_milliseconds,
    require_int64,
    require_integer_in_range,
    require_keyword,
)
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError, format_argument
from keyrail.server.protocol.replies import OK, Reply, VerbatimString

_SessionFilter = Callable[[Session], bool]


@command("CLIENT INFO")
def client_info(session: Session) -> Reply:
    return VerbatimString(session.format_info())


@command("CLIENT LIST")
def client_list(session: Session, *arguments: bytes) -> Reply:
    sessions = session.engine.sessions.copy()
    selected_sessions = list(sessions.values())
    if len(arguments) == 2 and arguments[0].upper() == b"TYPE":
        selected_sessions = list(filter(_make_type_filter(arguments[1]), selected_sessions))
    elif len(arguments) > 1 and arguments[0].upper() == b"ID":
        client_ids = [
            require_int64(argument, "ERR Invalid client ID") for argument in arguments[1:]
        ]
        selected_sessions = [
            sessions[client_id] for client_id in client_ids if client_id in sessions
        ]
    elif arguments:
        raise CommandError(SYNTAX_ERROR)
    return VerbatimString(b"".join(map(Session.format_info, selected_sessions)))


@command("CLIENT KILL")
def client_kill(session: Session, *arguments: bytes) -> Reply:
    if len(arguments) == 1:
        if not _kill_matching_clients(session, [_make_filter(session, b"ADDR", arguments[0])]):
            raise CommandError("ERR No such client")
        return OK
    filters: dict[bytes, _SessionFilter] = {
        b"SKIPME": lambda other_session: other_session is not session
    }
    options = OptionReader(arguments)
    for option in options:
        if option != b"SKIPME":
            filters[option] = _make_filter(session, option, options.read_value())
        elif require_keyword(options.read_value(), b"YES", b"NO") == b"NO":
            filters.pop(option, None)
    return _kill_matching_clients(session, list(filters.values()))


def _make_filter(session: Session, option: bytes, value: bytes) -> _SessionFilter:
    if option == b"ID":
        error = "ERR client-id should be greater than 0"
        client_id = require_integer_in_range(value, 1, error=error)
        return lambda other_session: other_session.id == client_id
    if option == b"MAXAGE":
        seconds = require_int64(value, "ERR maxage is not an integer or out of range")
        if seconds <= 0:
            raise CommandError("ERR maxage should be greater than 0")
        return lambda other_session: (
            other_session.engine.now - other_session.created_at >= seconds * 1000
        )
    if option == b"TYPE":
        return _make_type_filter(value)
    if option == b"USER":
        if value not in session.engine.users.by_name:
            raise CommandError(f"ERR No such user '{format_argument(value)}'")
        return lambda other_session: other_session.user.name == value
    is_remote = require_keyword(option, b"ADDR", b"LADDR") == b"ADDR"
    address_field = "address" if is_remote else "local_address"
    return lambda other_session: bool(
        getattr(other_session.peer, address_field) == format_argument(value)
    )


def _make_type_filter(name: bytes) -> _SessionFilter:
    error = f"ERR Unknown client type '{format_argument(name)}'"
    client_type = require_keyword(
        name, b"NORMAL", b"PUBSUB", b"MASTER", b"REPLICA", b"SLAVE", error=error
    )
    return lambda other_session: (
        client_type == (b"PUBSUB" if other_session.subscription_count else b"NORMAL")
    )


def _kill_matching_clients(session: Session, filters: list[_SessionFilter]) -> int:
    sessions = list(session.engine.sessions.values())
    targets = [
        other_session
        for other_session in sessions
        if all(is_match(other_session) for is_match in filters)
    ]
    for target in targets:
        target.close()
    return len(targets)


@command("CLIENT UNBLOCK")
def client_unblock(session: Session, client_id: bytes, mode: bytes = b"TIMEOUT") -> Reply:
    reason = "ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR"
    reply = None
    if require_keyword(mode, b"TIMEOUT", b"ERROR", error=reason) == b"ERROR":
        reply = CommandError("UNBLOCKED client unblocked via CLIENT UNBLOCK")
    other_session = session.engine.sessions.get(require_int64(client_id))
    if other_session is None or other_session.blocked_command is None:
        return 0
    session.engine.blocked_clients.release(other_session.blocked_command, reply)
    return 1


@command("CLIENT PAUSE")
def client_pause(session: Session, timeout: bytes, mode: bytes = b"ALL") -> Reply:
    engine, error = session.engine, "ERR CLIENT PAUSE mode must be WRITE or ALL"
    includes_reads = require_keyword(mode, b"WRITE", b"ALL", error=error) == b"ALL"
    ends_at = engine.now + parse_timeout_milliseconds(timeout, engine.now)
    engine.pause_clients(ClientPause(ends_at, includes_reads))
    return OK


@command("CLIENT UNPAUSE")
def client_unpause(session: Session) -> Reply:
    session.engine.unpause_clients()
    return OK


@command("CLIENT REPLY")
def client_reply(session: Session, mode: bytes) -> Reply:
    keyword = require_keyword(mode, b"ON", b"OFF", b"SKIP")
    skip_count = {b"ON": 0, b"OFF": float("inf"), b"SKIP": 2}[keyword]  # this reply counts as one
    session.replies_to_skip = skip_count and max(skip_count, session.replies_to_skip)
    session.request_slow_path()
    return OK


@command("CLIENT IMPORT-SOURCE")
def client_import_source(session: Session, mode: bytes) -> Reply:
    is_import_source = require_keyword(mode, b"ON", b"OFF") == b"ON"
    if is_import_source and not session.engine.settings.import_mode:
        raise CommandError("ERR Server is not in import mode")
    session.is_import_source = is_import_source
    return OK


@command("CLIENT NO-EVICT")
def client_no_evict(session: Session, mode: bytes) -> Reply:
    session.no_evict = require_keyword(mode, b"ON", b"OFF") == b"ON"
    return OK


@command("CLIENT NO-TOUCH")
def client_no_touch(session: Session, mode: bytes) -> Reply:
    session.no_touch = require_keyword(mode, b"ON", b"OFF") == b"ON"
    return OK
