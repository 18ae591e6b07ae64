"""At most one gateway of a schema serves clients at any time."""

import contextlib
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import postgres
from harness.calling import wait_until
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, get_info, send_command


def is_refused(client):
    """Return whether the pending request of `client` gets LOADING or a closed connection."""
    with contextlib.suppress(EOFError):
        return client.read().value.startswith(b"LOADING keyrail")
    return True


def test_standby_refuses_commands_until_the_owner_stops(start_gateway):
    first_gateway = start_gateway()
    connect_when_ready(first_gateway)("SET a 1")
    second_gateway = start_gateway()
    for command in ("PING", "GET a", "SET a 2", "MULTI", "SUBSCRIBE c", "PUBLISH c x", "DBSIZE"):
        assert re.match(
            b"LOADING .* this gateway is a standby", send_command(second_gateway, command).value
        )
    assert {b"keyrail_role:standby", b"role:slave", b"loading:1"} <= set(
        send_command(second_gateway, "INFO").split()
    )
    assert {b"keyrail_role:owner", b"role:master", b"loading:0"} <= set(
        send_command(first_gateway, "INFO").split()
    )
    (waiter := connect_when_ready(first_gateway)).send("BLPOP queue 0")
    first_gateway.process.terminate()
    assert waiter.read().value.endswith(b"the command had no effect")
    assert first_gateway.process.wait(30) == 0
    assert connect_when_ready(second_gateway)("GET a") == b"1"


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGSTOP])
def test_both_gateways_log_a_handover(start_gateway, schema, stop_signal):
    first_gateway = start_gateway()
    connect_when_ready(first_gateway)("SET a 1")
    old_epoch = get_info(first_gateway)["keyrail_epoch"]
    second_gateway = start_gateway()
    wait_until(lambda: get_info(second_gateway).get("keyrail_role") == "standby", TIMEOUT_SECONDS)
    first_gateway.process.send_signal(stop_signal)
    connect_when_ready(second_gateway)
    first_gateway.process.send_signal(signal.SIGCONT)
    wait_until(
        lambda: (
            f"closed epoch {old_epoch} of schema {schema}" in first_gateway.log_file.read_text()
        ),
        TIMEOUT_SECONDS,
    )

    level, reason, lease_state = {
        signal.SIGTERM: ("INFO", "received a stop signal", "it was free"),
        signal.SIGSTOP: ("WARNING", "cannot use PostgreSQL", "its owner stopped renewing it"),
    }[stop_signal]
    step_down_pattern = f"stepping down as the owner of schema {schema}, epoch {old_epoch}"
    assert (
        f"{level} {step_down_pattern}, after 1 commits: {reason}"
        in first_gateway.log_file.read_text()
    )
    new_epoch = get_info(second_gateway)["keyrail_epoch"]
    assert re.search(
        "is standing by on .*\n"
        f".* INFO acquired the lease of schema {schema} as epoch {new_epoch}: {lease_state}\n"
        ".* INFO read the names of 1 keys in .*\n"
        ".* is ready on ",
        second_gateway.log_file.read_text(),
    )


def test_concurrently_started_gateways_elect_one_owner(start_gateway):
    with ThreadPoolExecutor() as pool:
        gateways = list(pool.map(lambda _: start_gateway(), range(3)))

    def get_roles():
        replies = [send_command(gateway, "INFO server") or b"" for gateway in gateways]
        return sorted(reply.partition(b"keyrail_role:")[2][:5] for reply in replies)

    wait_until(lambda: get_roles() == [b"owner", b"stand", b"stand"], TIMEOUT_SECONDS)


def test_suspended_owner_refuses_reads_and_writes_after_a_takeover(start_gateway):
    first_gateway = start_gateway()
    reader, writer, subscriber = (
        connect_when_ready(first_gateway),
        connect_when_ready(first_gateway),
        connect_when_ready(first_gateway),
    )
    writer("SET a old")
    subscriber("SUBSCRIBE c")
    second_gateway = start_gateway()
    first_gateway.process.send_signal(signal.SIGSTOP)
    connect_when_ready(second_gateway)("SET a new")
    reader.send("GET a")
    writer.send("SET a stale")
    first_gateway.process.send_signal(signal.SIGCONT)
    assert all(map(is_refused, (reader, writer, subscriber)))
    wait_until(
        lambda: b"keyrail_role:standby" in (send_command(first_gateway, "INFO") or b""),
        TIMEOUT_SECONDS,
    )
    second_gateway.process.terminate()
    assert connect_when_ready(first_gateway)("GET a") == b"new"


@pytest.mark.parametrize("command", ["GET a", pytest.param("SET a stale", marks=pytest.mark.lanes)])
def test_partitioned_owner_stops_serving_before_its_successor_starts(
    start_gateway, store_proxy, command
):
    first_gateway = start_gateway(url=store_proxy.store_url)
    client = connect_when_ready(first_gateway)
    client("SET a old")
    second_gateway = start_gateway()
    store_proxy.drop_traffic()
    connect_when_ready(second_gateway)("SET a new")
    store_proxy.restore_traffic()
    client.send(command)
    assert is_refused(client)
    assert connect_when_ready(second_gateway)("GET a") == b"new"


@pytest.mark.parametrize("with_expiry_job", [True, pytest.param(False, marks=pytest.mark.lanes)])
def test_owner_that_stalls_during_a_commit_is_replaced(
    start_gateway, store_proxy, run_sql, with_expiry_job
):
    first_gateway = start_gateway(url=store_proxy.store_url)
    client = connect_when_ready(first_gateway)

    def drop_sync_message(data):
        """Drop the Sync message, so that the statement keeps its locks and never commits."""
        if b".advance(" in data:
            store_proxy.drop_traffic()
            first_gateway.process.send_signal(signal.SIGSTOP)
            return data[:-5]
        return data

    store_proxy.on_request = drop_sync_message
    client.send("SET a half")
    wait_until(
        lambda: run_sql("select 1 from pg_locks where relation = 'redis.stored_keys'::regclass"),
        TIMEOUT_SECONDS,
    )
    if with_expiry_job:  # it locks the lease row, and then waits for that commit
        wait_until(
            lambda: run_sql("select 1 from redis.lease where renewed_at < now() - interval '3 s'"),
            TIMEOUT_SECONDS,
        )
        threading.Thread(target=run_sql, args=["call redis.delete_expired_keys()"]).start()
        wait_until(lambda: run_sql("select 1 from pg_locks where not granted"), TIMEOUT_SECONDS)
    assert connect_when_ready(start_gateway())("SET a new NX") is not None


def test_writes_survive_failover_behind_pgbouncer_in_transaction_mode(start_gateway, cluster):
    with postgres.PgBouncer(cluster) as bouncer:
        first_gateway = start_gateway("--max-memory=1", url=bouncer.url)
        client = connect_when_ready(first_gateway)
        second_gateway = start_gateway(url=bouncer.url)
        assert [client("INCR n") for _ in range(20)] == list(range(1, 21))
        large_items = ["x" * (12 << 20)] * 3  # a commit of several statements
        assert client("RPUSH", "list", *large_items) == 3
        assert send_command(second_gateway, "GET n").value.startswith(b"LOADING")
        first_gateway.process.terminate()
        assert [
            connect_when_ready(second_gateway)(command) for command in ("GET n", "LLEN list")
        ] == [
            b"20",
            3,
        ]
