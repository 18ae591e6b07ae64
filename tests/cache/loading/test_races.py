"""Concurrent callers share one load, and a slow load never undoes an invalidation."""

import asyncio
import json
import os
import random
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

import keyrail
from harness.caching import get_results
from harness.calling import wait_until
from keyrail.cache import Reason, Status
from keyrail.cache.keys.builder import EntryKeys
from keyrail.cache.region_state import RegionState

INVALIDATIONS = {
    "key": lambda cache, region: (region.invalidate, 1),
    "tag": lambda cache, region: (cache.invalidate_tag, "user:1"),
    "region": lambda cache, region: (region.clear,),
    "cache": lambda cache, region: (cache.clear,),
    "put": lambda cache, region: (region.put, 1, "v2"),
}


def create_region(cache, **options):
    return cache.region("users", str, **{"ttl": 60, "tags": ["user:{id}"], "lease": 600} | options)


def count_waiters(region):
    return sum(
        len(load_value.waiters)
        for load_value in list(region._state.single_flight.active_loads.values())
    )


def test_callers_share_one_load_and_invalidation_reloads_on_every_server_type(
    open_cache, url, callers
):
    cache, loader = open_cache(url), callers.create_loader(seconds=0.02)
    region = create_region(cache)
    calls = [callers.submit_call(region.get, 1, loader.load) for _ in range(20)]
    assert (get_results(calls), len(loader.calls)) == (["v1"] * 20, 1)
    loader.seconds = 0
    for scope in INVALIDATIONS:
        loader.value = "v2" if scope == "put" else scope
        assert callers.run(*INVALIDATIONS[scope](cache, region))
        assert callers.run(region.get, 1, loader.load) == loader.value
        assert callers.run(region.fetch, 1, loader.load).status is Status.FRESH


@pytest.mark.parametrize("scope", INVALIDATIONS)
@pytest.mark.parametrize("reader", ["same process", "another"])
def test_slow_load_does_not_undo_invalidation(cache, second_cache, callers, scope, reader):
    local_region = create_region(cache)
    remote_region = create_region(second_cache)
    loader = callers.create_loader()
    resume_event = loader.suspend_next_load()
    slow_call = callers.submit_call(local_region.get, 1, loader.load)
    loader.wait_for_calls(1)
    loader.value = "v2"
    callers.run(*INVALIDATIONS[scope](second_cache, remote_region))
    assert (
        callers.run((remote_region if reader == "another" else local_region).get, 1, loader.load)
        == "v2"
    )
    resume_event.set()
    assert get_results([slow_call]) == ["v1"]
    loader.value = "not loaded again"
    assert [
        callers.run(region.get, 1, loader.load) for region in (local_region, remote_region)
    ] == ["v2", "v2"]


@pytest.mark.parametrize("scope", INVALIDATIONS)
def test_superseded_load_is_not_stored(cache, second_cache, callers, scope):
    local_region, loader = create_region(cache), callers.create_loader()
    resume_event = loader.suspend_next_load()
    slow_call = callers.submit_call(local_region.get, 1, loader.load)
    loader.wait_for_calls(1)
    loader.value = "v2"
    callers.run(*INVALIDATIONS[scope](second_cache, create_region(second_cache)))
    resume_event.set()
    get_results([slow_call])
    assert callers.run(local_region.get, 1, loader.load) == "v2"


def test_callers_that_read_the_lease_share_its_load(cache, callers):
    region, loader = create_region(cache), callers.create_loader()
    resume_event = loader.suspend_next_load()
    first_call = callers.submit_call(region.get, 1, loader.load)
    loader.wait_for_calls(1)
    other_calls = [callers.submit_call(region.get, 1, loader.load) for _ in range(30)]
    wait_until(lambda: count_waiters(region) == 30)
    resume_event.set()
    assert get_results([first_call, *other_calls]) == ["v1"] * 31
    stats = region.stats()
    assert (stats.loads, stats.shared, stats.writes, stats.in_flight) == (1, 30, 1, 0)


def test_loader_error_propagates_to_all_waiters_and_is_not_cached(cache, callers, redis_py_client):
    region, loader = create_region(cache), callers.create_loader(KeyError("gone"))
    resume_event = loader.suspend_next_load()
    calls = [callers.submit_call(region.get, 1, loader.load) for _ in range(20)]
    wait_until(lambda: count_waiters(region) == 19)
    resume_event.set()
    assert [repr(call.exception(30)) for call in calls] == [repr(loader.value)] * 20
    assert (len(loader.calls), region.stats().in_flight) == (1, 0)
    wait_until(lambda: len(redis_py_client.keys()) == 2)  # the two tokens: the lease is gone
    loader.value = "v1"
    assert callers.run(region.get, 1, loader.load) == "v1"


