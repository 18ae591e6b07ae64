"""Tags that are computed from a value. An invalidation during the load must still win."""

import pytest

import keyrail
from harness.caching import get_results
from harness.calling import wait_until
from keyrail.cache.storage import tag_log
from keyrail.client import ErrorValue, run_sync
from keyrail.errors import Outcome

LOG_KEY = "test:cache:#:log"


def open_region(cache, **options):
    return cache.region("r", list[str], ttl=60, result_tags=lambda names: names, **options)


@pytest.fixture
def suspended_load(cache, callers):
    """A loader whose first load, of ["ann", "old"], ends when the returned function is called."""
    region, loader = open_region(cache), callers.create_loader(["ann", "old"])
    resume_event = loader.suspend_next_load()
    future = callers.submit_call(region.fetch, 1, loader.load)
    loader.wait_for_calls(1)
    loader.value = ["ann", "new"]

    def finish_load():
        resume_event.set()
        return get_results([future])[0]

    return region, loader, finish_load


def test_invalidation_removes_only_entries_with_the_result_tag(open_cache, url, callers):
    cache, values = open_cache(url, local=10), {1: ["ann", "bea"], 2: ["cal"], 3: []}
    region = open_region(cache, tags=["key:{key}"])
    assert callers.run(region.get_many, [1, 2, 3, 4], lambda keys: values) == values
    assert callers.run(region.put, 5, ["bea"])

    def list_statuses():
        return [callers.run(region.peek, key).status for key in range(1, 6)]

    assert list_statuses() == ["fresh", "fresh", "fresh", "absent", "fresh"]
    callers.run(cache.invalidate_tag, "bea")
    assert list_statuses() == ["miss", "fresh", "fresh", "absent", "miss"]
    callers.run(cache.invalidate_tag, "key:2")
    assert callers.run(region.get, 1, lambda key: ["bea"]) == ["bea"]
    assert list_statuses() == ["fresh", "miss", "fresh", "absent", "miss"]


def test_decorator_takes_result_tags(cache):
    rows = ["ann"]

    @cache.cached(ttl=60, result_tags=lambda names: (f"user:{name}" for name in names))
    def search_users(query: str) -> list[str]:
        return list(rows)

    assert search_users("a") == ["ann"]
    rows.append("abe")
    assert search_users("a") == ["ann"]
    cache.invalidate_tag("user:ann")
    assert search_users("a") == ["ann", "abe"]
    rows.pop()
    assert (search_users.refresh("a"), search_users("a")) == (["ann"], ["ann"])


@pytest.mark.parametrize("lost_keys", ["none", "test:cache:#:log", "tag token"])
def test_invalidation_during_the_load_wins(
    suspended_load, second_cache, callers, redis_py_client, lost_keys
):
    region, loader, finish_load = suspended_load
    names_before = set(redis_py_client.keys())
    second_cache.invalidate_tag("ann")
    [token_name] = set(redis_py_client.keys()) - names_before
    redis_py_client.delete(token_name if lost_keys == "tag token" else lost_keys)
    assert finish_load().write.reason == "superseded"
    assert callers.run(region.get, 1, loader.load) == ["ann", "new"]
    assert region.peek(1).status == "fresh"


def test_unrelated_invalidation_does_not_discard_the_load(
    suspended_load, second_cache, redis_py_client
):
    region, _, finish_load = suspended_load
    second_cache.invalidate_tag("bea")
    assert finish_load().write
    assert (region.peek(1).value, redis_py_client.llen(LOG_KEY)) == (["ann", "old"], 1)


def test_caller_that_starts_after_the_invalidation_does_not_share_the_load(
    suspended_load, second_cache, callers
):
    region, loader, finish_load = suspended_load
    second_cache.invalidate_tag("ann")
    futures = [callers.submit_call(region.get, 1, loader.load) for _ in range(10)]
    wait_until(lambda: region.stats().misses == 11)
    finish_load()
    assert (get_results(futures), len(loader.calls)) == ([["ann", "new"]] * 10, 2)


def test_concurrent_callers_share_one_load(suspended_load, second_cache, callers):
    region, loader, finish_load = suspended_load
    regions = [region, open_region(second_cache)]
    futures = [callers.submit_call(region.get, 1, loader.load) for region in regions * 10]
    wait_until(lambda: sum(region.stats().misses for region in regions) == 21)
    finish_load()
    assert (get_results(futures), len(loader.calls)) == ([["ann", "old"]] * 20, 1)


