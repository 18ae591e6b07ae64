"""The Lua implementation of the engine's `Scripting` interface.

Scripts and functions have separate interpreters, and each is created on first use.
"""

import functools
import time
from collections.abc import Collection, Sequence

from keyrail.server.engine.core import EngineCore
from keyrail.server.engine.scripting import NO_SCRIPT, FunctionExecutionInfo, FunctionLibrary
from keyrail.server.engine.session import Session
from keyrail.server.engine.session_state import SessionState
from keyrail.server.lua.execution import ScriptExecution
from keyrail.server.lua.interpreter import Interpreter, LuaFailure
from keyrail.server.lua.libraries import LibraryRegistry
from keyrail.server.lua.scripts import ScriptCache
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.replies import Reply
from keyrail.server.rdb import payloads
from keyrail.server.rdb.errors import RdbError, RdbTrailerError


class LuaScripting:
    def __init__(self, engine: EngineCore[Session]) -> None:
        self._engine = engine
        self._execution = ScriptExecution(engine)

    @functools.cached_property
    def scripts(self) -> ScriptCache:
        return ScriptCache(self._execution)

    @functools.cached_property
    def libraries(self) -> LibraryRegistry:
        return LibraryRegistry(self._execution)

    def run_script(
        self, caller: SessionState, source: bytes, key_count: int, arguments: Sequence[bytes]
    ) -> Reply:
        script = self.scripts.add_script(source, evictable=True)
        self._execution.begin_script(caller, "SCRIPT", script.flags)
        return self._execute_handle(
            self.scripts.interpreter, script.sha, script.handle, key_count, arguments
        )

    def run_cached_script(
        self, caller: SessionState, sha: bytes, key_count: int, arguments: Sequence[bytes]
    ) -> Reply:
        script = self.scripts.get_script(sha)
        if script is None:
            raise CommandError(NO_SCRIPT)
        self._execution.begin_script(caller, "SCRIPT", script.flags)
        return self._execute_handle(
            self.scripts.interpreter, script.sha, script.handle, key_count, arguments
        )

    def load_script(self, source: bytes) -> bytes:
        return self.scripts.add_script(source, evictable=False).sha

    def get_script_source(self, sha: bytes) -> bytes | None:
        script = self.scripts.by_sha.get(sha.lower())
        return script.source if script else None

    def flush_scripts(self) -> None:
        self.scripts.flush()

    def has_function(self, name: bytes) -> bool:
        return name.lower() in self._get_refreshed_libraries().functions

    def run_function(
        self, caller: SessionState, name: bytes, key_count: int, arguments: Sequence[bytes]
    ) -> Reply:
        function, interpreter = self.libraries.functions[name.lower()], self.libraries.interpreter
        self._execution.begin_script(caller, "FUNCTION", function.flags)
        command_name = self._engine.command.name.encode()
        self._execution.request = (command_name, name, b"%d" % key_count, *arguments)
        return self._execute_handle(
            interpreter, function.name, function.handle, key_count, arguments
        )

    def get_running_function(self) -> FunctionExecutionInfo | None:
        if not (request := self._execution.request):
            return None
        name = self.libraries.functions[request[1].lower()].name
        duration_ms = int((time.monotonic() - self._execution.started_at) * 1000)
        return FunctionExecutionInfo(name, request, duration_ms)

    def get_libraries(self) -> Collection[FunctionLibrary]:
        if not self._execution.request:  # never recompile while a function is running
            self.libraries.refresh()
        return self.libraries.by_name.values()

    def load_library(self, source: bytes, replace: bool) -> bytes:
        return self._get_refreshed_libraries().load_library(source, replace)

    def delete_library(self, name: bytes) -> None:
        self._get_refreshed_libraries().delete_library(name)

    def flush_libraries(self) -> None:
        self.libraries.flush()

    def dump_libraries(self) -> bytes:
        return payloads.encode_library_payload(self._engine.libraries.values())

    def restore_libraries(self, payload: bytes, policy: bytes) -> None:
        libraries = self._get_refreshed_libraries()
        sources = _decode_libraries(payload, libraries.interpreter.max_source_bytes)
        libraries.restore_libraries(sources, policy)

    def kill_script(self, container: str) -> None:
        self._execution.kill_script(container)

    def get_memory_info(self) -> dict[str, int]:
        """Return the fields for INFO. An interpreter is created only for stored libraries."""
        scripts: ScriptCache | None = vars(self).get("scripts")
        libraries: LibraryRegistry | None = vars(self).get("libraries")
        if self._engine.libraries and not self._engine.busy_error:
            libraries = self._get_refreshed_libraries()
        script_bytes = scripts.interpreter.heap.used_bytes if scripts else 0
        function_bytes = libraries.interpreter.heap.used_bytes if libraries else 0
        return {
            "used_memory_lua": script_bytes,
            "used_memory_vm_eval": script_bytes,
            "used_memory_vm_functions": function_bytes,
            "used_memory_vm_total": script_bytes + function_bytes,
            "number_of_cached_scripts": len(scripts.by_sha) if scripts else 0,
            "number_of_functions": len(libraries.functions) if libraries else 0,
            "number_of_libraries": len(self._engine.libraries),
        }

    def _get_refreshed_libraries(self) -> LibraryRegistry:
        self.libraries.refresh()
        return self.libraries

    def _execute_handle(
        self,
        interpreter: Interpreter,
        name: bytes,
        handle: int,
        key_count: int,
        arguments: Sequence[bytes],
    ) -> Reply:
        """Run a script or function after `begin_script`, and end the execution."""
        execution = self._execution
        try:
            reply = interpreter.run_handle(handle, key_count, arguments)
        except LuaFailure as failure:
            suffix = (
                failure.location and f" script: {format_argument(name)}, on {failure.location}."
            )
            reply = CommandError(failure.message + suffix)
        finally:
            command_error = execution.last_error
            execution.end_script()
        if not isinstance(reply, CommandError):
            return reply
        if command_error is None or not reply.message.startswith(command_error.message):
            raise reply
        # The error came from a command that the script called, so it has been counted already.
        self._engine.command.failed_calls += 1
        return reply


def _decode_libraries(payload: bytes, max_bytes: int) -> list[bytes]:
    """Return the library sources in `payload`.

    Raise CommandError if it is corrupt, or if the sources total more than `max_bytes`.
    """
    sources, total_bytes = [], 0
    try:
        for source in payloads.decode_library_payload(payload, max_bytes):
            sources.append(source)
            if (total_bytes := total_bytes + len(source) + 1) > max_bytes:
                raise CommandError(f"OOM function libraries would exceed {max_bytes} bytes")
    except RdbTrailerError:
        raise CommandError(payloads.INVALID_TRAILER_REPLY) from None
    except RdbError as error:
        raise CommandError(f"ERR {error}") from None
    return sources
