"""Write confirmation: when WAIT is sent, how its reply is read, and how many replicas it needs."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import keyrail
from harness.calling import get_outcome, wait_until
from harness.deployments.base import (
    STABILIZE_TIMEOUT_SECONDS,
    StandaloneDeployment,
    suspend_servers,
)
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SentinelDeployment
from harness.lanes import MatrixEntry, list_matrix_entries
from harness.programs import REFERENCE_BUILD
from harness.proxies.fault_proxy import FaultProxy
from harness.servers import HOST
from keyrail.client.clients import get_core
from keyrail.commands import lists
from keyrail.transport.error_value import TransportError
from keyrail.transport.replication import replica_count

pytestmark = pytest.mark.topologies

INCREMENT = "return redis.call('INCR', KEYS[1])"
SCRIPT = keyrail.Script(INCREMENT, int)


def increment_in_block(open_block):
    with open_block() as block:
        block.incr("n")


WRITES = {
    "command": lambda db: db.incr("n"),
    "script": lambda db: db.evalsha(SCRIPT, ["n"]),
    "batch": lambda db: increment_in_block(db.batch),
    "transaction": lambda db: increment_in_block(db.transaction),
    "watched": lambda db: increment_in_block(lambda: db.transaction(watch="w")),
    "blocking pop": lambda db: db.blpop("jobs", timeout=1),
}


@pytest.fixture
def replicated_server():
    """A standalone primary and its replica."""
    with StandaloneDeployment() as deployment:
        primary = deployment.nodes[0]
        replica = deployment.add_node("--replicaof", HOST, str(primary.port))
        wait_until(lambda: deployment.is_synced_with(replica, primary), STABILIZE_TIMEOUT_SECONDS)
        yield deployment


def test_every_write_type_is_unknown_without_replica_acknowledgement(connect, replicated_server):
    dbs = {
        write_type: connect(replicated_server.url, confirm_writes=True, timeout=2)
        for write_type in WRITES
    }
    dbs["command"].rpush("jobs", "one", "two")
    for write_type, write in WRITES.items():
        write(dbs[write_type])
    assert replicated_server.send_command(replicated_server.nodes[1], "GET", "n") == "5"
    with suspend_servers(replicated_server.nodes[1]), ThreadPoolExecutor(len(WRITES)) as threads:
        attempts = {
            write_type: threads.submit(write, dbs[write_type])
            for write_type, write in WRITES.items()
        }
        errors = {write_type: attempt.exception() for write_type, attempt in attempts.items()}
    error_types = {write_type: (type(error), error.outcome) for write_type, error in errors.items()}
    assert error_types == dict.fromkeys(WRITES, (keyrail.Unconfirmed, "unknown"))
    assert (
        replicated_server.send_command(replicated_server.nodes[0], "GET", "n") == "10"
    )  # none was sent twice


def test_popped_value_is_on_the_unconfirmed_error(connect, replicated_server):
    def pop_in_transaction(db):
        with db.transaction() as block:
            pop_result = block.lpop("c")
        return pop_result.result()

    pops = [lambda db: db.lpop("a"), lambda db: db.blpop("b", 1), pop_in_transaction]
    dbs = [connect(replicated_server.url, confirm_writes=True, timeout=2) for _ in pops]
    for db, key in zip(dbs, "abc", strict=True):
        db.rpush(key, key.upper())
    with suspend_servers(replicated_server.nodes[1]), ThreadPoolExecutor(len(pops)) as threads:
        errors = [future.exception() for future in list(map(threads.submit, pops, dbs))]
    assert [type(error) for error in errors] == [keyrail.Unconfirmed] * 3
    assert [error.reply for error in errors] == ["A", ("b", "B"), "C"]


def test_popped_value_is_on_the_error_when_the_connection_closes_during_wait(
    connect, replicated_server
):
    db, primary = (
        connect(replicated_server.url, confirm_writes=True, timeout=60),
        replicated_server.nodes[0],
    )
    db.rpush("jobs", "one")
    with ThreadPoolExecutor() as threads, suspend_servers(replicated_server.nodes[1]):
        pop_future = threads.submit(db.lpop, "jobs")
        wait_until(lambda: not replicated_server.send_command(primary, "EXISTS", "jobs"))
        replicated_server.send_command(primary, "CLIENT", "KILL", "TYPE", "normal")
        error = pop_future.exception()
    assert (error.outcome, error.reply) == ("unknown", "one")


async def test_popped_value_is_on_the_error_when_it_times_out_during_a_shared_wait(
    replicated_server,
):
    async with keyrail.connect_async(replicated_server.url, confirm_writes=True, timeout=60) as db:
        await db.rpush("jobs", "one")
        with suspend_servers(replicated_server.nodes[1]):
            long_timeout_write = asyncio.create_task(db.incr("n"))
            short_timeout_pop = asyncio.create_task(get_core(db).run(lists.lpop("jobs"), timeout=1))
            await asyncio.wait([short_timeout_pop])
        assert await long_timeout_write == 1
    assert (short_timeout_pop.exception().outcome, short_timeout_pop.exception().reply) == (
        "unknown",
        "one",
    )


def test_subscribers_do_not_receive_the_marker_published_before_wait(connect, replicated_server):
    db, subscribers = connect(replicated_server.url, confirm_writes=True), []
    for node in replicated_server.nodes:
        subscribers.append(
            subscriber := replicated_server.enter_context(
                replicated_server.get_admin_client(node).pubsub()
            )
        )
        subscriber.subscribe("__redis__:invalidate")
        subscriber.psubscribe("*")
        assert all(subscriber.get_message(timeout=STABILIZE_TIMEOUT_SECONDS) for _ in range(2))
    db.set("k", "v")
    db.publish("news", "first")
    assert replicated_server.count_calls("spublish") == 2
    assert [
        subscriber.get_message(timeout=STABILIZE_TIMEOUT_SECONDS)["data"]
        for subscriber in subscribers
    ] == ["first"] * 2


def test_no_op_write_waits_for_confirmation(connect, replicated_server):
    db = connect(replicated_server.url, confirm_writes=True, timeout=1)
    wait_until(lambda: get_outcome(lambda: db.set("k", "v")) == "ok")
    with suspend_servers(replicated_server.nodes[1]):
        replicated_server.send_command(replicated_server.nodes[0], "DEL", "k")
        assert get_outcome(lambda: db.delete("k")) != "ok"  # a failover would bring it back


def test_repeated_write_waits_for_the_first_attempt_to_replicate(connect):
    with ClusterDeployment(node_timeout=30) as cluster:
        db = connect(cluster.url, timeout=0.5)
        wait_until(lambda: get_outcome(lambda: db.set("k", "v")) == "ok")
        with suspend_servers(get_replica(cluster, "k")):
            assert get_outcome(lambda: db.delete("k")) != "ok"
            cluster.send_command(cluster.get_primary("k"), "CLIENT", "KILL", "TYPE", "normal")
            assert get_outcome(lambda: db.delete("k")) != "ok"
        wait_until(lambda: get_outcome(lambda: db.delete("k")) == "ok")


@pytest.mark.parametrize("matrix_entry", list_matrix_entries("sentinel", "cluster"))
def test_a_pop_that_was_served_after_blocking_waits_for_the_replica(connect, matrix_entry):
    def pop_after_external_push(push_context):
        pop_future = threads.submit(db.blpop, "jobs", timeout=60)
        wait_until(lambda: "cmd=blpop" in deployment.send_command(primary, "CLIENT", "LIST"))
        with push_context:
            deployment.send_command(primary, "RPUSH", "jobs", "one")
            return get_outcome(pop_future.result)

    with matrix_entry.deploy() as deployment, ThreadPoolExecutor() as threads:
        db, primary = connect(deployment.url, timeout=1), deployment.get_primary("jobs")
        wait_until(lambda: get_outcome(lambda: db.delete("jobs")) == "ok")
        assert pop_after_external_push(ExitStack()) == "ok"
        assert (
            pop_after_external_push(suspend_servers(get_replica(deployment, "jobs"))) == "unknown"
        )


def test_user_without_channel_access_gets_only_one_noperm(connect, replicated_server):
    replicated_server.send_command(
        replicated_server.nodes[0], "ACL", "SETUSER", "default", "resetchannels"
    )
    db = connect(replicated_server.url, confirm_writes=True)
    assert [db.incr("n") for _ in range(3)] == [1, 2, 3]
    assert replicated_server.count_errors("NOPERM") == 1


def test_user_without_channel_access_waits_for_the_first_attempt_to_replicate(
    connect, replicated_server
):
    replicated_server.send_command(
        replicated_server.nodes[0], "ACL", "SETUSER", "default", "resetchannels"
    )
    db = connect(replicated_server.url, confirm_writes=True, timeout=0.5)
    wait_until(lambda: get_outcome(lambda: db.set("k", "v")) == "ok")
    with suspend_servers(replicated_server.nodes[1]):
        assert get_outcome(lambda: db.delete("k")) != "ok"
        replicated_server.send_command(
            replicated_server.nodes[0], "CLIENT", "KILL", "TYPE", "normal"
        )
        assert get_outcome(lambda: db.delete("k")) != "ok"
    wait_until(lambda: get_outcome(lambda: db.delete("k")) == "ok")


def test_write_before_a_blocking_pop_is_unknown_if_the_connection_closes(
    connect, replicated_server
):
    db, primary = (
        connect(replicated_server.url, confirm_writes=True, timeout=10),
        replicated_server.nodes[0],
    )

    def send_write_and_blocking_pop():
        with db.batch() as batch:
            return batch.incr("n"), batch.blpop("jobs", timeout=60)

    with ThreadPoolExecutor() as threads:
        batch_future = threads.submit(send_write_and_blocking_pop)
        wait_until(lambda: replicated_server.send_command(primary, "GET", "n"))
        replicated_server.send_command(primary, "CLIENT", "KILL", "TYPE", "normal")
    assert [get_outcome(pending_result.result) for pending_result in batch_future.result()] == [
        "unknown",
        "unknown",
    ]


def test_pop_waits_for_all_known_replicas_if_replica_status_query_fails(
    connect, replicated_server, monkeypatch
):
    async def verify_primary():
        return True

    def get_replica_status(*_):
        if is_count_failing:
            raise TransportError(replica_count.make_write_blocked_error("no node responded"))
        return replica_count.ReplicaStatus(
            1, 2, is_unstable=False, replica_claims_primary=False, verify_primary=verify_primary
        )

    is_count_failing, primary = False, replicated_server.nodes[0]
    # After a diskless sync, a replica gets no writes until its first acknowledgement, up to 1 s.
    replicated_server.send_command(primary, "SET", "replicated", 1)
    wait_until(
        lambda: replicated_server.send_command(replicated_server.nodes[1], "EXISTS", "replicated")
    )
    monkeypatch.setattr(replica_count, "make_unverified_status", get_replica_status)
    db = connect(replicated_server.url, confirm_writes=True, timeout=1)
    with ThreadPoolExecutor() as threads:
        pop = threads.submit(db.blpop, "jobs", timeout=60)
        wait_until(
            lambda: "blpop" in str(replicated_server.send_command(primary, "CLIENT", "LIST"))
        )
        is_count_failing = True
        for node in get_core(db).router.get_nodes():
            node.write_confirmer.invalidate()  # as when the count expires
        replicated_server.send_command(primary, "RPUSH", "jobs", "one")
    with pytest.raises(keyrail.Unconfirmed, match="only 1 of 2"):
        pop.result()


def test_threads_share_the_connections_that_the_limit_allows(replicated_server):
    limits = keyrail.Limits(confirmed=2)
    db = keyrail.connect(replicated_server.url, confirm_writes=True, timeout=60, limits=limits)

    def get_pool_stats():
        return next((stats for stats in db.pool_stats() if stats.lane == "confirmed"), None)

    with db, ThreadPoolExecutor(5) as threads:
        db.set("n", 0)
        with suspend_servers(replicated_server.nodes[1]):
            writes = [threads.submit(db.incr, "n") for _ in range(5)]
            wait_until(
                lambda: (
                    (get_pool_stats().used, get_pool_stats().waiting, db.get("n")) == (2, 3, "2")
                )
            )
        assert sorted(write.result() for write in writes) == [1, 2, 3, 4, 5]
        assert get_pool_stats().idle == 2


def test_reads_and_cache_fills_do_not_wait_but_invalidations_do(connect, replicated_server):
    db = connect(replicated_server.url, confirm_writes=True, timeout=60)
    db.set("k", "old")
    with (
        keyrail.Cache(replicated_server.url, confirm_writes=True, timeout=1) as cache,
        ThreadPoolExecutor() as threads,
    ):
        numbers = cache.region("numbers", int, ttl=60)
        numbers.invalidate(0)
        with suspend_servers(replicated_server.nodes[1]):
            write = threads.submit(db.set, "k", "new")
            wait_until(lambda: db.get("k") == "new")
            assert db.blpop("empty", timeout=0.01) is None
            assert [numbers.get(1, lambda _: 7), numbers.get(1, lambda _: 8)] == [7, 7]
            pytest.raises(keyrail.Error, numbers.invalidate, 1)
            assert not write.done()
        assert write.result()


async def test_concurrent_writes_share_one_wait_command(replicated_server):
    async with keyrail.connect_async(replicated_server.url, confirm_writes=True, timeout=30) as db:
        await asyncio.gather(*(db.incr("n") for _ in range(2000)))
    assert replicated_server.send_command(replicated_server.nodes[1], "GET", "n") == "2000"
    assert replicated_server.count_calls("wait") < 50


async def test_write_cancelled_while_queued_is_never_sent(replicated_server):
    async with keyrail.connect_async(replicated_server.url, confirm_writes=True, timeout=60) as db:
        await db.incr("n")
        with suspend_servers(replicated_server.nodes[1]):
            sent_task = asyncio.create_task(db.incr("n"))
            while await db.get("n") != "2":
                pass
            queued_task = asyncio.create_task(db.incr("n"))
            await asyncio.sleep(0.01)
            for task in (sent_task, queued_task):
                task.cancel()
        assert await db.incr("n") == 3


@pytest.mark.parametrize("persistence", ["--appendonly yes", "--save 3600 1"])
def test_the_first_write_after_a_quick_restart_is_confirmed(connect, persistence):
    """The restart changes the replication ID while the client's replica count is still valid."""
    with (
        StandaloneDeployment(*persistence.split()) as replicated_server,
        ThreadPoolExecutor() as threads,
    ):
        primary = replicated_server.nodes[0]
        replica = replicated_server.add_node("--replicaof", HOST, str(primary.port))
        wait_until(
            lambda: replicated_server.is_synced_with(replica, primary), STABILIZE_TIMEOUT_SECONDS
        )
        db = connect(replicated_server.url, confirm_writes=True, timeout=60)
        assert db.incr("n") == 1
        with suspend_servers(replica):
            replicated_server.send_command(primary, "CONFIG", "SET", "shutdown-timeout", 0)
            primary.process.terminate()
            primary.process.wait()
            primary.start()
            write = threads.submit(db.incr, "n")
            time.sleep(0.5)  # WAIT times out once
        assert write.result() == 2


