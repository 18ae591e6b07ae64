"""Keyspace notifications under a namespace."""

import pytest

import keyrail
from keyrail import Message


@pytest.fixture
def redis_py_client(redis_py_client):
    redis_py_client.config_set("notify-keyspace-events", "KEA")
    yield redis_py_client
    redis_py_client.config_set("notify-keyspace-events", "")


@pytest.fixture
def db(connect, real_redis, redis_py_client):
    return connect(real_redis.url, namespace="shop")


def test_key_events_are_limited_to_the_namespace(db, redis_py_client):
    with db.subscribe("__keyevent@0__:expired") as events:
        for name in ["other:cart", "shopping", b"shop:cart\xff"]:
            redis_py_client.set(name, 1, px=1)
            while redis_py_client.exists(name):
                pass
        assert events.get(10) == Message("__keyevent@0__:expired", "cart\udcff")


def test_keyspace_channel_key_is_namespaced(db, redis_py_client):
    with db.subscribe("__keyspace@0__:cart", "news") as events:
        redis_py_client.rpush("cart", 1)
        redis_py_client.set("shop:cart", 1)
        assert events.get(10) == Message("__keyspace@0__:cart", "set")
        events.remove("__keyspace@0__:cart")
        redis_py_client.delete("shop:cart")
        db.publish("news", "last")
        assert events.get(10) == Message("news", "last")


@pytest.mark.parametrize(
    ("pattern", "channel", "data"),
    [
        ("__keyspace@*__:cart:*", "__keyspace@0__:cart:7", "set"),
        ("__keyevent@*__:*", "__keyevent@0__:set", "cart:7"),
    ],
)
def test_patterns_are_limited_to_the_allowed_prefixes(
    connect, real_redis, redis_py_client, pattern, channel, data
):
    policy = keyrail.Policy(allow_prefixes="shop:cart:")
    with connect(real_redis.url, namespace="shop", policy=policy).psubscribe(pattern) as events:
        for name in ["other__:shop:cart:1", "shop:user:1", "shop:cart:7"]:
            redis_py_client.set(name, 1)
        assert events.get(10) == Message(channel, data, pattern)


def test_a_client_without_a_namespace_receives_every_event(connect, real_redis, redis_py_client):
    with connect(real_redis.url).psubscribe("__key*__:set") as events:
        redis_py_client.set("shop:cart", 1)
        assert events.get(10).data == "shop:cart"


def test_unsupported_notification_subscriptions_are_rejected(connect, real_redis, db):
    def open_subscription(subscribe, name):
        with subscribe(name):
            pass

    for name in ["__key*__:*", "__keyspace@*", "__subkeyevent@0__:hset", "__redis__:invalidate"]:
        with pytest.raises(keyrail.PolicyError, match="client without a namespace"):
            open_subscription(db.psubscribe, name)
    with pytest.raises(keyrail.ArgumentError, match="not sharded"):
        open_subscription(db.ssubscribe, "__keyevent@0__:expired")
    restricted_db = connect(
        real_redis.url, namespace="a", policy=keyrail.Policy(allow_prefixes="a:b")
    )
    with pytest.raises(keyrail.PolicyError, match="allow_prefixes"):
        open_subscription(restricted_db.subscribe, "__keyspace@0__:c")
    cluster = connect(real_redis.url.replace("redis", "redis+cluster"))
    with pytest.raises(keyrail.UnsupportedError, match="admin_by_primary"):
        open_subscription(cluster.subscribe, "__keyevent@0__:expired")
