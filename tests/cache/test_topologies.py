"""The cache under Sentinel and Cluster."""

import asyncio

import pytest

from harness.caching import get_results
from harness.calling import wait_until
from harness.deployments.base import suspend_servers
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SentinelDeployment
from harness.django_backends import create_backend
from keyrail.cache import Status
from keyrail.cache.storage import breaker

pytestmark = pytest.mark.lanes


@pytest.fixture(scope="module")
def cluster():
    with ClusterDeployment(node_timeout=30) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def sentinel():
    with SentinelDeployment() as sentinel:
        yield sentinel


@pytest.fixture(params=["cluster", "sentinel"])
def deployment(request):
    deployment = request.getfixturevalue(request.param)
    deployment.flush_all()
    return deployment


def create_region(cache):
    return cache.region("things", ttl=600, tags=["thing:{id}", "all"])


def test_loads_and_invalidations_are_visible_to_all_processes(open_cache, deployment, callers):
    cache, other_cache = open_cache(deployment.url, local=100), open_cache(deployment.url)
    region = create_region(cache)
    loader = callers.create_loader(lambda keys: dict.fromkeys(keys, version))
    for version, change in enumerate([
        (create_region(other_cache).invalidate, *range(50)),
        (other_cache.invalidate_tag, "all"),
        (create_region(other_cache).clear,),
        (other_cache.clear,),
    ]):  # fmt: skip
        callers.run(*change)
        expected, hit_count = dict.fromkeys(range(50), version), region.stats().local_hits
        assert callers.run(create_region(other_cache).get_many, range(50), loader.load) == expected
        wait_until(
            lambda expected=expected, hit_count=hit_count: (
                callers.run(region.get_many, range(50), loader.load) == expected
                and region.stats().local_hits >= hit_count + 50
            )
        )
    assert len(loader.calls) == 4


def test_only_invalidations_wait_for_replicas(open_cache, deployment, callers):
    region, loader = create_region(open_cache(deployment.url)), callers.create_loader(seconds=0.02)
    callers.run(region.get, 0, str)  # a new client first checks that WAIT is allowed
    wait_count = deployment.count_calls("wait")
    assert (
        get_results([callers.submit_call(region.get, 1, loader.load) for _ in range(20)])
        == ["v1"] * 20
    )
    assert (len(loader.calls), deployment.count_calls("wait")) == (1, wait_count)
    assert callers.run(region.invalidate, 1)
    assert deployment.count_calls("wait") > wait_count


def test_django_backend_returns_expected_results_on_cluster_and_sentinel(deployment, callers):
    cache = create_backend(deployment.url)
    values = {f"k{n}": n for n in range(50)}
    assert callers.run(cache.set_many, values) == []
    assert callers.run(cache.get_many, values) == values
    callers.run(cache.delete_many, list(values)[1:])
    assert (callers.run(cache.incr, "k0"), len(callers.run(cache.get_many, values))) == (1, 1)
    callers.run(cache.clear)
    assert callers.run(cache.get_many, values) == {}


def test_unresponsive_cluster_node_affects_only_its_own_entries(
    open_cache, cluster, callers, monkeypatch
):
    cluster.flush_all()
    monkeypatch.setattr(breaker, "RETRY_DELAY_SECONDS", 600)
    cache, loader = open_cache(cluster.url, timeout=1), callers.create_loader()
    region = cache.region("spread", ttl=600)
    for key in range(30):
        callers.run(region.get, key, loader.load)
    entry_nodes = [cluster.get_primary(region._get_entry_keys(key).name) for key in range(30)]
    assert set(entry_nodes) == set(cluster.get_primaries())
    dead_node = (set(entry_nodes) - {cluster.get_primary("test:cache:spread:region")}).pop()
    with suspend_servers(dead_node):
        statuses = [callers.run(region.fetch, key, loader.load).status for key in range(30)]
    assert statuses == [
        Status.UNAVAILABLE if node is dead_node else Status.FRESH for node in entry_nodes
    ]


def test_local_tier_ignores_replies_from_node_importing_its_first_slot(open_cache):
    with ClusterDeployment(node_timeout=30) as cluster:
        local_region = open_cache(cluster.url, local=10).region("r", ttl=600)
        remote_region = open_cache(cluster.url, confirm_writes=False).region("r", ttl=600)
        remote_region.put(1, "v1")
        name = local_region._get_entry_keys(1).name
        with cluster.migrate_slot(name, cluster.add_primary()) as migration:
            migration.move_keys(name)
            wait_until(lambda: local_region.get(2, str) and local_region.stats().local_hits)
            assert local_region.get(1, str) == "v1"
            assert remote_region.put(1, "v2")
            wait_until(lambda: local_region.get(1, str) == "v2")


def test_invalidation_discards_cold_region_load_across_failover(open_cache, deployment, callers):
    local_region, remote_region = (
        open_cache(deployment.url).region("r", ttl=600, lease=600) for _ in range(2)
    )
    for key in range(100, 110):
        callers.run(local_region.get, key, str)
    loader = callers.create_loader()
    resume_event = loader.suspend_next_load()
    slow_call = callers.submit_call(local_region.get, 1, loader.load)
    loader.wait_for_calls(1)
    remote_region.invalidate(1)
    if isinstance(deployment, ClusterDeployment):
        deployment.promote(local_region._get_entry_keys(1).name)
    else:
        deployment.promote()
    deployment.wait_until_stable()
    resume_event.set()
    get_results([slow_call])
    assert [region.get(1, lambda key: "v2") for region in (local_region, remote_region)] == [
        "v2",
        "v2",
    ]


@pytest.mark.parametrize("deployment_class", [ClusterDeployment, SentinelDeployment])
def test_failover_preserves_entries(open_cache, deployment_class):
    # Not the shared cluster: its primaries vote for a shard only once in two node timeouts.
    with deployment_class() as deployment:
        region = open_cache(deployment.url).region("r", ttl=600)
        assert region.put(1, "kept")
        if isinstance(deployment, ClusterDeployment):
            deployment.promote(region._get_entry_keys(1).name)
        else:
            deployment.promote()
        deployment.wait_until_stable()
        assert region.get(1, str) == "kept"


def test_event_loop_paused_during_failover_reads_from_new_primary(open_cache):
    with SentinelDeployment(short_timers=False) as sentinel, asyncio.Runner() as runner:
        region = open_cache(sentinel.url).region("r", ttl=600)
        assert runner.run(region.aput(1, "old"))
        assert runner.run(region.aget(1, str)) == "old"
        former_primary = sentinel.primary
        sentinel.promote()
        open_cache(sentinel.url, confirm_writes=False).region("r", ttl=600).invalidate(1)
        assert sentinel.send_command(former_primary, "ROLE")[0] == "master"
        assert runner.run(region.aget(1, lambda key: "new")) == "new"


def test_tag_invalidation_survives_restart_of_its_node(open_cache):
    with ClusterDeployment(node_timeout=30) as cluster:
        cache = open_cache(cluster.url)
        region = cache.region("r", ttl=600, tags=["user:{id}"])
        key, node = next(
            (key, nodes[-1])
            for key in range(100)
            for entry_keys in [region._get_entry_keys(key)]
            for nodes in [
                [cluster.get_primary(name) for name in (entry_keys.name, *entry_keys.tokens)]
            ]
            if nodes[-1] not in nodes[:-1]
        )
        region.get(key, lambda key: "old")
        cluster.send_command(node, "SAVE")
        cache.invalidate_tag(f"user:{key}")
        node.kill()
        node.start()
        cluster.wait_until_stable()
        assert region.get(key, lambda key: "new") == "new"
