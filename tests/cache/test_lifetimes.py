"""Expiry, stale values, negative caching, write results and batches."""

import dataclasses
import logging
from datetime import timedelta

import pytest

import keyrail
from harness.caching import get_results
from harness.calling import wait_until
from keyrail.cache import CachePolicy, FetchResult, Reason, Status, WriteResult, WriteStatus

RECORDED = WriteResult(WriteStatus.YES)


def create_region(cache, **options):
    return cache.region("things", **{"ttl": 60, "jitter": 0, "lease": 600} | options)


def get_entry_ttls(redis_py_client):
    names = [name for name in redis_py_client.keys("*:things:*") if not name.endswith(":region")]
    return [redis_py_client.pttl(name) / 1000 for name in names]


@pytest.mark.parametrize("value", [None, 0, "", [], False, b""])
def test_falsy_values_are_cached(cache, callers, value):
    region, loader = create_region(cache), callers.create_loader(value)
    first_result, second_result = (callers.run(region.fetch, 1, loader.load) for _ in range(2))
    assert first_result == FetchResult(value, Status.MISS, RECORDED)
    assert second_result == FetchResult(value, Status.ABSENT if value is None else Status.FRESH)
    assert (type(second_result.value), len(loader.calls)) == (type(value), 1)


def test_negative_entry_uses_negative_ttl_and_is_never_stale(cache, callers, clock):
    region, loader = create_region(cache, negative_ttl=5, stale=300), callers.create_loader(None)
    callers.run(region.get, 1, loader.load)
    clock.now += 4
    assert callers.run(region.fetch, 1, loader.load).status is Status.ABSENT
    clock.now += 2
    assert callers.run(region.fetch, 1, loader.load).status is Status.MISS


def test_none_is_not_cached_when_negative_ttl_is_zero(cache):
    fetch_result = create_region(cache, negative_ttl=0).fetch(1, lambda key: None)
    assert (fetch_result.write.reason, create_region(cache).fetch(1, str).status) == (
        Reason.UNCACHEABLE,
        Status.MISS,
    )


def test_key_ttl_equals_hard_expiry(cache, redis_py_client):
    create_region(cache, stale=timedelta(minutes=5)).get(1, str)
    assert get_entry_ttls(redis_py_client) == [pytest.approx(350, abs=10)]


def test_one_caller_refreshes_while_the_others_get_the_stale_value(
    cache, second_cache, callers, clock
):
    local_region = create_region(cache, stale=300)
    remote_region = create_region(second_cache, stale=300)
    loader = callers.create_loader()
    callers.run(local_region.get, 1, loader.load)
    clock.now += 61
    loader.value, resume_event = "v2", loader.suspend_next_load()
    refresh_call = callers.submit_call(local_region.fetch, 1, loader.load)
    loader.wait_for_calls(2)
    other_calls = [
        callers.submit_call(region.fetch, 1, loader.load)
        for region in [local_region, remote_region] * 5
    ]
    assert get_results(other_calls) == [FetchResult("v1", Status.STALE)] * 10
    resume_event.set()
    assert get_results([refresh_call]) == [FetchResult("v2", Status.REFRESHED, RECORDED)]
    assert callers.run(remote_region.fetch, 1, loader.load) == FetchResult("v2", Status.FRESH)


@pytest.mark.parametrize("failure", [ConnectionResetError(), TimeoutError(), KeyError()])
def test_transient_error_serves_stale_value_and_delays_retry_until_hard_expiry(
    cache, second_cache, callers, clock, failure
):
    local_region, remote_region = (
        create_region(process, stale=300, transient=[KeyError]) for process in (cache, second_cache)
    )
    loader = callers.create_loader()
    callers.run(local_region.get, 1, loader.load)
    loader.value = failure
    for elapsed_seconds, load_count in [(61, 2), (0.5, 2), (1, 3)]:
        clock.now += elapsed_seconds
        assert [
            callers.run(process.get, 1, loader.load) for process in (local_region, remote_region)
        ] == ["v1", "v1"]
        assert len(loader.calls) == load_count
    clock.now += 300
    assert callers.submit_call(local_region.get, 1, loader.load).exception(30) is not None


def test_transient_error_after_hard_expiry_is_raised(cache, clock):
    def fail_after_hard_expiry(key):
        clock.now += 400
        raise ConnectionError

    region = create_region(cache, stale=300)
    region.put(1, "v1")
    clock.now += 61
    with pytest.raises(ConnectionError):
        region.get(1, fail_after_hard_expiry)


