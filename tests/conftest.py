import contextlib
import functools
import os
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import pytest
import redis

import keyrail
from harness import postgres, programs, servers
from harness.caching import CacheCallers, FakeClock
from harness.calling import BackgroundLoop, SyncProxy
from harness.proxies.fault_proxy import FaultProxy
from keyrail.cache.storage import pending_invalidations

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--redis-url", help="the server for the tests marked `integration`")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from skip_when_program_is_missing())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from skip_when_program_is_missing())


def skip_when_program_is_missing():
    try:
        return (yield)
    except programs.MissingExecutableError as error:
        if os.environ.get("CI", "").lower() == "true":
            raise
        pytest.skip(f"a required server is not installed. {error}")


@pytest.fixture(scope="session")
def real_redis():
    """Redis 7.4, shared by the tests of one worker. Flush it before use."""
    with servers.create_real_server("--enable-debug-command", "local") as server:
        yield server


@pytest.fixture(scope="session")
def keyrail_server_process():
    """`keyrail serve`, shared by the tests of one worker. Flush it before use."""
    with servers.create_keyrail_server() as server:
        yield server


@pytest.fixture(scope="session")
def postgresql():
    """Returns the cluster of a PostgreSQL build, which one worker's tests share by schema."""
    with contextlib.ExitStack() as clusters:
        yield functools.cache(
            lambda build: clusters.enter_context(postgres.PostgresCluster(build, fsync="off"))
        )


@pytest.fixture
def redis_py_client(real_redis):
    """A redis-py client of the flushed real server, for setup and checks that bypass the guard."""
    with redis.Redis(port=real_redis.port, decode_responses=True) as client:
        client.flushall()
        yield client


@pytest.fixture
def proxy(real_redis, redis_py_client):
    """A fault-injecting proxy in front of the flushed real server."""
    with FaultProxy(real_redis.port) as proxy:
        yield proxy


@pytest.fixture(params=["memory", "served", "redis", "redis-resp2"])
def url(request):
    """The URL of an empty server of each type."""
    if request.param == "memory":
        return f"memory://{uuid.uuid4().hex}"
    server = request.getfixturevalue(
        "keyrail_server_process" if request.param == "served" else "real_redis"
    )
    with socket.create_connection((servers.HOST, server.port)) as sock:
        sock.sendall(b"FLUSHALL\r\n")
        assert sock.recv(16) == b"+OK\r\n"
    return server.url + "?protocol=2" * request.param.endswith("resp2")


@pytest.fixture(scope="session")
def background_loop():
    with contextlib.closing(BackgroundLoop()) as loop:
        yield loop


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, background_loop):
    """`keyrail.connect`, or `connect_async` behind a blocking proxy. Closes clients at teardown."""
    with contextlib.ExitStack() as clients:

        def connect_client(url, **options):
            options.setdefault("timeout", 10)  # a busy machine must not fail a test
            if request.param == "blocking":
                return clients.enter_context(keyrail.connect(url, **options))
            client = SyncProxy(keyrail.connect_async(url, **options), background_loop)
            return clients.enter_context(client)

        yield connect_client


@pytest.fixture
def db(connect, url):
    """Each client type on each server type, with the namespace "test"."""
    return connect(url, namespace="test")


@pytest.fixture(scope="session")
def latest_redis():
    with servers.create_real_server(build="redis-8.8") as server:
        yield server


@pytest.fixture
def latest_redis_client(latest_redis):
    """A redis-py client of a flushed Redis 8.8. Its `url` attribute is the server's URL."""
    with redis.Redis(port=latest_redis.port) as client:
        client.flushall()
        client.url = latest_redis.url
        yield client


@pytest.fixture
def short_shutdown(monkeypatch):
    monkeypatch.setattr(pending_invalidations, "SHUTDOWN_TIMEOUT_SECONDS", 0.05)


@pytest.fixture
def open_cache(short_shutdown):
    """`keyrail.Cache`, closed at teardown. Two caches simulate two processes."""
    with contextlib.ExitStack() as caches:

        def open_cache(target, **options):
            options.setdefault("timeout", 10)  # a busy machine must not fail a test
            options.setdefault("namespace", "test")
            return caches.enter_context(keyrail.Cache(target, **options))

        yield open_cache


@pytest.fixture
def open_backend():
    """A factory of Django cache backends, which are closed at teardown."""
    from harness import django_backends  # configures Django, which most tests do not need

    yield django_backends.create_backend
    django_backends.close_backends()


@pytest.fixture(params=["blocking", "asyncio"])
def callers(request, background_loop):
    with ThreadPoolExecutor(600) as threads:
        callers = CacheCallers(threads, background_loop if request.param == "asyncio" else None)
        yield callers
        callers.resume_loads()


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def redis_url(real_redis, redis_py_client):
    return real_redis.url


@pytest.fixture
def cache(open_cache, redis_url, clock):
    return open_cache(redis_url, clock=clock)


@pytest.fixture
def second_cache(open_cache, redis_url, clock):
    """A second instance of `cache`, which simulates another process."""
    return open_cache(redis_url, clock=clock)
