"""Test unmodified workers of five job queue libraries during failovers of a PostgreSQL store.

All workers of a test share one deployment and its injected faults. Each has its own database.
"""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from harness import packages, postgres, servers
from harness.calling import wait_until
from harness.differential import TaggedReply
from harness.postgres import get_info, send_command
from harness.proxies.fault_proxy import FaultProxy

WORKLOADS = Path(__file__).parent / "workloads" / "failover"
WORKER_ARGUMENTS = {
    "celery": "-m celery --app=celery_app worker --concurrency=2",
    "rq": "-m rq.cli worker --url {url}",
    "dramatiq": "-m dramatiq dramatiq_app --processes=1 --threads=2",
    "arq": "-m arq arq_app.RetrySettings",
    "arq-default": "-m arq arq_app.DefaultSettings",
    "bullmq": "bullmq_app.js worker",
}
OUTAGE_SECONDS = 1.5  # longer than any worker's poll interval


class Worker:
    """A worker process, and a producer process for its queue."""

    def __init__(self, name, url, directory, stack):
        self._directory = directory
        self._stack = stack
        self._job_ids = itertools.count()
        self.log = directory / "log"
        self._environment = os.environ | {"REDIS_URL": url, "PYTHONDONTWRITEBYTECODE": "1"}
        library = name.partition("-")[0]
        interpreter, script = sys.executable, f"{library}_app.py"
        if library == "arq":
            self._environment["PYTHONPATH"] = packages.install_arq()
        elif library == "bullmq":
            self._environment["NODE_PATH"] = packages.install_bullmq()
            interpreter, script = "node", "bullmq_app.js"
        directory.mkdir()
        self.process = self._spawn(interpreter, *WORKER_ARGUMENTS[name].format(url=url).split())
        self._producer = self._spawn(interpreter, script, stdout=subprocess.PIPE)

    def enqueue_job(self, *, hold=False):
        """Enqueue a job and return its path. If `hold` is true, it blocks until `release_job`."""
        path = self._directory / str(next(self._job_ids))
        if hold:
            path.with_suffix(".hold").touch()
        print(path, file=self._producer.stdin, flush=True)
        assert self._producer.stdout.readline() == "enqueued\n", self._format_log()
        return path

    def release_job(self, path):
        path.with_suffix(".hold").unlink()

    def wait_for_job(self, path, state):
        def has_state():
            assert self.process.poll() is None, self._format_log()
            assert time.monotonic() < deadline, f"job not {state}: {self._format_log()}"
            return path.with_suffix(f".{state}").exists()

        deadline = time.monotonic() + 90
        wait_until(has_state, 100)

    def _format_log(self):
        return f"{self._directory.name}\n{self.log.read_text()[-5000:]}"

    def _spawn(self, *command, stdout=None):
        with self.log.open("a") as log:
            process = subprocess.Popen(
                command,
                cwd=WORKLOADS,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=stdout or log,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self._stack.enter_context(process)
        self._stack.callback(kill_process_group, process)
        return process


def kill_process_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class PostgresDeployment:
    """Two gateways behind a load balancer. Each fault method returns once an owner serves."""

    def __init__(self, stack):
        self._cluster = stack.enter_context(postgres.PostgresCluster(fsync="off"))
        self.gateways = [
            stack.enter_context(postgres.create_gateway(self._cluster.url)) for _ in range(2)
        ]
        wait_until(lambda: all(map(get_info, self.gateways)), 60)
        self.balancer = stack.enter_context(FaultProxy(self._wait_for_owner().port))

    def terminate_owner(self):
        self._replace_owner(signal.SIGTERM)

    def kill_owner(self):
        self._replace_owner(signal.SIGKILL)

    def restart_postgresql(self):
        with self.simulate_outage():
            time.sleep(OUTAGE_SECONDS)

    @contextlib.contextmanager
    def simulate_outage(self):
        self._cluster.stop()
        wait_until(lambda: self._find_owner() is None, 60)
        yield
        self._cluster.start()
        self.balancer.upstream_port = self._wait_for_owner().port

    def _replace_owner(self, stop_signal):
        """Replace the owner. Clients connect to the standby before takeover and get its errors."""
        owner = self._wait_for_owner()
        [standby] = [gateway for gateway in self.gateways if gateway is not owner]
        self.balancer.upstream_port = standby.port
        owner.process.send_signal(stop_signal)
        owner.process.wait()
        assert self._wait_for_owner() is standby
        owner.start()
        # A gateway exits if PostgreSQL is down during its start.
        wait_until(lambda: get_info(owner), 60)

    def _find_owner(self):
        pong = TaggedReply("+", b"PONG")
        return next(
            (gateway for gateway in self.gateways if send_command(gateway, "PING") == pong), None
        )

    def _wait_for_owner(self):
        return wait_until(self._find_owner, 60)


class RedisDeployment:
    """Real Redis with an append-only file, for comparison."""

    def __init__(self, stack):
        options = ["--appendonly", "yes", "--appendfsync", "always"]
        self._server = stack.enter_context(servers.create_real_server(*options))
        self.balancer = stack.enter_context(FaultProxy(self._server.port))

    @contextlib.contextmanager
    def simulate_outage(self):
        self._server.process.terminate()
        self._server.process.wait()
        yield
        self._server.start()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_workers(stack, tmp_path):
    database_indexes = itertools.count()

    def start_workers(deployment, names):
        url = deployment.balancer.url
        return [
            Worker(name, f"{url}/{index}", tmp_path / f"{name}-{index}", stack)
            for name, index in zip(names, database_indexes, strict=False)
        ]

    return start_workers


def assert_workers_run_new_jobs(workers):
    for worker, job in [(worker, worker.enqueue_job()) for worker in workers]:
        worker.wait_for_job(job, "done")


def assert_workers_survive(inject_fault, idle_workers, busy_workers):
    """Assert that the workers keep processing jobs after a fault.

    A busy worker has one job in progress during the fault, and a backlog of short jobs.
    """
    long_jobs = {worker: worker.enqueue_job(hold=True) for worker in busy_workers}
    for worker, job in long_jobs.items():
        worker.wait_for_job(job, "started")
    for _ in range(20):
        for worker in busy_workers:
            worker.enqueue_job()
    inject_fault()
    for worker, job in long_jobs.items():
        worker.release_job(job)
        worker.wait_for_job(job, "done")
    assert_workers_run_new_jobs([*idle_workers, *busy_workers])


ALL_LIBRARIES = ["celery", "rq", "dramatiq", "arq", "bullmq"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("idle", "busy", "faults"),
    [
        pytest.param(
            ["celery", "rq"], ["bullmq"], ["terminate_owner", "restart_postgresql"], id="quick"
        ),
        pytest.param(
            ALL_LIBRARIES,
            ALL_LIBRARIES,
            ["terminate_owner", "kill_owner", "restart_postgresql"],
            id="full",
            marks=pytest.mark.lanes,
        ),
    ],
)
def test_workers_survive_failovers_and_run_new_jobs(stack, start_workers, idle, busy, faults):
    deployment = PostgresDeployment(stack)
    idle_workers, busy_workers = start_workers(deployment, idle), start_workers(deployment, busy)
    assert_workers_run_new_jobs([*idle_workers, *busy_workers])
    for fault in faults:
        assert_workers_survive(getattr(deployment, fault), idle_workers, busy_workers)
    for gateway in deployment.gateways:
        assert "Traceback" not in gateway.log_file.read_text()


@pytest.mark.lanes
@pytest.mark.parametrize("deployment_class", [RedisDeployment, PostgresDeployment])
def test_workers_without_retry_exit_during_outage_on_keyrail_and_real_redis(
    stack, start_workers, deployment_class
):
    """RQ retries only while it waits for a job. arq does not by default, and never after WATCH."""
    deployment = deployment_class(stack)
    workers = start_workers(deployment, ["rq", "arq-default", "arq"])
    rq, default_arq, arq_with_retry = workers
    assert_workers_run_new_jobs(workers)
    job = rq.enqueue_job(hold=True)
    rq.wait_for_job(job, "started")
    watch_sent_event, outage_started_event = threading.Event(), threading.Event()

    def delay_command_after_watch(data):
        if b"ZSCORE" in data:
            watch_sent_event.set()
            outage_started_event.wait(60)
        return data

    deployment.balancer.on_request = delay_command_after_watch
    arq_with_retry.enqueue_job()
    assert watch_sent_event.wait(60)
    with deployment.simulate_outage():
        outage_started_event.set()
        rq.release_job(job)
        rq.process.wait(60)
        default_arq.process.wait(60)
    arq_with_retry.process.wait(60)  # its shutdown retries until the outage ends
    for worker in workers:
        assert re.search("ConnectionError|BusyLoadingError", worker.log.read_text())
