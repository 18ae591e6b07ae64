"""FCALL and FUNCTION."""

from keyrail.server.algorithms import glob
from keyrail.server.commands.scripts import check_flush_mode, parse_key_count
from keyrail.server.engine.registry import command
from keyrail.server.engine.scripting import SCRIPT_FLAGS, FunctionLibrary
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import OptionReader, require_keyword
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.replies import OK, Reply, SetReply


def _check_single_option(options: tuple[bytes, ...], subcommand: str) -> None:
    if len(options) > 1:
        raise CommandError(
            f"ERR unknown subcommand or wrong number of arguments for '{subcommand}'. "
            "Try FUNCTION HELP."
        )


@command("FCALL", "FCALL_RO")
def fcall(session: Session, name: bytes, numkeys: bytes, *arguments: bytes) -> Reply:
    scripting = session.engine.scripting
    if not scripting.has_function(name):
        raise CommandError("ERR Function not found")
    key_count = parse_key_count(numkeys, arguments, "ERR Bad number of keys provided")
    return scripting.run_function(session, name, key_count, arguments)


@command("FUNCTION LOAD")
def function_load(session: Session, *arguments: bytes) -> Reply:
    *options, source = arguments
    for option in options:
        error = f"ERR Unknown option given: {format_argument(option)}"
        require_keyword(option, b"REPLACE", error=error)
    return session.engine.scripting.load_library(source, replace=bool(options))


@command("FUNCTION DELETE")
def function_delete(session: Session, name: bytes) -> Reply:
    if name not in session.engine.libraries:
        raise CommandError("ERR Library not found")
    session.engine.scripting.delete_library(name)
    return OK


@command("FUNCTION FLUSH")
def function_flush(session: Session, *options: bytes) -> Reply:
    _check_single_option(options, "flush")
    check_flush_mode(options, "ERR FUNCTION FLUSH only supports SYNC|ASYNC option")
    session.engine.scripting.flush_libraries()
    return OK


@command("FUNCTION LIST")
def function_list(session: Session, *arguments: bytes) -> Reply:
    with_code, pattern = False, None
    options = OptionReader(arguments)
    for option in options:
        if option == b"WITHCODE" and not with_code:
            with_code = True
        elif option == b"LIBRARYNAME" and pattern is None:
            pattern = options.read_value("ERR library name argument was not given")
        else:
            raise CommandError(f"ERR Unknown argument {format_argument(options.last_argument)}")
    matches_pattern = glob.compile_pattern(b"*" if pattern is None else pattern.lower())
    return [
        _describe_library(library, with_code)
        for library in session.engine.scripting.get_libraries()
        if matches_pattern(library.name.lower())
    ]


def _describe_library(library: FunctionLibrary, with_code: bool) -> Reply:
    functions: list[Reply] = [
        {
            b"name": function.name,
            b"description": function.description,
            b"flags": SetReply(flag.decode() for flag in SCRIPT_FLAGS if flag in function.flags),
        }
        for function in library.functions
    ]
    code = {b"library_code": library.source} if with_code else {}
    return {b"library_name": library.name, b"engine": b"LUA", b"functions": functions, **code}


@command("FUNCTION DUMP")
def function_dump(session: Session) -> Reply:
    return session.engine.scripting.dump_libraries()


@command("FUNCTION RESTORE")
def function_restore(session: Session, payload: bytes, *options: bytes) -> Reply:
    _check_single_option(options, "restore")
    error = "ERR Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE."
    policy = require_keyword(
        options[0] if options else b"APPEND", b"APPEND", b"FLUSH", b"REPLACE", error=error
    )
    session.engine.scripting.restore_libraries(payload, policy)
    return OK


@command("FUNCTION KILL")
def function_kill(session: Session) -> Reply:
    session.engine.scripting.kill_script("FUNCTION")
    return OK


@command("FUNCTION STATS")
def function_stats(session: Session) -> Reply:
    engine = session.engine
    running_script: Reply = None
    if function := engine.scripting.get_running_function():
        running_script = {
            b"name": function.name,
            b"command": function.request,
            b"duration_ms": function.duration_ms,
        }
    elif engine.busy_error:
        raise CommandError(engine.busy_error)
    libraries = engine.scripting.get_libraries()
    counts = {
        b"libraries_count": len(libraries),
        b"functions_count": sum(len(library.functions) for library in libraries),
    }
    return {b"running_script": running_script, b"engines": {b"LUA": counts}}
