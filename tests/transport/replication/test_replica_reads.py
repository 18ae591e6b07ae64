"""`read_from="replica"`: which calls reach a replica, and the fallback to the primary."""

import time

import pytest

import keyrail
from harness.calling import wait_until
from harness.deployments.base import (
    STABILIZE_TIMEOUT_SECONDS,
    StandaloneDeployment,
    extend_url,
    suspend_servers,
)
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SentinelDeployment
from harness.lanes import list_matrix_entries
from harness.proxies.fault_proxy import FaultProxy
from harness.servers import HOST
from keyrail.catalog import COMMAND_SPECS
from keyrail.client.policy.acl import get_account_names, render_acl_file
from keyrail.transport.call import build_internal_call
from keyrail.transport.refresher import STABLE_TTL_SECONDS
from keyrail.transport.replica_reads import is_replica_read

pytestmark = pytest.mark.topologies

READ_ONLY_SCRIPT = keyrail.Script("return redis.call('GET', KEYS[1])", str, read_only=True)


def count_calls(deployment, nodes, command):
    stats = [deployment.send_command(node, "INFO", "commandstats") for node in nodes]
    return sum(entry.get(f"cmdstat_{command}", {}).get("calls", 0) for entry in stats)


def wait_until_replica_serves(deployment, db, replica, key="k"):
    def is_served():
        call_count = count_calls(deployment, [replica], "get")
        db.get(key)
        return count_calls(deployment, [replica], "get") > call_count

    wait_until(is_served, STABILIZE_TIMEOUT_SECONDS)


@pytest.fixture
def diverged_deployment():
    """A primary and a replica on which the key "k" holds the node's role."""
    with StandaloneDeployment("--replica-read-only", "no") as deployment:
        primary = deployment.nodes[0]
        deployment.send_command(
            primary, "SET", "k", "primary"
        )  # first, so that it arrives in the snapshot
        replica = deployment.add_node("--replicaof", HOST, str(primary.port))
        wait_until(lambda: deployment.is_synced_with(replica, primary), STABILIZE_TIMEOUT_SECONDS)
        deployment.send_command(replica, "SET", "k", "replica")
        yield deployment


@pytest.fixture
def db(connect, diverged_deployment):
    client = connect(diverged_deployment.url, read_from="replica", timeout=10)
    wait_until(lambda: client.get("k") == "replica")
    return client


def test_only_reads_outside_transactions_go_to_the_replica(db, connect, diverged_deployment):
    assert connect(diverged_deployment.url).get("k") == "primary"
    assert db.with_timeout(5).get("k") == "replica"
    assert db.evalsha(READ_ONLY_SCRIPT, ["k"]) == "replica"
    with db.batch() as batch:
        reads = [batch.get("k"), batch.evalsha(READ_ONLY_SCRIPT, ["k"])]
    assert [read.result() for read in reads] == ["replica"] * 2
    with db.batch() as batch:
        batch.set("other", 1)
        read_after_write = batch.get("k")
    with db.transaction() as transaction:
        read_in_transaction = transaction.get("k")
    assert (read_after_write.result(), read_in_transaction.result()) == ("primary", "primary")
    assert diverged_deployment.count_errors("READONLY") == 0


def test_scans_go_to_the_primary(db, diverged_deployment):
    db.sadd("members", "a")
    diverged_deployment.send_command(diverged_deployment.nodes[1], "SADD", "replica-only", "b")
    assert sorted(db.scan_iter(count=1)) == ["k", "members"]
    assert list(db.sscan_iter("replica-only")) == []


def test_no_cursor_or_index_status_is_read_from_a_replica():
    names = [name for name in COMMAND_SPECS if "SCAN" in name or "CURSOR" in name] + ["FT.INFO"]
    assert [
        name for name in names if is_replica_read(build_internal_call(COMMAND_SPECS[name]))
    ] == []


def test_reads_go_to_the_primary_while_keys_are_watched(db):
    with db.transaction(watch="k") as transaction:
        assert db.get("k") == "primary"
        transaction.set("other", 1)
    wait_until(lambda: db.get("k") == "replica")


def test_reads_go_to_the_primary_while_a_lock_is_held(db):
    with (lock := db.lock("job")):
        assert db.get("k") == "primary"
        lock.extend()
    wait_until(lambda: db.get("k") == "replica")


