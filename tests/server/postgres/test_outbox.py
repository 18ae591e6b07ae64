"""`enqueue` and the gateway's side of the outbox. tests/integrations has `keyrail.outbox`."""

import contextlib
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import postgres
from harness.calling import wait_until
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, get_info
from keyrail.server.postgres.outbox.reader import get_poll_delay
from keyrail.server.postgres.outbox.unread_ranges import MAX_RANGE_COUNT, UnreadRanges
from tests.server.postgres.test_command_failures import MEMBER_RAISES


class SqlSession:
    """A connection on which `redis.` stands for the test's schema."""

    def __init__(self, url, schema):
        self.connection = psycopg.connect(url, prepare_threshold=None)
        self.commit, self.rollback = self.connection.commit, self.connection.rollback
        self._schema = schema

    def execute(self, statement, *parameters):
        statement = statement.replace("redis.", f"{self._schema}.")
        return self.connection.execute(statement, parameters or None)

    def enqueue(self, *commands):
        for command in commands:
            arguments = command.split() if isinstance(command, str) else command
            self.execute("select redis.enqueue(variadic %s::text[])", arguments)
        return self


@pytest.fixture
def open_session(cluster, schema):
    with contextlib.ExitStack() as stack:

        def open_session(url=cluster.url):
            session = SqlSession(url, schema)
            stack.callback(session.connection.close)
            return session

        yield open_session


@pytest.fixture
def client(start_gateway):
    return connect_when_ready(start_gateway())


@pytest.fixture
def wait_until_applied(run_sql):
    query = "select count(*) from redis.outbox_pending"
    return lambda: wait_until(lambda: run_sql(query) == [(0,)], TIMEOUT_SECONDS)


def stop_gateway(gateway):
    gateway.process.terminate()
    gateway.process.wait()


def test_commands_run_only_if_their_transaction_and_savepoint_commit(
    client, open_session, wait_until_applied
):
    session = open_session()
    session.enqueue("RPUSH log rolled-back").rollback()
    session.execute("savepoint first")
    session.enqueue("RPUSH log first-savepoint").execute("rollback to first")
    session.enqueue("RPUSH log a").execute("savepoint second")
    session.enqueue("RPUSH log second-savepoint").execute("rollback to second")
    session.enqueue("rpush log b").commit()
    session.execute("set constraints all immediate")
    session.enqueue("RPUSH log c", "RPUSH log d").commit()
    wait_until_applied()
    assert client("LRANGE log 0 -1") == [b"a", b"b", b"c", b"d"]


def test_text_and_bytea_arguments_are_stored_exactly(client, run_sql, wait_until_applied):
    all_bytes = bytes(range(256))
    run_sql(r"select redis.enqueue('RPUSH', 'list', 'é\x00 {a,b}', '', 'NULL', 42::text)")
    run_sql("select redis.enqueue('SET', %s, %s)", all_bytes, all_bytes * 5000)
    run_sql("select redis.enqueue(variadic '[5:7]={SET,bounds,1}'::bytea[])")
    run_sql("set local keyrail.outbox_db = 3; select redis.enqueue('SET', 'bounds', '3')")
    run_sql("select redis.enqueue('xgroup', 'create', 'stream', 'group', '$', 'MKSTREAM')")
    wait_until_applied()
    assert client("LRANGE list 0 -1") == [r"é\x00 {a,b}".encode(), b"", b"NULL", b"42"]
    assert client("GET", all_bytes) == all_bytes * 5000
    assert (client("GET bounds"), client("EXISTS stream")) == (b"1", 1)
    client("SELECT 3")
    assert client("GET bounds") == b"3"


def test_open_transaction_neither_blocks_later_ones_nor_is_skipped(client, open_session):
    slow_sessions = [open_session().enqueue(f"RPUSH jobs slow-{index}") for index in range(2)]
    slow_sessions[1].execute("set constraints all immediate")  # takes its commit_order now
    open_session().enqueue("RPUSH jobs fast").commit()
    assert client("BLPOP jobs 30") == [b"jobs", b"fast"]
    for index, session in enumerate(slow_sessions):
        assert client("LLEN jobs") == 0
        session.commit()
        assert client("BLPOP jobs 30") == [b"jobs", b"slow-%d" % index]


