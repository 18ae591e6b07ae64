"""Limits on concurrent loads: the bulkhead, and behavior while the server is unavailable."""

import asyncio
import itertools
import time

import pytest

import keyrail
from harness import servers
from harness.caching import get_results
from harness.calling import run_with_interrupt_at, wait_until
from harness.proxies.fault_proxy import drop_data
from keyrail.cache import Reason, Status, WriteResult, WriteStatus
from keyrail.cache.storage import breaker


@pytest.fixture(autouse=True)
def short_breaker_delay(monkeypatch):
    monkeypatch.setattr(breaker, "RETRY_DELAY_SECONDS", 0.3)


@pytest.mark.parametrize("fault", ["refuse_connections", "drop_traffic"])
def test_outage_with_500_callers_respects_max_loads(open_cache, proxy, callers, fault):
    region = open_cache(proxy.url, timeout=0.2).region("r", ttl=60, max_loads=32)
    loader = callers.create_loader(str, seconds=0.02)
    getattr(proxy, fault)()
    calls = [callers.submit_call(region.get, key, loader.load) for key in range(500)]
    assert get_results(calls) == list(map(str, range(500)))
    assert 1 < loader.max_concurrency <= 32


def test_breaker_opens_after_timeouts_and_closes_when_server_recovers(
    open_cache, proxy, callers, caplog, monkeypatch
):
    region, loader = open_cache(proxy.url, timeout=0.1).region("r", ttl=60), callers.create_loader()
    monkeypatch.setattr(breaker, "RETRY_DELAY_SECONDS", 600)
    proxy.drop_traffic()
    statuses = {callers.run(region.fetch, key, loader.load).status for key in range(100)}
    assert (statuses, len(loader.calls)) == ({Status.UNAVAILABLE}, 100)
    assert proxy.accepted_count <= breaker.FAILURES_TO_OPEN
    assert caplog.text.count("bypassed") == 1
    assert callers.run(region.put, 1, "v") == WriteResult(WriteStatus.NO, Reason.UNAVAILABLE)
    monkeypatch.setattr(breaker, "RETRY_DELAY_SECONDS", 0.05)
    assert isinstance(
        callers.submit_call(region.invalidate, 1).exception(30), keyrail.DeadlineExceeded
    )
    proxy.restore_traffic()
    proxy.close_connections()
    wait_until(lambda: callers.run(region.fetch, 1, loader.load).status is Status.FRESH)


async def test_burst_of_tasks_extends_timeout(open_cache, redis_url, monkeypatch):
    cache, timeouts = open_cache(redis_url, timeout=10), []
    region, router = cache.region("r", ttl=60), cache._core.async_store.client.router
    await region.aput(1, "cached")
    call = router.send_call
    monkeypatch.setattr(router, "send_call", lambda *args: timeouts.append(args[1]) or call(*args))
    assert set(await asyncio.gather(*(region.aget(1, str) for _ in range(2500)))) == {"cached"}
    await region.aget(1, str)
    assert (timeouts[0], timeouts[-2], timeouts[-1]) == (10, 30, 10)


def test_failed_key_region_and_tag_invalidations_raise(open_cache, callers):
    cache = open_cache(f"redis://{servers.HOST}:{servers.find_free_port()}", timeout=0.02)
    region = cache.region("r", ttl=60)
    for call in [(region.invalidate, 1), (region.clear,), (cache.invalidate_tag, "t")] * 2:
        assert callers.submit_call(*call).exception(30).outcome == "not_run"


def test_put_with_lost_reply_has_unknown_status(open_cache, proxy, callers):
    region = open_cache(proxy.url).region("r", ttl=60)
    assert callers.run(region.put, 1, "v1")
    proxy.on_reply = lambda data: None if b":1\r\n" in data else data
    assert callers.run(region.put, 1, "v2") == WriteResult(WriteStatus.UNKNOWN, Reason.UNAVAILABLE)


def test_caller_does_not_share_earlier_load_during_outage(open_cache, proxy, callers):
    region = open_cache(proxy.url, timeout=0.05).region("r", ttl=60)
    loader = callers.create_loader()
    proxy.on_request = drop_data
    resume_event = loader.suspend_next_load()
    first_call = callers.submit_call(region.get, 1, loader.load)
    loader.wait_for_calls(1)
    loader.value = "v2"
    later_calls = [callers.submit_call(region.get, 1, loader.load) for _ in range(20)]
    [load] = region._state.single_flight.active_loads.values()
    wait_until(lambda: len(load.waiters) == 20)
    loader.seconds = 0.3
    resume_event.set()
    assert get_results([first_call, *later_calls]) == ["v1"] + ["v2"] * 20
    assert loader.max_concurrency == 1


