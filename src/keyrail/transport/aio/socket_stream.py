"""A TCP, TLS or Unix socket stream for asyncio."""

import asyncio
import mmap
import socket
import threading
from typing import cast

from keyrail.errors import Outcome
from keyrail.transport.aio.stream import LoopStream
from keyrail.transport.connection.sockets import create_poller
from keyrail.transport.error_value import TransportError, make_connection_error

# Smaller reads wake too few callers to fill the next write. Larger ones leave the server idle.
_READ_BUFFER_BYTES = 512 * 1024


class _ReadBuffer(threading.local):
    """The receive buffer of one thread's sockets. Its pages use memory only once written."""

    def __init__(self) -> None:
        self.buffer = memoryview(mmap.mmap(-1, _READ_BUFFER_BYTES, access=mmap.ACCESS_COPY))


_read_buffer = _ReadBuffer()


class AsyncSocketStream(LoopStream, asyncio.BufferedProtocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)  # uvloop's are not subclasses
        self._sock = transport.get_extra_info("socket")
        self._poll_readable = create_poller(self._sock)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _read_buffer.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._dispatch_data(bytes(_read_buffer.buffer[:nbytes]))

    def eof_received(self) -> None:
        self._transport.abort()
        self._mark_closed(make_connection_error(None))

    def connection_lost(self, exc: Exception | None) -> None:
        self._mark_closed(make_connection_error(exc))

    def pause_writing(self) -> None:
        self.is_congested = True

    def resume_writing(self) -> None:
        self.is_congested = False
        if self.listener is not None:
            self.listener.on_progress()

    def write(self, data: bytes, deadline: float) -> None:
        if self._transport.is_closing():
            raise TransportError(make_connection_error(None, Outcome.NOT_RUN))
        self._transport.write(data)

    def is_closed_or_readable(self) -> bool:
        # The socket may be closed although the loop has not reported it yet.
        return (
            super().is_closed_or_readable()
            or self._transport.is_closing()
            or bool(self._poll_readable(0))
        )

    def _set_reading(self, is_reading: bool) -> None:
        if not self._transport.is_closing():
            (self._transport.resume_reading if is_reading else self._transport.pause_reading)()

    def _disconnect(self) -> None:
        if self._transport.is_closing():
            return
        try:
            # abort() takes effect in the next iteration. A cancelled BLPOP must not pop before
            # then.
            with socket.fromfd(
                self._sock.fileno(), self._sock.family, socket.SOCK_STREAM
            ) as duplicate_socket:
                duplicate_socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass
        self._transport.abort()
