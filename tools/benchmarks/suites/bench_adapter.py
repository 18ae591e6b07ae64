"""Benchmark the verbs against AINL's own Redis adapter, and the CLI from start to exit."""

import asyncio
import socket
import sys
import tempfile
from functools import partial
from pathlib import Path

from adapters.redis import RedisAdapter as AinlRedisAdapter

from benchmarks import measure, startup
from harness.servers import create_real_server
from keyrail.adapter import Adapter
from keyrail.adapter.ainl import RedisAdapter

LIMITS = {"allow_write": True, "allow_prefixes": ["bench:"]}
FIELDS = [f"field{n}" for n in range(100)]
STEPS = [{"verb": "set", "args": [f"bench:{n}", "x" * 100]} for n in range(20)]
CASES = {
    "set": ["set", ["bench:key", "x" * 100, 300]],
    "get": ["get", ["bench:key"]],
    "get of 100 kB": ["get", ["bench:large"]],
    "incr": ["incr", ["bench:counter", 2]],
    "hmget of 100 fields": ["hmget", ["bench:hash", FIELDS]],
    "transaction of 20": ["transaction", [STEPS]],
}
WORKFLOWS = {
    "2 steps": 'L1:\n  R redis.set "bench:key" "x" 300 ->s\n  R redis.get "bench:key" ->v\n  J v\n',
    "5,000 calls": (
        'L1:\n  R redis.delete "bench:loops" ->n\n  Set go true\n  While go ->L2 ->L3\n'
        'L2:\n  R redis.incr "bench:loops" ->n\n  X go lt n 5000\n  J n\n'
        "L3:\n  J n\n"
    ),
}


def build_commands(url, directory):
    """Return keyrail's command line and its peer's for each case."""
    keyrail = [sys.executable, "-m", "keyrail"]
    inline_script = f"import redis; print(redis.from_url({url!r}).get('bench:key'))"
    cases = {
        "`keyrail call get`": {
            "keyrail": [*keyrail, "call", "get", "bench:key", "--redis-url", url],
            "a redis-py one-liner": [sys.executable, "-c", inline_script],
        }
    }
    for size, source in WORKFLOWS.items():
        (path := Path(directory, f"{len(cases)}.ainl")).write_text(source)
        redis_args = ["--enable-adapter", "redis", "--redis-url", url, "--redis-allow-write"]
        run_args = ["run", path, *redis_args]
        ainl = Path(sys.executable).with_name("ainl")
        cases[f"`keyrail run`, {size}"] = {
            "keyrail": keyrail + run_args,
            "`ainl run`": [ainl, *run_args],
        }
    return cases


def benchmark_programs(url):
    with (
        startup.create_environment() as env,
        tempfile.TemporaryDirectory() as directory,
        socket.socket() as closed_port,
    ):
        # AINL's runner looks for a sandbox daemon. Point it at a port that refuses connections.
        closed_port.bind(("127.0.0.1", 0))
        host, port = map(str, closed_port.getsockname())
        for daemon in ("AINL_AVM", "AINL_SANDBOX"):
            env |= {f"{daemon}_HOST": host, f"{daemon}_PORT": port}
        env |= {"AINL_AVM_SOCKET": f"{directory}/none", "HOME": directory}
        startup.print_table(
            {
                case: {
                    name: partial(startup.time_process, command, env)
                    for name, command in commands.items()
                }
                for case, commands in build_commands(url, directory).items()
            }
        )


def run_suite():
    with (
        create_real_server() as server,
        asyncio.Runner() as runner,
        Adapter(server.url, **LIMITS) as adapter,
    ):
        adapter.call("set", ["bench:large", "x" * 100_000])
        for field in FIELDS:
            adapter.call("hset", ["bench:hash", field, "x" * 100])
        adapters = {
            "keyrail": RedisAdapter(adapter),
            "AINL": AinlRedisAdapter(url=server.url, **LIMITS),
        }
        runner.run(adapters["AINL"].call_async("ping", [], {}))
        table = measure.ComparisonTable()
        for case, args in CASES.items():
            calls = {
                name: partial(candidate.call, *args, {}) for name, candidate in adapters.items()
            }
            table.add_row(
                f"{case}, blocking",
                {name: measure.make_sync_benchmark(call) for name, call in calls.items()},
            )
            calls = {
                name: partial(candidate.call_async, *args, {})
                for name, candidate in adapters.items()
            }
            tasks = {
                name: measure.make_async_benchmark(runner, call) for name, call in calls.items()
            }
            table.add_row(f"{case}, 64 tasks", tasks)
        benchmark_programs(server.url)
