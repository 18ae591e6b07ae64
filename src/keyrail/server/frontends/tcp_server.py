"""Drive an engine from TCP sockets on an asyncio event loop.

The server reads and writes its sockets itself, and uses the loop only for readiness events. It can
therefore keep serving clients while a long script blocks the loop: `_poll_clients` then polls the
same sockets and calls the same methods.

One read can contain thousands of pipelined requests. They run in slices, round-robin between the
connections, and the loop polls the sockets again after each millisecond of that work. A client that
sends one request therefore never waits for a long pipeline to finish.
"""

import asyncio
import errno
import ipaddress
import selectors
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from keyrail.server.engine.context import NO_TIMER
from keyrail.server.engine.engine import Engine
from keyrail.server.frontends.client_eviction import evict_clients
from keyrail.server.frontends.heap import HeapTrimmer
from keyrail.server.frontends.output import OutputPool
from keyrail.server.frontends.tcp_connection import TcpConnection

ServerState = Literal["ready", "busy", "loading", "standby", "disconnected", "stopping"]

_LISTEN_BACKLOG = 1024
_IDLE_CHECK_INTERVAL_SECONDS = 1.0
_DEFERRED_INPUT_SECONDS = 0.001
_MAX_TIMER_DELAY_SECONDS = 1.0  # the wall clock can be stepped during a wait


def new_event_loop() -> asyncio.AbstractEventLoop:
    """Return a uvloop event loop if uvloop is installed, and otherwise a standard one."""
    try:
        import uvloop
    except ImportError:
        return asyncio.SelectorEventLoop()
    return uvloop.new_event_loop()


