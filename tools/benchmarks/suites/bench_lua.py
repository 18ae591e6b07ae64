"""Benchmark scripts: `memory://` against fakeredis, and `keyrail serve` against Valkey."""

import contextlib
import json

import fakeredis

import keyrail
from benchmarks import measure, redis_benchmark
from harness import servers
from harness.differential import SocketClient

JOB = {"name": "mail", "attempts": 3, "backoff": {"type": "fixed", "delay": 1000}, "tags": ["a"]}

# Maps each case to its script and to the arguments that follow the script's one key.
SCRIPTS = {
    "one call": ("return redis.call('get', KEYS[1])", []),
    "compare and set": (
        "if redis.call('get', KEYS[1]) == ARGV[1] then return 0 end "
        "redis.call('set', KEYS[1], ARGV[1], 'px', ARGV[2]) return 1",
        ["x" * 100, "60000"],
    ),
    "20 calls": ("for i = 1, 20 do redis.call('incrby', KEYS[1] .. ':n', i) end", []),
    "cjson, 100 B": ("return #cjson.encode(cjson.decode(ARGV[1]))", [json.dumps(JOB)]),
    "cjson, 10 kB": ("return #cjson.encode(cjson.decode(ARGV[1]))", [json.dumps([JOB] * 110)]),
}
# fakeredis has no cmsgpack.
MSGPACK_SCRIPT = (
    "return #cmsgpack.unpack(cmsgpack.pack({1.7e12, ARGV[1], {delay=1000, lifo=true}}))"
)


def run_suite() -> None:
    benchmark_in_process()
    print()
    benchmark_tcp()


def benchmark_in_process() -> None:
    table, fake_client = measure.ComparisonTable(), fakeredis.FakeRedis(decode_responses=True)
    with keyrail.connect("memory://bench-lua") as db:
        for name, (source, arguments) in SCRIPTS.items():
            script, sha = keyrail.Script(source), fake_client.script_load(source)
            calls = {
                measure.KEYRAIL: lambda script=script, args=arguments: db.evalsha(
                    script, ["key"], args
                ),
                "fakeredis": lambda sha=sha, args=arguments: fake_client.evalsha(
                    sha, 1, "key", *args
                ),
            }
            benchmarks = {
                library: measure.make_sync_benchmark(call) for library, call in calls.items()
            }
            table.add_row(f"memory:// EVALSHA, {name}", benchmarks)


def benchmark_tcp() -> None:
    with (
        servers.create_keyrail_server() as keyrail_server,
        servers.create_real_server(build="valkey-9.1") as valkey_server,
    ):
        table = redis_benchmark.ServerComparisonTable(keyrail_server, valkey_server, "Valkey 9.1")
        for name, (source, arguments) in {**SCRIPTS, "cmsgpack": (MSGPACK_SCRIPT, ["job"])}.items():
            for server in (keyrail_server, valkey_server):
                with contextlib.closing(SocketClient(server.port)) as client:
                    sha = client("SCRIPT", "LOAD", source).decode()
            request_count = 500 if sum(map(len, arguments)) > 1000 else 10_000
            table.add_rows(
                request_count, "EVALSHA", sha, "1", "key", *arguments, case=f"EVALSHA, {name}"
            )
