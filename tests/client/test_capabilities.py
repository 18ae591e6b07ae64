import asyncio
import uuid

import pytest
import redis

import keyrail
from harness.programs import REFERENCE_BUILD
from harness.servers import create_real_server

BASE_CAPABILITIES = {"FUNCTIONS", "SHARDED_PUBSUB"}
HASH_CAPABILITIES = {"HASH_FIELD_EXPIRATION", "HASH_FIELD_EXPIRATION_COMBINED"}
STREAM_CAPABILITIES = {"STREAM_ACKNOWLEDGE_DELETE", "STREAM_NEGATIVE_ACKNOWLEDGE"}
lanes = pytest.mark.lanes
EXPECTED_CAPABILITIES = {
    "redis-6.2": set(),
    "redis-7.0": BASE_CAPABILITIES,
    "redis-7.2": BASE_CAPABILITIES,
    "redis-7.4": {*BASE_CAPABILITIES, "HASH_FIELD_EXPIRATION"},
    "redis-8.8": BASE_CAPABILITIES | HASH_CAPABILITIES | STREAM_CAPABILITIES,
    "valkey-9.0": {*BASE_CAPABILITIES, "HASH_FIELD_EXPIRATION"},
    "valkey-9.1": BASE_CAPABILITIES | HASH_CAPABILITIES,
}


def build_disable_options(names):
    return [argument for name in names for argument in ("--rename-command", name, "")]


@pytest.mark.parametrize(
    ("build", "options", "expected"),
    [
        *(
            pytest.param(build, [], expected, marks=() if build == REFERENCE_BUILD else lanes)
            for build, expected in EXPECTED_CAPABILITIES.items()
        ),
        ("redis-7.4", ["--rename-command", "HTTL", ""], BASE_CAPABILITIES),
        pytest.param(
            "valkey-9.1",
            ["--extended-redis-compatibility", "yes"],
            BASE_CAPABILITIES | HASH_CAPABILITIES,
            marks=lanes,
        ),
    ],
)
def test_capabilities_match_each_server_version(build, options, expected):
    with create_real_server(*options, build=build) as server, keyrail.connect(server.url) as db:
        capabilities = db.capabilities
    assert (capabilities.available, capabilities.probed) == (expected, True)
    assert ("FUNCTIONS" in capabilities) == (build != "redis-6.2")
    assert f"{capabilities.server}-{capabilities.version}".startswith(build)
    with pytest.raises(ValueError, match="FUNCTIONS"):
        assert "FUNCTION" in capabilities


def test_memory_server_serves_a_command_that_is_newer_than_its_version(connect):
    db = connect("memory://", namespace=uuid.uuid4().hex)
    db.hsetex("hash", "field", "value", ex=60)
    assert db.hget("hash", "field") == "value"


def test_command_listed_by_server_is_sent_regardless_of_server_version(connect, proxy):
    """Valkey 9.2 has XACKDEL, which Redis added in 8.2. Here Redis 7.4 reports version 5.0."""
    proxy.on_reply = lambda data: data.replace(b"7.4.", b"5.0.")
    assert connect(proxy.url).httl("hash", "field") == [-2]


@lanes
def test_missing_command_error_on_valkey_names_the_redis_version():
    with create_real_server(build="valkey-9.0") as server, keyrail.connect(server.url) as db:
        db.hsetex("hash", "field", "value", ex=60)
        error = pytest.raises(keyrail.UnsupportedError, db.hgetdel, "hash", "field").value
    assert error.reason == (
        "HGETDEL needs HASH_FIELD_EXPIRATION_COMBINED (Redis 8.0), "
        "and this server (valkey 9.0.3) lacks the command"
    )


@pytest.mark.parametrize("build", [REFERENCE_BUILD, pytest.param("redis-6.2", marks=lanes)])
@pytest.mark.parametrize(
    "missing", ["HELLO", "CLIENT", "INFO", "COMMAND", "HELLO CLIENT INFO COMMAND ROLE TIME"]
)
def test_commands_succeed_without_connection_and_introspection_commands(connect, build, missing):
    with create_real_server(*build_disable_options(missing.split()), build=build) as server:
        db, counter = connect(f"{server.url}/1"), keyrail.Key("counter:{id}", int, ttl=600)
        assert db.incr(counter(id=1)) == 1
        assert 0 < db.ttl(counter(id=1)) <= 600
        with db.transaction(watch="text") as transaction:
            transaction.set("text", "value")
        assert db.eval("return redis.call('GET', KEYS[1])", 1, "text") == "value"
        assert sorted(set(db.scan_iter(count=1))) == ["counter:1", "text"]
        for unsupported_call in (
            lambda: db.hgetdel("hash", "field"),
            lambda: db.xadd("stream", {"field": 1}, maxlen=100, ref_policy="ACKED"),
        ):
            assert (
                pytest.raises(keyrail.UnsupportedError, unsupported_call).value.outcome == "not_run"
            )
        assert not db.exists("stream")


