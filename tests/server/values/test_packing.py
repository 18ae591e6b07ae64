"""Small collections are packed between commands, with no change in behaviour."""

import gc
import random
import sys

import pytest

from keyrail.server.values.packing import MAX_PACKED_CONTENT_BYTES, MAX_PACKED_MEMBERS

MEMBERS = [b"", b"\r\n\x00\xff", b"x" * MAX_PACKED_CONTENT_BYTES, *(b"m%d" % n for n in range(11))]
COLLECTIONS = {
    "hash": (lambda member: ("HSET", "k", member, "v"), "HDEL"),
    "set": (lambda member: ("SADD", "k", member), "SREM"),
    "zset": (lambda member: ("ZADD", "k", 1.5, member), "ZREM"),
}


@pytest.mark.parametrize(("add", "remove"), COLLECTIONS.values(), ids=COLLECTIONS)
def test_collection_is_packed_whenever_it_is_small(engine_client, add, remove):
    for member in range(3):
        engine_client(*add(member))
    packed_size = engine_client("MEMORY USAGE k")
    assert packed_size < 400
    engine_client(*add(0))
    engine_client(remove, "k", "missing")
    assert engine_client("MEMORY USAGE k") == packed_size
    for member in range(3, 200):
        engine_client(*add(member))
    engine_client(remove[0] + "SCAN", "k", 0)  # builds an index
    engine_client(remove, "k", *range(MAX_PACKED_MEMBERS + 1, 200))
    assert engine_client("MEMORY USAGE k") > 2 * packed_size
    engine_client(remove, "k", *range(3, 200))
    assert engine_client("MEMORY USAGE k") == packed_size
    engine_client("COPY k c")
    engine_client("RESTORE", "r", 0, engine_client("DUMP k"))
    assert engine_client("MEMORY USAGE c") == engine_client("MEMORY USAGE r") == packed_size


def test_replies_match_redis_while_collections_cross_the_packing_limits(differential):
    rng = random.Random(0)
    for step in range(120):
        members = rng.sample(MEMBERS, rng.randint(1, 4))
        score = rng.choice([-1.5, 0, 2, "inf"])
        if step % 20 < 12:
            differential("HSET", "h", *(part for member in members for part in (member, step)))
            differential("SADD", "s", *members)
            differential("ZADD", "z", *(part for member in members for part in (score, member)))
        else:
            for command_name, key in (("HDEL", "h"), ("SREM", "s"), ("ZREM", "z")):
                differential(command_name, key, *members)
            differential(rng.choice(["ZPOPMAX z", "ZPOPMIN z 2", "ZREMRANGEBYRANK z 1 1"]))
        differential("HMGET", "h", *MEMBERS)
        differential("SMISMEMBER", "s", *MEMBERS)
        differential("ZRANGE z 0 -1 WITHSCORES")
        differential("ZCOUNT", "z", 0, score)
        differential("ZRANK", "z", members[0])


@pytest.mark.parametrize(("add", "remove"), COLLECTIONS.values(), ids=COLLECTIONS)
@pytest.mark.parametrize(
    "commands",
    [["RPUSH other x"], ["SWAPDB 0 1", "SELECT 1", "RPUSH other x"]],
    ids=["same_database", "swapped_database"],
)
def test_write_to_another_collection_packs_previous_one(
    driver, engine_client, add, remove, commands
):
    engine_client(*add("member"))
    value = driver.engine.databases[0].data[b"k"]
    assert dict in map(type, gc.get_referents(value))
    for command in commands:
        engine_client(command)
    assert dict not in map(type, gc.get_referents(value))
    assert engine_client(remove, "k", "member") == 1


@pytest.mark.parametrize("move_command", ["MOVE k 1", "SWAPDB 0 1"])
def test_collection_that_grew_in_another_database_is_freed_on_deletion(
    driver, engine_client, move_command
):
    engine_client("SADD k member")
    value, unshared_value = driver.engine.databases[0].data[b"k"], object()
    engine_client(move_command)
    engine_client("SELECT 1")
    engine_client("SADD", "k", *range(100))
    assert engine_client("DEL k") == 1
    assert sys.getrefcount(value) == sys.getrefcount(unshared_value)
