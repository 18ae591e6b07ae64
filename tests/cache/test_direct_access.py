"""`peek`, `refresh` and `put`, and lifetimes that depend on the value."""

import functools
from datetime import timedelta

import pytest

import keyrail
from harness.caching import get_results
from harness.calling import wait_until


@pytest.fixture
def define_function(callers):
    """Caches a loader's `load` as a function of the callers' mode."""

    def define_function(cache, loader, **options):
        def load_blocking(key: int) -> str | None:
            return loader.load(key)

        async def load_async(key: int) -> str | None:
            return await loader.load(key)

        decorate = cache.cached(name="load", **{"ttl": 60, "jitter": 0} | options)
        return decorate(load_async if callers.asynchronous else load_blocking)

    return define_function


def get_entry_ttl(redis_py_client):
    [name] = redis_py_client.keys("*:" + "[0-9a-f]" * 32)
    return redis_py_client.ttl(name)


def test_peek_reports_each_status_without_loading(cache, callers, clock, define_function):
    loader = callers.create_loader(lambda key: "v" if key == 1 else None)
    load = define_function(cache, loader, stale=60)

    def peek_value(key):
        result = callers.run(load.peek, key)
        return result.status, result.value

    assert peek_value(1) == ("miss", None)
    assert [callers.run(load, key) for key in (1, 2)] == ["v", None]
    assert [peek_value(1), peek_value(2)] == [("fresh", "v"), ("absent", None)]
    clock.now += 61
    assert peek_value(1) == ("stale", "v")
    callers.run(load.invalidate, 1)
    assert (peek_value(1), loader.calls) == (("miss", None), [1, 2])


def test_region_peek_reports_an_outage_and_a_disabled_cache(open_cache, proxy, callers):
    region = open_cache(proxy.url, timeout=0.2).region("r", ttl=60)
    proxy.refuse_connections()
    disabled_region = open_cache(None, enabled=False).region("r", ttl=60)
    for result in (callers.run(region.peek, 1), callers.run(disabled_region.peek, 1)):
        assert (result.status, result.value) == ("unavailable", None)


def test_refresh_serves_the_previous_value_until_it_stores_the_new_one(
    open_cache, url, callers, define_function
):
    loader = callers.create_loader()
    load = define_function(open_cache(url, local=10), loader)
    assert [callers.run(load, 1) for _ in range(2)] == ["v1", "v1"]
    loader.value, resume_event = "v2", loader.suspend_next_load()
    refresh_future = callers.submit_call(load.refresh, 1)
    loader.wait_for_calls(2)
    assert callers.run(load, 1) == "v1"
    resume_event.set()
    assert get_results([refresh_future]) == ["v2"]
    assert (callers.run(load, 1), len(loader.calls)) == ("v2", 2)


def test_invalidation_during_refresh_wins(cache, second_cache, callers, define_function):
    loader = callers.create_loader()
    load, other_load = (define_function(instance, loader) for instance in (cache, second_cache))
    resume_event = loader.suspend_next_load()
    refresh_future = callers.submit_call(load.refresh, 1)
    loader.wait_for_calls(1)
    loader.value = "v2"
    callers.run(other_load.invalidate, 1)
    resume_event.set()
    assert (get_results([refresh_future]), callers.run(load, 1)) == (["v1"], "v2")


@pytest.mark.parametrize("is_same_process", [True, False])
def test_refresh_never_returns_the_result_of_an_earlier_load(
    cache, second_cache, callers, define_function, is_same_process
):
    loader = callers.create_loader()
    load = define_function(cache, loader)
    other_load = load if is_same_process else define_function(second_cache, loader)
    resume_event = loader.suspend_next_load()
    first_future = callers.submit_call(load, 1)
    loader.wait_for_calls(1)
    loader.value = "v2"
    refresh_futures = [callers.submit_call(other_load.refresh, 1) for _ in range(5)]
    wait_until(lambda: other_load.stats().in_flight)
    resume_event.set()
    assert get_results([first_future, *refresh_futures]) == ["v1"] + ["v2"] * 5
    assert callers.run(load.peek, 1).value == "v2"


