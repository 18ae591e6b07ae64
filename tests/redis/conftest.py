import contextlib
import inspect

import pytest
import redis

import keyrail.redis
from harness.calling import SyncProxy


class RedisProxy(SyncProxy):
    """Makes an asyncio client block, and likewise its pipelines, locks and module clients."""

    def _wrap(self, value):
        is_client = type(value).__module__.startswith(("redis.", "keyrail.redis."))
        is_wrapped = (is_client and not isinstance(value, Exception)) or inspect.isasyncgen(value)
        return RedisProxy(value, self._loop) if is_wrapped else value

    def __getattr__(self, name):
        is_method = name != "connection_pool" and name != "connection"
        return super().__getattr__(name) if is_method else self._wrap(getattr(self.target, name))

    def __call__(self, *args, **kwargs):
        return self._loop.call(self.target, *args, **kwargs)


@pytest.fixture(params=["blocking", "asyncio"])
def api(request):
    """The package `keyrail.redis` or `keyrail.redis.asyncio`."""
    return keyrail.redis if request.param == "blocking" else keyrail.redis.asyncio


@pytest.fixture
def adopt(api, background_loop):
    """Returns a client of `api` with blocking methods, and closes it at teardown."""
    with contextlib.ExitStack() as stack:

        def adopt_client(client):
            client = client if api is keyrail.redis else RedisProxy(client, background_loop)
            stack.callback(client.close)
            return client

        yield adopt_client


@pytest.fixture
def from_url(api, adopt):
    def create_client(url, **arguments):
        arguments.setdefault("socket_timeout", 20)  # a busy machine must not fail a test
        return adopt(api.from_url(url, **arguments))

    return create_client


@pytest.fixture
def stock(real_redis, redis_py_client):
    """A stock client of the flushed real server, which returns bytes."""
    with redis.Redis(port=real_redis.port) as client:
        yield client
