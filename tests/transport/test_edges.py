"""Edge cases in queueing, name resolution and error classification."""

import asyncio
import socket
import threading
import time

import pytest

import keyrail


async def test_cancelled_calls_do_not_delay_next_queued_call(real_redis, redis_py_client):
    limits = keyrail.Limits(max_in_flight=2)
    async with keyrail.connect_async(real_redis.url, timeout=30, limits=limits) as db:
        *cancelled_tasks, last_task = [asyncio.create_task(db.incr("n")) for _ in range(9)]
        await asyncio.sleep(0)
        for task in cancelled_tasks:
            task.cancel()
        assert await asyncio.wait_for(last_task, 10) == 1


@pytest.mark.parametrize(
    "call", ["'hset', 'h', 'a', 'b', 'c'", "'xgroup', 'create', 'x', 'g', 0, 1"]
)
def test_script_that_returns_arity_error_has_outcome_ran(db, call):
    with pytest.raises(keyrail.ServerError) as error_info:
        db.eval(f"redis.call('incr', KEYS[1]) return redis.pcall({call})", 1, "n")
    assert "wrong number of arguments" in error_info.value.detail
    assert (error_info.value.outcome, db.get("n")) == ("ran", "1")


@pytest.fixture
def no_threads(monkeypatch, real_redis):
    def fail_to_start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", fail_to_start)


def test_hostname_is_resolved_when_no_thread_can_start(real_redis, no_threads, monkeypatch):
    address_info = socket.getaddrinfo("127.0.0.1", real_redis.port, type=socket.SOCK_STREAM)

    def resolve_hostname(*_, flags=0, **__):
        if flags:
            raise socket.gaierror
        return address_info

    monkeypatch.setattr(socket, "getaddrinfo", resolve_hostname)
    with keyrail.connect(f"redis://localhost:{real_redis.port}", timeout=10) as db:
        assert db.ping()


def test_async_resolver_thread_failure_raises_connection_failed(real_redis, no_threads):
    db = keyrail.connect_async(f"redis://localhost:{real_redis.port}", timeout=0.3)
    loop = asyncio.new_event_loop()
    with pytest.raises(keyrail.ConnectionFailed, match="can't start new thread") as error_info:
        loop.run_until_complete(db.ping())
    loop.run_until_complete(db.aclose())
    loop.close()
    assert error_info.value.outcome == "not_run"


@pytest.mark.parametrize("password", ["hunter%cd", "hunter\udcff"])
def test_non_utf8_password_raises_config_error_with_hint(password):
    with pytest.raises(keyrail.ConfigError, match="percent-encode") as error_info:
        keyrail.connect(f"redis://:{password}@127.0.0.1")
    assert "hunter" not in str(error_info.value)


def test_deadline_after_noscript_raises_a_timeout(real_redis, redis_py_client, monkeypatch):
    script = keyrail.Script("return redis.call('INCR', KEYS[1])", int)
    redis_py_client.script_flush()
    with keyrail.connect(real_redis.url, timeout=30) as db:
        db.ping()
        monkeypatch.setattr("keyrail.transport.retry.monotonic", lambda: time.monotonic() + 60)
        with pytest.raises(keyrail.DeadlineExceeded) as error_info:
            db.evalsha(script, ["count"])
    assert error_info.value.outcome == "not_run"
    assert redis_py_client.get("count") is None
