"""Discovery of the primary through the sentinels, and reconnection after a failover."""

from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import pytest

import keyrail
from harness.calling import wait_until
from harness.deployments.base import extend_url, suspend_servers
from harness.deployments.sentinel import SERVICE, SentinelDeployment
from harness.lanes import list_matrix_entries
from harness.proxies.fault_proxy import FaultProxy
from harness.servers import HOST
from keyrail.transport import retry
from keyrail.transport.topology.sentinel import reports, topology

pytestmark = pytest.mark.topologies


@pytest.fixture(params=list_matrix_entries("sentinel"))
def matrix_entry(request):
    return request.param


def test_sentinels_use_separate_credentials(connect, matrix_entry):
    options = ["--requirepass", "for-data", "--masterauth", "for-data"]
    with matrix_entry.deploy(
        *options,
        account=("default", "for-data"),
        directives=[f"sentinel auth-pass {SERVICE} for-data"],
        sentinel_password="for&sentinels",
    ) as deployment:
        url = extend_url(f"{deployment.url}/3", ":for-data")
        with pytest.raises(keyrail.AuthError, match="sentinel_password"):
            connect(url).get("k")
        connect(extend_url(url, sentinel_password="for&sentinels")).set("k", "v")
        assert "db3" in deployment.send_command(deployment.primary, "INFO", "keyspace")


def test_incorrect_sentinel_url_raises_config_error(connect):
    with SentinelDeployment() as deployment:
        with pytest.raises(keyrail.ConfigError, match="does not monitor the service"):
            connect(deployment.url + "x").get("k")
        with pytest.raises(keyrail.ConfigError, match="is not a sentinel"):
            connect(deployment.build_url(deployment.nodes, f"/{SERVICE}")).get("k")
        with pytest.raises(keyrail.ConfigError, match="sentinel_tls"):
            connect(extend_url(deployment.url, sentinel_tls="perhaps"))


def test_connected_client_calls_succeed_without_responsive_sentinels(connect, matrix_entry):
    with matrix_entry.deploy() as deployment:
        with suspend_servers(deployment.sentinels[0]):
            db = connect(deployment.url)
            assert db.incr("n") == 1
        for sentinel in deployment.sentinels:
            sentinel.kill()
        deployment.send_command(deployment.nodes[0], "CLIENT", "KILL", "TYPE", "normal")
        wait_until(lambda: db.get("n"))
        assert db.incr("n") == 2
        with pytest.raises(keyrail.ConnectionFailed, match="sentinel") as error_info:
            connect(deployment.url, timeout=0.5).incr("n")
        assert error_info.value.outcome == "not_run"


def test_timeout_error_names_unresponsive_sentinels(connect):
    with SentinelDeployment() as deployment, suspend_servers(*deployment.sentinels):
        with pytest.raises(keyrail.DeadlineExceeded, match="sentinel") as error_info:
            connect(deployment.url, timeout=0.3).get("k")
        assert error_info.value.outcome == "not_run"


def test_new_client_does_not_wait_for_a_suspended_sentinel_majority(connect, matrix_entry):
    with matrix_entry.deploy() as deployment, suspend_servers(*deployment.sentinels[1:]):
        db = connect(deployment.url, timeout=600)  # longer than a test may take
        assert (db.get("n"), db.incr("n")) == (None, 1)


def test_fast_sentinel_with_a_stale_epoch_does_not_block_writes(connect, monkeypatch):
    async def query_sentinel_with_stale_epoch(sentinel, service, deadline):
        actual_report = await reports.query_sentinel(sentinel, service, deadline)
        if sentinel.address.port == deployment.sentinels[0].port:
            return actual_report._replace(primary=actual_report.replicas[0].address)
        await sentinel.runtime.sleep(0.4)
        return actual_report._replace(epoch=actual_report.epoch + 1)

    monkeypatch.setattr(topology, "query_sentinel", query_sentinel_with_stale_epoch)
    with SentinelDeployment() as deployment:
        deployment.replicas[0].kill()
        assert connect(deployment.url, timeout=15).incr("n") == 1