def test_standalone_server_receives_wait_only_with_confirm_writes(connect, replicated_server):
    replicated_server.nodes[1].kill()
    assert connect(replicated_server.url).incr("n") == 1
    assert replicated_server.count_calls("wait") == 0
    with pytest.raises(keyrail.Unconfirmed, match="0 of 1 replicas") as error_info:
        connect(replicated_server.url, confirm_writes=True, timeout=1).incr("n")
    assert (
        error_info.value.outcome,
        replicated_server.send_command(replicated_server.nodes[0], "GET", "n"),
    ) == ("not_run", "1")
    pytest.raises(keyrail.ConfigError, connect, replicated_server.url, confirm_writes="no")


@pytest.mark.parametrize(
    "server_options",
    [
        ["--rename-command", "WAIT", ""],
        ["--user", "default", "on", "nopass", "~*", "&*", "+@all", "-wait"],
    ],
    ids=["renamed", "acl"],
)
def test_without_wait_writes_are_refused_before_sending(connect, server_options):
    with SentinelDeployment(*server_options) as deployment:
        db = connect(deployment.url)
        for write in WRITES.values():
            with pytest.raises(
                keyrail.UnsupportedError, match="confirm_writes=False"
            ) as error_info:
                write(db)
            assert error_info.value.outcome == "not_run"
        assert db.get("n") is None
        assert connect(deployment.url, confirm_writes=False).incr("n") == 1


