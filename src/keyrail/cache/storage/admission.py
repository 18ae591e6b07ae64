"""Queue a cache's threads ahead of the connection pool, before their timeouts start.

The cache's timeout is short because it measures the server. If it also covered the wait for a
pooled connection, a burst of threads or greenlets would time out on a healthy server and call
their loaders. So only as many callers as the pool has connections are admitted at once.

The first `capacity` keys of a dict are the admitted callers. Joining and leaving are single dict
operations, so no lock can be left held by a signal handler or a fork.
"""

from time import monotonic

from keyrail.cache.concurrency.synchronization import reset_after_fork
from keyrail.client import ErrorValue, Limits, OneShotEvent, Runtime, list_first_items
from keyrail.errors import DeadlineExceeded, Outcome, Overloaded

MAX_WAIT_SECONDS = 30.0

QUEUE_FULL = ErrorValue(
    Overloaded,
    Outcome.NOT_RUN,
    "the queue of cache calls for a connection exceeds Limits.max_waiting",
)
QUEUE_TIMEOUT = ErrorValue(
    DeadlineExceeded,
    Outcome.NOT_RUN,
    f"a cache call waited {MAX_WAIT_SECONDS:g} seconds for one of Limits.regular connections",
)


class AdmissionQueue:
    """A FIFO semaphore. Add a unique key to `callers`, await `wait`, and always call `release`."""

    def __init__(self, limits: Limits) -> None:
        self.capacity = limits.regular
        self.callers: dict[object, OneShotEvent | None] = {}
        self._max_callers = limits.regular + limits.max_waiting
        reset_after_fork.add(self)

    def reset(self) -> None:
        self.callers.clear()

    async def wait(self, caller: object, runtime: Runtime) -> ErrorValue | None:
        """Return None once `caller` is admitted, or an error if the queue is full or times out."""
        if len(self.callers) <= self.capacity:
            return None
        if len(self.callers) > self._max_callers:
            return QUEUE_FULL
        event = self.callers[caller] = runtime.create_event()
        if caller in self._list_admitted_callers() or await event.wait(
            monotonic() + MAX_WAIT_SECONDS
        ):
            return None
        return QUEUE_TIMEOUT

    def release(self, caller: object) -> None:
        callers = self.callers
        callers.pop(caller, None)
        if len(callers) >= self.capacity:
            for admitted_caller in self._list_admitted_callers():
                if (event := callers.get(admitted_caller)) is not None:
                    event.set()

    def _list_admitted_callers(self) -> list[object]:
        return list_first_items(self.callers, self.capacity)
