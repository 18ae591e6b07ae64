"""Benchmark `keyrail serve` against Valkey and Redis's modules, and `memory://`."""

import asyncio
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial

import fakeredis

import keyrail
from benchmarks import measure, redis_benchmark
from harness import packages, servers
from harness.differential import SocketClient, pack_command
from harness.modules import create_module_server

VALKEY = "valkey-9.1"
MILLION = 1_000_000
VALUE = "x" * 100


def run_suite() -> None:
    for benchmark in (
        benchmark_unpipelined,
        benchmark_pipelined,
        benchmark_restricted_user,
        benchmark_modules,
        benchmark_in_process,
        benchmark_compiled_peer,
        benchmark_mass_expiry,
        benchmark_memory_per_key,
    ):
        benchmark()
        print()


def benchmark_unpipelined() -> None:
    with (
        servers.create_keyrail_server() as keyrail_server,
        servers.create_real_server(build=VALKEY) as peer_server,
    ):
        table = redis_benchmark.ServerComparisonTable(keyrail_server, peer_server, "Valkey 9.1")
        table.add_rows(15_000)
        table.add_rows(15_000, "-r", "100000", "-t", "zadd", case="ZADD, random members")


def benchmark_pipelined() -> None:
    with (
        servers.create_keyrail_server() as keyrail_server,
        servers.create_real_server(build=VALKEY) as peer_server,
    ):
        redis_benchmark.ServerComparisonTable(
            keyrail_server, peer_server, "Valkey 9.1", "-P", "16"
        ).add_rows(300_000, "-t", "set,get")


def benchmark_restricted_user() -> None:
    """Compare a user whose commands and keys are checked with the unrestricted default user."""
    with (
        servers.create_keyrail_server() as restricted_server,
        servers.create_keyrail_server() as unrestricted_server,
    ):
        with contextlib.closing(SocketClient(restricted_server.port)) as client:
            client("ACL SETUSER default resetkeys ~key:* -@dangerous +config|get")
        redis_benchmark.ServerComparisonTable(
            restricted_server, unrestricted_server, "keyrail without ACL rules", "-P", "16"
        ).add_rows(300_000, "-t", "set,get")


def benchmark_modules() -> None:
    person = {"id": 42, "name": "Ann Example", "active": True, "score": 4.5, "tags": ["a", "b"]}
    people = json.dumps({"people": [{**person, "id": id} for id in range(200)]})
    item = "item:__rand_int__"
    cases = {
        "JSON.SET, 80 B": (30_000, "JSON.SET", "small", "$", json.dumps(person)),
        "JSON.GET, 80 B": (30_000, "JSON.GET", "small"),
        "JSON.SET, 15 kB": (1600, "JSON.SET", "large", "$", people),
        "JSON.GET, 15 kB": (1600, "JSON.GET", "large"),
        "JSON.GET, one member": (30_000, "JSON.GET", "large", "$.people[7].name"),
        "JSON.GET, a filter over 200": (1600, "JSON.GET", "large", "$.people[?(@.id>197)].name"),
        "JSON.NUMINCRBY": (30_000, "JSON.NUMINCRBY", "large", "$.people[7].score", "1"),
        "BF.ADD": (30_000, "BF.ADD", "filter", item),
        "BF.EXISTS": (30_000, "BF.EXISTS", "filter", item),
        "BF.MEXISTS, 20 items": (8000, "BF.MEXISTS", "filter", *[item] * 20),
    }
    with servers.create_keyrail_server() as keyrail_server, create_module_server() as peer_server:
        for server in (keyrail_server, peer_server):
            with contextlib.closing(SocketClient(server.port)) as client:
                client("BF.RESERVE filter 0.01 1000000")
        table = redis_benchmark.ServerComparisonTable(
            keyrail_server, peer_server, "Redis 7.4 with modules", "-P", "16"
        )
        for case, (count, *command) in cases.items():
            table.add_rows(count, "-r", "1000000", *command, case=case)


def benchmark_in_process() -> None:
    keys, large_value = [f"key{n}" for n in range(100)], "x" * 100_000
    cases: dict[str, Callable[..., object]] = {
        "SET": lambda db: db.set("text", VALUE),
        "GET": lambda db: db.get("text"),
        "INCR": lambda db: db.incr("count"),
        "HGETALL, 20 fields": lambda db: db.hgetall("hash20"),
        "RPUSH then LPOP": lambda db: (db.rpush("list", VALUE), db.lpop("list")),
        "SET, 100 kB": lambda db: db.set("page", large_value),
        "GET, 100 kB": lambda db: db.get("page"),
        "MGET, 100 keys": lambda db: db.mget(keys),
        "HGETALL, 1,000 fields": lambda db: db.hgetall("hash1000"),
        "LRANGE, 1,000 items": lambda db: db.lrange("long", 0, -1),
        "XRANGE, 100 entries": lambda db: db.xrange("stream", count=100),
    }
    table, fakeredis_options = (
        measure.ComparisonTable(),
        {"server": fakeredis.FakeServer(), "decode_responses": True},
    )
    with keyrail.connect("memory://bench") as keyrail_client, asyncio.Runner() as runner:
        clients = {
            measure.KEYRAIL: keyrail_client,
            "fakeredis": fakeredis.FakeRedis(**fakeredis_options),
        }
        for client in clients.values():
            _populate_database(client, keys)
        for name, case in cases.items():
            calls = {
                library: measure.make_sync_benchmark(partial(case, db))
                for library, db in clients.items()
            }
            table.add_row(f"memory:// {name}", calls)
        async_clients = {
            measure.KEYRAIL: keyrail.connect_async("memory://bench"),
            "fakeredis": fakeredis.FakeAsyncRedis(**fakeredis_options),
        }
        for name, task_count in itertools.product(("GET", "HGETALL, 20 fields"), (1, 64)):
            calls = {
                library: measure.make_async_benchmark(runner, partial(cases[name], db), task_count)
                for library, db in async_clients.items()
            }
            callers = "one task" if task_count == 1 else f"{task_count} tasks"
            table.add_row(f"memory:// {name}, asyncio, {callers}", calls)
        for client in async_clients.values():
            runner.run(client.aclose())