def test_noreplicas_error_has_outcome_not_run(connect):
    with SentinelDeployment("--min-replicas-to-write", "1", replicas=0) as deployment:
        with pytest.raises(keyrail.ServerError) as error_info:
            connect(deployment.url).incr("n")
        assert (error_info.value.code, error_info.value.outcome) == ("NOREPLICAS", "not_run")


@pytest.fixture(params=list_matrix_entries("sentinel", "cluster"))
def matrix_entry(request):
    return request.param


def get_replica(deployment, key):
    primary = deployment.get_primary(key)
    return next(node for node in deployment.nodes if deployment.is_synced_with(node, primary))


@pytest.mark.lanes
def test_failed_replica_is_skipped_and_awaited_again_after_restart(connect, matrix_entry):
    with matrix_entry.deploy() as deployment:
        db, replica = connect(deployment.url, timeout=2), get_replica(deployment, "n")
        db.incr("n")
        replica.kill()
        wait_until(lambda: get_outcome(lambda: db.incr("n")) == "ok", STABILIZE_TIMEOUT_SECONDS)
        assert get_outcome(lambda: connect(deployment.url).incr("n")) == "ok"
        replica.start()
        deployment.wait_until_stable()

        def is_replica_awaited():
            with suspend_servers(replica):
                return get_outcome(lambda: db.incr("n")) == "unknown"

        wait_until(is_replica_awaited)


