"""Use libraries that depend on redis-py, each through its own documented settings."""

import asyncio
import os

import django
import flask
import limits
import redis
from channels_redis.core import RedisChannelLayer
from channels_redis.pubsub import RedisPubSubChannelLayer
from django.conf import settings
from django.core.cache import caches
from flask_caching import Cache
from flask_session import Session

URL = os.environ["REDIS_URL"]


def check_limits():
    # To limits, memory:// means its own storage, so that URL is passed as a pool.
    options = {"connection_pool": redis.ConnectionPool.from_url(URL)} if "memory" in URL else {}
    storage = limits.storage.RedisStorage("redis://unused" if options else URL, **options)
    limit = limits.parse("2/day")
    for name, strategy_class in limits.strategies.STRATEGIES.items():
        limiter = strategy_class(storage)
        assert [limiter.hit(limit, name) for _ in range(3)] == [True, True, False]
    assert storage.reset() >= len(limits.strategies.STRATEGIES)


def check_flask_session():
    app = flask.Flask(__name__)
    app.config.update(SESSION_TYPE="redis", SESSION_REDIS=(client := redis.from_url(URL)))
    Session(app)

    @app.get("/")
    def count_visits():
        flask.session["visits"] = flask.session.get("visits", 0) + 1
        return str(flask.session["visits"])

    browser = app.test_client()
    assert [browser.get("/").text for _ in range(3)] == ["1", "2", "3"]
    assert [client.ttl(key) > 0 for key in client.keys("session:*")] == [True]


def check_flask_caching():
    app, loaded_numbers = flask.Flask(__name__), []
    cache = Cache(app, config={"CACHE_TYPE": "RedisCache", "CACHE_REDIS_URL": URL})

    @cache.memoize(60)
    def square_number(number):
        loaded_numbers.append(number)
        return number**2

    with app.app_context():
        assert ([square_number(3), square_number(3)], loaded_numbers) == ([9, 9], [3])
        cache.set_many({"a": 1, "b": [2]})
        assert cache.get_many("a", "b") == [1, [2]]
        assert cache.clear()
        assert cache.get("a") is None


def check_django_redis():
    backend = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": URL}
    settings.configure(CACHES={"default": backend})
    django.setup()
    cache = caches["default"]
    cache.set_many({"user:1": {"name": "Ann"}, "count": 1}, timeout=60)
    assert (cache.get("user:1"), cache.incr("count")) == ({"name": "Ann"}, 2)
    assert 0 < cache.ttl("count") <= 60
    with cache.lock("job", timeout=60):
        assert not cache.lock("job").acquire(blocking=False)
    assert (cache.delete_pattern("user:*"), cache.keys("*")) == (1, ["count"])


async def check_channels_redis(layer):
    channel = await layer.new_channel()
    await layer.group_add("room", channel)
    receiver = asyncio.create_task(layer.receive(channel))
    async with asyncio.timeout(60):
        while not receiver.done():  # a subscription takes effect after `group_add` has returned
            await layer.group_send("room", {"type": "chat"})
            await asyncio.wait([receiver], timeout=0.2)
    assert receiver.result() == {"type": "chat"}
    await layer.flush()


check_limits()
check_flask_session()
check_flask_caching()
check_django_redis()
asyncio.run(check_channels_redis(RedisChannelLayer(hosts=[URL])))
asyncio.run(check_channels_redis(RedisPubSubChannelLayer(hosts=[URL])))