def create_listener(host: str, port: int) -> socket.socket:
    """Return a non-blocking listening socket. Raise OSError if the address cannot be bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_LISTEN_BACKLOG)
    listener.setblocking(False)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class TcpServer:
    def __init__(
        self,
        engine: Engine,
        listener: socket.socket,
        loop: asyncio.AbstractEventLoop,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.engine = engine
        self.loop = loop
        self.connections: set[TcpConnection] = set()
        self.backlogged_connections: set[TcpConnection] = set()
        """The connections that have unsent output."""
        self.output_pool = pool = OutputPool()
        self.is_execution_deferred = False
        """Whether the engine queues requests. The server then calls `check_for_reset` for them."""
        self.intercept_input: Callable[[TcpConnection, bytes], bool] | None = None
        """Receives each read before the engine does, and returns whether it has handled it."""
        self._deferred_connections: deque[TcpConnection] = deque()
        self.has_deferred_input = False
        self.is_suspended = False
        """While this is set, each new connection is closed at once."""
        self._listener = listener
        self._tls = tls
        self._timer: asyncio.TimerHandle | None = None
        self._is_stopping = self._is_flush_scheduled = False
        engine.port = listener.getsockname()[1]
        engine.poll_clients = self._poll_clients
        engine.get_output_size = lambda: pool.size
        engine.on_timer_scheduled = self._reschedule_timer

    def run(self) -> None:
        """Serve clients until `stop` is called, and then close the sockets and the loop."""
        self._start_accepting()
        self._reschedule_timer()
        HeapTrimmer(self.engine, self.loop).check_heap()
        self._close_idle_connections()
        try:
            self.loop.run_forever()
        except SystemExit:
            pass
        finally:
            self._listener.close()
            for connection in list(self.connections):
                connection.close()
            self.loop.close()

    def stop(self) -> None:
        """Make `run` return, aborting a busy script. This is thread-safe and signal-safe."""
        if not self._is_stopping:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._is_stopping = True

    def get_state(self) -> ServerState:
        """Return "ready" if commands are being served, or else why not. This is thread-safe."""
        if self._is_stopping:
            return "stopping"
        if not self.loop.is_running():
            return "loading"
        return "busy" if self.engine.busy_error else "ready"

    def suspend_service(self) -> None:
        self.is_suspended = True
        for connection in list(self.connections):
            self.engine.disconnect(connection.session)
            connection.close()
        self.schedule_flush()

    def add_connection(self, connection: TcpConnection) -> None:
        self.connections.add(connection)

    def remove_connection(self, connection: TcpConnection) -> None:
        self.connections.remove(connection)
        self.backlogged_connections.discard(connection)

    def schedule_flush(self) -> None:
        """Schedule `flush` to run after all sockets that are currently readable have been read."""
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            self.loop.call_soon(self.flush)

    def flush(self) -> None:
        self._is_flush_scheduled = False
        self.engine.flush()
        backlogged_connections = self.backlogged_connections
        if backlogged_connections and evict_clients(
            self.engine, self.output_pool, backlogged_connections
        ):
            self.schedule_flush()
        self.output_pool.end_flush()

    def defer_input(self, connection: TcpConnection) -> None:
        """Schedule `connection.run_input_slice` after the slices that are already queued."""
        self._deferred_connections.append(connection)
        if not self.has_deferred_input:
            self.has_deferred_input = True
            self.loop.call_soon(self._run_deferred_input)

    def run_timers(self) -> None:
        """Run one batch of the engine's timers, and schedule the next batch and a flush."""
        try:
            self.engine.run_timers()
        finally:
            self._reschedule_timer()
        self.schedule_flush()

    def _run_deferred_input(self) -> None:
        deadline = time.perf_counter() + _DEFERRED_INPUT_SECONDS
        try:
            while self._deferred_connections and time.perf_counter() < deadline:
                self._deferred_connections.popleft().run_input_slice()
        finally:
            self.has_deferred_input = bool(self._deferred_connections)
            if self._deferred_connections:
                self.loop.call_soon(self._run_deferred_input)

    def _close_idle_connections(self) -> None:
        self.loop.call_later(_IDLE_CHECK_INTERVAL_SECONDS, self._close_idle_connections)
        if timeout := self.engine.settings.timeout:
            for connection in self.connections:
                if connection.measure_idle_seconds(_IDLE_CHECK_INTERVAL_SECONDS) > timeout:
                    self.engine.end_input(connection.session)
                    self.schedule_flush()

    def _start_accepting(self) -> None:
        self.loop.add_reader(self._listener.fileno(), self._accept_connections)

    def _accept_connections(self) -> None:
        for _ in range(_LISTEN_BACKLOG):
            try:
                sock, _ = self._listener.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):  # pause, to avoid a busy loop
                    self.loop.remove_reader(self._listener.fileno())
                    self.loop.call_later(0.1, self._start_accepting)
                return
            try:
                self._register_connection(sock)
            except OSError:
                sock.close()

    def _register_connection(self, sock: socket.socket) -> None:
        if self.is_suspended:
            sock.close()
            return
        sock.setblocking(False)
        if len(self.connections) >= self.engine.settings.maxclients:
            self.engine.stats.rejected_connections += 1
            sock.send(b"-ERR max number of clients reached\r\n")
            sock.close()
            return
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if self._tls:  # the first reads do the handshake
            sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        self.add_connection(TcpConnection(self, sock))

    def _reschedule_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.engine.next_timer_at != NO_TIMER:
            delay = self.engine.get_timer_delay()
            self._timer = self.loop.call_later(
                min(delay, _MAX_TIMER_DELAY_SECONDS), self.run_timers
            )

    def _poll_clients(self) -> None:
        if self._is_stopping:
            raise SystemExit  # the only exception that exits both the script and the event loop
        self._accept_connections()
        for _ in range(len(self._deferred_connections)):
            if (
                connection := self._deferred_connections.popleft()
            ).session is self.engine.current_session:
                self._deferred_connections.append(connection)
            else:
                connection.run_input_slice()
        with selectors.DefaultSelector() as selector:
            for connection in self.connections:
                if connection.session is not self.engine.current_session:
                    selector.register(connection.socket, selectors.EVENT_READ, connection)
            ready_events = selector.select(0)
        for selector_key, _ in ready_events:
            if selector_key.data in self.connections:
                selector_key.data.handle_readable()
        self.flush()
