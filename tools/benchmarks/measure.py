"""Measure libraries in interleaved rounds, so that changes in machine load affect all equally.

A benchmark is a function that runs one library's operation for one round and returns the result.
"""

import asyncio
import gc
import statistics
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

ROUND_COUNT = 5
ROUND_SECONDS = 0.25
KEYRAIL = "keyrail"
# Timing every call would penalize the fastest library, so that is done only for slow calls.
LATENCY_SAMPLE_INTERVAL = 16


@dataclass
class RoundResult:
    operation_count: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)


Benchmark = Callable[[], RoundResult]


def make_sync_benchmark(
    call: Callable[[], object],
    thread_count: int = 1,
    operations_per_call: int = 1,
    is_slow: bool = False,
) -> Benchmark:
    """Return a benchmark that runs `call` in a loop on each of `thread_count` threads.

    Every call is timed if `is_slow` or `operations_per_call` > 1, and otherwise one in
    `LATENCY_SAMPLE_INTERVAL`.
    """
    untimed_calls = range(
        LATENCY_SAMPLE_INTERVAL - 1 if operations_per_call == 1 and not is_slow else 0
    )

    def call_in_loop(latencies: list[float], deadline: float) -> None:
        while (start := time.perf_counter()) < deadline:
            call()
            latencies.append(time.perf_counter() - start)
            for _ in untimed_calls:
                call()

    def run_threads(latencies: list[float], deadline: float) -> None:
        extra_threads = [
            threading.Thread(target=call_in_loop, args=(latencies, deadline))
            for _ in range(thread_count - 1)
        ]
        for thread in extra_threads:
            thread.start()
        call_in_loop(latencies, deadline)
        for thread in extra_threads:
            thread.join()

    return lambda: _measure_round(run_threads, (len(untimed_calls) + 1) * operations_per_call)


def make_async_benchmark(
    runner: asyncio.Runner,
    call: Callable[[], Awaitable[object]],
    task_count: int = 64,
    operations_per_call: int = 1,
    is_slow: bool = False,
) -> Benchmark:
    """Return a benchmark that awaits `call` in a loop in each of `task_count` tasks."""
    untimed_calls = range(
        LATENCY_SAMPLE_INTERVAL - 1 if operations_per_call == 1 and not is_slow else 0
    )

    async def call_in_loop(latencies: list[float], deadline: float) -> None:
        while (start := time.perf_counter()) < deadline:
            await call()
            latencies.append(time.perf_counter() - start)
            for _ in untimed_calls:
                await call()

    async def run_tasks(latencies: list[float], deadline: float) -> None:
        await asyncio.gather(*(call_in_loop(latencies, deadline) for _ in range(task_count)))

    def run_round(latencies: list[float], deadline: float) -> None:
        runner.run(run_tasks(latencies, deadline))

    return lambda: _measure_round(run_round, (len(untimed_calls) + 1) * operations_per_call)


def _measure_round(
    run: Callable[[list[float], float], None], operations_per_sample: int
) -> RoundResult:
    latencies: list[float] = []
    gc.collect()
    cpu_time, start = time.process_time(), time.perf_counter()
    run(latencies, start + ROUND_SECONDS)
    seconds, cpu_time = time.perf_counter() - start, time.process_time() - cpu_time
    return RoundResult(len(latencies) * operations_per_sample, seconds, cpu_time, latencies)


@dataclass
class BenchmarkResult:
    rate: float
    p99_ms: float
    cpu_us: float

    @classmethod
    def from_rounds(cls, rounds: list[RoundResult]) -> "BenchmarkResult":
        latencies = sorted(latency for result in rounds for latency in result.latencies)
        rates = [result.operation_count / result.seconds for result in rounds]
        cpu_seconds = [result.cpu_seconds / result.operation_count for result in rounds]
        return cls(
            rate=statistics.median(rates),
            p99_ms=latencies[int(len(latencies) * 0.99)] * 1e3,
            cpu_us=statistics.median(cpu_seconds) * 1e6,
        )


def run_benchmarks(benchmarks: Mapping[str, Benchmark]) -> dict[str, BenchmarkResult]:
    """Return each benchmark's median results over interleaved rounds, after one warm-up round."""
    rounds = [
        {name: benchmark() for name, benchmark in benchmarks.items()}
        for _ in range(ROUND_COUNT + 1)
    ]
    return {
        name: BenchmarkResult.from_rounds([results_by_name[name] for results_by_name in rounds[1:]])
        for name in benchmarks
    }


class ComparisonTable:
    """A Markdown table, printed row by row, that compares keyrail with its fastest peer."""

    def __init__(self) -> None:
        print("| Case | keyrail /s | Best peer /s | Ratio | p99 ms | CPU µs/call | Others /s |")
        print("|---|--:|--:|--:|--:|--:|---|")

    def add_row(
        self,
        case: str,
        benchmarks: Mapping[str, Benchmark],
        baselines: Mapping[str, Benchmark] | None = None,
    ) -> None:
        """Measure `benchmarks` (keyrail and its peers) and `baselines`, and print the row `case`.

        A baseline is listed in the last column, but is never chosen as the best peer.
        """
        results = run_benchmarks({**benchmarks, **(baselines or {})})
        keyrail_result = results.pop(KEYRAIL)
        best_name = max(benchmarks.keys() - {KEYRAIL}, key=lambda peer: results[peer].rate)
        best_result = results.pop(best_name)
        other_rates = ", ".join(
            f"{library_name} {result.rate:,.0f}" for library_name, result in results.items()
        )
        print(
            f"| {case} | {keyrail_result.rate:,.0f} | {best_name} {best_result.rate:,.0f} "
            f"| {keyrail_result.rate / best_result.rate:.2f}x "
            f"| {keyrail_result.p99_ms:.2f} vs {best_result.p99_ms:.2f} "
            f"| {keyrail_result.cpu_us:.1f} vs {best_result.cpu_us:.1f} | {other_rates} |",
            flush=True,
        )
