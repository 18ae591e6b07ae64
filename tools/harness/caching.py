"""Helpers that run one cache test with threads and with asyncio tasks."""

import asyncio
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from harness.calling import BackgroundLoop, wait_until

RESULT_TIMEOUT_SECONDS = 30


class FakeClock:
    def __init__(self):
        self.now = time.time()

    def __call__(self):
        return self.now


class FakeLoader:
    """A loader that records its calls and returns `value`, or raises it if it is an exception.

    It reads `value` first and then sleeps for `seconds`, so a test can change `value` mid-load.
    """

    def __init__(self, asynchronous, value, seconds):
        self.value = value
        self.seconds = seconds
        self.calls = []
        self.running = self.max_concurrency = 0
        self.load = self._load_async if asynchronous else self._load_sync
        self._next_resume_event = None
        self._resume_events = []
        self._lock = threading.Lock()

    def suspend_next_load(self) -> threading.Event:
        """Make the next load wait, after it has read `value`, until the returned event is set."""
        self._next_resume_event = threading.Event()
        self._resume_events.append(self._next_resume_event)
        return self._next_resume_event

    def wait_for_calls(self, count):
        wait_until(lambda: len(self.calls) >= count)

    def resume_loads(self):
        for resume_event in self._resume_events:
            resume_event.set()

    def _begin_load(self, key):
        with self._lock:
            value = self.value(key) if callable(self.value) else self.value
            resume_event, self._next_resume_event = self._next_resume_event, None
            self.running += 1
            self.max_concurrency = max(self.max_concurrency, self.running)
            self.calls.append(key)
        return value, resume_event

    def _finish_load(self, value):
        with self._lock:
            self.running -= 1
        if isinstance(value, BaseException):
            raise value
        return value

    def _load_sync(self, key):
        value, resume_event = self._begin_load(key)
        time.sleep(self.seconds)
        if resume_event:
            resume_event.wait()
        return self._finish_load(value)

    async def _load_async(self, key):
        value, resume_event = self._begin_load(key)
        await asyncio.sleep(self.seconds)
        while resume_event and not resume_event.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.002)
        return self._finish_load(value)


class CacheCallers:
    """Calls a blocking method in a thread or, if there is a `loop`, its async variant in a task."""

    def __init__(self, threads: ThreadPoolExecutor, loop: BackgroundLoop | None):
        self.asynchronous = loop is not None
        self._threads = threads
        self._loop = loop
        self._loaders = []

    def create_loader(self, value="v1", seconds=0.0) -> FakeLoader:
        self._loaders.append(FakeLoader(self.asynchronous, value, seconds))
        return self._loaders[-1]

    def submit_call(self, function, /, *args, **kwargs) -> Future:
        if self._loop is None:
            return self._threads.submit(function, *args, **kwargs)
        if instance := getattr(function, "__self__", None):
            function = getattr(instance, "a" + function.__name__)

        async def call_async():
            return await function(*args, **kwargs)

        return asyncio.run_coroutine_threadsafe(call_async(), self._loop.loop)

    def run(self, function, /, *args, **kwargs):
        return self.submit_call(function, *args, **kwargs).result(RESULT_TIMEOUT_SECONDS)

    def resume_loads(self):
        for loader in self._loaders:
            loader.resume_loads()


def get_results(futures):
    return [future.result(RESULT_TIMEOUT_SECONDS) for future in futures]
