"""Helpers that run one blocking test on both clients, inject interrupts and poll for conditions."""

import asyncio
import contextlib
import inspect
import itertools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import keyrail

_ASYNC_METHOD_NAMES = {
    "close": "aclose",
    "__enter__": "__aenter__",
    "__exit__": "__aexit__",
    "__next__": "__anext__",
}


class BackgroundLoop:
    """An event loop that runs on a dedicated thread."""

    def __init__(self) -> None:
        started_event = threading.Event()

        async def run_until_stopped() -> None:
            self.loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            started_event.set()
            await self._stop.wait()

        self._thread = threading.Thread(
            target=asyncio.run, args=(run_until_stopped(),), daemon=True
        )
        self._thread.start()
        started_event.wait()

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` on the loop and return its result, awaited if it is awaitable."""

        async def await_result() -> Any:
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(await_result(), self.loop).result()

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()


class SyncProxy:
    """Wraps an asyncio client, batch or subscription so that its methods block."""

    def __init__(self, target: Any, loop: BackgroundLoop) -> None:
        self.target = target
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.target, _ASYNC_METHOD_NAMES.get(name, name))
        if not callable(member):
            return self._wrap(member)
        return lambda *args, **kwargs: self._wrap(self._loop.call(member, *args, **kwargs))

    def _wrap(self, value: Any) -> Any:
        is_async = hasattr(value, "__aenter__") or hasattr(value, "__aiter__")
        is_group = type(value).__name__.endswith(("Commands", "RateLimiter", "Idempotency"))
        return SyncProxy(value, self._loop) if is_async or is_group else value

    def __enter__(self) -> Any:
        return self.__getattr__("__enter__")()

    def __exit__(self, *exc_info: object) -> Any:
        return self.__getattr__("__exit__")(*exc_info)

    def __iter__(self) -> "SyncProxy":
        return SyncProxy(self._loop.call(aiter, self.target), self._loop)

    def __next__(self) -> Any:
        try:
            return self.__getattr__("__next__")()
        except StopAsyncIteration:
            raise StopIteration from None


class Interrupted(BaseException):
    """An asynchronous exception. Like KeyboardInterrupt, it is not a subclass of Exception."""


def run_with_interrupt_at(function: Callable[[], object], point_index: int) -> bool:
    """Call `function`, and raise Interrupted at the point with index `point_index`.

    The points are those at which Python can run a signal handler: the start of a function, and the
    return of a C call. Return False if `function` finished before it reached that point.
    """
    point_counter = itertools.count()

    def raise_at_point(frame: object, event: str, _: object) -> None:
        if event in ("call", "c_return") and next(point_counter) == point_index:
            raise Interrupted

    with contextlib.suppress(Interrupted):
        sys.setprofile(raise_at_point)
        try:
            function()
        finally:
            sys.setprofile(None)
    return next(point_counter) > point_index


def get_outcome(function: Callable[[], object]) -> str:
    """Call `function`, and return "ok" or the outcome of the keyrail error that it raised."""
    try:
        function()
    except keyrail.Error as error:
        return error.outcome
    return "ok"


def wait_until(condition: Callable[[], Any], timeout: float = 10.0) -> Any:
    """Poll `condition` until its result is true and return it, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.005)
    return result
