import pytest

from harness.modules import create_module_server


@pytest.fixture(scope="session")
def real_redis():
    """A Redis server with the RedisJSON and RedisBloom modules, for differential tests."""
    with create_module_server() as server:
        yield server
