"""Configuration and diagnostics."""

from keyrail.server.algorithms import glob
from keyrail.server.engine import configuration
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.engine.stats import ServerStats
from keyrail.server.modules import MODULES
from keyrail.server.protocol.arguments import (
    parse_timeout_milliseconds,
    require_int64,
    require_integer_in_range,
    require_non_negative,
)
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError, format_argument
from keyrail.server.protocol.replies import OK, Reply, VerbatimString
from keyrail.server.settings import REDIS_VERSION
from keyrail.version import VERSION


@command("CONFIG GET")
def config_get(session: Session, *patterns: bytes) -> Reply:
    matchers = [glob.compile_pattern(pattern.lower()) for pattern in patterns]
    return {
        name.encode(): configuration.get_parameter(session.engine.settings, name)
        for name in configuration.PARAMETER_NAMES
        if any(matches(name.encode()) for matches in matchers)
    }


@command("CONFIG SET")
def config_set(session: Session, *arguments: bytes) -> Reply:
    if len(arguments) & 1:
        raise CommandError(SYNTAX_ERROR)
    changes: dict[str, bytes] = {}
    try:
        for parameter, value in zip(arguments[::2], arguments[1::2], strict=True):
            name = format_argument(parameter).lower()
            if name not in configuration.PARAMETER_NAMES:
                raise CommandError(
                    "ERR Unknown option or number of arguments for CONFIG SET - "
                    f"'{format_argument(parameter)}'"
                )
            if name in changes:
                raise configuration.ParameterError(name, "duplicate parameter")
            if name == "requirepass" and not value and session.engine.settings.requires_password:
                raise configuration.ParameterError(
                    name, "must not be empty when the server listens on a non-loopback address"
                )
            if name == "save" and value and session.engine.snapshots is None:
                raise configuration.ParameterError(name, "needs `keyrail serve --snapshot FILE`")
            changes[name] = value
        if session.engine.store is not None:
            fixed_settings = session.engine.store.fixed_settings
            configuration.check_fixed_settings(session.engine.settings, changes, fixed_settings)
        configuration.set_parameters(session.engine.settings, changes)
    except configuration.ParameterError as error:
        raise CommandError(
            f"ERR CONFIG SET failed (possibly related to argument '{error.name}') - {error}"
        ) from None
    if "requirepass" in changes and not session.engine.fixed_users_reason:
        session.engine.users.set_default_password(changes["requirepass"])
    session.engine.apply_settings()
    return OK


@command("CONFIG RESETSTAT")
def config_resetstat(session: Session) -> Reply:
    session.engine.stats = ServerStats()
    for entry in session.engine.commands.entries:
        entry.reset_statistics()
    return OK


@command("TIME")
def time(session: Session) -> Reply:
    return [b"%d" % part for part in divmod(session.engine.clock() // 1000, 1_000_000)]


@command("LOLWUT")
def lolwut(session: Session, *ignored_arguments: bytes) -> Reply:
    return VerbatimString(f"keyrail {VERSION}, as Redis ver. {REDIS_VERSION}\n".encode())


@command("ROLE")
def role(session: Session) -> Reply:
    return [b"master", 0, []]


@command("REPLICAOF", "SLAVEOF")
def replicaof(session: Session, host: bytes, port: bytes) -> Reply:
    if (host.upper(), port.upper()) != (b"NO", b"ONE"):
        raise CommandError("ERR keyrail cannot be a replica: use `keyrail copy` to import data")
    return OK


@command("WAIT")
def wait(session: Session, replica_count: bytes, timeout: bytes) -> Reply:
    return _wait_for_replicas(session, require_int64(replica_count), timeout, 0)


@command("WAITAOF")
def waitaof(session: Session, local_count: bytes, replica_count: bytes, timeout: bytes) -> Reply:
    if require_integer_in_range(local_count, 0, 1):
        raise CommandError(
            "ERR WAITAOF cannot be used when numlocal is set but appendonly is disabled."
        )
    return _wait_for_replicas(session, require_non_negative(replica_count), timeout, [0, 0])


def _wait_for_replicas(
    session: Session, replica_count: int, timeout: bytes, empty_reply: Reply
) -> Reply:
    """Reply with `empty_reply`, after the full `timeout` if `replica_count` is positive.

    The server never has replicas.
    """
    timeout_ms = parse_timeout_milliseconds(timeout, session.engine.now)
    return session.block(
        (),
        None,
        timeout_ms,
        lambda: None if replica_count > 0 else empty_reply,
        empty_reply,
        empty_reply,
    )


@command("CLUSTER INFO", "CLUSTER NODES", "CLUSTER SHARDS", "CLUSTER SLOTS")
def cluster(session: Session) -> Reply:
    raise CommandError("ERR This instance has cluster support disabled")


@command("MODULE LIST")
def module_list(session: Session) -> Reply:
    return MODULES


@command("MONITOR")
def monitor(session: Session) -> Reply:
    if not session.can_block:
        raise CommandError("ERR MONITOR isn't allowed for DENY BLOCKING client")
    session.engine.command_monitor.add_monitor(session)
    return OK
