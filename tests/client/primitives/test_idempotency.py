import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from functools import partial

import pydantic
import pytest
import redis

import keyrail
from harness import servers
from harness.calling import wait_until
from keyrail.client.primitives import idempotency
from keyrail.client.primitives.recorded_results import compute_request_digest

RECORD_KEY = "pay:keyrail-idempotency:r1"


@dataclass
class Receipt:
    amount: Decimal


class Invoice(pydantic.BaseModel):
    receipts: list[Receipt]


class Bank:
    def charge(self):
        return Receipt(Decimal(1))


def fail_test():
    pytest.fail("the function ran again")


def test_repeated_call_returns_the_recorded_result(db):
    payments = db.idempotency("pay", ttl=600)
    results = [None, 0, "", b"\xff", {"a": [1.5]}, (1, 2), Invoice(receipts=[Receipt(Decimal(1))])]
    for key, result in enumerate(results):
        assert payments.run(key, lambda: result) is result  # noqa: B023
        recorded_result = payments.run(key, fail_test)
        assert (recorded_result, type(recorded_result)) == (result, type(result))
    assert 500 < db.ttl("pay:keyrail-idempotency:0") <= 600
    assert db.idempotency("refunds").run(0, lambda: "other") == "other"


def test_result_class_is_found_in_the_module_of_an_object_that_the_function_uses():
    with keyrail.connect("memory://result-classes") as db:
        create_charge = eval("lambda bank: lambda: bank.charge()", {})  # as if in another module
        results = [db.idempotency("pay").run("r1", create_charge(Bank())) for _ in range(2)]
    assert results == [Receipt(Decimal(1))] * 2


def test_concurrent_threads_run_the_function_once(url):
    calls, barrier = [], threading.Barrier(8)

    def charge():
        calls.append(None)
        time.sleep(0.02)
        return len(calls)

    def run_after_barrier(_):
        barrier.wait()
        return db.idempotency("pay").run("r1", charge)

    with keyrail.connect(url, timeout=10) as db, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(run_after_barrier, range(8))) == [1] * 8


async def test_waiting_task_runs_its_function_after_the_first_one_raises(url):
    calls = []

    async def charge():
        calls.append(None)
        await asyncio.sleep(0.01)
        return 1 / (len(calls) - 1)

    async with keyrail.connect_async(url, timeout=10) as db:
        runs = [db.idempotency("pay").run("r1", charge) for _ in range(20)]
        results = await asyncio.gather(*runs, return_exceptions=True)
    assert (results.count(1.0), len(calls)) == (19, 2)


def test_different_fingerprint_is_an_error(db):
    payments = db.idempotency("pay")
    assert payments.run("r1", lambda: 1, fingerprint={"amount": 5, "to": "secret"}) == 1
    assert payments.run("r1", fail_test, fingerprint={"to": "secret", "amount": 5}) == 1
    for fingerprint in ({"amount": 6, "to": "secret"}, None, ""):
        with pytest.raises(keyrail.FingerprintMismatch):
            payments.run("r1", fail_test, fingerprint=fingerprint)
    assert "secret" not in db.hget(RECORD_KEY, "fingerprint")


def test_request_digest_is_stable():
    digests = {compute_request_digest(value) for value in ('{"a":1}', b'{"a":1}', {"a": 1})}
    assert digests == {"015abd7f5cc57a2dd94b7590f04ad8084273905ee33ec5cebeae62276a97f862"}


def test_call_during_a_running_call_raises_after_wait(url):
    def repeat_request():
        with pytest.raises(keyrail.RequestInProgress, match=r"wait=0\.02 s"):
            payments.run("r1", fail_test, fingerprint="a")
        with pytest.raises(keyrail.FingerprintMismatch):
            payments.run("r1", fail_test, fingerprint="b")
        return "done"

    with keyrail.connect(url, timeout=10) as db:
        payments = db.idempotency("pay", wait=0.02)
        assert payments.run("r1", repeat_request, fingerprint="a") == "done"


@pytest.mark.parametrize("fails", [False, True])
def test_caller_whose_lease_expired_cannot_complete_or_abandon(url, fails):
    def outlive_lease():
        db.delete(RECORD_KEY)
        assert payments.run("r1", lambda: "second") == "second"
        return 1 / 0 if fails else "first"

    with keyrail.connect(url, timeout=10) as db:
        payments = db.idempotency("pay")
        with pytest.raises(ZeroDivisionError if fails else keyrail.LockLost) as exc_info:
            payments.run("r1", outlive_lease)
        assert fails or exc_info.value.reply == "first"
        assert payments.run("r1", fail_test) == "second"


def test_result_is_recorded_if_nobody_took_over_the_expired_lease(real_redis, redis_py_client):
    with keyrail.connect(real_redis.url, timeout=10) as db:
        assert db.idempotency("pay").run("r1", lambda: db.delete(RECORD_KEY)) == 1
        assert db.idempotency("pay").run("r1", fail_test) == 1


def test_key_is_reserved_while_its_process_lives_and_free_after_kill(
    real_redis, redis_py_client, start_holder
):
    holder = start_holder(real_redis.url, "db.idempotency('pay', lease=1.5).run('r1', hold)")
    with keyrail.connect(real_redis.url, timeout=10) as db:
        with pytest.raises(keyrail.RequestInProgress):
            db.idempotency("pay", wait=2).run("r1", fail_test)
        holder.kill()
        assert db.idempotency("pay").run("r1", lambda: "second") == "second"


