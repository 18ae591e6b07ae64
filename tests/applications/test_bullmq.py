import json
import subprocess

from harness import packages


def test_bullmq_runs_prioritized_delayed_retried_and_scheduled_jobs(client, spawn):
    node_modules = packages.install_bullmq()
    workers = [spawn("node", "bullmq_worker.js", NODE_PATH=node_modules) for _ in range(2)]
    producer = spawn("node", "bullmq_producer.js", stdout=subprocess.PIPE, NODE_PATH=node_modules)
    output, _ = producer.communicate(timeout=90)
    assert producer.returncode == 0
    assert json.loads(output) == {
        "deduplicated": True,
        "heldWhilePaused": 51,
        "squares": [n * n for n in range(50)],
        "progress": 50,
        "logs": ["halfway"],
        "flow": 30,
        "delayed": 144,
        "retried": 2,
        "failed": "no such order",
        "counts": {"completed": 62, "failed": 1, "active": 0, "waiting": 0, "delayed": 0},
    }
    assert [worker.poll() for worker in workers] == [None, None]
    assert client.keys("bull:orders:[0-9]*") == []
