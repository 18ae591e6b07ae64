"""Usage: `redis_py_worker.py JOB NAME`. Runs one redis-py job as the worker NAME."""

import os
import sys

import redis

client = redis.Redis.from_url(os.environ["REDIS_URL"], decode_responses=True)


def increment_counters(name):
    """Increment counters by read-modify-write, which loses updates unless locks and WATCH work."""

    def increment_watched_counter(pipeline):
        value = int(pipeline.get("watched") or 0)
        pipeline.multi()
        pipeline.set("watched", value + 1)

    client.rpush("ready", name)
    client.blpop("start")
    for _ in range(50):
        with client.lock("lock", timeout=60, sleep=0.001) as lock:
            value = int(client.get("locked") or 0)
            lock.extend(1)
            client.set("locked", value + 1)
        client.transaction(increment_watched_counter, "watched")


def consume_orders(name):
    while True:
        for _, entries in client.xreadgroup("billing", name, {"orders": ">"}, count=5, block=1000):
            for entry_id, fields in entries:
                client.pipeline().rpush("billed", fields["n"]).xack(
                    "orders", "billing", entry_id
                ).execute()


def read_orders_and_crash(name):
    client.xreadgroup("billing", name, {"orders": ">"}, count=3)
    os._exit(1)


{"count": increment_counters, "consume": consume_orders, "crash": read_orders_and_crash}[
    sys.argv[1]
](sys.argv[2])
