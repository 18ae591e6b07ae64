"""MIGRATE from keyrail to a real Redis."""

import contextlib
import socket

import pytest

from harness.differential import SocketClient, TaggedReply
from harness.sample_data import OK, describe_database, write_sample_data
from harness.servers import HOST, find_free_port


@pytest.fixture
def target(real_redis, redis_py_client):
    with contextlib.closing(SocketClient(real_redis.port)) as client:
        yield client


@pytest.fixture
def migrate(engine_client, real_redis):
    def run_migrate(key, *options, port=real_redis.port, db_index=0, timeout_ms=30_000):
        return engine_client("MIGRATE", HOST, port, key, db_index, timeout_ms, *options)

    return run_migrate


def test_migrate_moves_every_type_with_its_ttl(engine_client, target, migrate):
    write_sample_data(engine_client)
    engine_client("MSET", *range(500))
    expected = describe_database(engine_client)
    assert migrate("", "KEYS", "missing", *expected, db_index=2) == OK
    assert engine_client("DBSIZE") == 0
    target("SELECT 2")
    actual = describe_database(target)
    assert actual.keys() == expected.keys()
    for key, (type_name, expires_at, contents) in expected.items():
        assert actual[key] == (type_name, pytest.approx(expires_at, rel=1e-7), contents)


def test_migrate_deletes_only_the_keys_that_the_target_accepts(engine_client, target, migrate):
    engine_client("MSET a 1 b 2 c 3")
    target("SET b other")
    assert b"replied with error: BUSYKEY" in migrate("", "KEYS", "a", "b", "c").value
    assert (engine_client("KEYS *"), target("MGET a b c")) == ([b"b"], [b"1", b"other", b"3"])
    assert migrate("b", "COPY", "REPLACE") == OK
    assert engine_client("GET b") == target("GET b") == b"2"
    assert migrate("missing") == TaggedReply("+", b"NOKEY")


def test_migrate_authenticates_and_hides_the_password(driver, engine_client, target, migrate):
    engine_client("SET k v")
    target("ACL SETUSER mover on >secret ~* +select +restore")
    try:
        assert b"WRONGPASS" in migrate("k", "AUTH2", "mover", "wrong").value
        monitor = driver.connect()
        monitor("MONITOR")
        assert migrate("k", "AUTH2", "mover", "secret") == OK
        assert b"secret" not in monitor.read().value
    finally:
        target("ACL DELUSER mover")


def test_failed_migrate_keeps_the_key_and_writes_nothing(engine_client, target, migrate):
    engine_client("SET k v")
    assert b"DB index is out of range" in migrate("k", db_index=99).value
    assert b"empty string" in migrate("k", "KEYS", "k").value
    assert migrate("k", port=find_free_port()).value.startswith(b"IOERR")
    with socket.create_server((HOST, 0)) as silent_listener:
        reply = migrate("k", port=silent_listener.getsockname()[1], timeout_ms=20)
    assert reply.value.startswith(b"IOERR")
    assert (engine_client("GET k"), target("DBSIZE")) == (b"v", 0)
