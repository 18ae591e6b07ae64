"""The cache and the Django backend on proxies, old servers and servers that lack commands."""

import contextlib

import pytest
import redis

import keyrail
from harness import servers
from harness.deployments.cluster import ClusterDeployment
from harness.proxies import envoy


def check_cache_operations(cache, callers):
    region, keys = cache.region("r", ttl=600, tags=["user:{id}", "all"]), [*range(30), 30.0]
    load = cache.cached(ttl=600, name="load")(lambda id: version)
    invalidations = [
        lambda: [region.invalidate(*keys), load.invalidate(1)],
        lambda: [cache.invalidate_tag("all"), load.clear()],
        lambda: [region.clear(), load.clear()],
    ]
    for version, invalidate in enumerate(invalidations):
        invalidate()
        for value in (version, "reloaded"):
            values = callers.run(region.get_many, keys, lambda ids, v=value: dict.fromkeys(ids, v))
            assert (values, load(1)) == (dict.fromkeys(keys, version), version)
    assert region.put(1, "put")
    assert region.get(1, str) == "put"


def check_backend_operations(backend, callers):
    keys = [f"key{number}" for number in range(30)]
    for value in ("old", "new"):
        assert callers.run(backend.set_many, dict.fromkeys(keys, value)) == []
        assert callers.run(backend.get_many, keys) == dict.fromkeys(keys, value)
    backend.delete_many(keys[1:])
    assert [backend.add(key, 1) for key in (*keys[:2], "counter")] == [False, True, True]
    assert [backend.incr("counter"), backend.touch("counter", 60)] == [2, True]
    assert [backend.get_or_set("loaded", value) for value in "ab"] == ["a", "a"]


@pytest.mark.parametrize("build", ["redis-6.2", pytest.param("redis-7.0", marks=pytest.mark.lanes)])
def test_cache_and_backend_store_and_invalidate_on_old_redis_versions(
    open_cache, open_backend, callers, build
):
    with servers.create_real_server(build=build) as server:
        check_cache_operations(open_cache(server.url, local=10), callers)
        check_backend_operations(open_backend(server.url), callers)


@pytest.mark.parametrize("build", envoy.BUILDS)
@pytest.mark.parametrize("shard_count", [1, 3])
def test_cache_and_backend_store_and_invalidate_through_sharding_proxy(
    open_cache, open_backend, callers, build, shard_count
):
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(servers.create_real_server()).port for _ in range(shard_count)]
        proxy = stack.enter_context(envoy.create_envoy(build, ports))
        cache, backend = open_cache(proxy.url), open_backend(proxy.url)
        check_cache_operations(cache, callers)
        check_backend_operations(backend, callers)
        if shard_count == 1:
            cache.clear(), backend.clear()
            assert backend.get("key0") is None
        for clear in (cache.clear, backend.clear) if shard_count > 1 else ():
            with pytest.raises(keyrail.UnsupportedError, match="SCAN"):
                clear()
            assert backend.get("key0") == "new"


@pytest.mark.parametrize("build", envoy.BUILDS)
def test_unreachable_proxy_upstream_causes_miss(open_cache, open_backend, callers, build):
    with servers.create_real_server() as server, envoy.create_envoy(build, [server.port]) as proxy:
        region = open_cache(proxy.url, timeout=0.3).region("r", ttl=600)
        backend = open_backend(proxy.url, timeout=0.3)
        region.put(1, "old"), backend.set("key", "old")
        server.kill()
        assert callers.run(region.fetch, 1, str).status == "unavailable"
        assert callers.run(region.get_many, [1], lambda keys: {1: "loaded"}) == {1: "loaded"}
        assert (callers.run(backend.get, "key"), backend.get_many(["key"])) == (None, {})


def test_server_without_scripting_stores_nothing(open_cache, open_backend, caplog):
    renames = ["--rename-command", "EVAL", "", "--rename-command", "EVALSHA", ""]
    with servers.create_real_server(*renames) as server, redis.Redis(port=server.port) as client:
        region, backend = open_cache(server.url).region("r", ttl=600), open_backend(server.url)
        assert [region.get(1, lambda key, v=value: v) for value in "ab"] == ["a", "b"]
        assert not region.put(1, "value")
        for write in (backend.set, backend.add):
            with pytest.raises(keyrail.UnsupportedError, match="EVAL"):
                write("key", "value")
        assert (client.keys(), "EVAL" in caplog.text) == ([], True)


def test_cluster_without_wait_stores_nothing_unless_confirmation_is_disabled(
    open_cache, open_backend, callers, caplog
):
    with ClusterDeployment("--rename-command", "WAIT", "") as cluster:
        region = open_cache(cluster.url).region("strict", ttl=600)
        assert [callers.run(region.get, 1, lambda key, v=value: v) for value in "ab"] == ["a", "b"]
        assert "confirm_writes=false" in caplog.text
        with pytest.raises(keyrail.UnsupportedError, match="confirm_writes=false"):
            open_backend(cluster.url).set("key", "value")
        url = f"{cluster.url}?confirm_writes=false"
        check_cache_operations(open_cache(url), callers)
        check_backend_operations(open_backend(url), callers)
