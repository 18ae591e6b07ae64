"""Fixtures for Redis modules. With KEYRAIL_MODULES_URL, tests use temporary namespaces there."""

import contextlib
import uuid

import pytest
import redis

import keyrail
from harness import modules

BUILDS = ["redis-7.4", pytest.param("redis-8.8", marks=pytest.mark.lanes)]
EXTERNAL_SERVER = [pytest.param(None, marks=pytest.mark.lanes, id="external")]


@pytest.fixture(scope="session", params=EXTERNAL_SERVER if modules.URL else BUILDS)
def modules_url(request):
    if request.param is None:
        yield modules.URL
    else:
        with modules.create_module_server(build=request.param) as server:
            yield server.url


@pytest.fixture(params=[2, 3], ids=["resp2", "resp3"])
def url(request, modules_url):
    return f"{modules_url}{'&' if '?' in modules_url else '?'}protocol={request.param}"


@pytest.fixture
def execute_command(modules_url):
    """A function that sends any command without the guard, and returns the raw RESP2 reply."""
    with redis.Redis.from_url(modules_url, protocol=2, decode_responses=True) as client:
        client.response_callbacks.clear()
        yield client.execute_command


@pytest.fixture
def namespace(execute_command):
    """A unique namespace. All keys and indexes that start with it are deleted afterwards."""
    name = f"keyrail-{uuid.uuid4().hex}"
    yield name
    for index in execute_command("FT._LIST"):
        if index.startswith(name):
            execute_command("FT.DROPINDEX", index)
    cursor = None
    while cursor != "0":
        cursor, keys = execute_command("SCAN", cursor or 0, "MATCH", f"{name}*", "COUNT", 1000)
        if keys:
            execute_command("DEL", *keys)


class BatchedGroup:
    """Runs each operation of a command group in a separate batch."""

    def __init__(self, client, group_name):
        self._client, self._group_name = client, group_name

    def __getattr__(self, name):
        def call_in_batch(*args, **options):
            with self._client.batch() as batch:
                pending_result = getattr(getattr(batch, self._group_name), name)(*args, **options)
            return pending_result.result()

        return (
            getattr(getattr(self._client, self._group_name), name)
            if name == "ensure"
            else call_in_batch
        )


@pytest.fixture
def db(connect, url, namespace):
    return connect(url, namespace=namespace)


@pytest.fixture(params=["single", "batch"])
def get_group(request, db):
    """`get_group("json")` returns `db.json`, or its batched equivalent."""
    return lambda name: getattr(db, name) if request.param == "single" else BatchedGroup(db, name)


@pytest.fixture
def create_client(url, namespace):
    """A factory of blocking clients whose namespace is this test's followed by `suffix`."""
    with contextlib.ExitStack() as clients:

        def create_client(suffix="", **policy):
            options = {"namespace": namespace + suffix, "policy": keyrail.Policy(**policy)}
            return clients.enter_context(keyrail.connect(url, timeout=10, **options))

        yield create_client
