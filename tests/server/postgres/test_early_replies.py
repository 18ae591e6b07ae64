"""PING, ECHO and reads of committed data do not wait for a commit. Everything else does."""

import contextlib
import select
import signal
import socket

import psycopg
import pytest

from harness.calling import wait_until
from harness.differential import TaggedReply, pack_command
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, read_until_closed, run_pipeline

PONG = TaggedReply("+", b"PONG")
WAITING_FOR_LOCK = (
    "select pid from pg_stat_activity where wait_event_type = 'Lock' and position(%s in query) > 0"
)


@pytest.fixture
def block_commit(cluster, schema):
    """A context manager in which the commit of `writer`'s RPUSH waits for a table lock."""

    @contextlib.contextmanager
    def block_commit(writer, *commands, after_send=lambda: None):
        """`commands` precede the RPUSH, in its pipeline."""
        with psycopg.connect(cluster.url) as blocker:
            blocker.execute(f"lock table {schema}.stored_elements")
            writer.send_bytes(b"".join(map(pack_command, [*commands, "RPUSH list item"])))
            after_send()
            wait_until(lambda: cluster.run_sql(WAITING_FOR_LOCK, schema), TIMEOUT_SECONDS)
            yield
        assert [writer.read() for _ in range(len(commands) + 1)][-1] == 1

    return block_commit


def test_ping_and_echo_are_answered_during_a_commit(start_gateway, block_commit):
    gateway = start_gateway()
    writer, client = connect_when_ready(gateway), connect_when_ready(gateway)
    with block_commit(writer):
        assert client("PING") == PONG
        assert client("ping hello") == b"hello"
        assert client("ECHO", b"two\r\nlines") == b"two\r\nlines"
        client.send_bytes(b"PING\r\n")
        assert client.read() == PONG


def test_ping_waits_behind_pending_requests_and_transactions(start_gateway, block_commit):
    gateway = start_gateway()
    clients = [connect_when_ready(gateway) for _ in range(6)]
    writer, reader, waiter, transaction_client, partial_request_client, half_closed_client = clients
    waiter.send("BLPOP other 0")
    wait_until(lambda: b"blocked_clients:1" in reader("INFO clients"), TIMEOUT_SECONDS)
    transaction_client("MULTI")
    ping = pack_command("PING")
    partial_request_client.send_bytes(ping + b"*2\r\n$4\r\nECHO\r\n$%d\r\n" % len(ping))
    assert partial_request_client.read() == PONG
    with block_commit(writer):
        reader.send("LLEN list")
        half_closed_client.send_bytes(pack_command("LLEN list") + pack_command("ECHO b"))
        half_closed_client.socket.shutdown(socket.SHUT_WR)
        for client in clients[:-1]:
            client.send_bytes(ping)
        assert select.select([client.socket for client in clients], [], [], 0.3)[0] == []
    assert writer.read() == PONG
    assert [reader.read(), reader.read()] == [1, PONG]
    assert transaction_client.read() == TaggedReply("+", b"QUEUED")
    assert read_until_closed(half_closed_client) == [1, b"b"]
    partial_request_client.send_bytes(b"\r\n")
    assert partial_request_client.read() == ping
    writer("RPUSH other item")
    assert [waiter.read(), waiter.read()] == [[b"other", b"item"], PONG]


def test_reads_of_committed_keys_are_answered_during_a_commit(start_gateway, block_commit):
    gateway = start_gateway()
    writer, reader = connect_when_ready(gateway), connect_when_ready(gateway)
    run_pipeline(writer, [("SET a 1 EX 1000",), ("HSET h f v",)])
    with block_commit(writer):
        assert reader("GET a") == b"1"
        assert run_pipeline(reader, [("HGET h f",), ("PING",), ("EXISTS a b",)]) == [b"v", PONG, 1]
        assert reader("LLEN a").value.startswith(b"WRONGTYPE")
    assert reader("LLEN list") == 1