def test_the_cache_never_reads_from_a_replica(diverged_deployment):
    url = extend_url(diverged_deployment.url, read_from="replica")
    with keyrail.connect(url) as client:
        wait_until(lambda: client.get("k") == "replica")
        diverged_deployment.send_command(diverged_deployment.nodes[1], "CONFIG", "RESETSTAT")
        for target in (url, client):
            with keyrail.Cache(target, timeout=10) as cache:
                region = cache.region("numbers", int, ttl=60)
                region.invalidate(1)
                assert [region.get(1, lambda _: 7), region.get(1, lambda _: 8)] == [7, 7]
                cache.clear()
                assert region.get(1, lambda _: 9) == 9
    stats = diverged_deployment.send_command(diverged_deployment.nodes[1], "INFO", "stats")
    assert count_calls(diverged_deployment, diverged_deployment.nodes[1:], "mget") == 0
    assert stats["total_connections_received"] == 0


def test_reads_fall_back_while_the_replica_is_hung_or_dead(connect, diverged_deployment):
    db, replica = (
        connect(diverged_deployment.url, read_from="replica", timeout=4),
        diverged_deployment.nodes[1],
    )
    wait_until(lambda: db.get("k") == "replica")
    with suspend_servers(replica):
        assert [db.get("k") for _ in range(20)] == ["primary"] * 20
    wait_until(lambda: db.get("k") == "replica")
    replica.kill()
    assert [db.get("k") for _ in range(20)] == ["primary"] * 20


def test_reads_continue_on_the_replica_while_the_primary_is_down(db, diverged_deployment):
    diverged_deployment.nodes[0].kill()
    deadline = time.monotonic() + 1.5 * STABLE_TTL_SECONDS  # outlasts the list of usable replicas
    while time.monotonic() < deadline:
        assert db.get("k") == "replica"
        time.sleep(0.05)


def test_replica_partitioned_from_its_primary_is_not_used(connect):
    with StandaloneDeployment("--replica-read-only", "no") as deployment:
        primary = deployment.nodes[0]
        with FaultProxy(primary.port) as replication_proxy:
            replica = deployment.add_node("--replicaof", HOST, str(replication_proxy.port))
            wait_until(
                lambda: deployment.is_synced_with(replica, primary), STABILIZE_TIMEOUT_SECONDS
            )
            db = connect(deployment.url, read_from="replica", timeout=10)
            db.set("k", "old")
            wait_until_replica_serves(deployment, db, replica)
            replication_proxy.on_reply = lambda data: b""
            db.set("k", "new")
            wait_until(lambda: db.get("k") == "new")
            assert (
                deployment.send_command(replica, "INFO", "replication")["master_link_status"]
                == "up"
            )


def test_without_replicas_reads_go_to_the_primary(connect):
    db = connect("memory://no-replicas?read_from=replica")
    db.set("k", "v")
    assert [db.get("k") for _ in range(3)] == ["v"] * 3


@pytest.mark.parametrize("matrix_entry", list_matrix_entries("sentinel", "cluster"))
def test_reads_follow_the_replica_through_a_failover(connect, matrix_entry):
    with matrix_entry.deploy() as deployment:
        db = connect(extend_url(deployment.url, read_from="replica"), timeout=10)
        primary, (replica,) = deployment.get_primary("k"), deployment.get_replicas("k")
        db.set("k", "v")
        wait_until_replica_serves(deployment, db, replica)
        assert f"{HOST}:{replica.port}" in {stats.address for stats in db.pool_stats()}
        deployment.promote(*["k"] * (matrix_entry.topology == "cluster"))
        assert db.get("k") == "v"
        wait_until_replica_serves(deployment, db, primary)
        assert db.get("k") == "v"


def test_reads_are_spread_over_the_replicas_and_closing_disconnects_them():
    with SentinelDeployment(replicas=2) as deployment:
        with keyrail.connect(deployment.url, read_from="replica", timeout=10) as db:
            for replica in deployment.replicas:
                wait_until_replica_serves(deployment, db, replica)
        for replica in deployment.replicas:
            wait_until(
                lambda node=replica: (
                    "keyrail" not in deployment.send_command(node, "CLIENT", "LIST")
                )
            )


def test_a_cluster_splits_reads_by_shard_and_follows_a_moved_slot(connect):
    with ClusterDeployment() as cluster:
        db, keys = connect(cluster.url, read_from="replica", timeout=10), list("abcdefk")
        for key in keys:
            db.set(key, key)
        replicas = cluster.nodes[3:]
        wait_until(
            lambda: (
                db.mget(keys) == keys
                and all(count_calls(cluster, [replica], "mget") for replica in replicas)
            )
        )
        cluster.move_slot("k")
        cluster.wait_until_stable()
        assert db.get("k") == "k"
        wait_until_replica_serves(cluster, db, cluster.get_replicas("k")[0])
        for replica in replicas:
            replica.kill()
        assert db.mget(keys) == keys


def test_the_generated_accounts_may_read_from_a_cluster_replica():
    passwords = dict.fromkeys(get_account_names("shop").values(), "secret")
    account = next(
        line for line in render_acl_file("shop", passwords).splitlines() if "-ordinary" in line
    )
    assert "+readonly" in account.split()
