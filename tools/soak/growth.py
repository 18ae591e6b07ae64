"""Check that CPU time and memory grow about linearly when a workload is ten times larger.

After its setup, a case runs its workload inside `with meter:`. Each size gets new processes. The
cost is that of this process and `keyrail serve` together, minus this process's cycle collector:
full collections begin only at some thousands of tasks, which makes linear growth look steeper.
"""

import asyncio
import contextlib
import gc
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keyrail
from harness import postgres, servers
from keyrail.adapter import Adapter
from soak import resources
from soak.memory_cap import MIB, run_if_coroutine

# The allowed cost ratios for ten times the size. Quadratic growth would give a ratio of 100.
MAX_TIME_RATIO, MAX_MEMORY_RATIO = 20, 14
_MIN_COST = 0.05, 2.0  # seconds and MiB; a smaller cost is measurement noise
_TIMEOUT_SECONDS = 300
CAP_MIB = 1024


class Cost(NamedTuple):
    seconds: float
    mib: float

    def is_linear_to(self, larger_cost: "Cost") -> bool:
        seconds, mib = map(max, self, _MIN_COST)
        return (
            larger_cost.seconds <= MAX_TIME_RATIO * seconds
            and larger_cost.mib <= MAX_MEMORY_RATIO * mib
        )


class CostMeter:
    def __init__(self, server: servers.ServerProcess) -> None:
        self.server = server
        self.url = server.url
        self.db = keyrail.connect(server.url, timeout=_TIMEOUT_SECONDS)
        self.adb = keyrail.connect_async(server.url, timeout=_TIMEOUT_SECONDS)
        self.cache = keyrail.Cache(server.url, timeout=_TIMEOUT_SECONDS)
        self.region = self.cache.region("region", int, ttl=_TIMEOUT_SECONDS, lease=_TIMEOUT_SECONDS)
        self._pids = os.getpid(), server.process.pid
        self._gc_seconds = 0.0
        gc.callbacks.append(self._time_collection)

    def __enter__(self) -> None:
        for pid in self._pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak RSS
        self._initial_usage = self._read_usage()

    def __exit__(self, *_: object) -> None:
        final_usage, initial_usage = self._read_usage(), self._initial_usage
        self.cost = Cost(
            final_usage.seconds - initial_usage.seconds,
            max(0.0, final_usage.mib - initial_usage.mib),
        )

    def _read_usage(self) -> Cost:
        server_clock = ~self._pids[1] << 3 | 2  # what clock_getcpuclockid gives on Linux
        peak_kib = sum(resources.read_status_field(pid, "VmHWM") for pid in self._pids)
        own_seconds = time.process_time() - self._gc_seconds
        return Cost(own_seconds + time.clock_gettime(server_clock), peak_kib / 1024)

    def _time_collection(self, phase: str, _: object) -> None:
        self._gc_seconds += time.thread_time() if phase == "stop" else -time.thread_time()


class GrowthCase(NamedTuple):
    workload: Callable[[CostMeter, int], Any]
    size: int
    is_durable: bool


CASES: dict[str, GrowthCase] = {}


def measure_cost(name: str, size: int) -> Cost:
    workload, _, is_durable = CASES[name]
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(postgres.PostgresCluster()).url if is_durable else "memory"
        server = stack.enter_context(postgres.create_gateway(store))
        postgres.connect_when_ready(server).close()
        run_if_coroutine(workload(meter := CostMeter(server), size))
    return meter.cost


def _register_case(name: str, size: int, both_stores: bool = False) -> Callable:
    def register_workload(workload: Callable[[CostMeter, int], Any]) -> None:
        CASES[name] = GrowthCase(workload, size, is_durable=False)
        if both_stores:
            CASES[f"{name}, on PostgreSQL"] = GrowthCase(workload, size, is_durable=True)

    return register_workload


def _fill_keys(db: keyrail.Client, count: int) -> None:
    with db.batch() as batch:
        for index in range(count):
            batch.set(f"key:{index}", index, ttl=_TIMEOUT_SECONDS)


@_register_case("Commands in a batch", 20_000, both_stores=True)
def _run_batch(meter: CostMeter, count: int) -> None:
    with meter:
        _fill_keys(meter.db, count)


@_register_case("Commands in a transaction", 20_000, both_stores=True)
def _run_transaction(meter: CostMeter, count: int) -> None:
    with meter, meter.db.transaction() as transaction:
        for index in range(count):
            transaction.zadd("key", {str(index): index % 1000})


