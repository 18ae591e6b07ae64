"""Sentinel and Cluster through redis-py's own classes."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

import keyrail
import keyrail.redis
from harness.calling import wait_until
from harness.deployments.base import suspend_servers
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SERVICE, SentinelDeployment
from harness.servers import HOST

pytestmark = pytest.mark.topologies

KEYS = [f"key:{number}".encode() for number in range(30)]


@pytest.fixture(scope="module")
def service():
    with SentinelDeployment(sentinel_password="secret") as deployment:
        yield deployment


@pytest.fixture
def sentinel(api, service):
    service.flush_all()
    addresses = [(HOST, sentinel.port) for sentinel in service.sentinels]
    return api.Sentinel(addresses, sentinel_kwargs={"password": "secret"}, socket_timeout=20)


@pytest.fixture(scope="module")
def shared_cluster():
    with ClusterDeployment() as deployment:
        yield deployment


@pytest.fixture
def cluster(api, adopt, shared_cluster):
    shared_cluster.flush_all()
    port = shared_cluster.get_primaries()[0].port
    return adopt(api.RedisCluster(host=HOST, port=port, namespace="shop", socket_timeout=20))


def test_every_kind_of_write_waits_for_replicas(sentinel, adopt, service):
    primary = adopt(sentinel.master_for(SERVICE, socket_timeout=1))
    wait_until(lambda: primary.rpush("jobs", "a"))
    pipeline = primary.pipeline()
    pipeline.watch("count")
    pipeline.multi()
    pipeline.incr("count")
    with suspend_servers(*service.replicas), ThreadPoolExecutor(3) as threads:
        writes = [threads.submit(pipeline.execute), threads.submit(primary.incr, "other")]
        assert threads.submit(primary.lpop, "jobs").result() == b"a"  # raising would lose it
        for write in writes:
            with pytest.raises(redis.ConnectionError, match="failover may undo") as raised:
                write.result()
            assert raised.value.outcome == "unknown"
    service.wait_until_stable()


def test_replica_client_reads_from_a_replica(sentinel, adopt, service):
    adopt(sentinel.master_for(SERVICE)).set("text", "a")
    reader = adopt(sentinel.slave_for(SERVICE))
    service.send_command(service.replicas[0], "CONFIG", "RESETSTAT")

    def read_from_replica():
        assert reader.strlen("text") == 1
        return "cmdstat_strlen" in service.send_command(service.replicas[0], "INFO", "commandstats")

    wait_until(read_from_replica)


def test_sentinel_argument_that_cannot_be_applied_is_refused(api):
    with pytest.raises(keyrail.ConfigError, match="force_master_ip"):
        api.Sentinel([(HOST, 1)], force_master_ip=HOST).master_for(SERVICE)


@pytest.mark.lanes
def test_failover_loses_and_duplicates_no_acknowledged_write(api, adopt):
    with SentinelDeployment() as service, ThreadPoolExecutor(1) as threads:
        addresses = [(HOST, sentinel.port) for sentinel in service.sentinels]
        primary = adopt(api.Sentinel(addresses, socket_timeout=10).master_for(SERVICE))
        subscriber = primary.pubsub(ignore_subscribe_messages=True)
        subscriber.subscribe("news")
        failover, acknowledged_tokens = threads.submit(service.promote), set()
        for token in itertools.takewhile(lambda _: not failover.done(), itertools.count()):
            with contextlib.suppress(redis.ConnectionError, redis.TimeoutError):
                primary.rpush("log", token)
                acknowledged_tokens.add(token)
        tokens = list(map(int, service.send_command(failover.result(), "LRANGE", "log", 0, -1)))
        assert acknowledged_tokens
        assert acknowledged_tokens <= set(tokens)
        assert len(tokens) == len(set(tokens))

        def receive_message():
            primary.publish("news", "a")
            with contextlib.suppress(redis.ConnectionError):
                return subscriber.get_message(timeout=0.1)

        assert wait_until(receive_message, 30)["data"] == b"a"
        subscriber.close()


def test_cluster_commands_span_slots(cluster):
    assert all(cluster.mset_nonatomic(dict.fromkeys(KEYS, 1)))
    assert cluster.mget_nonatomic(KEYS) == [b"1"] * len(KEYS)
    assert sorted(cluster.keys()) == sorted(cluster.scan_iter()) == sorted(KEYS)
    pipeline = cluster.pipeline()
    for key in KEYS:
        pipeline.incr(key)
    assert pipeline.execute() == [2] * len(KEYS)
    assert [cluster.exists(*KEYS), cluster.delete(*KEYS[:10]), cluster.dbsize()] == [30, 10, 20]
    with pytest.raises(redis.exceptions.ClusterCrossSlotError) as raised:
        cluster.rename(*KEYS[10:12])
    assert raised.value.outcome == "not_run"
    assert cluster.flushdb()
    assert cluster.dbsize() == 0


def test_cluster_commands_go_to_target_nodes(cluster, shared_cluster):
    ports = {primary.port for primary in shared_cluster.get_primaries()}
    assert cluster.ping()
    reports = cluster.info("server", target_nodes=cluster.PRIMARIES)
    assert {report["tcp_port"] for report in reports.values()} == ports
    assert len(cluster.get_replicas()) == len(ports)
    node = getattr(cluster, "target", cluster).get_node_from_key("key")
    assert node.port == shared_cluster.get_primary("shop:key").port
    assert cluster.info("server", target_nodes=node)["tcp_port"] == node.port
    with pytest.raises(redis.DataError, match="omit target_nodes"):
        cluster.execute_command("SET", "key", 1, target_nodes=node)


def test_cluster_runs_scripts_transactions_and_subscriptions_on_each_node(cluster):
    script = cluster.register_script("return redis.call('INCR', KEYS[1])")
    for key in KEYS[:6]:
        pipeline = cluster.pipeline(transaction=True)
        pipeline.watch(key)
        pipeline.multi()
        script([key], client=getattr(pipeline, "target", pipeline))
        assert pipeline.execute() == [1]
        assert script([key]) == 2
        with cluster.lock(b"lock:" + key, thread_local=False), cluster.pubsub() as subscriber:
            if not hasattr(subscriber, "ssubscribe"):  # older asyncio clients have none
                continue
            subscriber.ssubscribe(key)
            assert subscriber.get_message(timeout=10)["channel"] == key
            assert cluster.spublish(key, "a") == 1


def test_cluster_follows_a_moved_slot(cluster, shared_cluster):
    cluster.set("moving", 1)
    pipeline = cluster.pipeline(transaction=True)
    pipeline.watch("moving")
    pipeline.reset()
    shared_cluster.move_slot("shop:moving")
    pipeline.watch("moving")
    pipeline.multi()
    pipeline.incr("moving")
    assert pipeline.execute() == [2]
    assert cluster.incr("moving") == 3
