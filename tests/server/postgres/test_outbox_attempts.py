"""A transaction that cannot be read, run or committed is recorded, but an outage fails none."""

import signal

import psycopg
import pytest

from harness.calling import wait_until
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready
from keyrail.server.postgres.outbox.attempts import MAX_ATTEMPT_COUNT

READ_FAILS = """
import os
from keyrail.server.postgres.outbox import reader
reader._RECONNECT_DELAY_SECONDS = 0.01
create_command = reader.OutboxCommand

def create_command_or_fail(db_index, arguments):
    if b"invalid" in arguments:
        {failure}
    return create_command(db_index, arguments)

reader.OutboxCommand = create_command_or_fail
"""
ENCODING_RAISES = """
from keyrail.server.values.set import Set

def raise_error(*_):
    raise OverflowError("secret")

Set.iter_elements = raise_error
"""


@pytest.fixture
def enqueue_transactions(run_sql):
    """A function that commits three transactions. The second one writes the key `invalid`."""

    def enqueue_transactions(gateway):
        client = connect_when_ready(gateway)
        client("CLIENT PAUSE 600000 WRITE")
        run_sql("select redis.enqueue('RPUSH', 'log', 'a')")
        run_sql("select redis.enqueue('RPUSH', 'log', 'b'), redis.enqueue('SADD', 'invalid', 'x')")
        run_sql("select redis.enqueue('RPUSH', 'log', 'c')")
        client.send("CLIENT UNPAUSE")
        client.read()  # an error, if this request shares the commit that fails

    return enqueue_transactions


def wait_until_applied(run_sql):
    wait_until(lambda: not run_sql("select 1 from redis.outbox_pending"), TIMEOUT_SECONDS)


def assert_second_transaction_failed(gateway, run_sql, expected_cause):
    wait_until_applied(run_sql)
    client = connect_when_ready(gateway)
    assert (client("LRANGE log 0 -1"), client("EXISTS invalid")) == ([b"a", b"c"], 0)
    expected_error = (
        f"EXECABORT Transaction discarded because {MAX_ATTEMPT_COUNT} attempts failed, "
        f"the last with: {expected_cause}"
    )
    assert run_sql("select command, error from redis.outbox_failures order by id") == [
        (["RPUSH", "log", "b"], expected_error),
        (["SADD", "invalid", "x"], expected_error),
    ]


def test_transaction_whose_commit_is_refused_is_recorded_and_blocks_nothing(
    start_gateway, run_sql, enqueue_transactions
):
    connect_when_ready(gateway := start_gateway())
    run_sql("alter table redis.stored_keys add constraint valid_key check (handle <> 'invalid')")
    enqueue_transactions(gateway)
    cause = 'new row for relation "stored_keys" violates check constraint "valid_key"'
    assert_second_transaction_failed(gateway, run_sql, cause)


@pytest.mark.lanes
def test_transaction_whose_changes_cannot_be_encoded_is_recorded(
    start_gateway, run_sql, enqueue_transactions
):
    enqueue_transactions(gateway := start_gateway(prelude=ENCODING_RAISES))
    assert_second_transaction_failed(gateway, run_sql, "OverflowError")
    gateway.log_file.write_text("")  # the fixture rejects a traceback


def test_transaction_that_is_too_large_to_read_is_recorded_within_the_epoch(
    start_gateway, run_sql, enqueue_transactions
):
    enqueue_transactions(
        gateway := start_gateway(prelude=READ_FAILS.format(failure="raise MemoryError"))
    )
    assert_second_transaction_failed(gateway, run_sql, "MemoryError")
    assert "stepping down" not in gateway.log_file.read_text()


