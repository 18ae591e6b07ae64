"""Random command sequences over keys of every type return the same replies as Redis."""

import os
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from harness.differential import normalize_order, normalize_pair_order

KEYS = ["string", "list", "hash", "set", "zset", "stream"]
PLACEHOLDER_VALUES = {name: [name] * 6 + [f"{name}2"] * 3 + KEYS[:3] for name in KEYS} | {
    "key": KEYS + [f"{name}2" for name in KEYS],
    "v": ["a", "b", "c", "", "1", "-7", "2.5"],
    "n": ["0", "1", "1", "2", "3", "-1", "-2", "10", "x"],
    "f": ["0", "1", "-1.5", "2.25", "1e3", "inf", "-inf"],
    "bound": ["-inf", "+inf", "0", "(1", "2.25"],
    "time": ["1", "4000000000", "4000000001"],
    "if": ["NX", "XX", "GT", "LT"],
    "side": ["LEFT", "RIGHT"],
    "id": ["1-0", "1-1", "2-0", "3-5", "4-0", "9-0"],
}
# Lowercase tokens are placeholders. A `~` prefix marks a set reply, and `%` a map reply.
TEMPLATE_TEXT = """
    SET string v | SET key v NX GET | SET string v KEEPTTL | GET key | APPEND string v | STRLEN key
    INCRBY string n | INCRBYFLOAT string f | SETRANGE string n v | GETRANGE string n n | GETDEL key
    MSET string v string v | MGET key key | SETBIT string n n | BITCOUNT string n n
    BITOP XOR string string string | BITFIELD string INCRBY u4 n n
    DEL key | TYPE key | EXISTS key key | RENAME key key | RENAMENX key key | COPY key key REPLACE
    EXPIREAT key time | EXPIREAT key time if | EXPIRETIME key | PERSIST key | DBSIZE | ~KEYS *
    MOVE key 1 | SWAPDB 0 1
    LPUSH list v v | RPUSH list v v v | LPOP list | RPOP list n | LRANGE list n n | LINDEX list n
    LSET list n v | LINSERT list BEFORE v v | LREM list n v | LTRIM list n n | LPOS list v RANK n
    LMOVE list list side side | LMPOP 2 list list side COUNT n | SORT list ALPHA LIMIT n n
    HSET hash v v v v | HSETNX hash v v | HDEL hash v | HINCRBY hash v n | HINCRBYFLOAT hash v f
    %HGETALL hash | HMGET hash v v | HEXPIREAT hash time FIELDS 2 v v | HPERSIST hash FIELDS 1 v
    HEXPIRETIME hash FIELDS 2 v v
    SADD set v v | SREM set v | ~SMEMBERS set | SMOVE set set v | ~SINTER set set
    SUNIONSTORE key set set | SDIFFSTORE set set set | SMISMEMBER set v v
    ZADD zset f v f v | ZADD zset if CH f v | ZINCRBY zset f v | ZREM zset v | ZSCORE zset v
    ZRANGE zset n n WITHSCORES | ZRANGE zset bound bound BYSCORE LIMIT n n | ZRANK zset v WITHSCORE
    ZPOPMIN zset n | ZREMRANGEBYSCORE zset bound bound | ZUNIONSTORE key 2 zset set WEIGHTS f f
    ZINTER 2 zset zset WITHSCORES | ZRANGESTORE zset zset n n
    XADD stream id v v | XADD stream MAXLEN n id v v | XDEL stream id | XRANGE stream - + COUNT n
    XREAD STREAMS stream id | XGROUP CREATE stream G 0 MKSTREAM | XACK stream G id
    XREADGROUP GROUP G v COUNT n STREAMS stream > | XPENDING stream G | XINFO GROUPS stream
"""
TEMPLATES = [
    template.split() for line in TEMPLATE_TEXT.strip().splitlines() for template in line.split("|")
]
NORMALIZERS = {"~": normalize_order, "%": normalize_pair_order}


def generate_sequence(rng):
    """Yield random commands, using `rng`.

    Consecutive commands usually come from adjacent templates, to make WRONGTYPE errors rare.
    """
    start = rng.randrange(len(TEMPLATES))
    adjacent_templates = (TEMPLATES * 2)[start : start + 15]
    for _ in range(60):
        name, *tokens = rng.choice(adjacent_templates if rng.random() < 0.6 else TEMPLATES)
        arguments = [rng.choice(PLACEHOLDER_VALUES.get(token, [token])) for token in tokens]
        yield [name.lstrip("~%"), *arguments], NORMALIZERS.get(name[0])


@settings(max_examples=int(os.environ.get("KEYRAIL_SEQUENCES", 150)))
@given(seed=st.integers(0))
def test_random_mixed_type_commands_match_redis(differential, seed):
    differential("FLUSHALL")
    for arguments, normalize in generate_sequence(random.Random(seed)):
        differential(*arguments, normalize=normalize)
