"""`keyrail copy` between real servers, keyrail's server and files."""

import contextlib
import functools
import itertools
import os
import pty
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from harness import lanes, modules, postgres, servers
from harness.calling import wait_until
from harness.differential import SocketClient
from harness.sample_data import (
    AMBIGUOUS_STREAM_KEY,
    LIBRARY,
    describe_database,
    run_checked,
    write_module_data,
    write_sample_data,
)
from keyrail.cli import app
from keyrail.transfer import compatibility
from keyrail.transfer.servers import ServerEndpoint

COMMAND = [sys.executable, "-m", "keyrail", "copy"]
CI_PAIRS = [
    ("redis-8.8", "redis-7.4"),
    ("redis-7.4", "valkey-9.1"),
    ("valkey-9.1", "keyrail"),
    ("keyrail", "redis-8.8"),
]
BUILD_PAIRS = [
    pytest.param(*pair, marks=() if pair in CI_PAIRS else pytest.mark.lanes)
    for pair in itertools.permutations([*lanes.BUILDS["standalone"], "keyrail"], 2)
]


class CopyResult(NamedTuple):
    status: int
    output: str


@pytest.fixture
def run_copy(capsys):
    def run_command(*arguments):
        texts = [str(getattr(argument, "url", argument)) for argument in arguments]
        with pytest.raises(SystemExit) as exit_info:
            app(["copy", *texts])
        return CopyResult(exit_info.value.code, "".join(capsys.readouterr()))

    return run_command


@pytest.fixture(scope="module")
def get_server():
    """Returns this module's server of a build. `role` tells two of one build apart."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start_server(build, role):
            if build == "keyrail":
                return stack.enter_context(servers.create_keyrail_server())
            create = (
                modules.create_module_server if role == "modules" else servers.create_real_server
            )
            return stack.enter_context(create("--sanitize-dump-payload", "yes", build=build))

        yield start_server


@pytest.fixture
def connect(get_server):
    """Returns a client of an empty server. Its `url` attribute is the server's URL."""
    with contextlib.ExitStack() as stack:

        def connect_client(build="redis-7.4", role=""):
            server = get_server(build, role)
            client = stack.enter_context(contextlib.closing(SocketClient(server.port)))
            client.url, client.server = server.url, server
            for request in "FLUSHALL", "FUNCTION FLUSH", "CONFIG SET maxmemory 0":
                client(request)
            return client

        yield connect_client


@pytest.fixture
def source(connect):
    return connect(role="source")


@pytest.fixture
def target(connect):
    return connect()


def write_numbered_keys(client, count):
    script = "for i = 1, ARGV[1] do redis.call('SET', 'key:' .. i, string.rep('v', 60) .. i) end"
    run_checked(client, "EVAL", script, 0, count)


def has_field_ttls(build):
    return build not in ("redis-6.2", "redis-7.0", "redis-7.2")


@pytest.mark.parametrize(("source_build", "target_build"), BUILD_PAIRS)
def test_every_type_is_copied_between_builds(run_copy, connect, source_build, target_build):
    source, target = connect(source_build), connect(target_build)
    builds = {source_build, target_build}
    write_sample_data(source, has_field_ttls=all(map(has_field_ttls, builds)))
    if has_functions := "redis-6.2" not in builds:
        run_checked(source, "FUNCTION", "LOAD", LIBRARY)
    result = run_copy(source, target, "--verify")
    assert result.status == 0, result.output
    assert f"Verified as equal: {source('DBSIZE')} keys." in result.output
    assert source("DBSIZE") == target("DBSIZE")
    assert target("XRANGE", AMBIGUOUS_STREAM_KEY, "-", "+") == source(
        "XRANGE", AMBIGUOUS_STREAM_KEY, "-", "+"
    )
    if has_functions:
        assert target("FCALL answer 0") == 42
    if not builds & {"redis-6.2", "redis-7.0"}:  # they report fewer fields of a stream
        assert describe_database(target) == describe_database(source)