@pytest.mark.lanes
@pytest.mark.timeout(300)
def test_transaction_that_kills_the_process_is_recorded(start_gateway, run_sql):
    connect_when_ready(gateway := start_gateway())
    gateway.process.terminate()
    gateway.process.wait()
    run_sql("select redis.enqueue('RPUSH', 'log', 'a')")
    run_sql("select redis.enqueue('RPUSH', 'log', 'b'), redis.enqueue('SADD', 'invalid', 'x')")
    run_sql("select redis.enqueue('RPUSH', 'log', 'c')")
    prelude = READ_FAILS.format(failure="may_exit.wait(); os._exit(9)") + (
        "import signal, threading\nmay_exit = threading.Event()\n"
        "signal.signal(signal.SIGUSR1, lambda *_: may_exit.set())"
    )
    for _ in range(1 + MAX_ATTEMPT_COUNT):  # the first owner reads all three as one batch
        connect_when_ready(gateway := start_gateway(prelude=prelude))
        gateway.process.send_signal(signal.SIGUSR1)
        assert gateway.process.wait(TIMEOUT_SECONDS) == 9
        run_sql("select redis.resign(epoch) from redis.lease")  # instead of waiting for its expiry
    cause = "the gateway's process ended, or PostgreSQL was unreachable"
    assert_second_transaction_failed(start_gateway(prelude=prelude), run_sql, cause)


@pytest.mark.parametrize(
    "statement",
    [
        "raise disk_full",
        pytest.param("perform pg_advisory_xact_lock(7)", marks=pytest.mark.lanes),
    ],
)
def test_outage_fails_no_transaction(
    start_gateway, cluster, schema, run_sql, enqueue_transactions, statement
):
    gateway = start_gateway(
        prelude="from keyrail.server.postgres import connection\n"
        f"connection.STALL_TIMEOUT_SECONDS = {1 if 'lock' in statement else 5}"
    )
    connect_when_ready(gateway)
    run_sql("create table redis.outage as select 1 as number")
    cluster.add_commit_trigger(
        schema, f"if exists (select from {schema}.outage) then {statement}; end if"
    )
    with psycopg.connect(cluster.url) as lock_holder:
        lock_holder.execute("select pg_advisory_xact_lock(7)")
        enqueue_transactions(gateway)
        wait_for_epoch_ends(gateway, MAX_ATTEMPT_COUNT + 3)
        run_sql("delete from redis.outage")
    wait_until_applied(run_sql)
    assert connect_when_ready(gateway)("LRANGE log 0 -1") == [b"a", b"b", b"c"]
    assert run_sql("select count(*) from redis.outbox_failures") == [(0,)]


def wait_for_epoch_ends(gateway, count):
    wait_until(
        lambda: gateway.log_file.read_text().count("stepping down") >= count, TIMEOUT_SECONDS
    )


def test_error_of_every_commit_fails_no_transaction(start_gateway, run_sql, enqueue_transactions):
    connect_when_ready(gateway := start_gateway())
    run_sql("alter table redis.epochs add constraint outage check (sequence = 0 or not open)")
    enqueue_transactions(gateway)
    wait_for_epoch_ends(gateway, MAX_ATTEMPT_COUNT + 3)
    run_sql("alter table redis.epochs drop constraint outage")
    wait_until_applied(run_sql)
    assert connect_when_ready(gateway)("LRANGE log 0 -1") == [b"a", b"b", b"c"]
    assert run_sql("select count(*) from redis.outbox_failures") == [(0,)]


@pytest.mark.lanes
def test_next_transaction_is_not_attempted_until_a_failure_is_recorded(
    start_gateway, run_sql, enqueue_transactions
):
    connect_when_ready(gateway := start_gateway())
    table_names = "stored_keys", "stored_outbox_failures"
    for name in table_names:
        run_sql(f"alter table redis.{name} add constraint outage check (false) not valid")
    enqueue_transactions(gateway)
    wait_for_epoch_ends(gateway, 3 * MAX_ATTEMPT_COUNT)
    for name in table_names:
        run_sql(f"alter table redis.{name} drop constraint outage")
    wait_until_applied(run_sql)
    assert connect_when_ready(gateway)("LRANGE log 0 -1") == [b"b", b"c"]
    assert run_sql("select command from redis.outbox_failures") == [(["RPUSH", "log", "a"],)]
