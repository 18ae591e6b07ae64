"""The client, the cache and the adapter return the same results on every topology."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from harness.calling import wait_until
from harness.deployments.base import extend_url
from harness.lanes import list_feature_entries
from keyrail.adapter import Adapter
from keyrail.client.policy import guard
from keyrail.doctor import examine
from tests.commands import cases
from tests.commands.test_old_servers import REFUSED_OPERATIONS, check_old_server
from tests.commands.test_operations import check_cases
from tests.integrations.test_otel import Collector

pytestmark = pytest.mark.topologies

KEYS = [f"key:{number}" for number in range(200)]


@pytest.fixture(scope="module", params=list_feature_entries())
def shared_deployment(request):
    with request.param.deploy() as deployment:
        yield deployment


@pytest.fixture
def deployment(shared_deployment):
    shared_deployment.flush_all()
    return shared_deployment


@pytest.fixture(params=["3", "2"], ids=["resp3", "resp2"])
def db(request, connect, deployment):
    return connect(extend_url(deployment.url, protocol=request.param), namespace="shop")


def test_commands_reach_the_primary_of_their_key(db, deployment):
    assert db.ping()
    for key in KEYS[:10]:
        db.set(key, key)
        assert db.get(key) == key
        assert (
            deployment.send_command(deployment.get_primary(f"shop:{key}"), "GET", f"shop:{key}")
            == key
        )


def test_every_operation_returns_the_expected_result(
    connect, deployment, real_redis, redis_py_client, monkeypatch
):
    # Namespaces cannot contain a hash tag. Forcing one puts all the keys of a case in one slot.
    monkeypatch.setattr(guard, "build_namespace_prefix", lambda namespace: f"{{{namespace}}}:")
    if deployment.build not in REFUSED_OPERATIONS:
        check_cases(connect, deployment.url, "single", cases.SINCE_7_2)
        return

    def count_writes():
        primaries = {deployment.get_primary(key) for key in KEYS[:10]}
        reports = [deployment.send_command(node, "INFO", "persistence") for node in primaries]
        return sum(report["rdb_changes_since_last_save"] for report in reports)

    check_old_server(connect, deployment.build, deployment.url, real_redis.url, count_writes)


def test_batches_and_reads_of_many_keys_keep_their_order(db):
    with db.batch() as batch:
        counts = [batch.incr(key) for key in KEYS * 2]
        values = batch.mget(KEYS)
    assert [count.result() for count in counts] == [1] * 200 + [2] * 200
    assert values.result() == ["2"] * 200
    db.set(KEYS[7], "seven")
    assert db.mget([KEYS[0], "absent", KEYS[7], KEYS[0]]) == ["2", None, "seven", "2"]
    assert db.exists(*KEYS, "absent", KEYS[0]) == 201
    assert db.touch(*KEYS, "absent") == 200


def test_transactions_watches_and_scripts_succeed(db):
    with db.transaction() as transaction:
        transaction.set("{a}1", "1")
        incr_result = transaction.incr("{a}1")
    assert incr_result.result() == 2
    with (  # noqa: PT012
        pytest.raises(keyrail.ConflictError),
        db.transaction(watch="{a}1") as watched_transaction,
    ):
        db.incr("{a}1")
        watched_transaction.set("{a}2", "never")
    with db.transaction(watch="{a}1") as transaction:
        transaction.set("{a}2", "kept")
    assert db.mget(["{a}1", "{a}2"]) == ["3", "kept"]
    script = keyrail.Script("return redis.call('INCRBY', KEYS[1], ARGV[1])", int)
    assert [db.evalsha(script, [key], [5]) for key in KEYS[:10]] == [5] * 10


def test_typed_key_ttl_is_applied_with_the_write(db):
    visits = keyrail.Key("visits:{page}", int, ttl=60)
    assert db.incr(visits(page="home")) == 1
    assert 0 < db.ttl(visits(page="home")) <= 60


def test_blocking_pop_returns_the_pushed_element(db):
    assert db.blpop("jobs", timeout=0.01) is None
    with ThreadPoolExecutor() as threads:
        pop_future = threads.submit(db.blpop, "jobs", timeout=30)
        db.rpush("jobs", "one")
        assert pop_future.result() == ("jobs", "one")


def test_a_scan_covers_every_primary(db):
    with db.batch() as batch:
        for key in KEYS:
            batch.set(key, "x")
    assert sorted(db.scan_iter(count=17)) == sorted(KEYS)


def test_channel_and_pattern_subscribers_receive_messages(db):
    for channel in KEYS[:4]:
        with (
            db.subscribe(channel) as channel_subscription,
            db.psubscribe("key:*") as pattern_subscription,
        ):
            assert db.publish(channel, "to all") >= 1
            assert [
                subscription.get(timeout=10).data
                for subscription in (channel_subscription, pattern_subscription)
            ] == ["to all"] * 2


def test_sharded_subscriber_receives_messages(db, deployment):
    if deployment.build == "redis-6.2":
        with pytest.raises(keyrail.UnsupportedError, match="SSUBSCRIBE"), db.ssubscribe("news"):
            pytest.fail("the block must not run")
        return
    for channel in KEYS[:4]:
        with db.ssubscribe(channel) as sharded_subscription:
            assert db.spublish(channel, "to the shard") == 1
            assert sharded_subscription.get(timeout=10).data == "to the shard"


def test_admin_commands_describe_the_deployment(db, deployment):
    assert db.admin.info("server")["process_id"] in [node.process.pid for node in deployment.nodes]
    if deployment.scheme == "+cluster":
        assert db.admin.cluster_info()["cluster_state"] == "ok"
        assert len(db.admin.cluster_nodes()) == len(deployment.nodes)


def test_rate_limiter_and_idempotency_accept_any_key(db):
    limiter, payments = db.rate_limiter("api", limit=1, period=3600), db.idempotency("pay")
    for key in [*KEYS[:5], "{tag}", "}{", b"\xff"]:
        assert [limiter.hit(key).allowed for _ in range(2)] == [True, False]
        assert [payments.run(key, function) for function in (list, dict)] == [[], []]


def test_consumer_retries_and_dead_letters_entries(db):
    ids = [db.xadd("jobs", {"n": str(number)}) for number in range(2)]
    with db.consumer("jobs", "mailers", max_deliveries=2, dead_letter="jobs:dead") as consumer:
        for delivery in [consumer.get(0), consumer.get(0)]:
            delivery.nack(delay=0)
        db.xdel("jobs", ids[1])
        consumer.get(10).nack()
        assert consumer.get(0) is None
    assert [entry.fields["header:dead-letter-id"] for entry in db.xrange("jobs:dead")] == ids
    assert db.xpending("jobs", "mailers").pending == 0


def test_lock_is_exclusive_and_fencing_tokens_increase(db):
    for name in ["job", "{tag}:job", "{}job", "job{", "job}", "}{", "{}{tag}", "", b"\xff"]:
        first_lock, second_lock = db.lock(name), db.lock(name)
        with first_lock:
            token = first_lock.token
            assert not second_lock.acquire(wait=0)
        with second_lock:
            assert second_lock.token > token


def test_cache_loads_once_and_reloads_after_invalidation(deployment):
    loads = []

    def load_many(ids):
        loads.append(len(ids))
        return {item_id: item_id * 2 for item_id in ids}

    with keyrail.Cache(deployment.url, namespace="shop", timeout=10) as cache:

        @cache.cached(ttl=60, name="name", tags=["user:{id}"])
        def get_name(id: int) -> str:
            loads.append("name")
            return f"user {id}"

        assert [get_name(1), get_name(1)] == ["user 1"] * 2
        cache.invalidate_tag("user:1")
        get_name(1)
        get_name.invalidate(1)
        get_name(1)
        doubles_region = cache.region("doubles", int, ttl=60)
        for _ in range(2):
            assert doubles_region.get_many(range(100), load_many) == {n: n * 2 for n in range(100)}
        cache.clear()
        doubles_region.get_many(range(100), load_many)
    assert loads == ["name"] * 3 + [100, 100]


async def test_async_cache_reloads_only_the_invalidated_key(deployment):
    loads = []

    async def load_many(ids):
        loads.append(len(ids))
        return {item_id: item_id * 2 for item_id in ids}

    async with keyrail.Cache(deployment.url, namespace="shop", timeout=10) as cache:
        doubles_region = cache.region("doubles", int, ttl=60)
        await doubles_region.aget_many(range(100), load_many)
        await doubles_region.ainvalidate(7)
        assert await doubles_region.aget_many(range(100), load_many) == {
            n: n * 2 for n in range(100)
        }
    assert loads == [100, 1]


def test_local_tier_receives_invalidations_from_every_primary(deployment):
    options = {"namespace": "shop", "timeout": 10}
    with (
        keyrail.Cache(deployment.url, local=100, **options) as local_cache,
        keyrail.Cache(deployment.url, **options) as other_cache,
    ):
        local_region, other_region = (
            cache.region("numbers", int, ttl=60) for cache in (local_cache, other_cache)
        )

        def read_all_keys():
            return [local_region.get(number, lambda _: 0) for number in range(20)]

        wait_until(lambda: read_all_keys() and local_cache.stats()["numbers"].local_hits >= 20)
        for number in range(20):
            other_region.put(number, 1)
        wait_until(lambda: read_all_keys() == [1] * 20)


@pytest.mark.parametrize("client_type", ["call", "call_async"])
def test_adapter_verbs_succeed(deployment, background_loop, client_type):
    with Adapter(deployment.url, allow_write=True, timeout_s=10) as adapter:

        def call_verb(verb, args):
            return background_loop.call(getattr(adapter, client_type), verb, args)

        assert [call_verb("set", [key, key]) for key in KEYS[:9]] == [{"ok": True}] * 9
        assert [call_verb("get", [key]) for key in KEYS[:9]] == KEYS[:9]
        steps = [{"verb": "incr", "args": ["{a}1"]}, {"verb": "rpush", "args": ["{a}2", "x"]}]
        assert call_verb("transaction", [steps]) == {"ok": True, "results": [1, 1]}
        assert call_verb("subscribe", ["news", 0.01])["messages"] == []
        pages = [call_verb("scan", {})]
        while pages[-1].get("next"):
            pages.append(call_verb(**pages[-1]["next"]))
        assert sum(len(page["keys"]) for page in pages) == 11


def test_django_backend_operations_succeed(deployment):
    program = f"""
