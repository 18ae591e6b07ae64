"""Creating, disabling and closing a cache."""

import pytest

import keyrail
from keyrail.cache import Reason, Status


@pytest.mark.parametrize("connect", [keyrail.connect, keyrail.connect_async])
def test_borrowed_client_serves_blocking_and_async_callers_and_stays_open(
    redis_url, redis_py_client, callers, connect
):
    policy = keyrail.Policy(allow_prefixes="shop:")
    client, loader = connect(redis_url, namespace="shop", policy=policy), callers.create_loader()
    with keyrail.Cache(client, namespace="eu", timeout=10) as cache:
        region = cache.region("r", ttl=60)
        assert callers.run(region.get, 1, loader.load) == region.get(1, str) == "v1"
        assert all(name.startswith("shop:eu:cache:r:") for name in redis_py_client.scan_iter())
        cache.clear()
        assert region.get(1, str) == "1"
    assert not client._core.router.closed
    with pytest.raises(keyrail.ClosedError):
        callers.run(region.get, 1, loader.load)


def test_read_only_client_reads_and_loads_but_does_not_write(
    cache, open_cache, redis_url, redis_py_client
):
    cache.region("r", ttl=60).put(1, "cached")
    region = open_cache(redis_url, policy=keyrail.Policy(allow_write=False)).region("r", ttl=60)
    assert (region.get(1, str), region.fetch(2, str).write.reason) == ("cached", Reason.REFUSED)
    assert len(redis_py_client.keys()) == 2
    with pytest.raises(keyrail.PolicyError):
        region.invalidate(1)


def test_clear_preserves_other_namespaces(open_cache, redis_url):
    caches = [open_cache(redis_url, namespace=name) for name in ("a*", "ab", "a*:cache")]
    regions = [cache.region("r", ttl=60) for cache in caches]
    for region in regions:
        region.put(1, "kept")
    caches[0].clear()
    assert [region.get(1, str) for region in regions] == ["1", "kept", "kept"]


def test_disabled_cache_calls_loaders_and_opens_no_connection(proxy, callers, monkeypatch):
    monkeypatch.delenv("KEYRAIL_URL", raising=False)
    for cache in (keyrail.Cache(enabled=False), keyrail.Cache(proxy.url, enabled=False, local=9)):
        region, loader = cache.region("r", ttl=60), callers.create_loader({1: "v1"})
        cached_function = cache.cached(ttl=60, name="f")(loader.load)
        assert callers.run(region.fetch, 1, loader.load).status is Status.UNAVAILABLE
        assert callers.run(region.get_many, [1, 2], loader.load) == callers.run(cached_function, 1)
        assert len(loader.calls) == 3
        writes = [(region.put, 1, 1), (region.invalidate, 1), (region.clear,), (cache.clear,)]
        for write in [*writes, (cache.invalidate_tag, "t"), (cached_function.invalidate, 1)]:
            assert callers.run(*write).reason is Reason.DISABLED
        callers.run(cache.close)
    assert proxy.accepted_count == 0


def test_closed_cache_raises_closed_error(open_cache, proxy, callers):
    cache, loader = open_cache(proxy.url), callers.create_loader()
    region = cache.region("r", ttl=60)
    callers.run(region.get, 1, loader.load)
    callers.run(cache.close)
    for call in [(region.get, 1, loader.load), (region.invalidate, 1), (region.put, 1, 1)] * 2:
        assert isinstance(callers.submit_call(*call).exception(30), keyrail.ClosedError)


@pytest.mark.parametrize(
    "options",
    [
        {"local": -1},
        {"local": True},
        {"secret": ""},
        {"timeout": 0},
        {"namespace": "{a}"},
        {"x": 1},
    ],
    ids=str,
)
def test_invalid_cache_option_raises_error_that_names_it(options):
    with pytest.raises(keyrail.ConfigError, match=next(iter(options))):
        keyrail.Cache("memory://", **options)


def test_blocking_get_rejects_async_loader(cache):
    async def load_value(key): ...

    with pytest.raises(keyrail.ArgumentError, match="aget"):
        cache.region("r", ttl=60).get(1, load_value)