@pytest.mark.parametrize("build", ["redis-8.8", "valkey-9.1"])
def test_data_is_copied_through_files_that_redis_7_4_loads(run_copy, connect, tmp_path, build):
    source = connect(build)
    for request in "SELECT 9", "SET other database", "SELECT 0":
        run_checked(source, request)
    write_sample_data(source)
    run_checked(source, "FUNCTION", "LOAD", LIBRARY)
    expected = describe_database(source)
    assert run_copy(source, first_path := tmp_path / "first.rdb", "--verify").status == 0
    assert run_copy(first_path, path := tmp_path / "dump.rdb", "--verify").status == 0
    assert sorted(os.listdir(tmp_path)) == ["dump.rdb", "first.rdb"]
    with (
        servers.create_real_server("--dir", str(tmp_path)) as server,
        contextlib.closing(SocketClient(server.port)) as client,
    ):
        wait_until(lambda: b"\nloading:0" in client("INFO persistence"))
        assert describe_database(client) == expected

    target = connect(build)
    assert run_copy(path, target, "--verify").status == 0
    assert describe_database(target) == expected
    assert (target("FCALL answer 0"), target("SELECT 9").value) == (42, b"OK")
    assert target("GET other") == b"database"


@pytest.mark.parametrize("entry", lanes.list_feature_entries())
def test_keys_are_copied_into_and_out_of_each_topology(run_copy, source, target, entry):
    write_numbered_keys(source, 2500)
    for key, value in (b"\xff{\xfe}", "binary"), ("large", os.urandom(300_000)):
        source("SET", key, value)
    if has_functions := entry.build != "redis-6.2":
        run_checked(source, "FUNCTION", "LOAD", LIBRARY)
    with entry.deploy() as deployment:
        assert run_copy(source, deployment.url, "--verify").status == 0
        assert run_copy(deployment.url, target, "--verify").status == 0
        if entry.topology == "cluster":
            result = run_copy(deployment.nodes[0].url, target)
            assert (result.status, "use redis+cluster://" in result.output) == (2, True)
    keys = source("KEYS *")
    assert (target("DBSIZE"), target("MGET", *keys)) == (2502, source("MGET", *keys))
    assert not has_functions or target("FCALL answer 0") == 42


def test_cut_over_to_postgresql_and_back_loses_no_acknowledged_write(
    run_copy, source, target, postgresql
):
    write_sample_data(source)
    run_checked(source, "RPUSH", "queue", *range(20_000))  # too long to be loaded at once
    expected = describe_database(source)
    options = "--schema", postgres.generate_schema_name(), "--max-memory", "200kb"
    with (
        postgres.create_gateway(postgresql(postgres.BUILDS[0]).url, *options) as gateway,
        contextlib.closing(postgres.connect_when_ready(gateway)) as client,
        contextlib.closing(SocketClient(gateway.port)) as writer,
    ):
        assert run_copy(source, gateway).status == 0
        run_checked(client, "CLIENT PAUSE 600000 WRITE")
        writer.send("RPUSH queue late")
        assert run_copy(gateway, target, "--verify").status == 0
        gateway.process.terminate()
        assert all(reply.marker == "-" for reply in postgres.read_until_closed(writer))
    assert describe_database(target) == expected


