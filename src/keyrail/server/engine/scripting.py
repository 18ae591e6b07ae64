"""The interface of the script runtime, which `keyrail.server.lua` implements."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from keyrail.server.engine.session_state import SessionState
from keyrail.server.protocol.replies import Reply

SCRIPT_FLAGS = (b"no-writes", b"allow-oom", b"allow-stale", b"no-cluster", b"allow-cross-slot-keys")
NO_SCRIPT = "NOSCRIPT No matching script. Please use EVAL."


class RegisteredFunction(NamedTuple):
    """The arguments of one call to `redis.register_function`."""

    handle: int
    """Identifies the callback inside the interpreter."""
    name: bytes
    description: bytes | None
    flags: frozenset[bytes]


class FunctionLibrary(NamedTuple):
    name: bytes
    source: bytes
    functions: list[RegisteredFunction]


class FunctionExecutionInfo(NamedTuple):
    name: bytes
    request: Sequence[bytes]
    """The FCALL command with all of its arguments."""
    duration_ms: int


class Scripting(Protocol):
    """Runs scripts and functions for one engine. Any method can raise CommandError.

    The first `key_count` items of `arguments` are the script's KEYS, and the others are its ARGV.
    """

    def run_script(
        self, caller: SessionState, source: bytes, key_count: int, arguments: Sequence[bytes]
    ) -> Reply:
        """Compile `source` unless it is cached, and run it (EVAL)."""

    def run_cached_script(
        self, caller: SessionState, sha: bytes, key_count: int, arguments: Sequence[bytes]
    ) -> Reply:
        """Run the cached script whose digest is `sha` (EVALSHA)."""

    def load_script(self, source: bytes) -> bytes:
        """Cache the script `source` until `flush_scripts`, and return its SHA-1 digest."""

    def get_script_source(self, sha: bytes) -> bytes | None:
        """Return the source of the cached script `sha`, or None, without changing the LRU order."""

    def flush_scripts(self) -> None: ...

    def has_function(self, name: bytes) -> bool: ...

    def run_function(
        self, caller: SessionState, name: bytes, key_count: int, arguments: Sequence[bytes]
    ) -> Reply:
        """Run the function `name` (FCALL). `has_function(name)` must have just returned True."""

    def get_running_function(self) -> FunctionExecutionInfo | None: ...

    def get_libraries(self) -> Collection[FunctionLibrary]: ...

    def load_library(self, source: bytes, replace: bool) -> bytes:
        """Add the library `source` and return its name. `replace` allows overwriting a library."""

    def delete_library(self, name: bytes) -> None:
        """Delete the library `name`, which must exist."""

    def flush_libraries(self) -> None: ...

    def dump_libraries(self) -> bytes:
        """Return the payload of FUNCTION DUMP."""

    def restore_libraries(self, payload: bytes, policy: bytes) -> None:
        """Add all libraries in `payload`, or none. `policy` is APPEND, REPLACE or FLUSH."""

    def kill_script(self, container: str) -> None:
        """Stop the running script or function. `container` is "SCRIPT" or "FUNCTION"."""

    def get_memory_info(self) -> dict[str, int]:
        """Return the scripting fields of INFO's Memory section."""
