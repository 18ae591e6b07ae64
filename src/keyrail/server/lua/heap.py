"""An interpreter's memory limit.

The allocator fails at the limit, and Lua reports that with a longjmp. Inside Lua it is an ordinary
error, but a longjmp across lupa's own frames would hang or abort the process, so an allocation by
lupa must never fail. Tables are therefore built with the limit suspended, and a string is passed
to Lua only while the heap is under half the limit, which leaves Lua space to grow its stack and
string table. For the same reason, no table or function is ever passed to Python.
"""

from lupa import lua51

_GC_THRESHOLD_BYTES = 4 << 20


class HeapLimitExceeded(Exception):
    """A value that Python must pass to Lua does not fit within the memory limit."""


class LuaHeap:
    def __init__(self, runtime: lua51.LuaRuntime, max_bytes: int) -> None:
        self._runtime = runtime
        self._gc_threshold = _GC_THRESHOLD_BYTES
        self.max_bytes = max_bytes
        """A change takes effect at the next `enforce_limit`."""

    @property
    def used_bytes(self) -> int:
        size: int = self._runtime.get_memory_used(True)
        return size

    def suspend_limit(self) -> None:
        self._runtime.set_max_memory(0)

    def enforce_limit(self) -> None:
        self._runtime.set_max_memory(self.max_bytes)

    def reserve(self, size: int) -> None:
        """Ensure that `size` bytes can be passed to Lua, or raise HeapLimitExceeded."""
        if 2 * (self._runtime.get_memory_used() + size) > self.max_bytes:
            self.collect_garbage()
            if 2 * (self._runtime.get_memory_used() + size) > self.max_bytes:
                raise HeapLimitExceeded

    def collect_garbage_if_grown(self) -> None:
        """Free the garbage of a large script. Lua itself would wait until the heap had doubled."""
        if self._runtime.get_memory_used() > self._gc_threshold:
            self.collect_garbage()

    def collect_garbage(self) -> None:
        self.suspend_limit()
        # Each pass only halves Lua's stack, string table and scratch buffer.
        previous_bytes = float("inf")
        while self.used_bytes < previous_bytes * 0.9:
            previous_bytes = self.used_bytes
            self._runtime.gccollect()
        self._gc_threshold = 2 * self.used_bytes + _GC_THRESHOLD_BYTES
        self.enforce_limit()
