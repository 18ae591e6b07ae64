"""`--max-data` applies the eviction policy to the stored rows."""

from harness.differential import TaggedReply
from harness.postgres import connect_when_ready, get_info, run_pipeline

OK = TaggedReply("+", b"OK")
VALUE = "x" * 1000
MAX_BYTES = 100 << 10


def get_stored_keys(run_sql):
    return {key for (key,) in run_sql("select key from redis.keys")}


def test_least_recently_used_keys_are_evicted_even_if_they_are_unloaded(start_gateway, run_sql):
    gateway = start_gateway(
        "--max-data=100kb", "--max-memory=20kb", "--max-memory-policy=allkeys-lru"
    )
    client = connect_when_ready(gateway)
    client("RPUSH", "old list", *[VALUE] * 30)
    client("SET", "read often", VALUE)
    for start in range(0, 300, 30):
        run_pipeline(client, [("SET", index, VALUE) for index in range(start, start + 30)])
        assert client("STRLEN", "read often") == 1000
    stored_keys, fields = get_stored_keys(run_sql), get_info(gateway)
    assert 85 < len(stored_keys) < 100
    assert stored_keys == {"read often", *map(str, range(301 - len(stored_keys), 300))}
    assert run_sql("select count(*) from redis.stored_elements") == [(0,)]
    assert fields["maxmemory_policy"] == "allkeys-lru"
    assert int(fields["evicted_keys"]) == 302 - len(stored_keys)
    assert int(fields["keyrail_used_data"]) <= int(fields["keyrail_max_data"]) == MAX_BYTES


def test_noeviction_refuses_writes_until_data_is_deleted(start_gateway, run_sql):
    client = connect_when_ready(start_gateway("--max-data=100kb"))
    replies = run_pipeline(client, [("SET", index, VALUE) for index in range(150)])
    assert 85 < (accepted_count := replies.count(OK)) < 100
    assert {reply.value[:3] for reply in replies[accepted_count:]} == {b"OOM"}
    assert len(get_stored_keys(run_sql)) == accepted_count
    assert run_pipeline(client, [("DEL", 0, 1), ("SET", "new", 1)]) == [2, OK]


def test_volatile_lru_evicts_only_keys_with_an_expiry(start_gateway, run_sql):
    client = connect_when_ready(start_gateway("--max-data=100kb", "--max-memory=1"))
    assert client("CONFIG SET maxmemory-policy volatile-lru") == OK
    client("MSET", "kept", VALUE, "expiring", VALUE)
    client("EXPIRE expiring 1000")
    run_pipeline(client, [("SET", index, VALUE, "EX", 1000) for index in range(200)])
    assert get_stored_keys(run_sql) & {"kept", "expiring", "0", "199"} == {"kept", "199"}


def test_new_owner_counts_the_stored_data_as_its_predecessor_did(start_gateway, run_sql):
    options = "--max-memory=16kb", "--max-memory-policy=allkeys-lru"
    gateway = start_gateway("--max-data=1mb", *options)
    client = connect_when_ready(gateway)
    client("HSET", "hash", *range(1000))
    client("RPUSH", "list", *range(500))
    run_pipeline(client, [("SET", index, VALUE) for index in range(100)])
    initial_bytes = get_info(gateway)["keyrail_used_data"]
    for command in ("HSET hash new 1", "LPUSH list x", "HDEL hash new", "LPOP list"):
        run_pipeline(client, [(command,), ("MGET", *range(30))])  # MGET unloads the collection
    assert get_info(gateway)["keyrail_used_data"] == initial_bytes
    gateway.process.terminate()
    gateway = start_gateway("--max-data=1mb", *options)
    connect_when_ready(gateway)
    assert get_info(gateway)["keyrail_used_data"] == initial_bytes
    gateway.process.terminate()
    key_count = connect_when_ready(start_gateway("--max-data=100kb", *options))("DBSIZE")
    assert 0 < len(get_stored_keys(run_sql)) == key_count < 100