def test_unread_ranges_keep_every_unread_value_and_drop_contiguous_ones():
    rng, unread, unread_values = random.Random(0), UnreadRanges(), set(range(1, 600))
    while unread_values:
        batch = sorted(rng.sample(sorted(unread_values), min(len(unread_values), 20)))
        unread.remove(batch)
        unread_values.difference_update(batch)
        assert len(unread.ranges) <= MAX_RANGE_COUNT
        assert all(sum(value in span for span in unread.ranges) == 1 for value in unread_values)
    unread = UnreadRanges()
    for batch in ([1, 2, 4], [5], [3, 7]):
        unread.remove(batch)
    assert unread.ranges == [range(1), range(6, 7), range(8, 2**63 - 1)]


def test_backlog_is_applied_in_commit_order_with_each_transaction_contiguous(
    start_gateway, open_session, run_sql, wait_until_applied
):
    connect_when_ready(gateway := start_gateway())
    stop_gateway(gateway)
    first_session, second_session = open_session(), open_session()
    for index in range(2):
        first_session.enqueue(f"RPUSH log second-to-commit-{index}")
        second_session.enqueue(f"RPUSH log first-to-commit-{index}")
    second_session.enqueue("RPUSH log first-to-commit-2").commit()
    first_session.commit()
    assert run_sql("select command from redis.outbox_pending order by commit_order, ordinal")[
        0
    ] == (["RPUSH", "log", "first-to-commit-0"],)
    first_session.connection.autocommit = True
    first_session.execute(
        "do $$ begin for n in 1..2500 loop "
        "perform redis.enqueue('RPUSH', 'numbers', n::text); commit; end loop; end $$"
    )
    gateway.start()
    client = connect_when_ready(gateway)
    wait_until_applied()
    assert b" ".join(client("LRANGE log 0 -1")) == (
        b"first-to-commit-0 first-to-commit-1 first-to-commit-2 "
        b"second-to-commit-0 second-to-commit-1"
    )
    assert client("LRANGE numbers 0 -1") == [b"%d" % number for number in range(1, 2501)]


def test_clients_never_see_part_of_a_transaction(client, run_sql):
    client.send("BLPOP jobs 0")
    client.send("GET counter")
    run_sql(
        "select redis.enqueue('RPUSH', 'jobs', 'job');"
        "select redis.enqueue('INCR', 'counter') from generate_series(1, 5000)"
    )
    assert (client.read(), client.read()) == ([b"jobs", b"job"], b"5000")


def test_client_pause_holds_back_the_outbox(client, run_sql):
    client("CLIENT PAUSE 600000 WRITE")
    run_sql("select redis.enqueue('RPUSH', 'jobs', 'job')")
    assert client("XREAD BLOCK 300 STREAMS none $") == client("XREAD STREAMS none 0")  # a delay
    assert client("LLEN jobs") == 0
    client("CLIENT UNPAUSE")
    assert client("BLPOP jobs 30") == [b"jobs", b"job"]


def test_full_store_refuses_clients_but_not_the_outbox(start_gateway, open_session):
    client = connect_when_ready(start_gateway("--max-data=10kb"))
    client("SET", "large", "x" * 20_000)
    assert client("RPUSH jobs refused").value.startswith(b"OOM")
    script = "return redis.call('RPUSH', 'jobs', 'b')"
    open_session().enqueue("RPUSH jobs a", ["EVAL", script, "0"]).commit()
    assert [client("BLPOP jobs 30")[1] for _ in range(2)] == [b"a", b"b"]
    assert client("RPUSH jobs refused").value.startswith(b"OOM")