@pytest.mark.parametrize("waiter", ["same process", "another"])
def test_waiter_takes_over_lease_of_stalled_loader(cache, second_cache, callers, waiter):
    local_region, loader = create_region(cache, lease=0.1), callers.create_loader()
    resume_event = loader.suspend_next_load()
    stalled_call = callers.submit_call(local_region.fetch, 1, loader.load)
    loader.wait_for_calls(1)
    loader.value = "v2"
    remote_region = create_region(second_cache, lease=0.1) if waiter == "another" else local_region
    assert (
        callers.run(remote_region.get, 1, loader.load) == "v2"
    )  # the cache's clock does not advance
    resume_event.set()
    assert stalled_call.result(30).write.reason is Reason.SUPERSEDED
    assert (callers.run(local_region.get, 1, loader.load), len(loader.calls)) == ("v2", 2)


def test_expired_lease_is_taken_over_with_doubled_duration(
    cache, second_cache, open_cache, redis_url, callers, clock
):
    loader, third_cache = callers.create_loader(), open_cache(redis_url, clock=clock)
    for load_count, process_cache in enumerate([cache, second_cache], start=1):
        loader.suspend_next_load()
        callers.submit_call(create_region(process_cache).get, 1, loader.load)
        loader.wait_for_calls(load_count)
        clock.now += 601
    with pytest.raises(keyrail.DeadlineExceeded, match="load_timeout"):
        callers.run(create_region(third_cache, load_timeout=0.05).get, 1, loader.load)
    clock.now += 600
    assert callers.run(create_region(third_cache).get, 1, loader.load) == "v1"


async def test_cancelling_leader_does_not_cancel_199_waiters(cache):
    loads = []

    @cache.cached(ttl=60, lease=600, name="slow")
    async def load_slowly(id: int) -> int:
        loads.append(asyncio.current_task())
        await asyncio.sleep(600 if len(loads) == 1 else 0.01)
        return id

    tasks = [asyncio.create_task(load_slowly(7)) for _ in range(200)]
    await asyncio.to_thread(wait_until, lambda: loads)
    loads[0].cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert outcomes.count(7) == 199
    assert loads[0].cancelled()
    assert (len(loads), load_slowly.stats().in_flight) == (2, 0)


@pytest.mark.parametrize("iteration_count", range(0, 24, 2))
async def test_cancellation_at_any_step_releases_slot_and_lease(open_cache, url, iteration_count):
    region = create_region(open_cache(url), max_loads=1)

    async def load_value(key):
        await asyncio.sleep(0)
        return "v1"

    await region.aget(0, load_value)
    task = asyncio.create_task(region.aget(1, load_value))
    for _ in range(iteration_count):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert (region.stats().in_flight, region._state.bulkhead.active_slots) == (0, set())
    assert await asyncio.wait_for(region.aget(1, load_value), 30) == "v1"


def test_keyboard_interrupt_in_loader_releases_lease(cache, second_cache):
    def raise_interrupt(key):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_region(cache).get(1, raise_interrupt)
    assert create_region(second_cache).get(1, lambda key: "v1") == "v1"


def test_threads_and_multiple_event_loops_share_one_load(cache):
    region, resume_event, calls, values = create_region(cache), threading.Event(), [], []

    def load_value(key):
        calls.append(key)
        resume_event.wait()
        return "v1"

    def get_blocking():
        values.append(region.get(1, load_value))

    def get_async():
        values.append(asyncio.run(region.aget(1, load_value)))

    threads = [threading.Thread(target=target) for target in [get_blocking, get_async] * 3]
    for thread in threads:
        thread.start()
    wait_until(lambda: count_waiters(region) == 5)
    resume_event.set()
    for thread in threads:
        thread.join()
    assert (values, calls) == (["v1"] * 6, [1])


async def test_blocking_call_inside_event_loop_does_not_wait_for_its_tasks(cache):
    region, load_started_event = create_region(cache, max_loads=1), asyncio.Event()

    async def block_load_forever(key):
        load_started_event.set()
        await asyncio.sleep(600)

    task = asyncio.create_task(region.aget(1, block_load_forever))
    await load_started_event.wait()
    assert region.get(1, lambda key: "v1") == "v1"
    task.cancel()


def test_load_on_stopped_event_loop_is_taken_over(cache):
    region, loop = create_region(cache, lease=0.05), asyncio.new_event_loop()
    task = loop.create_task(region.aget(1, str))
    while not region.stats().in_flight:
        loop.run_until_complete(asyncio.sleep(0))
    assert asyncio.run(region.aget(1, str)) == "1"
    assert loop.run_until_complete(task) == "1"
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


WORKER_SCRIPT = """
import asyncio, json, sys, time
from concurrent.futures import ThreadPoolExecutor
import keyrail

url, mode, seconds = sys.argv[1:]
db, region = keyrail.connect(url, timeout=30), keyrail.Cache(url, timeout=30).region(
    "cold", int, ttl=60, tags=["all"], lease=0.5 if float(seconds) > 1 else 30)

def load(key):
    count = db.incr("loads")
    time.sleep(float(seconds))
    return count

async def tasks():
    return await asyncio.gather(
        *(region.aget(1, lambda key: asyncio.to_thread(load, key)) for _ in range(50)))

print(flush=True)
input()
if mode == "asyncio":
    print(json.dumps(asyncio.run(tasks())))
else:
    print(json.dumps(list(ThreadPoolExecutor(50).map(lambda _: region.get(1, load), range(50)))))
"""


