"""Active expiry scales with the write rate, and runs before any OOM error or eviction."""

import random

import pytest

from harness.differential import pack_command
from harness.engines import EngineDriver, FakeStore
from keyrail.server.engine.deadlines import DeadlineQueue

EXPIRING_WRITES = {
    "string": lambda name: pack_command("SET", name, "v", "PX", 100),
    "renamed": lambda name: (
        pack_command("SET", "new", "v", "PX", 100) + pack_command("RENAME", "new", name)
    ),
    "field": lambda name: pack_command("HSETEX", "hash", "PX", 100, "FIELDS", 1, name, "v"),
    "hash": lambda name: pack_command("HSETEX", name, "PX", 100, "FIELDS", 1, "field", "v"),
    "script": lambda name: pack_command(
        "EVAL", "redis.call('SET', KEYS[1], 1, 'PX', 100)", 1, name
    ),
}


class ManualClockDriver(EngineDriver):
    """An engine driver whose clock advances only through `offset`, and whose timer never runs."""

    def __init__(self, store=None):
        super().__init__(store=store)
        start = self.engine.clock()
        self.engine.clock = lambda: start + self.offset


def count_items(driver):
    values = driver.engine.databases[0].data.values()
    return sum(1 if isinstance(value, bytes) else len(value) for value in values)


@pytest.mark.parametrize("store_class", [lambda: None, FakeStore], ids=["memory", "store"])
@pytest.mark.parametrize("write", EXPIRING_WRITES)
def test_writes_remove_expired_data_without_timer(write, store_class):
    driver = ManualClockDriver(store_class())
    client = driver.connect()
    for batch in range(6):
        client.send_bytes(
            b"".join(EXPIRING_WRITES[write](f"{batch}:{index}") for index in range(400))
        )
        assert count_items(driver) == 400
        driver.offset += 101_000_000


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru", "volatile-lru"])
@pytest.mark.parametrize("write", ["string", "field", "hash"])
def test_expired_data_is_removed_before_oom_error_or_eviction(write, policy):
    driver = ManualClockDriver()
    client = driver.connect()
    client("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", policy)
    client("SET permanent v")
    client("SET long-lived v EX 1000")
    client.send_bytes(b"".join(EXPIRING_WRITES[write](index) for index in range(2000)))
    client.received.clear()
    client("CONFIG", "SET", "maxmemory", driver.engine.memory_tracker.used_bytes)
    driver.offset += 101_000_000
    assert {client("SET", f"new:{index}", "x" * 1000).value for index in range(200)} == {b"OK"}
    assert client("EXISTS permanent long-lived") == 2
    assert driver.engine.stats.evicted_keys == 0


def test_deadline_queue_matches_reference_model():
    generator, deadlines, expected = random.Random(0), DeadlineQueue(lambda deadline: None), {}
    for now in range(5000):
        item, action = generator.randrange(300), generator.random()
        if action < 0.7:
            expected[item] = now // 50 * 50 + generator.choice([60, generator.randrange(200)])
            deadlines.set(item, expected[item])
        elif action < 0.9:
            assert deadlines.discard(item) == (expected.pop(item, None) is not None)
        else:
            expired_deadlines = sorted(deadline for deadline in expected.values() if deadline < now)
            assert [
                expected.pop(item) for item in deadlines.pop_expired_items(now, 5)
            ] == expired_deadlines[:5]
            deadlines.shrink_tables()
        assert deadlines.deadline_by_item == expected
        assert deadlines.get_next_check_time() == (min(expected.values()) + 1 if expected else None)