def test_non_transient_error_is_raised_and_preserves_stale_value(
    cache, callers, clock, redis_py_client
):
    region, loader = create_region(cache, stale=300), callers.create_loader(ZeroDivisionError())
    region.put(1, "v1")
    clock.now += 61
    assert callers.submit_call(region.get, 1, loader.load).exception(30) is loader.value
    assert get_entry_ttls(redis_py_client) == [pytest.approx(290, abs=10)]
    loader.value = ConnectionError()
    assert callers.run(region.get, 1, loader.load) == "v1"


def test_stop_iteration_from_loader_propagates(cache):
    with pytest.raises(StopIteration):
        create_region(cache).get(1, lambda key: next(iter(())))


def test_invalidated_value_is_not_served_as_stale(cache, callers, clock):
    region = create_region(cache, stale=300, tags="all")
    loader = callers.create_loader(ConnectionError())
    region.put(1, "v1")
    clock.now += 61
    cache.invalidate_tag("all")
    assert callers.submit_call(region.get, 1, loader.load).exception(30) is loader.value


def test_background_refresh_does_not_block_callers(cache, callers, clock, caplog):
    region = create_region(cache, stale=300, background=True)
    loader = callers.create_loader(ValueError("key 1"))
    region.put(1, "v1")
    clock.now += 61
    assert callers.run(region.get, 1, loader.load) == "v1"
    wait_until(lambda: region.stats().load_failures and not region.stats().in_flight)
    assert "could not refresh a stale value: ValueError." in caplog.text
    clock.now += 2
    loader.value, resume_event = "v2", loader.suspend_next_load()
    assert [callers.run(region.get, 1, loader.load) for _ in range(5)] == ["v1"] * 5
    resume_event.set()
    wait_until(lambda: callers.run(region.get, 1, loader.load) == "v2")
    assert len(loader.calls) == 2


def test_jitter_is_deterministic_only_shortens_and_respects_the_minimum():
    def compute_ttls(**options):
        lifetime = CachePolicy(ttl=100, stale=7, jitter=0.5, **options).lifetime
        return [lifetime.compute_ttls(f"key {n}", is_absent=False) for n in range(500)]

    assert compute_ttls() == compute_ttls() != compute_ttls(revision=1)
    assert all(
        50 <= soft_ttl <= 100 and hard_ttl == soft_ttl + 7 for soft_ttl, hard_ttl in compute_ttls()
    )
    assert len({round(soft_ttl) for soft_ttl, _ in compute_ttls()}) > 45
    assert min(compute_ttls(min_ttl=80)) == (80, 87)
    assert set(compute_ttls(min_ttl=200)) == {(100, 107)}


@pytest.mark.parametrize(
    "options",
    [
        {"ttl": 0},
        {"ttl": None},
        {"ttl": "60"},
        {"ttl": float("nan")},
        {"ttl": float("inf")},
        {"stale": -1},
        {"negative_ttl": True},
        {"jitter": 1},
        {"max_loads": 0},
        {"lease": 0},
        {"revision": "a"},
        {"background": 1},
        {"transient": ["OSError"]},
        {"tll": 5},
    ],
    ids=str,
)
def test_invalid_policy_option_raises_error_that_names_it(cache, options):
    with pytest.raises(keyrail.ConfigError, match=next(iter(options))):
        create_region(cache, **options)


def test_policy_is_immutable(cache):
    with pytest.raises(dataclasses.FrozenInstanceError):
        create_region(cache).policy.ttl = 1


def test_revisions_are_ordered_on_the_server(open_cache, url, callers):
    region = create_region(open_cache(url), tags=["all"])

    def put_revision(value, revision):
        return callers.run(region.put, 1, value, revision=revision).reason

    large_revision = 2**62
    for revision in (-(2**63), -1, 0, 255, 256, large_revision, large_revision + 1):
        assert put_revision(revision, revision) is None
    assert (
        put_revision("late", large_revision)
        is put_revision("equal", large_revision + 1)
        is Reason.SUPERSEDED
    )
    assert put_revision("opaque", "etag-7") is Reason.PROVIDER_POLICY
    assert region.get(1, str) == large_revision + 1
    for change in (
        lambda: region.invalidate(1),
        lambda: region.get(1, str),
        lambda: region.put(1, "unordered"),
        region.clear,
    ):
        change()
        assert put_revision("late", large_revision) is Reason.SUPERSEDED
    assert str(region.put(1, "x", revision=1.5)) == "not recorded: provider policy"