def benchmark_compiled_peer() -> None:
    """Compare with burner-redis, which is written in Rust and has only an asyncio API."""
    sys.path.append(packages.install_burner_redis())
    from burner_redis import BurnerRedis

    table = measure.ComparisonTable()
    with asyncio.Runner() as runner:
        keyrail_client = keyrail.connect_async("memory://bench")
        clients = {measure.KEYRAIL: keyrail_client, "burner-redis": BurnerRedis()}
        for name, arguments in (("set", ("text", VALUE)), ("get", ("text",))):
            calls = {
                library: measure.make_async_benchmark(
                    runner, partial(getattr(db, name), *arguments), task_count=1
                )
                for library, db in clients.items()
            }
            table.add_row(f"memory:// {name.upper()}, asyncio, one task", calls)
        runner.run(keyrail_client.aclose())


def _populate_database(db: keyrail.Client | fakeredis.FakeRedis, keys: list[str]) -> None:
    for size in (20, 1000):
        db.hset(f"hash{size}", mapping={f"field{n}": VALUE for n in range(size)})
    db.rpush("long", *[VALUE] * 1000)
    for key in keys:
        db.set(key, VALUE)
        db.xadd("stream", {"key": key, "value": VALUE})


def _send_without_replies(client: SocketClient, requests: Iterable[bytes]) -> None:
    client.send("CLIENT REPLY OFF")
    requests = iter(requests)
    while chunk := b"".join(itertools.islice(requests, 10_000)):
        client.send_bytes(chunk)
    client("CLIENT REPLY ON")


def benchmark_mass_expiry() -> None:
    with servers.create_keyrail_server() as server:
        client = SocketClient(server.port)
        expires_at_ms = int(time.time() * 1000) + 30_000
        _send_without_replies(
            client, (pack_command("SET", n, "x", "PXAT", expires_at_ms) for n in range(MILLION))
        )
        if client("DBSIZE") != MILLION or time.time() > expires_at_ms / 1000:
            raise RuntimeError("the TTL elapsed before all benchmark keys were written")
        time.sleep(expires_at_ms / 1000 - time.time())
        latencies = []
        while len(latencies) % 50 or client("DBSIZE"):
            start = time.perf_counter()
            client("PING")
            latencies.append((time.perf_counter() - start) * 1000)
    elapsed_seconds = time.time() - expires_at_ms / 1000
    print(
        f"{MILLION:,} keys expiring together were gone in {elapsed_seconds:.1f} s. "
        f"PING meanwhile: p99 {statistics.quantiles(latencies, n=100)[98]:.2f} ms, "
        f"worst {max(latencies):.1f} ms."
    )


def _get_resident_bytes(server: servers.ServerProcess) -> int:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)])) * 1024


def benchmark_memory_per_key(key_count: int = 300_000) -> None:
    cases = {
        "100 B string": ("SET", VALUE),
        "100 B string with a TTL": ("SET", VALUE, "EX", 3600),
        "hash of 3 short fields": ("HSET", "name", "Ann", "city", "Oslo", "plan", "basic"),
        "set of 3 short members": ("SADD", "red", "green", "blue"),
        "sorted set of 3 short members": ("ZADD", 1, "red", 2, "green", 3, "blue"),
    }
    print("| Resident bytes per key | keyrail | Valkey 9.1 |\n|---|--:|--:|")
    for name, (command_name, *arguments) in cases.items():
        sizes = []
        for server in (servers.create_keyrail_server(), servers.create_real_server(build=VALKEY)):
            with server:
                client = SocketClient(server.port)
                client("PING")
                initial_resident_bytes = _get_resident_bytes(server)
                _send_without_replies(
                    client,
                    (
                        pack_command(command_name, f"key:{n:012}", *arguments)
                        for n in range(key_count)
                    ),
                )
                sizes.append((_get_resident_bytes(server) - initial_resident_bytes) // key_count)
        print(f"| {name} | {sizes[0]} | {sizes[1]} |", flush=True)
