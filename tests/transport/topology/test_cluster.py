"""Slots, redirects and resharding."""

import itertools
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

import keyrail
from harness.calling import wait_until
from harness.deployments.base import suspend_servers
from harness.deployments.cluster import ClusterDeployment
from harness.lanes import list_matrix_entries
from harness.proxies.fault_proxy import FaultProxy
from keyrail.catalog import COMMAND_SPECS
from keyrail.client.clients import get_core
from keyrail.commands.base.command import Command
from keyrail.protocol.hash_slots import get_key_slot
from keyrail.transport.replication import write_confirmer
from keyrail.transport.retry import MAX_REDIRECTS
from keyrail.transport.retry_policy import reduce_block_timeout

pytestmark = pytest.mark.topologies

EDGE_CASE_KEYS = [
    "{}",
    "foo{}{bar}",
    "foo{{bar}}zap",
    "foo{bar}{zap}",
    "{open",
    "}{",
    "",
    "é{ü}",
    "鍵",
]


@pytest.fixture(scope="module", params=list_matrix_entries("cluster"))
def shared_deployment(request):
    with request.param.deploy(node_timeout=30) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_deployment):
    shared_deployment.wait_until_stable()
    shared_deployment.flush_all()
    for node in shared_deployment.nodes:
        shared_deployment.send_command(node, "CONFIG", "RESETSTAT")
    return shared_deployment


@pytest.fixture
def db(connect, cluster):
    db = connect(cluster.url)
    db.ping()  # load the slot map before any slot moves
    return db


def iterate_keys_on_same_primary(cluster, key):
    """Yield keys whose slots belong to the same primary as the slot of `key`."""
    names = (f"near{number}" for number in itertools.count())
    return (name for name in names if cluster.get_primary(name) is cluster.get_primary(key))


def test_key_slot_matches_cluster_keyslot(cluster):
    rng = random.Random(7)
    random_keys = [bytes(rng.choices(b"{}ab\xff", k=rng.randrange(8))) for _ in range(300)]
    for key in [*EDGE_CASE_KEYS, *random_keys]:
        assert get_key_slot(key) == cluster.get_slot(key), key


def test_edge_case_keys_are_routed_without_redirects(db, cluster):
    keys = [*EDGE_CASE_KEYS, b"\xff{\xfe}", b"\xff"]
    for number, key in enumerate(keys):
        db.set(key, number)
    assert db.mget(keys) == [str(number) for number in range(len(keys))]
    assert cluster.count_errors("MOVED") == 0


def test_typed_keys_with_the_same_tag_share_a_slot(connect, cluster):
    db = connect(cluster.url, namespace="shop")
    cart = keyrail.Key("cart:{user}:{item}", int, tag="user")
    db.mset({cart(user="é", item=1): 1, cart(user="é", item=2): 2})
    stored_keys = cluster.send_command(
        cluster.get_primary("é"), "CLUSTER", "GETKEYSINSLOT", get_key_slot("é"), 9
    )
    assert len(stored_keys) == 2


def run_transaction(db, first_key, second_key):
    with db.transaction() as transaction:
        transaction.set(first_key, "1")
        transaction.get(second_key)


def run_watched_transaction(db, first_key, second_key):
    with db.transaction(watch=first_key) as transaction:
        transaction.set(second_key, "1")


SINGLE_SLOT_CALLS = {
    "DEL {} {}": lambda db, first_key, second_key: db.delete(first_key, second_key),
    "MSET {} 1 {} 2": lambda db, first_key, second_key: db.mset({first_key: 1, second_key: 2}),
    "SUNIONSTORE {} {}": lambda db, first_key, second_key: db.sunionstore(first_key, [second_key]),
    "PFCOUNT {} {}": lambda db, first_key, second_key: db.pfcount(first_key, second_key),
    "BLPOP {} {} 0.01": lambda db, first_key, second_key: db.blpop(
        [first_key, second_key], timeout=0.01
    ),
    "XREAD STREAMS {} {} 0 0": lambda db, first_key, second_key: db.xread(
        {first_key: "0", second_key: "0"}
    ),
    "EVAL return 2 {} {}": lambda db, first_key, second_key: db.eval(
        "return", 2, first_key, second_key
    ),
    "SSUBSCRIBE {} {}": lambda db, first_key, second_key: (
        db.ssubscribe(first_key, second_key).__enter__().close()
    ),
    "MULTI; SET {} 1; GET {}; EXEC": run_transaction,
}


