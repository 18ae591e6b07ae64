"""Threads for background jobs. An idle thread waits briefly for another job before it exits."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

Job = Callable[[], None]

_IDLE_SECONDS = 2.0


class WorkerThreads:
    def __init__(self) -> None:
        self._idle: list[SimpleQueue[Job | None]] = []
        self._is_shut_down = False

    def start(self, job: Job) -> None:
        """Run `job` on an idle thread or a new one. It never queues behind another job."""
        try:
            self._idle.pop().put(job)
        except IndexError:
            threading.Thread(
                target=self._run_worker, args=([job],), name="keyrail", daemon=True
            ).start()

    def shut_down(self) -> None:
        """Make idle threads exit now, and busy threads after their job."""
        self._is_shut_down = True
        for queue in list(self._idle):
            if self._remove_idle_worker(queue):
                queue.put(None)

    def _run_worker(self, jobs: list[Job]) -> None:
        queue: SimpleQueue[Job | None] = SimpleQueue()
        while jobs:
            jobs.pop()()  # an idle thread must not keep its last job's values alive
            self._idle.append(queue)
            jobs.extend(filter(None, [self._wait_for_job(queue)]))

    def _wait_for_job(self, queue: SimpleQueue[Job | None]) -> Job | None:
        try:
            return queue.get(timeout=0 if self._is_shut_down else _IDLE_SECONDS)
        except Empty:
            return None if self._remove_idle_worker(queue) else queue.get()

    def _remove_idle_worker(self, queue: SimpleQueue[Job | None]) -> bool:
        """Remove `queue` from the idle list. Return False if a job is about to be put in it."""
        try:
            self._idle.remove(queue)
        except ValueError:  # another thread has just claimed it
            return False
        return True