@_register_case("MiB in a command and a reply", 10, both_stores=True)
def _transfer_large_values(meter: CostMeter, mib: int) -> None:
    permit = keyrail.permit(max_reply_bytes=256 * MIB, reason="growth", ttl=_TIMEOUT_SECONDS)
    with meter:
        meter.db.rpush("key", *["x" * MIB] * mib)
        assert len(meter.db.with_permit(permit).lrange("key", 0, -1)) == mib


@_register_case("Keys scanned", 25_000)
def _scan_keys(meter: CostMeter, count: int) -> None:
    _fill_keys(meter.db, count)
    with meter:
        assert len(set(meter.db.scan_iter())) == count


@_register_case("Tasks calling at once", 10_000)
async def _run_concurrent_tasks(meter: CostMeter, count: int) -> None:
    with meter:
        assert max(await asyncio.gather(*(meter.adb.incr("key") for _ in range(count)))) == count


@_register_case("Tasks timing out one after another", 20_000)
async def _time_out_tasks(meter: CostMeter, count: int) -> None:
    db, calls = keyrail.connect_async(meter.url, timeout=count / 10_000), []
    await db.ping()
    meter.server.process.send_signal(signal.SIGSTOP)
    with meter:
        for _ in range(count // 100):
            calls += [asyncio.create_task(db.incr("key")) for _ in range(100)]
            await asyncio.sleep(0.005)
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(result, keyrail.DeadlineExceeded) for result in results)


@_register_case("Tasks in a blocking pop", 1000, both_stores=True)
async def _run_blocking_pops(meter: CostMeter, count: int) -> None:
    with meter:
        pops = asyncio.gather(*(meter.adb.blpop("key", _TIMEOUT_SECONDS) for _ in range(count)))
        await asyncio.sleep(0.2)
        await meter.adb.rpush("key", *range(count))
        assert len(set(await pops)) == count


@_register_case("A consumer group's backlog", 10_000, both_stores=True)
def _consume_backlog(meter: CostMeter, count: int) -> None:
    db, ids = meter.db, []
    db.xgroup_create("key", "group", mkstream=True)
    with meter:
        for _ in range(count // 100):
            with db.batch() as batch:
                for index in range(100):
                    batch.xadd("key", {"n": index})
            ids.append([entry.id for entry in db.xreadgroup("group", "one", {"key": ">"})["key"]])
        assert sum(db.xack("key", "group", *page) for page in ids) == count


@_register_case("Channels in a subscription", 5000)
def _subscribe_to_channels(meter: CostMeter, count: int) -> None:
    with meter, meter.db.subscribe(*map(str, range(count))) as subscription:
        with meter.db.batch() as batch:
            for index in range(count):
                batch.publish(str(index), index)
        assert all(subscription.get(_TIMEOUT_SECONDS).data == str(index) for index in range(count))


@_register_case("Keys in get_many, and invalidated", 3000)
def _get_and_invalidate_many(meter: CostMeter, count: int) -> None:
    with meter:
        for _ in range(2):
            meter.region.get_many(range(count), lambda keys: dict.fromkeys(keys, 1))
        meter.region.invalidate(*range(count))
    assert meter.region.stats().hits == count


async def _load_value(key: int) -> int:
    return await asyncio.sleep(0.001, key)


@_register_case("Tasks missing a key each", 1000)
async def _miss_distinct_keys(meter: CostMeter, count: int) -> None:
    with meter:
        await asyncio.gather(*(meter.region.aget(index, _load_value) for index in range(count)))
    assert meter.region.stats().writes == count


@_register_case("Tasks missing one key", 5000)
async def _miss_same_key(meter: CostMeter, count: int) -> None:
    with meter:
        await asyncio.gather(*(meter.region.aget(1, _load_value) for _ in range(count)))
    assert meter.region.stats().loads == 1


@_register_case("Items paged through the adapter", 100_000)
def _page_through_list(meter: CostMeter, count: int) -> None:
    meter.db.rpush("key", *range(count))
    adapter, call, item_count = Adapter(meter.db), {"verb": "lrange", "args": ["key"]}, 0
    with meter:
        while call:
            page = adapter.call(call["verb"], call["args"])
            call, item_count = page.get("next"), item_count + len(page["items"])
    assert item_count == count
