"""The five connection pools: each is bounded, and a full pool does not block the others."""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from harness.calling import wait_until

SINGLE_CONNECTION_LIMITS = keyrail.Limits(regular=1, blocking=1, transaction=1, pubsub=1, admin=1)


def get_pool_counts(db):
    return {
        stats.lane: (stats.limit, stats.used, stats.idle, stats.waiting)
        for stats in db.pool_stats()
    }


@contextlib.contextmanager
def hold_blocking_connection(db):
    with ThreadPoolExecutor(1) as thread:
        waiter = thread.submit(db.blpop, "queue", 30)
        wait_until(lambda: db.admin.info("clients")["blocked_clients"])
        try:
            yield
        finally:
            db.rpush("queue", "item")
        assert waiter.result() == ("queue", "item")


def test_each_pool_type_uses_a_separate_connection(connect, proxy):
    db = connect(proxy.url, limits=SINGLE_CONNECTION_LIMITS)
    assert db.pool_stats() == []
    with hold_blocking_connection(db), db.transaction(watch="k"), db.subscribe("news"):
        assert db.incr("n") == 1
        assert get_pool_counts(db) == {
            **dict.fromkeys(["blocking", "transaction", "pubsub"], (1, 1, 0, 0)),
            **dict.fromkeys(["regular", "admin"], (1, 0, 1, 0)),
        }
    assert proxy.accepted_count == 5
    assert [stats.used for stats in db.pool_stats()] == [0] * 5


POOL_USERS = {
    "blocking": (hold_blocking_connection, lambda db: db.blpop("other", 0.01)),
    "transaction": (
        lambda db: db.transaction(watch="k"),
        lambda db: db.transaction(watch="k").__enter__().__exit__(None, None),
    ),
    "pubsub": (lambda db: db.subscribe("a"), lambda db: db.psubscribe("b").__enter__().close()),
}


@pytest.mark.parametrize("pool_type", POOL_USERS)
def test_full_pool_times_out_with_not_run_and_recovers(
    connect, real_redis, redis_py_client, pool_type
):
    hold_connection, use_connection = POOL_USERS[pool_type]
    db = connect(real_redis.url, limits=SINGLE_CONNECTION_LIMITS, timeout=1)
    with hold_connection(db):
        assert (
            pytest.raises(keyrail.DeadlineExceeded, use_connection, db).value.outcome == "not_run"
        )
        assert db.incr("n") == 1
    use_connection(db)


def test_waiter_over_max_waiting_raises_overloaded(connect, real_redis, redis_py_client):
    db = connect(
        real_redis.url, limits=dataclasses.replace(SINGLE_CONNECTION_LIMITS, max_waiting=1)
    )
    with ThreadPoolExecutor(1) as thread:
        with hold_blocking_connection(db):
            second_future = thread.submit(db.blpop, "other", 0.01)
            wait_until(lambda: get_pool_counts(db)["blocking"] == (1, 1, 0, 1))
            pytest.raises(keyrail.Overloaded, db.blpop, "other", 0.01)
        assert second_future.result() is None


@pytest.mark.parametrize("call", [lambda db: db.incr("n"), lambda db: db.admin.dbsize()])
def test_shared_pools_do_not_exceed_their_connection_limits(connect, proxy, call):
    db = connect(proxy.url, limits=keyrail.Limits(regular=2, admin=2))
    with ThreadPoolExecutor(12) as threads:
        assert len(list(threads.map(call, [db] * 200))) == 200
    assert 1 <= proxy.accepted_count <= 2


def test_stalled_admin_call_does_not_block_regular_calls(connect, proxy):
    db = connect(proxy.url, limits=SINGLE_CONNECTION_LIMITS)
    proxy.on_request = lambda data: b"" if b"DBSIZE" in data else data
    with ThreadPoolExecutor(1) as thread:
        stalled_call = thread.submit(db.admin.dbsize)
        wait_until(lambda: b"DBSIZE" in proxy.requests)
        assert (db.incr("n"), stalled_call.done()) == (1, False)
        proxy.restore_traffic()
        proxy.close_connections()
        assert stalled_call.result() == 1


def test_new_connections_use_rotated_credentials(connect, proxy, redis_py_client):
    def rotate_password(password):
        redis_py_client.execute_command(
            "ACL SETUSER rotating on resetpass ~* +@all", f">{password}"
        )
        current_credentials[:] = "rotating", password

    current_credentials = []
    rotate_password("first")
    db = connect(proxy.url, credentials=lambda: tuple(current_credentials))
    assert db.get("k") is None
    rotate_password("second")
    proxy.close_connections()
    assert (db.get("k"), db.admin.acl_whoami()) == (None, "rotating")
    redis_py_client.acl_deluser("rotating")
