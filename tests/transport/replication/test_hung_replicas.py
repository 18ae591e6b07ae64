"""A hung replica stops writes only while a failover could choose it over an up-to-date one."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from harness.calling import get_outcome, wait_until
from harness.deployments.base import (
    STABILIZE_TIMEOUT_SECONDS,
    StandaloneDeployment,
    suspend_servers,
)
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SERVICE, SentinelDeployment
from harness.lanes import MatrixEntry, list_matrix_entries
from harness.programs import REFERENCE_BUILD
from harness.proxies.fault_proxy import FaultProxy, make_delay_filter
from harness.servers import HOST
from harness.write_recorder import WriteRecorder

pytestmark = [pytest.mark.topologies, pytest.mark.timeout(300)]

LONG_FAILURE_TIMEOUT = 600


def set_failure_timeout(deployment, seconds):
    """Set how long a node must be unresponsive before the deployment declares it failed."""
    if isinstance(deployment, SentinelDeployment):
        for sentinel in deployment.sentinels:
            setting = ("down-after-milliseconds", seconds * 1000)
            deployment.send_command(sentinel, "SENTINEL", "SET", SERVICE, *setting)
    else:
        for node in deployment.get_running_nodes():
            deployment.send_command(node, "CONFIG", "SET", "cluster-node-timeout", seconds * 1000)


def collect_outcomes(db, seconds):
    deadline, outcomes = time.monotonic() + seconds, []
    while time.monotonic() < deadline:
        outcomes.append(get_outcome(lambda: db.incr("k")))
    return outcomes


def assert_no_loss(deployment, recorder):
    report = recorder.verify_outcomes(
        deployment.send_command(deployment.get_primary("k"), "LRANGE", recorder.key, 0, -1)
    )
    assert report.acknowledged
    assert (report.lost, report.duplicated, report.phantom) == ([], [], [])


@pytest.mark.lanes
@pytest.mark.parametrize("matrix_entry", list_matrix_entries("cluster"))
def test_no_write_is_lost_when_the_only_replica_resumes_after_the_primary_dies(matrix_entry):
    with matrix_entry.deploy(node_timeout=15) as cluster:
        primary, (replica,) = cluster.get_primary("k"), cluster.get_replicas("k")
        with WriteRecorder(cluster.url, "{k}ledger", "asyncio") as recorder:
            with suspend_servers(replica):
                time.sleep(7)
                primary.kill()
            wait_until(lambda: cluster.get_primary("k") is replica, STABILIZE_TIMEOUT_SECONDS)
            recorder.wait_for_writes()
        assert_no_loss(cluster, recorder)


@pytest.mark.parametrize("matrix_entry", list_matrix_entries("sentinel", "cluster"))
def test_the_last_replica_is_awaited_until_the_deployment_declares_it_failed(matrix_entry):
    with matrix_entry.deploy() as deployment, keyrail.connect(deployment.url, timeout=1) as db:
        (replica,) = deployment.get_replicas("k")
        set_failure_timeout(deployment, LONG_FAILURE_TIMEOUT)
        wait_until(lambda: get_outcome(lambda: db.incr("k")) == "ok")
        with suspend_servers(replica):
            outcomes = collect_outcomes(db, seconds=6)
            assert "ok" not in outcomes
            assert outcomes[-1] == "not_run"
            with keyrail.connect(deployment.url, timeout=1) as new_client:
                assert get_outcome(lambda: new_client.incr("k")) == "not_run"
            if matrix_entry.topology == "sentinel":
                set_failure_timeout(deployment, 2)
            else:
                for node in deployment.get_primaries():
                    deployment.send_command(node, "CONFIG", "SET", "cluster-node-timeout", 3000)
            wait_until(lambda: get_outcome(lambda: db.incr("k")) == "ok", STABILIZE_TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    "matrix_entry",
    [
        *list_matrix_entries("sentinel"),
        pytest.param(MatrixEntry("cluster", REFERENCE_BUILD), marks=pytest.mark.lanes),
    ],
)
def test_writes_succeed_with_one_responsive_replica_and_persist_after_failover(matrix_entry):
    with matrix_entry.deploy(replicas=2) as deployment:
        primary, (hung_replica, _) = deployment.get_primary("k"), deployment.get_replicas("k")
        set_failure_timeout(deployment, LONG_FAILURE_TIMEOUT)
        with (
            WriteRecorder(deployment.url, "{k}threads", "blocking", rate=20, timeout=30) as threads,
            WriteRecorder(deployment.url, "{k}tasks", "asyncio", timeout=30) as tasks,
        ):
            with suspend_servers(hung_replica):
                threads.wait_for_writes()
                tasks.wait_for_writes()
                assert not threads.reasons + tasks.reasons  # those in flight were confirmed too
                primary.kill()
            set_failure_timeout(deployment, 3)
            wait_until(
                lambda: deployment.get_primary("k") is not primary, STABILIZE_TIMEOUT_SECONDS
            )
        assert_no_loss(deployment, threads)
        assert_no_loss(deployment, tasks)


@pytest.mark.lanes
@pytest.mark.parametrize(
    ("hung_priority", "responsive_priority"), [(1, 100), (100, 0)], ids=["preferred", "sole"]
)
def test_a_hung_replica_that_sentinel_would_prefer_is_awaited(hung_priority, responsive_priority):
    with SentinelDeployment(replicas=2) as deployment:
        set_failure_timeout(deployment, LONG_FAILURE_TIMEOUT)
        priorities = dict(
            zip(deployment.replicas, (hung_priority, responsive_priority), strict=True)
        )
        for replica, priority in priorities.items():
            deployment.send_command(replica, "CONFIG", "SET", "replica-priority", priority)
        wait_until(
            lambda: (
                sum(
                    entry["slave-priority"] != "100" for entry in deployment.get_reported_replicas()
                )
                == 3
            )
        )
        with keyrail.connect(deployment.url, timeout=1) as db:
            wait_until(lambda: get_outcome(lambda: db.incr("k")) == "ok")
            with suspend_servers(deployment.replicas[0]):
                assert "ok" not in collect_outcomes(db, seconds=6)


@pytest.mark.lanes
def test_the_last_replica_is_awaited_after_sentinels_disconnect_from_it():
    """A sentinel disconnects from an unresponsive replica well before it declares it down.

    Each sentinel reconnects within 0.1 s, so they are rarely all disconnected at once.
    """
    with SentinelDeployment("--tcp-backlog", "1") as deployment:
        set_failure_timeout(deployment, LONG_FAILURE_TIMEOUT)
        with (
            keyrail.connect(deployment.url, timeout=1) as db,
            suspend_servers(*deployment.replicas),
        ):
            wait_until(
                lambda: any(
                    "disconnected" in entry["flags"] for entry in deployment.get_reported_replicas()
                ),
                STABILIZE_TIMEOUT_SECONDS,
            )
            assert set(collect_outcomes(db, seconds=2)) == {"not_run"}


@pytest.mark.lanes
def test_a_replica_that_cannot_be_elected_does_not_replace_a_hung_one():
    with ClusterDeployment(replicas=2) as cluster, keyrail.connect(cluster.url, timeout=1) as db:
        hung_replica, other_replica = cluster.get_replicas("k")
        cluster.send_command(other_replica, "CONFIG", "SET", "cluster-replica-no-failover", "yes")
        wait_until(
            lambda: (
                "nofailover" in cluster.send_command(cluster.get_primary("k"), "CLUSTER", "NODES")
            )
        )
        set_failure_timeout(cluster, LONG_FAILURE_TIMEOUT)
        wait_until(lambda: get_outcome(lambda: db.incr("k")) == "ok")
        with suspend_servers(hung_replica):
            assert "ok" not in collect_outcomes(db, seconds=6)


@pytest.mark.parametrize(
    "matrix_entry",
    [
        *list_matrix_entries("sentinel"),
        pytest.param(MatrixEntry("cluster", REFERENCE_BUILD), marks=pytest.mark.lanes),
    ],
)
def test_the_only_write_in_flight_stops_waiting_for_a_hung_replica(matrix_entry):
    """No other write refreshes the replica count, so it expires during each WAIT."""
    with (
        matrix_entry.deploy(replicas=2) as deployment,
        keyrail.connect(deployment.url, timeout=30) as db,
    ):
        set_failure_timeout(deployment, LONG_FAILURE_TIMEOUT)
        db.set("k", 0)
        with suspend_servers(deployment.get_replicas("k")[0]):
            assert db.incr("k") == 1


@pytest.mark.lanes
def test_a_resynchronizing_replica_does_not_replace_a_hung_one():
    with ClusterDeployment(replicas=2) as cluster, keyrail.connect(cluster.url, timeout=1) as db:
        primary, (hung_replica, other_replica) = cluster.get_primary("k"), cluster.get_replicas("k")
        set_failure_timeout(cluster, LONG_FAILURE_TIMEOUT)
        cluster.send_command(
            primary, "CONFIG", "SET", "repl-diskless-sync-delay", LONG_FAILURE_TIMEOUT
        )
        cluster.send_command(
            primary, "DEBUG", "CHANGE-REPL-ID"
        )  # rules out a partial resynchronization
        cluster.send_command(other_replica, "CLIENT", "KILL", "TYPE", "master")
        wait_until(
            lambda: "wait_bgsave" in str(cluster.send_command(primary, "INFO", "replication"))
        )
        wait_until(lambda: get_outcome(lambda: db.incr("k")) == "ok")
        with suspend_servers(hung_replica):
            assert "ok" not in collect_outcomes(db, seconds=6)


@pytest.mark.lanes
def test_writes_continue_when_one_of_two_replicas_is_partitioned_from_the_primary():
    with (
        SentinelDeployment(replicas=2) as deployment,
        FaultProxy(deployment.primary.port) as replication_proxy,
    ):
        set_failure_timeout(deployment, LONG_FAILURE_TIMEOUT)
        for sentinel in deployment.sentinels:  # or they would point the replica past the proxy
            setting = ("failover-timeout", LONG_FAILURE_TIMEOUT * 1000)
            deployment.send_command(sentinel, "SENTINEL", "SET", SERVICE, *setting)
        deployment.send_command(deployment.replicas[0], "REPLICAOF", HOST, replication_proxy.port)
        deployment.wait_until_stable()
        with keyrail.connect(deployment.url, timeout=STABILIZE_TIMEOUT_SECONDS) as db:
            db.incr("k")
            replication_proxy.drop_traffic()
            assert db.incr("k") == 2


@pytest.mark.parametrize(
    "build", [REFERENCE_BUILD, pytest.param("redis-6.2", marks=pytest.mark.lanes)]
)
def test_a_replica_that_lags_by_more_than_one_wait_confirms_writes(connect, build):
    with (
        StandaloneDeployment(build=build) as deployment,
        FaultProxy(deployment.nodes[0].port) as replication_proxy,
    ):
        replica = deployment.add_node("--replicaof", HOST, str(replication_proxy.port))
        wait_until(lambda: deployment.get_replicas("k") == [replica], STABILIZE_TIMEOUT_SECONDS)
        db = connect(deployment.url, confirm_writes=True, timeout=20)
        db.set("k", 0)
        replication_proxy.on_request = make_delay_filter(0.6)
        assert db.incr("k") == 1
        assert deployment.send_command(replica, "GET", "k") == "1"


def test_a_write_in_flight_is_confirmed_once_when_the_replica_resumes(connect):
    with SentinelDeployment() as deployment, ThreadPoolExecutor() as threads:
        db, primary = connect(deployment.url, timeout=60), deployment.primary
        set_failure_timeout(deployment, LONG_FAILURE_TIMEOUT)
        db.set("k", 0)
        with suspend_servers(*deployment.replicas):
            write = threads.submit(db.incr, "k")
            wait_until(lambda: deployment.send_command(primary, "GET", "k") == "1")
            time.sleep(1)  # several WAIT timeouts
            assert not write.done()
        assert (write.result(), db.get("k")) == (1, "1")
