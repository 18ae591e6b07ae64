"""MULTI, EXEC and WATCH. `dispatch` queues the commands of an open transaction."""

from keyrail.server.engine import dispatch
from keyrail.server.engine.registry import CommandEntry, command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.errors import REPLY_TOO_LARGE, CommandError
from keyrail.server.protocol.replies import MAX_REPLY_BYTES, NULL_ARRAY, OK, EncodedReply, Reply

_RULES_CHANGED = (
    "NOPERM ACLs rules changed between the moment the transaction was accumulated and the EXEC "
    "call. This command is no longer allowed for the following reason: no permission to "
)
_DENIED_ACTIONS = {
    "command": "execute the command or subcommand",
    "key": "touch the specified keys",
    "channel": "access one of the channels used as arguments",
}


@command("MULTI")
def multi(session: Session) -> Reply:
    if session.transaction is not None:
        raise CommandError("ERR MULTI calls can not be nested")
    session.transaction = []
    session.request_slow_path()
    return OK


@command("EXEC")
def exec_(session: Session) -> Reply:
    queued_commands = session.transaction
    if queued_commands is None:
        raise CommandError("ERR EXEC without MULTI")
    has_failed, is_dirty = session.transaction_failed, session.engine.watched_keys.is_dirty(session)
    session.engine.end_transaction(session)
    if has_failed:
        raise CommandError("EXECABORT Transaction discarded because of previous errors.")
    if is_dirty:
        return NULL_ARRAY
    parts, size = [b"*%d\r\n" % len(queued_commands)], 0
    session.can_block = False
    try:
        for entry, arguments in queued_commands:
            part = session.encode(_run_queued_command(session, entry, arguments))
            size += len(part)
            if size > MAX_REPLY_BYTES:
                size -= len(part)
                part = session.encode(CommandError(REPLY_TOO_LARGE))
            parts.append(part)
    finally:
        session.can_block = True
    return EncodedReply(b"".join(parts))


def _run_queued_command(session: Session, entry: CommandEntry, arguments: list[bytes]) -> Reply:
    """Run a queued command, unless its user has lost the permission since it was queued."""
    if session.user.is_restricted and (
        error := dispatch.authorize_request(session, entry, arguments, "multi")
    ):
        entry.rejected_calls += 1
        session.engine.stats.count_error(error)
        return CommandError(_RULES_CHANGED + _DENIED_ACTIONS[error.reason])
    return dispatch.call_command(session, entry, arguments)


@command("DISCARD")
def discard(session: Session) -> Reply:
    if session.transaction is None:
        raise CommandError("ERR DISCARD without MULTI")
    session.engine.end_transaction(session)
    return OK


@command("WATCH")
def watch(session: Session, *keys: bytes) -> Reply:
    if session.transaction is not None:
        raise CommandError("ERR WATCH inside MULTI is not allowed")
    for key in keys:
        session.engine.watched_keys.watch_key(session, key)
    return OK


@command("UNWATCH")
def unwatch(session: Session) -> Reply:
    session.engine.watched_keys.unwatch_all(session)
    return OK
