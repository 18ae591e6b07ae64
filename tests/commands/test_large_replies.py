"""The fast paths for large replies return the same results as the general parser."""

import pytest

import keyrail

ITEMS = [f"é{index}" for index in range(20_000)]


def test_large_text_reply_does_not_affect_adjacent_bytes_replies(db):
    bytes_key = keyrail.typed("list", bytes)
    db.rpush("list", *ITEMS)
    db.hset("hash", mapping=dict.fromkeys(ITEMS, "é"))
    assert db.hgetall("hash") == dict.fromkeys(ITEMS, "é")
    with db.batch() as batch:
        pending_results = [
            batch.lrange("list", 0, -1),
            batch.lindex(bytes_key, 0),
            batch.lrange("list", 0, -1),
        ]
    assert [pending_result.result() for pending_result in pending_results] == [
        ITEMS,
        "é0".encode(),
        ITEMS,
    ]
    assert db.lrange(bytes_key, 0, -1) == [item.encode() for item in ITEMS]


@pytest.mark.parametrize("url", ["redis"], indirect=True)
def test_non_utf8_item_fails_only_its_own_reply(db):
    db.rpush("list", *ITEMS, b"\xff", *ITEMS)
    with db.batch() as batch:
        range_result, next_result = batch.lrange("list", 0, -1), batch.lindex("list", 1)
    with pytest.raises(keyrail.DecodeError, match="not UTF-8") as caught:
        range_result.result()
    assert (caught.value.outcome, next_result.result()) == ("ran", "é1")


def test_large_and_small_collection_replies_parse_identically(db):
    scores = {f"*2\r\n${index}\r\né": index / 4 for index in range(3000)}
    bytes_key, ranked_pairs = keyrail.typed("zset", bytes), list(scores.items())
    db.zadd("zset", scores)
    db.hset("hash", mapping=scores)
    with db.batch() as batch:
        for member in scores:
            batch.xadd("stream", {member: 7})
    assert db.zrange_with_scores("zset", 0, -1) == ranked_pairs
    assert db.zrange_with_scores(bytes_key, 0, -1) == [
        (name.encode(), index) for name, index in ranked_pairs
    ]
    assert db.hgetall(keyrail.typed("hash", float)) == scores
    assert [entry.fields for entry in db.xrange("stream")] == [{name: "7"} for name in scores]
