"""EVAL and SCRIPT."""

from keyrail.server.engine.registry import command
from keyrail.server.engine.scripting import NO_SCRIPT
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import require_int64, require_keyword
from keyrail.server.protocol.errors import NOT_INTEGER, CommandError
from keyrail.server.protocol.replies import OK, Reply


def parse_key_count(numkeys: bytes, arguments: tuple[bytes, ...], error: str = NOT_INTEGER) -> int:
    """Return how many of `arguments` are keys. Raise `error` if `numkeys` is not an integer."""
    key_count = require_int64(numkeys, error)
    if key_count > len(arguments):
        raise CommandError("ERR Number of keys can't be greater than number of args")
    if key_count < 0:
        raise CommandError("ERR Number of keys can't be negative")
    return key_count


def check_flush_mode(options: tuple[bytes, ...], error: str) -> None:
    """Raise `error` unless `options` is empty, SYNC or ASYNC."""
    if options:
        require_keyword(b" ".join(options), b"SYNC", b"ASYNC", error=error)


@command("EVAL", "EVAL_RO")
def eval_(session: Session, source: bytes, numkeys: bytes, *arguments: bytes) -> Reply:
    key_count = parse_key_count(numkeys, arguments)
    return session.engine.scripting.run_script(session, source, key_count, arguments)


@command("EVALSHA", "EVALSHA_RO")
def evalsha(session: Session, sha: bytes, numkeys: bytes, *arguments: bytes) -> Reply:
    if len(sha) != 40:
        raise CommandError(NO_SCRIPT)
    key_count = parse_key_count(numkeys, arguments)
    return session.engine.scripting.run_cached_script(session, sha, key_count, arguments)


@command("SCRIPT LOAD")
def script_load(session: Session, source: bytes) -> Reply:
    return session.engine.scripting.load_script(source)


@command("SCRIPT EXISTS")
def script_exists(session: Session, *shas: bytes) -> Reply:
    return [int(session.engine.scripting.get_script_source(sha) is not None) for sha in shas]


@command("SCRIPT SHOW")
def script_show(session: Session, sha: bytes) -> Reply:
    source = session.engine.scripting.get_script_source(sha)
    if source is None:
        raise CommandError("NOSCRIPT No matching script.")
    return source


@command("SCRIPT FLUSH")
def script_flush(session: Session, *options: bytes) -> Reply:
    check_flush_mode(options, "ERR SCRIPT FLUSH only support SYNC|ASYNC option")
    session.engine.scripting.flush_scripts()
    return OK


@command("SCRIPT KILL")
def script_kill(session: Session) -> Reply:
    session.engine.scripting.kill_script("SCRIPT")
    return OK


@command("SCRIPT DEBUG")
def script_debug(session: Session, mode: bytes) -> Reply:
    error = "ERR Use SCRIPT DEBUG YES/SYNC/NO"
    if require_keyword(mode, b"YES", b"SYNC", b"NO", error=error) != b"NO":
        raise CommandError("ERR keyrail has no Lua debugger")
    return OK
