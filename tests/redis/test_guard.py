"""A namespace and a policy apply to every way of sending a command."""

import pytest
import redis

import keyrail
import keyrail.redis
from harness.calling import wait_until
from harness.modules import create_module_server
from keyrail import Policy


@pytest.fixture(params=[2, 3], ids=["resp2", "resp3"])
def shop(request, from_url, redis_url, stock):
    """A client whose namespace has glob syntax, on a server that holds another key."""
    stock.set("shops:other", "kept")
    yield from_url(redis_url, namespace="shop?", protocol=request.param)
    assert [key for key in stock.keys("*") if not key.startswith(b"shop?:")] == [b"shops:other"]
    assert stock.get("shops:other") == b"kept"


def assert_refused(function, *args, match):
    with pytest.raises(redis.RedisError, match=match) as raised:
        function(*args)
    assert isinstance(raised.value, keyrail.PolicyError)
    assert raised.value.outcome == "not_run"


def run_commands(client):
    pipeline = client.pipeline()
    pipeline.watch("list")
    pipeline.multi()
    pipeline.rpush("list", 1, 2, 3, 4)
    pipeline.blpop("list", 0)
    return [
        pipeline.execute(),
        client.brpop(["missing", "list"], 0),
        client.lmpop(1, "list", direction="LEFT"),
        client.mset({b"\xff": 1, "weight:3": 2, 5: 3}),
        client.sort("list", by="weight:*", get=["#", "weight:*"]),
        client.zadd("scores", {"a": 1}),
        client.zunionstore("union", ["scores", "missing"]),
        client.bzpopmin("union", 1),
        client.xadd("stream", {"a": 1}, id="1-1"),
        client.xread({"stream": 0}),
        client.eval("return redis.call('INCR', KEYS[1])", 1, "count"),
        client.setex("large", 60, b"x" * 2**21),
        sorted(client.keys()),
        sorted(client.scan_iter("s*")),
        sorted(client.scan_iter(_type="list")),
        client.dbsize(),
        client.flushdb(),
        client.keys(),
    ]


def test_namespace_is_invisible_to_its_client(shop, redis_url):
    protocol = shop.get_connection_kwargs()["protocol"]
    with redis.from_url(redis_url, db=1, protocol=protocol) as stock_client:
        assert run_commands(shop) == run_commands(stock_client)


def test_flushdb_with_an_invalid_option_deletes_nothing(shop):
    shop.set("key", 1)
    with pytest.raises(redis.DataError, match="ASYNC or SYNC"):
        shop.execute_command("FLUSHDB", "key")
    assert [shop.dbsize(), shop.flushdb(asynchronous=True), shop.dbsize()] == [1, True, 0]


def test_flushdb_and_dbsize_cover_several_pages(shop):
    shop.mset(dict.fromkeys(range(2500), 1))
    assert [shop.dbsize(), shop.flushdb(), shop.dbsize()] == [2500, True, 0]


@pytest.mark.parametrize("protocol", [2, 3])
def test_namespace_refuses_commands_that_reach_other_keys(from_url, redis_url, stock, protocol):
    stock.set("other", "kept")
    shop = from_url(redis_url, namespace="shop", protocol=protocol)
    for command in ["FLUSHALL", "SWAPDB 0 1", "CONFIG SET maxmemory 1", "DEBUG JMAP"]:
        assert_refused(shop.execute_command, *command.split(), match="whole server")
    for command in ["RANDOMKEY", "SELECT 1", "TS.MGET FILTER a=b"]:
        assert_refused(shop.execute_command, *command.split(), match="outside the namespace")
    assert_refused(shop.execute_command, "VADD", "key", match="unknown")
    assert_refused(shop.monitor().__enter__, match="whole server|only PING")
    for transaction in (False, True):
        pipeline = shop.pipeline(transaction)
        pipeline.flushdb()
        with pytest.raises(redis.DataError, match="pipeline"):
            pipeline.execute()
    assert stock.keys() == [b"other"]


def test_pubsub_names_get_and_lose_the_namespace(shop, stock):
    stock.config_set("notify-keyspace-events", "KE$")
    try:
        with shop.pubsub(ignore_subscribe_messages=True) as subscriber:
            subscriber.subscribe("news", "__keyevent@0__:set")
            subscriber.psubscribe("n*", "__keyspace@0__:*")
            wait_until(lambda: stock.pubsub_numpat() == 2)
            assert shop.pubsub_channels() == [b"news"]
            assert shop.pubsub_numsub("news") == [(b"news", 1)]
            stock.publish("news", "foreign")
            stock.set("shops:other", "kept")
            shop.publish("news", "a")
            shop.set("key", 1)
            messages = [wait_until(lambda: subscriber.get_message(timeout=1)) for _ in range(4)]
    finally:
        stock.config_set("notify-keyspace-events", "")
    assert [(message["pattern"], message["channel"], message["data"]) for message in messages] == [
        (None, b"news", b"a"),
        (b"n*", b"news", b"a"),
        (b"__keyspace@0__:*", b"__keyspace@0__:key", b"set"),
        (None, b"__keyevent@0__:set", b"key"),
    ]


