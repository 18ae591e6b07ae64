"""The Python callbacks of the sandbox's own Lua code. Scripts never get a reference to them.

An exception in a callback aborts the script, which cannot catch it (see faults.lua), and the
interpreter raises it again afterwards. lupa collects a callback's arguments in quadratic time, so
long lists are passed in batches and accumulated in `stack`.
"""

import functools
import hashlib
import logging
import secrets
from collections.abc import Callable
from importlib import resources
from typing import Any

from keyrail.server.engine.scripting import SCRIPT_FLAGS, RegisteredFunction
from keyrail.server.lua import values
from keyrail.server.lua.execution import ScriptExecution
from keyrail.server.lua.heap import LuaHeap
from keyrail.server.lua.values import ReplyTag, Scalar, TableFactory
from keyrail.server.lua.varargs import split_long_parameter_lists
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.numbers import format_double
from keyrail.server.protocol.replies import OK
from keyrail.server.settings import REDIS_VERSION

_BATCH_SIZE = 32
_OK_STATUS = (b"OK", ReplyTag.STATUS)
_LOG_LEVELS = (logging.DEBUG, logging.DEBUG, logging.INFO, logging.WARNING)
_log = logging.getLogger("keyrail.server.lua")


@functools.cache
def read_lua_source(name: bytes) -> bytes:
    return (resources.files("keyrail.server.lua") / "source" / f"{name.decode()}.lua").read_bytes()


class HostCallbacks:
    def __init__(
        self, execution: ScriptExecution, heap: LuaHeap, create_table: TableFactory
    ) -> None:
        self._execution = execution
        self._heap = heap
        self._create_table = create_table
        self.stack: list[Any] = []
        self.registered_functions: list[RegisteredFunction] = []
        self.failure: BaseException | None = None
        self.is_script_running = False
        """Whether a script's code is running, as opposed to the sandbox's own code."""

    def build_host_table(self) -> dict[bytes, object]:
        """Return the members of Lua's `host` table."""
        callbacks: dict[str, Callable[..., object]] = {
            "call_with_pushed": self._call_with_pushed_arguments,
            "fold": self._fold_reply,
            "format_double": self._format_double,
            "is_allowed": self._is_pushed_request_allowed,
            "log": self._write_log,
            "push": self._push_scalars,
            "register": self._register_function,
            "set_protocol": self._set_protocol,
            "sha1hex": self._compute_sha1_hex,
            "shorten_parameters": self._shorten_parameters,
            "source": self._load_source,
            "tick": self._check_limits,
        }
        members = {
            **{name: self._wrap_callback(callback) for name, callback in callbacks.items()},
            **ReplyTag.__members__,
            "call": self._call_command,
            "BATCH": _BATCH_SIZE,
            "FLAGS": b" ".join(SCRIPT_FLAGS),
            "SEED": secrets.randbits(32),
            "VERSION": REDIS_VERSION.encode(),
            "VERSION_NUMBER": int.from_bytes(bytes(map(int, REDIS_VERSION.split(".")))),
        }
        return {name.encode(): member for name, member in members.items()}

    def _wrap_callback(self, callback: Callable[..., object]) -> Callable[..., object]:
        def call_and_record_failure(*arguments: Scalar) -> object:
            try:
                return callback(*arguments)
            except BaseException as failure:
                self._record_failure(failure)
                raise

        return call_and_record_failure

    def _record_failure(self, failure: BaseException) -> None:
        self.failure = failure
        self._heap.suspend_limit()  # lupa allocates memory to propagate the exception

    def _check_limits(self) -> None:
        if self.failure is not None:
            raise self.failure
        if self.is_script_running:
            self._execution.check_limits()

    def _call_command(self, *arguments: bytes) -> object:
        """Run a command. Return its reply as a Lua value, or a status or error as (text, tag)."""
        try:  # `_wrap_callback`, inlined to save a call
            reply = self._execution.call_command(arguments)
            if type(reply) is int:
                return reply
            if type(reply) is bytes:
                self._heap.reserve(len(reply))
                return reply
            if reply is None:
                return None if self._execution.session.resp3 else False
            if reply is OK:
                self._heap.reserve(0)
                return _OK_STATUS
            if type(reply) is str:
                return self._reserve_string(reply.encode("latin-1")), ReplyTag.STATUS
            if isinstance(reply, CommandError):
                self._execution.last_error = reply
                return self._reserve_string(reply.message.encode("latin-1")), ReplyTag.ERROR
            self._heap.suspend_limit()
            value = values.reply_to_lua(reply, self._execution.session.resp3, self._create_table)
            self._heap.enforce_limit()
            self._heap.reserve(len(value) if isinstance(value, bytes) else 0)
            return value
        except BaseException as failure:
            self._record_failure(failure)
            raise

    def _call_with_pushed_arguments(self, argument_count: int) -> object:
        # Lower items of the stack can be left over from a list that an error interrupted.
        arguments, self.stack = self.stack[-argument_count:], []
        return self._call_command(*arguments)

    def _push_scalars(self, *scalars: Scalar) -> None:
        self.stack += scalars

    def _fold_reply(self, tag: int, item_count: int, *scalars: Scalar) -> None:
        """Push `scalars`, and replace the top `item_count` items with one reply of type `tag`."""
        stack, execution = self.stack, self._execution
        stack += scalars
        if tag == ReplyTag.SCALAR:
            stack[-1] = values.scalar_to_reply(stack[-1], execution.session.resp3)
            return
        start = len(stack) - item_count
        stack[start:] = [values.table_to_reply(tag, stack[start:], execution.caller.resp3)]

    def _reserve_string(self, text: bytes) -> bytes:
        self._heap.reserve(len(text))
        return text

    def _load_source(self, name: bytes) -> bytes:
        return self._reserve_string(read_lua_source(name))

    def _shorten_parameters(self, code: bytes) -> bytes:
        return self._reserve_string(split_long_parameter_lists(code))

    def _format_double(self, number: float) -> bytes:
        return self._reserve_string(format_double(float(number)))

    def _compute_sha1_hex(self, text: bytes) -> bytes:
        return self._reserve_string(compute_sha1_hex(text))

    def _write_log(self, level: int, text: bytes) -> None:
        _log.log(_LOG_LEVELS[level], "%s", text[:1024].decode(errors="replace"))

    def _set_protocol(self, version: int) -> None:
        self._execution.session.resp3 = version == 3

    def _is_pushed_request_allowed(self, argument_count: int) -> bool | None:
        """Return whether the script's user may run the request, or None for an unknown command."""
        arguments, self.stack = self.stack[-argument_count:], []
        session = self._execution.session
        try:
            spec = session.engine.commands.resolve_command(arguments).spec
        except CommandError:
            return None
        return session.user.find_denial(spec, arguments) is None

    def _register_function(
        self, handle: int, name: bytes, description: bytes | None, flags: bytes
    ) -> None:
        self.registered_functions.append(
            RegisteredFunction(handle, name, description, frozenset(flags.split()))
        )


def compute_sha1_hex(text: bytes) -> bytes:
    return hashlib.sha1(text, usedforsecurity=False).hexdigest().encode()
