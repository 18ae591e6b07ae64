"""One client's non-blocking TCP or TLS socket."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import Protocol

from keyrail.server.engine.engine import Engine
from keyrail.server.frontends.output import OutputBuffer, OutputPool
from keyrail.server.protocol.requests import RequestParser

_READ_BYTES = 64 << 10
_SLICE_BYTES = 2 << 10
_WRITE_BYTES = 256 << 10
_LINGER_SECONDS = 5
_WOULD_BLOCK_ERRORS = (
    BlockingIOError,
    InterruptedError,
    ssl.SSLWantReadError,
    ssl.SSLWantWriteError,
)


class ConnectionOwner(Protocol):
    """The part of `TcpServer` that a connection uses."""

    engine: Engine
    loop: asyncio.AbstractEventLoop
    output_pool: OutputPool
    connections: set[TcpConnection]
    backlogged_connections: set[TcpConnection]
    has_deferred_input: bool
    is_execution_deferred: bool
    intercept_input: Callable[[TcpConnection, bytes], bool] | None

    def defer_input(self, connection: TcpConnection) -> None: ...
    def schedule_flush(self) -> None: ...
    def remove_connection(self, connection: TcpConnection) -> None: ...


class TcpConnection:
    def __init__(self, server: ConnectionOwner, sock: socket.socket) -> None:
        self.socket = sock
        self.address = "{}:{}".format(*sock.getpeername())
        self.local_address = "{}:{}".format(*sock.getsockname())
        self.unsent_bytes = 0
        self._server = server
        self._loop = server.loop
        self._engine = server.engine
        self.fd = sock.fileno()
        self.output = OutputBuffer(server.output_pool)
        self.last_sent_at = 0
        """When the socket last accepted data, in milliseconds. Valid while output is unsent."""
        self.was_subscribed = False
        """Whether output was ever left unsent while the session had subscriptions."""
        self._input = b""  # the part of the last read that was not passed to the engine yet
        self._is_reading_paused = self._has_input_ended = self._is_reset = False
        self._has_traffic, self._idle_seconds = True, 0.0
        self.parser = RequestParser(self._engine.settings)
        self.session = self._engine.connect(self)
        self._loop.add_reader(self.fd, self.handle_readable)

    def measure_idle_seconds(self, elapsed_seconds: float) -> float:
        """Return how long the client has been idle, `elapsed_seconds` after the previous call.

        A client is not idle while it transfers data, or waits for a reply or for messages.
        """
        session = self.session
        is_waiting = session.blocked_command or session.backlog or session.subscription_count
        if self._has_traffic or is_waiting or session in self._engine.command_monitor.monitors:
            self._has_traffic, self._idle_seconds = False, 0.0
        else:
            self._idle_seconds += elapsed_seconds
        return self._idle_seconds

    def handle_readable(self) -> None:
        if self._input:
            self._loop.remove_reader(self.fd)
            self._is_reading_paused = True
            return
        if (data := self._receive_input()) is None:
            return
        if len(data) > _SLICE_BYTES:
            self._input = data
            if self._server.has_deferred_input:
                self._server.defer_input(self)
            else:
                self.run_input_slice()
            return
        if data:
            self._run_requests(data)
            if not (self._server.is_execution_deferred or any(self.session.output)):
                self.check_for_reset()
            self._server.schedule_flush()
        else:
            self._end_input()

    def read_ahead(self) -> bool:
        """Read input while the engine cannot run requests, and defer it.

        Return False, without reading, if earlier input is still deferred or the input has ended.
        """
        if self._input or self._has_input_ended:
            return False
        if data := self._receive_input():
            self._input = data
            self._server.defer_input(self)
        elif data is not None:  # after a TLS close_notify, the socket may not become readable again
            self._schedule_end_of_input()
        return True

    def run_input_slice(self) -> None:
        """Run the next slice of a long pipeline, and queue the remainder behind other clients."""
        # Splitting at a likely request boundary is faster, but the parser accepts any offset.
        boundary = self._input.find(b"\r\n*", _SLICE_BYTES)
        end = len(self._input) if boundary < 0 else boundary + 2
        data, self._input = self._input[:end], self._input[end:]
        self._run_requests(data)
        if self._input:
            self._server.defer_input(self)
        elif self._has_input_ended:
            self._end_input()
        elif self._is_reading_paused:
            self._is_reading_paused = False
            self._loop.add_reader(self.fd, self.handle_readable)
        elif not (self._server.is_execution_deferred or any(self.session.output)):
            self.check_for_reset()
        self._server.schedule_flush()

    def write(self, data: bytes) -> None:
        self._engine.stats.total_net_output_bytes += len(data)
        if self.unsent_bytes:
            self.output.append(data)
            self.unsent_bytes += len(data)
        elif (sent_bytes := self._send_to_socket(data)) == len(data):
            return
        else:
            self.output.append(data)
            self.unsent_bytes = len(data)
            self._record_sent_bytes(sent_bytes)
            self._loop.add_writer(self.fd, self.handle_writable)
            self._server.backlogged_connections.add(self)
        self.was_subscribed |= bool(self.session.subscription_count)
        self.session.enforce_output_limit()

    def handle_writable(self) -> None:
        if sent_bytes := self._send_to_socket(self.output.peek(_WRITE_BYTES)):
            self._record_sent_bytes(self.unsent_bytes if self._is_reset else sent_bytes)
        if not self.unsent_bytes:
            self._loop.remove_writer(self.fd)
            self._server.backlogged_connections.remove(self)
            if self.session.closed:
                self.close()

    def close_after_flush(self) -> None:
        if self.unsent_bytes:
            self._loop.call_later(_LINGER_SECONDS, self.close)
        else:
            self.close()

    def close(self) -> None:
        if self in self._server.connections:
            self._server.remove_connection(self)
            self._loop.remove_reader(self.fd)
            self._loop.remove_writer(self.fd)
            self.output.consume(self.unsent_bytes)
            self.unsent_bytes, self._input, self._is_reading_paused = 0, b"", False
            self.socket.close()

    def _receive_input(self) -> bytes | None:
        """Return received bytes, None if there are none yet, or b"" at the end of the input."""
        # A TLS record is smaller than one read, so none is left waiting inside the socket object.
        try:
            data = self.socket.recv(_READ_BYTES)
        except _WOULD_BLOCK_ERRORS:
            return None
        except OSError:
            return b""
        self._engine.stats.total_net_input_bytes += len(data)
        self._has_traffic = True
        intercept_input = self._server.intercept_input
        return None if intercept_input and intercept_input(self, data) else data

    def check_for_reset(self) -> None:
        """Detect a TCP reset that arrived with requests that have no reply yet, such as BLPOP.

        uvloop calls the reader and writer of a reset socket only once.
        """
        if not self.session.closed and self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._schedule_end_of_input()

    def _schedule_end_of_input(self) -> None:
        """Disconnect after the requests that were already read have run."""
        if not (self._has_input_ended or self._input):
            self._loop.call_soon(self._end_input)
        self._has_input_ended = True

    def _end_input(self) -> None:
        if self in self._server.connections:  # otherwise `fd` may belong to another socket
            self._loop.remove_reader(self.fd)
            self._engine.end_input(self.session)
            self._server.schedule_flush()

    def _run_requests(self, data: bytes) -> None:
        if not self.session.closed:
            try:
                self._engine.receive(self.session, self.parser, data)
            except MemoryError:  # requests were lost, so later replies would be mismatched
                self._engine.disconnect(self.session)

    def _record_sent_bytes(self, size: int) -> None:
        self.output.consume(size)
        self.unsent_bytes -= size
        self._has_traffic = True
        self.last_sent_at = self._engine.clock() // 1_000_000

    def _send_to_socket(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data if len(data) <= _WRITE_BYTES else data[:_WRITE_BYTES])
        except _WOULD_BLOCK_ERRORS:
            return 0
        except ConnectionError:
            self._is_reset = True
            self._schedule_end_of_input()
        except OSError:
            self._engine.disconnect(self.session)
        return len(data)