def test_loaded_value_is_returned_when_server_refuses_writes(
    cache, callers, redis_py_client, caplog
):
    region, loader = cache.region("r", ttl=60), callers.create_loader()
    redis_py_client.config_set("maxmemory", 1)
    try:
        fetch_result = callers.run(region.fetch, 1, loader.load)
    finally:
        redis_py_client.config_set("maxmemory", 0)
    assert (fetch_result.value, fetch_result.write.reason) == ("v1", Reason.REFUSED)
    assert "OOM" in caplog.text


def test_acl_user_without_scripting_acquires_no_lease(
    open_cache, real_redis, redis_py_client, caplog
):
    redis_py_client.execute_command("ACL SETUSER plain on >pw ~* +@all -@scripting")
    region = open_cache(real_redis.url.replace("//", "//plain:pw@")).region("r", ttl=60)
    assert [region.fetch(key, str).write.reason for key in (1, 2)] == [Reason.REFUSED] * 2
    assert (redis_py_client.keys(), "NOPERM" in caplog.text) == ([], True)
    redis_py_client.acl_deluser("plain")


@pytest.mark.parametrize(
    ("limits", "shared_key", "error"),
    [
        ({"max_loads": 1, "max_queue": 1}, None, keyrail.Overloaded),
        ({"max_flights": 2}, None, keyrail.Overloaded),
        ({"max_waiters": 1}, 0, keyrail.Overloaded),
        ({"max_loads": 1, "queue_timeout": 0.02}, None, keyrail.DeadlineExceeded),
        ({"load_timeout": 0.02}, 0, keyrail.DeadlineExceeded),
    ],
    ids=str,
)
def test_exceeding_queue_limit_or_timeout_raises(cache, callers, limits, shared_key, error):
    region, loader = cache.region("r", ttl=60, lease=600, **limits), callers.create_loader()
    resume_event = loader.suspend_next_load()
    first_call = callers.submit_call(region.get, 0, loader.load)
    loader.wait_for_calls(1)
    loader.suspend_next_load()
    keys = [1, 2] if shared_key is None else [0, 0]
    other_calls = [callers.submit_call(region.get, key, loader.load) for key in keys]
    rejected_call = wait_until(lambda: next((call for call in other_calls if call.done()), None))
    assert isinstance(rejected_call.exception(), error)
    assert list(limits)[-1] in str(rejected_call.exception())
    loader.resume_loads()
    resume_event.set()
    assert get_results([first_call]) == ["v1"]
    wait_until(lambda: region.stats().in_flight == 0)
    assert region.stats().rejected >= 1


def test_recursion_does_not_deadlock_on_the_bulkhead(cache, callers):
    options = {"ttl": 60, "max_loads": 1, "lease": 600, "name": "fib"}
    if callers.asynchronous:

        @cache.cached(**options)
        async def compute_fibonacci(n: int) -> int:
            return (
                n
                if n < 2
                else sum(await asyncio.gather(compute_fibonacci(n - 1), compute_fibonacci(n - 2)))
            )
    else:

        @cache.cached(**options)
        def compute_fibonacci(n: int) -> int:
            return n if n < 2 else compute_fibonacci(n - 1) + compute_fibonacci(n - 2)

    assert get_results([callers.submit_call(compute_fibonacci, n) for n in (20, 19, 18, 10)]) == [
        6765,
        4181,
        2584,
        55,
    ]
    assert compute_fibonacci.stats().loads == 21


def test_recursion_depth_can_exceed_max_loads(cache, callers):
    region = cache.region("depth", int, ttl=60)

    def load_blocking(n):
        return n and 1 + region.get(n - 1, load_blocking)

    async def load_async(n):
        return n and 1 + await region.aget(n - 1, load_async)

    assert callers.run(region.get, 80, load_async if callers.asynchronous else load_blocking) == 80


def test_mutually_recursive_regions_do_not_deadlock(cache, callers):
    regions = [cache.region(name, ttl=60, max_loads=1, lease=600) for name in "ab"]

    def load_blocking(key):
        region_index, depth = key
        time.sleep(0.02)
        return depth and 1 + regions[1 - region_index].get(
            (1 - region_index, depth - 1), load_blocking
        )

    async def load_async(key):
        region_index, depth = key
        await asyncio.sleep(0.02)
        return depth and 1 + await regions[1 - region_index].aget(
            (1 - region_index, depth - 1), load_async
        )

    load = load_async if callers.asynchronous else load_blocking
    keys = [(region_index, depth) for depth in (3, 2, 1) for region_index in (0, 1)]
    calls = [callers.submit_call(regions[key[0]].get, key, load) for key in keys]
    assert get_results(calls) == [depth for _, depth in keys]


def test_nested_region_enforces_its_own_max_loads(cache, callers):
    outer_region, inner_region = (
        cache.region("outer", ttl=60),
        cache.region("inner", ttl=60, max_loads=2),
    )
    loader = callers.create_loader(seconds=0.01)
    get_inner_value = inner_region.aget if callers.asynchronous else inner_region.get
    calls = [
        callers.submit_call(outer_region.get, n, lambda key: get_inner_value(key, loader.load))
        for n in range(20)
    ]
    assert get_results(calls) == ["v1"] * 20
    assert loader.max_concurrency <= 2


