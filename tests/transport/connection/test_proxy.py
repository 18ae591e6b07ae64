"""Tests of the client behind Envoy: a fake in CI, and real builds under `make lanes`."""

import asyncio
import contextlib

import pytest
import redis

import keyrail
from harness.calling import wait_until
from harness.proxies import envoy
from harness.proxies.fault_proxy import FaultProxy, drop_data
from harness.servers import HOST, create_real_server

pytestmark = pytest.mark.parametrize("build", envoy.BUILDS)


@pytest.fixture
def url(build, real_redis, redis_py_client):
    """Envoy over one shard, which `redis_py_client` reads."""
    with envoy.create_envoy(build, [real_redis.port]) as server:
        yield server.url


@pytest.fixture
def sharded_client(build, connect):
    """A client of Envoy over three shards, and a function that counts the keys of each."""
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(create_real_server()).port for _ in range(3)]
        server = stack.enter_context(envoy.create_envoy(build, ports))
        shards = [stack.enter_context(redis.Redis(port=port)) for port in ports]
        yield connect(server.url), lambda: [shard.dbsize() for shard in shards]


def catch_error(function, *args, **kwargs):
    with pytest.raises(keyrail.Error) as error_info:
        function(*args, **kwargs)
    return error_info.value


@pytest.mark.parametrize("query", ["", "?protocol=2"])
@pytest.mark.parametrize("user", ["", "default"])
def test_only_the_correct_password_is_accepted(
    build, connect, real_redis, redis_py_client, user, query
):
    with envoy.create_envoy(build, [real_redis.port], password="secret") as server:
        db = connect(f"redis://{user}:secret@{HOST}:{server.port}{query}")
        assert db.incr("counter") == 1
        for account in (f"{user}:wrong@", ""):
            db = connect(f"redis://{account}{HOST}:{server.port}{query}")
            assert type(catch_error(db.incr, "counter")) is keyrail.AuthError


def test_write_that_the_proxy_times_out_is_unknown_and_is_not_resent(
    build, connect, proxy, redis_py_client
):
    with envoy.create_envoy(build, [proxy.port], timeout=1) as server:
        db = connect(server.url)
        db.set("other", 1)
        proxy.on_reply = drop_data
        assert catch_error(db.incr, "counter").outcome == "unknown"
        wait_until(lambda: redis_py_client.get("counter"))
        assert proxy.requests.upper().count(b"INCR") == 1


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda db: db.get("key"), "value"),
        (lambda db: db.mget(["key", "absent"]), ["value", None]),
        (lambda db: db.exists("key", "absent"), 1),
    ],
)
def test_read_is_retried_after_an_upstream_failure(build, connect, proxy, read, expected):
    with envoy.create_envoy(build, [proxy.port]) as server:
        db = connect(server.url)
        db.set("key", "value")
        assert read(db) == expected
        failures = iter([None])
        proxy.on_reply = lambda data: next(failures, data)  # cuts the upstream connection once
        assert read(db) == expected
        assert proxy.accepted_count > 1


def test_unreachable_upstream_errors_have_unknown_outcome(build, connect, real_redis):
    with (
        FaultProxy(real_redis.port) as upstream,
        envoy.create_envoy(build, [upstream.port]) as server,
    ):
        db = connect(server.url, timeout=1)
        wait_until(db.ping)
        upstream.refuse_connections()
        errors = [
            catch_error(db.mget, ["a", "b"]),
            catch_error(db.incr, "a"),
            catch_error(db.delete, "a", "b"),
            catch_error(db.eval, "return 1", 1, "a"),
        ]
        upstream.listen()
    assert [error.outcome for error in errors] == ["unknown"] * 4


def test_capabilities_distinguish_proxy_from_server(url, real_redis):
    with keyrail.connect(url) as proxied_db, keyrail.connect(real_redis.url) as direct_db:
        assert (proxied_db.capabilities.proxy, direct_db.capabilities.proxy) == (True, False)


def test_mget_returns_none_for_a_non_string_key(connect, url, redis_py_client):
    redis_py_client.set("text", "value")
    redis_py_client.rpush("list", "item")
    db = connect(url)
    for _ in range(2):  # a repeated command takes a shorter path
        assert db.mget(["list", "text"]) == [None, "value"]