def test_load_that_ends_between_the_rotation_and_the_log_append_is_invalidated(
    suspended_load, second_cache, redis_py_client, monkeypatch
):
    """On Cluster, the token's node can run its command long before the log's node does."""
    region, _, finish_load = suspended_load
    redis_py_client.rpush(LOG_KEY, "the marker of another load")
    store = second_cache._core.blocking_store
    send_invalidations = store.send_invalidations

    async def send_with_late_append(calls, names):
        monkeypatch.undo()
        await send_invalidations(calls[:-1], names)
        assert finish_load().write
        await send_invalidations(calls[-1:], ())

    monkeypatch.setattr(store, "send_invalidations", send_with_late_append)
    second_cache.invalidate_tag("ann")
    assert region.peek(1).status == "miss"


def test_invalidation_on_a_full_server_discards_running_loads(
    suspended_load, second_cache, redis_py_client
):
    region, _, finish_load = suspended_load
    redis_py_client.config_set("maxmemory", 1)
    try:
        assert second_cache.invalidate_tag("ann")
    finally:
        redis_py_client.config_set("maxmemory", 0)
    assert (finish_load().write.reason, region.peek(1).status) == ("superseded", "miss")


def test_failed_invalidation_is_completed_for_a_running_load(suspended_load, open_cache, proxy):
    region, _, finish_load = suspended_load
    unreachable_cache = open_cache(proxy.url, timeout=0.2)
    proxy.refuse_connections()
    with pytest.raises(keyrail.Error):
        unreachable_cache.invalidate_tag("ann")
    proxy.listen()
    wait_until(lambda: not unreachable_cache._core.retry_queue.pending)
    finish_load()
    assert region.peek(1).status == "miss"


def test_log_is_bounded_and_overflow_discards_the_load(
    suspended_load, second_cache, redis_py_client
):
    region, _, finish_load = suspended_load
    redis_py_client.rpush(LOG_KEY, *range(tag_log.MAX_RECORDS - 1))
    second_cache.invalidate_tag("bea")
    assert redis_py_client.llen(LOG_KEY) == tag_log.MAX_RECORDS
    assert redis_py_client.ttl(LOG_KEY) > 0
    assert (finish_load().write.reason, region.peek(1).status) == ("superseded", "miss")


def test_stale_value_is_not_served_after_its_tag_is_invalidated(cache, clock):
    region = open_region(cache, stale=60)
    region.get(1, lambda key: ["ann"])
    clock.now += 61
    assert region.peek(1).status == "stale"
    cache.invalidate_tag("ann")
    assert region.peek(1).status == "miss"


def test_ten_thousand_tags_are_stored(cache):
    region, names = open_region(cache), [f"user:{number}" for number in range(10_000)]
    assert region.fetch(1, lambda key: names).write
    assert region.peek(1).value == names
    cache.invalidate_tag("user:9999")
    assert region.peek(1).status == "miss"


def test_entries_of_a_version_without_result_tags_are_not_read(cache, second_cache):
    plain_region = second_cache.region("r", list[str], ttl=60)
    plain_region.put(1, ["ann"])
    assert open_region(cache).get(1, lambda key: ["bea"]) == ["bea"]
    assert plain_region.get(1, lambda key: ["cal"]) == ["cal"]


@pytest.mark.parametrize(("tags", "type_name"), [(None, "NoneType"), ([7], "int")])
def test_invalid_result_tags_raise(cache, tags, type_name):
    region = cache.region("r", ttl=60, result_tags=lambda value: tags)
    with pytest.raises(keyrail.ArgumentError, match=f"result_tags .*, not {type_name}"):
        region.get(1, lambda key: "v")
    with pytest.raises(keyrail.ConfigError, match="result_tags must be a function"):
        cache.region("r", ttl=60, result_tags=["user:{id}"])


def test_marker_that_arrives_after_an_invalidation_does_not_validate_the_load(
    cache, second_cache, monkeypatch
):
    """The marker's write times out, and the server runs it later."""
    region, store = open_region(cache), cache._core.get_result_tag_store(False)
    delayed_commands = []

    async def time_out(command):
        monkeypatch.undo()
        delayed_commands.append(command)
        call = store.prepare_call(command)
        call.reply = ErrorValue(keyrail.DeadlineExceeded, Outcome.UNKNOWN, "timeout")
        return call

    def load_names(key):
        second_cache.invalidate_tag("ann")
        run_sync(store.write(*delayed_commands))
        return ["ann", "old"]

    monkeypatch.setattr(store, "write", time_out)
    assert not region.fetch(1, load_names).write
    assert region.peek(1).status == "miss"


def test_refresh_that_is_not_stored_removes_the_previous_value(cache):
    rows = ["ann"]

    @cache.cached(ttl=60, result_tags=lambda names: names)
    def list_users() -> list[str]:
        cache.invalidate_tag("bea")
        return list(rows)

    assert (list_users(), list_users.peek().status) == (["ann"], "fresh")
    rows.append("bea")
    assert (list_users.refresh(), list_users.peek().status) == (["ann", "bea"], "miss")
