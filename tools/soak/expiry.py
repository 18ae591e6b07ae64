"""Sustained pipelined writes with short TTLs, beside permanent keys and a client that pings."""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import hiredis

from harness.differential import SocketClient
from soak import resources
from soak.datasets import Command
from soak.memory import ALLOWANCE, MAX_MEMORY, STORES
from soak.pipelines import get_info, read_replies, run_pipeline, start_server

SERVERS = ("redis", *STORES)
PERMANENT_KEY_COUNT = 5000
MAX_PING_P99_MS = 10
MAX_LIFETIME_MS = 500
_TTL_MS = 100
_WRITER_COUNT = 4
_PIPELINE_LENGTH = 1000
_PING_INTERVAL_SECONDS = 0.005
_BATCH_ID = "@" * 8  # replaced in the packed pipeline, so that writers take little CPU time


def _create_mixed_commands(name: str) -> list[Command]:
    return [
        ("SET", f"string:{name}", "x" * 100, "PX", _TTL_MS),
        ("STRLEN", f"string:{name}"),
        ("HSET", "sessions", name, "value"),
        ("HPEXPIRE", "sessions", _TTL_MS, "FIELDS", 1, name),
        ("RPUSH", f"list:{name}", "first", "second"),
        ("PEXPIRE", f"list:{name}", _TTL_MS),
        ("ZADD", f"zset:{name}", 1, "member"),
        ("PEXPIRE", f"zset:{name}", _TTL_MS),
        ("SADD", f"set:{name}", "member"),
        ("PEXPIRE", f"set:{name}", _TTL_MS),
    ]


WORKLOADS: dict[str, Callable[[str], list[Command]]] = {
    "SET PX 100": lambda name: [("SET", name, "value", "PX", _TTL_MS)],
    "mixed": _create_mixed_commands,
}


class ExpiryResult(NamedTuple):
    commands_per_second: int
    peak_key_count: int
    peak_field_count: int
    peak_lifetime_ms: int
    """The peak count of keys and fields with a TTL, divided by the rate at which they expired."""
    error_count: int
    lost_key_count: int
    peak_rss: int
    ping_p99_ms: float

    def find_violations(self) -> Iterator[str]:
        if self.peak_lifetime_ms > MAX_LIFETIME_MS:
            yield f"expiry fell behind: {self.peak_lifetime_ms} ms of writes were retained"
        if self.error_count:
            yield f"{self.error_count:,} commands were refused"
        if self.lost_key_count:
            yield f"{self.lost_key_count:,} permanent keys were evicted"
        if self.peak_rss > ALLOWANCE:
            yield f"RSS reached {self.peak_rss:,} bytes, over the allowance of {ALLOWANCE:,}"
        if self.ping_p99_ms >= MAX_PING_P99_MS:
            yield f"PING's p99 was {self.ping_p99_ms:.1f} ms, not under {MAX_PING_P99_MS} ms"


def measure_expiry(workload: str, store: str, seconds: float) -> ExpiryResult:
    permanent_keys = [f"permanent:{number}" for number in range(PERMANENT_KEY_COUNT)]
    with (
        start_server(store, MAX_MEMORY) as (server, connect),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        client = connect()
        run_pipeline(client, [("SET", key, "value") for key in permanent_keys])
        pool.submit(_run_writers, server.port, workload, 0).result()  # imports this module
        writers = pool.submit(_run_writers, server.port, workload, seconds)
        latencies, key_counts, field_counts = [], [], []
        while not writers.done() or len(latencies) < 2:
            time.sleep(_PING_INTERVAL_SECONDS)
            started_at = time.perf_counter()
            client("PING")
            latencies.append(time.perf_counter() - started_at)
            if len(latencies) % 10 == 1:
                key_counts.append(client("DBSIZE"))
                field_counts.append(client("HLEN sessions"))
        command_count, error_count = writers.result()
        info = get_info(client)
        expired_per_ms = (info["expired_keys"] + info["expired_subkeys"]) / seconds / 1000
        peak_expiring_count = max(key_counts) - PERMANENT_KEY_COUNT + max(field_counts)
        return ExpiryResult(
            commands_per_second=round(command_count / seconds),
            peak_key_count=max(key_counts),
            peak_field_count=max(field_counts),
            peak_lifetime_ms=round(peak_expiring_count / max(expired_per_ms, 0.001)),
            error_count=error_count,
            lost_key_count=PERMANENT_KEY_COUNT - client("EXISTS", *permanent_keys),
            peak_rss=resources.read_status_field(server.process.pid, "VmHWM") << 10,
            ping_p99_ms=statistics.quantiles(latencies, n=100, method="inclusive")[-1] * 1000,
        )


def _run_writers(port: int, workload: str, seconds: float) -> tuple[int, int]:
    """Run `workload` for `seconds`, and return the numbers of commands and of error replies."""
    deadline, batch_numbers = time.monotonic() + seconds, itertools.count()
    groups = (WORKLOADS[workload](f"{_BATCH_ID}:{number}") for number in itertools.count())
    commands = itertools.islice(itertools.chain.from_iterable(groups), _PIPELINE_LENGTH)
    pipeline = b"".join(map(hiredis.pack_command, commands))

    def count_errors(_: int) -> int:
        error_count = 0
        with closing(SocketClient(port)) as client:
            while time.monotonic() < deadline:
                client.send_bytes(
                    pipeline.replace(_BATCH_ID.encode(), b"%08x" % next(batch_numbers))
                )
                replies = read_replies(client, _PIPELINE_LENGTH)
                error_count += sum(isinstance(reply, Exception) for reply in replies)
        return error_count

    with ThreadPoolExecutor(_WRITER_COUNT) as threads:
        error_count = sum(threads.map(count_errors, range(_WRITER_COUNT)))
    return next(batch_numbers) * _PIPELINE_LENGTH, error_count
