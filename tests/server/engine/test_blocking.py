"""The order of events around blocked clients, independent of the value type."""

from harness.differential import SocketClient, pack_command


def test_earlier_replies_are_sent_when_later_command_blocks(keyrail_server_process):
    client = SocketClient(keyrail_server_process.port)
    client.send_bytes(pack_command("SET k v") + pack_command("BLPOP nothing-here 0"))
    assert client.read().value == b"OK"
    client.close()


def test_disconnected_blocked_client_pops_no_element(keyrail_server_process):
    closed_client, other_client = (
        SocketClient(keyrail_server_process.port),
        SocketClient(keyrail_server_process.port),
    )
    other_client("DEL jobs")
    client_id = closed_client("CLIENT ID")
    closed_client.send("BLPOP jobs 0")
    closed_client.close()
    while other_client("CLIENT", "LIST", "ID", client_id):
        pass
    assert (other_client("RPUSH jobs a"), other_client("LLEN jobs")) == (1, 1)


def test_blocked_clients_are_served_in_fifo_order(differential, connect_differential):
    blocked_clients = [connect_differential() for _ in range(3)]
    for blocked_client in blocked_clients:
        blocked_client.send_blocking_command("BLPOP other jobs 0")
    differential("RPUSH jobs a b")
    differential("RPUSH other c")
    assert [blocked_client.read()[1] for blocked_client in blocked_clients] == [b"a", b"b", b"c"]


def test_blocked_client_is_served_after_script_or_transaction_ends(
    differential, connect_differential
):
    blocked_client = connect_differential()
    blocked_client.send_blocking_command("BLPOP jobs 0")
    script = "redis.call('RPUSH', 'jobs', 'a') return redis.call('LLEN', 'jobs')"
    assert differential("EVAL", script, 0) == 1
    blocked_client.read()
    blocked_client.send_blocking_command("BLPOP jobs 0")
    differential.run_commands(
        "MULTI\n RPUSH jobs a\n DEL jobs\n SET jobs text\n BLPOP other 0\n EXEC"
    )
    differential.run_commands("RPUSH new b\n RENAME new jobs")
    assert blocked_client.read() == [b"jobs", b"b"]


def test_blocked_client_is_served_before_next_pipelined_command(differential, connect_differential):
    blocked_client = connect_differential()
    blocked_client.send_blocking_command("BLPOP jobs 0")
    for client in (differential.keyrail_client, differential.redis_client):
        client.send_bytes(pack_command("RPUSH jobs a") + pack_command("LPOP jobs"))
    assert [differential.read(), differential.read(), blocked_client.read()] == [
        1,
        None,
        [b"jobs", b"a"],
    ]


def test_requests_sent_while_blocked_run_after_unblocking(differential, connect_differential):
    blocked_client = connect_differential()
    blocked_client.send_blocking_command("BLPOP jobs 0")
    for command in ("INCR n", "BLPOP jobs 0.01", "INCR n"):
        blocked_client.send(command)
    differential.run_commands("GET n\n RPUSH jobs a")
    assert [blocked_client.read() for _ in range(4)][1::2] == [1, 2]


def test_client_unblock_and_timeout_release_blocked_client(driver, engine_client):
    blocked_client = driver.connect()
    blocked_client.send("BLPOP jobs 0")
    assert engine_client("CLIENT", "UNBLOCK", blocked_client.session.id, "ERROR") == 1
    assert blocked_client.read().value.startswith(b"UNBLOCKED")
    blocked_client.send("BLPOP jobs 3600")
    driver.advance_clock(3599)
    assert not blocked_client.received
    driver.advance_clock(2)
    assert blocked_client.received == b"*-1\r\n"
    assert driver.engine.observers == ()
