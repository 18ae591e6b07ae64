"""Benchmark scripts, functions, WATCH, raw and admin commands, and telemetry, on real Redis."""

import asyncio
import itertools
from functools import partial

import glide
import glide_sync
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

import keyrail
from benchmarks import measure
from benchmarks.peers import POLICY, Peers
from harness.servers import create_real_server
from keyrail.integrations.otel import Telemetry

COUNTER_KEY, SET_KEY = "bench:counter", "bench:set"
SOURCE = "return redis.call('INCRBY', KEYS[1], ARGV[1])"
LIBRARY = f"#!lua name=bench\nredis.register_function('add', function(KEYS, ARGV) {SOURCE} end)"
SCRIPT, FUNCTION = keyrail.Script(SOURCE, int), keyrail.Function("add", int)


def build_simple_calls(clients, glide_module):
    """Return each library's call for each case. `clients` may be blocking or asyncio clients."""
    permit = keyrail.permit(SCRIPT, FUNCTION, "SMEMBERS", reason="benchmark", ttl=600)
    keyrail_client = clients["keyrail"].with_permit(permit)
    redis_py_client, glide_client = clients["redis-py"], clients["glide"]
    cases = {
        "EVALSHA": (
            partial(keyrail_client.evalsha, SCRIPT, [COUNTER_KEY], [1]),
            partial(redis_py_client.register_script(SOURCE), [COUNTER_KEY], [1]),
            partial(glide_client.invoke_script, glide_module.Script(SOURCE), [COUNTER_KEY], ["1"]),
        ),
        "FCALL": (
            partial(keyrail_client.fcall, FUNCTION, [COUNTER_KEY], [1]),
            partial(redis_py_client.fcall, "add", 1, COUNTER_KEY, 1),
            partial(glide_client.fcall, "add", [COUNTER_KEY], ["1"]),
        ),
        "raw SMEMBERS of 10,000": (
            partial(keyrail_client.raw, "SMEMBERS", SET_KEY),
            partial(redis_py_client.smembers, SET_KEY),
            partial(glide_client.smembers, SET_KEY),
        ),
        # glide is omitted because it returns INFO as unparsed text.
        "INFO as a mapping": (keyrail_client.admin.info, redis_py_client.info),
    }
    names = ("keyrail", "redis-py", "glide")
    return {case: dict(zip(names, calls, strict=False)) for case, calls in cases.items()}


def build_sync_watch_calls(clients):
    """Return calls that read and then write under WATCH, without conflicts.

    glide is omitted because it cannot share a client that uses WATCH.
    """
    keyrail_client, redis_py_client = clients["keyrail"], clients["redis-py"]

    def run_transaction(pipeline):
        value = pipeline.get(COUNTER_KEY)
        pipeline.multi()
        pipeline.set(COUNTER_KEY, value)

    return {
        "keyrail": partial(
            keyrail_client.watch,
            COUNTER_KEY,
            lambda transaction: transaction.set(COUNTER_KEY, keyrail_client.get(COUNTER_KEY)),
        ),
        "redis-py": partial(redis_py_client.transaction, run_transaction, COUNTER_KEY),
    }


def build_async_watch_calls(clients):
    keyrail_client, redis_py_client = clients["keyrail"], clients["redis-py"]
    keys = itertools.cycle([f"bench:watched:{n}" for n in range(10_000)])

    async def run_keyrail_transaction(key, transaction):
        transaction.set(key, await keyrail_client.get(key) or "0")

    async def run_redis_py_transaction(key, pipeline):
        value = await pipeline.get(key)
        pipeline.multi()
        pipeline.set(key, value or "0")

    return {
        "keyrail": lambda: keyrail_client.watch(
            key := next(keys), partial(run_keyrail_transaction, key)
        ),
        "redis-py": lambda: redis_py_client.transaction(
            partial(run_redis_py_transaction, key := next(keys)), key
        ),
    }


def run_suite():
    with create_real_server() as server, asyncio.Runner() as runner, Peers(server, runner) as peers:
        peers.sync["redis-py"].function_load(LIBRARY)
        peers.sync["redis-py"].sadd(SET_KEY, *(f"member:{n}" for n in range(10_000)))
        table = measure.ComparisonTable()
        make_task_benchmark = partial(measure.make_async_benchmark, runner)

        def add_row(case, calls, make_benchmark):
            table.add_row(case, {peer: make_benchmark(call) for peer, call in calls.items()})

        for case, calls in build_simple_calls(peers.sync, glide_sync).items():
            add_row(f"{case}, one blocking caller", calls, measure.make_sync_benchmark)
        async_calls = build_simple_calls(peers.aio, glide)
        for case in ("EVALSHA", "FCALL"):
            add_row(f"{case}, asyncio, 64 tasks", async_calls[case], make_task_benchmark)
        add_row(
            "WATCH, GET, SET, one blocking caller",
            build_sync_watch_calls(peers.sync),
            measure.make_sync_benchmark,
        )
        add_row(
            "WATCH, GET, SET, asyncio, 64 tasks",
            build_async_watch_calls(peers.aio),
            make_task_benchmark,
        )

        telemetry = Telemetry(TracerProvider(), MeterProvider([InMemoryMetricReader()]))
        with keyrail.connect(server.url, policy=POLICY, observer=telemetry) as observed_client:
            table.add_row(
                "GET, one blocking caller, telemetry off",
                peers.make_sync_benchmarks("get", (COUNTER_KEY,)),
                {
                    "keyrail with the OpenTelemetry SDK": measure.make_sync_benchmark(
                        partial(observed_client.get, COUNTER_KEY)
                    )
                },
            )
