"""No output precedes its commit, and replies reflect the outcome of a failed or in-doubt commit."""

import contextlib
import re
import select
import signal
import socket
import threading

import psycopg
import pytest

import keyrail
from harness.calling import wait_until
from harness.differential import SocketClient, TaggedReply, pack_command
from harness.postgres import (
    REFUSED,
    TIMEOUT_SECONDS,
    connect_when_ready,
    read_until_closed,
    send_command,
)

OK = TaggedReply("+", b"OK")
WAITING_FOR_LOCK = (
    "select pid from pg_stat_activity where wait_event_type = 'Lock' and position(%s in query) > 0"
)


@pytest.mark.parametrize("succeeds", [True, False])
def test_replies_messages_and_unblocking_wait_for_the_commit(
    start_gateway, cluster, schema, succeeds
):
    gateway = start_gateway()
    writer, reader, subscriber, waiter = clients = [connect_when_ready(gateway) for _ in range(4)]
    subscriber("SUBSCRIBE news")
    waiter.send("BLPOP queue 0")
    wait_until(lambda: b"blocked_clients:1" in reader("INFO clients"), TIMEOUT_SECONDS)
    commands = ["MULTI", "SET a 1", "RPUSH queue x y", "PUBLISH news hello", "EXEC"]
    with psycopg.connect(cluster.url) as blocker:
        # The commit writes the key's row, and then blocks on the list's element.
        blocker.execute(f"lock table {schema}.stored_elements")
        writer.send_bytes(b"".join(map(pack_command, commands)))
        [(backend,)] = wait_until(
            lambda: cluster.run_sql(WAITING_FOR_LOCK, schema), TIMEOUT_SECONDS
        )
        reader.send("GET a")
        assert select.select([client.socket for client in clients], [], [], 0.3)[0] == []
        if not succeeds:
            cluster.run_sql("select pg_terminate_backend(%s, 10000)", backend)
    if succeeds:
        assert [writer.read() for _ in commands][-1] == [OK, 2, 1]
        assert reader.read() == b"1"
        assert subscriber.read() == [b"message", b"news", b"hello"]
        assert waiter.read() == [b"queue", b"x"]
    else:
        assert read_until_closed(writer) == [REFUSED] * len(commands)
        assert read_until_closed(waiter) == [REFUSED]
        assert read_until_closed(subscriber) == []
        assert read_until_closed(reader) == [REFUSED]
    assert connect_when_ready(gateway)("EXISTS a queue") == 2 * succeeds


def intercept_next_commit(store_proxy, callback):
    """Pass the next request chunk that contains a commit through `callback`."""

    def intercept_commit(data):
        if b".advance(" not in data:
            return data
        store_proxy.restore_traffic()
        return callback(data)

    store_proxy.on_request = intercept_commit


def drop_next_commit_reply(store_proxy, callback=lambda: None):
    def drop_reply(data):
        if b"advance" not in data:  # the name of the result's first column
            return data
        store_proxy.restore_traffic()
        return callback()

    store_proxy.on_reply = drop_reply


def test_write_is_acknowledged_when_the_commit_reply_is_lost(start_gateway, store_proxy):
    gateway = start_gateway(url=store_proxy.store_url)
    client = connect_when_ready(gateway)
    drop_next_commit_reply(store_proxy)
    assert client("INCR n") == 1
    assert read_until_closed(client) == []
    assert connect_when_ready(gateway)("GET n") == b"1"


# The event loop uses this order when a client connects in the iteration that ends the epoch.
ACCEPT_BEFORE_STEP_DOWN = """
from keyrail.server.postgres.owner import OwnerServer
step_down = OwnerServer.step_down
OwnerServer.step_down = lambda server: (server._accept_connections(), step_down(server))
"""


def test_client_can_reuse_the_descriptor_of_a_lost_store_connection(start_gateway, store_proxy):
    gateway = start_gateway(url=store_proxy.store_url, prelude=ACCEPT_BEFORE_STEP_DOWN)
    client = connect_when_ready(gateway)
    with contextlib.ExitStack() as stack:

        def connect_clients():
            for _ in range(20):  # enough to fill every free descriptor
                stack.enter_context(socket.create_connection(client.socket.getpeername()))

        drop_next_commit_reply(store_proxy, connect_clients)
        assert client("INCR n") == 1
        assert read_until_closed(client) == []
    assert connect_when_ready(gateway)("GET n") == b"1"