def test_required_replica_count_does_not_decrease_without_quorum(matrix_entry):
    """A partitioned primary cannot distinguish the partition from a failure of its replica."""
    with matrix_entry.deploy() as deployment, ExitStack() as clients:
        primary, replica = deployment.get_primary("n"), get_replica(deployment, "n")
        voters = (
            deployment.sentinels[1:]
            if matrix_entry.topology == "sentinel"
            else deployment.get_primaries()
        )
        db, new_client = (
            clients.enter_context(keyrail.connect(deployment.url, timeout=1)) for _ in range(2)
        )
        wait_until(lambda: get_outcome(lambda: db.incr("n")) == "ok")
        with suspend_servers(*(node for node in voters if node is not primary)):
            replica.kill()
            assert get_outcome(lambda: db.incr("n")) != "ok"
            assert get_outcome(lambda: db.incr("n")) == "not_run"
            assert get_outcome(lambda: new_client.incr("n")) == "not_run"
        wait_until(lambda: get_outcome(lambda: db.incr("n")) == "ok", STABILIZE_TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    "matrix_entry",
    [
        *list_matrix_entries("sentinel"),
        pytest.param(MatrixEntry("cluster", REFERENCE_BUILD), marks=pytest.mark.lanes),
    ],
)
def test_count_that_excludes_a_replica_requires_a_recent_quorum(matrix_entry):
    """The missing replica may have been promoted before a client started, or while it was idle."""
    with matrix_entry.deploy(replicas=2) as deployment, ExitStack() as clients:
        primary, replica = deployment.get_primary("n"), get_replica(deployment, "n")
        voters = (
            deployment.sentinels[1:]
            if matrix_entry.topology == "sentinel"
            else deployment.get_primaries()
        )
        idle_client, new_client = (
            clients.enter_context(keyrail.connect(deployment.url, timeout=1)) for _ in range(2)
        )
        replica.kill()
        wait_until(
            lambda: get_outcome(lambda: idle_client.incr("n")) == "ok", STABILIZE_TIMEOUT_SECONDS
        )
        wait_until(lambda: get_outcome(lambda: new_client.get("n")) == "ok")
        with suspend_servers(*(node for node in voters if node is not primary)):
            assert get_outcome(lambda: new_client.incr("n")) == "not_run"
            wait_until(lambda: get_outcome(lambda: idle_client.incr("n")) == "not_run")
        wait_until(
            lambda: get_outcome(lambda: new_client.incr("n")) == "ok", STABILIZE_TIMEOUT_SECONDS
        )


