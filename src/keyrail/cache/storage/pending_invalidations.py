"""Retry failed invalidations, and invalidate the previous values of failed writes.

This process treats a key in the queue as unavailable immediately. A background thread invalidates
it for the other processes as soon as the server responds. Closing the cache, or exiting the
process, waits up to `SHUTDOWN_TIMEOUT_SECONDS` for that.
"""

import atexit
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from keyrail.cache.concurrency.synchronization import CrossThreadEvent, reset_after_fork
from keyrail.cache.storage.store import CacheStore
from keyrail.client import ErrorValue, Runtime, run_sync
from keyrail.commands.base.command import Command
from keyrail.errors import ClosedError, ConfigError, Error, PolicyError, UnsupportedError

MAX_PENDING = 100_000
SHUTDOWN_TIMEOUT_SECONDS = 2.0
"""How long closing or exiting waits for pending invalidations."""

ANY_REVISION = b"\xff"

InvalidationTask = Callable[[CacheStore], Awaitable[None]]

_RETRY_DELAY_SECONDS = 0.1
_BATCH_SIZE = 1000

_active_queues: "dict[InvalidationRetryQueue, Runtime]" = {}

logger = logging.getLogger("keyrail.cache")


class PendingInvalidation(NamedTuple):
    """An invalidation that must be retried."""

    start_sequence: int
    """A sequence number from before the write that failed."""
    max_revision: bytes
    """An entry with a later revision than this is preserved."""
    build_command: Callable[[], Command[Any]] | None
    """Called for each attempt: repeating a token or an id could make older entries valid again."""
    task: InvalidationTask | None = None
    """Replaces `build_command` for an invalidation that takes several round trips."""


def is_retryable(error: BaseException) -> bool:
    """Return False if only a configuration change can resolve `error`."""
    return not isinstance(error, ConfigError | PolicyError | UnsupportedError | GeneratorExit)


class InvalidationRetryQueue:
    """The pending invalidations of one cache, and the thread that retries them."""

    def __init__(self) -> None:
        self.pending: dict[str, PendingInvalidation] = {}
        """The invalidations by key name. These keys must not be read.

        Check it before sending a read, because a retry may complete before the reply arrives.
        """
        self.reset()
        reset_after_fork.add(self)

    def reset(self) -> None:
        """Discard the pending invalidations. After a fork, the parent process retries them."""
        self.pending.clear()
        self._lock = threading.Lock()
        self._drain_events: set[CrossThreadEvent] = set()
        _active_queues.pop(self, None)

    def add(self, blocking_store: CacheStore, name: str, invalidation: PendingInvalidation) -> bool:
        """Queue an invalidation of `name`.

        Return False if the queue is full or no thread starts.
        """
        with self._lock:
            is_new_key = invalidation.task is None and name not in self.pending  # tasks are few
            if is_new_key and len(self.pending) >= MAX_PENDING:
                return False
            if self not in _active_queues:
                thread = threading.Thread(
                    target=self._retry_until_empty, args=[blocking_store], daemon=True
                )
                thread.name = "keyrail-removals"
                try:
                    thread.start()
                except RuntimeError:
                    return False
                _active_queues[self] = blocking_store.client.runtime
            if previous_invalidation := self.pending.get(name):
                max_revision_invalidation = (
                    previous_invalidation
                    if previous_invalidation.max_revision > invalidation.max_revision
                    else invalidation
                )
                invalidation = max_revision_invalidation._replace(
                    start_sequence=max(
                        previous_invalidation.start_sequence, invalidation.start_sequence
                    )
                )
            self.pending[name] = invalidation
        blocking_store.evict_local([name])
        return True

    def cancel_if_overwritten(self, name: str, start_sequence: int) -> None:
        """Cancel the invalidation of `name` if a write from `start_sequence` has superseded it."""
        with self._lock:
            invalidation = self.pending.get(name)
            if invalidation and invalidation.start_sequence <= start_sequence:
                self.pending.pop(name, None)
                self._notify_if_empty()

    async def flush(self, store: CacheStore, names: Iterable[str]) -> None:
        """Send the pending invalidations of `names` now. Raises keyrail.Error if one fails."""
        selected_invalidations = {
            name: invalidation for name in names if (invalidation := self.pending.get(name))
        }
        if not selected_invalidations:
            return
        calls = {
            name: store.prepare_call(invalidation.build_command())
            for name, invalidation in selected_invalidations.items()
            if invalidation.build_command is not None
        }
        await store.send_invalidations(list(calls.values()), calls)
        for name, call in calls.items():
            if type(call.reply) is not ErrorValue:
                self._discard_if_unchanged(name, selected_invalidations[name])
        for name, invalidation in selected_invalidations.items():
            if invalidation.task is not None:
                await invalidation.task(store)
                self._discard_if_unchanged(name, invalidation)
        for call in calls.values():
            call.result()

    def _discard_if_unchanged(self, name: str, invalidation: PendingInvalidation) -> None:
        with self._lock:
            if self.pending.get(name) is invalidation:
                self.pending.pop(name, None)
                self._notify_if_empty()

    def _notify_if_empty(self) -> None:
        if not self.pending:
            for event in list(self._drain_events):
                event.wake()

    async def drain(self, runtime: Runtime, start_time: float) -> None:
        """Wait for the queue to empty, until `SHUTDOWN_TIMEOUT_SECONDS` after `start_time`."""
        drain_events, event = self._drain_events, CrossThreadEvent(runtime)
        try:
            drain_events.add(event)
            if self.pending:
                await event.wait(start_time + SHUTDOWN_TIMEOUT_SECONDS)
        finally:
            drain_events.discard(event)
        if pending_count := len(self.pending):
            logger.error(
                "Cache keys that may keep an older value because their writes failed: %d",
                pending_count,
            )

    def _retry_until_empty(self, store: CacheStore) -> None:
        while names := self._list_pending_or_stop():
            for offset in range(0, len(names), _BATCH_SIZE):
                try:
                    run_sync(self.flush(store, names[offset : offset + _BATCH_SIZE]))
                # A borrowed client was closed while the cache is still open.
                except ClosedError:
                    self.pending.clear()
                    self._notify_if_empty()
                except Error:
                    time.sleep(_RETRY_DELAY_SECONDS)

    def _list_pending_or_stop(self) -> list[str]:
        with self._lock:
            if not (names := list(self.pending)):
                _active_queues.pop(self, None)
            return names


@atexit.register
def _drain_queues() -> None:
    start_time = time.monotonic()
    for retry_queue, runtime in list(_active_queues.items()):
        run_sync(retry_queue.drain(runtime, start_time))