def test_effects_are_invisible_until_the_gateway_has_committed_them(
    start_gateway, cluster, schema, open_session, run_sql
):
    gateway = start_gateway()
    worker, subscriber = connect_when_ready(gateway), connect_when_ready(gateway)
    subscriber("SUBSCRIBE events")
    worker.send("BLPOP jobs 0")
    wait_until(lambda: get_info(gateway)["blocked_clients"] == "1", TIMEOUT_SECONDS)
    lock_session = open_session()
    lock_session.execute("select pg_advisory_xact_lock(1)")
    cluster.add_commit_trigger(schema, "perform pg_advisory_xact_lock(1)")
    open_session().enqueue("SET a 1", "RPUSH jobs job", "PUBLISH events created").commit()
    waiting_query = "select pid from pg_locks where locktype = 'advisory' and not granted"
    [(backend_pid,)] = wait_until(lambda: run_sql(waiting_query), TIMEOUT_SECONDS)
    gateway.kill()
    run_sql("select pg_terminate_backend(%s, 30000)", backend_pid)
    lock_session.rollback()
    assert postgres.read_until_closed(worker) == postgres.read_until_closed(subscriber) == []
    gateway.start()
    assert connect_when_ready(gateway)("BLPOP jobs 30") == [b"jobs", b"job"]


def test_suspended_owner_cannot_apply_a_transaction_again(
    start_gateway, store_proxy, run_sql, wait_until_applied
):
    connect_when_ready(old_owner := start_gateway(url=store_proxy.store_url))
    held_requests = []

    def suspend_before_commit(data):
        if b"put_outbox_results" in data and not held_requests:
            old_owner.process.send_signal(signal.SIGSTOP)
            held_requests.append(data)
            connect_when_ready(start_gateway())
            wait_until_applied()
            old_owner.process.send_signal(signal.SIGCONT)
        return data

    store_proxy.on_request = suspend_before_commit
    run_sql("select redis.enqueue('INCR', 'counter')")
    wait_until(lambda: "stepping down" in old_owner.log_file.read_text(), TIMEOUT_SECONDS)
    assert run_sql("select value from redis.strings") == [("1",)]


def test_failed_command_is_recorded_and_blocks_nothing(
    start_gateway, open_session, run_sql, wait_until_applied
):
    gateway = start_gateway(
        prelude="from keyrail.server.postgres.outbox import relay; relay.SCRIPT_TIME_LIMIT_MS = 50"
    )
    client = connect_when_ready(gateway)
    session = open_session()
    session.enqueue("SET text a", "RPUSH text b", "SET text c BOGUS", "APPEND text d").commit()
    session.enqueue(["EVAL", "while true do end", "0"]).commit()
    session.enqueue(["EVAL", r"return redis.error_reply('BAD \255')", "0"]).commit()
    session.enqueue("APPEND text e").commit()
    wait_until_applied()
    assert client("GET text") == b"ade"
    failures = run_sql("select ordinal, command, error from redis.outbox_failures order by id")
    assert [(ordinal, command[0], error[:18]) for ordinal, command, error in failures] == [
        (2, "RPUSH", "WRONGTYPE Operatio"),
        (3, "SET", "ERR syntax error"),
        (1, "EVAL", "ERR Script stopped"),
        (1, "EVAL", r"BAD \377"),
    ]
    info = get_info(gateway)
    assert (info["keyrail_outbox_commands"], info["keyrail_outbox_failures"]) == ("7", "4")
    assert client("CONFIG GET script-time-limit")[1] == b"0"

    client("DEL text")
    run_sql(
        "with retried as (delete from redis.outbox_failures where command[1] = 'RPUSH' returning *)"
        "select redis.enqueue(variadic command_bytes) from retried"
    )
    assert client("BLPOP text 30") == [b"text", b"b"]
    assert run_sql("select count(*) from redis.outbox_failures") == [(3,)]