def test_existing_data_is_overwritten_only_with_replace(run_copy, source, target):
    source("MSET equal 1 secret-value 2 secret-ttl 3 new 4")
    target("MSET equal 1 secret-value old secret-ttl 3 unrelated 5")
    target("EXPIRE secret-ttl 1000")
    run_checked(source, "FUNCTION", "LOAD", LIBRARY)
    run_checked(target, "FUNCTION", "LOAD", LIBRARY.replace(b"42", b"7"))
    status, output = run_copy(source, target)
    assert status == 1
    for text in "Copied 1 key ", "equal: 1 key", "different value", "different expiry", "library":
        assert text in output
    assert "secret" not in output
    assert (target("GET secret-value"), target("FCALL answer 0")) == (b"old", 7)
    assert "db0 'secret-value': already exists" in run_copy(source, target, "--show-keys").output

    status, output = run_copy(source, target, "--replace", "--verify")
    assert (status, "1 more keys than the source" in output) == (0, True)
    assert (target("GET secret-value"), target("TTL secret-ttl")) == (b"2", -1)
    assert (target("GET unrelated"), target("FCALL answer 0")) == (b"5", 42)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("DEL hash", "missing from the target"),
        ("PEXPIREAT hash 4000000000001", "different expiry time"),
        ("HSET hash a 2", "different value"),
        ("HEXPIRE hash 1000 FIELDS 1 a", "different value"),
        ("XACK stream g 1-0", "different value"),
        ("LMOVE list list LEFT RIGHT", "different value"),
        ("FUNCTION FLUSH", "library shop differs"),
    ],
)
def test_verify_detects_a_difference(run_copy, source, target, monkeypatch, change, reason):
    for request in (
        "HSET hash a 1",
        "PEXPIREAT hash 4000000000000",
        "RPUSH list a b",
        "XADD stream 1-0 a 1",
        "XGROUP CREATE stream g 0",
        "XREADGROUP GROUP g c STREAMS stream >",
    ):
        run_checked(source, request)
    run_checked(source, "FUNCTION", "LOAD", LIBRARY)

    def change_target(*_):
        run_checked(target, change)

    monkeypatch.setattr(ServerEndpoint, "finish_writes", change_target)
    status, output = run_copy(source, target, "--verify")
    assert (status, reason in output) == (1, True)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_interrupted_copy_finishes_when_it_is_run_again(run_copy, source, target, signal_number):
    write_numbered_keys(source, 30_000)
    with subprocess.Popen([*COMMAND, source.url, target.url], stderr=subprocess.PIPE) as process:
        wait_until(lambda: target("DBSIZE"), timeout=60)
        source("CLIENT PAUSE 300 ALL")  # so that the copy cannot finish first
        process.send_signal(signal_number)
        assert process.wait() in (130, -signal.SIGKILL)
    assert target("DBSIZE") < 30_000
    status, output = run_copy(source, target)
    assert (status, "Already on the target" in output, target("DBSIZE")) == (0, True, 30_000)


def test_restart_of_the_target_during_a_copy_is_reported(run_copy, source, monkeypatch):
    write_numbered_keys(source, 10)
    write_dumps, batch_indexes = ServerEndpoint.write_dumps, itertools.count()
    with servers.create_real_server() as target_server:

        def restart_before_second_batch(*arguments):
            if next(batch_indexes) == 1:
                target_server.kill()
                target_server.start()
            return write_dumps(*arguments)

        monkeypatch.setattr(ServerEndpoint, "write_dumps", restart_before_second_batch)
        status, output = run_copy(source, target_server)
        assert (status, "restarted or failed over" in output) == (1, True), output
        status, output = run_copy(source, target_server)
        assert (status, "Copied 1 key " in output) == (0, True), output


def test_file_is_not_replaced_by_a_copy_that_lacks_keys(run_copy, source, tmp_path):
    source("MSET public 1 private 2")
    path, new_path = tmp_path / "backup.rdb", tmp_path / "new.rdb"
    assert run_copy(source, path).status == 0
    expected_data = path.read_bytes()
    run_checked(source, "ACL SETUSER backup on >password ~public +@all")
    restricted_url = source.url.replace("//", "//backup:password@")
    status, output = run_copy(restricted_url, path, "--replace")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], expected_data)
    assert (status, "was not replaced" in output, "NOPERM" in output) == (2, True, True)
    assert run_copy(restricted_url, new_path).status == 1
    assert b"public" in new_path.read_bytes()


def test_database_number_in_a_url_selects_and_renumbers(run_copy, source, target):
    for request in "SET a 0", "SELECT 3", "SET b 3":
        source(request)
    status, output = run_copy(source, target.url + "/0")
    assert (status, "databases 0, 3" in output, target("DBSIZE")) == (2, True, 0)
    status, output = run_copy(source.url + "/3", target.url + "/0", "--verify")
    assert (status, "database 0 were left out" in output, target("KEYS *")) == (0, True, [b"b"])
    status, output = run_copy(source.url + "/3", target.url + "/99")
    assert (status, "DB index is out of range" in output) == (2, True)


