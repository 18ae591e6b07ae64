import sys

import pytest
from celery import Celery, chord

from harness.calling import wait_until


def test_celery_runs_tasks_chords_retries_and_control_commands(server_url, client, spawn):
    with Celery(broker=server_url, backend=server_url, set_as_current=False) as app:
        task = app.signature
        prequeued_result = task("add", (1, 2)).apply_async(priority=6)
        revoked_result = task("add", (0, 0)).apply_async(countdown=3600)
        options = ["--concurrency=2", "--task-events", "--without-mingle", "--hostname=one@test"]
        spawn(sys.executable, "-m", "celery", "--app=celery_tasks", "worker", *options)
        assert prequeued_result.get(timeout=60) == 3

        sums = chord([task("add", (n, n)) for n in range(30)], task("total"), app=app)
        assert sums.delay().get(timeout=60) == 870
        assert (task("add", (1, 1)) | task("add", (5,))).delay().get(timeout=60) == 7
        assert task("flaky").delay().get(timeout=60) == 2
        with pytest.raises(ValueError, match="no such order"):
            task("fail").delay().get(timeout=60)

        assert app.control.ping(timeout=60, limit=1) == [{"one@test": {"ok": "pong"}}]
        revoked_result.revoke()
        wait_until(lambda: revoked_result.state == "REVOKED", 60)
        wait_until(lambda: client.hlen("unacked") <= 1, 60)  # only the revoked task remains
        assert client.llen("celery") == 0
        assert client.ttl(f"celery-task-meta-{prequeued_result.id}") > 0
