"""The default limits allow realistic data sizes, and reject anything larger."""

import pytest

import keyrail

MIB = 1024 * 1024
ITEM_COUNT = 100_000


@pytest.fixture
def db(connect, real_redis, redis_py_client):
    return connect(real_redis.url, namespace="test")


def test_value_at_max_value_bytes_is_accepted_and_larger_is_rejected(db):
    value = "x" * MIB
    assert db.set("k", value)
    assert db.get("k") == value
    for write in (
        db.set,
        db.rpush,
        db.sadd,
        db.publish,
        lambda key, payload: db.xadd(key, {"f": payload}),
    ):
        with pytest.raises(keyrail.PolicyError, match="max_value_bytes"):
            write("other", value[1:] + "é")
    assert not db.exists("other")


@pytest.mark.parametrize(
    ("write", "max_offset"),
    [
        (lambda db, offset: db.setrange("k", offset, "é"), MIB - 2),
        (lambda db, offset: db.setbit("k", offset, 1), MIB * 8 - 1),
        (lambda db, offset: db.bitfield("k", ("SET", "u16", offset, 1)), MIB * 8 - 16),
        (lambda db, offset: db.bitfield("k", ("incrby", "i32", f"#{offset}", 1)), MIB // 4 - 1),
    ],
)
def test_offset_write_cannot_exceed_max_value_bytes(db, write, max_offset):
    write(db, max_offset)
    with pytest.raises(keyrail.PolicyError, match="max_value_bytes"):
        write(db, max_offset + 1)
    assert db.strlen("k") == MIB


def test_large_hash_round_trips(db):
    fields = {f"field:{index}": f"value:{index}" for index in range(ITEM_COUNT)}
    assert db.hset("k", mapping=fields) == ITEM_COUNT
    assert db.hgetall("k") == fields


def test_large_set_and_sorted_set_round_trip(db):
    scores = {f"member:{index}": float(index) for index in range(ITEM_COUNT)}
    assert (db.sadd("s", *scores), db.zadd("z", scores)) == (ITEM_COUNT, ITEM_COUNT)
    assert db.zrange_with_scores("z", 0, -1) == list(scores.items())
    assert set(db.spop_many("s", ITEM_COUNT)) == scores.keys()


async def test_scan_iterators_read_collections_over_max_reply_bytes(real_redis, redis_py_client):
    scores = {f"member:{index}": float(index) for index in range(ITEM_COUNT)}
    policy = keyrail.Policy(max_reply_bytes=100_000)
    with keyrail.connect(real_redis.url, policy=policy, timeout=10) as db:
        db.sadd("s", *scores)
        db.zadd("z", scores)
        db.hset("h", mapping=scores)
        assert set(db.sscan_iter("s")) == scores.keys()
        assert dict(db.zscan_iter("z")) == scores
        with pytest.raises(keyrail.ReplyTooLarge):
            db.hgetall("h")
    async with keyrail.connect_async(real_redis.url, policy=policy, timeout=10) as db:
        assert {field: float(value) async for field, value in db.hscan_iter("h")} == scores


def test_long_list_round_trips(db):
    items = [f"item:{index}" for index in range(20_000)]
    assert db.rpush("k", *items) == len(items)
    assert db.lrange("k", 0, -1) == items


def test_stream_with_maxlen_keeps_newest_entries_across_batches(real_redis, redis_py_client):
    with keyrail.connect(real_redis.url, timeout=10) as db:
        for start in range(0, 20_000, 500):
            with db.batch() as batch:
                ids = [
                    batch.xadd("k", {"n": index}, maxlen=1000)
                    for index in range(start, start + 500)
                ]
            assert db.xlen("k") == min(1000, start + 500)
        entries = db.xrange("k")
    assert [int(entry.fields["n"]) for entry in entries] == list(range(19_000, 20_000))
    assert [entry.id for entry in entries[500:]] == [
        pending_result.result() for pending_result in ids
    ]
