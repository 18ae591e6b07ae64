import contextlib

import pytest

from harness.differential import DifferentialClient, SocketClient
from harness.engines import EngineDriver, StoreCheckingDriver
from harness.postgres import BUILDS, RestartingEngineDriver


@pytest.fixture(params=[2, 3], ids=["resp2", "resp3"])
def protocol(request):
    return request.param


@pytest.fixture(
    params=["mirror", *(pytest.param(build, marks=pytest.mark.lanes) for build in BUILDS)]
)
def keyrail_backend(request, protocol, postgresql):
    """The keyrail side of a differential test: an object with `connect() -> RespClient`.

    With the fake store under RESP3, every value is also rebuilt from its rows between commands.
    """
    if request.param == "mirror":
        yield StoreCheckingDriver(unload=protocol == 3)
    else:
        with contextlib.closing(RestartingEngineDriver(postgresql(request.param))) as driver:
            yield driver


@pytest.fixture
def connect_differential(keyrail_backend, real_redis, protocol):
    """A function that opens a new connection to both keyrail and Redis."""
    clients = []

    def create_differential_client():
        client = DifferentialClient(keyrail_backend.connect(), SocketClient(real_redis.port))
        clients.append(client)
        if protocol == 3:
            client("HELLO 3", normalize=lambda reply: reply.marker)
        return client

    admin_client = SocketClient(real_redis.port)
    admin_client("CONFIG SET notify-keyspace-events ''")
    for command in ("FLUSHALL", "SCRIPT FLUSH", "FUNCTION FLUSH"):
        admin_client(command)
    admin_client.close()
    yield create_differential_client
    for client in clients:
        client.close()


@pytest.fixture
def differential(connect_differential):
    return connect_differential()


@pytest.fixture
def driver():
    """An engine without a store, with a clock that `driver.advance_clock` moves."""
    return EngineDriver()


@pytest.fixture
def engine_client(driver):
    return driver.connect()
