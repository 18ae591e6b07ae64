"""redis-py's surface. `make compat-redis-py` covers each command; these cover the rest."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio

import keyrail.redis
from harness.calling import wait_until
from harness.servers import create_real_server


def test_classes_are_subclasses_of_redis_py():
    for api, stock_api in ((keyrail.redis, redis), (keyrail.redis.asyncio, redis.asyncio)):
        for name in set(api.__all__) - {"PolicyError", "asyncio", "from_url", "install"}:
            assert getattr(api, name).__module__.startswith("keyrail.")
            assert issubclass(getattr(api, name), getattr(stock_api, name))
        assert api.ConnectionError is redis.ConnectionError
        assert isinstance(api.from_url("memory://").pipeline(), stock_api.client.Pipeline)


def run_commands(client):
    pipeline = client.pipeline()
    pipeline.zadd("scores", {"a": 1.5, "é": 2})
    pipeline.zrange("scores", 0, -1, withscores=True)
    pipeline.mget([])
    return [
        client.set("text", "é", ex=60),
        client.set(7, memoryview(b"bytes"), nx=True),
        client.mget("text", 7, "missing"),
        client.mget([]),
        client.hset("hash", mapping={"field": 1.5}),
        client.hgetall("hash"),
        client.sadd("set", 1),
        client.smembers("set"),
        client.xadd("stream", {"a": "b"}, id="1-1"),
        client.xread({"stream": 0}, block=1),
        client.blpop("missing", 0.01),
        client.execute_command("get", "text"),
        pipeline.execute(),
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"protocol": 2},
        {"protocol": 3, "decode_responses": True},
        pytest.param(
            {"encoding": "latin-1"},
            marks=pytest.mark.skipif(
                redis.__version__.startswith("6."),
                reason="redis-py 6.4 with hiredis ignores `encoding` when it writes",
            ),
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("target", ["redis", "single", "memory"])
def test_results_equal_those_of_redis_py(from_url, redis_url, tmp_path, arguments, target):
    with redis.from_url(redis_url, **arguments) as stock_client:
        expected_results = run_commands(stock_client)
        stock_client.flushall()
    url = f"memory://{tmp_path.name}" if target == "memory" else redis_url
    client = from_url(url, single_connection_client=target == "single", **arguments)
    assert run_commands(client) == expected_results


def test_defaults_allow_large_values_and_unknown_commands(from_url, redis_url):
    client, value = from_url(redis_url), b"x" * 17 * 2**20
    assert client.set("large", value)
    assert client.get("large") == value
    with pytest.raises(redis.ResponseError, match=r"^unknown command 'NO\.SUCH'") as raised:
        client.execute_command("NO.SUCH", "key")
    assert raised.value.outcome == "not_run"


def test_endless_blocking_call_outlasts_socket_timeout(from_url, redis_url, stock):
    client = from_url(redis_url, socket_timeout=1)
    with ThreadPoolExecutor(1) as threads:
        future = threads.submit(client.blpop, "jobs", 0)
        wait_until(lambda: stock.info("clients")["blocked_clients"] == 1)
        assert stock.blpop("other", 1.2) is None
        assert client.rpush("jobs", "a") == 1  # the blocked call occupies no shared connection
        assert list(future.result()) == [b"jobs", b"a"]


def test_errors_have_the_class_and_text_of_redis_py(from_url, redis_url):
    client = from_url(redis_url)
    client.set("text", "a")
    with pytest.raises(redis.ResponseError, match=r"^WRONGTYPE Operation") as raised:
        client.lpop("text")
    assert raised.value.outcome == "ran"
    with pytest.raises(redis.exceptions.NoScriptError):
        client.evalsha("0" * 40, 0)
    with pytest.raises(redis.DataError, match="NoneType") as raised:
        client.set("text", None)
    assert raised.value.outcome == "not_run"
    assert isinstance(client.eval("return {1, redis.error_reply('NO x')}", 0)[1], redis.RedisError)


def test_discarded_transaction_names_the_refused_command(from_url, redis_url, stock):
    pipeline = from_url(redis_url).pipeline()
    pipeline.set("a", 1)
    pipeline.execute_command("ZREM", "b")
    with pytest.raises(redis.ResponseError, match=r"^Command # 2 \(ZREM b\)") as raised:
        pipeline.execute(raise_on_error=False)
    assert (raised.value.outcome, stock.exists("a")) == ("not_run", 0)


def test_repeated_watch_uses_one_connection(from_url, url):
    client = from_url(url)
    for changed_key in ("first", "second", "unwatched"):
        pipeline = client.pipeline()
        pipeline.watch("first")
        pipeline.watch("second")
        client.incr(changed_key)
        pipeline.multi()
        pipeline.incr("commits")
        if changed_key == "unwatched":
            assert pipeline.execute() == [1]
        else:
            with pytest.raises(redis.WatchError) as raised:
                pipeline.execute()
            assert raised.value.outcome == "not_run"


def test_scripts_and_locks_survive_script_flush(from_url, url):
    client = from_url(url)
    script = client.register_script("return redis.call('INCR', KEYS[1])")
    assert script(["count"]) == 1
    client.script_flush()
    pipeline = client.pipeline()
    script(["count"], client=getattr(pipeline, "target", pipeline))
    assert pipeline.execute() == [2]
    with client.lock("job", timeout=60, thread_local=False):
        assert not client.lock("job").acquire(blocking=False)
    assert not client.exists("job")


def test_pubsub_resubscribes_after_a_lost_connection(from_url, proxy, stock):
    with from_url(proxy.url).pubsub() as subscriber:
        subscriber.subscribe("news")
        assert subscriber.get_message(timeout=10)["type"] == "subscribe"
        proxy.close_connections()
        with pytest.raises(redis.ConnectionError):
            subscriber.get_message(timeout=10)
        assert subscriber.get_message(timeout=10)["type"] == "subscribe"
        stock.publish("news", "a")
        assert wait_until(subscriber.get_message)["data"] == b"a"


def test_pubsub_detects_an_unresponsive_server(from_url, proxy, monkeypatch):
    monkeypatch.setattr("keyrail.redis.session._PING_INTERVAL_SECONDS", 0.05)
    with from_url(proxy.url, socket_timeout=1).pubsub() as subscriber:
        subscriber.subscribe("news")
        assert subscriber.get_message(timeout=10)["type"] == "subscribe"
        assert subscriber.get_message(timeout=0.2) is None  # replies to PING are not messages
        proxy.on_request = lambda data: b"" if data.endswith(b"*1\r\n$4\r\nPING\r\n") else data
        with pytest.raises(redis.ConnectionError, match="stopped answering"):
            subscriber.get_message(timeout=20)


def test_select_applies_to_every_connection_of_the_pool(from_url, redis_url):
    client = from_url(redis_url)
    client.pipeline().watch("warm")
    assert client.select(3)
    client.rpush("jobs", "a", "b")
    assert client.blpop("jobs", 1)[1] == b"a"
    pipeline = client.pipeline()
    pipeline.watch("jobs")
    assert pipeline.llen("jobs") == 1
    pipeline.reset()
    assert list(client.info("keyspace")) == ["db3"]


def test_auth_applies_to_every_connection_of_the_pool(from_url):
    with create_real_server("--requirepass", "secret") as server:
        client = from_url(server.url)
        with pytest.raises(redis.AuthenticationError):
            client.auth("wrong")
        assert client.auth("secret")
        assert client.blpop("jobs", 0.01) is None


@pytest.mark.parametrize("command", ["MULTI", "SUBSCRIBE news", "CLIENT REPLY OFF", "HELLO 2"])
def test_stateful_command_is_refused_on_a_shared_connection(from_url, redis_url, command):
    client = from_url(redis_url)
    with pytest.raises(redis.DataError, match="other callers share"):
        client.execute_command(command)
    assert client.get("missing") is None


def test_single_connection_client_keeps_its_state(from_url, redis_url, stock):
    client = from_url(redis_url, single_connection_client=True, protocol=3)
    client.execute_command("MULTI")
    client.execute_command("INCRBY", "count", 2)
    assert client.execute_command("EXEC") == [2]
    client.client_tracking_on()
    assert client.get("count") == b"2"
    stock.set("count", 5)
    assert client.get("count") == b"5"  # the invalidation is not taken for the reply


def test_closed_client_reconnects(from_url, proxy):
    client = from_url(proxy.url)
    assert client.incr("count") == 1
    client.close()
    wait_until(lambda: proxy.open_connections == 0)
    assert client.incr("count") == 2


def test_client_falls_back_to_resp2_callbacks(from_url):
    with create_real_server("--rename-command", "HELLO", "") as server:
        client = from_url(server.url)
        client.zadd("scores", {"a": 1})
        assert client.zrange("scores", 0, -1, withscores=True) == [(b"a", 1.0)]


def test_subclass_can_override_parse_response(redis_url):
    class UppercaseRedis(keyrail.redis.Redis):
        def parse_response(self, connection, command_name, **options):
            return super().parse_response(connection, command_name, **options).upper()

    with UppercaseRedis.from_url(redis_url) as client:
        assert [client.echo("a"), client.echo("b")] == [b"A", b"B"]


def test_concurrent_tasks_share_one_connection_in_each_event_loop(proxy):
    client = keyrail.redis.asyncio.from_url(proxy.url)

    async def increment_concurrently():
        return max(await asyncio.gather(*(client.incr("count") for _ in range(500))))

    assert [asyncio.run(increment_concurrently()) for _ in range(2)] == [500, 1000]
    assert proxy.accepted_count == 2


INSTALL_PROGRAM = """
import redis, redis.asyncio
from redis import Redis, Sentinel
import keyrail