def test_transaction_that_ends_an_epoch_is_recorded_and_not_retried(
    start_gateway, open_session, run_sql, wait_until_applied
):
    connect_when_ready(gateway := start_gateway(prelude=MEMBER_RAISES))
    session = open_session()
    session.enqueue("RPUSH log before").commit()
    session.enqueue("RPUSH log discarded", "SADD set new out-of-memory").commit()
    session.enqueue("RPUSH log after").commit()
    wait_until_applied()
    client = connect_when_ready(gateway)
    assert (client("LRANGE log 0 -1"), client("EXISTS set")) == ([b"before", b"after"], 0)
    assert run_sql("select command[1], error ~ 'OOM' from redis.outbox_failures order by id") == [
        ("RPUSH", True),
        ("SADD", True),
    ]


INVALID_CALLS = {
    "'BLPOP', 'secret', '0'": "cannot enqueue BLPOP: it is a blocking command",
    "'flushall'": "cannot enqueue FLUSHALL: it is an administrative command",
    "'CONFIG', 'SET', 'secret', '1'": "cannot enqueue CONFIG SET: it is an administrative",
    "'FUNCTION', 'FLUSH'": "administrative",
    "'SHUTDOWN'": "administrative",
    "'MIGRATE', 'secret', '1', 'k', '0', '1'": "administrative",
    "'MULTI'": "already atomic",
    "'SELECT', '1'": "keyrail.outbox_db",
    "'SUBSCRIBE', 'secret'": "not a write",
    "'GET', 'secret'": "not a write",
    "'EVALSHA', 'secret', '0'": "use EVAL",
    "'RPUSH', 'secret'": "RPUSH: expected at least 2, got 1",
    "'INCR', 'secret', '1'": "INCR: expected exactly 1, got 2",
    "'XGROUP'": "XGROUP: expected at least 1, got 0",
    "'XGROUP', 'secret'": "name of a command",
    "'XGROUP CREATE', 'secret', 'a', 'b', 'c'": "name of a command",
    "'RPUSH secret value'": "name of a command",
    "'RPUSH', 'secret', null": "argument 3 of enqueue is null",
    "variadic '{}'::text[]": "needs a command name",
    "variadic null::bytea[]": "needs a command name",
    "variadic '{{DEL,secret},{DEL,b}}'::bytea[]": "needs a command name",
}


def test_enqueue_refuses_invalid_blocking_and_administrative_commands(client, run_sql):
    for arguments, reason in INVALID_CALLS.items():
        with pytest.raises(psycopg.DataError, match=reason) as exception_info:
            run_sql(f"select redis.enqueue({arguments})")
        assert "secret" not in str(exception_info.value)
    with pytest.raises(psycopg.DataError, match="from 0 to 15, not 16"):
        run_sql("set local keyrail.outbox_db = 16; select redis.enqueue('DEL', 'a')")
    for totals in ("{250000,0}", "{1,268435450}"):
        with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="at most 250000 commands"):
            run_sql(
                f"select set_config(redis.get_outbox_totals_setting(), '{totals}', true);"
                "select redis.enqueue('DEL', 'a')"
            )


def test_enqueue_needs_an_explicit_grant_and_gives_no_other_right(
    client, cluster, schema, run_sql, open_session
):
    cluster.run_sql(f"create role {schema} login", role="postgres")
    run_sql(f"grant usage on schema {schema} to {schema}")
    session = open_session(cluster.build_url(schema))
    session.connection.autocommit = True

    def assert_denied(*statements):
        for statement in statements:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                session.execute(statement)

    assert_denied(
        "select redis.enqueue('DEL', 'a')",
        "select redis.enqueue('DEL', 'a'::bytea)",
        "select redis.enqueue_batch(pg_current_xact_id()::text, '{0,0}', '{0,0}', '{DEL,a}')",
    )
    run_sql(f"grant execute on function redis.enqueue(text[]), redis.enqueue(bytea[]) to {schema}")
    session.enqueue("RPUSH jobs job")
    assert client("BLPOP jobs 30") == [b"jobs", b"job"]
    assert_denied(
        "select * from redis.outbox_pending",
        "select * from redis.read_outbox(1, 1, '{0}', '{9}')",
        "delete from redis.outbox_failures",
        "select redis.fail_outbox_transaction(1, 'error')",
    )