@pytest.mark.parametrize(
    "script", [idempotency._BEGIN, idempotency._COMPLETE], ids=["begin", "end"]
)
def test_function_runs_once_after_a_dropped_reply(connect, proxy, drop_next_reply, script):
    payments, calls = connect(proxy.url).idempotency("pay", wait=0), []
    drop_next_reply(script.sha.encode())
    assert [payments.run("r1", lambda: calls.append(1) or "ok") for _ in range(2)] == ["ok", "ok"]
    assert (calls, proxy.accepted_count) == ([1], 2)


def test_function_is_not_called_during_an_outage(connect, proxy):
    proxy.refuse_connections()
    with pytest.raises((keyrail.ConnectionFailed, keyrail.DeadlineExceeded)) as exc_info:
        connect(proxy.url, timeout=0.05).idempotency("pay").run("r1", fail_test)
    assert exc_info.value.outcome == "not_run"
    proxy.listen()


def test_key_is_freed_after_the_first_reply_times_out(connect, proxy, redis_py_client):
    db = connect(proxy.url)
    db.idempotency("pay").run("other", int)  # loads the script
    proxy.on_reply = lambda data: b"" if data == b":1\r\n" else data
    with pytest.raises(keyrail.DeadlineExceeded):
        db.with_timeout(0.5).idempotency("pay", lease=3600).run("r1", fail_test)
    wait_until(lambda: not redis_py_client.exists(RECORD_KEY))


def test_result_is_recorded_after_an_outage_shorter_than_the_lease(proxy):
    def start_outage():
        proxy.refuse_connections()
        threading.Timer(0.7, proxy.listen).start()
        return "ok"

    with keyrail.connect(proxy.url, timeout=0.5) as db:
        assert db.idempotency("pay").run("r1", start_outage) == "ok"
        assert db.with_timeout(10).idempotency("pay").run("r1", fail_test) == "ok"


def test_result_is_returned_and_logged_after_an_outage_longer_than_the_lease(proxy, caplog):
    with keyrail.connect(proxy.url, timeout=0.5) as db:
        payments = db.idempotency("pay", lease=0.1)
        assert payments.run("r1", lambda: proxy.refuse_connections() or "ok") == "ok"
    assert "may be unrecorded" in caplog.text
    proxy.listen()


def test_result_is_recorded_on_a_full_server():
    with (
        servers.create_real_server() as server,
        redis.Redis(port=server.port) as admin,
        keyrail.connect(server.url, timeout=10) as db,
    ):
        assert db.idempotency("pay").run("r1", lambda: admin.config_set("maxmemory", 1))
        assert db.idempotency("pay").run("r1", fail_test)


@pytest.mark.parametrize("has_returned", [False, True])
async def test_cancellation_frees_the_key_unless_the_function_has_returned(
    real_redis, redis_py_client, has_returned
):
    async def cancel_caller():
        task.cancel()
        return "first" if has_returned else await asyncio.sleep(10)

    async with keyrail.connect_async(real_redis.url, timeout=10) as db:
        payments = db.idempotency("pay", lease=3600)
        task = asyncio.create_task(payments.run("r1", cancel_caller))
        await asyncio.wait([task])
        assert task.cancelled()
        assert await payments.run("r1", lambda: "second") == ("first" if has_returned else "second")


@pytest.mark.parametrize(
    ("result", "expected_message"),
    [
        (threading.Lock(), "returns="),
        (make_dataclass("Unreachable", ["value"])(1), "returns="),
        ("x" * 2**21, "max_value_bytes"),
    ],
    ids=["unserializable", "unknown to other processes", "too large"],
)
def test_function_with_an_unrecordable_result_does_not_run_again(result, expected_message):
    with keyrail.connect("memory://unrecordable") as db:
        payments = db.idempotency(type(result).__name__)
        with pytest.raises(keyrail.ArgumentError, match=expected_message) as exc_info:
            payments.run("r1", lambda: result)
        assert (exc_info.value.outcome, exc_info.value.reply) == ("ran", result)
        with pytest.raises(keyrail.DecodeError, match="already run"):
            payments.run("r1", fail_test)


def test_result_with_returns_is_readable_after_its_class_gains_a_field(db):
    old_class = make_dataclass("Order", [("id", int)])
    new_class = make_dataclass("Order", [("id", int), ("note", str, "none")])
    payments = db.idempotency("pay")
    assert payments.run("r1", partial(old_class, 7), returns=old_class) == old_class(7)
    assert payments.run("r1", fail_test, returns=new_class) == new_class(7, "none")
    for returns in (None, int):
        with pytest.raises(keyrail.DecodeError, match="returns="):
            payments.run("r1", fail_test, returns=returns)


def test_invalid_arguments_reserve_no_key():
    async def charge():
        pass

    with keyrail.connect("memory://invalid-idempotency") as db:
        for key, function, options, expected_message in [
            (None, int, {}, "key must be str"),
            ("", int, {}, "key must not be empty"),
            ("r1", 5, {}, "function must be a callable"),
            ("r1", charge, {}, "use connect_async"),
            ("r1", int, {"fingerprint": object()}, "fingerprint must be"),
        ]:
            with pytest.raises(keyrail.ArgumentError, match=expected_message):
                db.idempotency("pay").run(key, function, **options)
        assert list(db.scan_iter()) == []