def test_database_other_than_zero_is_refused_before_select(connect, url, redis_py_client):
    redis_py_client.config_resetstat()
    with pytest.raises(keyrail.ConfigError, match="database 0"):
        connect(f"{url}/1").set("key", "value")
    assert "cmdstat_select" not in redis_py_client.info("commandstats")


def test_command_that_the_proxy_lacks_is_unsupported(connect, url):
    error = catch_error(connect(url).blpop, "list", timeout=1)
    assert (type(error), error.outcome) == (keyrail.UnsupportedError, "not_run")


def test_typed_key_ttl_is_applied_through_the_proxy(connect, url, redis_py_client):
    assert connect(url).incr(keyrail.Key("counter:{id}", int, ttl=60)(id=1)) == 1
    assert 0 < redis_py_client.ttl("counter:1") <= 60


def test_transaction_returns_each_result(connect, url):
    with connect(url).transaction() as transaction:
        results = [transaction.incr("a"), transaction.ping(), transaction.incrby("b", 5)]
    assert [result.result() for result in results] == [1, True, 5]


async def test_concurrent_transactions_are_each_atomic(url, redis_py_client):
    async def run_transfers(db):
        async with db.transaction() as transaction:
            results = [transaction.incr("a"), transaction.decr("b")]
        return sum(result.result() for result in results)

    async with keyrail.connect_async(url, timeout=30) as db:
        assert await asyncio.gather(*(run_transfers(db) for _ in range(30))) == [0] * 30
    assert redis_py_client.mget("a", "b") == ["30", "-30"]


@pytest.mark.parametrize(
    "add_refused_command",
    [lambda block: block.eval("return 1", 1, "a"), lambda block: block.xread({"a": "0"})],
)
def test_transaction_with_a_refused_command_runs_nothing(
    connect, url, redis_py_client, add_refused_command
):
    db = connect(url)
    with contextlib.suppress(keyrail.UnsupportedError), db.transaction() as transaction:
        result = transaction.incr("a")
        add_refused_command(transaction)
    assert catch_error(result.result).outcome == "not_run"
    assert (redis_py_client.get("a"), db.incr("a")) == (None, 1)


def test_watch_is_refused(connect, url):
    with (
        pytest.raises(keyrail.UnsupportedError, match="WATCH"),
        connect(url).transaction(watch="key"),
    ):
        pytest.fail("the block must not run")


def test_single_shard_accepts_multi_key_commands(connect, url):
    db = connect(url)
    db.set("a", "value")
    db.rename("a", "b")
    assert list(db.scan_iter()) == ["b"]


def test_several_shards_refuse_calls_that_would_be_misrouted(sharded_client):
    def run_transaction():
        with db.transaction() as transaction:
            results = [transaction.set(key, 1) for key in "abcdef"]
        results[0].result()

    db, count_keys = sharded_client
    errors = [
        catch_error(db.eval, "return redis.call('MSET', KEYS[1], 1, KEYS[2], 1)", 2, "a", "b"),
        catch_error(run_transaction),
        catch_error(db.sunionstore, "a", "b"),
        catch_error(db.bitop, "NOT", "{a}1", "{a}2"),
        catch_error(db.scan),
    ]
    assert [error.code for error in errors] == ["CROSSSLOT"] * 3 + ["UNSUPPORTED"] * 2
    assert {error.outcome for error in errors} == {"not_run"}
    assert count_keys() == [0, 0, 0]


def test_several_shards_serve_split_commands_hash_tags_and_locks(sharded_client):
    db, count_keys = sharded_client
    values = {f"key{index}": str(index) for index in range(60)}
    db.mset(values)
    assert min(count_keys()) > 0
    assert db.mget(list(values)) == list(values.values())
    db.rename("key1", "{key1}:renamed")
    assert db.eval("return #KEYS", 2, "{a}1", "{a}2") == 2
    assert db.get("{key1}:renamed") == "1"
    with db.lock("job"):
        assert db.exists("job")
    assert not db.exists("job")


def test_several_shards_run_a_batch_of_new_scripts(sharded_client):
    script = keyrail.Script("return redis.call('INCR', KEYS[1])", int)
    db, _ = sharded_client
    with db.batch() as batch:
        results = [batch.evalsha(script, [f"counter{index}"]) for index in range(20)]
    assert [result.result() for result in results] == [1] * 20
