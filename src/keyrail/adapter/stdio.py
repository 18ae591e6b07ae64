"""Standard input and output for the MCP SDK, using non-blocking I/O on the event loop.

The SDK's own streams run each read, write and flush in a thread. That accounts for much of a call's
latency, and a thread that is blocked on input prevents the program from exiting on Ctrl-C. They are
still used on Windows, where an event loop cannot poll a pipe.

The SDK also cancels every running call as soon as the input ends. `_RequestReader` therefore delays
EOF while responses are pending and still being written, so that a script that pipes in its requests
receives their results.
"""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic

import anyio

from keyrail.client import CLOSE_TIMEOUT_SECONDS
from keyrail.errors import ArgumentError

MAX_REQUEST_BYTES = 256 * 2**20
_READ_CHUNK_BYTES = 64 * 1024


class _ResponseWriter(anyio.AsyncFile[str]):
    def __init__(self, descriptor: int) -> None:
        super().__init__(sys.stdout)
        self.response_count = 0
        self.idle_since = 0.0  # infinite while a write is in progress
        self._descriptor = descriptor
        self._response_written: anyio.Event | None = None

    async def write(self, text: object) -> int:
        unsent_bytes = memoryview(response_bytes := str(text).encode())
        self.idle_since = inf
        while unsent_bytes:
            try:
                unsent_bytes = unsent_bytes[os.write(self._descriptor, unsent_bytes) :]
            except BlockingIOError:
                await anyio.wait_writable(self._descriptor)
        self.response_count, self.idle_since = self.response_count + 1, monotonic()
        if self._response_written is not None:
            self._response_written.set()
        return len(response_bytes)

    async def flush(self) -> None:
        """Do nothing, because writes are unbuffered."""

    async def wait_for_next_response(self) -> None:
        self._response_written = anyio.Event()
        await self._response_written.wait()


class _RequestReader(anyio.AsyncFile[str]):
    def __init__(self, writer: _ResponseWriter) -> None:
        super().__init__(sys.stdin)
        self.has_oversized_request = False
        self._writer = writer
        self._is_pollable = _is_pipe(0) or os.isatty(0)
        self._buffer = bytearray()
        self._request_count = 0  # may be too high, which only delays the exit

    async def readline(self) -> str:
        line = await self._read_line()
        self._request_count += '"id"' in line
        if not line:
            await self._wait_for_pending_responses()
        return line

    async def _wait_for_pending_responses(self) -> None:
        """Return when every request has a response, or on a timeout.

        The timeout expires when the writer has been idle for `CLOSE_TIMEOUT_SECONDS` after EOF.
        """
        writer, eof_time = self._writer, monotonic()
        while writer.response_count < self._request_count:
            timeout = max(eof_time, writer.idle_since) + CLOSE_TIMEOUT_SECONDS - monotonic()
            if timeout <= 0:
                return
            with anyio.move_on_after(timeout):
                await writer.wait_for_next_response()

    async def _read_line(self) -> str:
        buffer, search_offset = self._buffer, 0
        while not (end := buffer.find(b"\n", search_offset) + 1):
            search_offset = end = len(buffer)
            if end > MAX_REQUEST_BYTES:  # its id is unknown, so no error response is possible
                self.has_oversized_request = True
                return ""
            if self._is_pollable:
                await anyio.wait_readable(0)
            if not (chunk := os.read(0, _READ_CHUNK_BYTES)):
                break
            buffer += chunk
        line = buffer[:end].decode("utf-8-sig", "surrogateescape")  # the SDK rejects surrogates
        del buffer[:end]
        return line


@contextmanager
def open_standard_streams() -> Iterator[tuple[anyio.AsyncFile[str], ...]]:
    """Yield the arguments for `stdio_server`. Standard output is not restored afterwards."""
    if sys.platform == "win32":
        yield ()
        return
    descriptor, was_blocking = os.dup(1), os.get_blocking(1)
    os.dup2(2, 1)  # output from print() must not corrupt the protocol stream
    os.set_blocking(descriptor, was_blocking and not _is_pipe(descriptor))
    writer = _ResponseWriter(descriptor)
    try:
        yield (reader := _RequestReader(writer)), writer
        if reader.has_oversized_request:
            raise ArgumentError(f"the request exceeds {MAX_REQUEST_BYTES:,} bytes")
    finally:
        os.set_blocking(descriptor, was_blocking)  # a shell may pass the pipe to its next command


def _is_pipe(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)  # Node.js implements pipes as sockets
