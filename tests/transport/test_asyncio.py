"""Pipelining, cancellation and event loops."""

import asyncio
import contextlib
import gc
import time
import tracemalloc
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

import keyrail
from harness.calling import wait_until
from harness.proxies.fault_proxy import drop_data, make_delay_filter
from keyrail.server.frontends import embedded
from keyrail.transport.aio.socket_stream import AsyncSocketStream


async def wait_until_async(condition):
    await asyncio.to_thread(wait_until, condition)


async def test_burst_of_calls_is_queued_and_succeeds_in_order(url):
    async with keyrail.connect_async(url, timeout=30) as db:
        counts = await asyncio.gather(*(db.incr("n") for _ in range(10_000)))
    assert counts == list(range(1, 10_001))


async def test_concurrent_calls_share_one_connection(proxy):
    async with keyrail.connect_async(proxy.url, timeout=10) as db:
        echoes = await asyncio.gather(*(db.echo(str(n)) for n in range(200)))
    assert echoes == [str(n) for n in range(200)]
    assert proxy.accepted_count == 1


async def test_sole_caller_writes_immediately_and_concurrent_calls_share_a_write(
    real_redis, monkeypatch
):
    command_counts, write = [], AsyncSocketStream.write

    def record_write(stream, data, deadline):
        command_counts.append(data.count(b"ECHO"))
        write(stream, data, deadline)

    async with keyrail.connect_async(real_redis.url, timeout=10) as db:
        await db.echo("first")
        monkeypatch.setattr(AsyncSocketStream, "write", record_write)
        for _ in range(2):
            assert await asyncio.gather(*map(db.echo, "abcde")) == list("abcde")
        assert command_counts == [1, 4, 5]


async def test_calls_over_limits_queue_or_fail_as_not_run(proxy, redis_py_client):
    limits = keyrail.Limits(max_in_flight=10, max_waiting=50)
    async with keyrail.connect_async(proxy.url, timeout=0.5, limits=limits) as db:
        await db.ping()
        proxy.on_reply = drop_data
        errors = await asyncio.gather(*(db.incr("n") for _ in range(100)), return_exceptions=True)
    assert Counter(error.outcome for error in errors) == {"unknown": 10, "not_run": 90}
    assert {type(error) for error in errors} == {keyrail.DeadlineExceeded, keyrail.Overloaded}
    assert redis_py_client.get("n") == "10"


@pytest.mark.parametrize("iteration_count", range(12))
async def test_reply_to_cancelled_call_is_discarded(url, iteration_count):
    async with keyrail.connect_async(url, timeout=10) as db:
        await db.mset({"a": "A", "b": "B"})
        call = asyncio.create_task(db.get("a"))
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        call.cancel()
        assert await db.get("b") == "B"


async def test_cancelling_connecting_call_does_not_fail_other_calls(proxy):
    proxy.on_reply = make_delay_filter(0.05)
    async with keyrail.connect_async(proxy.url, timeout=10) as db:
        first_task, second_task = (
            asyncio.create_task(db.incr("n")),
            asyncio.create_task(db.incr("n")),
        )
        await asyncio.sleep(0.01)
        first_task.cancel()
        assert await second_task in (1, 2)


async def test_cancellation_during_connect_does_not_leak_socket(proxy):
    gc.disable()
    try:
        for iteration_count in range(15):
            async with keyrail.connect_async(proxy.url, timeout=10) as db:
                pop = asyncio.create_task(db.blpop("jobs", timeout=30))
                for _ in range(iteration_count):
                    await asyncio.sleep(0)
                pop.cancel()
                await asyncio.wait([pop])
        await wait_until_async(lambda: proxy.open_connections == 0)
    finally:
        gc.enable()


async def test_cancelled_blocking_pop_consumes_no_element(url):
    async with keyrail.connect_async(url, timeout=10, limits=keyrail.Limits(blocking=1)) as db:
        await db.ping()
        for _ in range(3):
            pop = asyncio.create_task(db.blpop("jobs", timeout=30))
            await asyncio.sleep(0.05)
            pop.cancel()
            await asyncio.wait([pop])
            await db.rpush("jobs", "one")
            assert await db.blpop("jobs", timeout=5) == ("jobs", "one")


async def test_closed_socket_is_detected_before_event_loop_reports_it(proxy):
    async with keyrail.connect_async(proxy.url, timeout=10) as db:
        await db.ping()
        proxy.close_connections()
        wait_until(lambda: proxy.open_connections == 0)  # blocks the loop
        assert await db.incr("n") == 1


async def test_call_timeout_does_not_fail_later_call(proxy):
    async with keyrail.connect_async(proxy.url, timeout=1.0) as db:
        await db.ping()
        proxy.on_reply = lambda data: (
            make_delay_filter(1.1)(data) if data.startswith(b":1") else data
        )
        earlier_task = asyncio.create_task(db.incr("n"))
        await asyncio.sleep(0.8)
        assert await db.incr("n") == 2
        with pytest.raises(keyrail.DeadlineExceeded):
            await earlier_task
        await wait_until_async(lambda: proxy.open_connections == 0)


