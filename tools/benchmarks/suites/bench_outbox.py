"""Measure the outbox: from a SQL commit to a blocked BLPOP's reply, and its throughput."""

import contextlib
import random
import re
import statistics
import subprocess
import time

import psycopg

from harness import postgres
from harness.calling import wait_until
from harness.differential import SocketClient

SAMPLE_COUNT = 200
BACKLOG_COUNT = 100_000
PAYLOAD = "x" * 100
ENQUEUE = f"select redis.enqueue('RPUSH', 'jobs', '{PAYLOAD}');"
INSERT_JOB = f"insert into jobs (payload) values ('{PAYLOAD}');"


def run_suite() -> None:
    with postgres.PostgresCluster() as cluster:
        print("| Commit to BLPOP's reply | Median ms | p99 ms |\n|---|--:|--:|")
        benchmark_wake_up("Direct connection", cluster.url)
        with postgres.PgBouncer(cluster) as bouncer:
            benchmark_wake_up("Behind PgBouncer, by polling", bouncer.url)
        print("\n| One 100-byte job in each transaction | Transactions /s |\n|---|--:|")
        benchmark_throughput(cluster)


def benchmark_wake_up(name: str, url: str) -> None:
    """Time from before COMMIT is sent. The random gaps avoid a fixed phase with the polling."""
    rng, latencies = random.Random(0), []
    with (
        postgres.create_gateway(
            url, f"--schema={(schema := postgres.generate_schema_name())}"
        ) as gateway,
        contextlib.closing(postgres.connect_when_ready(gateway)) as worker,
        psycopg.connect(url, prepare_threshold=None) as connection,
    ):
        for _ in range(SAMPLE_COUNT):
            worker.send("BLPOP jobs 0")
            time.sleep(rng.uniform(0.02, 0.08))
            connection.execute(ENQUEUE.replace("redis.", f"{schema}."))
            started_at = time.perf_counter()
            connection.commit()
            assert worker.read() == [b"jobs", PAYLOAD.encode()]
            latencies.append((time.perf_counter() - started_at) * 1000)
    p99 = statistics.quantiles(latencies, n=100)[-1]
    print(f"| {name} | {statistics.median(latencies):.1f} | {p99:.1f} |", flush=True)


def benchmark_throughput(cluster: postgres.PostgresCluster) -> None:
    cluster.run_sql("create table jobs (id bigserial primary key, payload text not null)")
    started_at = time.perf_counter()
    count = _run_pgbench(cluster, INSERT_JOB)
    _print_rate("16 clients insert into a plain table", count, started_at)
    with postgres.create_gateway(cluster.url) as gateway:
        client = postgres.connect_when_ready(gateway)
        started_at = time.perf_counter()
        count = _run_pgbench(cluster, ENQUEUE)
        _wait_for_jobs(client, count)
        _print_rate("16 clients enqueue, until every job is in the list", count, started_at)

        client("DEL jobs")
        client("CLIENT PAUSE 600000 WRITE")
        cluster.run_sql(
            f"do $$ begin for n in 1..{BACKLOG_COUNT} loop set local synchronous_commit = off;"
            f"{ENQUEUE.replace('select', 'perform')} commit; end loop; end $$"
        )
        started_at = time.perf_counter()
        client("CLIENT UNPAUSE")
        _wait_for_jobs(client, BACKLOG_COUNT)
        _print_rate(
            f"The gateway applies a backlog of {BACKLOG_COUNT:,}", BACKLOG_COUNT, started_at
        )


def _run_pgbench(cluster: postgres.PostgresCluster, script: str) -> int:
    """Run `script` for 4 seconds, and return the number of transactions."""
    command = [cluster.bin_directory / "pgbench", "-n", "-Mprepared", "-c16", "-T4", "-f-"]
    output = subprocess.check_output([*command, cluster.url], input=script, text=True)
    return int(re.search(r"actually processed: (\d+)", output)[1])


def _wait_for_jobs(client: SocketClient, count: int) -> None:
    wait_until(lambda: client("LLEN jobs") >= count, postgres.TIMEOUT_SECONDS)


def _print_rate(name: str, count: int, started_at: float) -> None:
    print(f"| {name} | {count / (time.perf_counter() - started_at):,.0f} |", flush=True)
