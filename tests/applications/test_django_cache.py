import sys
from decimal import Decimal

import pytest
from django.core.cache.backends.redis import RedisCache

from harness.calling import wait_until


@pytest.fixture
def cache(server_url):
    return RedisCache(server_url, {})


def test_django_redis_backend_stores_expires_and_clears_values(cache, client):
    order = {"total": Decimal("9.99"), "lines": [("tea", 2)], "note": b"\xff\x00"}
    cache.set("order", order, 600)
    cache.set_many({"a": 1, "b": None}, timeout=None)
    assert cache.get_many(["order", "a", "b", "c"]) == {"order": order, "a": 1, "b": None}
    assert not cache.add("a", 2)
    assert cache.get_or_set("c", lambda: "made") == "made"
    assert cache.incr_version("c") == 2
    assert (cache.get("c"), cache.get("c", version=2)) == (None, "made")

    assert cache.touch("order", None)
    assert client.ttl(":1:order") == -1
    assert cache.touch("order", 1)
    wait_until(lambda: not cache.has_key("order"), 60)
    cache.delete_many(["a", "missing"])
    with pytest.raises(ValueError, match="not found"):
        cache.incr("a")
    cache.clear()
    assert client.dbsize() == 0


def test_processes_share_counters_and_elect_one_leader(cache, spawn):
    cache.set_many({"visits": 0, "leaders": 0})
    workers = [spawn(sys.executable, "django_counter.py") for _ in range(3)]
    assert [worker.wait(60) for worker in workers] == [0, 0, 0]
    assert cache.get_many(["visits", "leaders"]) == {"visits": 600, "leaders": 1}
    assert cache.get("leader") in [worker.pid for worker in workers]