def test_refresh_that_raises_keeps_the_previous_value(cache, callers, define_function):
    loader = callers.create_loader()
    load = define_function(cache, loader, stale=60)
    callers.run(load, 1)
    loader.value = ConnectionError("the source is down")
    with pytest.raises(ConnectionError, match="the source is down"):
        callers.run(load.refresh, 1)
    assert (callers.run(load, 1), len(loader.calls)) == ("v1", 2)


def test_refresh_in_an_outage_removes_the_previous_value(
    open_cache, proxy, second_cache, callers, define_function
):
    loader = callers.create_loader()
    load = define_function(open_cache(proxy.url, timeout=0.3), loader)
    other_load = define_function(second_cache, loader)
    assert callers.run(other_load, 1) == "v1"
    proxy.refuse_connections()
    loader.value = "v2"
    assert callers.run(load.refresh, 1) == "v2"
    proxy.listen()
    wait_until(lambda: callers.run(other_load, 1) == "v2")


def test_put_stores_the_result_of_a_call(cache, callers, define_function, redis_py_client):
    loader = callers.create_loader()
    load = define_function(cache, loader)
    assert callers.run(load.put, "stored", key=1, ttl=timedelta(hours=2))
    assert (callers.run(load, 1), loader.calls) == ("stored", [])
    assert 7000 < get_entry_ttl(redis_py_client) <= 7200
    with pytest.raises(keyrail.ArgumentError, match="key is annotated as int"):
        callers.run(load.put, 1, "swapped arguments")


def test_put_passes_ttl_to_a_function_that_has_that_parameter(cache):
    @cache.cached(ttl=60)
    def create_token(ttl: int) -> str:
        return "loaded"

    create_token.put("stored", ttl=5)
    assert [create_token(5), create_token(6)] == ["stored", "loaded"]


def test_methods_bind_their_instance(cache):
    class Account:
        id = 7

        @cache.cached(ttl=60, key="{self.id} {currency}")
        def get_balance(self, currency: str) -> int:
            return 1

    account = Account()
    assert account.get_balance.put(5, "EUR")
    assert (account.get_balance("EUR"), account.get_balance.peek("EUR").value) == (5, 5)
    assert (account.get_balance.refresh("EUR"), account.get_balance("EUR")) == (1, 1)


def test_direct_access_rejects_a_function_of_unknown_mode(cache):
    async def load_value(key: int) -> int:
        return key

    load = cache.cached(ttl=60)(functools.wraps(load_value)(lambda key: load_value(key)))
    with pytest.raises(keyrail.ArgumentError, match=r"peek\(\) cannot tell .* blocking or async"):
        load.peek(1)


def test_ttl_function_sets_each_entry_lifetime(cache, callers, clock):
    region = cache.region("r", int, ttl=lambda seconds: seconds, jitter=0)
    keys = [-5, 0, 10, 1000]
    values = callers.run(region.get_many, [*keys, 1], lambda _: {key: key for key in keys})
    assert list(values.values()) == keys
    clock.now += 11
    statuses = [region.peek(key).status for key in [*keys, 1]]
    assert statuses == ["miss", "miss", "miss", "fresh", "absent"]


@pytest.mark.parametrize("write_method", ["get", "put", "put with ttl"])
def test_long_lived_entry_outlives_the_default_lifetime_of_its_tokens(
    keyrail_cache, keyrail_clock, write_method
):
    ttl = 60 if write_method == "put with ttl" else lambda value: value
    region = keyrail_cache.region("r", int, ttl=ttl, jitter=0, tags=["t:{key}"])
    region.get(0, lambda key: 60)
    if write_method == "get":
        region.get(1.0, lambda key: 86_400)
    else:
        region.put(1.0, 86_400, ttl=86_400 if write_method == "put with ttl" else None)
    keyrail_clock.advance(86_000)
    assert region.peek(1.0).status == "fresh"
    keyrail_clock.advance(400)
    assert region.peek(1.0).status == "miss"


@pytest.mark.parametrize("result", [None, "60", float("nan"), float("inf"), False])
def test_invalid_ttl_result_raises_and_stores_nothing(cache, callers, result):
    region = cache.region("r", ttl=lambda value: result)
    with pytest.raises(keyrail.ArgumentError, match="the result of the ttl function must be"):
        callers.run(region.get, 1, lambda key: "v")
    assert region.peek(1).status == "miss"
