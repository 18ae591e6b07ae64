"""A background job that runs while there is work, and never twice at once."""

from collections.abc import Awaitable, Callable

from keyrail.transport import Runtime


class OnDemandJob:
    """Awaits `process_work` on a thread or task of `runtime` for as long as `has_work()` is true.

    A producer makes `has_work()` true and then calls `start`. The job checks `has_work()` again
    after it has released its mutex, so work that arrives while it is ending is not missed. Only the
    job acquires the mutex, so a signal handler that interrupts a producer cannot leave it held.
    """

    def __init__(
        self,
        runtime: Runtime,
        has_work: Callable[[], object],
        process_work: Callable[[], Awaitable[None]],
    ) -> None:
        self._runtime = runtime
        self._has_work = has_work
        self._process_work = process_work
        self._mutex: dict[None, object] = {}

    def start(self) -> None:
        """Start the job, unless it is running."""
        if not self._mutex:
            self._runtime.spawn(self._run)

    async def _run(self) -> None:
        token = object()
        while self._has_work() and self._mutex.setdefault(None, token) is token:
            try:
                while self._has_work():
                    await self._process_work()
            finally:
                self._mutex.clear()
