import pytest

from harness.differential import SocketClient
from harness.engines import StoreCheckingDriver


@pytest.fixture
def keyrail_backend():
    """Only the fake store: on PostgreSQL, users cannot be changed at run time."""
    return StoreCheckingDriver(unload=False)


@pytest.fixture
def admin(differential, real_redis):
    """A differential client of the default user. Redis's other users are deleted at teardown."""
    differential("ACL LOG RESET")
    yield differential
    client = SocketClient(real_redis.port)
    for name in set(client("ACL USERS")) - {b"default"}:
        client("ACL", "DELUSER", name)
    client.close()


@pytest.fixture
def connect_as_user(admin, connect_differential):
    """A function that creates the user `ann` with some rules, and returns a client of hers."""

    def connect_as_user(rules):
        admin(f"ACL SETUSER ann reset on >secret {rules}")
        client = connect_differential()
        client("AUTH ann secret")
        return client

    return connect_as_user
