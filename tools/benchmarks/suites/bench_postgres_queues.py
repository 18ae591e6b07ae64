"""Benchmark large collections, reads beside writers, and a job queue on PostgreSQL.

`python -m benchmarks.suites.bench_postgres_queues PART...` runs only the named parts:
cold_commands, complete_loads, reads_beside_writers or job_queue.
"""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.suites.bench_postgres import (
    ROUND_COUNT,
    VALUE,
    print_comparison,
    run_pgbench,
    run_redis_benchmark,
)
from harness import postgres, programs, servers
from harness.differential import SocketClient, TaggedReply

JOB_COUNT = 30_000
BACKLOG_COUNT = 1_000_000
# Autovacuum would read all of the new rows during the measurement.
_BULK_LOAD_SETTINGS = {"wal_level": "minimal", "max_wal_senders": "0", "autovacuum": "off"}
_MEMBER = "convert_to('member:' || n, 'UTF8')"
_ITEM = f"'{VALUE}'::bytea"
# For each key: the commands that create it, and the ID, data and number of its row `n`.
_COLLECTIONS = {
    "list": (["RPUSH list x"], "int8send((1::bigint << 63) + n) || int4send(0)", _ITEM, "null"),
    "stream": (
        ["XGROUP CREATE stream group 0 MKSTREAM", "XSETID stream {0} ENTRIESADDED {0}"],
        "'\\x01'::bytea || int8send(n) || int8send(0)",
        f"int4send(1) || 'f'::bytea || int4send({len(VALUE)}) || {_ITEM}",
        "null",
    ),
    "hash": (["HSET hash x x"], _MEMBER, _ITEM, "null"),
    "zset": (["ZADD zset 0 x"], _MEMBER, "''", "n"),
}


def run_suite() -> None:
    for benchmark in (
        benchmark_cold_commands,
        benchmark_complete_loads,
        benchmark_reads_beside_writers,
        benchmark_job_queue,
    ):
        benchmark()
        print()


def _restart_gateway(gateway: servers.ServerProcess) -> SocketClient:
    gateway.process.terminate()
    gateway.process.wait()
    gateway.start()
    return postgres.connect_when_ready(gateway)


def _insert_collections(
    cluster: postgres.PostgresCluster, gateway: servers.ServerProcess, row_counts: dict[str, int]
) -> None:
    """Store collections of `row_counts` rows, by key, in a fraction of the time of commands.

    The index is built afterwards. Under `wal_level=minimal`, the TRUNCATE also avoids the WAL.
    """
    client = postgres.connect_when_ready(gateway)
    statements = [
        "set keyrail.writing = 'on'",
        "set maintenance_work_mem = '1GB'",
        "create temporary table group_rows as select e.* from redis.stored_elements e "
        "join redis.stored_keys using (value_id) where kind = 'stream'",
        "truncate redis.stored_elements",
        "alter table redis.stored_elements drop constraint stored_elements_pkey",
    ]
    for key, count in row_counts.items():
        commands, row_id, data, number = _COLLECTIONS[key]
        for command in commands:
            client(command.format(count))
        value_id = f"(select value_id from redis.stored_keys where handle = '{key}')"
        get_id = f"(select {row_id} from cast({{}} as bigint) n)".format
        statements += [
            "insert into redis.stored_elements (value_id, handle, data, number) "
            f"select {value_id}, {row_id}, {data}, {number} "
            f"from (select generate_series(1::bigint, {count}) n) numbers",
            f"update redis.stored_keys set element_count = {count}, size = {count * 200}, "
            f"low_id = {get_id(1)}, high_id = {get_id(count)}, "
            f"value = case kind when 'stream' then value else '' end where handle = '{key}'",
        ]
        if key == "stream":  # in index order, which the sort then only has to verify
            statements.append("insert into redis.stored_elements select * from group_rows")
    statements.append("alter table redis.stored_elements add primary key (value_id, handle)")
    cluster.run_sql(";".join(statements))
    cluster.run_sql("checkpoint", role="postgres")


@contextlib.contextmanager
def _serve_collections(
    row_counts: dict[str, int], **settings: str
) -> Iterator[tuple[postgres.PostgresCluster, servers.ServerProcess]]:
    """Yield a cluster with `settings`, and a new gateway with collections of `row_counts` rows."""
    with (
        postgres.PostgresCluster(max_wal_size="4GB", **settings) as cluster,
        postgres.create_gateway(cluster.url, "--max-memory=256mb") as gateway,
    ):
        _insert_collections(cluster, gateway, row_counts)
        _restart_gateway(gateway)
        yield cluster, gateway


def _time_command(client: SocketClient, command: str) -> float:
    """Return the milliseconds that `command` takes. It must return neither nil nor an error."""
    started_at = time.perf_counter()
    reply = client(command)
    elapsed_ms = (time.perf_counter() - started_at) * 1000
    assert reply is not None, command
    assert not (isinstance(reply, TaggedReply) and reply.marker == "-"), reply
    return elapsed_ms


def _read_peak_rss_mb(gateway: servers.ServerProcess) -> int:
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024


