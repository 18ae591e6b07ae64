"""Return free heap memory to the operating system while the server has a memory limit.

CPython allocates large objects with `malloc` and small ones from its own arenas, and glibc does not
release free memory that lies below a live block. When small values replace large ones, the process
would therefore keep the memory of both.
"""

import asyncio
import functools
import sys
import time
from collections.abc import Callable

from keyrail.server.engine.engine import Engine
from keyrail.server.process import read_rss

_CHECK_INTERVAL_SECONDS = 0.1
_MAX_CPU_FRACTION = 0.02
_MIN_EXCESS_BYTES = 2 << 20


class HeapTrimmer:
    """Calls `malloc_trim` whenever RSS has grown relative to the estimated memory use."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self._engine = engine
        self._loop = loop
        self._baseline_overhead = 0

    def check_heap(self) -> None:
        """Trim the heap if needed, and schedule the next check on the event loop."""
        delay = _CHECK_INTERVAL_SECONDS
        if self._engine.memory_tracker is not None:
            if (malloc_trim := _load_malloc_trim()) is None:
                return
            started_at = time.thread_time()
            self._trim_heap_if_needed(malloc_trim, self._engine.memory_tracker.used_bytes)
            delay = max(delay, (time.thread_time() - started_at) / _MAX_CPU_FRACTION)
        self._loop.call_later(delay, self.check_heap)

    def _trim_heap_if_needed(self, malloc_trim: Callable[[int], int], data_size: int) -> None:
        used_size = data_size + self._engine.get_output_size()
        max_excess = max(self._engine.settings.maxmemory // 32, _MIN_EXCESS_BYTES)
        try:
            overhead = read_rss() - used_size
            if overhead > self._baseline_overhead + max_excess:
                malloc_trim(0)
                self._baseline_overhead = read_rss() - used_size
            else:
                self._baseline_overhead = min(self._baseline_overhead, overhead)
        except OSError:  # no file descriptor is available; the next check tries again
            pass


@functools.cache
def _load_malloc_trim() -> Callable[[int], int] | None:
    """Return glibc's `malloc_trim`, or None with another C library."""
    if sys.platform != "linux":
        return None
    import ctypes

    if (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        malloc_trim.argtypes = [ctypes.c_size_t]
    return malloc_trim