from django.conf import settings
backend = {{"BACKEND": "keyrail.django.RedisCache", "LOCATION": {deployment.url!r}}}
backend["OPTIONS"] = {{"timeout": 10}}
settings.configure(SECRET_KEY="key", CACHES={{"default": backend}})
from django.core.cache import cache
cache.set_many({{"a": 1, "b": [2]}})
print(cache.add("a", 0), cache.add("c", 3), cache.incr("a"), cache.get_many(["b", "c"]))
cache.clear()
print(cache.get("b"))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines() == ["False True 2 {'b': [2], 'c': 3}", "None"]


def test_doctor_reports_the_server_version_as_supported(deployment):
    assert "version" in {check.name for check in examine(deployment.url, timeout=10).passed}


def test_cli_call_reads_a_key(deployment):
    deployment.send_command(deployment.get_primary("key"), "SET", "key", "value")
    command = [sys.executable, "-m", "keyrail", "call", "--redis-url", deployment.url, "get", "key"]
    assert subprocess.check_output(command, text=True) == '"value"\n'


def test_telemetry_records_each_call(connect, deployment):
    collector = Collector()
    db = connect(deployment.url, observer=collector.create_observer())
    db.set("key", "value")
    db.get("key")
    assert [span.name for span in collector.spans] == ["SET", "GET"]