def benchmark_cold_commands(row_count: int = 10_000_000) -> None:
    commands = [
        *("LLEN list", "LPOP list", "RPOP list", "LPUSH list x", "RPUSH list x"),
        *("LRANGE list 0 99", "XADD stream * f v"),
        *("XREADGROUP GROUP group worker COUNT 10 STREAMS stream >", "XACK stream group 1"),
        *(f"XRANGE stream {row_count // 2} + COUNT 10", "HGET hash member:7", "HSET hash new 1"),
    ]
    print(
        f"| First command after a restart: a list and a stream of {row_count:,} items, a hash of "
        f"{BACKLOG_COUNT:,} | ms | Peak RSS, MB |\n|---|--:|--:|"
    )
    row_counts = {"list": row_count, "stream": row_count, "hash": BACKLOG_COUNT}
    with _serve_collections(row_counts, **_BULK_LOAD_SETTINGS) as (_, gateway):
        for command in commands:
            elapsed_ms = _time_command(_restart_gateway(gateway), command)
            print(f"| `{command}` | {elapsed_ms:.1f} | {_read_peak_rss_mb(gateway)} |", flush=True)


@contextlib.contextmanager
def _record_latencies(gateway: servers.ServerProcess, command: str) -> Iterator[list[float]]:
    """Yield a list of the milliseconds that `command` takes, which is repeated meanwhile."""
    client, latencies, is_done = postgres.connect_when_ready(gateway), [], threading.Event()

    def repeat_command() -> None:
        while not is_done.wait(0.005):
            latencies.append(_time_command(client, command))

    thread = threading.Thread(target=repeat_command)
    thread.start()
    try:
        yield latencies
    finally:
        is_done.set()
        thread.join()


def benchmark_complete_loads() -> None:
    commands = {
        "`ZRANK` in a sorted set of 500,000": "ZRANK zset member:7",
        f"`LPOS` through a list of {BACKLOG_COUNT:,}": "LPOS list missing COUNT 1",
        "`HSCAN` of a hash of 500,000": "HSCAN hash 0",
    }
    print(
        "| Cold values in turn, `--max-memory 256mb` | ms | Longest PING, ms | Longest INCR, ms "
        "| Peak RSS, MB |\n|---|--:|--:|--:|--:|"
    )
    row_counts = {"zset": 500_000, "list": BACKLOG_COUNT, "hash": 500_000}
    with _serve_collections(row_counts, **_BULK_LOAD_SETTINGS) as (_, gateway):
        client = postgres.connect_when_ready(gateway)
        for name, command in commands.items():
            with (
                _record_latencies(gateway, "PING") as ping_latencies,
                _record_latencies(gateway, "INCR n") as write_latencies,
            ):
                elapsed_ms = _time_command(client, command)
            print(
                f"| {name} | {elapsed_ms:,.0f} | {max(ping_latencies):,.0f} "
                f"| {max(write_latencies):,.0f} | {_read_peak_rss_mb(gateway)} |",
                flush=True,
            )


@contextlib.contextmanager
def _run_process(*command: object) -> Iterator[None]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def benchmark_reads_beside_writers() -> None:
    print("| GET, PostgreSQL 2 ms away | Beside 4 INCR clients /s | Alone /s | Ratio |")
    print("|---|--:|--:|--:|")
    port = servers.find_free_port()
    executable = programs.find_executable(programs.REFERENCE_BUILD, "benchmark")
    with postgres.PostgresCluster() as cluster, contextlib.ExitStack() as stack:
        command = [
            sys.executable,
            "-m",
            "benchmarks.latency_proxy",
            str(port),
            str(cluster.port),
            "0.002",
        ]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        stack.enter_context(servers.ServerProcess(command, port, environment))
        url = cluster.url.replace(str(cluster.port), str(port))
        gateway = stack.enter_context(postgres.create_gateway(url))
        postgres.connect_when_ready(gateway)("SET", "key", VALUE)
        writers = executable, "-h", servers.HOST, "-p", gateway.port, "-c", 4, "-l", "INCR", "n"
        for name, client_count in {"1 client": 1, "50 clients": 50}.items():
            options = "-c", client_count, "-n", 20_000, "GET", "key"
            shared_rates, solo_rates = [], []
            for _ in range(ROUND_COUNT):
                with _run_process(*writers):
                    shared_rates += run_redis_benchmark(gateway, *options).values()
                solo_rates += run_redis_benchmark(gateway, *options).values()
            print_comparison(name, shared_rates, solo_rates)


def benchmark_job_queue() -> None:
    steps = {
        "Enqueue": (("RPUSH", "list", VALUE), f"insert into jobs (payload) values ('{VALUE}');"),
        "Dequeue": (
            ("LPOP", "list"),
            "delete from jobs where id = (select id from jobs order by id limit 1 "
            "for update skip locked) returning payload;",
        ),
    }
    print(
        f"| 50 clients, a backlog of {BACKLOG_COUNT:,} jobs | keyrail /s | SKIP LOCKED table /s "
        "| Ratio |\n|---|--:|--:|--:|"
    )
    with _serve_collections({"list": BACKLOG_COUNT}) as (cluster, gateway):
        cluster.run_sql(
            "create table jobs (id bigserial primary key, payload bytea not null);"
            f"insert into jobs (payload) select {_ITEM} from generate_series(1, {BACKLOG_COUNT})"
        )
        cluster.run_sql("vacuum analyze", role="postgres")
        median_rates = []
        for name, (command, script) in steps.items():
            rounds = [
                (
                    *run_redis_benchmark(gateway, "-n", JOB_COUNT, *command).values(),
                    run_pgbench(cluster, script),
                )
                for _ in range(ROUND_COUNT)
            ]
            print_comparison(name, *(rates := list(zip(*rounds, strict=True))))
            median_rates.append(map(statistics.median, rates))
        job_rates = (
            [1 / (1 / first + 1 / second)] for first, second in zip(*median_rates, strict=True)
        )
        print_comparison("Both, for each job", *job_rates)


if __name__ == "__main__":
    for benchmark in sys.argv[1:]:
        globals()[f"benchmark_{benchmark}"]()
