import sys

import redis
from redis.cache import CacheConfig

from harness.calling import wait_until

WORKER = (sys.executable, "redis_py_worker.py")


def test_locks_and_optimistic_transactions_lose_no_update(client, spawn):
    workers = [spawn(*WORKER, "count", name) for name in "abc"]
    wait_until(lambda: client.llen("ready") == 3, 60)
    client.rpush("start", *"abc")
    assert [worker.wait(60) for worker in workers] == [0, 0, 0]
    assert client.mget("locked", "watched", "lock") == ["150", "150", None]


def test_consumer_group_distributes_entries_and_reclaims_after_crash(client, spawn):
    client.xgroup_create("orders", "billing", "$", mkstream=True)
    for n in range(3):
        client.xadd("orders", {"n": n})
    assert spawn(*WORKER, "crash", "lost").wait(60) == 1
    for name in "ab":
        spawn(*WORKER, "consume", name)
    wait_until(lambda: len(client.xinfo_consumers("orders", "billing")) == 3, 60)
    for n in range(3, 200):
        client.xadd("orders", {"n": n}, maxlen=1000)
    wait_until(lambda: client.llen("billed") >= 197, 60)
    assert sorted(map(int, client.lrange("billed", 0, -1))) == list(range(3, 200))

    assert client.xpending("orders", "billing")["consumers"] == [{"name": "lost", "pending": 3}]
    _, claimed_entries, _ = client.xautoclaim("orders", "billing", "rescuer", 0)
    assert [fields["n"] for _, fields in claimed_entries] == ["0", "1", "2"]
    assert client.xack("orders", "billing", *(id for id, _ in claimed_entries)) == 3
    (group,) = client.xinfo_groups("orders")
    assert (group["pending"], group["lag"], group["entries-read"]) == (0, 0, 200)


def test_client_side_cache_serves_hits_and_receives_invalidations(server_url, client):
    def count_get_calls():
        return client.info("commandstats")["cmdstat_get"]["calls"]

    client.set("price", 1)
    with redis.Redis.from_url(server_url, protocol=3, cache_config=CacheConfig()) as caching_client:
        assert caching_client.get("price") == b"1"
        get_call_count = count_get_calls()
        assert [caching_client.get("price") for _ in range(20)] == [b"1"] * 20
        assert count_get_calls() == get_call_count

        client.set("price", 2)
        wait_until(lambda: caching_client.get("price") == b"2", 60)
        client.pexpire("price", 50)
        wait_until(lambda: caching_client.get("price") is None, 60)
        client.set("price", 3)
        wait_until(lambda: caching_client.get("price") == b"3", 60)
        client.flushall()
        wait_until(lambda: caching_client.get("price") is None, 60)
