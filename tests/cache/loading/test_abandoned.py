"""Loads whose callers are cancelled, and loaders that use a thread pool."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from harness.caching import get_results
from harness.calling import wait_until


class SuspendedLoader:
    """A loader that blocks until `resume_event` is set."""

    def __init__(self):
        self.started, self.resume_event = asyncio.Event(), asyncio.Event()
        self.load_count = self.cancel_count = 0

    async def load(self, key):
        self.load_count += 1
        self.started.set()
        try:
            await self.resume_event.wait()
        except asyncio.CancelledError:
            self.cancel_count += 1
            raise
        if key == "bad":
            raise LookupError
        return "v1"

    async def start_and_cancel(self, call):
        self.started.clear()
        task = asyncio.ensure_future(call)
        await self.started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def wait_until_idle(region):
    await asyncio.to_thread(wait_until, lambda: not region.stats().in_flight)


@pytest.mark.parametrize("batch", [False, True])
async def test_background_load_stores_value_after_all_callers_are_cancelled(cache, batch):
    region, loader = cache.region("r", ttl=60, background=True), SuspendedLoader()

    async def load_many(keys):
        return dict.fromkeys(keys, await loader.load(keys))

    call = region.aget_many([1, 2], load_many) if batch else region.aget(1, loader.load)
    await loader.start_and_cancel(call)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(region.aget(1, loader.load), 0.02)
    loader.resume_event.set()
    await wait_until_idle(region)
    assert (await region.aget(1, pytest.fail), loader.load_count) == ("v1", 1)


async def test_background_load_respects_load_timeout_and_invalidation(cache):
    region = cache.region("hung", ttl=60, load_timeout=0.05, background=True)
    loader = SuspendedLoader()
    await loader.start_and_cancel(region.aget(1, loader.load))
    await wait_until_idle(region)
    assert loader.cancel_count == 1
    region = cache.region("overtaken", ttl=60, background=True)
    await loader.start_and_cancel(region.aget(1, loader.load))
    await region.ainvalidate(1)
    loader.resume_event.set()
    await wait_until_idle(region)
    assert await region.aget(1, lambda key: "v2") == "v2"


async def test_background_load_error_is_raised_or_logged_if_caller_was_cancelled(cache, caplog):
    region, loader = cache.region("r", ttl=60, background=True), SuspendedLoader()
    await loader.start_and_cancel(region.aget("bad", loader.load))
    loader.resume_event.set()
    await wait_until_idle(region)
    assert "after its caller was cancelled: LookupError" in caplog.text
    with pytest.raises(LookupError):
        await region.aget("bad", loader.load)


async def test_caller_cancelled_in_queue_starts_no_load(cache):
    region, loader = cache.region("r", ttl=60, max_loads=1, background=True), SuspendedLoader()
    await loader.start_and_cancel(region.aget(1, loader.load))
    queued_task = asyncio.create_task(region.aget(2, loader.load))
    await asyncio.to_thread(wait_until, lambda: region.stats().in_flight == 2)
    queued_task.cancel()
    await asyncio.to_thread(wait_until, lambda: region.stats().in_flight == 1)
    loader.resume_event.set()
    await wait_until_idle(region)
    assert loader.load_count == 1


async def test_load_is_cancelled_with_its_caller(cache, caplog):
    region, loader = cache.region("r", ttl=60), SuspendedLoader()
    await loader.start_and_cancel(region.aget(1, loader.load))
    assert await region.aget(1, lambda key: asyncio.current_task().get_name()) == (
        asyncio.current_task().get_name()
    )
    await region.ainvalidate(1)
    warnings = []
    for key in (1, 2, 1, 1):
        await loader.start_and_cancel(region.aget(key, loader.load))
        warnings.append(caplog.text.count("background=True"))
    assert (loader.cancel_count, warnings) == (5, [0, 0, 1, 1])


@pytest.mark.parametrize("max_loads", [1, 3])
def test_recursion_through_thread_pool_with_copied_context_does_not_deadlock(cache, max_loads):
    @cache.cached(ttl=60, max_loads=max_loads, lease=600, queue_timeout=20, name="fib")
    def compute_fibonacci(n: int) -> int:
        if n < 2:
            return n
        with ThreadPoolExecutor(2) as pool:
            calls = [
                pool.submit(contextvars.copy_context().run, compute_fibonacci, n - offset)
                for offset in (1, 2)
            ]
            return sum(get_results(calls))

    with ThreadPoolExecutor(2) as callers:
        assert list(callers.map(compute_fibonacci, [7, 6])) == [13, 8]


@pytest.mark.parametrize(
    ("inner_key", "timeout_option"), [(2, "queue_timeout"), (1, "load_timeout")]
)
def test_timeout_error_mentions_thread_pool_without_copied_context(
    cache, inner_key, timeout_option
):
    region = cache.region("r", ttl=60, max_loads=1, lease=600, **{timeout_option: 0.05})
    hint_pattern = f"{timeout_option}.*thread pool.*copy_context"
    context = contextvars.Context()  # on free-threaded Python, a new thread inherits the caller's
    with ThreadPoolExecutor(1) as pool, pytest.raises(keyrail.DeadlineExceeded, match=hint_pattern):
        region.get(1, lambda key: pool.submit(context.run, region.get, inner_key, str).result())
