"""The script cache.

As in Redis, scripts added by EVAL are evicted in LRU order, and scripts added by SCRIPT LOAD remain
until SCRIPT FLUSH. The total size of the sources is also limited.
"""

from collections import OrderedDict
from typing import NamedTuple

from keyrail.server.lua import shebang
from keyrail.server.lua.execution import ScriptExecution
from keyrail.server.lua.host import compute_sha1_hex
from keyrail.server.lua.interpreter import Interpreter, LuaFailure
from keyrail.server.protocol.errors import CommandError

MAX_EVICTABLE_SCRIPTS = 500
_BYTES_PER_SCRIPT = 512


class CachedScript(NamedTuple):
    sha: bytes
    source: bytes
    handle: int
    flags: frozenset[bytes] | None


class ScriptCache:
    def __init__(self, execution: ScriptExecution) -> None:
        self._engine = execution.engine
        self.interpreter = Interpreter(execution, for_functions=False)
        self.by_sha: dict[bytes, CachedScript] = {}
        self._evictable: OrderedDict[bytes, None] = OrderedDict()
        self._total_bytes = 0

    def get_script(self, sha: bytes) -> CachedScript | None:
        """Return the cached script for `sha`, or None, and mark it as most recently used."""
        script = self.by_sha.get(sha) or self.by_sha.get(sha[:41].lower())
        if script is not None and script.sha in self._evictable:
            self._evictable.move_to_end(script.sha)
        return script

    def add_script(self, source: bytes, evictable: bool) -> CachedScript:
        """Return the script for `source`, compiling it unless it is cached. Raise CommandError."""
        sha = compute_sha1_hex(source)
        script = self.get_script(sha)
        if script is None:
            script = self.by_sha[sha] = self._compile_script(sha, source)
            self._total_bytes += len(source) + _BYTES_PER_SCRIPT
            self._evictable[sha] = None
        if not evictable:
            self._evictable.pop(sha, None)
        elif len(self._evictable) > MAX_EVICTABLE_SCRIPTS:
            self._evict_oldest_script()
        return script

    def flush(self) -> None:
        self.by_sha.clear()
        self._evictable.clear()
        self._total_bytes = 0
        self.interpreter.reset()

    def _compile_script(self, sha: bytes, source: bytes) -> CachedScript:
        flags, code = shebang.parse_script(source)
        max_bytes = self.interpreter.max_source_bytes
        while self._total_bytes + len(source) + _BYTES_PER_SCRIPT > max_bytes:
            if not self._evictable or len(source) > max_bytes:
                raise CommandError(
                    f"OOM cached scripts would exceed {max_bytes} bytes. Use SCRIPT FLUSH, and "
                    "pass values to scripts as arguments"
                )
            self._evict_oldest_script()
        try:
            return CachedScript(
                sha, source, self.interpreter.compile_chunk(code, b"@user_script"), flags
            )
        except LuaFailure as failure:
            message = failure.message
            raise CommandError(f"ERR Error compiling script (new function): {message}") from None

    def _evict_oldest_script(self) -> None:
        script = self.by_sha.pop(self._evictable.popitem(last=False)[0])
        self._total_bytes -= len(script.source) + _BYTES_PER_SCRIPT
        self.interpreter.release_handle(script.handle)
        self._engine.stats.evicted_scripts += 1
