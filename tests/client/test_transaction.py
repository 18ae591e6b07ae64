import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from harness.calling import wait_until
from harness.proxies.fault_proxy import forward_data


def get_transaction_pool_stats(db):
    return [stats for stats in db.pool_stats() if stats.lane == "transaction"]


def test_a_transaction_runs_only_while_its_keys_are_unchanged(db):
    with db.transaction(watch=["a", "b"]) as transaction:
        db.set("unwatched", 1)
        pending_count = transaction.incr("n")
    assert pending_count.result() == 1
    transaction = db.transaction(watch=["a", "b"])
    with pytest.raises(keyrail.ConflictError) as exc_info, transaction:
        pending_count, _ = transaction.incr("n"), db.set("b", 1)
    assert (exc_info.value.outcome, db.get("n")) == ("not_run", "1")
    pytest.raises(keyrail.ConflictError, pending_count.result)


def test_empty_transaction_raises_conflict_when_watched_key_changes(db):
    with pytest.raises(keyrail.ConflictError), db.transaction(watch="a"):
        db.set("a", 1)


def test_each_command_has_its_own_result_and_nothing_rolls_back(db):
    with db.transaction(watch="a") as transaction:
        results = [transaction.set("a", "text"), transaction.incr("a"), transaction.incr("n")]
    assert pytest.raises(keyrail.ServerError, results[1].result).value.outcome == "ran"
    assert (results[0].result(), results[2].result(), db.get("a")) == (True, 1, "text")


def test_exception_in_block_sends_nothing_and_unwatches(connect, proxy):
    db = connect(proxy.url)
    with pytest.raises(ZeroDivisionError), db.transaction(watch="a") as transaction:
        _ = transaction.incr("n"), 1 / 0
    db.set("a", 1)
    with db.transaction(watch="b") as transaction:
        pending_count = transaction.incr("n")
    assert (pending_count.result(), proxy.accepted_count) == (1, 2)


def test_transaction_does_not_commit_after_its_connection_is_lost(connect, proxy, redis_py_client):
    db = connect(proxy.url)
    with pytest.raises(keyrail.Error), db.transaction(watch="a") as transaction:  # noqa: PT012
        transaction.incr("n")
        proxy.close_connections()
    assert redis_py_client.get("n") is None


def test_watch_loses_no_update_between_threads(url):
    db = keyrail.connect(url, timeout=10)

    def increment_counter(_):
        return db.watch(
            "n", lambda transaction: transaction.set("n", int(db.get("n") or 0) + 1)
        ).result()

    with db, ThreadPoolExecutor(4) as threads:
        assert all(threads.map(increment_counter, range(60)))
        assert db.get("n") == "60"


async def test_watch_loses_no_update_between_tasks(url):
    async def increment_counter(transaction):
        value = int(await db.get("n") or 0) + 1
        transaction.set("n", value)
        return value

    async with keyrail.connect_async(url, timeout=10) as db:
        values = await asyncio.gather(*(db.watch("n", increment_counter) for _ in range(20)))
    assert sorted(values) == list(range(1, 21))


def test_watch_raises_conflict_after_max_attempts(url):
    with keyrail.connect(url, timeout=10) as db:
        with pytest.raises(keyrail.ConflictError, match="after 3 attempts"):
            db.watch("n", lambda _: db.incr("n"), attempts=3)
        assert db.get("n") == "3"


def test_conflict_error_raised_by_body_is_not_retried():
    def run_body(_):
        db.incr("calls")
        raise keyrail.ConflictError("of another transaction")

    with keyrail.connect("memory://own-conflict") as db:
        pytest.raises(keyrail.ConflictError, db.watch, "k", run_body)
        assert db.get("calls") == "1"


def test_commit_with_unknown_outcome_is_not_retried(proxy, redis_py_client):
    def run_body(transaction):
        transaction.incr("n")
        proxy.on_reply = lambda _: None

    with keyrail.connect(proxy.url, timeout=10) as db:
        assert (
            pytest.raises(keyrail.ConnectionFailed, db.watch, "k", run_body).value.outcome
            == "unknown"
        )
    assert redis_py_client.get("n") == "1"


