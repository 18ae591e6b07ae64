"""Run requests: find the handler, check the request, call the handler and queue the reply.

There are two paths. Nearly every request comes from a client in no special mode, on an engine with
no deferred work. For those, the loop in `run_requests` is the fast path: it checks only the arity
and, if the user is restricted, the ACL. A request that fails either goes to the slow path.

Anything that needs more checks calls `request_slow_path`. A session does so when it is
unauthenticated, blocked, subscribed, tracking or in a transaction. The engine does so when it has
deferred work, a busy script or a monitor, or is paused or out of memory. While either
`needs_slow_path` flag is set, requests go through `_run_slow_path`, which makes every check and
then clears the flags that no longer apply. Subcommands and unknown commands always take the slow
path.

`call_command` runs a command that has already been checked. The slow path, EXEC and scripts use it,
each after `authorize_request`.
"""

import logging
from collections.abc import Iterable, Sequence

from keyrail.server.engine.registry import CommandEntry
from keyrail.server.engine.session import Session
from keyrail.server.protocol.errors import (
    OUT_OF_MEMORY,
    CommandError,
    format_argument,
    make_arity_error,
)
from keyrail.server.protocol.replies import Reply, encode_reply
from keyrail.server.protocol.requests import ARGUMENT_OVERHEAD_BYTES

_SMALL_REPLY_BYTES = 1024  # a smaller reply is queued without a check of the output limit
_COMMANDS_NOT_QUEUED = {"exec", "discard", "multi", "watch", "quit", "reset"}
_SUFFIXES_ALLOWED_WHILE_SUBSCRIBED = ("subscribe", "ping", "quit", "reset")
_PAUSED_WITH_WRITES = {"eval", "evalsha", "fcall", "pfcount", "publish", "spublish"}


