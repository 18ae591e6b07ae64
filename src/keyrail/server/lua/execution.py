"""Enforce the command restrictions and the time limit of the running script.

After `busy-reply-threshold`, the interpreter's instruction hook polls the other clients. They
receive BUSY for most commands, but can kill the script. Each command runs exactly once, when the
script calls it, and is never retried.
"""

import time
from collections.abc import Sequence

from keyrail.server.engine import dispatch
from keyrail.server.engine.core import EngineCore
from keyrail.server.engine.registry import CommandEntry
from keyrail.server.engine.session import Session
from keyrail.server.engine.session_state import SessionState
from keyrail.server.protocol.errors import OUT_OF_MEMORY, CommandError
from keyrail.server.protocol.replies import Reply

_POLL_INTERVAL_SECONDS = 0.002
_LIBRARY_LOAD_TIMEOUT_SECONDS = 0.5
_COMMANDS_WITH_SIDE_EFFECTS = {"pfcount", "publish", "spublish"}  # forbidden in read-only scripts
_UNKILLABLE = (
    "UNKILLABLE Sorry the script already executed write commands against the dataset. You can "
    "either wait the script termination or kill the server in a hard way using the SHUTDOWN "
    "NOSAVE command."
)


class ScriptAborted(Exception):
    """Aborts the script, which cannot catch it. The message is the error reply."""


class ScriptExecution:
    """The state of the running script. Each engine has one instance, which all scripts reuse."""

    def __init__(self, engine: EngineCore[Session]) -> None:
        self.engine = engine
        self.session = Session(engine)
        self.caller: SessionState = self.session
        self.started_at = 0.0
        self.last_error: CommandError | None = None
        self.request: Sequence[bytes] = ()
        """The running FCALL, with its arguments."""

        self._container = ""  # "SCRIPT" or "FUNCTION" while one is running
        self._is_read_only = self._is_out_of_memory = self._has_written = self._is_killed = False
        self._next_poll_at = self._load_deadline = 0.0

    def begin_script(
        self, caller: SessionState, container: str, flags: frozenset[bytes] | None
    ) -> None:
        """Start a script for `caller`, or raise CommandError if it may not run.

        `container` is "SCRIPT" or "FUNCTION". `flags` is None for a script without a shebang.
        """
        read_only = self.engine.command.readonly
        self._is_out_of_memory = self.engine.is_out_of_memory
        if flags is not None:
            may_write = b"no-writes" not in flags
            if may_write and self._is_out_of_memory and b"allow-oom" not in flags:
                raise CommandError(OUT_OF_MEMORY)
            if may_write and read_only:
                raise CommandError(
                    "ERR Can not execute a script with write flag using *_ro command."
                )
            read_only, self._is_out_of_memory = not may_write, False
        self.caller, self._container, self._is_read_only = caller, container, read_only
        self.session.db, self.session.user, self.session.resp3 = caller.db, caller.user, False
        self.started_at = time.monotonic()

    def begin_library_load(self) -> None:
        """Start the timeout of a library's body. It counts CPU time, to ignore system load."""
        self._load_deadline = time.thread_time() + _LIBRARY_LOAD_TIMEOUT_SECONDS

    def end_script(self) -> None:
        self._container, self.request, self.last_error = "", (), None
        self._has_written = self._is_killed = False
        if self._next_poll_at:
            self._next_poll_at = 0.0
            self.engine.set_busy_error("")

    def call_command(self, arguments: Sequence[bytes]) -> Reply:
        """Run the command `arguments` for the script. Errors are returned, not raised."""
        commands = self.engine.commands
        command = commands.by_name.get(arguments[0])
        if command is None or not command.min_arguments <= len(arguments) <= command.max_arguments:
            try:
                command = commands.resolve_command(arguments)
                command.check_arity(arguments)
            except CommandError as error:
                if error.message.startswith("ERR unknown"):
                    return self._reject_command("ERR Unknown Redis command called from script")
                return self._reject_command(
                    "ERR Wrong number of args calling Redis command from script"
                )
        flags = command.spec.flags
        if "noscript" in flags:
            return self._reject_command(
                "ERR This Redis command is not allowed from script", command
            )
        if self.session.user.is_restricted and (
            denial := dispatch.authorize_request(self.session, command, arguments, "lua")
        ):
            reason = denial.message.removeprefix("NOPERM ")
            return self._reject_command(f"ERR ACL failure in script: {reason}", command)
        if self._is_read_only and ("write" in flags or command.name in _COMMANDS_WITH_SIDE_EFFECTS):
            return self._reject_command(
                "ERR Write commands are not allowed from read-only scripts.", command
            )
        if not self._has_written and "write" in flags:
            if self._is_out_of_memory and "denyoom" in flags:
                return self._reject_command(OUT_OF_MEMORY, command)
            self._has_written = True
        return dispatch.call_command(self.session, command, arguments)

    def _reject_command(self, message: str, command: CommandEntry | None = None) -> CommandError:
        error = CommandError(message)
        self.engine.stats.count_error(error)
        if command is not None:
            command.rejected_calls += 1
        return error

    def check_limits(self) -> None:
        """Poll other clients if the script is busy, and raise ScriptAborted if it must stop.

        The interpreter calls this every 32,000 Lua instructions, or more often if they are slow.
        """
        if not self._container:
            if time.thread_time() > self._load_deadline:
                raise ScriptAborted("ERR FUNCTION LOAD timeout")
            return
        now, settings = time.monotonic(), self.engine.settings
        elapsed_ms = (now - self.started_at) * 1000
        if 0 < settings.script_time_limit < elapsed_ms:
            raise ScriptAborted(
                f"ERR Script stopped at its time limit of {settings.script_time_limit} ms"
            )
        if elapsed_ms >= settings.busy_reply_threshold and now >= self._next_poll_at:
            self._poll_clients()

    def _poll_clients(self) -> None:
        container = self._container
        self._next_poll_at = time.monotonic()
        self.engine.set_busy_error(
            f"BUSY Redis is busy running a script. You can only call {container} KILL or "
            "SHUTDOWN NOSAVE."
        )
        self.engine.poll_clients()
        self._next_poll_at = time.monotonic() + _POLL_INTERVAL_SECONDS
        if self._is_killed:
            raise ScriptAborted(f"ERR Script killed by user with {container} KILL...")

    def kill_script(self, container: str) -> None:
        """Handle SCRIPT KILL or FUNCTION KILL. `container` is "SCRIPT" or "FUNCTION".

        Raise CommandError if nothing is running, it has written, or it is of the other type.
        """
        if not self._container:
            raise CommandError("NOTBUSY No scripts in execution right now.")
        if self._has_written:
            raise CommandError(_UNKILLABLE)
        if container != self._container:
            raise CommandError(self.engine.busy_error)
        self._is_killed = True
