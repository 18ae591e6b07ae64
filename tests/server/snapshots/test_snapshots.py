"""`keyrail serve --snapshot`, as a process."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import servers
from harness.calling import wait_until
from harness.differential import SocketClient, TaggedReply
from harness.sample_data import (
    LIBRARY,
    OK,
    describe_database,
    run_checked,
    write_module_data,
    write_sample_data,
)
from keyrail.protocol.info import parse_info_fields
from keyrail.server.rdb.constants import RdbDialect
from keyrail.server.rdb.files import KeyItem, RdbFileReader
from keyrail.server.rdb.records import DeduplicationRecord, StreamRecord
from keyrail.server.rdb.values import encode_record
from keyrail.server.snapshots.storage import SnapshotError, load_snapshot
from tests.server.rdb.test_corrupt_input import build_file

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc or prlimit")
SLOW_TO_SAVE = "for i = 1, 10 do redis.call('COPY', 'list', 'list' .. i) end"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "dump.rdb"


@pytest.fixture
def server(path):
    with servers.create_keyrail_server("--snapshot", str(path)) as server:
        yield server


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as clients:
        yield lambda: clients.enter_context(contextlib.closing(SocketClient(server.port)))


def read_keys(path):
    with path.open("rb") as stream:
        return {item.key for item in RdbFileReader(stream) if isinstance(item, KeyItem)}


def get_status(client, name):
    return parse_info_fields(client("INFO persistence"))[name]


@contextlib.contextmanager
def suspend_save(server, client, path):
    """Start a save, and stop its process while its temporary file exists. Yield the process ID."""
    client("RPUSH", "list", *range(50_000))
    run_checked(client, "EVAL", SLOW_TO_SAVE, 0)
    assert client("BGSAVE") == TaggedReply("+", b"Background saving started")
    wait_until(lambda: list(path.parent.glob("*.tmp")))
    [temporary_path] = path.parent.glob("*.tmp")
    os.kill(process_id := int(temporary_path.suffixes[-2][1:]), signal.SIGSTOP)
    try:
        yield process_id
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process_id, signal.SIGCONT)


def has_exited(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_all_data_survives_sigterm_and_a_restart(server, connect, path):
    client = connect()
    write_sample_data(client)
    write_module_data(client)
    expected = describe_database(client)
    run_checked(client, "FUNCTION", "LOAD", LIBRARY)
    for request in "SELECT 3", "SET kept v", "SET expired v PX 1", "HSET h f v":
        run_checked(client, request)
    run_checked(client, "HPEXPIRE h 100 FIELDS 1 f")
    server.process.terminate()
    assert server.process.wait() == 0
    assert path.stat().st_mode & 0o777 == 0o600
    server.start()
    client = connect()
    assert describe_database(client) == expected
    assert client("FCALL answer 0") == 42
    client("SELECT 3")
    wait_until(lambda: client("DBSIZE") == 1)
    assert client("GET kept") == b"v"


def test_save_bgsave_and_the_schedule_write_the_file(connect, path):
    client = connect()
    assert client("CONFIG GET save") == [b"save", b"60 1"]
    client("SET first 1")
    assert get_status(client, "rdb_changes_since_last_save") == "1"
    client.send_bytes(b"SAVE\r\nSET second 2\r\n")
    assert (client.read(), client.read(), read_keys(path)) == (OK, OK, {b"first"})
    assert get_status(client, "rdb_changes_since_last_save") == "1"
    assert abs(client("LASTSAVE") - time.time()) < 60

    path.chmod(0o640)
    for request in "MULTI", "BGSAVE", "SET third 3", "EXEC":  # never half of a transaction
        run_checked(client, request)
    wait_until(lambda: get_status(client, "rdb_bgsave_in_progress") == "0")
    assert read_keys(path) == {b"first", b"second", b"third"}
    assert path.stat().st_mode & 0o777 == 0o640

    run_checked(client, "CONFIG SET save '0 1'")
    for request in ("FLUSHALL",), ("FUNCTION", "LOAD", LIBRARY):
        previous_data = path.read_bytes()
        run_checked(client, *request)
        wait_until(lambda: path.read_bytes() != previous_data)  # noqa: B023
    assert LIBRARY[:16] in path.read_bytes()


def test_clients_are_served_during_a_save_of_one_instant(server, connect, path):
    client, waiting_client = connect(), connect()
    with suspend_save(server, client, path) as process_id:
        assert client("SET later v") == OK
        assert b"already in progress" in client("BGSAVE").value
        waiting_client.send("SAVE")
        wait_until(lambda: b"blocked_clients:1" in client("INFO clients"))
        client("FLUSHALL")
        client("SET last v")
        os.link(path.with_name(f".dump.rdb.{process_id}.tmp"), first_path := path.with_name("1"))
    assert waiting_client.read() == OK
    assert read_keys(path) == {b"last"}
    with first_path.open("rb") as stream:
        assert next(iter(RdbFileReader(stream))).key == b"list"


@needs_linux
def test_kill_during_a_save_leaves_the_previous_file(server, connect, path):
    client = connect()
    client("SET saved v")
    client("SAVE")
    previous_data = path.read_bytes()
    with suspend_save(server, client, path) as process_id:
        os.kill(process_id, signal.SIGKILL)
    wait_until(lambda: get_status(client, "rdb_last_bgsave_status") == "err")
    assert not list(path.parent.glob("*.tmp"))

    with suspend_save(server, client, path) as process_id:
        server.kill()
        server.start()  # the orphan holds neither the port nor the lock
        assert connect()("KEYS *") == [b"saved"]
    wait_until(lambda: has_exited(process_id))
    assert path.read_bytes() == previous_data
    assert not list(path.parent.glob("*.tmp"))


@needs_linux
def test_failed_write_leaves_the_previous_file_and_is_reported(server, connect, path):
    client = connect()
    client("SET saved v")
    client("SAVE")
    previous_data = path.read_bytes()
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (50_000, -1))  # as a full disk
    client("SET", "large", os.urandom(3_000_000))
    assert client("SAVE").value == b"ERR cannot save the snapshot: File too large"
    assert get_status(client, "rdb_last_bgsave_status") == "err"
    assert client("SHUTDOWN").value == b"ERR Errors trying to SHUTDOWN. Check logs."
    assert client("EXISTS large") == 1
    server.process.terminate()
    assert server.process.wait() == 1
    assert path.read_bytes() == previous_data
    assert not list(path.parent.glob("*.tmp"))
    assert "cannot save the snapshot" in server.log_file.read_text()


@pytest.mark.parametrize(("request_text", "is_saved"), [("SHUTDOWN", 1), ("SHUTDOWN NOSAVE", 0)])
def test_shutdown_saves_unless_told_not_to(server, connect, path, request_text, is_saved):
    client = connect()
    client("SET k v")
    with pytest.raises(EOFError):
        client(request_text)
    assert server.process.wait() == 0
    assert path.exists() == is_saved


def test_serve_refuses_an_unusable_snapshot_and_leaves_it_unchanged(server, connect, path):
    connect()("PING")
    (corrupt_path := path.with_name("corrupt.rdb")).write_bytes(data := b"REDIS0012\x00\x05ke")
    for options, message in [
        (["--snapshot", path], "another server is using"),
        (["--snapshot", corrupt_path], "truncated: 5 bytes are required, but it ends at 13"),
        (["--snapshot", path / "missing" / "dump.rdb"], "cannot write to"),
        (["--snapshot", path.parent], "must be a regular file"),
        (["--config", "save=60 1"], "needs --snapshot"),
    ]:
        command = [sys.executable, "-m", "keyrail", "serve", "--port", "0", *options]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode == 1
        assert message in result.stderr
    assert corrupt_path.read_bytes() == data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes.fromhex("07016b 814d20c1f9360f1006 00"), "module type TSDB-TYPE.*offset 12"),
        (b"\xfe\x10\x00\x01k\x01v", "must be below 16, not 16, at offset 14"),
        (b"\x00\x01k\x01v" * 2, "same key twice, at offset 17"),
        (b"\xf5\x01x", "function library is invalid.*offset 10"),
    ],
)
def test_snapshot_with_data_that_the_engine_cannot_hold_is_refused(driver, path, content, message):
    path.write_bytes(build_file(content))
    with pytest.raises(SnapshotError, match=message):
        load_snapshot(driver.engine, path)


@pytest.mark.parametrize("producers", [{}, {b"producer": {b"request": 1}}])
def test_idempotent_ids_in_a_snapshot_cause_a_warning(driver, path, caplog, producers):
    state = DeduplicationRecord(retention_seconds=5, producers=producers)
    stream = StreamRecord({1: (b"field", b"value")}, 1, 0, 1, deduplication=state)
    type_byte, body = encode_record(stream, RdbDialect(stores_deduplication=True))
    path.write_bytes(build_file(b"%c\x01s%b" % (type_byte, body), b"REDIS0013"))
    load_snapshot(driver.engine, path)
    assert driver.connect()("XLEN s") == 1
    assert ("idempotent IDs (XADD IDMP), which are ignored" in caplog.text) == bool(producers)


@pytest.mark.parametrize("name", ["SAVE", "BGSAVE", "SHUTDOWN"])
def test_command_that_needs_a_snapshot_names_the_option(engine_client, name):
    assert b"--snapshot FILE" in engine_client(name).value
