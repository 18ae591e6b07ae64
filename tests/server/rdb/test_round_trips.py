"""Values of every type and encoding pass between keyrail and real servers unchanged."""

import contextlib
import json
from pathlib import Path

import pytest

from harness import lanes, modules, servers
from harness.calling import wait_until
from harness.differential import SocketClient
from harness.engines import EngineDriver, StoreCheckingDriver
from harness.sample_data import (
    AMBIGUOUS_STREAM_KEY,
    LIBRARY,
    OK,
    describe_database,
    describe_key,
    run_checked,
    write_module_data,
    write_sample_data,
)
from keyrail.server.snapshots.storage import load_snapshot, write_snapshot

RECORDED_PAYLOADS = json.loads(Path(__file__).with_name("payloads_0_2_0.json").read_text())
CI_BUILDS = ("redis-7.4", "redis-8.8", "valkey-9.1")
BUILDS = [
    pytest.param(build, marks=() if build in CI_BUILDS else pytest.mark.lanes)
    for build in lanes.BUILDS["standalone"]
]
TYPE_BYTES = {
    "redis-6.2": {0, 2, 4, 5, 11, 12, 13, 14, 15},
    "redis-7.0": {0, 2, 4, 5, 11, 16, 17, 18, 19},
    "redis-7.2": {0, 2, 4, 5, 11, 16, 17, 18, 20, 21},
    "redis-7.4": {0, 2, 4, 5, 11, 16, 17, 18, 20, 21, 24, 25},
    "redis-8.8": {0, 2, 4, 5, 11, 16, 17, 18, 20, 24, 25, 27},
    "valkey-9.0": {0, 2, 4, 5, 11, 16, 17, 18, 20, 21, 22},
    "valkey-9.1": {0, 2, 4, 5, 11, 16, 17, 18, 20, 21, 22},
}
CONVERTED_KEY_PREFIXES = {
    "redis-6.2": (b"stream",),
    "redis-7.0": (b"stream",),
    "redis-8.8": (AMBIGUOUS_STREAM_KEY,),
    "valkey-9.0": (b"hash:ttls",),
    "valkey-9.1": (b"hash:ttls", AMBIGUOUS_STREAM_KEY),
}
"""The values that a build does not read from Redis 7.4 either. `keyrail copy` converts them."""


@contextlib.contextmanager
def start_server(create_server=servers.create_real_server, **options):
    """Yield a server that validates payloads in depth, and a client of it."""
    with (
        create_server("--sanitize-dump-payload", "yes", **options) as server,
        contextlib.closing(SocketClient(server.port)) as client,
    ):
        yield server, client


def transfer_keys(source, target, keys):
    """Copy `keys` with DUMP and RESTORE, without their TTLs. Return the payloads' type bytes."""
    payloads = {key: source("DUMP", key) for key in keys}
    for key, payload in payloads.items():
        assert target("RESTORE", key, 0, payload, "REPLACE") == OK, key
    return {payload[0] for payload in payloads.values()}


def describe_contents(client, keys):
    return {key: describe_key(client, key)[2] for key in keys}


def drop_newer_stream_fields(contents, build):
    """Reduce each stream in `contents` to its entries, if `build` reports fewer fields."""
    if build not in ("redis-6.2", "redis-7.0"):
        return contents
    return {
        key: value[0][b"entries"] if key.startswith(b"stream") else value
        for key, value in contents.items()
    }


@pytest.mark.parametrize("build", BUILDS)
def test_dump_payloads_round_trip_through_a_real_server(build):
    engine_client = StoreCheckingDriver(unload=True).connect()
    with start_server(build=build) as (_, real_client):
        write_sample_data(real_client, has_field_ttls=build >= "redis-7.4")
        keys = real_client("KEYS *")
        expected = describe_contents(real_client, keys)
        assert transfer_keys(real_client, engine_client, keys) == TYPE_BYTES[build]
        actual = describe_contents(engine_client, keys)
        assert drop_newer_stream_fields(actual, build) == drop_newer_stream_fields(expected, build)

        keys = [key for key in keys if not key.startswith(CONVERTED_KEY_PREFIXES.get(build, ()))]
        real_client("FLUSHALL")
        transfer_keys(engine_client, real_client, keys)
        assert describe_contents(real_client, keys) == {key: expected[key] for key in keys}


