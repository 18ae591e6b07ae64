"""Crash gateways and PostgreSQL while SQL transactions enqueue jobs and a worker consumes them.

The application's own table records which transactions committed, so the expected contents are
exact. The lists are far larger than `--max-memory`, so a gateway only ever holds parts of them.
"""

import contextlib
import itertools
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import postgres
from harness.calling import wait_until
from harness.differential import SocketClient, TaggedReply
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, wait_for_owner

PRODUCER_COUNT = 3
INITIAL_JOBS = [b"initial:%d" % number for number in range(20_000)]


class OutboxWorkload:
    def __init__(self, cluster, gateways):
        self.cluster, self.gateways = cluster, gateways
        self.commit_count = 0
        self.received_jobs = []
        self.stopped = threading.Event()

    def run_producer(self, producer):
        rng, numbers = random.Random(producer), itertools.count()
        while not self.stopped.wait(0.05):
            with (
                contextlib.suppress(psycopg.OperationalError),
                contextlib.closing(psycopg.connect(self.cluster.url)) as connection,
            ):
                while not self.stopped.wait(0.002):
                    self.run_transaction(connection, producer, next(numbers), rng)

    def run_transaction(self, connection, producer, number, rng):
        job = f"{producer}:{number}"
        connection.execute("insert into orders values (%s, %s)", (producer, number))
        connection.execute("select redis.enqueue('RPUSH', 'log', %s)", [f"{job}:begin"])
        if rng.random() < 0.02:  # later transactions overtake this one
            self.stopped.wait(0.2)
        connection.execute(
            "select redis.enqueue('RPUSH', 'jobs', %s), redis.enqueue('INCR', 'total'), "
            "redis.enqueue('INCR', 'log'), redis.enqueue('RPUSH', 'log', %s)",  # INCR log fails
            [job, f"{job}:end"],
        )
        if rng.random() < 0.1:
            connection.rollback()
        else:
            connection.commit()
            self.commit_count += 1

    def run_worker(self):
        for gateway in itertools.cycle(self.gateways):
            if self.stopped.wait(0.02):
                return
            with (
                contextlib.suppress(OSError, EOFError),
                contextlib.closing(SocketClient(gateway.port)) as client,
            ):
                client.socket.settimeout(2)
                while not self.stopped.wait(0.001):
                    job = client("BLMOVE jobs done LEFT RIGHT 0.5")
                    if isinstance(job, TaggedReply):
                        break
                    self.received_jobs.append(job)

    def wait_for_progress(self, count):
        commit_count, job_count = self.commit_count + count, len(self.received_jobs) + count
        wait_until(
            lambda: self.commit_count > commit_count and len(self.received_jobs) > job_count,
            TIMEOUT_SECONDS,
        )

    def inject_fault(self, target):
        owner = wait_for_owner(self.gateways)
        if target == "suspended gateway":
            owner.process.send_signal(signal.SIGSTOP)
            wait_for_owner([gateway for gateway in self.gateways if gateway is not owner])
            owner.process.send_signal(signal.SIGCONT)
        else:
            postgres.crash_and_restart(self.cluster, owner, target)

    def verify(self):
        run_sql = self.cluster.run_sql
        wait_until(lambda: not run_sql("select 1 from redis.outbox_pending"), TIMEOUT_SECONDS)
        client = connect_when_ready(owner := wait_for_owner(self.gateways))
        loaded_count = int(postgres.get_info(owner)["keyrail_loaded_elements"])
        assert 0 < loaded_count < len(INITIAL_JOBS), "the lists were not partly loaded"
        committed_jobs = [b"%d:%d" % row for row in run_sql("select * from orders order by 1, 2")]
        all_jobs = client("LRANGE done 0 -1") + client("LRANGE jobs 0 -1")
        assert all_jobs[: len(INITIAL_JOBS)] == INITIAL_JOBS
        jobs = all_jobs[len(INITIAL_JOBS) :]
        assert sorted(jobs, key=lambda job: job.partition(b":")[0]) == committed_jobs, (
            "a job was lost, duplicated, reordered or run after a rollback"
        )
        assert client("LRANGE log 0 -1") == [
            b"initial",
            *(job + suffix for job in jobs for suffix in (b":begin", b":end")),
        ], "a transaction was split or interleaved"
        assert int(client("GET total")) == len(jobs)
        assert run_sql("select count(*) from redis.outbox_failures") == [(len(jobs),)]
        remaining_jobs = iter(client("LRANGE done 0 -1"))
        assert all(job in remaining_jobs for job in self.received_jobs), (
            "the worker received a job twice, out of order or before its commit"
        )


def run_crash_rounds(build, targets):
    rng = random.Random(str(targets))
    with postgres.PostgresCluster(build) as cluster, contextlib.ExitStack() as stack:
        gateways = [
            stack.enter_context(postgres.create_gateway(cluster.url, "--max-memory=64kb"))
            for _ in range(2)
        ]
        client = connect_when_ready(wait_for_owner(gateways))
        client("RPUSH", "jobs", *INITIAL_JOBS)
        client("RPUSH log initial")
        cluster.run_sql("create table orders (producer integer, number integer)")
        workload = OutboxWorkload(cluster, gateways)
        with ThreadPoolExecutor() as threads:
            futures = [threads.submit(workload.run_worker)]
            futures += [threads.submit(workload.run_producer, n) for n in range(PRODUCER_COUNT)]
            try:
                for target in targets:
                    workload.wait_for_progress(rng.randrange(20, 100))
                    wait_until(lambda: all(map(postgres.get_info, gateways)), TIMEOUT_SECONDS)
                    workload.inject_fault(target)
                workload.wait_for_progress(20)
            finally:
                workload.stopped.set()
        for future in futures:
            future.result()
        workload.verify()
        for gateway in gateways:
            assert "Traceback" not in gateway.log_file.read_text()


def test_outbox_applies_each_transaction_once_through_a_crash():
    run_crash_rounds(postgres.BUILDS[0], ["both"])


@pytest.mark.lanes
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(5))
def test_outbox_applies_each_transaction_once_through_ten_crashes(seed):
    targets = ["gateway"] * 4 + ["postgresql"] * 3 + ["both"] * 2 + ["suspended gateway"]
    run_crash_rounds(postgres.BUILDS[seed % 2], random.Random(seed).sample(targets, 10))
