"""Result tags and `refresh` on each type of deployment, and through faults."""

import subprocess
import sys

import pytest

from harness import postgres
from harness.caching import get_results
from harness.calling import wait_until
from harness.lanes import MatrixEntry
from harness.proxies.fault_proxy import drop_data, forward_data
from tests.cache.test_result_tags import open_region

NAMES = [f"user:{number}" for number in range(20)]

KILLED_LOADER = """
import os, signal, sys, keyrail
cache = keyrail.Cache(sys.argv[1], namespace="test", timeout=10)
region = cache.region("r", list[str], ttl=60, lease=0.2, result_tags=lambda names: names)
region.get(1, lambda key: os.kill(os.getpid(), signal.SIGKILL))
"""


def check_invalidation_wins(cache, callers, inject_fault=lambda: None):
    """Invalidate a result tag during a load, and then call `inject_fault` before the load ends."""
    region, loader = open_region(cache, lease=100), callers.create_loader(NAMES)
    resume_event = loader.suspend_next_load()
    future = callers.submit_call(region.fetch, 1, loader.load)
    loader.wait_for_calls(1)
    loader.value = NAMES[::-1]
    cache.invalidate_tag(NAMES[-1])
    inject_fault()
    resume_event.set()
    assert not get_results([future])[0].write

    def is_new_value_cached():
        result = callers.run(region.fetch, 1, loader.load)
        assert result.value == NAMES[::-1]
        return result.status == "fresh"

    wait_until(is_new_value_cached, 30)
    cache.invalidate_tag(NAMES[0])
    assert region.peek(1).status == "miss"


@pytest.mark.lanes
def test_invalidation_wins_on_a_cluster(open_cache, callers):
    with MatrixEntry("cluster", "redis-7.4").deploy() as deployment:
        check_invalidation_wins(open_cache(deployment.url), callers)


@pytest.mark.lanes
def test_invalidation_wins_through_a_sentinel_failover(open_cache, callers):
    def kill_primary():
        (former_primary := deployment.primary).kill()
        deployment.wait_for_new_primary(former_primary)

    with MatrixEntry("sentinel", "redis-7.4").deploy() as deployment:
        check_invalidation_wins(open_cache(deployment.url), callers, kill_primary)


@pytest.mark.lanes
def test_invalidation_wins_when_the_postgresql_gateway_is_killed(open_cache, callers, postgresql):
    def restart_gateway():
        gateway.kill()
        gateway.start()
        postgres.connect_when_ready(gateway).close()

    url, schema = postgresql(postgres.BUILDS[0]).url, postgres.generate_schema_name()
    with postgres.create_gateway(url, "--schema", schema) as gateway:
        postgres.connect_when_ready(gateway).close()
        check_invalidation_wins(open_cache(gateway.url), callers, restart_gateway)


def test_load_whose_replies_are_dropped_does_not_undo_an_invalidation(
    open_cache, proxy, second_cache
):
    region, other_region = (
        open_region(open_cache(proxy.url, timeout=0.3)),
        open_region(second_cache),
    )

    def load_outdated_value(key):
        second_cache.invalidate_tag("ann")
        proxy.on_reply = drop_data
        return ["ann"]

    assert not region.fetch(1, load_outdated_value).write
    proxy.on_reply = forward_data
    assert other_region.peek(1).status == "miss"


def test_another_process_loads_after_the_loader_is_killed(cache, redis_url, redis_py_client):
    subprocess.run([sys.executable, "-c", KILLED_LOADER, redis_url])
    assert redis_py_client.ttl("test:cache:#:log") > 0
    assert open_region(cache).fetch(1, lambda key: ["ann"]).write
