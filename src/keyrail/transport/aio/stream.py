"""The base of asyncio's streams. Received bytes go to a listener if one is set, else to `read`."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from time import monotonic
from typing import Protocol

from keyrail.transport.aio.event import LoopEvent
from keyrail.transport.error_value import ErrorValue, TransportError, make_connection_error

_MAX_UNREAD_BYTES = 2**20  # reading pauses above this, after at most one more chunk


class StreamListener(Protocol):
    def on_data(self, data: bytes) -> None: ...
    def on_progress(self) -> None: ...
    def on_disconnect(self, error_value: ErrorValue) -> None: ...


class LoopStream(ABC):
    unsent_bytes = 0  # asyncio does not report this

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.is_sole_caller = False
        self.is_congested = False
        self.listener: StreamListener | None = None
        self._loop = loop
        self._chunks: deque[bytes] = deque()
        self._unread_bytes = 0
        self._is_woken = False
        self._data_event: LoopEvent | None = None
        self._close_error: ErrorValue | None = None

    @abstractmethod
    def write(self, data: bytes, deadline: float) -> None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...

    @abstractmethod
    def _set_reading(self, is_reading: bool) -> None: ...

    async def read(self, deadline: float) -> bytes:
        while not self._chunks:
            if self._close_error is not None:
                raise TransportError(self._close_error)
            if self._is_woken:
                self._is_woken = False
                return b""
            self._set_reading(True)
            self._data_event = LoopEvent(self._loop)
            # A loop's timers may fire a little early.
            if not await self._data_event.wait(deadline) and monotonic() >= deadline:
                return b""
        data = self._chunks.popleft()
        self._unread_bytes -= len(data)
        return data

    def enable_wake(self) -> None:
        return

    def wake(self) -> None:
        self._is_woken = True
        if self._data_event is not None:
            self._data_event.set()

    def is_closed_or_readable(self) -> bool:
        return self._close_error is not None or bool(self._chunks)

    def close(self) -> None:
        self._disconnect()
        self._mark_closed(make_connection_error(None))

    def interrupt(self) -> None:
        self.close()

    def _dispatch_data(self, data: bytes) -> None:
        if self.listener is not None:
            self.listener.on_data(data)
            return
        self._chunks.append(data)
        self._unread_bytes += len(data)
        if self._unread_bytes > _MAX_UNREAD_BYTES:
            self._set_reading(False)
        if self._data_event is not None:
            self._data_event.set()

    def _mark_closed(self, error_value: ErrorValue) -> None:
        if self._close_error is None:
            self._close_error = error_value
            listener, self.listener = self.listener, None
            if listener is not None:
                listener.on_disconnect(error_value)
            if self._data_event is not None:
                self._data_event.set()
