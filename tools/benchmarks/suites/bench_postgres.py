"""Benchmark `keyrail serve` on PostgreSQL against pgbench and against durable Valkey.

`python -m benchmarks.suites.bench_postgres PART...` runs only the named parts: pgbench, valkey,
takeover or large_data.
"""

import csv
import re
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable

from harness import postgres, programs, servers
from harness.differential import SocketClient, pack_command

ROUND_COUNT = 3
KEY_COUNT = 100_000
VALUE = "x" * 100
_SET_RANDOM_INDEX = f"\\set n random(0, {KEY_COUNT - 1})\n"
_KEY_EXPRESSION = "convert_to('key:' || :n, 'UTF8')"
UPSERT = (
    f"{_SET_RANDOM_INDEX}insert into plain values ({_KEY_EXPRESSION}, '{VALUE}') "
    "on conflict (key) do update set value = excluded.value;"
)
SELECT = f"{_SET_RANDOM_INDEX}select value from plain where key = {_KEY_EXPRESSION};"


def run_suite() -> None:
    for benchmark in (
        benchmark_pgbench,
        benchmark_valkey,
        benchmark_takeover,
        benchmark_large_data,
    ):
        benchmark()
        print()


def run_redis_benchmark(server: servers.ServerProcess, *options: object) -> dict[str, float]:
    executable = programs.find_executable(programs.REFERENCE_BUILD, "benchmark")
    command = [executable, "-p", server.port, "--csv"]
    command += ["-c", 50, "-r", KEY_COUNT, "-d", len(VALUE), *options]
    output = subprocess.check_output(list(map(str, command)), text=True)
    rows = csv.DictReader(output.splitlines())
    return {row["test"].partition(" ")[0]: float(row["rps"]) for row in rows}


def run_pgbench(cluster: postgres.PostgresCluster, script: str) -> float:
    options = ["-n", "-M", "prepared", "-c", "50", "-T", "2", "-f-"]
    command = [cluster.bin_directory / "pgbench", *options]
    output = subprocess.check_output([*command, cluster.url], input=script, text=True)
    return float(re.search(r"tps = ([\d.]+)", output)[1])


def _populate_keys(client: SocketClient, key_count: int) -> None:
    for start in range(0, key_count, 10_000):
        pairs = ((f"key:{n:012}", VALUE) for n in range(start, start + 10_000))
        client("MSET", *(argument for pair in pairs for argument in pair))


def benchmark_pgbench(build: str = postgres.BUILDS[0]) -> None:
    cases = {
        "SET": (UPSERT, "-t", "set", "-n", 90_000),
        "SET, -P 16": (UPSERT, "-t", "set", "-n", 240_000, "-P", 16),
        "GET": (SELECT, "-t", "get", "-n", 240_000),
    }
    print(f"| 50 clients, {build} | keyrail /s | pgbench /s | Ratio |\n|---|--:|--:|--:|")
    with (
        postgres.PostgresCluster(build) as cluster,
        postgres.create_gateway(cluster.url) as gateway,
    ):
        _populate_keys(postgres.connect_when_ready(gateway), KEY_COUNT)
        cluster.run_sql("create table plain (key bytea primary key, value bytea not null)")
        cluster.run_sql(
            f"insert into plain select {_KEY_EXPRESSION.replace(':n', 'n')}, '{VALUE}' "
            f"from generate_series(0, {KEY_COUNT - 1}) n"
        )
        cluster.run_sql("vacuum analyze", role="postgres")
        for name, (script, *options) in cases.items():
            rounds = [
                (*run_redis_benchmark(gateway, *options).values(), run_pgbench(cluster, script))
                for _ in range(ROUND_COUNT)
            ]
            print_comparison(name, *zip(*rounds, strict=True))


def benchmark_valkey(round_count: int = ROUND_COUNT) -> None:
    rates: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    durability_options = ("--appendonly", "yes", "--appendfsync", "always")
    with (
        postgres.PostgresCluster() as cluster,
        postgres.create_gateway(cluster.url) as gateway,
        servers.create_real_server(*durability_options, build="valkey-9.1") as valkey_server,
    ):
        postgres.connect_when_ready(gateway)
        for server_index, server in [*enumerate((gateway, valkey_server))] * round_count:
            for test, rate in run_redis_benchmark(server, "-n", 8000).items():
                rates[test][server_index].append(rate)
    print("| 50 clients | keyrail /s | Valkey 9.1, appendfsync always /s | Ratio |")
    print("|---|--:|--:|--:|")
    for test, rates_by_server in rates.items():
        print_comparison(test, *rates_by_server)


def print_comparison(name: str, keyrail_rates: list[float], peer_rates: list[float]) -> None:
    keyrail_rate, peer_rate = statistics.median(keyrail_rates), statistics.median(peer_rates)
    print(
        f"| {name} | {keyrail_rate:,.0f} | {peer_rate:,.0f} | {keyrail_rate / peer_rate:.2f}x |",
        flush=True,
    )


def _print_elapsed_time(name: str, operation: Callable[[], object]) -> None:
    start = time.perf_counter()
    operation()
    print(f"| {name} | {(time.perf_counter() - start) * 1000:,.1f} |", flush=True)


def benchmark_takeover() -> None:
    print("| A standby's first write after the owner's | ms |\n|---|--:|")
    with postgres.PostgresCluster() as cluster:
        for stop_signal in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
            schema = f"--schema={stop_signal.name.lower()}"
            with postgres.create_gateway(cluster.url, schema) as owner:
                _populate_keys(postgres.connect_when_ready(owner), KEY_COUNT)
                with postgres.create_gateway(cluster.url, schema) as standby:
                    postgres.send_command(standby, "PING")
                    owner.process.send_signal(stop_signal)
                    _print_elapsed_time(
                        stop_signal.name, lambda: postgres.connect_when_ready(standby)("INCR n")
                    )


def benchmark_large_data(key_count: int = 1_000_000) -> None:
    print("| Large data | ms |\n|---|--:|")
    with postgres.PostgresCluster() as cluster, postgres.create_gateway(cluster.url) as gateway:
        client = postgres.connect_when_ready(gateway)
        _print_elapsed_time(f"MSET {key_count:,} keys", lambda: _populate_keys(client, key_count))
        request = pack_command("RPUSH", "list", *range(key_count))
        _print_elapsed_time(
            f"RPUSH {key_count:,} items", lambda: (client.send_bytes(request), client.read())
        )
        gateway.process.terminate()
        gateway.process.wait()
        _print_elapsed_time(
            "Start with those keys", lambda: (gateway.start(), postgres.connect_when_ready(gateway))
        )
        client = postgres.connect_when_ready(gateway)
        rate = run_redis_benchmark(gateway, "-t", "get", "-n", 30_000, "-r", key_count)["GET"]
        print(f"| 1,000 GETs of unloaded keys, from 50 clients | {1e6 / rate:,.1f} |")
        _print_elapsed_time("Open that list", lambda: client("LLEN list"))
        _print_elapsed_time("Push onto it", lambda: client("RPUSH list x"))
        _print_elapsed_time("Rename it", lambda: client("RENAME list other"))
        _print_elapsed_time("Delete it", lambda: client("DEL other"))
        _print_elapsed_time("FLUSHALL", lambda: client("FLUSHALL"))


if __name__ == "__main__":
    for benchmark in sys.argv[1:]:
        globals()[f"benchmark_{benchmark}"]()