def test_a_sentinel_that_is_reached_by_two_names_has_one_vote():
    with SentinelDeployment() as deployment, FaultProxy(deployment.sentinels[0].port) as alias:
        url = deployment.url.replace("://", f"://{HOST}:{alias.port},")
        with keyrail.connect(url, timeout=1) as db:
            wait_until(lambda: get_outcome(lambda: db.incr("n")) == "ok")
            for server in [*deployment.replicas, *deployment.sentinels[1:]]:
                server.kill()
            assert "ok" not in [get_outcome(lambda: db.incr("n")) for _ in range(2)]


@pytest.mark.lanes
def test_zero_priority_replica_does_not_replace_a_promotable_one(connect):
    with SentinelDeployment(replicas=2) as deployment:
        zero_priority_replica, candidate_replica = deployment.replicas
        deployment.send_command(zero_priority_replica, "CONFIG", "SET", "replica-priority", 0)
        wait_until(
            lambda: (
                sum(entry["slave-priority"] == "0" for entry in deployment.get_reported_replicas())
                == 3
            )
        )
        db = connect(deployment.url, timeout=1)
        wait_until(lambda: get_outcome(lambda: db.incr("n")) == "ok")
        deployment.send_command(candidate_replica, "REPLICAOF", "NO", "ONE")
        assert get_outcome(lambda: db.incr("n")) != "ok"


def test_syncing_replica_is_excluded_from_required_count(connect):
    with SentinelDeployment(replicas=0) as deployment:
        primary = deployment.primary
        deployment.send_command(primary, "CONFIG", "SET", "repl-diskless-sync-delay", 600)
        deployment.add_node("--replicaof", HOST, str(primary.port))
        wait_until(deployment.get_reported_replicas)
        assert connect(deployment.url).incr("n") == 1


@pytest.mark.parametrize("header", ["", "#!lua\n"])
def test_script_only_client_disconnects_from_demoted_primary(connect, replicated_server, header):
    (former_primary, new_primary), script = (
        replicated_server.nodes,
        keyrail.Script(header + INCREMENT, int),
    )
    with FaultProxy(former_primary.port) as dns_proxy:
        db = connect(dns_proxy.url)
        db.evalsha(script, ["n"])
        replicated_server.send_command(new_primary, "REPLICAOF", "NO", "ONE")
        replicated_server.send_command(former_primary, "REPLICAOF", HOST, new_primary.port)
        dns_proxy.upstream_port = new_primary.port
        outcomes = [get_outcome(lambda: db.evalsha(script, ["n"])) for _ in range(2)]
    assert outcomes == ["ok" if header else "ran", "ok"]
