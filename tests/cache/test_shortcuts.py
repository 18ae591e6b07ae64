"""Coalesced reads, and leases acquired without a read, keep the guarantees of the regular path."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from harness.caching import get_results
from harness.calling import wait_until
from keyrail.cache import Status


async def test_coalesced_read_returns_separate_value_to_each_task(open_cache, proxy):
    region = open_cache(proxy.url).region("r", ttl=60, tags=["t:{id}"])
    for key in range(3):
        await region.aput(key, [key])
    initial_read_count, keys = proxy.requests.count(b"MGET"), [0, 1, 2] * 20
    values = await asyncio.gather(*(region.aget(key, pytest.fail) for key in keys))
    assert values == [[key] for key in keys]
    assert (len(set(map(id, values))), proxy.requests.count(b"MGET") - initial_read_count) == (
        60,
        2,
    )


@pytest.mark.parametrize("iteration_count", range(5))
async def test_task_does_not_join_read_sent_before_it_started(cache, second_cache, iteration_count):
    local_region, remote_region = (
        process_cache.region("r", ttl=60) for process_cache in (cache, second_cache)
    )
    await local_region.aput(1, "v1")
    earlier_reads = asyncio.gather(*(local_region.aget(1, str) for _ in range(5)))
    for _ in range(iteration_count):
        await asyncio.sleep(0)
    remote_region.put(1, "v2")
    assert await local_region.aget(1, str) == "v2"
    await earlier_reads


@pytest.mark.parametrize("cancel_target", ["a caller", "the read"])
async def test_cancellation_does_not_affect_other_tasks_in_coalesced_read(cache, cancel_target):
    region = cache.region("r", ttl=60)
    await region.aput(1, "1")
    tasks = [asyncio.create_task(region.aget(1, str)) for _ in range(5)]
    await asyncio.sleep(0)
    [read] = [task for task in asyncio.all_tasks() if task.get_name() == "keyrail-cache"]
    (tasks.pop(1) if cancel_target == "a caller" else read).cancel()
    assert set(await asyncio.gather(*tasks)) == {"1"}


async def test_coalesced_read_on_closed_client_raises_in_each_task(redis_url):
    client = keyrail.connect_async(redis_url)
    region = keyrail.Cache(client, timeout=10).region("r", ttl=60)
    await region.aput(1, "1")
    tasks = [asyncio.create_task(region.aget(1, str)) for _ in range(5)]
    await asyncio.sleep(0)
    await client.aclose()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert set(map(type, outcomes[1:])) == {keyrail.ClosedError}


def create_cold_region(cache, callers, **options):
    region = cache.region("r", ttl=60, lease=600, **options)
    for key in range(100, 110):
        callers.run(region.get, key, str)
    return region


def test_cold_region_loads_without_initial_read(open_cache, proxy, callers):
    region = create_cold_region(open_cache(proxy.url), callers)
    read_count = proxy.requests.count(b"MGET")
    fetch_result = callers.run(region.fetch, 1, str)
    assert (fetch_result.status, bool(fetch_result.write)) == (Status.MISS, True)
    assert proxy.requests.count(b"MGET") == read_count
    assert callers.run(region.fetch, 1, pytest.fail).status is Status.FRESH
    assert (region.stats().misses, region.stats().hits, region.stats().in_flight) == (11, 1, 0)


def test_expected_hits_do_not_make_new_keys_read_first(open_cache, proxy, callers):
    region = create_cold_region(open_cache(proxy.url), callers)
    read_count, script_count = map(proxy.requests.count, (b"MGET", b"EVALSHA"))
    for key in range(5):
        assert callers.run(region.get, 100, pytest.fail) == "100"
        assert callers.run(region.get, key, str) == str(key)
    assert proxy.requests.count(b"MGET") - read_count == 5  # only the hits
    assert proxy.requests.count(b"EVALSHA") - script_count == 10  # a lease and a store per miss


def test_unexpected_hit_makes_new_keys_read_first(open_cache, proxy, second_cache, callers):
    region = create_cold_region(open_cache(proxy.url), callers)
    second_cache.region("r", ttl=60).put(1, "remote")
    assert callers.run(region.get, 1, pytest.fail) == "remote"
    read_count = proxy.requests.count(b"MGET")
    assert callers.run(region.get, 2, str) == "2"
    assert proxy.requests.count(b"MGET") - read_count == 1


@pytest.mark.parametrize("timing", ["before", "during"])
@pytest.mark.parametrize("scope", ["key", "region"])
def test_invalidation_discards_in_flight_load_in_cold_region(
    cache, second_cache, callers, timing, scope
):
    local_region = create_cold_region(cache, callers)
    remote_region = second_cache.region("r", ttl=60)
    loader = callers.create_loader()
    invalidate = remote_region.clear if scope == "region" else lambda: remote_region.invalidate(1)
    if timing == "before":
        invalidate()
    resume_event = loader.suspend_next_load()
    slow_call = callers.submit_call(local_region.get, 1, loader.load)
    loader.wait_for_calls(1)
    if timing == "during":
        invalidate()
    resume_event.set()
    get_results([slow_call])
    assert remote_region.get(1, lambda key: "v2") == ("v1" if timing == "before" else "v2")


def test_cold_region_loads_once_and_hits_bypass_bulkhead(cache, second_cache, callers):
    local_region = create_cold_region(cache, callers, max_loads=1)
    remote_region = create_cold_region(second_cache, callers)
    loader = callers.create_loader()
    resume_event = loader.suspend_next_load()
    calls = [callers.submit_call(region.get, 1, loader.load) for region in [local_region] * 5]
    loader.wait_for_calls(1)
    calls.append(callers.submit_call(remote_region.get, 1, loader.load))
    wait_until(lambda: remote_region.stats().misses)
    assert callers.run(local_region.get, 100, pytest.fail) == "100"
    resume_event.set()
    assert (get_results(calls), len(loader.calls)) == (["v1"] * 6, 1)


def test_batch_write_stays_within_max_command_bytes(open_cache, redis_url):
    policy = keyrail.Policy(max_command_bytes=50_000)
    region = open_cache(redis_url, policy=policy).region("r", ttl=60)
    region.get_many(range(300), lambda keys: {key: "x" * key * 10 for key in keys})
    assert region.stats().writes == 300


async def test_coalesced_read_over_max_reply_bytes_hits_for_all_tasks(open_cache, redis_url):
    policy = keyrail.Policy(max_reply_bytes=100_000)
    region = open_cache(redis_url, policy=policy).region("r", ttl=60)
    for key in range(40):
        await region.aput(key, "x" * 9000)
    for _ in range(4):
        await asyncio.gather(*(region.aget(key, pytest.fail) for key in range(40)))
    assert region.stats().hits == 160


async def test_burst_on_new_region_does_not_acquire_every_lease_twice(cache, redis_py_client):
    region = cache.region("r", ttl=60, max_loads=4)
    redis_py_client.config_resetstat()
    await asyncio.gather(*(region.aget(key, str) for key in range(200)))
    assert region.stats().writes == 200
    assert redis_py_client.info("commandstats")["cmdstat_set"]["calls"] < 2 * 200 + 50


async def test_key_denied_by_policy_fails_only_its_own_caller(open_cache, redis_url):
    cache = open_cache(redis_url, policy=keyrail.Policy(allow_prefixes="test:cache:allowed:"))
    allowed_region, denied_region = (cache.region(name, ttl=60) for name in ("allowed", "denied"))
    await allowed_region.aput(1, "v1")
    calls = [
        region.aget(1, str)
        for region in (allowed_region, allowed_region, denied_region, allowed_region)
    ]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(outcomes.pop(2)), outcomes) == (keyrail.PolicyError, ["v1"] * 3)


async def test_key_denied_by_acl_does_not_affect_other_keys_in_coalesced_read(
    open_cache, redis_url, redis_py_client
):
    redis_py_client.execute_command(
        "ACL", "SETUSER", "partial", "on", ">pw", "+@all", "~test:cache:allowed:*"
    )
    try:
        cache = open_cache(redis_url.replace("://", "://partial:pw@"))
        allowed_region, denied_region = (
            cache.region(name, ttl=60) for name in ("allowed", "denied")
        )
        await allowed_region.aput(1, "v1")
        outcomes = await asyncio.gather(
            *(
                region.aget(1, str)
                for region in (allowed_region, allowed_region, denied_region, allowed_region)
            )
        )
        assert outcomes == ["v1", "v1", "1", "v1"]
    finally:
        redis_py_client.execute_command("ACL", "DELUSER", "partial")


def test_event_loops_in_multiple_threads_read_their_own_writes(cache):
    region = cache.region("r", ttl=60)

    async def write_and_read(key):
        for version in range(30):
            await region.aput(key, version)
            assert await region.aget(key, pytest.fail) == version

    async def run_writers(first_key):
        await asyncio.gather(*map(write_and_read, range(first_key, first_key + 10)))

    with ThreadPoolExecutor(4) as threads:
        get_results(
            [threads.submit(asyncio.run, run_writers(first_key)) for first_key in range(0, 40, 10)]
        )


@pytest.mark.parametrize("stored_state", ["revision", "tombstone", "stale", "another type"])
def test_cold_region_does_not_overwrite_existing_key_without_reading_it(
    cache, second_cache, callers, clock, redis_py_client, stored_state
):
    local_region = create_cold_region(cache, callers, stale=600)
    remote_region = second_cache.region("r", ttl=60, stale=600)
    if stored_state == "another type":
        redis_py_client.rpush(local_region._get_entry_keys(1).name, "junk")
    else:
        remote_region.put(1, "v1", revision=5)
    if stored_state == "tombstone":
        remote_region.invalidate(1)
    clock.now += 61 * (stored_state == "stale")
    fetch_result = callers.run(local_region.fetch, 1, lambda key: "v2")
    status = {"revision": Status.FRESH, "stale": Status.REFRESHED}.get(stored_state, Status.MISS)
    assert (fetch_result.status, remote_region.get(1, pytest.fail)) == (status, fetch_result.value)
    assert bool(remote_region.put(1, "late", revision=4)) == (stored_state == "another type")


def test_batch_leases_respect_client_namespace_and_allowed_prefixes(url, callers):
    db = keyrail.connect(url, namespace="app", policy=keyrail.Policy(allow_prefixes="app:test:"))
    with db, keyrail.Cache(db, namespace="test", timeout=10) as cache:
        region, keys = cache.region("r", ttl=60), range(600)
        region.put(5, 0), region.invalidate(300)
        for _ in range(2):
            region.clear()
            values = callers.run(region.get_many, keys, lambda keys: {k: k for k in keys})
            assert values == region.get_many(keys, pytest.fail) == {k: k for k in keys}
