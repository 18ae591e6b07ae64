import random

import pytest

from harness.differential import normalize_to_types
from harness.sequences import compare_sequences

PLACEHOLDER_VALUES = {
    "key": ["z", "z", "z", "y", "y", "missing", "text"],
    "source": ["z", "y", "z", "y", "set", "missing", "text"],
    "target": ["z", "y", "out"],
    "member": [*"abcdef", "''"],
    "score": [0, 1, 2, 2, 3, -1, 1.5, 0.1, "1e300", "inf", "-inf", "nan", "x"],
    "bound": [0, 1, 2, 3, "(1", "(2", "-inf", "+inf", "(inf", "(-inf", "(", "1e999", "nan", "x"],
    "name": ["-", "+", "[a", "(a", "[c", "(c", "[e", "(ee", "[", "(", "c", "+x"],
    "index": [0, 0, 1, 2, 5, 99, -1, -1, -2, -99, "x"],
    "count": [0, 1, 2, 3, 99, -1, "x"],
    "flag": ["", "", "NX", "XX", "GT", "lt", "CH", "INCR"],
    "scores": ["", "WITHSCORES"],
    "limit": ["", "", "LIMIT 1 2", "LIMIT 0 -1", "LIMIT 2 -1", "LIMIT -1 1", "LIMIT 0 0", "LIMIT"],
    "rev": ["", "REV"],
    "end": ["MIN", "max", "LEFT"],
    "weights": ["", "", "WEIGHTS 2 0.1", "WEIGHTS 1 inf", "WEIGHTS 1", "WEIGHTS 1 x"],
    "aggregate": ["", "AGGREGATE MIN", "AGGREGATE max", "AGGREGATE SUM", "AGGREGATE", "LIMIT 1"],
    "keys": [2, 2, 2, 2, 1, 0, 3],
}
SETUP = """
    SET text x
    SADD set a c x
    ZADD z 1 a 2 b 2 c 3 d inf e
    ZADD y -inf a 0.2 c 5 f
"""
CHECKS = "\n".join(f"ZRANGE {key} 0 -1 WITHSCORES" for key in ("z", "y", "out"))


def test_sorted_set_member_and_pop_commands_match_redis(connect_differential):
    templates = """
        ZADD {key} {flag} {flag} {score} {member}
        ZADD {key} {flag} {score} {member} {score} {member}
        ZADD {key} {score} {member} {flag}
        ZINCRBY {key} {score} {member}
        ZREM {key} {member} {member}
        ZCARD {key}
        ZSCORE {key} {member}
        ZMSCORE {key} {member} {member}
        ZRANK {key} {member}
        ZREVRANK {key} {member} WITHSCORE
        ZRANK {key} {member} {scores} {rev}
        ZPOPMIN {key}
        ZPOPMAX {key} {count} {rev}
        ZMPOP {keys} {key} {key} {end}
        ZMPOP 2 {key} {key} {end} COUNT {count}
        ?ZRANDMEMBER {key}
        ?ZRANDMEMBER {key} {index} {scores}
        ZSCAN {key} 0 MATCH [a-c] COUNT {count}
        EVAL "return redis.call('BZPOPMAX', KEYS[1], KEYS[2], 0)" 2 {key} {key}
        EVAL "return redis.call('BZMPOP', 0, 1, KEYS[1], 'MIN', 'COUNT', 2)" 1 {key}
    """
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP, checks=CHECKS
    )


def test_rank_and_score_ranges_match_redis(connect_differential):
    templates = """
        ZADD {key} {score} {member} {score} {member}
        ZRANGE {key} {index} {index} {rev} {scores} {limit}
        ZRANGE {key} {bound} {bound} BYSCORE {rev} {scores} {limit}
        ZREVRANGE {key} {index} {index} {scores} {rev}
        ZRANGEBYSCORE {key} {bound} {bound} {limit} {scores}
        ZREVRANGEBYSCORE {key} {bound} {bound} {scores} {limit}
        ZRANGESTORE {target} {key} {index} {index} {rev} {scores}
        ZRANGESTORE {target} {key} {bound} {bound} BYSCORE {rev} {limit}
        ZCOUNT {key} {bound} {bound}
        ZREMRANGEBYRANK {key} {index} {index}
        ZREMRANGEBYSCORE {key} {bound} {bound}
    """
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP, checks=CHECKS
    )


