"""The `memory://` stream and multiplexer for asyncio."""

import asyncio
import types
import weakref
from collections import deque
from collections.abc import Awaitable, Generator, Sequence
from time import monotonic
from typing import Any

from keyrail.transport.aio.multiplexer import Multiplexer
from keyrail.transport.aio.stream import LoopStream
from keyrail.transport.call import Call
from keyrail.transport.connection.connection import Connector
from keyrail.transport.connection.embedded import EngineConnection
from keyrail.transport.error_value import make_connection_error
from keyrail.transport.settings import ConnectionSettings

_MAX_SECONDS_BETWEEN_YIELDS = 0.0005


class AsyncMemoryStream(LoopStream):
    def __init__(self, loop: asyncio.AbstractEventLoop, name: str, max_reply_bytes: int) -> None:
        super().__init__(loop)
        self._output: deque[bytes | None] = deque()
        self._is_writing = False
        # The engine is never freed, so it must not reference the stream, and through it the loop.
        stream_reference = weakref.ref(self)

        def on_output(data: bytes | None = None) -> None:
            if stream := stream_reference():
                stream._queue_output(data)

        self.engine_connection = EngineConnection(name, max_reply_bytes, on_output, on_output)
        weakref.finalize(self, self.engine_connection.close).atexit = False

    def write(self, data: bytes, deadline: float) -> None:
        self._is_writing = True
        try:
            self.engine_connection.send(data, deadline)
        finally:
            self._is_writing = False
            self._dispatch_output()

    async def read(self, deadline: float) -> bytes:
        data = await super().read(deadline)
        self.engine_connection.mark_read(data)
        return data

    def is_closed_or_readable(self) -> bool:
        return super().is_closed_or_readable() or bool(self._output)

    def _queue_output(self, data: bytes | None) -> None:
        """Queue `data` from the engine, on any thread. None means that the connection closed."""
        self._output.append(data)
        if not self._is_writing:
            try:
                self._loop.call_soon_threadsafe(self._dispatch_output)
            except RuntimeError:  # the loop has closed
                pass

    def _dispatch_output(self) -> None:
        while self._output:
            if (data := self._output.popleft()) is None:
                self._mark_closed(make_connection_error(None))
            else:
                self._dispatch_data(data)

    def _set_reading(self, is_reading: bool) -> None:
        """Do nothing: `write` runs the engine, so there is no flow control."""

    def _disconnect(self) -> None:
        self.engine_connection.close()


class MemoryMultiplexer(Multiplexer):
    """Runs a single call directly in the engine, unless earlier calls are still queued.

    The caller then yields to the event loop, as it would on a socket, so that tasks interleave in
    the same way. That costs more than the command, so it is skipped while no callback is ready and
    the loop has polled its sockets and timers recently.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, connect: Connector, settings: ConnectionSettings
    ) -> None:
        super().__init__(loop, connect, settings)
        # No public API exposes this queue. On another type of loop, every call yields.
        self._ready_callbacks: object = getattr(loop, "_ready", True)
        self._last_yield_at = 0.0

    def exchange(self, calls: Sequence[Call[Any]], deadline: float) -> Awaitable[None]:
        if len(calls) == 1 and self._pipelines and not (self._queue or self._closed):
            pipeline, now = self._pipelines[-1], monotonic()
            stream: AsyncMemoryStream = pipeline.stream  # type: ignore[assignment]
            if (
                now < deadline
                and pipeline.is_open
                and stream.engine_connection.try_execute(calls[0], deadline - now)
            ):
                # A test can freeze the clock or move it backward, as freezegun does.
                should_yield = self._ready_callbacks or not (
                    0 < now - self._last_yield_at < _MAX_SECONDS_BETWEEN_YIELDS
                )
                if should_yield:
                    self._last_yield_at = now
                return _yield_to_loop(should_yield)
        return super().exchange(calls, deadline)


@types.coroutine
def _yield_to_loop(should_yield: object) -> Generator[None, None, None]:
    if should_yield:
        yield