@pytest.mark.parametrize("template", SINGLE_SLOT_CALLS)
def test_client_raises_crossslot_exactly_when_the_server_would(db, cluster, template):
    pairs = [
        ("a", next(iterate_keys_on_same_primary(cluster, "a"))),
        ("{t}a", "{t}b"),
        ("{}a", "{}b"),
        ("t", "{t}"),
    ]
    refusals = []
    for pair in pairs:
        cluster.flush_all()
        error_count = cluster.count_errors("CROSSSLOT")
        try:
            SINGLE_SLOT_CALLS[template](db, *pair)
            is_refused = False
        except keyrail.CrossSlotError as error:
            is_refused = error.outcome == "not_run"
        assert cluster.count_errors("CROSSSLOT") == error_count
        refusals.append(is_refused)
        if is_refused and cluster.get_primary(pair[0]) is not cluster.get_primary(pair[1]):
            continue  # in a transaction, the server would redirect before it compared
        with redis.Redis(port=cluster.get_primary(pair[0]).port, protocol=2) as client:
            assert is_refused_as_crossslot(client, template.format(*pair)) == is_refused
    assert refusals == [True, False, True, False]


def is_refused_as_crossslot(redis_py_client, commands):
    try:
        for command in commands.split("; "):
            redis_py_client.execute_command(*command.split(" "))
    except redis.exceptions.ClusterCrossSlotError:
        return True
    return False


def test_crossslot_error_in_a_batch_fails_only_that_command(db):
    with db.batch() as batch:
        rename_result, incr_result = batch.rename("a", "b"), batch.incr("a")
    assert incr_result.result() == 1
    pytest.raises(keyrail.CrossSlotError, rename_result.result)
    with pytest.raises(keyrail.CrossSlotError):
        run_watched_transaction(db, "a", "b")


def test_a_split_read_keeps_its_order_when_some_keys_share_a_slot(db):
    keys = ["{t}1", "a", "{t}2", "b", "a", "{t}3"]
    for key in keys[:-1]:
        db.set(key, key)
    assert (db.mget(keys), db.exists(*keys)) == ([*keys[:-1], None], 5)


def test_split_reply_is_limited_by_max_reply_bytes(connect, cluster):
    db = connect(cluster.url, policy=keyrail.Policy(max_reply_bytes=50_000))
    for key in "abc":
        db.set(key, "x" * 20_000)
    with pytest.raises(keyrail.ReplyTooLarge):
        db.mget(["a", "b", "c"])


def test_suspended_node_does_not_delay_batch_commands_for_other_nodes(db, cluster):
    suspended_node = cluster.get_primary("a")
    other_key = next(key for key in "bcdefg" if cluster.get_primary(key) is not suspended_node)
    healthy_node = cluster.get_primary(other_key)

    def send_batch():
        with db.batch() as batch:
            batch.incr("a")
            batch.incr(other_key)

    with ThreadPoolExecutor() as threads:
        with suspend_servers(suspended_node):
            future = threads.submit(send_batch)
            wait_until(lambda: cluster.send_command(healthy_node, "GET", other_key) == "1")
        future.result()