def start_workers(worker_count, *args):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, *args], **pipes)
        for _ in range(worker_count)
    ]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    return workers


@pytest.mark.parametrize("mode", ["blocking", "asyncio"])
def test_four_processes_of_50_callers_load_a_cold_key_once(redis_url, redis_py_client, mode):
    workers = start_workers(4, redis_url, mode, "0.2")
    values = [value for worker in workers for value in json.loads(worker.communicate()[0])]
    assert (values, redis_py_client.get("loads")) == ([1] * 200, "1")


def test_waiter_takes_over_lease_of_killed_process(open_cache, redis_url, redis_py_client):
    [worker] = start_workers(1, redis_url, "blocking", "600")
    wait_until(lambda: redis_py_client.get("loads"))
    worker.kill()
    worker.communicate()
    region = open_cache(redis_url, namespace=None).region("cold", int, ttl=60, tags=["all"])
    assert region.get(1, lambda key: -1) == -1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_inherits_no_loads_slots_or_local_entries(open_cache, redis_url):
    region = create_region(open_cache(redis_url, local=8), max_loads=1)
    resume_event = threading.Event()
    wait_until(lambda: region.get(0, str) and region.stats().local_hits)
    loader_thread = threading.Thread(
        target=region.get, args=(1, lambda key: str(resume_event.wait()))
    )
    loader_thread.start()
    wait_until(lambda: region.stats().loads == 2)
    if (child_pid := os.fork()) == 0:
        try:
            values = [region.get(0, str), region.get(2, str)]
            stats = region.stats()
            os._exit((values, stats.in_flight, stats.local_hits) != (["0", "2"], 0, 0))
        finally:
            os._exit(2)
    resume_event.set()
    loader_thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == 0


def create_random_loader(rng, versions, asynchronous, batch):
    delay, outcome_roll = rng.choice([0, 0, 0.002, 0.01, 0.05]), rng.random()

    def read_versions(keys):
        return {key: versions[key] for key in keys} if batch else versions[keys]

    def return_or_raise(values):
        if outcome_roll < 0.1:
            raise ConnectionError if outcome_roll < 0.05 else LookupError
        return values

    def load_blocking(keys):
        values = read_versions(keys)
        time.sleep(delay)
        return return_or_raise(values)

    async def load_async(keys):
        values = read_versions(keys)
        await asyncio.sleep(delay)
        return return_or_raise(values)

    return load_async if asynchronous else load_blocking


@pytest.mark.parametrize(("seed", "is_cold"), [(0, False), (1, False), (2, False), (3, True)])
def test_no_call_returns_value_older_than_completed_invalidation(
    open_cache, proxy, callers, redis_py_client, monkeypatch, seed, is_cold
):
    """Run random loads, invalidations, cancellations, evictions and disconnects in 3 caches."""
    rng = random.Random(seed)
    caches = [open_cache(proxy.url) for _ in range(3)]
    options = {"ttl": 0.03, "stale": 60, "lease": 0.03, "tags": [] if is_cold else ["user:{id}"]}
    if is_cold:  # every call tries for the lease before it reads
        constant_property = property(lambda self: 99, lambda self, value: None)
        monkeypatch.setattr(RegionState, "consecutive_misses", constant_property, raising=False)
        monkeypatch.setattr(EntryKeys, "expected_expiry", property(lambda _: 0, lambda *_: None))
    regions = [
        cache.region("versions", int, background=cache is caches[0], **options) for cache in caches
    ]
    versions, invalidated_versions, reads = [0, 0, 0], [0, 0, 0], []

    create_loader = partial(create_random_loader, rng, versions, callers.asynchronous)
    for _ in range(400):
        index, key, action = rng.randrange(3), rng.randrange(3), rng.random()
        cache, region, min_versions = caches[index], regions[index], list(invalidated_versions)
        if action < 0.6:
            reads.append(
                (key, min_versions, callers.submit_call(region.get, key, create_loader(False)))
            )
        elif action < 0.7:
            reads.append(
                (
                    None,
                    min_versions,
                    callers.submit_call(region.get_many, [0, 1, 2], create_loader(True)),
                )
            )
        elif action < 0.9:
            versions[key] += 1
            invalidations = [
                (region.invalidate, key),
                (cache.clear,) if is_cold else (cache.invalidate_tag, f"user:{key}"),
                (region.clear,),
            ]
            if callers.submit_call(*rng.choice(invalidations)).exception(30) is None:
                invalidated_versions[key] = versions[key]
        elif action < 0.93 and reads:
            reads[-1][2].cancel()
        elif action < 0.96:
            proxy.close_connections()  # loses leases, fills and releases, as a crash would
        elif names := sorted(redis_py_client.keys()):
            redis_py_client.delete(rng.choice(names))
        time.sleep(rng.choice([0, 0, 0.001]))
    checked_count = 0
    for key, min_versions, call in reads:
        if not call.cancelled() and not isinstance(
            call.exception(30), ConnectionError | LookupError
        ):
            for read_key, value in (call.result() if key is None else {key: call.result()}).items():
                assert value >= min_versions[read_key]
                checked_count += min_versions[read_key] > 0
    assert checked_count > 100
