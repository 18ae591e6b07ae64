"""PostgreSQL with non-default settings, and PostgreSQL that fails or loses commits."""

import select

import psycopg
import pytest

from harness import postgres
from harness.calling import wait_until
from harness.postgres import REFUSED, TIMEOUT_SECONDS, connect_when_ready, send_command
from keyrail.server.postgres.config import PostgresConfig
from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError


@pytest.fixture
def create_role(cluster, schema):
    """A function that creates a role with the settings passed to it, and returns the role's URL."""

    def create_role(**settings):
        statements = [f"create role {schema} login", f"create schema authorization {schema}"]
        statements += [
            f"alter role {schema} set {name} = '{value}'" for name, value in settings.items()
        ]
        cluster.run_sql(";".join(statements), role="postgres")
        return cluster.build_url(schema)

    return create_role


def test_role_settings_are_overridden_in_a_commit(
    start_gateway, create_role, cluster, schema, build
):
    timeouts = ["statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout"]
    timeouts += ["transaction_timeout"] * (build != "postgresql-15")
    other_settings = {"default_transaction_isolation": "serializable", "synchronous_commit": "off"}
    url = create_role(**dict.fromkeys(timeouts, "1s"), **other_settings, search_path="")
    client = connect_when_ready(start_gateway(url=url))
    names = [*timeouts, "transaction_isolation", "synchronous_commit"]
    expressions = ",".join(f"current_setting('{name}')" for name in names)
    record = f"create table {schema}.seen as select array[{expressions}]"
    cluster.add_commit_trigger(schema, f"perform pg_sleep(1.2); {record}")
    assert client("INCR n") == 1
    [(actual_settings,)] = cluster.run_sql(f"table {schema}.seen", role="postgres")
    assert actual_settings == ["0"] * len(timeouts) + ["read committed", "on"]


def test_role_settings_are_overridden_in_single_statements(create_role, schema):
    url = create_role(statement_timeout="1min", default_transaction_isolation="repeatable read")
    query = (
        "select current_setting('statement_timeout') || current_setting('transaction_isolation')"
    )
    with PostgresConnection(PostgresConfig(url, schema), "test") as connection:
        assert connection.execute(query) == "0read committed"
        assert connection.query(query) == [(b"0read committed",)]


def test_connection_to_a_read_only_server_fails(create_role):
    with pytest.raises(StoreUnavailableError, match="read-only"):
        PostgresConnection(PostgresConfig(create_role(default_transaction_read_only="on")), "test")


@pytest.mark.parametrize(("encoding", "text"), [("LATIN1", None), ("SQL_ASCII", "é€")])
def test_binary_values_are_stored_in_any_database_encoding(
    start_gateway, cluster, schema, encoding, text
):
    options = f"owner {postgres.ROLE} encoding '{encoding}' template template0"
    cluster.run_sql(f"create database {schema} {options}", role="postgres")
    url = cluster.build_url(postgres.ROLE, schema)
    client = connect_when_ready(start_gateway("--max-memory=1", url=url))
    client("MSET", b"\xff", b"\0\xfe", "text", "é€")
    assert client("MGET", b"\xff", "text") == [b"\0\xfe", "é€".encode()]
    with psycopg.connect(url, client_encoding="UTF8") as session:
        rows = session.execute(f"select value from {schema}.strings where key = 'text'")
        assert rows.fetchall() == [(text,)]


def test_full_disk_refuses_writes_without_data_loss(start_gateway, cluster, schema, run_sql):
    gateway = start_gateway()
    connect_when_ready(gateway)("SET a 1")
    cluster.add_commit_trigger(schema, "raise disk_full using message = 'No space left on device'")
    assert connect_when_ready(gateway)("SET a 2") == REFUSED
    wait_until(lambda: send_command(gateway, "GET a") == b"1", TIMEOUT_SECONDS)
    assert "No space left on device" in gateway.log_file.read_text()
    run_sql("drop trigger hook on redis.stored_keys")
    assert connect_when_ready(gateway)("INCR a") == 2


@pytest.mark.parametrize("is_loaded", [True, False])
def test_lost_commit_is_detected_without_a_connection_failure(start_gateway, run_sql, is_loaded):
    """Simulate a pooler that switches to a replica that lacks the last commit."""
    gateway = start_gateway(f"--max-memory={0 if is_loaded else 1}")
    client = connect_when_ready(gateway)
    client("SET a old")
    client("SET a new")
    run_sql(
        "set keyrail.writing = on; update redis.stored_keys set value = 'old';"
        "update redis.epochs set sequence = sequence - 1"
    )
    if not is_loaded:
        assert client("GET a") == REFUSED
    wait_until(lambda: send_command(gateway, "GET a") == b"old", TIMEOUT_SECONDS)
    assert "PostgreSQL has lost the last 1 of keyrail's commits" in gateway.log_file.read_text()


def test_commit_is_not_acknowledged_when_its_replica_wait_is_cancelled(build):
    cluster = postgres.PostgresCluster(build, client_min_messages="error")

    def require_replica(name):
        cluster.run_sql(f"alter system set synchronous_standby_names = '{name}'", role="postgres")
        cluster.run_sql("select pg_reload_conf()", role="postgres")

    def find_backends(name, event="%"):
        query = "select pid from pg_stat_activity where application_name ~ %s and wait_event ~~ %s"
        return cluster.run_sql(query, f"^keyrail {name}", event)

    with cluster, postgres.create_gateway(cluster.url) as gateway:
        client = connect_when_ready(gateway)
        require_replica("absent")
        wait_until(lambda: find_backends("lease", "SyncRep"), TIMEOUT_SECONDS)
        client.send("INCR n")
        [(pid,)] = wait_until(lambda: find_backends("store", "SyncRep"), TIMEOUT_SECONDS)
        cluster.run_sql("select pg_cancel_backend(%s)", pid)
        wait_until(
            lambda: select.select([client.socket], [], [], 0)[0] or find_backends("fence"),
            TIMEOUT_SECONDS,
        )
        assert select.select([client.socket], [], [], 0)[0] == []
        require_replica("")
        assert client.read() == 1
