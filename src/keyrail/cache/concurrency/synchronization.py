"""Synchronization between threads and the tasks of any event loop, and background work."""

import contextvars
import itertools
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from weakref import WeakSet

from keyrail.client import Runtime, run_sync

if TYPE_CHECKING:
    from asyncio import Task

T = TypeVar("T")

next_sequence_number = itertools.count(1).__next__
"""Returns an increasing number that orders events in this process. A clock could tie."""

_tasks: set[object] = set()  # an event loop holds its tasks weakly


class CrossThreadEvent:
    """An event that one thread or task waits for once, and that any thread can set."""

    __slots__ = ("_event", "_runtime", "wait")

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._event = runtime.create_event()
        self.wait = self._event.wait

    def wake(self) -> None:
        self._runtime.call_soon_threadsafe(self._event.set)


def is_in_event_loop() -> bool:
    # The function is missing while another thread is still importing its module.
    get_running_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return get_running_loop is not None and get_running_loop() is not None


async def run_shielded(
    coroutine: Coroutine[Any, Any, None], get_grace_seconds: Callable[[], float]
) -> None:
    """Await `coroutine` in its own task, which continues if the caller is cancelled.

    After a cancellation, the task is cancelled too when `get_grace_seconds()` seconds have elapsed.
    """
    from asyncio import CancelledError, shield

    task = start_task(coroutine)
    try:
        await shield(task)
    except CancelledError:
        timer = task.get_loop().call_later(get_grace_seconds(), task.cancel)
        task.add_done_callback(lambda _: timer.cancel())
        # Retrieves the exception, which has no other receiver.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        raise


def start_task(coroutine: Coroutine[Any, Any, T]) -> "Task[T]":
    from asyncio import Task

    task = Task(coroutine, name="keyrail-cache")  # unlike the loop's factory, this is never eager
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def run_in_background(
    function: Callable[[], Coroutine[Any, Any, None]],
    asynchronous: bool,
    on_done: Callable[[], None] = lambda: None,
) -> None:
    """Run `function` in a task or a thread. `on_done` is called even if it never started."""
    if asynchronous:
        start_task(function()).add_done_callback(lambda _: on_done())
        return

    def run_in_thread() -> None:
        try:
            run_sync(function())
        finally:
            on_done()

    context = contextvars.copy_context()
    try:
        threading.Thread(
            target=context.run, args=(run_in_thread,), name="keyrail-cache", daemon=True
        ).start()
    except RuntimeError:  # the process cannot start another thread
        run_in_thread()


class ProcessLocal(Protocol):
    def reset(self) -> None:
        """Discard all state, without acquiring a lock that another thread may have held."""


reset_after_fork: WeakSet[ProcessLocal] = WeakSet()


def _reset_instances() -> None:
    for instance in list(reset_after_fork):
        instance.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_instances)