class AclDenialError(CommandError):
    """The NOPERM reply. `reason` is "command", "key" or "channel"."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(f"NOPERM {message}")
        self.reason = reason


def run_requests(session: Session, requests: Iterable[list[bytes]]) -> None:
    """Run `requests` in order, and queue their replies."""
    engine = session.engine
    get_command, clock, output = engine.commands.by_name.get, engine.clock, session.output
    outer_session, engine.current_session = engine.current_session, session
    started_ns = clock()
    if not 0 < engine.next_millisecond_ns - started_ns <= 1_000_000:
        engine.update_clock()
    session.last_active_at = engine.now
    try:
        for arguments in requests:
            command, argument_count = get_command(arguments[0]), len(arguments)
            if (
                command is None
                or session.needs_slow_path
                or engine.needs_slow_path
                or not command.min_arguments <= argument_count <= command.max_arguments
                or (
                    session.user.is_restricted and session.user.find_denial(command.spec, arguments)
                )
            ):
                _run_slow_path(session, arguments)
                started_ns = engine.update_clock()
                continue
            engine.command = session.last_command = command
            try:
                handler = command.handler
                if argument_count == 2:  # a call without unpacking costs a third as much
                    reply = handler(session, arguments[1])
                elif argument_count == 3:
                    reply = handler(session, arguments[1], arguments[2])
                else:
                    reply = handler(session, *arguments[1:])
                data = encode_reply(reply, session.resp3)
            except Exception as error:
                data = encode_reply(_handle_command_error(session, command, error), False)
            if len(data) < _SMALL_REPLY_BYTES and not session.needs_slow_path:
                output.append(data)
            else:
                _queue_reply(session, arguments, data)
            finished_ns = clock()
            command.calls += 1
            command.total_duration_ns += finished_ns - started_ns
            if finished_ns >= engine.next_millisecond_ns:
                duration_ns = finished_ns - started_ns
                engine.command_monitor.record_slow_command(session, command, arguments, duration_ns)
                engine.update_clock()
            started_ns = finished_ns
    finally:
        engine.current_session = outer_session
        if output:
            engine.unflushed_sessions[session] = None


def call_command(session: Session, command: CommandEntry, arguments: Sequence[bytes]) -> Reply:
    """Call the handler of `command`, and return its reply. Errors are returned, not raised."""
    engine = session.engine
    outer_command, engine.command = engine.command, command
    monitors, argument_count = engine.command_monitor.monitors, len(arguments)
    if monitors and command.runs_script:  # MONITOR shows a script before the commands that it calls
        engine.command_monitor.feed_monitors(session, command, arguments)
    clock, handler = engine.clock, command.handler
    started_ns = clock()
    try:
        if argument_count > command.max_arguments:
            raise make_arity_error(command.name)
        if command.name_length == 1:
            if argument_count == 2:
                return handler(session, arguments[1])
            if argument_count == 3:
                return handler(session, arguments[1], arguments[2])
        return handler(session, *arguments[command.name_length :])
    except Exception as error:
        return _handle_command_error(session, command, error)
    finally:
        engine.command = outer_command
        command.calls += 1
        duration_ns = clock() - started_ns
        command.total_duration_ns += duration_ns
        if (
            duration_ns >= 1_000_000
            or duration_ns >= engine.settings.slowlog_log_slower_than * 1000
        ):
            engine.command_monitor.record_slow_command(session, command, arguments, duration_ns)
        if monitors and not command.runs_script:
            engine.command_monitor.feed_monitors(session, command, arguments)
        client = engine.current_session
        if client and client.tracking and command.readonly and not command.runs_script:
            keys = map(arguments.__getitem__, command.spec.keys.find_indexes(arguments))
            engine.invalidation_tracker.record_reads(client, client.tracking, keys)


def authorize_request(
    session: Session, command: CommandEntry, arguments: Sequence[bytes], context: str = "toplevel"
) -> AclDenialError | None:
    """Return None if the session's user may run `arguments`, or log the denial and return NOPERM.

    `context` is "toplevel", "multi" or "lua", for ACL LOG.
    """
    user = session.user
    if not user.is_restricted or (denial := user.find_denial(command.spec, arguments)) is None:
        return None
    if denial.reason == "command":
        object_name, username = command.name.encode(), format_argument(user.name)
        message = f"User {username} has no permissions to run the '{command.name}' command"
    else:
        object_name = arguments[denial.argument_index]
        message = f"No permissions to access a {denial.reason}"
    session.log_denial(denial.reason, object_name, user.name, context)
    return AclDenialError(message, denial.reason)


def _queue_reply(session: Session, arguments: list[bytes], data: bytes) -> None:
    if session.blocked_command:
        session.blocked_command.arguments = arguments
    session.queue_reply(data)


def _handle_command_error(
    session: Session, command: CommandEntry, error: Exception
) -> CommandError:
    """Convert `error` from `command` to an error reply, and count it in the statistics.

    An unexpected exception is first passed to the store's `on_command_failure`.
    """
    engine = session.engine
    if not isinstance(error, CommandError) and engine.store is not None:
        engine.store.on_command_failure(engine.current_session or session, command, error)
    if isinstance(error, MemoryError):
        error = CommandError("OOM the server could not allocate memory for this command")
    elif not isinstance(error, CommandError):
        logging.getLogger("keyrail.server").error("%s failed", command.name, exc_info=error)
        error = CommandError(f"ERR internal error in '{command.name}': {type(error).__name__}")
    engine.stats.count_error(error, command)
    return error.with_traceback(None)


def _run_slow_path(session: Session, arguments: list[bytes]) -> None:
    engine = session.engine
    if engine.needs_slow_path:
        engine.run_deferred_work()
    if session.closed:
        return
    if engine.client_pause and _is_paused(session, arguments):
        engine.paused_sessions[session] = None
        session.request_slow_path()
    if session.blocked_command or session.backlog or session in engine.paused_sessions:
        session.backlog.append(arguments)
        session.backlog_size += _estimate_request_size(arguments)
        _enforce_input_limit(session)
        return
    _queue_reply(session, arguments, session.encode(_check_and_run_request(session, arguments)))
    if session.tracking and session.transaction is None and arguments[0].upper() != b"CLIENT":
        session.tracking.has_caching_override = False
    session.update_slow_path()


def _is_paused(session: Session, arguments: list[bytes]) -> bool:
    """Return whether the request `arguments` must wait for the end of CLIENT PAUSE."""
    engine = session.engine
    if session.blocked_command or session.backlog or not session.authenticated:
        return False  # it waits anyway, or is refused
    try:
        command = engine.commands.resolve_command(arguments)
    except CommandError:
        return False
    if engine.busy_error and "allow_busy" in command.spec.flags:
        return False  # a pause cannot end while a script runs
    if engine.client_pause and engine.client_pause.includes_reads:
        return True
    commands = [command]
    if command.name == "exec":
        commands = [queued_command for queued_command, _ in session.transaction or ()]
    return any(
        "write" in entry.spec.flags or entry.name in _PAUSED_WITH_WRITES for entry in commands
    )


def _check_and_run_request(session: Session, arguments: list[bytes]) -> Reply:
    """Reject, queue (inside MULTI) or run the request `arguments`, and return the reply."""
    command = None
    try:
        command = session.last_command = session.engine.commands.resolve_command(arguments)
        command.check_arity(arguments)
        _check_command_allowed(session, command, arguments)
    except CommandError as error:
        return _reject_request(session, command, error)
    if session.transaction is not None and command.name not in _COMMANDS_NOT_QUEUED:
        session.transaction.append((command, arguments))
        session.transaction_size += _estimate_request_size(arguments)
        _enforce_input_limit(session)
        return "QUEUED"
    return call_command(session, command, arguments)


def _check_command_allowed(session: Session, command: CommandEntry, arguments: list[bytes]) -> None:
    """Raise CommandError if the ACL, or the state of the session or engine, forbids `command`."""
    engine, flags = session.engine, command.spec.flags
    if not session.authenticated and "no_auth" not in flags:
        raise CommandError("NOAUTH Authentication required.")
    if session.transaction is not None and "no_multi" in flags:
        raise CommandError("ERR Command not allowed inside a transaction")
    context = "toplevel" if session.transaction is None else "multi"
    if error := authorize_request(session, command, arguments, context):
        raise error
    if engine.is_out_of_memory and _needs_memory(session, command):
        raise CommandError(OUT_OF_MEMORY)
    if (
        session.subscription_count
        and not session.resp3
        and not command.name.endswith(_SUFFIXES_ALLOWED_WHILE_SUBSCRIBED)
    ):
        raise CommandError(
            f"ERR Can't execute '{command.name}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / "
            "QUIT / RESET are allowed in this context"
        )
    if engine.busy_error and "allow_busy" not in flags:
        raise CommandError(engine.busy_error)


def _needs_memory(session: Session, command: CommandEntry) -> bool:
    if session.transaction is None:
        return "denyoom" in command.spec.flags
    if command.name == "exec":
        return any(
            "denyoom" in queued_command.spec.flags for queued_command, _ in session.transaction
        )
    return command.name not in ("discard", "quit", "reset")


def _reject_request(
    session: Session, command: CommandEntry | None, error: CommandError
) -> CommandError:
    """Count `command` as rejected, fail the open transaction, and return `error` as the reply."""
    if command is not None:
        command.rejected_calls += 1
    session.transaction_failed = session.transaction is not None
    if command is not None and command.name == "exec":
        session.engine.end_transaction(session)
        reason = error.message.removeprefix("ERR ")
        error = CommandError(f"EXECABORT Transaction discarded because of: {reason}")
    session.engine.stats.count_error(error)
    return error


def _estimate_request_size(arguments: list[bytes]) -> int:
    return sum(map(len, arguments)) + ARGUMENT_OVERHEAD_BYTES * len(arguments)


def _enforce_input_limit(session: Session) -> None:
    engine = session.engine
    if session.backlog_size + session.transaction_size > engine.settings.client_query_buffer_limit:
        engine.stats.client_query_buffer_limit_disconnections += 1
        engine.disconnect(session, "ERR client query buffer limit reached")