def test_connection_from_the_pool_is_guarded(redis_url, stock):
    with keyrail.redis.from_url(redis_url, namespace="shop") as shop:
        connection = shop.connection_pool.get_connection()
        connection.send_command("BRPOP", "jobs", 0)  # as kombu does
        assert not connection.can_read()
        stock.rpush("shop:jobs", "a")
        assert connection.read_response() == [b"jobs", b"a"]
        packet = connection.pack_command("FLUSHALL")
        assert_refused(connection.send_packed_command, packet, match="whole server")
        with pytest.raises(redis.DataError, match="RESP arrays"):
            connection.send_packed_command(b"FLUSHALL\r\n")


def test_module_clients_and_their_pipelines_are_guarded():
    from redis.commands.search.field import TextField
    from redis.commands.search.query import Query

    with create_module_server() as server, redis.from_url(server.url) as stock_client:
        stock_client.hset("other:1", "title", "tea")
        shop = keyrail.redis.from_url(server.url, namespace="shop")
        assert shop.json().pipeline().set("doc", "$", {"a": 1}).get("doc").execute()[1] == {"a": 1}
        assert shop.ts().pipeline().add("series", 1, 2).execute() == [1]
        shop.ft("index").create_index([TextField("title")])
        shop.hset("item:1", "title", "tea")
        wait_until(lambda: not int(shop.ft("index").info()["indexing"]))
        assert [document.id for document in shop.ft("index").search("tea").docs] == ["item:1"]
        shop.execute_command("FT.CREATE", "all", "PREFIX", 0, "SCHEMA", "title", "TEXT")
        wait_until(lambda: not int(shop.ft("all").info()["indexing"]))
        assert [document.id for document in shop.ft("all").search("tea").docs] == ["item:1"]
        assert shop.ft("index").search(Query("tea").limit_ids("item:1")).total == 1
        assert shop.ft("index").search(Query("tea").limit_ids("item:2")).total == 0
        assert set(stock_client.keys()) == {b"other:1", b"shop:doc", b"shop:series", b"shop:item:1"}
        reader = keyrail.redis.from_url(server.url, policy=Policy(allow_write=False))
        assert_refused(reader.json().pipeline().set("doc", "$", 1).execute, match="allow_write")


def test_policy_limits_are_enforced(from_url, redis_url, stock):
    policy = Policy(max_value_bytes=100, max_reply_bytes=2000, max_batch_commands=2)
    client = from_url(redis_url, policy=policy)
    assert_refused(client.set, "key", "x" * 101, match="max_value_bytes")
    assert_refused(client.setrange, "key", 100, "x", match="max_value_bytes")
    assert_refused(client.setbit, "key", 8000, 1, match="max_value_bytes")
    assert_refused(client.blpop, "key", 0, match="max_block_seconds")
    assert_refused(client.flushdb, match="whole server")
    pipeline = client.pipeline()
    for _ in range(3):
        pipeline.incr("key")
    assert_refused(pipeline.execute, match="max_batch_commands")
    assert stock.keys() == []
    assert client.execute_command("BITFIELD", "key", "INCRBY", "u8", "#1", 2) == [2]
    stock.set("large", "x" * 3000)
    with pytest.raises(redis.ResponseError, match="max_reply_bytes"):
        client.get("large")


def test_allow_prefixes_confines_keys_patterns_and_scripts(from_url, redis_url, stock):
    stock.set("secret", 1)
    policy = Policy(allow_prefixes="cart:")
    client = from_url(redis_url, policy=policy)
    assert client.set("cart:1", 1)
    assert client.keys() == list(client.scan_iter()) == [b"cart:1"]
    assert_refused(client.mget, "cart:1", "secret", match="allow_prefixes")
    assert_refused(lambda: client.sort("cart:2", get="secre*"), match="allow_prefixes")
    assert_refused(client.eval, "return 1", 0, match="permit")
    with client.lock("cart:lock", timeout=60, thread_local=False):
        assert client.dbsize() == 2
    permits = [keyrail.permit("EVAL", reason="test", ttl=60)]
    assert from_url(redis_url, policy=policy, permits=permits).eval("return 1", 0) == 1
    assert client.flushdb()
    assert stock.keys() == [b"secret"]


def test_read_only_and_strict_policies_refuse_by_the_catalog(from_url, redis_url):
    reader = from_url(redis_url, namespace="shop", policy=Policy(allow_write=False))
    assert reader.smembers("tags") == set()
    for command in ["SET a 1", "FLUSHDB", "PUBLISH a 1"]:
        assert_refused(reader.execute_command, *command.split(), match="allow_write")
    assert_refused(from_url(redis_url, policy=Policy(strict=True)).keys, match="strict")


def test_search_in_a_transaction_is_decoded_as_by_redis_py():
    from redis.commands.search.field import TextField

    def search_in_transaction(client):
        pipeline = client.pipeline()
        pipeline.execute_command("FT.SEARCH", "idx", "tea", NEVER_DECODE=True)
        return pipeline.execute()

    with create_module_server() as server:
        stock_client = redis.from_url(server.url, decode_responses=True)
        stock_client.ft().create_index([TextField("title")])
        stock_client.hset("item", "title", "tea")
        results = search_in_transaction(keyrail.redis.from_url(server.url, decode_responses=True))
        assert results == search_in_transaction(stock_client)
        assert "'tea'" in repr(results)