def test_ask_redirect_is_followed_without_updating_the_slot_map(db, cluster):
    db.mset({"{m}gone": 1, "{m}here": 1})
    expiring_key = keyrail.Key("{tag}:n", int, ttl=60, tag="tag")(tag="m")
    with cluster.migrate_slot("m") as migration:
        migration.move_keys("{m}gone")
        assert (db.incr("{m}gone"), db.incr("{m}here"), db.incr("{m}new")) == (2, 2, 1)
        assert cluster.count_errors("ASK") == 2
        run_transaction(db, "{m}gone", "{m}gone")
        run_watched_transaction(db, "{m}gone", "{m}gone")
        script = keyrail.Script(f"return redis.call('INCR', KEYS[1]) -- {random.random()}", int)
        assert db.evalsha(script, ["{m}gone"]) == 2
        assert (db.incr(expiring_key), db.ttl(expiring_key) > 0) == (1, True)
        assert cluster.count_errors("MOVED") == 0
    assert db.mget(["{m}gone", "{m}here", "{m}new"]) == ["2", "2", "1"]
    assert db.incr("{m}here") == 3
    assert cluster.count_errors("MOVED") == 1
    cluster.move_slot("m", migration.source)


def test_tryagain_is_retried_until_the_migration_completes(db, cluster):
    db.mset({"{m}gone": 1, "{m}here": 2})
    with ThreadPoolExecutor() as threads:
        with cluster.migrate_slot("m") as migration:
            migration.move_keys("{m}gone")
            values = threads.submit(db.mget, ["{m}gone", "{m}here"])
            wait_until(lambda: cluster.count_errors("TRYAGAIN"))
        assert values.result() == ["1", "2"]


@pytest.mark.parametrize("order", ["abb", "bab", "bba"])
@pytest.mark.parametrize("redirect", ["ASK", "MOVED"])
def test_only_the_redirected_commands_of_a_batch_are_resent(db, cluster, order, redirect):
    keys = {"a": next(iterate_keys_on_same_primary(cluster, "b")), "b": "b"}

    def increment_in_batch():
        with db.batch() as batch:
            pending_results = [batch.incr(keys[letter]) for letter in order]
        return [item.result() for item in pending_results]

    with cluster.migrate_slot("b"):
        counts = increment_in_batch() if redirect == "ASK" else None
    assert (counts or increment_in_batch()) == [
        order[: index + 1].count(item) for index, item in enumerate(order)
    ]
    assert cluster.count_errors(redirect) == 2
    assert db.mget(list(keys.values())) == ["1", "2"]


@pytest.mark.lanes
def test_redirects_are_bounded(connect, cluster):
    db, source = connect(cluster.url, timeout=30), cluster.get_primary("loop")
    db.ping()
    with cluster.migrate_slot("loop") as migration:
        cluster.send_command(migration.target, "CLUSTER", "SETSLOT", migration.slot, "STABLE")
        with pytest.raises(keyrail.ServerError) as error_info:
            db.incr("loop")  # each node redirects to the other
        assert error_info.value.outcome == "not_run"
        assert cluster.count_errors("ASK") + cluster.count_errors("MOVED") == MAX_REDIRECTS + 1
        source_id = cluster.send_command(source, "CLUSTER", "MYID")
        cluster.send_command(
            migration.target, "CLUSTER", "SETSLOT", migration.slot, "IMPORTING", source_id
        )


def test_counters_are_exact_after_resharding_under_load(db, cluster):
    keys, stop_event = (
        [f"{{{tag}}}{number}" for tag in "wxyz" for number in range(3)],
        threading.Event(),
    )

    def increment_each_key():
        return [db.incr(key) for key in keys]

    def increment_in_batch():
        with db.batch() as batch:
            for key in keys:
                batch.incr(key)

    def repeat_until_stopped(function):
        round_count = 0
        while not stop_event.is_set():
            function()
            round_count += 1
        return round_count

    with ThreadPoolExecutor() as threads:
        workers = [
            threads.submit(repeat_until_stopped, function)
            for function in (increment_each_key, increment_each_key, increment_in_batch)
        ]
        try:
            for tag in "wxyz" * 2:
                wait_until(lambda: db.get(keys[-1]))
                with cluster.migrate_slot(tag) as migration:
                    ask_count = cluster.count_errors("ASK")
                    migration.move_keys(f"{{{tag}}}0")
                    wait_until(lambda: cluster.count_errors("ASK") > ask_count)  # noqa: B023
                cluster.wait_until_stable()
        finally:
            stop_event.set()
        total_round_count = sum(worker.result() for worker in workers)
    assert db.mget(keys) == [str(total_round_count)] * len(keys)