def test_read_in_the_group_of_a_write_is_answered_before_the_commit(start_gateway, block_commit):
    gateway = start_gateway()
    writer, reader, list_reader = (connect_when_ready(gateway) for _ in range(3))

    def send_reads():
        reader.send("GET a")
        list_reader.send("LLEN list")
        gateway.process.send_signal(signal.SIGCONT)

    gateway.process.send_signal(signal.SIGSTOP)
    with block_commit(writer, after_send=send_reads):
        assert reader.read() is None
        assert select.select([list_reader.socket], [], [], 0.2)[0] == []
    assert list_reader.read() in (0, 1)  # the order within a group is not defined


@pytest.mark.parametrize(
    ("write", "expected_replies"),
    [
        ("SET a 2", {"MGET b a": [None, b"2"], "SORT_RO s BY nosort GET *": [b"2"]}),
        ("DEL a", {"EXISTS a": 0, "KEYS a": [], "DBSIZE": 2}),
        ("PEXPIREAT a 9000000000000", {"PEXPIRETIME a": 9_000_000_000_000}),
        ("FLUSHALL", {"GET a": None}),
        ("SWAPDB 0 1", {"GET a": None}),
    ],
)
def test_reads_that_could_reveal_a_write_wait_for_its_commit(
    start_gateway, block_commit, write, expected_replies
):
    gateway = start_gateway()
    writer = connect_when_ready(gateway)
    readers = {command: connect_when_ready(gateway) for command in expected_replies}
    run_pipeline(writer, [("SET", "a", "1" * 3000), ("SADD s a",)])
    with block_commit(writer, write):
        for command, reader in readers.items():
            reader.send(command)
        assert select.select([reader.socket for reader in readers.values()], [], [], 0.2)[0] == []
    assert {command: reader.read() for command, reader in readers.items()} == expected_replies


def test_woken_client_waits_for_the_commit_even_if_its_next_request_is_a_read(
    start_gateway, block_commit
):
    gateway = start_gateway()
    writer, waiter = connect_when_ready(gateway), connect_when_ready(gateway)
    waiter.send("BLPOP queue 0")
    wait_until(lambda: b"blocked_clients:1" in writer("INFO clients"), TIMEOUT_SECONDS)

    def send_read():
        waiter.send("GET a")
        gateway.process.send_signal(signal.SIGCONT)

    gateway.process.send_signal(signal.SIGSTOP)
    with block_commit(writer, "RPUSH queue job", after_send=send_read):
        assert select.select([waiter.socket], [], [], 0.2)[0] == []
    assert [waiter.read(), waiter.read()] == [[b"queue", b"job"], None]


def test_read_that_needs_a_query_waits_for_the_commit(start_gateway, block_commit):
    gateway = start_gateway("--max-memory=1")
    writer, reader = connect_when_ready(gateway), connect_when_ready(gateway)
    writer("SET cold 1")
    with block_commit(writer):
        assert reader("EXISTS cold") == 1
        reader.send_bytes(pack_command("PING") + pack_command("GET cold"))
        assert select.select([reader.socket], [], [], 0.2)[0] == []
    assert [reader.read(), reader.read()] == [PONG, b"1"]


def test_read_waits_for_a_trim_that_has_deleted_only_unloaded_rows(start_gateway, cluster, schema):
    gateway = start_gateway("--max-memory=16kb")  # a page has two rows
    writer, reader = connect_when_ready(gateway), connect_when_ready(gateway)
    assert writer("RPUSH", "list", *map(str, range(2000))) == 2000
    assert writer("LINDEX list 100") == b"100"
    with psycopg.connect(cluster.url) as blocker:
        blocker.execute(f"lock table {schema}.stored_elements")
        writer.send("LTRIM list 50 101")  # deletes the tail gap, then queries the head gap
        wait_until(lambda: cluster.run_sql(WAITING_FOR_LOCK, schema), TIMEOUT_SECONDS)
        reader.send("LLEN list")
        select.select([reader.socket], [], [], 0.2)
    assert reader.read() == 52
