"""The `memory://` stream and pool for threads."""

from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from keyrail.transport.call import Call
from keyrail.transport.connection.embedded import EngineConnection
from keyrail.transport.error_value import TransportError, make_connection_error
from keyrail.transport.runtime import get_wait_seconds
from keyrail.transport.threads.pool import ThreadPool


class MemoryStream:
    unsent_bytes = 0

    def __init__(self, name: str, max_reply_bytes: int) -> None:
        self.is_sole_caller = False
        queue = self._queue = SimpleQueue[bytes | None]()
        self.engine_connection = EngineConnection(
            name, max_reply_bytes, queue.put, lambda: queue.put(None)
        )
        self.write = self.engine_connection.send

    async def read(self, deadline: float) -> bytes:
        while not (data := self.read_sync(deadline)) and not self._queue.empty():
            pass  # skips what `wake` has queued before the data
        return data

    def read_sync(self, deadline: float) -> bytes:
        queue = self._queue
        try:
            data = queue.get(timeout=get_wait_seconds(deadline)) if queue.empty() else queue.get()
        except Empty:
            return b""
        if data is None:
            queue.put(None)
            raise TransportError(make_connection_error(None))
        self.engine_connection.mark_read(data)
        return data

    def enable_wake(self) -> None:
        pass

    def wake(self) -> None:
        self._queue.put(b"")

    def is_closed_or_readable(self) -> bool:
        return not self._queue.empty()

    def close(self) -> None:
        self.engine_connection.close()
        self._queue.put(None)

    interrupt = close


class MemoryPool(ThreadPool):
    """Runs a single call without a checkout, since the engine's lock serializes callers."""

    def try_exchange(self, call: Call[Any], deadline: float) -> bool:
        timeout = deadline - monotonic()
        is_done = timeout > 0 and self.try_execute(call, timeout)
        return is_done or super().try_exchange(call, deadline)

    def try_execute(self, call: Call[Any], timeout: float) -> bool:
        """Call `EngineConnection.try_execute` on an idle connection, if there is one."""
        try:
            stream: MemoryStream = self._idle[-1].stream  # type: ignore[assignment]
        except IndexError:
            return False
        return stream.engine_connection.try_execute(call, timeout)
