"""A Redis-compatible server on a background thread, with a clock that tests can advance."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Self

from keyrail.server.factory import create_engine
from keyrail.server.frontends.tcp_server import TcpServer, create_listener
from keyrail.server.settings import ServerSettings


class ServerClock:
    """The clock of a `BackgroundServer`: real time plus an offset that `advance` increases."""

    def __init__(self, on_advance: Callable[[], None]) -> None:
        self.offset_ns = 0
        self._on_advance = on_advance

    def __call__(self) -> int:
        """Return the server's time in nanoseconds since the epoch."""
        return time.time_ns() + self.offset_ns

    def time(self) -> float:
        """Return the server's time in seconds since the epoch, comparable to `time.time()`."""
        return self() / 1e9

    def advance(self, by: float | timedelta) -> None:
        """Move the server's clock forward, without sleeping.

        When this returns, every key whose TTL has elapsed has expired, and every blocking command
        whose timeout has elapsed has timed out. The server must be running.

        Args:
            by: The interval, in seconds or as a timedelta. A nonzero interval is extended by one
                millisecond, so that advancing by exactly a key's TTL expires the key.

        Raises:
            ValueError: `by` is negative or not finite.
        """
        seconds = by.total_seconds() if isinstance(by, timedelta) else by
        if not 0 <= seconds < math.inf:
            raise ValueError(f"`by` must be finite and at least 0, not {seconds}")
        # A key is still valid during the millisecond of its expiry time.
        self.offset_ns += round(seconds * 1e9) + (1_000_000 if seconds else 0)
        self._on_advance()


class BackgroundServer:
    """An in-memory, Redis-compatible TCP server that runs on a thread inside a `with` block.

    Any Redis client can connect to it, and it works under any test runner:

        with BackgroundServer() as server, keyrail.connect(server.url) as db:
            db.set("session", "abc", ex=60)
            server.clock.advance(60)
            assert db.get("session") is None

    Args:
        settings: The initial configuration, such as `maxmemory` or `requirepass`. By default the
            server has no password and no memory limit. CONFIG SET can change it later.

    Attributes:
        host: The loopback address on which the server listens.
        port: The TCP port, chosen by the operating system. It is set when the block is entered.
        url: The `redis://` URL of database 0. It is set when the block is entered.
        clock: The server's `ServerClock`, whose `advance` method expires keys without waiting.
    """

    host = "127.0.0.1"

    def __init__(self, settings: ServerSettings | None = None) -> None:
        self.clock = ServerClock(lambda: self._call_on_server_thread(self._run_overdue_timers))
        self._engine = create_engine(settings, self.clock)

    def __enter__(self) -> Self:
        """Start listening on a free port, and return this server.

        Raises:
            OSError: The listening socket could not be created.
        """
        listener = create_listener(self.host, 0)
        self.port: int = listener.getsockname()[1]
        self.url = f"redis://{self.host}:{self.port}/0"
        self._tcp_server = TcpServer(self._engine, listener, asyncio.SelectorEventLoop())
        self._thread = threading.Thread(target=self._tcp_server.run, name="keyrail", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Close all connections, abort a busy script, and wait for the thread to exit."""
        self._tcp_server.stop()
        self._thread.join()

    def reset(self) -> None:
        """Delete the keys of all databases, and return the clock to real time."""
        self._call_on_server_thread(self._reset_engine)

    @contextmanager
    def simulate_outage(self) -> Iterator[None]:
        """Close every connection, and each new one until the block ends. The data is kept."""
        self._call_on_server_thread(self._tcp_server.suspend_service)
        try:
            yield
        finally:
            self._tcp_server.is_suspended = False

    def _call_on_server_thread(self, function: Callable[[], None]) -> None:
        future = Future[None]()

        def call_function() -> None:
            try:
                function()
            finally:
                future.set_result(None)

        self._tcp_server.loop.call_soon_threadsafe(call_function)
        future.result()

    def _reset_engine(self) -> None:
        for db in self._engine.databases:
            db.flush()
        self._engine.invalidation_tracker.invalidate_all()
        self.clock.offset_ns = 0
        self._tcp_server.run_timers()

    def _run_overdue_timers(self) -> None:
        self._engine.update_clock()
        while self._engine.next_timer_at <= self._engine.now:
            self._tcp_server.run_timers()