def test_a_sharded_subscription_follows_its_slot(db, cluster):
    with db.ssubscribe("news") as subscription:
        cluster.move_slot("news")
        assert isinstance(subscription.get(timeout=10), keyrail.Gap)
        assert db.spublish("news", "moved") == 1
        assert subscription.get(timeout=10).data == "moved"


@pytest.mark.lanes
def test_blocked_pop_is_redirected_after_the_client_timeout_has_passed(connect, cluster):
    db, source = connect(cluster.url, timeout=1), cluster.get_primary("jobs")
    with ThreadPoolExecutor() as threads:
        pop_future = threads.submit(db.blpop, "jobs", timeout=30)
        wait_until(lambda: "idle=2 flags=b" in cluster.send_command(source, "CLIENT", "LIST"))
        cluster.move_slot("jobs")
        cluster.send_command(cluster.get_primary("jobs"), "RPUSH", "jobs", "one")
        assert pop_future.result() == ("jobs", "one")


BLOCKING_CALLS = {
    "blpop": lambda db: db.blpop("{w}list", timeout=600),
    "blmove": lambda db: db.blmove("{w}list", "{w}other", 600),
    "blmpop": lambda db: db.blmpop(["{w}list"], timeout=600),
    "bzpopmin": lambda db: db.bzpopmin("{w}zset", timeout=600),
    "bzmpop": lambda db: db.bzmpop(["{w}zset"], timeout=600),
    "xread": lambda db: db.xread({"{w}stream": "0"}, block=600_000),
    "xreadgroup": lambda db: db.xreadgroup("BLOCK", "BLOCK", {"{w}stream": ">"}, block=600_000),
}


@pytest.mark.parametrize("name", BLOCKING_CALLS)
def test_reducing_a_block_timeout_changes_no_other_argument(name):
    def record_call(call, timeout):
        calls.append(call)
        call.reply = None

    calls = []
    with keyrail.connect("memory://") as db:
        get_core(db).router.send_call_sync = record_call
        BLOCKING_CALLS[name](db)
    (call,), unit = calls, 1000 if name.startswith("x") else 1
    expected = [450 * unit if arg == 600 * unit else arg for arg in call.args]
    assert (reduce_block_timeout(call, 150), list(call.args)) == (150, expected)
    assert reduce_block_timeout(call, 999) == 450 - call.block_seconds < 450


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("GET", ["{w}text"], b"v"),
        ("XREAD", ["STREAMS", "{w}none", "0"], None),
        ("XREAD", [b"block", 10, "STREAMS", "{w}none", "0"], None),
        ("BLPOP", ["{w}none", 0.01], None),
    ],
)
def test_manually_built_command_keeps_its_arguments_when_redirected(
    db, cluster, name, args, expected
):
    db.set("{w}text", "v")
    with cluster.migrate_slot("w") as migration:
        migration.move_keys("{w}text")
        assert (
            db.run(Command(COMMAND_SPECS[name], args, lambda reply: reply, block_seconds=3000))
            == expected
        )


