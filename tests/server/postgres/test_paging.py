"""Paged and partial collections return the same replies as Redis.

A small `--max-memory` shrinks a page to two rows, so that short sequences split gaps, skip rows,
defer commands and unload values.
"""

import types

import pytest

from harness.postgres import connect_when_ready
from harness.sequences import compare_sequences

ROW_COUNT = 60


@pytest.fixture(
    params=[
        "16kb",
        pytest.param("1", marks=pytest.mark.lanes),
        pytest.param("24kb", marks=pytest.mark.lanes),
    ]
)
def keyrail_backend(request, start_gateway, run_sql):
    gateway = start_gateway(f"--max-memory={request.param}", "--unlogged")
    yield types.SimpleNamespace(connect=lambda: connect_when_ready(gateway))
    assert b"keyrail_loaded_elements:0\r\n" not in connect_when_ready(gateway)("INFO")
    # Each stored length is the number of rows, and no row is left without a key.
    assert run_sql(
        "select count(*) from redis.stored_elements where value_id not in "
        "(select value_id from redis.stored_keys where value_id is not null)"
    ) == [(0,)]
    assert run_sql(
        "select count(*) from redis.stored_keys k where kind in ('list', 'hash', 'set', 'zset') "
        "and element_count <> "
        " (select count(*) from redis.stored_elements where value_id = k.value_id)"
    ) == [(0,)]


@pytest.fixture
def protocol():
    return 2


UNLOAD = "EVAL \"redis.call('SET', 'filler', string.rep('x', 30000))\" 0"


def test_paged_lists_match_redis(connect_differential):
    items = " ".join(f"v{index % 23}" for index in range(ROW_COUNT))
    words = {
        "k": "aab",
        "v": ["v1", "v7", "v22", "new"],
        "i": [0, 1, 5, 17, 30, 44, 59, -1, -2, -9, -25, -70],
        "n": [0, 1, 2, 3, 11],
        "r": [1, 2, -1, -2],
        "side": ["LEFT", "RIGHT"],
    }
    templates = f"""
        LPUSH {{k}} {{v}} {{v}}
        RPUSH {{k}} {{v}}
        RPUSH {{k}} {items}
        LPOP {{k}}
        RPOP {{k}}
        LPOP {{k}} {{n}}
        RPOP {{k}} {{n}}
        LLEN {{k}}
        LRANGE {{k}} {{i}} {{i}}
        LINDEX {{k}} {{i}}
        LSET {{k}} {{i}} {{v}}
        LINSERT {{k}} BEFORE {{v}} {{v}}
        LREM {{k}} {{r}} {{v}}
        LREM {{k}} 0 {{v}}
        LPOS {{k}} {{v}} RANK {{r}} COUNT 0 MAXLEN {{n}}0
        LTRIM {{k}} {{n}} -2{{n}}
        LTRIM {{k}} {{n}} -2
        LMOVE {{k}} {{k}} {{side}} {{side}}
        RENAME {{k}} {{k}}
        COPY {{k}} {{k}} REPLACE
        EVAL "redis.call('LPOP', KEYS[1], 5) redis.call('LREM', KEYS[1], 0, 'v3') return redis.call('LRANGE', KEYS[1], 0, -1)" 1 {{k}}
        {UNLOAD}
        {UNLOAD}
    """  # noqa: E501
    setup = f"RPUSH a {items}\nRPUSH b {items}\n{UNLOAD}"
    checks = f"{UNLOAD}\nLRANGE a 0 -1\nLRANGE b 0 -1"
    compare_sequences(
        connect_differential, templates, words, setup=setup, checks=checks, examples=8
    )


def test_repeated_insertion_at_one_index_moves_rows_across_pages(differential):
    differential("RPUSH", "list", *range(ROW_COUNT))
    differential(UNLOAD)
    for index in range(80):
        differential("LINSERT", "list", "AFTER", 30, f"new{index}")
    differential.run_commands(f"LRANGE list 0 -1\n{UNLOAD}\nLRANGE list 0 -1")


