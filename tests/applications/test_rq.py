import sys
from datetime import timedelta

import redis
from rq import Queue, Retry, Worker
from rq.command import send_shutdown_command

from harness.calling import wait_until


def test_rq_runs_dependent_retried_and_scheduled_jobs_then_shuts_down(server_url, spawn):
    with redis.Redis.from_url(server_url) as connection:
        queue = Queue(connection=connection)
        square_jobs = [queue.enqueue("rq_jobs.square_number", n) for n in range(10)]
        sum_job = queue.enqueue("rq_jobs.sum_dependency_results", depends_on=square_jobs)
        scheduled_job = queue.enqueue_in(timedelta(seconds=1), "rq_jobs.square_number", 12)
        command = [sys.executable, "-m", "rq.cli", "worker", "--url", server_url]
        workers = [spawn(*command, "--name=one", "--with-scheduler"), spawn(*command, "--name=two")]
        wait_until(lambda: sum_job.is_finished and Worker.count(connection) == 2, 60)
        assert sum_job.return_value() == 285

        flaky_job = queue.enqueue("rq_jobs.fail_first_two_attempts", retry=Retry(max=5))
        failing_job = queue.enqueue("rq_jobs.raise_error")
        assert (
            "no such order" in failing_job.latest_result(timeout=60).exc_string
        )  # a blocking XREAD
        wait_until(
            lambda: flaky_job.is_finished and scheduled_job.is_finished and failing_job.is_failed,
            60,
        )
        assert (flaky_job.return_value(), scheduled_job.return_value()) == (3, 144)
        assert queue.failed_job_registry.get_job_ids() == [failing_job.id]
        assert queue.finished_job_registry.count == 13

        # RQ stops a worker with a signal, which the worker can miss if it is about to block.
        wait_until(lambda: connection.info("clients")["blocked_clients"] == 2, 60)
        for name in ("one", "two"):
            wait_until(lambda name=name: connection.pubsub_numsub(f"rq:pubsub:{name}")[0][1], 60)
            send_shutdown_command(connection, name)
        # Do not wait for exit: on any server, 1 worker in 40 waits a minute for its pub/sub thread.
        wait_until(lambda: Worker.count(connection) == 0, 60)
        wait_until(lambda: not connection.pubsub_channels("rq:pubsub:*"), 60)
        assert not any(worker.poll() for worker in workers)
