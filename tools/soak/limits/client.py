"""`Policy` and `Limits`, against real Redis. See docs/guide/policy.md and docs/guide/client.md."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import keyrail
from harness.proxies.fault_proxy import FaultProxy
from harness.servers import create_real_server
from soak.limits.registry import (
    WAIT_TIMEOUT_SECONDS,
    LimitEnforced,
    async_wait_until,
    raise_only_failure,
    register_limit,
)
from soak.memory_cap import MIB
from soak.traffic import enter_context, maybe_await

CLIENTS = {"blocking": keyrail.connect, "asyncio": keyrail.connect_async}


async def _set_value(db: Any, size: int) -> None:
    await maybe_await(db.set("key", "x" * size))
    assert await maybe_await(db.get("key")) == "x" * size


async def _send_large_command(db: Any, size: int) -> None:
    full_count, remainder = divmod(size, MIB)
    items = [*[b"x" * MIB] * full_count, b"x" * remainder]
    assert await maybe_await(db.rpush("key", *items)) == len(items)


async def _read_large_reply(db: Any, size: int) -> None:
    try:
        assert len(await maybe_await(db.eval("return string.rep('x', ARGV[1])", 0, size))) == size
    finally:
        assert await maybe_await(db.incr("after")) == 1


async def _pop_large_reply(db: Any, size: int) -> None:
    full_count, remainder = divmod(size, MIB)
    for length in [MIB] * full_count + [remainder]:
        await maybe_await(db.rpush("key", b"x" * length))
    assert sum(map(len, await maybe_await(db.lpop_many("key", full_count + 1)))) == size


async def _pop_with_timeout(db: Any, seconds: float) -> None:
    await maybe_await(db.rpush("key", "item"))
    assert await maybe_await(db.blpop("key", timeout=seconds)) == ("key", "item")


async def _queue_commands(method_name: str, db: Any, count: int) -> None:
    try:
        async with enter_context(getattr(db, method_name)()) as batch:
            for _ in range(count):
                last_result = batch.incr("key")
    except keyrail.Error:
        assert await maybe_await(db.get("key")) is None
        raise
    assert last_result.result() == count


async def _run_with_client(
    connect: Callable[..., Any], attempt: Callable[..., Any], size: int
) -> None:
    with create_real_server() as server:
        async with enter_context(connect(server.url, timeout=WAIT_TIMEOUT_SECONDS)) as db:
            await attempt(db, size)


for _client_type, _connect in CLIENTS.items():
    for _field, _suffix, _attempt, _bound, _options in [
        ("max_value_bytes", "", _set_value, MIB, {}),
        (
            "max_command_bytes",
            "",
            _send_large_command,
            256 * MIB,
            {"margin": 4096, "cap_mib": 1024},
        ),
        ("max_reply_bytes", "", _read_large_reply, 16 * MIB, {"margin": 16}),
        (
            "max_reply_bytes",
            " pop",
            _pop_large_reply,
            513 * MIB,
            {"margin": 16_384, "cap_mib": 2048},
        ),
        ("max_batch_commands", " batch", partial(_queue_commands, "batch"), 250_000, {}),
        (
            "max_batch_commands",
            " transaction",
            partial(_queue_commands, "transaction"),
            250_000,
            {},
        ),
        ("max_block_seconds", "", _pop_with_timeout, 3600, {}),
    ]:
        _register = register_limit(
            f"Policy.{_field}, {_client_type}{_suffix}", _bound, _field, **_options
        )
        _register(partial(_run_with_client, _connect, _attempt))


@contextlib.asynccontextmanager
async def _connect_through_paused_proxy(
    connect: Callable[..., Any],
) -> AsyncIterator[tuple[Any, threading.Event]]:
    """Yield a client from `connect`, and an event that resumes the forwarding of its requests."""
    resume_event = threading.Event()
    with create_real_server() as server, FaultProxy(server.port) as proxy:
        proxy.on_request = lambda data: data if b"HELLO" in data or resume_event.wait() else None
        async with enter_context(connect(proxy.url, timeout=WAIT_TIMEOUT_SECONDS)) as db:
            try:
                yield db, resume_event
            finally:
                resume_event.set()


async def _fill_pool(connect: Callable[..., Any], call: Callable[[Any], Any], count: int) -> None:
    """Run `call` concurrently `count` times on a client from `connect`, and wait for all calls.

    Raise LimitEnforced if any caller had to wait for a pooled connection.
    """
    async with _connect_through_paused_proxy(connect) as (db, resume_event):
        threads = ThreadPoolExecutor(count)
        call_in_thread = partial(asyncio.get_running_loop().run_in_executor, threads, call)
        calls = asyncio.gather(
            *map(call_in_thread if connect is keyrail.connect else call, [db] * count)
        )
        await async_wait_until(
            lambda: sum(stats.used + stats.waiting for stats in db.pool_stats()) == count
        )
        waiting_count = sum(stats.waiting for stats in db.pool_stats())
        resume_event.set()
        await calls
    if waiting_count:
        raise LimitEnforced(f"{waiting_count} of {count} callers waited for a pooled connection")


async def _run_watched_transaction(db: Any) -> None:
    async with db.transaction(watch=["key"]) as transaction:
        transaction.incr("other")


for _field, _bound, _client_type, _call in [
    ("regular", 64, "blocking", lambda db: db.incr("key")),
    ("admin", 2, "blocking", lambda db: db.admin.dbsize()),
    ("blocking", 256, "asyncio", lambda db: db.blpop("key", timeout=0.01)),
    ("transaction", 64, "asyncio", _run_watched_transaction),
]:
    # The cap counts the stacks of the proxy's threads, 8 MiB each, which are mostly unused.
    _register = register_limit(
        f"Limits.{_field}, {_client_type}",
        _bound,
        r"^1 of \d+ \w+ waited",
        cap_mib=256 + 26 * _bound,
    )
    _register(partial(_fill_pool, CLIENTS[_client_type], _call))


async def _fill_connection(db: Any, count: int) -> list[asyncio.Task]:
    calls = [asyncio.create_task(db.incr("key")) for _ in range(count)]
    await async_wait_until(lambda: any(stats.used for stats in db.pool_stats()))
    return calls


@register_limit("Limits.max_in_flight", 4096, r"^1 of \d+ \w+ waited")
async def _send_in_flight_requests(count: int) -> None:
    async with _connect_through_paused_proxy(keyrail.connect_async) as (db, resume_event):
        calls = await _fill_connection(db, count)
        [stats] = db.pool_stats()
        resume_event.set()
        assert await asyncio.gather(*calls) == list(range(1, count + 1))
    if stats.waiting:
        raise LimitEnforced(f"{stats.waiting} of {count} requests waited for max_in_flight")


@register_limit("Limits.max_waiting", 250_000, "max_waiting", cap_mib=1024)
async def _queue_calls(count: int) -> None:
    async with _connect_through_paused_proxy(keyrail.connect_async) as (db, resume_event):
        calls = await _fill_connection(db, 4096)
        calls += await _fill_connection(db, count)
        await asyncio.sleep(0)
        resume_event.set()
        raise_only_failure(await asyncio.gather(*calls, return_exceptions=True))