async def test_concurrent_increments_each_run_once(deployment):
    async with keyrail.connect_async(deployment.url, timeout=30) as db:
        counts = await asyncio.gather(*(db.incr(f"n{number % 5}") for number in range(10_000)))
        assert sorted(counts) == sorted([*range(1, 2001)] * 5)
    for _ in range(5):  # a cancelled task ends within a few iterations of the loop
        await asyncio.sleep(0.01)
    assert asyncio.all_tasks() == {asyncio.current_task()}


def test_a_closed_client_leaves_no_thread_and_refuses_calls(deployment):
    initial_threads = set(threading.enumerate())
    with keyrail.connect(deployment.url, timeout=10) as db, db.batch() as batch:
        for key in KEYS:
            batch.set(key, "x")
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)
    for call in (lambda: db.get("k"), lambda: db.set("k", "v")):
        with pytest.raises(keyrail.ClosedError) as error_info:
            call()
        assert error_info.value.outcome == "not_run"


def test_forked_child_opens_its_own_connections(deployment):
    with keyrail.connect(deployment.url, timeout=10) as db:
        db.incr("n")
        if (child := os.fork()) == 0:
            try:
                os._exit(int(db.incr("n") != 2 or db.exists(*KEYS) != 0))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert db.incr("n") == 3


def test_redis_py_api_succeeds(deployment):
    async def read_keys():
        async with keyrail.redis.asyncio.from_url(deployment.url, namespace="shop") as client:
            return await asyncio.gather(*map(client.get, KEYS))

    with keyrail.redis.from_url(deployment.url, namespace="shop") as client:
        pipeline = client.pipeline(transaction=False)
        for key in KEYS:
            pipeline.set(key, 1)
        assert all(pipeline.execute())
        assert asyncio.run(read_keys()) == [b"1"] * len(KEYS)
        assert client.transaction(lambda pipe: (pipe.multi(), pipe.incr(KEYS[0])), KEYS[0]) == [2]
        assert [client.dbsize(), client.flushdb(), client.keys()] == [len(KEYS), True, []]