@pytest.mark.parametrize("scores", ["0 0 0 0 0", "1 2 2 3 4"], ids=["equal", "increasing"])
def test_lexicographical_ranges_match_redis(connect_differential, scores):
    templates = """
        ZRANGE {key} {name} {name} BYLEX {rev} {limit} {scores}
        ZRANGEBYLEX {key} {name} {name} {limit}
        ZREVRANGEBYLEX {key} {name} {name} {limit}
        ZRANGESTORE y {key} {name} {name} BYLEX {rev} {limit}
        ZLEXCOUNT {key} {name} {name}
        ZREMRANGEBYLEX y {name} {name}
    """
    setup = "SET text x\nZADD z {} a {} b {} c {} e {} ee".format(*scores.split())
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup=setup, checks=CHECKS, examples=10
    )


def test_zunion_zinter_and_zdiff_match_redis(connect_differential):
    templates = """
        ZADD {key} {score} {member} {score} {member}
        ZUNION {keys} {source} {source} {weights} {aggregate} {scores}
        ZINTER {keys} {source} {source} {weights} {aggregate} {scores}
        ZINTER 3 {source} {source} {source} WITHSCORES
        ZDIFF {keys} {source} {source} {scores} {aggregate}
        ZUNIONSTORE {target} {keys} {source} {source} {weights} {aggregate}
        ZINTERSTORE {target} {keys} {source} {source} {weights} {aggregate} {scores}
        ZDIFFSTORE {target} {keys} {source} {source}
        ZINTERCARD {keys} {source} {source} {aggregate}
        ZINTERCARD 2 {source} {source} LIMIT {count}
        EXPIRE {target} 1000
        PERSIST {target}
    """
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP, checks=CHECKS
    )


def test_range_commands_on_large_sorted_set_match_redis(differential):
    rng = random.Random(1)
    differential(
        "ZADD", "z", *(part for number in range(3000) for part in (rng.randrange(500), number))
    )
    differential.run_commands("""
        ZRANGE z 990 1010 WITHSCORES
        ZRANGE z (400 100 BYSCORE REV LIMIT 1200 20
        ZREVRANK z 77 WITHSCORE
        ZREMRANGEBYSCORE z (100 120
        ZPOPMAX z 1100
        ZCOUNT z 50 (300
        ZREMRANGEBYRANK z 10 -10
        ZRANGE z 0 -1 WITHSCORES
    """)


def test_zscan_returns_all_members_when_each_page_is_removed(engine_client):
    engine_client("ZADD", "z", *(part for number in range(500) for part in (number, number)))
    cursor = None
    while cursor != b"0":
        cursor, page = engine_client("ZSCAN", "z", cursor or 0, "COUNT", 7)
        assert page[::2] == page[1::2]
        engine_client("ZREM", "z", "none", *page[::2])
    assert engine_client("EXISTS z") == 0


def test_zrandmember_returns_existing_members_with_their_scores(engine_client):
    engine_client("ZADD z 1 1 2 2 3 3")
    reply = engine_client("ZRANDMEMBER z -300 WITHSCORES")
    assert reply[::2] == reply[1::2]
    assert sorted(set(reply)) == sorted(engine_client("ZRANDMEMBER z 9")) == [b"1", b"2", b"3"]


def test_blocked_sorted_set_pops_are_served_in_fifo_order(differential, connect_differential):
    waiters = [connect_differential() for _ in range(3)]
    waiters[0].send_blocking_command("BZPOPMIN other z 0")
    waiters[1].send_blocking_command("BZMPOP 0 1 z MAX COUNT 2")
    waiters[2].send_blocking_command("BZPOPMAX z 0")
    differential.run_commands("""
        RPUSH z not-a-sorted-set
        DEL z
        ZADD source 1 a 2 b 3 c 4 d 5 e
        ZUNIONSTORE z 1 source
        ZRANGE z 0 -1
    """)
    assert [normalize_to_types(waiter.read())[0] for waiter in waiters] == [bytes] * 3


def test_blocking_sorted_set_pops_time_out_and_do_not_block_in_transaction(differential):
    differential.run_commands("""
        BZPOPMIN z 0.01
        BZMPOP 0.01 1 z MIN
        BZPOPMIN z -1
        BZMPOP x 1 z MIN
        BZMPOP x 0 z MIN
        MULTI
        BZPOPMAX z 0
        BZMPOP 0 1 z MAX
        EXEC
    """)


def test_sorted_set_write_marks_only_modified_members_dirty(driver, engine_client):
    engine_client("ZADD", "z", *(part for number in range(500) for part in (number, number)))
    dirty_ids = driver.engine.databases[0].data[b"z"].dirty = set()
    for command in ("ZADD z 7 7 0.5 new", "ZINCRBY z 1 9", "ZPOPMAX z", "ZREMRANGEBYRANK z 0 0"):
        engine_client(command)
    assert dirty_ids == {b"new", b"9", b"499", b"0"}
