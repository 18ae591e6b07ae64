"""The ACL subcommands. `keyrail.server.acl` implements the rules."""

import contextlib
import secrets
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from keyrail.catalog.permissions import get_specs_by_category
from keyrail.server.acl.selector import Selector
from keyrail.server.acl.table import AclError
from keyrail.server.acl.user import DEFAULT_USERNAME, InvalidRuleError, UnmatchedParenthesisError
from keyrail.server.engine import dispatch
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import require_int64
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.replies import OK, Reply, SetReply

_MAX_GENERATED_PASSWORD_BITS = 4096


@command("ACL WHOAMI")
def acl_whoami(session: Session) -> Reply:
    return session.user.name


@command("ACL USERS")
def acl_users(session: Session) -> Reply:
    return sorted(session.engine.users.by_name)


@command("ACL LIST")
def acl_list(session: Session) -> Reply:
    return session.engine.users.format_lines()


@command("ACL GETUSER")
def acl_getuser(session: Session, name: bytes) -> Reply:
    if (user := session.engine.users.by_name.get(name)) is None:
        return None
    root_fields, *other_fields = map(_describe_selector, user.selectors)
    return {
        b"flags": SetReply(user.list_flags()),
        b"passwords": list(user.password_hashes),
        **root_fields,
        b"selectors": other_fields,
    }


def _describe_selector(selector: Selector) -> dict[bytes, Reply]:
    return {
        b"commands": selector.format_commands(),
        b"keys": selector.format_keys(),
        b"channels": selector.format_channels(),
    }


@command("ACL SETUSER")
def acl_setuser(session: Session, name: bytes, *rules: bytes) -> Reply:
    with _change_users(session):
        session.engine.users.set_user(name, rules)
    return OK


@command("ACL DELUSER")
def acl_deluser(session: Session, *names: bytes) -> Reply:
    with _change_users(session):
        if DEFAULT_USERNAME in names:
            raise CommandError("ERR The 'default' user cannot be removed")
        return sum(map(session.engine.users.delete_user, names))


@command("ACL LOAD")
def acl_load(session: Session) -> Reply:
    with _change_users(session):
        session.engine.users.load_file(_require_acl_file(session))
    return OK


@command("ACL SAVE")
def acl_save(session: Session) -> Reply:
    with _change_users(session):
        session.engine.users.save_file(_require_acl_file(session))
    return OK


def _require_acl_file(session: Session) -> Path:
    if session.engine.settings.acl_file is None:
        raise CommandError(
            "ERR This Redis instance is not configured to use an ACL file: use --acl-file"
        )
    return session.engine.settings.acl_file


@contextlib.contextmanager
def _change_users(session: Session) -> Iterator[None]:
    """Refuse a change that the store forbids, convert its errors, and apply it to all sessions."""
    engine = session.engine
    if reason := engine.fixed_users_reason:
        raise CommandError(f"ERR {engine.command.spec.name} is refused: {reason}")
    try:
        yield
    except AclError as error:
        raise CommandError(f"ERR {error}") from None
    except UnmatchedParenthesisError as error:
        raise CommandError(f"ERR {error} starting at '{format_argument(error.rule)}'.") from None
    except InvalidRuleError as error:
        has_password = error.rule.startswith((b">", b"<", b"#", b"!"))
        rule = "(redacted)" if has_password else format_argument(error.rule)
        raise CommandError(f"ERR Error in ACL SETUSER modifier '{rule}': {error}") from None
    for other_session in list(engine.sessions.values()):
        _enforce_current_permissions(other_session)


def _enforce_current_permissions(session: Session) -> None:
    """End the connection, subscriptions or blocked command that the user is no longer allowed."""
    engine, user = session.engine, session.user
    if not user.is_restricted:
        return
    if engine.users.by_name.get(user.name) is not user or not _may_keep_receiving(session):
        session.close()
    elif (blocked_command := session.blocked_command) and (
        error := dispatch.authorize_request(
            session, blocked_command.command, blocked_command.arguments
        )
    ):
        engine.blocked_clients.release(blocked_command, error)


def _may_keep_receiving(session: Session) -> bool:
    engine, user = session.engine, session.user
    monitor_spec = engine.commands.by_name[b"MONITOR"].spec
    if session in engine.command_monitor.monitors and user.find_denial(monitor_spec, [b"MONITOR"]):
        return False
    broker = engine.broker
    return all(
        user.allows_channel(name, is_pattern=table is broker.patterns)
        for table in (broker.channels, broker.patterns, broker.shard_channels)
        for name in table.get_names(session)
    )


@command("ACL DRYRUN")
def acl_dryrun(session: Session, name: bytes, *arguments: bytes) -> Reply:
    if (user := session.engine.users.by_name.get(name)) is None:
        raise CommandError(f"ERR User '{format_argument(name)}' not found")
    try:
        entry = session.engine.commands.resolve_command(arguments)
    except CommandError:
        raise CommandError(f"ERR Command '{format_argument(arguments[0])}' not found") from None
    entry.check_arity(arguments)
    if (denial := user.find_denial(entry.spec, arguments)) is None:
        return OK
    if denial.reason == "command":
        action = b"run the '%b' command" % entry.name.encode()
    else:
        action = b"access the '%b' %b" % (arguments[denial.argument_index], denial.reason.encode())
    return b"User %b has no permissions to %b" % (name, action)


@command("ACL CAT")
def acl_cat(session: Session, *arguments: bytes) -> Reply:
    if not arguments:
        return [category.encode() for category in get_specs_by_category()]
    if len(arguments) > 1:
        raise CommandError(
            "ERR unknown subcommand or wrong number of arguments for 'CAT'. Try ACL HELP."
        )
    category = format_argument(arguments[0])
    if (specs := get_specs_by_category().get(category.lower())) is None:
        raise CommandError(f"ERR Unknown category '{category}'")
    return [entry.name.encode() for entry in session.engine.commands.entries if entry.spec in specs]


@command("ACL GENPASS")
def acl_genpass(session: Session, bits: bytes = b"256") -> Reply:
    if not 0 < (bit_count := require_int64(bits)) <= _MAX_GENERATED_PASSWORD_BITS:
        raise CommandError(
            "ERR ACL GENPASS argument must be the number of bits for the output password, a "
            f"positive number up to {_MAX_GENERATED_PASSWORD_BITS}"
        )
    digit_count = (bit_count + 3) // 4
    return secrets.token_hex(digit_count)[:digit_count].encode()


@command("ACL LOG")
def acl_log(session: Session, count: bytes = b"10") -> Reply:
    engine = session.engine
    if count.upper() == b"RESET":
        engine.denial_log.entries.clear()
        return OK
    return [
        {
            b"count": entry.count,
            b"reason": entry.event.reason.encode(),
            b"context": entry.event.context.encode(),
            b"object": entry.event.object_name,
            b"username": entry.event.username,
            b"age-seconds": (engine.now - entry.updated_at) / 1000,
            b"client-info": entry.client_info,
            b"entry-id": entry.id,
            b"timestamp-created": entry.created_at,
            b"timestamp-last-updated": entry.updated_at,
        }
        for entry in islice(engine.denial_log.entries, max(require_int64(count), 0))
    ]
