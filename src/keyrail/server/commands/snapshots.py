"""SAVE, BGSAVE, LASTSAVE and SHUTDOWN, which control the file of `keyrail serve --snapshot`."""

from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.engine.store import SnapshotService
from keyrail.server.protocol.arguments import require_keyword
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError
from keyrail.server.protocol.replies import NO_REPLY, OK, Reply


@command("SAVE")
def save(session: Session) -> Reply:
    """Block only the caller, until a snapshot that includes all earlier writes is on disk."""
    snapshots, engine = _require_snapshots(session), session.engine
    unblocked_error = CommandError("UNBLOCKED the client was unblocked before the save finished")
    reply = session.block((), None, 0, lambda: None, unblocked_error, unblocked_error)
    if blocked_command := session.blocked_command:
        snapshots.request_save(
            lambda error: engine.blocked_clients.release(blocked_command, error or OK)
        )
    return reply


@command("BGSAVE")
def bgsave(session: Session, option: bytes | None = None) -> Reply:
    if option is not None:
        require_keyword(option, b"SCHEDULE")
    snapshots = _require_snapshots(session)
    was_saving = snapshots.is_saving
    if was_saving and option is None:
        raise CommandError("ERR Background save already in progress")
    snapshots.request_save()
    return "Background saving scheduled" if was_saving else "Background saving started"


@command("LASTSAVE")
def lastsave(session: Session) -> Reply:
    engine = session.engine
    return (engine.snapshots.saved_at if engine.snapshots else engine.started_at) // 1000


@command("SHUTDOWN")
def shutdown(session: Session, *arguments: bytes) -> Reply:
    # NOW skips a wait for replicas, which this server never has.
    options = {require_keyword(name, b"SAVE", b"NOSAVE", b"NOW", b"FORCE") for name in arguments}
    if {b"SAVE", b"NOSAVE"} <= options:
        raise CommandError(SYNTAX_ERROR)
    snapshots, should_save = _require_snapshots(session), b"NOSAVE" not in options
    if should_save and session.engine.busy_error:
        raise CommandError(session.engine.busy_error)
    is_saved = should_save and snapshots.save_before_exit()
    if should_save and not is_saved and b"FORCE" not in options:
        raise CommandError("ERR Errors trying to SHUTDOWN. Check logs.")
    snapshots.stop_server(should_save=is_saved)  # other clients can write until it stops
    session.close_after_reply = True
    session.request_slow_path()
    return NO_REPLY


def _require_snapshots(session: Session) -> SnapshotService:
    engine = session.engine
    if engine.snapshots is None:
        remedy = (
            "its store commits every write, and `keyrail copy` exports an RDB file"
            if engine.store
            else "start it with `keyrail serve --snapshot FILE`"
        )
        name = engine.command.name.upper()
        raise CommandError(f"ERR {name} needs a snapshot file, and this server has none: {remedy}")
    return engine.snapshots
