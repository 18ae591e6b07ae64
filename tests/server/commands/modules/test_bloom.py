"""Bloom filters compared with RedisBloom. The bit arrays and the false positives must match."""

import struct

import pytest

from harness.differential import TaggedReply


def dump_chunks(client, key):
    chunks, cursor = [], 0
    while (chunk := client("BF.SCANDUMP", key, cursor))[0]:
        chunks.append(chunk)
        cursor = chunk[0]
    return chunks


@pytest.mark.parametrize(
    "options",
    ["0.01 100", "0.5 1", "0.2 7 EXPANSION 1", "1e-9 30 EXPANSION 5", "0.1 50 NONSCALING"],
)
def test_bloom_replies_and_bit_arrays_match_redisbloom(differential, options):
    differential(f"BF.RESERVE f {options}")
    differential(
        "BF.MADD", "f", "", b"\xff\x00", *("x" * (index % 20) + str(index) for index in range(200))
    )
    differential("BF.MEXISTS", "f", *range(300))
    differential.run_commands("BF.ADD f one \n BF.EXISTS f one \n BF.CARD f \n BF.INFO f")
    differential.run_commands("BF.DEBUG f \n BF.DEBUG none")
    for cursor, data in dump_chunks(differential, "f"):
        differential("BF.LOADCHUNK", "copy", cursor, data)
    differential("BF.MADD", "copy", *range(100))
    assert dump_chunks(differential, "copy")


def test_bloom_options_and_errors_match_redisbloom(differential):
    differential.run_commands("""
        BF.ADD f x
        BF.ADD f x
        TYPE f
        BF.INFO f size
        BF.INFO f EXPANSION
        BF.INFO f other
        BF.INFO f size size
        BF.INFO none
        BF.CARD none
        BF.EXISTS none x
        BF.MEXISTS none x y
        SET text x
        BF.ADD text x
        BF.MADD text x
        BF.EXISTS text x
        BF.MEXISTS text x
        BF.CARD text
        BF.INFO text
        BF.RESERVE text 0.1 10
        GET f
        BF.RESERVE f 0.1 10
        BF.RESERVE r 0 10
        BF.RESERVE r 1 10
        BF.RESERVE r x 10
        BF.RESERVE r 0.1 0
        BF.RESERVE r 0.1 x
        BF.RESERVE r 0.1 1 EXPANSION
        BF.RESERVE r 0.1 1 EXPANSION x
        BF.RESERVE r 0.1 1 EXPANSION 0
        BF.RESERVE r 0.1 1 EXPANSION 2 NONSCALING
        BF.INSERT i NOCREATE ITEMS a
        BF.INSERT i CAPACITY x ITEMS a
        BF.INSERT i CAPACITY 0 ITEMS a
        BF.INSERT i ERROR x ITEMS a
        BF.INSERT i ERROR 2 ITEMS a
        BF.INSERT i EXPANSION x ITEMS a
        BF.INSERT i EXPANSION 0 ITEMS a
        BF.INSERT i other ITEMS a
        BF.INSERT i NONSCALING ITEMS
        BF.INSERT i CAPACITY 1
        BF.INSERT i CAPACITY 1 NONSCALING ITEMS a b c
        BF.ADD i d
        BF.INFO i
        BF.INSERT j CAPACITY 2 ERROR 0.001 EXPANSION 3 ITEMS a b c ITEMS
        BF.INSERT j NOCREATE ITEMS a e
        BF.INFO j
        BF.SCANDUMP none 0
        BF.SCANDUMP f x
        BF.SCANDUMP f 9999
        BF.LOADCHUNK none x y
        BF.LOADCHUNK none 1 y
        BF.LOADCHUNK none 5 y
        BF.LOADCHUNK f 1 y
        BF.LOADCHUNK f 1 yy
        BF.LOADCHUNK f 999 y
        BF.LOADCHUNK f 146 yy
        EVAL 'return redis.call("BF.MADD", "f", "x", "y")' 0
    """)


def test_bloom_filter_over_size_limit_is_rejected(engine_client):
    assert b"would exceed" in engine_client("BF.RESERVE f 0.001 99999999999").value
    assert engine_client("EXISTS f") == 0
    engine_client("BF.RESERVE f 0.001 1 EXPANSION 4000000000")
    add_reply, error_reply = engine_client("BF.MADD f a b c")
    assert add_reply == 1
    assert b"would exceed" in error_reply.value
    assert engine_client("BF.MEXISTS f a b") == [1, 0]


@pytest.mark.parametrize(
    ("offset", "field"),
    [
        (8, struct.pack("<I", 2)),  # sub-filter count
        (12, struct.pack("<I", 0)),  # options
        (16, struct.pack("<I", 0)),  # expansion
        (20, struct.pack("<QQ", 0, 0)),  # bytes and bits
        (20, struct.pack("<QQ", 1 << 40, 1 << 43)),
        (44, struct.pack("<d", float("nan"))),  # error rate
        (60, struct.pack("<I", 1 << 31)),  # hash count
        (64, struct.pack("<Q", 0)),  # capacity
    ],
)
def test_bf_loadchunk_rejects_corrupt_header(engine_client, offset, field):
    engine_client("BF.ADD f x")
    header = engine_client("BF.SCANDUMP f 0")[1]
    corrupt_header = header[:offset] + field + header[offset + len(field) :]
    assert engine_client("BF.LOADCHUNK", "copy", 1, corrupt_header) == TaggedReply(
        "-", b"ERR received bad data"
    )