def test_concurrent_puts_keep_highest_revision(cache, callers):
    region = create_region(cache, tags=["all"])
    get_results(
        [callers.submit_call(region.put, 1, n, revision=n) for n in (*range(50, 100), *range(50))]
    )
    assert region.get(1, str) == 99


def test_invalidation_writes_short_lived_tombstone(cache, redis_py_client):
    assert create_region(cache, lease=10).invalidate(1, 2) == RECORDED
    assert get_entry_ttls(redis_py_client) == [pytest.approx(5, abs=5)] * 2


def test_oversized_value_is_returned_logged_and_not_stored(cache, callers, caplog, redis_py_client):
    region, loader = create_region(cache), callers.create_loader("x" * 2**20)
    with caplog.at_level(logging.WARNING):
        fetch_result = callers.run(region.fetch, 1, loader.load)
    assert (fetch_result.value, fetch_result.write.reason) == (loader.value, Reason.TOO_LARGE)
    assert "Policy.max_value_bytes" in caplog.text
    wait_until(lambda: get_entry_ttls(redis_py_client) == [])  # only a short-lived marker is left
    region.put(1, "old")
    assert region.put(1, loader.value).reason is Reason.TOO_LARGE
    assert region.get(1, lambda key: "new") == "new"


def test_evicting_a_token_makes_its_entries_miss(cache, redis_py_client):
    region = create_region(cache, tags=["all"])
    for pattern in ("*#*", "*:region"):
        region.put(1, "v1")
        assert redis_py_client.delete(*redis_py_client.keys(pattern)) == 1
        assert region.fetch(1, str).status is Status.MISS


def test_tag_tokens_expire_with_their_entries(open_cache, redis_url, redis_py_client):
    region = create_region(open_cache(redis_url), ttl=0.5, lease=0.5, tags=["all", "thing:{id}"])
    for start in range(0, 10_000, 500):
        region.get_many(range(start, start + 500), lambda keys: dict.fromkeys(keys, "v"))
    assert region.stats().writes > 1000
    wait_until(lambda: not redis_py_client.keys())


def test_get_many_loads_only_missing_keys(open_cache, url, callers):
    region = create_region(open_cache(url), tags=["thing:{id}"])
    loader = callers.create_loader(lambda keys: {key: key * 10 for key in keys if key != 4})
    region.put(2, "cached")
    expected = {3: 30, 2: "cached", 1: 10}
    for _ in range(2):
        values = callers.run(region.get_many, [3, 2, 1, 3, 4], loader.load)
        assert list(values.items()) == list(expected.items())
    assert callers.run(region.get_many, [], loader.load) == {}
    assert loader.calls == [[3, 1, 4]]


def test_get_many_takes_a_constant_number_of_round_trips(cache, monkeypatch):
    region = create_region(cache, tags=["thing:{id}"])
    router = cache._core.blocking_store.client.router
    flushes, send_calls = [], router.send_calls
    monkeypatch.setattr(
        router, "send_calls", lambda calls, *args: flushes.append(1) or send_calls(calls, *args)
    )
    monkeypatch.delattr(type(router), "send_call")
    for expected in (3, 4):
        assert len(region.get_many(range(1000), lambda keys: dict.fromkeys(keys, 1))) == 1000
        assert len(flushes) == expected


def test_get_many_splits_reads_that_exceed_max_reply_bytes(open_cache, redis_url):
    region = create_region(open_cache(redis_url, policy=keyrail.Policy(max_reply_bytes=5000)))
    for _ in range(2):
        assert len(region.get_many(range(20), lambda keys: dict.fromkeys(keys, "x" * 1000))) == 20
    assert region.stats().loads == 1


def test_overlapping_batches_load_each_key_once(cache, second_cache, callers):
    loader = callers.create_loader(lambda keys: {key: key for key in keys}, seconds=0.02)
    batches = [list(range(n, n + 10))[:: 1 if n % 2 else -1] for n in range(12)]
    calls = [
        callers.submit_call(
            create_region([cache, second_cache][keys[0] % 2]).get_many, keys, loader.load
        )
        for keys in batches
    ]
    assert get_results(calls) == [{key: key for key in keys} for keys in batches]
    assert sorted(key for keys in loader.calls for key in keys) == list(range(21))


@pytest.mark.parametrize(
    ("keys", "loader", "message"),
    [("abc", dict, "list of keys"), ([1, 1.0], dict, "differ in type"), ([1], list, "a dict")],
)
def test_get_many_rejects_ambiguous_keys_and_non_mapping_result(cache, keys, loader, message):
    with pytest.raises(keyrail.ArgumentError, match=message):
        create_region(cache).get_many(keys, loader)
