"""The cache's limits, against real Redis. See docs/reference/cache-options.md."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from functools import partial

import keyrail
from harness.servers import create_real_server
from soak.limits.registry import (
    WAIT_TIMEOUT_SECONDS,
    LimitEnforced,
    async_wait_until,
    raise_only_failure,
    register_limit,
)
from soak.memory_cap import MIB

_LONG_TIMEOUTS = {
    "lease": WAIT_TIMEOUT_SECONDS,
    "queue_timeout": WAIT_TIMEOUT_SECONDS,
    "load_timeout": WAIT_TIMEOUT_SECONDS,
}


@contextlib.contextmanager
def _open_region(
    value_type: type = int, local: int = 0, **options: object
) -> Iterator[keyrail.Region]:
    with (
        create_real_server() as server,
        keyrail.Cache(server.url, local=local, timeout=30) as cache,
    ):
        yield cache.region(
            "region", value_type, ttl=WAIT_TIMEOUT_SECONDS, **_LONG_TIMEOUTS | options
        )


@register_limit("Cache tags", 64, "64")
def _use_tags(count: int) -> None:
    with _open_region(tags=[f"tag{index}:{{id}}" for index in range(count)]) as region:
        assert [region.fetch(1, int).status for _ in range(2)] == ["miss", "fresh"]


@register_limit("Cache value", MIB, "too large", margin=256)
def _cache_value(size: int) -> None:
    logging.getLogger("keyrail.cache").setLevel(logging.ERROR)
    with _open_region(bytes) as region:
        fetch_result = region.fetch(size, bytes)
        assert fetch_result.value == bytes(size)
        if not fetch_result.write:
            raise LimitEnforced(fetch_result.write)
        assert region.fetch(size, bytes).status == "fresh"


@register_limit("Cache local, set to 1,000", 1000, "evicted")
def _fill_local_tier(count: int) -> None:
    with _open_region(local=1000) as region:
        for _ in range(20):  # until tracking is active, and these writes' invalidations arrived
            initial_hits = region.stats().local_hits
            assert all(region.get(index, int) == index for index in range(count))
            if region.stats().local_hits - initial_hits == count:
                return
            time.sleep(0.05)
    raise LimitEnforced(f"entries were evicted from the local tier after {count} loads")


async def _get_keys_concurrently(region: keyrail.Region, keys: list[int]) -> int:
    """Get all `keys` concurrently while loads are blocked; return the number of running loads."""
    resume_event = asyncio.Event()

    async def load_value(key: int) -> int:
        await resume_event.wait()
        return key

    calls = asyncio.gather(*(region.aget(key, load_value) for key in keys), return_exceptions=True)
    await async_wait_until(lambda: region.stats().misses == len(keys))
    await asyncio.sleep(0.5)  # for leases to be taken
    load_count = region.stats().loads
    resume_event.set()
    raise_only_failure(results := await calls)
    assert (results, region.stats().in_flight) == (keys, 0)
    return load_count


@register_limit("Cache max_loads", 64, "^1 loads were queued")
async def _run_loads(count: int) -> None:
    with _open_region() as region:
        if waiting_count := count - await _get_keys_concurrently(region, list(range(count))):
            raise LimitEnforced(f"{waiting_count} loads were queued because of max_loads")


@register_limit("Cache max_queue", 100_000, "max_queue", cap_mib=1024)
async def _queue_loads(count: int) -> None:
    with _open_region() as region:
        await _get_keys_concurrently(region, list(range(64 + count)))


@register_limit("Cache max_waiters", 100_000, "max_waiters", cap_mib=1024)
async def _wait_for_same_key(count: int) -> None:
    with _open_region() as region:
        await _get_keys_concurrently(region, [7] * (1 + count))


@register_limit("Cache max_flights", 250_000, "max_flights", cap_mib=1024)
def _load_many_keys(count: int) -> None:
    with _open_region() as region:
        try:
            assert len(region.get_many(range(count), lambda keys: dict.fromkeys(keys, 1))) == count
        finally:
            assert region.stats().in_flight == 0


async def _wait_for_slow_load(option: str, second_key: int, seconds: float) -> None:
    with _open_region(max_loads=1, **{option: 2}) as region:
        first_load_task = asyncio.create_task(region.aget(1, partial(asyncio.sleep, seconds)))
        await async_wait_until(lambda: region.stats().loads)
        try:
            assert await region.aget(second_key, int) == second_key
        finally:
            assert await first_load_task == 1


for _option, _key in ("queue_timeout", 2), ("load_timeout", 1):
    register_limit(f"Cache {_option}, set to 2 s", 2, _option, margin=0.5)(
        partial(_wait_for_slow_load, _option, _key)
    )
