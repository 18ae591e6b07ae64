"""Compares `used_memory` with the actual allocations that tracemalloc reports."""

import gc
import json
import random
import tracemalloc

import pytest

from harness.differential import pack_command
from soak.datasets import DATASETS


def measure_growth(driver, client, commands):
    """Run `commands`, and return the increase in `used_memory` and the bytes allocated."""
    requests = [pack_command(*command) for command in commands]
    initial_used_size = driver.engine.memory_tracker.used_bytes
    tracemalloc.start()
    try:
        for request in requests:
            client.send_bytes(request)
            assert not client.received.startswith(b"-"), client.received
            client.received.clear()
        gc.collect()
        allocated_size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return driver.engine.memory_tracker.used_bytes - initial_used_size, allocated_size


@pytest.fixture
def client(engine_client):
    engine_client("CONFIG SET maxmemory 1gb slowlog-log-slower-than 1000000000")
    return engine_client


@pytest.mark.parametrize("name", DATASETS)
def test_used_memory_approximates_allocated_bytes(driver, client, name):
    create_commands = DATASETS[name]
    commands = []
    for number in range(100_000):
        commands += create_commands(number)
        if len(commands) >= 600:
            break
    used_size, allocated_size = measure_growth(driver, client, commands)
    assert 0.95 * allocated_size < used_size < 2.2 * allocated_size


@pytest.mark.parametrize("member_count", [1, 200])
@pytest.mark.parametrize(
    ("add", "sample", "remove"),
    [
        (lambda key, member: ("SADD", key, member), "SRANDMEMBER", "SREM"),
        (lambda key, member: ("HSET", key, member, 1), "HRANDFIELD", "HDEL"),
        (lambda key, member: ("ZADD", key, 1, member), "ZRANDMEMBER", "ZREM"),
    ],
    ids=["set", "hash", "zset"],
)
def test_member_index_does_not_retain_removed_member(
    driver, client, add, sample, remove, member_count
):
    large_member, commands = "x" * 200_000, []
    for key in range(10):
        for member in range(member_count):
            client(*add(key, member))
        commands += [add(key, large_member), (sample, key), (remove, key, large_member)]
    _, allocated_size = measure_growth(driver, client, commands)
    assert allocated_size < len(large_member)


def test_key_index_does_not_retain_deleted_key(driver, client):
    client("MSET", *range(400))
    client("SCAN 0")
    keys = [f"{number}" + "x" * 200_000 for number in range(10)]
    commands = [command for key in keys for command in [("SET", key, 1), ("DEL", key)]]
    assert measure_growth(driver, client, commands)[1] < 200_000


def test_tables_shrink_when_most_keys_are_deleted(driver, client):
    commands = [("SET", key, 1, "EX", 1000) for key in range(5000)]
    _, allocated_size = measure_growth(driver, client, [*commands, ("DEL", *range(10, 5000))])
    assert allocated_size < 60_000


def test_member_index_is_counted_in_used_memory(driver, client):
    client("SADD", "set", *range(1000))
    used_size, allocated_size = measure_growth(driver, client, [("SSCAN", "set", 0)])
    assert 8000 < used_size < 2.2 * allocated_size


def test_edited_document_size_equals_size_of_fresh_copy(client):
    rng = random.Random(0)
    values = [1, -2.5, None, False, "", 'a"\\,{[', "é😀", [], {}, [1, [True]], {"a": {"b": "[]"}}]
    client("JSON.SET", "edited", "$", '{"array": [], "object": {}}')
    for _ in range(500):
        text, path = json.dumps(rng.choice(values)), f"$.object.k{rng.randrange(4)}"
        edits = [
            ("JSON.SET", path, text),
            ("JSON.MERGE", path, text),
            ("JSON.DEL", path),
            ("JSON.DEL", "$..a"),
            ("JSON.CLEAR", "$.object..*"),
            ("JSON.STRAPPEND", path, '"é"'),
            ("JSON.ARRAPPEND", "$.array", text, text),
            ("JSON.ARRPOP", "$.array"),
            ("JSON.ARRTRIM", "$.array", 1, 2),
        ]
        name, *arguments = rng.choice(edits)
        client(name, "edited", *arguments)
        client("JSON.SET", "copied", "$", client("JSON.GET edited"))
        assert client("MEMORY USAGE edited") == client("MEMORY USAGE copied")
