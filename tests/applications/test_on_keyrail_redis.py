"""Unmodified libraries with `keyrail.redis` in place of redis-py."""

import sys
from datetime import timedelta

import pytest
from rq import Queue, Retry, SimpleWorker, Worker
from rq.command import send_shutdown_command

import keyrail.redis
from harness import packages
from harness.calling import wait_until
from tests.applications.conftest import WORKLOADS

LAUNCHER = (sys.executable, "on_keyrail.py")


@pytest.fixture
def server_url(redis_url):
    return redis_url


@pytest.mark.timeout(300)
@pytest.mark.parametrize("is_embedded", [False, True], ids=["redis", "memory"])
def test_limits_flask_django_redis_and_channels_work(spawn, server_url, is_embedded):
    variables = {
        "PYTHONPATH": packages.install_redis_py_libraries(),
        "REDIS_URL": "memory://" if is_embedded else server_url,
    }
    assert spawn(*LAUNCHER, "library_checks", **variables).wait() == 0


def test_celery_runs_tasks_chords_retries_and_control_commands(spawn):
    options = ["--concurrency=2", "--task-events", "--without-mingle", "--hostname=one@test"]
    worker = spawn(*LAUNCHER, "celery", "--app=celery_tasks", "worker", *options)
    assert spawn(*LAUNCHER, "celery_producer").wait() == 0
    assert worker.poll() is None


def test_rq_worker_forks_schedules_and_shuts_down(spawn, server_url):
    with keyrail.redis.from_url(server_url) as connection:
        queue = Queue(connection=connection)
        square_jobs = [queue.enqueue("rq_jobs.square_number", n) for n in range(4)]
        sum_job = queue.enqueue("rq_jobs.sum_dependency_results", depends_on=square_jobs)
        scheduled_job = queue.enqueue_in(timedelta(seconds=1), "rq_jobs.square_number", 12)
        spawn(*LAUNCHER, "rq.cli", "worker", "--url", server_url, "--name=one", "--with-scheduler")
        wait_until(lambda: sum_job.is_finished and scheduled_job.is_finished, 60)
        assert (sum_job.return_value(), scheduled_job.return_value()) == (14, 144)
        # RQ stops a worker with a signal, which the worker can miss if it is about to block.
        wait_until(lambda: connection.info("clients")["blocked_clients"] == 1, 60)
        send_shutdown_command(connection, "one")
        wait_until(lambda: Worker.count(connection) == 0, 60)


def test_rq_runs_in_one_process_on_memory_with_a_namespace(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(WORKLOADS)
    monkeypatch.setattr(SimpleWorker, "_install_signal_handlers", lambda worker: None)
    url = f"memory://{tmp_path.name}"
    queue = Queue(connection=keyrail.redis.from_url(url, namespace="shop"))
    square_jobs = [queue.enqueue("rq_jobs.square_number", n) for n in range(4)]
    sum_job = queue.enqueue("rq_jobs.sum_dependency_results", depends_on=square_jobs)
    flaky_job = queue.enqueue("rq_jobs.fail_first_two_attempts", retry=Retry(max=5))
    SimpleWorker([queue], connection=queue.connection).work(burst=True)
    assert (sum_job.return_value(), flaky_job.return_value()) == (14, 3)
    assert {key.partition(b":")[0] for key in keyrail.redis.from_url(url).keys("*")} == {b"shop"}