def test_write_is_refused_and_safely_retried_when_the_commit_request_is_lost(
    start_gateway, store_proxy
):
    gateway = start_gateway(url=store_proxy.store_url)
    client = connect_when_ready(gateway)
    intercept_next_commit(store_proxy, lambda data: None)
    assert client("INCR n") == REFUSED
    assert connect_when_ready(gateway)("GET n") is None
    with keyrail.connect(gateway.url, timeout=30) as db:
        db.ping()
        intercept_next_commit(store_proxy, lambda data: None)
        try:
            count = db.incr("n")
        except keyrail.Error as error:
            count = {"not_run": 0}[error.outcome]
    assert connect_when_ready(gateway)("INCRBY n 0") == count


def test_delayed_commit_is_fenced_after_its_write_was_refused(start_gateway, store_proxy, cluster):
    gateway = start_gateway(url=store_proxy.store_url)
    client, release = connect_when_ready(gateway), threading.Event()
    rejection_count = cluster.log_file.read_text().count("epoch is over")
    intercept_next_commit(store_proxy, lambda data: release.wait(60) and data)
    assert client("INCR n") == REFUSED
    release.set()
    wait_until(
        lambda: cluster.log_file.read_text().count("epoch is over") > rejection_count,
        TIMEOUT_SECONDS,
    )
    assert connect_when_ready(gateway)("GET n") is None


def test_write_gets_no_reply_when_its_commit_stays_in_doubt(start_gateway, store_proxy):
    gateway = start_gateway(url=store_proxy.store_url)
    other_client = connect_when_ready(gateway)
    drop_next_commit_reply(
        store_proxy,
        callback=lambda: other_client.send("INCR n") or store_proxy.refuse_connections(),
    )
    with (
        keyrail.connect(gateway.url, timeout=60) as db,
        pytest.raises(keyrail.Error) as exception_info,
    ):
        db.incr("n")
    assert (exception_info.value.outcome, read_until_closed(other_client)) == ("unknown", [REFUSED])
    wait_until(
        lambda: b"keyrail_role:disconnected" in (send_command(gateway, "INFO") or b""),
        TIMEOUT_SECONDS,
    )
    assert b"this gateway cannot use PostgreSQL" in send_command(gateway, "GET n").value
    store_proxy.listen()
    assert connect_when_ready(gateway)("GET n") == b"1"


def test_failed_load_rolls_back_the_group_without_rerunning_its_script(start_gateway, store_proxy):
    gateway = start_gateway("--max-memory=1", url=store_proxy.store_url)
    client = connect_when_ready(gateway)
    client("SET cold 5")
    script = "redis.call('INCR', 'runs'); return redis.pcall('GET', ARGV[1])"
    assert client("EVAL", script, 0, "cold") == b"5"
    client("DEL runs")
    store_proxy.on_request = lambda data: None if b".load(" in data else data
    client.send_bytes(
        pack_command("SET earlier 1")
        + pack_command("EVAL", script, 0, "cold")
        + pack_command("PING")
    )
    assert read_until_closed(client) == [REFUSED] * 3
    store_proxy.restore_traffic()
    assert connect_when_ready(gateway)("MGET earlier runs cold") == [None, None, b"5"]


def test_long_script_keeps_the_lease_and_sends_no_uncommitted_output(start_gateway, run_sql):
    gateway = start_gateway("--config=busy-reply-threshold=10")
    script_client, subscriber = connect_when_ready(gateway), connect_when_ready(gateway)
    standby = start_gateway()
    subscriber("SUBSCRIBE news")
    script = "redis.call('SET', 'b', 1) redis.call('PUBLISH', 'news', 1) while true do end"
    script_client.send_bytes(pack_command("SET a 1") + pack_command("EVAL", script, 0))
    wait_until(lambda: send_command(gateway, "PING").value.startswith(b"BUSY"), TIMEOUT_SECONDS)
    assert send_command(gateway, "SCRIPT KILL").value.startswith(b"UNKILLABLE")
    [(epoch, started_at)] = run_sql("select epoch, now() from redis.lease")
    renewal_query = (
        "select from redis.lease where epoch = %s and renewed_at > %s + interval '3.5 s'"
    )
    wait_until(
        lambda: run_sql(renewal_query.replace("select", "select 1"), epoch, started_at),
        TIMEOUT_SECONDS,
    )
    assert select.select([script_client.socket, subscriber.socket], [], [], 0)[0] == []
    gateway.process.terminate()
    assert (read_until_closed(script_client), read_until_closed(subscriber)) == ([REFUSED] * 2, [])
    assert connect_when_ready(standby)("EXISTS a b") == 0