async def test_oversized_reply_does_not_fail_other_pipelined_calls(real_redis, redis_py_client):
    redis_py_client.setrange("huge", 400_000_000, "x")
    async with keyrail.connect_async(real_redis.url, timeout=60) as db:
        tracemalloc.start()
        calls = [db.incr("n") for _ in range(100)]
        calls.insert(50, db.get("huge"))
        results = await asyncio.gather(*calls, return_exceptions=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    redis_py_client.delete("huge")
    error = results.pop(50)
    assert isinstance(error, keyrail.ReplyTooLarge)
    assert error.outcome == "ran"
    assert results == list(range(1, 101))
    assert peak < 64 * 2**20


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_calls_succeed_on_successive_loops_without_leaking_sockets(proxy, run):
    db = keyrail.connect_async(proxy.url, timeout=10)
    assert [run(db.incr("n")) for _ in range(5)] == [1, 2, 3, 4, 5]
    assert run(db.blpop("empty", timeout=0.01)) is None
    wait_until(lambda: proxy.open_connections == 0)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # asyncio's own, about the loop
def test_sockets_close_when_unclosed_loop_is_collected(proxy):
    db = keyrail.connect_async(proxy.url, timeout=10)
    counts = [asyncio.new_event_loop().run_until_complete(db.incr("n")) for _ in range(20)]
    assert counts == list(range(1, 21))
    asyncio.run(db.ping())
    gc.collect()
    wait_until(lambda: proxy.open_connections == 0)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("create_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_embedded_engine_does_not_retain_finished_loops(create_loop):
    db = keyrail.connect_async(f"memory://{(name := uuid.uuid4().hex)}")
    for _ in range(20):
        with contextlib.closing(create_loop()) as loop:
            loop.run_until_complete(db.incr("n"))
        asyncio.new_event_loop().run_until_complete(db.incr("n"))
    assert asyncio.run(db.get("n")) == "40"
    gc.collect()
    assert not embedded._get_embedded_engine(name).engine.sessions


async def test_unreferenced_waiting_task_keeps_embedded_connection():
    url, received_messages = f"memory://{uuid.uuid4().hex}", asyncio.Queue()

    async def receive_messages():
        async with keyrail.connect_async(url) as db, db.subscribe("news") as messages:
            received_messages.put_nowait(None)
            received_messages.put_nowait(await anext(aiter(messages)))

    asyncio.create_task(receive_messages())  # noqa: RUF006
    await received_messages.get()
    gc.collect()
    async with keyrail.connect_async(url) as db:
        assert await db.publish("news", "hello") == 1
    assert (await received_messages.get()).data == "hello"


def test_alternating_loops_keep_connections_until_client_closes(proxy):
    db = keyrail.connect_async(proxy.url, timeout=10)

    async def open_subscription():
        return await db.subscribe("news")

    with asyncio.Runner() as first_runner, asyncio.Runner() as second_runner:
        subscription = first_runner.run(open_subscription())
        for loop in [second_runner, first_runner] * 3:
            loop.run(db.ping())
        asyncio.run(db.publish("news", "still here"))
        assert first_runner.run(subscription.get(timeout=5)).data == "still here"
        wait_until(lambda: proxy.open_connections == 3)
        first_runner.run(db.aclose())
        second_runner.run(asyncio.sleep(0.01))
        wait_until(lambda: proxy.open_connections == 0)


def test_calls_succeed_on_loops_in_several_threads(url):
    db = keyrail.connect_async(url, timeout=10)

    async def increment_counter_concurrently():
        return await asyncio.gather(*(db.incr("n") for _ in range(200)))

    with ThreadPoolExecutor(4) as threads:
        counts = [
            n
            for item in threads.map(
                asyncio.run, [increment_counter_concurrently() for _ in range(4)]
            )
            for n in item
        ]
    assert sorted(counts) == list(range(1, 801))


async def test_collected_client_closes_its_connections(proxy):
    await keyrail.connect_async(proxy.url, timeout=10).ping()
    gc.collect()
    await wait_until_async(lambda: proxy.open_connections == 0)


async def test_blocked_loop_does_not_send_write_after_deadline(proxy, redis_py_client):
    async with keyrail.connect_async(proxy.url, timeout=0.3) as db:
        await db.ping()
        await asyncio.gather(db.ping(), db.ping())  # a sole caller's write would not be queued
        asyncio.get_running_loop().call_soon(time.sleep, 0.35)
        with pytest.raises(keyrail.DeadlineExceeded) as error_info:
            await db.incr("n")
    assert error_info.value.outcome == "not_run"
    assert redis_py_client.get("n") is None
