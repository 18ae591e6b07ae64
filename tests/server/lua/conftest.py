import pytest

from harness.engines import EngineDriver
from keyrail.server.settings import ServerSettings


@pytest.fixture
def create_driver():
    """A function that creates an engine driver from settings passed as keywords."""
    return lambda **settings: EngineDriver(ServerSettings(**settings))
