"""Run an engine inside the caller's process, for `memory://` URLs.

There is no server thread. A command runs in the thread that sends it, while that thread holds the
engine's lock, and the same thread then delivers all output, including other clients' messages and
unblocked replies. A timer thread exists only while a key or a blocked command has a deadline. A
long script hands the lock to waiting threads periodically, so that they can kill it.

A finalizer or signal handler can run at any point, even while its thread is inside the engine.
Such a thread cannot enter the engine again, and `close` never waits: it queues the connection, and
the next thread that holds the lock disconnects it.

After a fork, the child would modify only its own copy of the data. An engine that holds data is
therefore unusable in the child, and an empty one is replaced by a new engine.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import hiredis

from keyrail.server.engine.context import NO_TIMER
from keyrail.server.engine.engine import NOT_HANDLED
from keyrail.server.factory import create_engine
from keyrail.server.protocol.replies import MAX_REPLY_BYTES
from keyrail.server.protocol.requests import MAX_UNCHECKED_BYTES, RequestParser
from keyrail.server.settings import ServerSettings

_SCRIPT_TIME_LIMIT_MS = 30_000  # there may be no other thread to send SCRIPT KILL
_MIN_TIMER_DELAY_SECONDS = 0.0002  # lets other threads take the lock between timer batches
_MAX_TIMER_DELAY_SECONDS = 1.0  # the wall clock can be stepped during a wait
_HANDOFF_TIMEOUT_SECONDS = 0.1  # a thread that was interrupted while waiting may never signal

T = TypeVar("T")


class ForkedEngineError(RuntimeError):
    """A forked child process used a `memory://` engine whose data belongs to its parent."""

    def __init__(self) -> None:
        super().__init__(
            "this memory:// engine holds data of the parent process, and a forked child would "
            "only change its own copy. To share data between processes, run `keyrail serve` and "
            "connect to its redis:// URL"
        )


class EmbeddedEngine:
    """An engine with its lock and its timer thread."""

    def __init__(self) -> None:
        self.engine = create_engine(ServerSettings(script_time_limit=_SCRIPT_TIME_LIMIT_MS))
        self.engine.on_timer_scheduled = self._wake_timer_thread
        self.engine.poll_clients = self._yield_lock
        self.closed_connections: deque[EmbeddedConnection] = deque()
        """The connections that were closed, but whose sessions are still connected."""
        self.is_forked = False
        self._lock = threading.RLock()  # unlike a Lock, only its owner can release it
        self._is_entered = False  # whether the owner of `_lock` is inside the engine
        self._lock_waiters: dict[threading.Lock, float] = {}
        """The deadline of each thread that waits for `_lock`, by a lock that it then releases."""
        self._timer_event = threading.Event()
        self._timer_thread: threading.Thread | None = None

    def run_with_lock(self, function: Callable[[T], object], argument: T, timeout: float) -> object:
        """Call `function(argument)` under the lock, flush the output, and return the result.

        Return NOT_HANDLED if the lock was not acquired within `timeout` seconds, if this thread is
        already inside the engine and was interrupted by a finalizer or a signal handler, or if the
        engine was inherited through a fork.
        """
        if self.is_forked:
            return NOT_HANDLED
        try:  # structured so that a KeyboardInterrupt at any point leaves the lock released
            if not (self._lock.acquire(False) or self._wait_for_lock(timeout)) or self._is_entered:
                return NOT_HANDLED
            try:
                self._is_entered = True
                if self.closed_connections:  # first, or a closed client's BLPOP could take an item
                    self._disconnect_closed_sessions(None)
                result = function(argument)
            finally:
                try:
                    if self.engine.unflushed_sessions:
                        self.engine.flush()
                finally:
                    self._is_entered = False
        finally:
            try:
                self._lock.release()
            except RuntimeError:  # it was not acquired
                pass
        if self.closed_connections:
            self.try_disconnect_closed_sessions()
        return result

    def try_disconnect_closed_sessions(self) -> None:
        """Disconnect the sessions of `closed_connections`, if the lock is available now."""
        self.run_with_lock(self._disconnect_closed_sessions, None, 0)

    def has_data(self) -> bool:
        return bool(self.engine.libraries) or any(db.data for db in self.engine.databases)

    def _disconnect_closed_sessions(self, _: None) -> None:
        while self.closed_connections:
            self.engine.disconnect(self.closed_connections.popleft().session)

    def _wait_for_lock(self, timeout: float) -> bool:
        """Acquire the contended lock within `timeout` seconds, and return whether it succeeded."""
        # A threading.Event is slower, and a KeyboardInterrupt can leave its inner lock held.
        wait_ended = threading.Lock()
        wait_ended.acquire()
        try:
            self._lock_waiters[wait_ended] = time.monotonic() + timeout
            return self._lock.acquire(True, timeout)
        finally:
            self._lock_waiters.pop(wait_ended, None)
            wait_ended.release()

    def _yield_lock(self) -> None:
        """Release the lock during a long script, until every waiting thread has acquired it."""
        now = time.monotonic()  # a KeyboardInterrupt can leave a waiter registered
        if waiters := [
            lock for lock, deadline in self._lock_waiters.copy().items() if deadline > now
        ]:
            self._is_entered = False
            self._lock.release()
            try:
                for wait_ended in waiters:
                    wait_ended.acquire(True, _HANDOFF_TIMEOUT_SECONDS)
            finally:
                self._lock.acquire()
                self._is_entered = True

    def _wake_timer_thread(self) -> None:
        if self._timer_thread is None:
            thread = threading.Thread(target=self._run_timer_loop, name="keyrail", daemon=True)
            self._timer_thread = thread
            try:
                thread.start()
            except RuntimeError:  # as at interpreter exit; keys still expire when they are read
                self._timer_thread = None
                self.engine.next_timer_at = NO_TIMER  # so that the next deadline tries again
        self._timer_event.set()

    def _run_timer_loop(self) -> None:
        while self._timer_thread is threading.current_thread():
            delay = max(self.engine.get_timer_delay(), _MIN_TIMER_DELAY_SECONDS)
            self._timer_event.wait(min(delay, _MAX_TIMER_DELAY_SECONDS))
            self.run_with_lock(self._run_timers, None, -1)

    def _run_timers(self, _: None) -> None:
        self._timer_event.clear()
        if not self.engine.busy_error:
            self.engine.run_timers()
        if self.engine.next_timer_at == NO_TIMER:
            self._timer_thread = None


class EmbeddedConnection:
    """One client's connection to an embedded engine."""

    address = local_address = "memory:0"
    fd = -1
    unsent_bytes = 0

    def __init__(
        self, name: str, on_output: Callable[[bytes], None], on_close: Callable[[], None]
    ) -> None:
        self.write = on_output
        self._name = name
        self._on_close = on_close
        self._is_closed = False
        self.max_reply_bytes = MAX_REPLY_BYTES
        """`execute_in_process` returns a reply that may exceed this as an `EncodedReply`."""
        self._open_session()

    def _open_session(self) -> None:
        self._embedded = _get_embedded_engine(self._name)
        self._parser = RequestParser(self._embedded.engine.settings)
        self._reader = hiredis.Reader()
        self.session = self._embedded.engine.connect(self)
        self.execute_in_process: Callable[[bytes, float], object] = partial(
            self._embedded.run_with_lock, self._run_single_request
        )
        """Takes one valid RESP request and a timeout, and returns the reply without `on_output`.

        Returns NOT_HANDLED, without running anything, if the request must go through `send`.
        """

    def send(self, data: bytes, timeout: float) -> None:
        """Run the complete RESP requests in `data`. Replies go to `on_output`, now or later.

        Raise TimeoutError if the engine stays busy for `timeout` seconds, ConnectionError if the
        connection is closed, or ForkedEngineError. In each case no request has run.
        """
        if self._embedded.is_forked:
            self._open_session()
        if self._embedded.run_with_lock(self._run_requests, data, timeout) is NOT_HANDLED:
            raise TimeoutError(f"the memory:// engine's lock was not acquired within {timeout:g} s")

    def _may_exceed_limits(self, size: int) -> bool:
        """Return whether RequestParser, which counts up to 9 times `size`, might refuse it."""
        settings = self._embedded.engine.settings
        return size > settings.proto_max_bulk_len or size * 16 > settings.client_query_buffer_limit

    def _run_single_request(self, request: bytes) -> object:
        session, reader, engine = self.session, self._reader, self._embedded.engine
        if session.closed or (
            len(request) >= MAX_UNCHECKED_BYTES and self._may_exceed_limits(len(request))
        ):
            return NOT_HANDLED
        try:
            reader.feed(request)
            return engine.execute_in_process(session, reader.gets(), self.max_reply_bytes)
        except BaseException:
            engine.disconnect(session)  # the reader may still hold the request
            raise

    def _run_requests(self, data: bytes) -> None:
        if self._is_closed or self.session.closed:
            raise ConnectionError("the connection to the memory:// engine is closed")
        engine = self._embedded.engine
        try:
            engine.receive(self.session, self._parser, data)
        except BaseException:
            engine.disconnect(self.session)  # later replies would match the wrong requests
            raise

    def close(self) -> None:
        """Unblock, unsubscribe and disconnect. This never waits, so a finalizer can call it."""
        if not self._is_closed:
            self._is_closed = True
            self._embedded.closed_connections.append(self)
            self._embedded.try_disconnect_closed_sessions()

    def close_after_flush(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._on_close()


_engines_by_name: dict[str, EmbeddedEngine] = {}


def connect_embedded(
    name: str, on_output: Callable[[bytes], None], on_close: Callable[[], None]
) -> EmbeddedConnection:
    """Connect to the engine `name`, which is created on first use and lives until exit.

    Both callbacks can run on any thread, under the engine's lock. `on_close` is called if the
    engine closes the connection. Raise ForkedEngineError if the engine holds a parent's data.
    """
    return EmbeddedConnection(name, on_output, on_close)


def _get_embedded_engine(name: str) -> EmbeddedEngine:
    embedded_engine = _engines_by_name.get(name) or _engines_by_name.setdefault(
        name, EmbeddedEngine()
    )
    if embedded_engine.is_forked:
        raise ForkedEngineError
    return embedded_engine


def _invalidate_engines_after_fork() -> None:
    for name, embedded_engine in list(_engines_by_name.items()):
        embedded_engine.is_forked = True
        if not embedded_engine.has_data():
            del _engines_by_name[name]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_invalidate_engines_after_fork)