def test_redefined_region_shares_limits_and_counters(cache):
    for _ in range(3):
        cache.region("r", int, ttl=60).get(1, int)
    stats = cache.stats()["r"]
    assert (stats.misses, stats.hits, stats.loads) == (1, 2, 1)


async def test_nested_calls_run_concurrently_within_max_loads(cache):
    running_calls, concurrency_samples = set(), []

    @cache.cached(ttl=60, max_loads=4, name="tree")
    async def count_leaves(n):
        if n == 0:
            return sum(await asyncio.gather(*map(count_leaves, [*range(1, 41)] * 2)))
        running_calls.add(n)
        concurrency_samples.append(len(running_calls))
        await asyncio.sleep(0.01)
        running_calls.remove(n)
        return 1

    assert (await count_leaves(0), count_leaves.stats().loads) == (80, 41)
    assert 1 < max(concurrency_samples) <= 4


@pytest.mark.parametrize("max_loads", [1, 3])
async def test_nested_calls_with_shared_dependencies_do_not_deadlock(cache, max_loads):
    @cache.cached(ttl=60, max_loads=max_loads, tags=["t:{n}"])
    async def compute_fibonacci(n):
        return (
            n
            if n < 2
            else sum(await asyncio.gather(compute_fibonacci(n - 1), compute_fibonacci(n - 2)))
        )

    assert await asyncio.gather(*map(compute_fibonacci, [10, 30, 20])) == [55, 832040, 6765]
    assert compute_fibonacci.stats().loads < 62


@pytest.mark.parametrize("scope", ["key", "tag", "region", "cache"])
def test_invalidation_succeeds_at_maxmemory(cache, redis_py_client, scope):
    region = cache.region("r", ttl=60, tags=["t"])
    region.put(1, "old")
    invalidations = {"key": lambda: region.invalidate(1), "tag": lambda: cache.invalidate_tag("t")}
    redis_py_client.config_set("maxmemory", 1)
    try:
        assert (invalidations | {"region": region.clear, "cache": cache.clear})[scope]()
        assert region.get(1, lambda key: "new") == "new"
    finally:
        redis_py_client.config_set("maxmemory", 0)


@pytest.mark.filterwarnings(
    "ignore:coroutine .* was never awaited", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("background", [False, True])
def test_exception_from_signal_handler_leaves_no_load_in_flight(cache, clock, background):
    region = cache.region("r", ttl=1, stale=9000, max_loads=1, background=background)
    for interrupt_index in itertools.count():
        region.get(interrupt_index, int)  # needs the only slot of max_loads
        clock.now += 2
        if not run_with_interrupt_at(
            lambda key=interrupt_index: region.get(key, int), interrupt_index
        ):
            break
        wait_until(lambda: not region.stats().in_flight)
    assert interrupt_index > 50


@pytest.mark.parametrize("joins_in_flight_load", [False, True])
async def test_cycle_that_forms_during_wait_does_not_deadlock(cache, joins_in_flight_load):
    """The cycle forms late: `a` is already waiting for `b` when the loader of `b` calls `a`."""
    region_a, region_b = (
        cache.region(name, ttl=60, max_loads=1, queue_timeout=10) for name in "ab"
    )
    entered_event = asyncio.Event()

    async def load_from_a(key):
        entered_event.set()
        await asyncio.to_thread(
            wait_until, lambda: region_a.stats().loads and region_b.stats().in_flight == 2
        )
        await asyncio.sleep(0.01)
        return await region_a.aget(1, str)

    calls = [asyncio.ensure_future(region_b.aget(2, load_from_a))]
    await entered_event.wait()
    if joins_in_flight_load:
        calls.append(asyncio.ensure_future(region_b.aget(1, str)))
    calls.append(region_a.aget(1, lambda key: region_b.aget(key, str)))
    assert set(await asyncio.gather(*calls)) == {"1"}


def test_failed_put_invalidates_previous_value(open_cache, proxy, second_cache, callers):
    local_region = open_cache(proxy.url, timeout=0.05).region("r", ttl=60)
    remote_region = second_cache.region("r", ttl=60)
    remote_region.put(1, "old")
    proxy.refuse_connections()
    assert not callers.run(local_region.put, 1, "new")
    proxy.listen()
    assert callers.run(local_region.get, 1, lambda key: "new") == "new"
    wait_until(lambda: remote_region.get(1, lambda key: "new") == "new")


def test_put_refused_at_maxmemory_removes_previous_value(cache, second_cache, redis_py_client):
    local_region, remote_region = (
        process_cache.region("r", ttl=60) for process_cache in (cache, second_cache)
    )
    local_region.put(1, "old")
    redis_py_client.config_set("maxmemory", 1)
    try:
        assert local_region.put(1, "new").reason is Reason.REFUSED
        assert remote_region.get(1, lambda key: "new") == "new"
    finally:
        redis_py_client.config_set("maxmemory", 0)