def test_server_without_scripting_refuses_scripts_and_names_the_cause(connect):
    names = ["EVAL", "EVALSHA", "EVAL_RO", "EVALSHA_RO", "SCRIPT"]
    with create_real_server(*build_disable_options(names)) as server:
        db = connect(server.url)
        for open_block in (db.batch, db.transaction):
            with open_block() as block:
                results = [block.eval("return 1", 0), block.get("key")]
            with pytest.raises(keyrail.UnsupportedError, match="scripting"):
                results[0].result()
        with pytest.raises(keyrail.UnsupportedError, match="scripting"), db.lock("job"):
            pytest.fail("the block must not run")
        assert list(db.scan_iter()) == []


@lanes
def test_key_with_ttl_is_not_written_if_server_cannot_set_its_expiry(connect):
    with create_real_server("--rename-command", "EVAL", "", build="redis-6.2") as server:
        db = connect(server.url)
        with pytest.raises(keyrail.UnsupportedError, match=r"ttl.*EVAL"):
            db.incr(keyrail.Key("counter:{id}", int, ttl=600)(id=1))
        assert list(db.scan_iter()) == []


def test_missing_command_is_not_sent_and_error_names_its_capability(connect, proxy):
    db = connect(proxy.url)
    for _ in range(2):
        with pytest.raises(
            keyrail.UnsupportedError, match=r"DELETE \(Redis 8.2\).*7\.4"
        ) as exc_info:
            db.xackdel("stream", "group", "1-0")
        assert exc_info.value.outcome == "not_run"
    assert b"group" not in proxy.requests


@pytest.mark.parametrize(
    ("block", "expected_value"),
    [
        (lambda db: db.batch(), "1"),
        (lambda db: db.transaction(), None),
        (lambda db: db.transaction(watch="n"), None),
    ],
)
def test_missing_command_aborts_a_transaction_but_not_a_batch(db, block, expected_value):
    with pytest.raises(keyrail.UnsupportedError), block(db) as batch:  # noqa: PT012
        batch.incr("n")
        batch.xackdel("stream", "group", "1-0")
    assert db.get("n") == expected_value


async def test_probe_runs_once_on_first_use_of_an_optional_command(proxy):
    async with keyrail.connect_async(proxy.url, timeout=10) as db:
        await db.hset("k", "f", "v")
        assert b"COMMAND" not in proxy.requests
        await asyncio.gather(*(db.httl("k", "f") for _ in range(50)))
        assert "HASH_FIELD_EXPIRATION" in await db.capabilities
    assert proxy.requests.count(b"COMMAND") == 1


def test_commands_succeed_when_acl_forbids_the_capability_probe():
    with create_real_server() as server, keyrail.connect(server.url) as db:
        redis.Redis(port=server.port).execute_command("ACL SETUSER default -command -info")
        assert (db.hset("k", "f", "v"), db.httl("k", "f")) == (1, [-1])
        pytest.raises(keyrail.UnsupportedError, db.hgetdel, "k", "f")
        assert (db.capabilities.probed, db.capabilities.available) == (False, set())


def test_failed_probe_reports_not_run_and_is_not_cached(connect, proxy):
    db = connect(proxy.url, timeout=1)
    proxy.on_request = lambda data: b"" if b"COMMAND" in data else data
    assert pytest.raises(keyrail.Error, db.hexpire, "k", 5, "f").value.outcome == "not_run"
    proxy.restore_traffic()
    assert db.httl("k", "f") == [-2]


@lanes
def test_an_upgraded_server_is_probed_again():
    with create_real_server(build="redis-7.2") as old_server, keyrail.connect(old_server.url) as db:
        pytest.raises(keyrail.UnsupportedError, db.httl, "k", "f")
        old_server.kill()
        with create_real_server(port=old_server.port):
            assert (db.get("k"), db.httl("k", "f")) == (None, [-2])