def test_client_in_the_same_group_as_a_long_script_can_kill_it(start_gateway):
    gateway = start_gateway("--config=busy-reply-threshold=10")
    earlier_client, script_client, later_client = (connect_when_ready(gateway) for _ in range(3))
    gateway.process.send_signal(signal.SIGSTOP)
    earlier_client.send("PING")
    script_client.send_bytes(pack_command("SET a 1") + pack_command("EVAL 'while true do end' 0"))
    later_client.send("PING")
    gateway.process.send_signal(signal.SIGCONT)
    assert {client.read().value[:4] for client in (earlier_client, later_client)} <= {
        b"PONG",
        b"BUSY",
    }
    wait_until(lambda: earlier_client("SCRIPT KILL") == OK, TIMEOUT_SECONDS)
    assert script_client.read() == OK
    assert b"killed" in script_client.read().value


@pytest.mark.parametrize("succeeds", [True, False])
def test_group_sent_in_partial_batches_is_one_transaction(
    start_gateway, store_proxy, run_sql, succeeds
):
    gateway = start_gateway(url=store_proxy.store_url)
    clients = [connect_when_ready(gateway) for _ in range(4)]
    clients[0]("SET n 0")
    gateway.process.send_signal(signal.SIGSTOP)
    for client in clients:
        client.send_bytes((pack_command("INCR n") + pack_command("RPUSH list x")) * 10)
    store_proxy.requests.clear()
    if not succeeds:
        store_proxy.on_request = lambda data: (
            store_proxy.restore_traffic() if b"commit\0" in data else data
        )
    gateway.process.send_signal(signal.SIGCONT)
    replies = [client.read() for client in clients for _ in range(20)]
    assert (
        store_proxy.requests.count(b".put_strings(") > store_proxy.requests.count(b".advance(") == 1
    )
    if succeeds:
        assert sorted(replies) == sorted([*range(1, 41)] * 2)
    else:
        assert replies == [REFUSED] * 80
    query = "select value::int, (select count(*) from redis.lists) from redis.strings"
    assert run_sql(query) == [(40 * succeeds,) * 2]


def test_value_unloaded_after_a_partial_batch_is_reloaded(start_gateway):
    gateway = start_gateway("--max-memory=1")
    clients = [connect_when_ready(gateway) for _ in range(4)]
    clients[0]("SET n 0")
    gateway.process.send_signal(signal.SIGSTOP)
    for client in clients:
        client.send_bytes((pack_command("SET other x") + pack_command("INCR n")) * 10)
    gateway.process.send_signal(signal.SIGCONT)
    counts = [[client.read() for _ in range(20)][1::2] for client in clients]
    assert sorted(count for client_counts in counts for count in client_counts) == list(
        range(1, 41)
    )
    assert int(re.search(rb"keyrail_loads:(\d+)", clients[0]("INFO"))[1]) > 1


def test_requests_before_a_protocol_error_or_eof_are_answered(start_gateway, monkeypatch):
    monkeypatch.setenv("KEYRAIL_PASSWORD", "secret")
    gateway = start_gateway()
    wait_until(lambda: "is ready" in gateway.log_file.read_text(), TIMEOUT_SECONDS)
    malformed_client, half_closing_client = SocketClient(gateway.port), SocketClient(gateway.port)
    malformed_client.send_bytes(
        pack_command("INCR n") + pack_command("AUTH secret") + pack_command("INCR n") + b"*x\r\n"
    )
    auth_error, *replies, protocol_error = read_until_closed(malformed_client)
    assert (auth_error.value[:6], replies, protocol_error.value[:12]) == (
        b"NOAUTH",
        [OK, 1],
        b"ERR Protocol",
    )
    half_closing_client("AUTH secret")
    half_closing_client.send("INCR n")
    half_closing_client.socket.shutdown(1)
    assert read_until_closed(half_closing_client) == [2]


@pytest.mark.parametrize("request_count", [1000, 3000])
def test_every_request_before_a_half_close_is_run_and_answered(start_gateway, request_count):
    gateway = start_gateway()
    for key in range(5):
        client = connect_when_ready(gateway)
        client.send_bytes(pack_command("INCR", key) * request_count)
        client.socket.shutdown(socket.SHUT_WR)
        assert read_until_closed(client) == list(range(1, request_count + 1))
