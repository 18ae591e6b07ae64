"""Benchmark the client with other value sizes, concurrency, typed models, TLS and latency."""

import asyncio
import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pydantic

import keyrail
from benchmarks import measure
from benchmarks.baselines import make_asyncio_baseline, make_socket_baseline
from benchmarks.peers import Peers
from harness.certificates import create_certificate
from harness.servers import ServerProcess, create_real_server, find_free_port

KEY = "bench:key"
SIZES = {"10 B": 10, "10 kB": 10_000, "1 MiB": 2**20}


@dataclasses.dataclass
class Order:
    id: int
    customer: str
    total: float
    lines: list[str]


class OrderModel(pydantic.BaseModel):
    id: int
    customer: str
    total: float
    lines: list[str]


def add_sync_and_async_rows(table, peers, case, name, args, is_slow=False, has_baseline=False):
    def make_baseline(pipeline_depth):
        if not has_baseline:
            return None
        return make_socket_baseline(
            peers.port, name, *args, pipeline_depth=pipeline_depth, is_slow=is_slow
        )

    table.add_row(
        f"{case}, one caller",
        peers.make_sync_benchmarks(name, args, is_slow=is_slow),
        make_baseline(1),
    )
    table.add_row(
        f"{case}, 64 tasks",
        peers.make_async_benchmarks(name, args, is_slow=is_slow),
        make_baseline(64),
    )


def benchmark_value_sizes(table, peers):
    for label, size in SIZES.items():
        for name, args in [("set", (KEY, b"x" * size)), ("get", (KEY,))]:
            case = f"{name.upper()} of {label}"
            add_sync_and_async_rows(
                table, peers, case, name, args, is_slow=size > 1000, has_baseline=size > 100_000
            )


def benchmark_collections(table, peers):
    db = peers.sync[measure.KEYRAIL]
    db.rpush("bench:list", *(f"item:{n}" for n in range(1000)))
    db.hset("bench:hash", mapping={f"field:{n}": n for n in range(1000)})
    add_sync_and_async_rows(
        table, peers, "LRANGE of 1,000", "lrange", ("bench:list", 0, -1), is_slow=True
    )
    add_sync_and_async_rows(
        table, peers, "HGETALL of 1,000", "hgetall", ("bench:hash",), is_slow=True
    )


def benchmark_concurrency(table, peers):
    peers.sync[measure.KEYRAIL].set(KEY, "x" * 100)
    baseline = make_asyncio_baseline(peers.runner, peers.port, "get", KEY)
    table.add_row("GET, one task", peers.make_async_benchmarks("get", (KEY,), 1), baseline)
    for task_count in (8, 1000):
        table.add_row(
            f"GET, {task_count:,} tasks",
            peers.make_async_benchmarks("get", (KEY,), task_count, task_count > 8),
        )
    for thread_count in (2, 64):
        baseline = make_socket_baseline(peers.port, "get", KEY, thread_count=thread_count)
        table.add_row(
            f"GET, {thread_count} threads",
            peers.make_sync_benchmarks("get", (KEY,), thread_count),
            baseline,
        )
    with run_cpu_bound_thread():
        table.add_row(
            "SET beside a thread that computes",
            peers.make_sync_benchmarks("set", (KEY, "x"), is_slow=True),
        )


@contextlib.contextmanager
def run_cpu_bound_thread():
    stop_event = threading.Event()

    def consume_cpu():
        while not stop_event.is_set():
            sum(range(100))

    thread = threading.Thread(target=consume_cpu)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def benchmark_models(table, peers):
    """Compare typed keys with peers whose callers serialize manually, using the same libraries."""
    fields = {"id": 7, "customer": "Ann", "total": 19.5, "lines": ["teapot", "cup", "saucer"]}
    codecs = {
        Order: (msgspec.json.encode, msgspec.json.Decoder(Order).decode),
        OrderModel: (OrderModel.model_dump_json, OrderModel.model_validate_json),
    }

    async def run_manual_round_trip(client, value, encode, decode):
        await client.set(f"bench:order:{value.id}", encode(value))
        return decode(await client.get(f"bench:order:{value.id}"))

    async def run_typed_round_trip(client, value, family):
        await client.set(family(id=value.id), value)
        return await client.get(family(id=value.id))

    for model_class, codec in codecs.items():
        value, family = model_class(**fields), keyrail.Key("bench:order:{id}", model_class)
        calls = {
            peer: partial(run_manual_round_trip, client, value, *codec)
            for peer, client in peers.aio.items()
        }
        calls[measure.KEYRAIL] = partial(
            run_typed_round_trip, peers.aio[measure.KEYRAIL], value, family
        )
        label = "dataclass" if model_class is Order else "Pydantic model"
        benchmarks = {
            peer: measure.make_async_benchmark(peers.runner, call) for peer, call in calls.items()
        }
        table.add_row(f"SET and GET of a {label}, 64 tasks", benchmarks)


def benchmark_tls(table, runner):
    with tempfile.TemporaryDirectory() as directory:
        certificate = create_certificate(directory)
        tls_endpoint = SimpleNamespace(port=find_free_port(), url="")
        options = certificate.get_server_options(tls_endpoint.port)
        with (
            create_real_server(*options),
            Peers(tls_endpoint, runner, certificate.ca_file) as peers,
        ):
            peers.sync[measure.KEYRAIL].set(KEY, "x" * 100)
            add_sync_and_async_rows(table, peers, "GET over TLS", "get", (KEY,))


def benchmark_network_latency(table, runner, server):
    port, root = find_free_port(), str(Path(__file__).parents[2])
    command = [sys.executable, "-m", "benchmarks.latency_proxy", str(port), str(server.port)]
    proxy = ServerProcess(command, port, os.environ | {"PYTHONPATH": root})
    with proxy, Peers(proxy, runner) as peers:
        peers.sync[measure.KEYRAIL].set(KEY, "x" * 100)
        add_sync_and_async_rows(
            table, peers, "GET 1 ms away", "get", (KEY,), is_slow=True, has_baseline=True
        )
        baseline = make_socket_baseline(port, "get", KEY, thread_count=8, is_slow=True)
        table.add_row(
            "GET 1 ms away, 8 threads",
            peers.make_sync_benchmarks("get", (KEY,), 8, is_slow=True),
            baseline,
        )


def benchmark_import_time():
    def make_import_benchmark(module):
        start = partial(subprocess.run, [sys.executable, "-c", f"import {module}"], check=True)
        return measure.make_sync_benchmark(start, is_slow=True)

    results = measure.run_benchmarks(
        {module: make_import_benchmark(module) for module in ("keyrail", "redis")}
    )
    import_times = (f"`{module}` {1000 / result.rate:.0f} ms" for module, result in results.items())
    print(f"\nStarting Python and importing: {', '.join(import_times)}.")


def run_suite():
    table = measure.ComparisonTable()
    with create_real_server() as server, asyncio.Runner() as runner:
        with Peers(server, runner) as peers:
            for benchmark in (
                benchmark_value_sizes,
                benchmark_collections,
                benchmark_models,
                benchmark_concurrency,
            ):
                benchmark(table, peers)
        benchmark_tls(table, runner)
        benchmark_network_latency(table, runner, server)
    benchmark_import_time()
