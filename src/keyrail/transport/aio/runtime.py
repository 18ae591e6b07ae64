"""The `Runtime` for one asyncio event loop."""

import asyncio
import inspect
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakSet

from keyrail.errors import Outcome
from keyrail.transport.aio.confirmed_writes import ConfirmedWriteMultiplexer
from keyrail.transport.aio.event import LoopEvent
from keyrail.transport.aio.multiplexer import Multiplexer
from keyrail.transport.aio.socket_stream import AsyncSocketStream
from keyrail.transport.aio.stream import LoopStream
from keyrail.transport.confirmation import WriteConfirmer
from keyrail.transport.connection.connect import connect_socket
from keyrail.transport.connection.connection import Connector
from keyrail.transport.connection.sockets import configure_socket
from keyrail.transport.error_value import TransportError, make_connection_error, make_timeout_error
from keyrail.transport.runtime import ByteStream, Executor, Job, OneShotEvent
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.url import Address

T = TypeVar("T")


class AsyncioRuntime:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._streams: WeakSet[LoopStream] = WeakSet()
        self._shutdown_hook: AsyncGenerator[None, None] | None = None
        self._background_tasks: set[asyncio.Task[None]] = set()

    @property
    def is_running(self) -> bool:
        return self._loop.is_running()

    @property
    def is_closed(self) -> bool:
        return self._loop.is_closed()

    def create_event(self) -> OneShotEvent:
        return LoopEvent(self._loop)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def call_soon_threadsafe(self, callback: Callable[[], None]) -> None:
        try:
            self._loop.call_soon_threadsafe(callback)
        except RuntimeError:  # the loop has closed
            pass

    def create_shared_executor(
        self, connect: Connector, size: int, settings: ConnectionSettings
    ) -> Executor:
        if settings.target.addresses[0].scheme == "memory":
            from keyrail.transport.aio.memory_stream import MemoryMultiplexer

            return MemoryMultiplexer(self._loop, connect, settings)
        return Multiplexer(self._loop, connect, settings)

    def create_confirmed_executor(
        self, connect: Connector, size: int, settings: ConnectionSettings, confirmer: WriteConfirmer
    ) -> Executor:
        return ConfirmedWriteMultiplexer(self._loop, connect, settings, confirmer)

    async def gather(self, jobs: Sequence[Job]) -> None:
        await asyncio.gather(*[job() for job in jobs])

    def spawn(self, job: Job) -> None:
        task = self._loop.create_task(job(), name="keyrail")
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    def cancel_background_tasks(self) -> None:
        for task in self._background_tasks:
            task.cancel()

    async def run_in_thread(self, function: Callable[[], T | Awaitable[T]], deadline: float) -> T:
        async with asyncio.timeout(deadline - monotonic()):
            result = await asyncio.to_thread(function)
            return await result if inspect.isawaitable(result) else result

    async def open_stream(
        self, address: Address, settings: ConnectionSettings, deadline: float
    ) -> ByteStream:
        if self._shutdown_hook is None:
            self._shutdown_hook = _close_at_shutdown(self._streams)
            await anext(self._shutdown_hook)
        try:
            async with asyncio.timeout(deadline - monotonic()):
                stream = await self._connect(address, settings, deadline)
        except TimeoutError:
            raise TransportError(make_timeout_error("connecting")) from None
        except (OSError, UnicodeError, RuntimeError) as error:  # the resolver may get no thread
            raise TransportError(make_connection_error(error, Outcome.NOT_RUN)) from None
        self._streams.add(stream)
        return stream

    async def _connect(
        self, address: Address, settings: ConnectionSettings, deadline: float
    ) -> LoopStream:
        if address.scheme == "memory":
            from keyrail.transport.aio.memory_stream import AsyncMemoryStream

            return AsyncMemoryStream(self._loop, address.host, settings.max_reply_bytes)
        # Not the loop's own "happy eyeballs", which leaves a socket open when it is cancelled.
        sock = await connect_socket(self, address, deadline, self._connect_socket)
        try:
            configure_socket(sock, settings.tcp_options)
        except BaseException:
            sock.close()
            raise
        protocol = partial(AsyncSocketStream, self._loop)
        if address.scheme == "unix":
            return (await self._loop.create_unix_connection(protocol, sock=sock))[1]
        tls, name = settings.tls, settings.get_tls_hostname(address) if settings.tls else None
        connect_awaitable = self._loop.create_connection(
            protocol, sock=sock, ssl=tls, server_hostname=name
        )
        return (await connect_awaitable)[1]

    async def _connect_socket(
        self, sock: socket.socket, socket_address: Any, seconds: float
    ) -> None:
        sock.setblocking(False)
        async with asyncio.timeout(seconds):
            await self._loop.sock_connect(sock, socket_address)


async def _close_at_shutdown(streams: WeakSet[LoopStream]) -> AsyncGenerator[None, None]:
    """Close `streams` when the loop finalizes its generators, asyncio's only shutdown hook."""
    try:
        yield
    finally:
        for stream in list(streams):
            stream.close()
