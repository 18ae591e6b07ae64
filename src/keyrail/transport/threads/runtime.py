"""The `Runtime` for blocking callers."""

import inspect
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from keyrail.errors import Outcome
from keyrail.transport.confirmation import WriteConfirmer
from keyrail.transport.connection.connect import connect_socket, get_remaining_seconds
from keyrail.transport.connection.connection import Connector
from keyrail.transport.connection.pool import Pool
from keyrail.transport.connection.sockets import configure_socket
from keyrail.transport.error_value import TransportError, make_connection_error, make_timeout_error
from keyrail.transport.runtime import ByteStream, Executor, Job, OneShotEvent, run_sync
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.threads.pool import ThreadPool
from keyrail.transport.threads.socket_stream import SocketStream
from keyrail.transport.threads.workers import WorkerThreads
from keyrail.transport.url import Address

T = TypeVar("T")


class ThreadEvent:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        try:
            self._lock.release()
        except RuntimeError:  # set twice
            pass

    async def wait(self, deadline: float) -> bool:
        timeout = max(0.0, deadline - time.monotonic())
        return self._lock.acquire(timeout=timeout if timeout < threading.TIMEOUT_MAX else -1)


class _ThreadResult(Generic[T]):
    """The result of a function that one thread runs and another waits for."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._error: Exception | None = None
        self._done = ThreadEvent()

    def run(self) -> None:
        try:
            self._result = self._function()
        except Exception as error:
            self._error = error
        self._done.set()

    async def get_result(self, deadline: float) -> T:
        if not await self._done.wait(deadline):
            raise TimeoutError
        if self._error is not None:
            raise self._error
        return self._result


class ThreadRuntime:
    is_running = True
    is_closed = False

    def __init__(self) -> None:
        self._workers = WorkerThreads()

    def create_event(self) -> OneShotEvent:
        return ThreadEvent()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def call_soon_threadsafe(self, callback: Callable[[], None]) -> None:
        callback()

    def create_shared_executor(
        self, connect: Connector, size: int, settings: ConnectionSettings
    ) -> Executor:
        if settings.target.addresses[0].scheme == "memory":
            from keyrail.transport.threads.memory_stream import MemoryPool

            return MemoryPool(self, connect, size, settings.limits.max_waiting)
        return ThreadPool(self, connect, size, settings.limits.max_waiting)

    def create_confirmed_executor(
        self, connect: Connector, size: int, settings: ConnectionSettings, confirmer: WriteConfirmer
    ) -> Executor:
        return Pool(self, connect, size, settings.limits.max_waiting, confirmer.exchange)

    async def gather(self, jobs: Sequence[Job]) -> None:
        thread_results = [_ThreadResult(partial(_run_job, job)) for job in jobs[1:]]
        for thread_result in thread_results:
            self._start_worker(thread_result)
        await jobs[0]()
        for thread_result in thread_results:  # each job keeps to its own deadline
            await thread_result.get_result(time.monotonic() + threading.TIMEOUT_MAX / 2)

    def spawn(self, job: Job) -> None:
        self._workers.start(partial(_run_job, job))

    def cancel_background_tasks(self) -> None:
        self._workers.shut_down()

    async def run_in_thread(self, function: Callable[[], T | Awaitable[T]], deadline: float) -> T:
        if inspect.iscoroutinefunction(function):
            raise TypeError(
                "a blocking client cannot await a coroutine function; use connect_async"
            )
        thread_result: _ThreadResult[Any] = _ThreadResult(function)
        self._start_worker(thread_result)
        result: T = await thread_result.get_result(deadline)
        return result

    def _start_worker(self, thread_result: _ThreadResult[Any]) -> None:
        try:
            self._workers.start(thread_result.run)
        except RuntimeError:  # no thread can start, as in Python 3.12's exit handlers
            thread_result.run()

    async def open_stream(
        self, address: Address, settings: ConnectionSettings, deadline: float
    ) -> ByteStream:
        if address.scheme == "memory":
            from keyrail.transport.threads.memory_stream import MemoryStream

            return MemoryStream(address.host, settings.max_reply_bytes)
        try:
            sock = await connect_socket(self, address, deadline, _connect_blocking)
            try:
                configure_socket(sock, settings.tcp_options)
                if settings.tls is not None:
                    sock.settimeout(get_remaining_seconds(deadline))
                    hostname = settings.get_tls_hostname(address)
                    sock = settings.tls.wrap_socket(sock, server_hostname=hostname)
                return SocketStream(sock, is_encrypted=settings.tls is not None)
            except BaseException:
                sock.close()
                raise
        except TimeoutError:
            raise TransportError(make_timeout_error("connecting")) from None
        except (OSError, UnicodeError) as error:
            raise TransportError(make_connection_error(error, Outcome.NOT_RUN)) from None


def _run_job(job: Job) -> None:
    run_sync(job())


async def _connect_blocking(sock: socket.socket, socket_address: Any, seconds: float) -> None:
    sock.settimeout(seconds)
    sock.connect(socket_address)