def test_corrupt_file_changes_nothing(run_copy, source, target, tmp_path):
    write_numbered_keys(source, 3000)
    path = tmp_path / "dump.rdb"
    assert run_copy(source, path).status == 0
    data = path.read_bytes()
    assert run_copy(source, path) == (
        2,
        f"keyrail copy: {path} exists: pass --replace to overwrite it\n",
    )
    for corrupt_data, reason in [
        (data[:-100], "truncated"),
        (data.replace(b"key:77", b"key;77"), "checksum is wrong"),
        (b"REDIS0099" + data[9:], "version 99"),
    ]:
        path.write_bytes(corrupt_data)
        status, output = run_copy(path, target)
        assert (status, reason in output, "at offset" in output) == (2, True, True)
    assert target("DBSIZE") == 0


def test_key_that_scan_repeats_is_written_to_a_file_once(run_copy, source, tmp_path, monkeypatch):
    source("MSET a 1 b 2")
    scan_dumps = ServerEndpoint.scan_dumps
    monkeypatch.setattr(ServerEndpoint, "scan_dumps", lambda *args: [*scan_dumps(*args)] * 2)
    assert "Copied 2 keys" in run_copy(source, path := tmp_path / "dump.rdb").output
    assert path.read_bytes().count(b"\x00\x01a") == 1


def write_idempotent_stream(client):
    """Return the ID of the stream's last entry."""
    for request in (
        "XADD s 1-0 a 1",
        "XCFGSET s IDMP-DURATION 3600 IDMP-MAXSIZE 7",
        "XGROUP CREATE s g 0",
        "XREADGROUP GROUP g worker STREAMS s >",
        "XADD s IDMP other request * a 2",
    ):
        run_checked(client, request)
    return client("XADD s IDMP producer request * a 3")


@pytest.mark.parametrize("uses_file", [False, True])
def test_idempotent_ids_are_copied_to_a_target_that_stores_them(
    run_copy, connect, tmp_path, uses_file
):
    source, target = connect("redis-8.8", "source"), connect("redis-8.8")
    entry_id = write_idempotent_stream(source)
    for request in "XADD configured 1-0 a 1", "XCFGSET configured IDMP-MAXSIZE 9":
        run_checked(source, request)
    endpoints = [source, *[tmp_path / "dump.rdb"] * uses_file, target]
    for pair in itertools.pairwise(endpoints):
        result = run_copy(*pair, "--verify")
        assert result.status == 0, result.output
    for key in "s", "configured":
        assert target("XINFO STREAM", key) == source("XINFO STREAM", key)
    assert (target("XADD s IDMP producer request * a 3"), target("XLEN s")) == (entry_id, 3)


@pytest.mark.parametrize("build", ["redis-7.4", "valkey-9.1", "keyrail"])
def test_stream_is_reported_until_its_idempotent_ids_expire_if_the_target_cannot_store_them(
    run_copy, connect, tmp_path, monkeypatch, build
):
    source, target = connect("redis-8.8", "source"), connect(build)
    run_checked(source, "XADD plain 1-0 a 1")  # after it, the payloads' version is known to work
    write_idempotent_stream(source)
    path = tmp_path / "dump.rdb"
    assert run_copy(source, path).status == 0
    for endpoint in source, path:
        status, output = run_copy(endpoint, target)
        assert (status, "Not copied: 1 key: a stream's idempotent IDs" in output) == (1, True)
        assert target("KEYS *") == [b"plain"]

    expiry_time = compatibility.get_time_ms() + 3600_000
    monkeypatch.setattr(compatibility, "get_time_ms", lambda: expiry_time)
    result = run_copy(source, target, "--verify")
    assert result.status == 0, result.output
    assert target("XRANGE s - +") == source("XRANGE s - +")


@pytest.mark.parametrize(
    "change",
    ["XCFGSET s IDMP-MAXSIZE 8", "XIDMPRECORD s producer request 4000000000000-0"],
    ids=["settings", "ids"],
)
def test_stream_that_differs_only_in_deduplication_state_is_a_conflict(run_copy, connect, change):
    source, target = connect("redis-8.8", "source"), connect("redis-8.8")
    for client in source, target:
        run_checked(client, "XADD s 4000000000000-0 a 1")
    run_checked(source, change)
    status, output = run_copy(source, target)
    assert (status, "the target has a different value" in output) == (1, True)


def test_file_without_deduplication_state_keeps_the_older_version(run_copy, connect, tmp_path):
    run_checked(source := connect("redis-8.8"), "XADD s 1-0 a 1")
    assert run_copy(source, path := tmp_path / "dump.rdb").status == 0
    assert path.read_bytes().startswith(b"REDIS0011")


