"""A transaction's commands are not sent where they would run outside MULTI."""

import contextlib

import pytest
import redis

import keyrail
from harness.servers import HOST, create_real_server


def run_transfer(db, **options):
    with db.transaction(**options) as transaction:
        results = [transaction.decrby("from", 30), transaction.incrby("to", 30)]
    return [result.result() for result in results]


@pytest.fixture
def account_url(proxy, redis_py_client):
    redis_py_client.execute_command("ACL SETUSER teller reset on nopass ~* &* +@all")
    yield f"redis://teller:any@{HOST}:{proxy.port}"
    redis_py_client.execute_command("ACL DELUSER teller")


@pytest.mark.parametrize("options", [{}, {"watch": "from"}])
def test_account_without_multi_sends_nothing_until_it_is_granted(
    connect, account_url, proxy, redis_py_client, options
):
    redis_py_client.execute_command("ACL SETUSER teller -multi")
    db = connect(account_url)
    for _ in range(2):
        with pytest.raises(keyrail.ServerError, match=r"\+multi") as error_info:
            run_transfer(db, **options)
        assert (error_info.value.code, error_info.value.outcome) == ("NOPERM", "not_run")
        assert db.get("from") is None
    assert b"DECRBY" not in proxy.requests

    redis_py_client.execute_command("ACL SETUSER teller +multi")
    with contextlib.suppress(keyrail.ServerError):
        run_transfer(db, **options)  # may use a connection from before the grant, and closes it
    assert sum(run_transfer(db, **options)) == 0


def test_account_without_exec_runs_nothing(connect, account_url, redis_py_client):
    redis_py_client.execute_command("ACL SETUSER teller -exec")
    db = connect(account_url)
    assert pytest.raises(keyrail.ServerError, run_transfer, db).value.outcome == "not_run"
    assert db.mget(["from", "to"]) == [None, None]


@pytest.mark.parametrize("command", ["MULTI", "EXEC"])
def test_server_without_transactions_serves_other_commands(connect, command):
    with create_real_server("--rename-command", command, "") as server:
        db = connect(server.url)
        with pytest.raises(keyrail.UnsupportedError, match=command):
            run_transfer(db)
        assert db.incr("counter") == 1
        with redis.Redis(port=server.port) as direct_client:
            assert direct_client.keys() == [b"counter"]


def test_revoking_multi_on_an_open_connection_is_reported_and_then_refused(
    connect, account_url, redis_py_client
):
    db = connect(account_url)
    run_transfer(db)
    redis_py_client.execute_command("ACL SETUSER teller -multi")
    errors = [pytest.raises(keyrail.ServerError, run_transfer, db).value for _ in range(2)]
    assert [error.outcome for error in errors] == ["ran", "not_run"]
    assert "not atomic" in errors[0].reason
    assert redis_py_client.mget("from", "to") == ["-60", "60"]