def test_acl_users_do_not_apply_but_scripts_cannot_administer(
    start_gateway, tmp_path, open_session, run_sql, wait_until_applied
):
    (acl_file := tmp_path / "users.acl").write_text("user default on nopass +ping\n")
    client = connect_when_ready(start_gateway(f"--acl-file={acl_file}"))
    scripts = ["return redis.call('INCR', 'counter')", "return redis.call('FLUSHALL')"]
    open_session().enqueue("INCR counter", *(["EVAL", lua, "0"] for lua in scripts)).commit()
    wait_until_applied()
    assert run_sql("select value from redis.strings") == [("2",)]
    assert run_sql("select ordinal, error ~ 'flushall' from redis.outbox_failures") == [(3, True)]
    assert client("SENTINEL REPLICAS keyrail") == []


def test_enqueue_leaves_the_tables_protected(client, open_session):
    with pytest.raises(psycopg.Error, match="written only by keyrail"):
        open_session().enqueue("DEL a").execute("delete from redis.outbox_commands")


def test_concurrent_serializable_transactions_do_not_conflict(
    client, open_session, wait_until_applied
):
    def enqueue_increments(session):
        session.connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        for _ in range(50):
            session.enqueue("INCR counter", "INCR counter").commit()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(enqueue_increments, [open_session() for _ in range(4)]))
    wait_until_applied()
    assert client("GET counter") == b"400"


def test_notification_wakes_the_reader_and_a_lost_connection_is_replaced(start_gateway, run_sql):
    gateway = start_gateway(
        prelude="from keyrail.server.postgres.outbox import reader\n"
        "reader.get_poll_delay = lambda *_: 3600"
    )
    client = connect_when_ready(gateway)
    epoch = get_info(gateway)["keyrail_epoch"]
    for _ in range(2):
        wait_until(lambda: get_info(gateway)["keyrail_outbox_reader"] == "listening", 60)
        for _ in range(3):
            run_sql("select redis.enqueue('RPUSH', 'jobs', 'job')")
            assert client("BLPOP jobs 20") == [b"jobs", b"job"]
        run_sql(
            "select pg_terminate_backend(pid) from pg_stat_activity "
            "where application_name = 'keyrail outbox'"
        )
    assert get_info(gateway)["keyrail_epoch"] == epoch


def test_outbox_is_polled_behind_pgbouncer(start_gateway, cluster, open_session):
    with postgres.PgBouncer(cluster) as bouncer:
        client = connect_when_ready(gateway := start_gateway(url=bouncer.url))
        session = open_session(bouncer.url)
        for _ in range(3):
            session.enqueue("RPUSH jobs job").commit()
            assert client("BLPOP jobs 30") == [b"jobs", b"job"]
        assert get_info(gateway)["keyrail_outbox_reader"] == "polling"


@pytest.mark.lanes
def test_prepared_transaction_is_applied_when_it_commits(build):
    with (
        postgres.PostgresCluster(build, max_prepared_transactions="2") as cluster,
        postgres.create_gateway(cluster.url) as gateway,
    ):
        client = connect_when_ready(gateway)
        cluster.run_sql(
            "begin; select redis.enqueue('RPUSH', 'jobs', 'a'); prepare transaction 'a'"
        )
        cluster.run_sql("select redis.enqueue('RPUSH', 'jobs', 'b')")
        assert client("BLPOP jobs 30") == [b"jobs", b"b"]
        cluster.run_sql("commit prepared 'a'")
        assert client("BLPOP jobs 30") == [b"jobs", b"a"]


def test_poll_delay_backs_off_within_its_bounds():
    idle_times = (0, 0.1, 59, 3600)
    assert [get_poll_delay(seconds, True) for seconds in idle_times] == [0.002, 0.1, 0.5, 0.5]
    assert [get_poll_delay(seconds, False) for seconds in idle_times] == [0.01, 0.01, 0.01, 0.1]
