"""The in-process tier."""

import gc
import threading

import pytest

import keyrail
from harness.calling import wait_until
from keyrail.cache.local import tracking


def wait_for_local_hit(callers, region, loader, key=1):
    """Read `key` until it is a local hit, and return its value."""

    def read_if_local_hit():
        initial_hit_count = region.stats().local_hits
        value = callers.run(region.get, key, loader.load)
        return [value] if region.stats().local_hits > initial_hit_count else None

    return wait_until(read_if_local_hit)[0]


def create_region(cache):
    return cache.region("things", ttl=60, tags=["thing:{id}"])


def test_writes_from_any_cache_invalidate_local_tier(open_cache, url, callers):
    cache, other_cache, loader = open_cache(url, local=10), open_cache(url), callers.create_loader()
    region = create_region(cache)
    for writer in (cache, other_cache):
        for step, change in enumerate([
            lambda cache: create_region(cache).invalidate(1),
            lambda cache: cache.invalidate_tag("thing:1"),
            lambda cache: create_region(cache).clear(),
            lambda cache: create_region(cache).put(1, loader.value),
        ]):  # fmt: skip
            wait_for_local_hit(callers, region, loader)
            loader.value = [step, writer is cache]
            change(writer)
            if writer is cache:
                assert callers.run(region.get, 1, loader.load) == loader.value
            wait_until(lambda: callers.run(region.get, 1, loader.load) == loader.value)


def test_local_tier_reads_own_writes_without_invalidation_message(
    open_cache, redis_url, callers, monkeypatch
):
    monkeypatch.setattr(
        tracking.InvalidationListener, "_apply_invalidation", lambda self, names: None
    )
    cache, loader = open_cache(redis_url, local=10), callers.create_loader()
    region = create_region(cache)
    changes = [(region.invalidate, 1), (cache.invalidate_tag, "thing:1"), (region.clear,)]
    for step, change in enumerate([*changes, (region.put, 1, 3)]):
        wait_for_local_hit(callers, region, loader)
        loader.value = step
        callers.run(*change)
        assert callers.run(region.get, 1, loader.load) == step


def test_local_hit_sends_no_request_and_returns_a_copy(open_cache, proxy, callers):
    region, loader = create_region(open_cache(proxy.url, local=10)), callers.create_loader([1])
    wait_for_local_hit(callers, region, loader).append(2)
    callers.run(region.get, 2, loader.load).append(2)

    def is_served_locally():
        read_count = proxy.requests.count(b"MGET")
        assert callers.run(region.get_many, [1, 2], loader.load) == {1: [1], 2: [1]}
        return proxy.requests.count(b"MGET") == read_count

    wait_until(is_served_locally)


def test_local_entries_expire_and_are_cleared_by_flushall(
    open_cache, redis_url, callers, clock, redis_py_client
):
    region = create_region(open_cache(redis_url, local=10, clock=clock))
    loader = callers.create_loader()
    wait_for_local_hit(callers, region, loader)
    clock.now, loader.value = clock.now + 61, "v2"
    assert (
        callers.run(region.get, 1, loader.load)
        == wait_for_local_hit(callers, region, loader)
        == "v2"
    )
    loader.value = "v3"
    redis_py_client.flushall()
    wait_until(lambda: callers.run(region.get, 1, loader.load) == "v3")


@pytest.mark.parametrize("fault", ["refuse_connections", "drop_traffic"])
def test_lost_tracking_connection_clears_and_bypasses_local_tier(
    open_cache, proxy, second_cache, callers, fault
):
    cache, loader = open_cache(proxy.url, local=10, timeout=0.2), callers.create_loader()
    region, local_tier = create_region(cache), cache._core.blocking_store.local
    wait_for_local_hit(callers, region, loader)
    getattr(proxy, fault)()
    loader.value = "v2"
    create_region(second_cache).invalidate(1)
    wait_until(lambda: not local_tier._entries and not local_tier.trusted_until)
    assert callers.run(region.get, 1, loader.load) == "v2"
    proxy.listen() if fault == "refuse_connections" else (
        proxy.restore_traffic(),
        proxy.close_connections(),
    )
    assert wait_for_local_hit(callers, region, loader) == "v2"


def test_reply_older_than_invalidation_message_is_not_stored_locally(
    open_cache, proxy, second_cache, callers
):
    cache, loader = open_cache(proxy.url, local=10), callers.create_loader("old value")
    region, local_tier = create_region(cache), cache._core.blocking_store.local
    wait_for_local_hit(callers, region, loader, key=0)
    create_region(second_cache).put(1, "old value")
    reply_held_event, release_event = threading.Event(), threading.Event()
    proxy.on_reply = lambda data: (
        (reply_held_event.set(), release_event.wait(), data)[2] if b"old value" in data else data
    )
    slow_call = callers.submit_call(region.get, 1, loader.load)
    assert reply_held_event.wait(30)
    create_region(second_cache).put(1, "new value")
    wait_until(lambda: region._get_entry_keys(1).name not in local_tier._reservations)
    release_event.set()
    assert [slow_call.result(30), callers.run(region.get, 1, loader.load)] == [
        "old value",
        "new value",
    ]


def test_local_tier_stays_within_its_size(open_cache, redis_url, callers):
    cache, loader = open_cache(redis_url, local=3), callers.create_loader()
    for key in range(10):
        wait_for_local_hit(callers, create_region(cache), loader, key)
    assert len(cache._core.blocking_store.local._entries) <= 3


@pytest.mark.parametrize("ending", ["closed", "collected"])
def test_tracking_threads_and_connections_stop_with_cache(proxy, ending):
    existing_threads = set(threading.enumerate())
    regions = [create_region(cache := keyrail.Cache(proxy.url, local=3, timeout=10))]
    wait_until(lambda: regions[0].get(1, str) and regions[0].stats().local_hits)
    threads = [
        thread
        for thread in set(threading.enumerate()) - existing_threads
        if thread.name == "keyrail-tracking"
    ]
    assert len(threads) == 2
    if ending == "closed":
        cache.close()
    else:
        del cache, regions[0]
    wait_until(lambda: gc.collect() is None or not proxy.open_connections)
    wait_until(lambda: not any(thread.is_alive() for thread in threads))


def test_local_tier_resumes_after_its_borrowed_client_is_reopened(open_cache, url, callers):
    client, loader = keyrail.connect(url), callers.create_loader()
    cache = open_cache(client, local=10)
    region, local_tier = create_region(cache), cache._core.blocking_store.local
    for _ in range(2):
        with client:
            wait_for_local_hit(callers, region, loader)
        wait_until(lambda: local_tier._listener.is_stopped)