def test_transaction_is_retried_if_connection_is_lost_before_commit(real_redis, redis_py_client):
    def run_body(transaction):
        transaction.incr("n")
        if redis_py_client.incr("calls") == 1:
            (watching_client,) = (
                client_info
                for client_info in redis_py_client.client_list()
                if client_info["cmd"] == "watch"
            )
            redis_py_client.client_kill_filter(_id=watching_client["id"])

    with keyrail.connect(real_redis.url, timeout=10) as db:
        db.watch("k", run_body)
    assert redis_py_client.mget("calls", "n") == ["2", "1"]


def test_watch_command_is_retried_after_a_disconnect(connect, proxy):
    def drop_connection_once(data):
        if b"WATCH" not in data:
            return data
        proxy.on_request = forward_data
        return None

    proxy.on_request = drop_connection_once
    with connect(proxy.url).transaction(watch="k") as transaction:
        pending_count = transaction.incr("n")
    assert (pending_count.result(), proxy.accepted_count) == (1, 2)


def test_closing_the_client_stops_an_open_transaction(connect, real_redis, redis_py_client):
    db = connect(real_redis.url)
    with pytest.raises(keyrail.ClosedError) as exc_info, db.transaction(watch="k") as transaction:  # noqa: PT012
        transaction.incr("n")
        db.close()
    assert (exc_info.value.outcome, redis_py_client.get("n")) == ("not_run", None)


async def run_async_body(_):
    raise AssertionError


@pytest.mark.parametrize(
    "call",
    [
        lambda db: db.watch([], print),
        lambda db: db.watch("k", print, attempts=0),
        lambda db: db.watch("k", run_async_body),
    ],
)
def test_invalid_watch_arguments_raise_argument_error(call):
    pytest.raises(keyrail.ArgumentError, call, keyrail.connect("memory://"))


class CancelAtSuspension:
    """Awaits `coroutine`, and cancels its task at the suspension numbered `suspension_index`."""

    def __init__(self, coroutine, suspension_index):
        self.coroutine, self.suspension_index = coroutine, suspension_index

    def __await__(self):
        step, argument = self.coroutine.send, None
        for suspension_count in itertools.count():
            try:
                future = step(argument)
            except StopIteration as stop:
                return stop.value
            if suspension_count == self.suspension_index:
                asyncio.current_task().cancel()
            try:
                step, argument = self.coroutine.send, (yield future)
            except asyncio.CancelledError as cancelled_error:
                step, argument = self.coroutine.throw, cancelled_error


@pytest.mark.parametrize("ending", ["commit", "conflict", "error"])
@pytest.mark.parametrize("start", ["cold", "warm", "queued"])
async def test_cancelling_at_each_await_leaks_no_pool_slot(proxy, redis_py_client, ending, start):
    async def run_body(transaction):
        await (db.incr("watched") if ending == "conflict" else db.get("watched"))
        transaction.incr("n")
        if ending == "error":
            raise ZeroDivisionError

    async def run_cancelled_transaction(suspension_index):
        try:
            await CancelAtSuspension(db.watch("watched", run_body, attempts=3), suspension_index)
        except (ZeroDivisionError, keyrail.ConflictError):
            pass

    def hold_connection():
        return db.watch("other", lambda _: asyncio.sleep(0.005), attempts=1)

    for suspension_index in itertools.count():
        limits = keyrail.Limits(transaction=2)
        async with keyrail.connect_async(proxy.url, limits=limits, timeout=10) as db:
            if start == "warm":
                await hold_connection()
            competing_transactions = (
                [hold_connection(), hold_connection()] if start == "queued" else []
            )
            *_, outcome = await asyncio.gather(
                *competing_transactions,
                run_cancelled_transaction(suspension_index),
                return_exceptions=True,
            )
            assert [(stats.used, stats.waiting) for stats in get_transaction_pool_stats(db)] == [
                (0, 0)
            ]
            # A WATCH left on a pooled connection would now make the next transactions fail.
            redis_py_client.incr("watched")
            await asyncio.gather(hold_connection(), hold_connection())
        if outcome is None:
            break
        assert isinstance(outcome, asyncio.CancelledError)
    assert suspension_index >= 3
    await asyncio.to_thread(wait_until, lambda: proxy.open_connections == 0)


async def test_sync_body_on_async_client_raises_and_writes_nothing(real_redis, redis_py_client):
    async with keyrail.connect_async(real_redis.url, timeout=10) as db:
        with pytest.raises(keyrail.ArgumentError, match="async def"):
            await db.watch("n", lambda transaction: transaction.incr("n"))
    assert not redis_py_client.keys()