@pytest.mark.parametrize("build", BUILDS[2:])
def test_files_round_trip_through_a_real_server(build):
    driver = EngineDriver()
    engine_client = driver.connect()
    with start_server(build=build) as (server, real_client):
        real_client("CONFIG SET list-compress-depth 1 maxmemory-policy allkeys-lru")
        write_sample_data(real_client, has_field_ttls=build >= "redis-7.4")
        for request in "SELECT 15", "SET last database", "SELECT 0":
            run_checked(real_client, request)
        run_checked(real_client, "FUNCTION", "LOAD", LIBRARY)
        run_checked(real_client, "SAVE")
        load_snapshot(driver.engine, path := server.directory / "dump.rdb")
        expected = describe_database(real_client)
        assert describe_database(engine_client) == expected

        for key in list(expected):
            if key.startswith(CONVERTED_KEY_PREFIXES.get(build, ())):
                del expected[key]
                engine_client("DEL", key)
        server.kill()
        write_snapshot(driver.engine, path, lambda: True)
        server.start()
        with contextlib.closing(SocketClient(server.port)) as client:
            wait_until(lambda: b"\nloading:0" in client("INFO persistence"))
            assert describe_database(client) == expected
            assert client("FCALL answer 0") == 42
            assert (client("SELECT 15"), client("GET last")) == (OK, b"database")


@pytest.mark.parametrize("build", ["redis-7.4", pytest.param("redis-8.8", marks=pytest.mark.lanes)])
def test_json_and_bloom_values_round_trip_through_the_real_modules(build, driver, engine_client):
    with start_server(modules.create_module_server, build=build) as (server, real_client):
        write_module_data(real_client)
        expected = describe_database(real_client)
        run_checked(real_client, "SAVE")
        load_snapshot(driver.engine, server.directory / "dump.rdb")
        assert describe_database(engine_client) == expected
        real_client("FLUSHALL")
        transfer_keys(engine_client, real_client, expected)
        for client in engine_client, real_client:
            run_checked(client, "BF.MADD", "bloom:scaled", *range(300, 900))
        assert describe_database(real_client) == describe_database(engine_client)


def test_released_and_idempotent_stream_entries_of_redis_8_8_are_restored(
    latest_redis, latest_redis_client, engine_client
):
    with contextlib.closing(SocketClient(latest_redis.port)) as real_client:
        for request in (
            "XADD s 1-0 a 1",
            "XADD s IDMP producer request * a 2",
            "XGROUP CREATE s g 0",
            "XREADGROUP GROUP g worker STREAMS s >",
            "XNACK s g FAIL IDS 1 1-0",
        ):
            run_checked(real_client, request)
        transfer_keys(real_client, engine_client, ["s"])
        assert engine_client("XRANGE s - +") == real_client("XRANGE s - +")
    assert engine_client("XAUTOCLAIM s g other 3600000 0 JUSTID")[1] == [b"1-0"]
    assert engine_client("XPENDING s g")[3] == [[b"other", b"1"], [b"worker", b"1"]]


def test_plain_list_nodes_are_restored(real_redis, redis_py_client, engine_client):
    with contextlib.closing(SocketClient(real_redis.port)) as real_client:
        run_checked(real_client, "DEBUG QUICKLIST-PACKED-THRESHOLD 100")
        try:
            real_client("RPUSH", "k", *(items := [b"x" * 9000, b"a", b"y" * 9000]))
        finally:
            real_client("DEBUG QUICKLIST-PACKED-THRESHOLD 0")
        assert real_client("DUMP k")[:3] == bytes([18, 3, 1])  # three nodes, the first one plain
        transfer_keys(real_client, engine_client, ["k"])
    assert engine_client("LRANGE k 0 -1") == items


@pytest.mark.parametrize("storage_type", RECORDED_PAYLOADS)
def test_payload_of_release_0_2_0_is_restored(engine_client, storage_type):
    recording = RECORDED_PAYLOADS[storage_type]
    assert engine_client("RESTORE", "k", 0, bytes.fromhex(recording["payload"])) == OK
    for request, expected_reply in recording["replies"].items():
        assert repr(engine_client(request)) == expected_reply