stock_client = Redis()
assert type(stock_client) is Redis is not keyrail.redis.Redis
assert type(Redis()) is Redis
keyrail.redis.install()
keyrail.redis.install()
assert isinstance(stock_client, redis.Redis)
assert type(Redis()) is keyrail.redis.Redis
assert type(Sentinel([("sentinel", 1)]).master_for("main")) is keyrail.redis.Redis
assert type(redis.RedisCluster("node", 1)) is keyrail.redis.RedisCluster
assert type(redis.asyncio.from_url("memory://")) is keyrail.redis.asyncio.Redis
assert redis.from_url("memory://", namespace="shop").set("a", 1)

class LibraryClient(Redis):
    pass

assert LibraryClient.from_url("memory://").keys() == [b"shop:a"]
"""


def test_install_reaches_names_that_were_imported_before_it():
    subprocess.run([sys.executable, "-c", INSTALL_PROGRAM], check=True)


@pytest.mark.parametrize("transaction", [False, True])
def test_select_in_a_pipeline_does_not_affect_later_watches(
    from_url, redis_url, stock, transaction
):
    stock.set("balance", 5)
    client = from_url(redis_url)
    pipeline = client.pipeline(transaction)
    pipeline.select(1)
    pipeline.get("balance")
    assert pipeline.execute() == [True, None]
    pipeline.watch("balance")
    assert pipeline.get("balance") == client.get("balance") == b"5"
    pipeline.reset()


@pytest.mark.parametrize("source", [b"return '\xe9'", "return '\xe9'"], ids=["bytes", "str"])
def test_pipeline_runs_a_script_that_is_not_utf8(from_url, redis_url, stock, source):
    stock.script_flush()
    client = from_url(redis_url, encoding="latin-1")
    pipeline = client.pipeline()
    client.register_script(source)(client=getattr(pipeline, "target", pipeline))
    assert pipeline.execute() == [b"\xe9"]


def test_register_script_accepts_non_ascii_source(from_url, redis_url):
    assert from_url(redis_url).register_script("return 'é'")() == "é".encode()
