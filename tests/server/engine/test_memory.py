from unittest.mock import Mock

from keyrail.server.engine.memory import MemoryTracker
from keyrail.server.frontends import heap

VALUE = "x" * 10_000


def set_large_values(client, names, *options):
    return [client("SET", name, VALUE, *options) for name in names]


def test_noeviction_rejects_writes_and_keeps_all_keys(engine_client):
    engine_client("CONFIG SET maxmemory 100k")
    replies = [reply.value[:3] for reply in set_large_values(engine_client, range(20))]
    assert replies == [b"OK"] * 10 + [b"OOM"] * 10
    assert engine_client("STRLEN 0") == len(VALUE)
    assert [engine_client(command).marker for command in ("MULTI", "SET a 1", "EXEC")] == [
        "+",
        "-",
        "-",
    ]
    engine_client("DEL 0 1")
    assert engine_client("SET a 1").value == b"OK"


def test_allkeys_lru_evicts_least_recently_used_keys(engine_client):
    set_large_values(engine_client, "abcde")
    engine_client("CONFIG SET maxmemory 55k maxmemory-policy allkeys-lru")
    engine_client("GET a")
    set_large_values(engine_client, "fg")
    assert sorted(engine_client("KEYS *")) == [b"a", b"d", b"e", b"f", b"g"]


def test_no_touch_read_does_not_update_lru_order(engine_client):
    set_large_values(engine_client, "abcde")
    engine_client("CONFIG SET maxmemory 55k maxmemory-policy allkeys-lru")
    for command in ("CLIENT NO-TOUCH ON", "GET a", "TOUCH b", "RESET", "GET c"):
        engine_client(command)
    set_large_values(engine_client, "fg")
    assert sorted(engine_client("KEYS *")) == [b"b", b"c", b"e", b"f", b"g"]


def test_volatile_lru_keeps_keys_without_ttl(engine_client):
    engine_client("CONFIG SET maxmemory 35k maxmemory-policy volatile-lru")
    set_large_values(engine_client, "a")
    set_large_values(engine_client, "bc", "EX", 100)
    set_large_values(engine_client, "def")
    assert sorted(engine_client("KEYS *")) == [b"a", b"d", b"e", b"f"]
    assert engine_client("SET g 1").value.startswith(b"OOM")


def test_tracked_memory_matches_full_recount(driver, engine_client):
    engine_client("CONFIG SET maxmemory 1gb")
    set_large_values(engine_client, "abc", "EX", 10)
    for command in (
        "APPEND a x",
        "PERSIST b",
        "RENAME b d",
        "COPY d e DB 1",
        "SWAPDB 0 1",
        "FLUSHDB",
    ):
        engine_client(command)
        assert driver.engine.memory_tracker.used_bytes == MemoryTracker(driver.engine).used_bytes
    driver.advance_clock(11)
    assert driver.engine.memory_tracker.used_bytes == MemoryTracker(driver.engine).used_bytes


def test_hash_fields_with_same_deadline_all_expire(driver, engine_client):
    for key in range(20):
        engine_client("HSET", key, "f", "v")
        engine_client("HPEXPIRE", key, 2, "FIELDS", 1, "f")
    driver.advance_clock(0.004)
    assert not driver.engine.databases[0].data


def test_active_expiry_runs_in_batches(driver, engine_client):
    for key in range(2000):
        engine_client("SET", key, "v", "EX", 10)
    driver.offset += 11 * 10**9
    driver.engine.run_timers()
    assert 1000 < len(driver.engine.databases[0].data) < 2000
    driver.run_timers()
    assert not driver.engine.databases[0].data


def test_tracking_table_size_is_limited_by_maxmemory(driver, engine_client):
    engine_client("CONFIG SET maxmemory 320000")
    engine_client("HELLO 3")
    engine_client("CLIENT TRACKING ON")
    engine_client("EXISTS", *range(10_101))
    assert engine_client.read().value == [b"invalidate", [b"0"]]
    assert len(driver.engine.invalidation_tracker.client_ids_by_key) == 10_100


def test_heap_is_trimmed_only_when_rss_exceeds_data_size(driver, engine_client, monkeypatch):
    engine_client("CONFIG SET maxmemory 64mb")
    malloc_trim, read_rss, loop = Mock(), Mock(return_value=1 << 20), Mock()
    monkeypatch.setattr(heap, "_load_malloc_trim", lambda: malloc_trim)
    monkeypatch.setattr(heap, "read_rss", read_rss)
    trimmer = heap.HeapTrimmer(driver.engine, loop)
    engine_client("SET", "key", "x" * (10 << 20))
    read_rss.return_value += 10 << 20
    trimmer.check_heap()
    assert malloc_trim.call_count == 0
    engine_client("DEL key")
    for _ in range(2):
        trimmer.check_heap()
        assert malloc_trim.call_count == 1
    assert loop.call_later.call_count == 3