def test_module_data_that_the_target_lacks_is_reported(run_copy, connect, tmp_path):
    source, target = connect(role="modules"), connect("keyrail")
    write_module_data(source)
    assert run_copy(source, target, "--verify").status == 0
    expected = describe_database(source)
    assert describe_database(target) == expected

    run_checked(source, "TS.ADD series 1 1")
    run_checked(source, "FT.CREATE index SCHEMA name TEXT")
    run_checked(source, "SAVE")
    target("FLUSHALL")
    status, output = run_copy(path := source.server.directory / "dump.rdb", target)
    assert (status, "module type TSDB-TYPE, at offset" in output, target("DBSIZE")) == (2, True, 0)
    status, output = run_copy(source, target)
    assert (status, "TSDB-TYPE" in output, "search indexes" in output) == (1, True, True)
    assert describe_database(target) == expected

    source("FLUSHALL")
    status, output = run_copy(path, source, "--verify")
    assert (status, "search indexes" in output, "Failed" in output) == (1, True, False)
    assert source("TS.GET series")[0] == 1


def test_large_values_among_small_ones_are_copied(run_copy, connect, target):
    source = connect("keyrail")  # it scans the oldest keys last, when batches have grown
    large_values = {f"large:{size}": os.urandom(size) for size in (200_000, 5_000_000, 6_000_000)}
    run_checked(source, "MSET", *itertools.chain(*large_values.items()))
    write_numbered_keys(source, 2000)
    assert run_copy(source, target, "--verify").status == 0
    assert target("MGET", *large_values) == list(large_values.values())


def test_keys_and_functions_that_an_account_may_not_read_are_reported(run_copy, source, target):
    source("MSET public 1 private 2")
    run_checked(source, "ACL SETUSER reader on >password ~public +@all -function")
    status, output = run_copy(source.url.replace("//", "//reader:password@"), target)
    assert (status, target("KEYS *")) == (1, [b"public"])
    assert "1 key: DUMP failed: NOPERM" in output
    assert "function libraries were not copied" in output


def test_value_that_an_older_server_cannot_hold_is_reported(run_copy, connect, target):
    source = connect("redis-8.8")
    run_checked(source, "ARSET array 0 value")
    source("SET string v")
    status, output = run_copy(source, target)
    assert (status, "(array)" in output, target("KEYS *")) == (1, True, [b"string"])


@pytest.mark.parametrize(("policy", "reason"), [("noeviction", "OOM"), ("allkeys-lru", "evicted")])
def test_full_target_is_reported(run_copy, source, connect, policy, reason):
    target = connect("keyrail")
    write_numbered_keys(source, 3000)
    run_checked(target, "CONFIG", "SET", "maxmemory", "500kb", "maxmemory-policy", policy)
    status, output = run_copy(source, target)
    assert (status, reason in output) == (1, True)


def test_invalid_argument_is_reported_without_the_password(run_copy, source, tmp_path):
    unused_url = f"redis://:hunter2@{servers.HOST}:{servers.find_free_port()}"
    for arguments, reason in [
        ((source, unused_url, "--timeout", 0.2), "could not connect"),
        ((source, unused_url.removeprefix("redis://")), "TARGET must be a URL"),
        ((unused_url.replace("redis", "http"), source), "SOURCE: the URL's scheme"),
        ((tmp_path / "missing.rdb", source), "No such file"),
        ((source, tmp_path, "--replace"), "must be a regular file"),
    ]:
        status, output = run_copy(*arguments)
        assert (status, reason in output, "hunter2" in output) == (2, True, False), output


def test_progress_bar_is_drawn_on_a_terminal(source, target):
    source("MSET a 1 b 2")
    controller, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "KEYRAIL_COPY_TARGET": target.url}
    try:
        result = subprocess.run(
            [*COMMAND, source.url], env=environment, stdout=subprocess.PIPE, stderr=terminal
        )
        assert b"2 of 2 keys" in os.read(controller, 1 << 16)
    finally:
        os.close(controller)
        os.close(terminal)
    assert (result.returncode, result.stdout[:13]) == (0, b"Copied 2 keys")
