import random

from harness.sequences import compare_sequences

SETUP = """
    RPUSH list 3 1 10 2 1 ''
    RPUSH words b a 1e2 ' 5'
    SADD set 10 2 3 1
    ZADD zset 1 3 2 10 3 1 4 2
    MSET w1 30 w2 -1.5 w10 30 n1 x n2 '' n3 y n10 z w3-> 4
    HSET h1 f 2 g one
    HSET h2 f 1
    APPEND w2 1
"""
PLACEHOLDER_VALUES = {
    "key": ["list", "list", "words", "set", "zset", "zset", "none", "w1"],
    "order": ["", "ASC", "desc"],
    "by": ["", "", "BY w*", "BY h*->f", "BY nosort", "BY n*", "BY w*->", "ALPHA", "BY x* BY #"],
    "n": [0, 1, 2, 100, -1, -5],
    "get": ["", "", "GET '#'", "GET w* GET '#'", "GET h*->g", "GET h*", "GET w*->f", "GET plain"],
    "extra": ["LIMIT 1", "LIMIT x 1", "BY", "GET", "STORE", "UP"],
}


def test_random_sort_commands_match_redis(connect_differential):
    templates = """
        SORT {key} {by} {order} {get}
        SORT_RO {key} {get} {order} LIMIT {n} {n} {by}
        SORT {key} {by} {order} LIMIT {n} {n} {get} STORE out
        SORT set BY n* ALPHA {order} LIMIT {n} {n}
        SORT_RO {key} STORE out
        SORT {key} {extra}
        LRANGE out 0 -1
    """
    compare_sequences(connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP)


def test_sort_with_small_limit_on_long_list_matches_redis(differential):
    rng = random.Random(1)
    differential("RPUSH", "a", *rng.sample(range(400), 400))
    differential(
        "MSET", *(part for number in range(400) for part in (f"w{number}", rng.randrange(9)))
    )
    for order in ("ASC", "DESC"):
        differential(f"SORT a {order} LIMIT 2 5")
        differential(f"SORT a {order} LIMIT 2 5 ALPHA")
        differential(f"SORT a BY w* {order} LIMIT 2 5")
        differential(f"SORT a BY w* {order} LIMIT 2 5 ALPHA GET w*")


def test_sort_by_nosort_on_set_is_deterministic_in_script(differential):
    differential("SADD a pear apple fig")
    differential("EVAL", "return redis.call('sort', 'a', 'by', 'nosort')", 0)


def test_sort_over_reply_limit_is_rejected(engine_client):
    engine_client("RPUSH", "a", *range(20_000))
    assert b"reply would exceed" in engine_client("SORT", "a", *["GET", "#"] * 10_000).value
