"""Benchmark GET and SET on the guarded client and its peers, against real Redis."""

import asyncio
import contextlib
import importlib
import os
import sys
from functools import partial

from benchmarks import measure
from benchmarks.baselines import make_batch_baseline, make_socket_baseline
from benchmarks.peers import Peers
from harness import packages
from harness.servers import HOST, create_real_server

KEY, VALUE, BATCH_SIZE = "bench:key", "x" * 100, 500


@contextlib.contextmanager
def pin_to_separate_cores(server):
    """Pin `server` to one core, and all threads of this process to another."""
    cores = sorted(os.sched_getaffinity(0))

    def set_affinity(server_cores, client_cores):
        os.sched_setaffinity(server.process.pid, server_cores)
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), client_cores)

    set_affinity(cores[:1], cores[-1:])
    try:
        yield
    finally:
        set_affinity(cores, cores)


def benchmark_credis(table, peers):
    """Compare with credis: one compiled connection, with no pool, timeout, retry or reply types."""
    sys.path.append(packages.install_credis())
    connection = importlib.import_module("credis").Connection(host=HOST, port=peers.port)
    commands = [("GET", KEY)] * BATCH_SIZE
    cases = {
        "one blocking caller": (
            peers.make_sync_benchmarks("get", (KEY,)),
            measure.make_sync_benchmark(partial(connection.execute, "GET", KEY)),
        ),
        f"batches of {BATCH_SIZE}": (
            peers.make_batch_benchmarks("get", (KEY,), BATCH_SIZE),
            measure.make_sync_benchmark(
                partial(connection.execute_pipeline, *commands), operations_per_call=BATCH_SIZE
            ),
        ),
    }
    for case, (benchmarks, credis_benchmark) in cases.items():
        table.add_row(
            f"GET, {case}, against credis",
            {measure.KEYRAIL: benchmarks[measure.KEYRAIL], "credis": credis_benchmark},
        )


def run_suite():
    with create_real_server() as server, asyncio.Runner() as runner, Peers(server, runner) as peers:
        table = measure.ComparisonTable()
        for name, args in [("set", (KEY, VALUE)), ("get", (KEY,))]:
            command_name = name.upper()
            table.add_row(
                f"{command_name}, asyncio, 64 tasks", peers.make_async_benchmarks(name, args)
            )
            benchmarks = peers.make_sync_benchmarks(name, args, thread_count=8)
            baseline = make_socket_baseline(server.port, name, *args, thread_count=8)
            table.add_row(f"{command_name}, 8 threads", benchmarks, baseline)
            if hasattr(os, "sched_setaffinity"):
                with pin_to_separate_cores(server):
                    table.add_row(f"{command_name}, 8 threads, pinned", benchmarks, baseline)
            baseline = make_batch_baseline(server.port, name, *args, size=BATCH_SIZE)
            table.add_row(
                f"{command_name}, batches of {BATCH_SIZE}",
                peers.make_batch_benchmarks(name, args, BATCH_SIZE),
                baseline,
            )
            baseline = make_socket_baseline(server.port, name, *args)
            table.add_row(
                f"{command_name}, one blocking caller",
                peers.make_sync_benchmarks(name, args),
                baseline,
            )
        table.add_row("GET, 32 threads", peers.make_sync_benchmarks("get", (KEY,), thread_count=32))
        field_values = ("hset", ("bench:hash", {"field": VALUE}))
        table.add_row(
            "HSET, asyncio, 64 tasks",
            peers.make_async_benchmarks(
                "hset", ("bench:hash", "field", VALUE), glide=field_values, coredis=field_values
            ),
        )
        benchmark_credis(table, peers)
