"""The interfaces through which shared code waits and performs I/O.

That code is written once, as coroutines. Under asyncio they are awaited. The thread runtime blocks
instead of suspending, so `run_sync` runs a coroutine to completion in a single step, with no event
loop. Deadlines are `time.monotonic()` values.
"""

from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Generator,
    Sequence,
)
from itertools import chain, islice
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeVar

from keyrail.transport.call import Call
from keyrail.transport.confirmation import WriteConfirmer
from keyrail.transport.settings import MAX_TIMEOUT_SECONDS, ConnectionSettings
from keyrail.transport.url import Address

T = TypeVar("T")
Job = Callable[[], Coroutine[Any, Any, None]]

_MAX_COPIED_ITEMS = 1024  # a longer queue consists of tasks or greenlets, on one thread


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of `coroutine`, which must wait only through the thread runtime."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    coroutine.close()
    raise RuntimeError("a blocking client cannot await; use connect_async")


def iterate_sync(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Iterate over an asynchronous generator that waits only through the thread runtime."""
    try:
        while True:
            yield run_sync(items.asend(None))
    except StopAsyncIteration:
        return
    finally:
        run_sync(items.aclose())


def get_wait_seconds(deadline: float) -> float:
    """Return the timeout for one system call that waits until `deadline`, which may be `inf`."""
    seconds = deadline - monotonic()
    return 0.0 if seconds < 0 else MAX_TIMEOUT_SECONDS if seconds > MAX_TIMEOUT_SECONDS else seconds


def list_first_items(items: Collection[T], count: int) -> list[T]:
    """Return the first `count` of `items`, a dict or its view, which other threads may change."""
    if len(items) <= _MAX_COPIED_ITEMS:
        return list(items)[:count]  # the copy is atomic, even without the GIL
    # `chain` starts on the dict only inside `list`, where the GIL excludes other threads.
    return list(islice(chain(items), count))


class ExecutorUsage(NamedTuple):
    """Connection counts of one executor."""

    limit: int
    used: int
    idle: int
    waiting: int
    """The number of callers that are queued for a connection."""


class OneShotEvent(Protocol):
    """An event that is set once, for one waiter."""

    def set(self) -> None: ...

    async def wait(self, deadline: float) -> bool:
        """Return whether the event was set before `deadline`, which may be `math.inf`."""


class ByteStream(Protocol):
    """A byte stream to one server. Its methods raise TransportError on failure."""

    is_sole_caller: bool
    """A hint that no other call is in progress, so that spinning for the reply delays nobody."""

    @property
    def unsent_bytes(self) -> int:
        """How many bytes at the end of the written data have certainly not been sent."""

    def write(self, data: bytes, deadline: float) -> None:
        """Start sending `data`. Bytes that exceed the socket buffer are sent during `read`."""

    async def read(self, deadline: float) -> bytes:
        """Return the next received bytes, or b"" if none arrive by `deadline`."""

    def enable_wake(self) -> None:
        """Allocate what `wake` needs."""

    def wake(self) -> None:
        """Make the current or next `read` that has no data return b"". The stream stays open."""

    def is_closed_or_readable(self) -> bool:
        """Return whether an idle stream was closed or has unexpected data."""

    def interrupt(self) -> None:
        """End a `read` that another caller is waiting in."""

    def close(self) -> None: ...


class Executor(Protocol):
    """Runs calls on one server with bounded resources: a connection pool or a multiplexer."""

    idle_waiters: "WaiterSet"
    """Notified after `close`, whenever `is_busy` may have become false."""

    @property
    def is_busy(self) -> bool: ...

    def exchange(self, calls: Sequence[Call[Any]], deadline: float) -> Awaitable[None]:
        """Send `calls` in order on one connection, and set the `reply` of each."""

    def get_usage(self) -> ExecutorUsage: ...

    def recycle_connections(self) -> None:
        """Make later calls use new connections."""

    def disconnect_all(self) -> None:
        """Close every connection, with the same effect on calls as if the server had."""

    def close(self) -> None:
        """Reject new and queued calls. Calls in flight may finish."""

    def abort(self) -> None:
        """Fail the calls in flight."""


class Runtime(Protocol):
    """The concurrency primitives of threads, or of one event loop."""

    def create_event(self) -> OneShotEvent: ...

    async def sleep(self, seconds: float) -> None: ...

    async def run_in_thread(self, function: Callable[[], T | Awaitable[T]], deadline: float) -> T:
        """Call `function`, which may block. Raises TimeoutError at `deadline`."""

    async def open_stream(
        self, address: Address, settings: ConnectionSettings, deadline: float
    ) -> ByteStream: ...

    def create_shared_executor(
        self, connect: Callable[[float], Awaitable[Any]], size: int, settings: ConnectionSettings
    ) -> Executor:
        """Return an executor for calls that leave no state on their connection."""

    def create_confirmed_executor(
        self,
        connect: Callable[[float], Awaitable[Any]],
        size: int,
        settings: ConnectionSettings,
        confirmer: WriteConfirmer,
    ) -> Executor:
        """Return an executor for writes that `confirmer` must confirm."""

    async def gather(self, jobs: Sequence[Job]) -> None:
        """Run `jobs` concurrently, and wait for all of them."""

    def spawn(self, job: Job) -> None:
        """Run `job` in the background, unaffected by the caller's cancellation."""

    def cancel_background_tasks(self) -> None:
        """Stop background jobs, after their connections have been closed."""

    def call_soon_threadsafe(self, callback: Callable[[], None]) -> None:
        """Run `callback` where this runtime's connections may be used. Safe from any thread."""

    @property
    def is_running(self) -> bool: ...

    @property
    def is_closed(self) -> bool:
        """Whether the runtime can never run again."""


class WaiterSet:
    """Callers that wait for a condition. Unlike a `OneShotEvent`, it can be notified repeatedly."""

    def __init__(self) -> None:
        self._events: dict[OneShotEvent, None] = {}

    async def wait(self, runtime: Runtime, is_done: Callable[[], object], deadline: float) -> None:
        """Wait for `notify_all` or `deadline`, unless `is_done()` is already true.

        The caller is registered before `is_done` is called, so no notification can be missed.
        """
        event = runtime.create_event()
        try:
            self._events[event] = None
            if not is_done():
                await event.wait(deadline)
        finally:
            self._events.pop(event, None)

    def notify_all(self) -> None:
        """Wake every waiter. Under asyncio, call it on the waiters' event loop."""
        for event in list(self._events):
            event.set()