def test_replica_that_sentinels_do_not_list_is_still_awaited(connect):
    with SentinelDeployment() as deployment:
        (replica,) = deployment.replicas
        deployment.send_command(replica, "CONFIG", "SET", "replica-announced", "no")
        wait_until(lambda: not deployment.get_reported_replicas())
        with suspend_servers(*deployment.sentinels[1:]):
            deployment.send_command(replica, "REPLICAOF", "NO", "ONE")
            with pytest.raises(keyrail.Unconfirmed):
                connect(deployment.url, timeout=1).incr("n")


def test_a_node_that_is_not_a_primary_serves_no_read(connect, matrix_entry):
    with matrix_entry.deploy() as deployment, suspend_servers(deployment.replicas[0]):
        deployment.send_command(deployment.primary, "REPLICAOF", HOST, deployment.nodes[1].port)
        with pytest.raises(keyrail.ConnectionFailed, match="not the primary"):
            connect(deployment.url, timeout=1).get("k")


def test_timeout_of_the_final_attempt_keeps_the_earlier_error(connect, real_redis, monkeypatch):
    def delay_until_near_deadline(_):
        proxy.listen()
        proxy.drop_traffic()
        monkeypatch.setattr(retry, "get_backoff_delay", lambda _: 60)
        return deadline - monotonic() - 0.05

    with FaultProxy(real_redis.port) as proxy:
        proxy.refuse_connections()
        monkeypatch.setattr(retry, "get_backoff_delay", delay_until_near_deadline)
        db = connect(proxy.url, timeout=1)
        deadline = monotonic() + 1
        with pytest.raises(keyrail.ConnectionFailed, match="refused"):
            db.get("k")


@pytest.mark.parametrize("confirm_writes", [True, pytest.param(False, marks=pytest.mark.lanes)])
def test_client_disconnects_from_demoted_primary_without_sentinel_events(
    connect, matrix_entry, confirm_writes
):
    acl_user = "user no-subscribe on >pw +@all -subscribe"
    with matrix_entry.deploy(directives=[acl_user]) as deployment:
        url = extend_url(deployment.url, sentinel_username="no-subscribe", sentinel_password="pw")
        db, former_primary = connect(url, confirm_writes=confirm_writes), deployment.primary
        assert db.incr("n") == 1
        wait_until(lambda: deployment.send_command(deployment.replicas[0], "GET", "n"))
        deployment.send_command(former_primary, "REPLICAOF", HOST, deployment.promote().port)
        assert db.incr("n") == 2
        assert deployment.send_command(deployment.primary, "GET", "n") == "2"


def test_idle_connections_switch_primary_on_a_sentinel_failover_event(connect, matrix_entry):
    """With default timers, the former primary keeps serving for longer than this test runs."""
    with matrix_entry.deploy(short_timers=False) as deployment, ThreadPoolExecutor() as threads:
        db, former_primary = connect(deployment.url), deployment.primary
        pop_future = threads.submit(db.blpop, "jobs", timeout=30)
        with db.subscribe("news") as subscription:
            wait_until(
                lambda: deployment.send_command(former_primary, "INFO", "clients")[
                    "blocked_clients"
                ]
            )
            new_primary = deployment.promote(leader=2)
            assert isinstance(subscription.get(timeout=30), keyrail.Gap)
            deployment.send_command(new_primary, "PUBLISH", "news", "moved")
            assert subscription.get(timeout=10).data == "moved"
        assert pop_future.exception().outcome == "unknown"
        assert deployment.send_command(former_primary, "ROLE")[0] == "master"


@pytest.mark.lanes
def test_client_falls_back_to_the_seed_when_every_node_is_replaced(connect):
    with (
        SentinelDeployment() as old_deployment,
        FaultProxy(old_deployment.sentinels[0].port) as seed_proxy,
    ):
        db = connect(f"redis+sentinel://{HOST}:{seed_proxy.port}/{SERVICE}")
        old_deployment.promote()  # the new deployment's epoch will be lower
        assert db.incr("n") == 1
        with SentinelDeployment() as new_deployment:
            seed_proxy.upstream_port = new_deployment.sentinels[0].port
            for server in [*old_deployment.sentinels, *old_deployment.nodes]:
                server.kill()
            assert db.get("n") is None
            assert db.incr("n") == 1