def test_redirected_blocking_pop_waits_only_for_the_remaining_timeout(connect, cluster):
    db, source = connect(cluster.url), cluster.get_primary("jobs")
    with ThreadPoolExecutor() as threads, cluster.migrate_slot("jobs") as migration:
        cluster.send_command(migration.target, "CONFIG", "SET", "slowlog-log-slower-than", 0)
        cluster.send_command(source, "CLUSTER", "SETSLOT", migration.slot, "STABLE")
        pop_future = threads.submit(db.blpop, "jobs", timeout=60)
        wait_until(
            lambda: re.search("idle=[1-9] flags=b", cluster.send_command(source, "CLIENT", "LIST"))
        )
        target = cluster.send_command(migration.target, "CLUSTER", "MYID")
        cluster.send_command(migration.target, "CLUSTER", "SETSLOT", migration.slot, "NODE", target)
        wait_until(lambda: "flags=b" in cluster.send_command(migration.target, "CLIENT", "LIST"))
        cluster.send_command(migration.target, "RPUSH", "jobs", "one")
        assert pop_future.result() == ("jobs", "one")
    logged_commands = [
        entry[3] for entry in cluster.send_command(migration.target, "SLOWLOG", "GET", -1)
    ]
    assert 0 < next(float(words[2]) for words in logged_commands if words[0] == "BLPOP") < 60


@pytest.mark.lanes
@pytest.mark.parametrize("naming", ["hostname", "unknown-endpoint"])
def test_nodes_that_announce_no_endpoint_are_reachable(connect, naming):
    with ClusterDeployment("--cluster-preferred-endpoint-type", naming) as cluster:
        db = connect(cluster.url)
        assert [db.incr(key) for key in "abc"] == [1] * 3
        cluster.move_slot("a")
        assert db.incr("a") == 2
        assert sorted(db.scan_iter()) == ["a", "b", "c"]


@pytest.mark.lanes
def test_valkey_cluster_supports_a_numbered_database(connect):
    with ClusterDeployment("--cluster-databases", "4", build="valkey-9.1") as cluster:
        db = connect(f"{cluster.url}/3")
        assert [db.incr(key) for key in "abc"] == [1] * 3
        assert sorted(db.scan_iter()) == ["a", "b", "c"]
        assert connect(cluster.url).get("a") is None


def test_unsupported_database_number_raises_config_error(connect, cluster):
    with pytest.raises(keyrail.ConfigError, match="refused SELECT"):
        connect(f"{cluster.url}/3").get("a")


@pytest.mark.lanes
def test_client_falls_back_to_the_seed_when_every_node_is_replaced(connect):
    with (
        ClusterDeployment(replicas=0) as old_deployment,
        FaultProxy(old_deployment.nodes[0].port) as seed_proxy,
    ):
        db = connect(seed_proxy.url.replace("redis:", "redis+cluster:"))
        assert [db.incr(key) for key in "abc"] == [1] * 3
        with ClusterDeployment(replicas=0) as new_deployment:
            seed_proxy.upstream_port = new_deployment.nodes[0].port
            for node in old_deployment.nodes:
                node.kill()
            assert [db.incr(key) for key in "abc"] == [1] * 3


def test_restarted_replica_is_awaited_from_the_second_write(connect, cluster, monkeypatch):
    for constant_name in ("STABLE_TTL_SECONDS", "UNSTABLE_TTL_SECONDS"):
        monkeypatch.setattr(write_confirmer, constant_name, 600)  # the replica count never expires
    db, (replica,) = (
        connect(cluster.url, timeout=2),
        cluster.list_synced_replicas(cluster.get_primary("n")),
    )
    replica.kill()
    db.incr("n")
    replica.start()
    cluster.wait_until_stable()
    db.incr("n")
    db.incr("n")
    with suspend_servers(replica), pytest.raises(keyrail.Unconfirmed):
        db.incr("n")


def test_url_scheme_of_the_wrong_topology_raises_config_error(connect, cluster, real_redis):
    other_primary = next(
        node for node in cluster.get_primaries() if node is not cluster.get_primary("a")
    )
    with pytest.raises(keyrail.ConfigError, match=r"use redis\+cluster://"):
        connect(other_primary.url).get("a")
    with pytest.raises(keyrail.ConfigError, match="not part of a cluster"):
        connect(real_redis.url.replace("redis:", "redis+cluster:")).get("a")