def test_paged_streams_match_redis(connect_differential):
    words = {
        "id": [1, 2, 9, 10, 25, 31, 47, 59, 60, 61, 70],
        "new": range(61, 90),
        "n": [1, 2, 5, 20],
        "length": [0, 20, 40, 50, 55, 58],
        "c": ["ann", "bob"],
    }
    templates = f"""
        XADD s {{new}}-* f v
        XADD s MAXLEN 5{{n}} {{new}}-* f v
        XLEN s
        XRANGE s {{id}} + COUNT {{n}}
        XRANGE s {{id}} {{id}}
        XREVRANGE s {{id}} - COUNT {{n}}
        XREAD COUNT {{n}} STREAMS s {{id}}
        XDEL s {{id}} {{id}}
        XTRIM s MAXLEN {{length}}
        XTRIM s MINID {{n}}
        XREADGROUP GROUP g {{c}} COUNT {{n}} STREAMS s >
        XREADGROUP GROUP g {{c}} COUNT {{n}} STREAMS s 0
        XACK s g {{id}} {{id}} {{id}}
        XCLAIM s g {{c}} 0 {{id}}
        XAUTOCLAIM s g {{c}} 0 {{id}} COUNT {{n}}
        XPENDING s g
        XGROUP SETID s g {{id}}
        XGROUP DELCONSUMER s g bob
        XSETID s {{new}}
        {UNLOAD}
        {UNLOAD}
        {UNLOAD}
    """
    entries = "".join(f"XADD s {index} f v{index}\n" for index in range(1, ROW_COUNT + 1))
    setup = f"{entries}XGROUP CREATE s g 0\nXREADGROUP GROUP g ann COUNT 30 STREAMS s >\n{UNLOAD}"
    checks = f"{UNLOAD}\nXLEN s\nXRANGE s - +\nXPENDING s g"
    compare_sequences(
        connect_differential, templates, words, setup=setup, checks=checks, examples=6
    )


def test_partial_hashes_sets_and_sorted_sets_match_redis(connect_differential):
    members = [*range(140), "y" * 600, "y" * 601]  # more than a header's order covers
    words = {"m": [0, 1, 70, 139, "y" * 600, "new", "z" * 600], "n": [1, 2, -3]}
    templates = f"""
        HSET h {{m}} {{n}} {{m}} {{n}}
        HSETNX h {{m}} {{n}}
        HDEL h {{m}} {{m}}
        HINCRBY h {{m}} {{n}}
        HMGET h {{m}} {{m}}
        HLEN h
        HPEXPIREAT h 900000000000{{n}} FIELDS 1 {{m}}
        HPEXPIRETIME h FIELDS 2 {{m}} {{m}}
        HPERSIST h FIELDS 1 {{m}}
        ~HKEYS h
        SADD s {{m}} {{m}}
        SREM s {{m}}
        SMOVE s t {{m}}
        SMOVE t s {{m}}
        SMISMEMBER s {{m}} {{m}}
        SCARD s
        SINTERCARD 2 s t
        ZADD z GT CH {{n}} {{m}}
        ZINCRBY z {{n}} {{m}}
        ZREM z {{m}}
        ZMSCORE z {{m}} {{m}}
        ZCARD z
        ZRANK z {{m}}
        {UNLOAD}
    """
    pairs = " ".join(f"{index} {member}" for index, member in enumerate(members))
    fields = " ".join(f"{member} 5" for member in members)
    names = " ".join(map(str, members))
    setup = f"HSET h {fields}\nSADD s {names}\nSADD t {names}\nZADD z {pairs}\n{UNLOAD}"
    checks = f"HMGET h {names} new\nHLEN h\n~SMEMBERS s\n~SMEMBERS t\nZRANGE z 0 -1 WITHSCORES"
    compare_sequences(
        connect_differential, templates, words, setup=setup, checks=checks, examples=5
    )
