"""One sandboxed Lua 5.1 interpreter.

The Lua files in `source/` build the sandbox and its libraries. Python holds only the entry points
that main.lua returns, and refers to a compiled script by an integer handle. Scripts never hold a
Python object: replies reach them as strings, numbers and plain tables.

To run a script, Python calls the `run` entry point with the handle and the arguments. `redis.call`
goes through `HostCallbacks` to `ScriptExecution`, which dispatches the command. An instruction hook
calls `ScriptExecution.check_limits`, which enforces the time limit and serves other clients. A
scalar result is returned directly. A table is converted to a reply on the callbacks' stack, because
passing it to Python could exceed the memory limit inside lupa (see `heap`).

Any failure is followed by `_reset_after_error`, so the interpreter can always run the next script.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from lupa import lua51

from keyrail.server.engine.scripting import RegisteredFunction
from keyrail.server.lua import values
from keyrail.server.lua.bytecode import remove_library_tail_calls
from keyrail.server.lua.execution import ScriptAborted, ScriptExecution
from keyrail.server.lua.heap import HeapLimitExceeded, LuaHeap
from keyrail.server.lua.host import HostCallbacks, read_lua_source
from keyrail.server.lua.values import ReplyTag
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.replies import Reply

_MAX_DIRECT_ARGUMENTS = 1000  # Lua's stack limit is 8,000


class LuaFailure(Exception):
    """Lua code failed to compile or raised an error. `location` is "source:line", or ""."""

    def __init__(self, message: str, location: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.location = location


def _deny_attribute_access(*_: object) -> NoReturn:
    raise AttributeError("Lua code cannot access attributes of Python objects")


class Interpreter:
    def __init__(self, execution: ScriptExecution, for_functions: bool) -> None:
        self._execution = execution
        self._settings = execution.engine.settings
        runtime = lua51.LuaRuntime(
            encoding=None,
            register_eval=False,
            register_builtins=False,
            unpack_returned_tuples=True,
            attribute_filter=_deny_attribute_access,
            max_memory=0,
        )
        self._create_table = runtime.table_from
        self.heap = LuaHeap(runtime, self._settings.lua_memory_limit)
        self._host = HostCallbacks(execution, self.heap, self._create_table)
        host = self._create_table(
            {**self._host.build_host_table(), b"for_functions": for_functions}
        )
        entry_points = runtime.execute(read_lua_source(b"main"), host, name=b"=keyrail")
        self._entry_points: dict[bytes, Callable[..., Any]] = dict(entry_points.items())
        self._lua_run = self._entry_points[b"run"]
        self.heap.collect_garbage()

    @property
    def max_source_bytes(self) -> int:
        """The maximum total size of cached source code, which can grow tenfold when compiled."""
        return self._settings.lua_memory_limit // 16

    def compile_chunk(self, code: bytes, name: bytes) -> int:
        """Compile `code` under the chunk name `name`, and return its handle. Raise LuaFailure."""
        self._apply_limit()
        try:
            bytecode, lua_error = self._call_entry_point(b"compile", len(code), code, name)
        except BaseException:
            self._reset_after_error()
            raise
        if bytecode is None:
            raise LuaFailure(lua_error.decode("latin-1"))
        bytecode = remove_library_tail_calls(bytecode)
        handle: int = self._call_entry_point(b"install", len(bytecode), bytecode)
        return handle

    def release_handle(self, handle: int) -> None:
        self._call_without_limit(b"forget", handle)

    def reset(self) -> None:
        """Release every handle, and restore the settings that scripts have changed."""
        self._call_without_limit(b"reset")
        self.heap.collect_garbage()

    def register_library(self, handle: int) -> list[RegisteredFunction]:
        """Run the library chunk `handle`, and return the functions that it registered.

        Raise LuaFailure if the Lua code fails.
        """
        host = self._host
        functions: list[RegisteredFunction] = []
        host.registered_functions = functions
        self._execution.begin_library_load()
        host.is_script_running = True
        try:
            if failure := self._call_entry_point(b"register", 0, handle):
                self._raise_script_error(*failure[1:])
        except BaseException:
            for function in functions:
                self.release_handle(function.handle)
            raise
        finally:
            self._reset_after_error()
        return functions

    def run_handle(self, handle: int, key_count: int, arguments: Sequence[bytes]) -> Reply:
        """Run a script or function whose keys are the first `key_count` of `arguments`.

        Raise LuaFailure if the Lua code fails, or CommandError if it reaches the memory limit.
        """
        host, heap = self._host, self.heap
        if heap.max_bytes != self._settings.lua_memory_limit:
            self._apply_limit()
        host.is_script_running = True
        try:
            heap.reserve(sum(map(len, arguments)))
            if len(arguments) <= _MAX_DIRECT_ARGUMENTS:
                result = self._lua_run(handle, key_count, *arguments)
            else:
                result = self._run_with_tables(handle, key_count, arguments)
            if type(result) is not tuple:
                reply = values.scalar_to_reply(result, self._execution.session.resp3)
            elif result[0] == ReplyTag.FOLDED:
                reply = host.stack.pop()
            else:
                self._raise_script_error(*result[1:])
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they may hold large Lua tables
            self._reset_after_error()
            raise self._convert_error(error) from None
        host.is_script_running = False
        heap.collect_garbage_if_grown()
        return reply

    def _run_with_tables(self, handle: int, key_count: int, arguments: Sequence[bytes]) -> Any:
        self.heap.suspend_limit()
        tables = (
            self._create_table(arguments[:key_count]),
            self._create_table(arguments[key_count:]),
        )
        return self._call_entry_point(b"run_with_tables", 0, handle, *tables)

    def _call_entry_point(self, entry_point: bytes, size: int, *arguments: object) -> Any:
        """Call `entry_point` with `arguments`, after reserving `size` bytes for them."""
        try:
            self.heap.enforce_limit()
            self.heap.reserve(size)
            return self._entry_points[entry_point](*arguments)
        except (HeapLimitExceeded, lua51.LuaError, ScriptAborted) as error:
            raise self._convert_error(error) from None

    def _call_without_limit(self, entry_point: bytes, *arguments: object) -> None:
        """Call `entry_point` with the memory limit suspended, so that it runs on a full heap."""
        self._host.is_script_running, self._host.failure = False, None
        self.heap.suspend_limit()
        self._entry_points[entry_point](*arguments)
        self.heap.enforce_limit()

    def _apply_limit(self) -> None:
        self.heap.max_bytes = self._settings.lua_memory_limit
        self._call_without_limit(b"limit_replies", self.heap.max_bytes)

    def _reset_after_error(self) -> None:
        self._host.stack.clear()
        if self._host.failure is not None:
            traceback.clear_frames(self._host.failure.__traceback__)
        self._call_without_limit(b"recover")
        self.heap.collect_garbage_if_grown()

    def _raise_script_error(
        self, lua_error: bytes | BaseException, name: bytes | None, line: int
    ) -> NoReturn:
        location = f"{name.decode('latin-1')}:{line}" if name else ""
        if isinstance(lua_error, BaseException):
            raise self._convert_error(lua_error, location)
        if lua_error == b"ERR not enough memory":
            raise self._convert_error(HeapLimitExceeded())
        raise LuaFailure(lua_error.partition(b"\0")[0].decode("latin-1"), location)

    def _convert_error(self, error: BaseException, location: str = "") -> BaseException:
        if isinstance(error, (HeapLimitExceeded, lua51.LuaMemoryError)):
            # The code is not OOM, which tells clients that the command did not run.
            return CommandError(f"ERR Lua reached its memory limit of {self.heap.max_bytes} bytes")
        if isinstance(error, ScriptAborted):
            return LuaFailure(str(error), location)
        if isinstance(error, lua51.LuaError):
            return LuaFailure(f"ERR {error}")
        return error
