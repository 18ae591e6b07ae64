"""Benchmark `keyrail.redis` against redis-py with hiredis, and on `memory://` against fakeredis."""

import asyncio
from functools import partial

import fakeredis
import redis
import redis.asyncio

import keyrail.redis
from benchmarks import measure
from harness.servers import HOST, create_real_server

KEY, VALUE, PIPELINE_SIZE = "bench:key", "x" * 100, 500
COMMANDS = [("set", (KEY, VALUE)), ("get", (KEY,))]


def run_pipeline(client, name, args):
    pipeline = client.pipeline(transaction=False)
    method = getattr(pipeline, name)
    for _ in range(PIPELINE_SIZE):
        method(*args)
    return pipeline.execute()


def make_benchmarks(make_benchmark, clients, name, args):
    return {
        library: make_benchmark(partial(getattr(client, name), *args))
        for library, client in clients.items()
    }


def run_suite():
    assert redis.utils.HIREDIS_AVAILABLE
    table = measure.ComparisonTable()
    with create_real_server() as server, asyncio.Runner() as runner:
        apis = {measure.KEYRAIL: keyrail.redis, "redis-py": redis}
        address = {"host": HOST, "port": server.port}
        clients = {library: api.Redis(**address) for library, api in apis.items()}
        async_clients = {library: api.asyncio.Redis(**address) for library, api in apis.items()}
        embedded_clients = {
            measure.KEYRAIL: keyrail.redis.from_url("memory://"),
            "fakeredis": fakeredis.FakeRedis(),
        }
        cases = {
            "64 asyncio tasks": (partial(measure.make_async_benchmark, runner), async_clients),
            "8 threads": (partial(measure.make_sync_benchmark, thread_count=8), clients),
            "one caller": (measure.make_sync_benchmark, clients),
            "memory://": (measure.make_sync_benchmark, embedded_clients),
        }
        for name, args in COMMANDS:
            for case, (make_benchmark, case_clients) in cases.items():
                benchmarks = make_benchmarks(make_benchmark, case_clients, name, args)
                table.add_row(f"`r.{name}`, {case}", benchmarks)
            benchmarks = {
                library: measure.make_sync_benchmark(
                    partial(run_pipeline, client, name, args), operations_per_call=PIPELINE_SIZE
                )
                for library, client in clients.items()
            }
            table.add_row(f"`r.{name}`, pipelines of {PIPELINE_SIZE}", benchmarks)
        for client in async_clients.values():
            runner.run(client.aclose())
