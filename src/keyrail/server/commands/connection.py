"""Commands that authenticate, configure, check and close a connection."""

from keyrail.server.acl.user import DEFAULT_USERNAME
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.modules import MODULES
from keyrail.server.protocol.arguments import OptionReader, require_int64
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError, format_argument
from keyrail.server.protocol.replies import OK, Reply
from keyrail.server.settings import REDIS_VERSION

_PRINTABLE = bytes(range(ord("!"), ord("~") + 1))


@command("PING")
def ping(session: Session, message: bytes | None = None) -> Reply:
    if session.subscription_count and not session.resp3:
        return [b"pong", message or b""]
    return "PONG" if message is None else message


@command("ECHO")
def echo(session: Session, message: bytes) -> Reply:
    return message


@command("AUTH")
def auth(session: Session, *credentials: bytes) -> Reply:
    if len(credentials) > 2:
        raise CommandError(SYNTAX_ERROR)
    users = session.engine.users
    if len(credentials) == 1 and users.default_user.accepts_any_password:
        raise CommandError(
            "ERR AUTH <password> called without any password configured for the default user. "
            "Are you sure your configuration is correct?"
        )
    username = credentials[0] if len(credentials) == 2 else DEFAULT_USERNAME
    if (user := users.authenticate(username, credentials[-1])) is None:
        context = "toplevel" if session.can_block else "multi"
        session.log_denial("auth", session.engine.command.spec.name_parts[0], username, context)
        raise CommandError("WRONGPASS invalid username-password pair or user is disabled.")
    session.user, session.authenticated = user, True
    return OK


@command("HELLO")
def hello(session: Session, version: bytes | None = None, *arguments: bytes) -> Reply:
    protocol = 2 + session.resp3
    if version is not None:
        protocol = require_int64(version, "ERR Protocol version is not an integer or out of range")
    if protocol not in (2, 3):
        raise CommandError("NOPROTO unsupported protocol version")
    credentials, name = None, session.name
    options = OptionReader(arguments)
    for option in options:
        if option == b"AUTH" and options.remaining_count >= 2:
            credentials = options.read_value(), options.read_value()
        elif option == b"SETNAME" and options.remaining_count:
            name = _validate_name(options.read_value(), "Client names")
        else:
            raise CommandError(
                f"ERR Syntax error in HELLO option '{format_argument(options.last_argument)}'"
            )
    if credentials:
        auth(session, *credentials)
    if not session.authenticated:
        raise CommandError(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the "
            "HELLO <proto> AUTH <user> <pass> option can be used to authenticate the client and "
            "select the RESP protocol version at the same time"
        )
    session.name, session.resp3 = name, protocol == 3
    zone = session.engine.settings.availability_zone
    return {
        b"server": b"redis",
        b"version": REDIS_VERSION.encode(),
        b"proto": protocol,
        b"id": session.id,
        b"mode": b"standalone",
        b"role": b"master",
        b"modules": MODULES,
        **({b"availability_zone": zone} if zone else {}),
    }


@command("RESET")
def reset(session: Session) -> Reply:
    engine = session.engine
    engine.reset_session(session)
    session.db = engine.databases[0]
    session.name, session.resp3, session.replies_to_skip = b"", False, 0
    session.user = engine.users.default_user
    session.authenticated = session.user.is_open
    session.is_import_source = session.no_evict = session.no_touch = False
    session.request_slow_path()
    return "RESET"


@command("QUIT")
def quit_(session: Session, *ignored_arguments: bytes) -> Reply:
    session.close_after_reply = True
    session.request_slow_path()
    return OK


@command("CLIENT ID")
def client_id(session: Session) -> Reply:
    return session.id


@command("CLIENT SETNAME")
def client_setname(session: Session, name: bytes) -> Reply:
    session.name = _validate_name(name, "Client names")
    return OK


@command("CLIENT GETNAME")
def client_getname(session: Session) -> Reply:
    return session.name or None


@command("CLIENT SETINFO")
def client_setinfo(session: Session, attribute: bytes, value: bytes) -> Reply:
    if attribute.upper() == b"LIB-NAME":
        session.library_name = _validate_name(value, format_argument(attribute))
    elif attribute.upper() == b"LIB-VER":
        session.library_version = _validate_name(value, format_argument(attribute))
    else:
        raise CommandError(f"ERR Unrecognized option '{format_argument(attribute)}'")
    return OK


def _validate_name(text: bytes, subject: str) -> bytes:
    if text.translate(None, _PRINTABLE):
        raise CommandError(f"ERR {subject} cannot contain spaces, newlines or special characters.")
    return text
