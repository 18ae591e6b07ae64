import random

from harness.sequences import compare_sequences

PLACEHOLDER_VALUES = {
    "key": ["a", "a", "b", "ones", "empty", "none", "list"],
    "target": ["a", "b"],
    "offset": [0, 1, 7, 8, 13, 31, 64, 100, -1, "x", 2**32],
    "bit": [0, 1] * 5 + [2, "x"],
    "n": [0, 0, 1, 2, 3, 9, 17, 200, -1, -1, -2, -9, -200, "x"],
    "unit": ["", "BIT", "bit", "BYTE", "WORD"],
    "operation": ["AND", "or", "XOR", "NOT", "NAND"],
    "type": ["u1", "i1", "u4", "i5", "u8", "i8", "u17", "u63", "i63", "i64"] * 3
    + ["u64", "i0", "x8", "I8"],
    "field": [0, 1, 5, 8, 61, "'#0'", "'#2'"] * 3 + [-1, "'#'", "'#-1'", 2**32],
    "number": [0, 1, -1, 15, 127, 128, -129, 2**40, -(2**40), 2**61, -(2**61), "x"],
    "overflow": ["", "OVERFLOW WRAP", "OVERFLOW sat", "OVERFLOW FAIL"] * 3 + ["OVERFLOW X"],
    "write": ["SET", "incrby"],
}
SETUP = "RPUSH list x\nSET empty ''\nBITFIELD ones SET i24 0 -1"
CHECKS = "GET a\nGET b\nGET ones"


def test_random_bitmap_commands_match_redis(connect_differential):
    templates = """
        SETBIT {target} {offset} {bit}
        SETBIT {key} {offset} {bit}
        GETBIT {key} {offset}
        BITCOUNT {key}
        BITCOUNT {key} {n} {n} {unit}
        BITCOUNT {key} 0 1 BIT BIT
        BITPOS {key} {bit}
        BITPOS {key} {bit} {n}
        BITPOS {key} {bit} {n} {n}
        BITPOS {key} {bit} {n} {n} BIT
        BITPOS {key} {bit} 0 1 {unit}
        BITOP {operation} {target} {key}
        BITOP {operation} {target} {key} {key} {key}
        GET {target}
    """
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP, checks=CHECKS
    )


def test_random_bitfield_commands_match_redis(connect_differential):
    templates = """
        BITFIELD {key} {overflow} {write} {type} {field} {number}
        BITFIELD a {overflow} {write} {type} {field} {number} GET {type} {field} INCRBY i8 3 99
        BITFIELD {key} GET {type} {field}
        BITFIELD {key} {overflow}
        BITFIELD {key} {write} {type} {field}
        BITFIELD_RO {key} GET {type} {field} {overflow}
        BITFIELD_RO {key} {write} u8 0 1
        GET a
    """
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP, checks=CHECKS
    )


def test_bitmap_commands_match_redis_on_multi_block_strings(differential):
    rng = random.Random(1)
    differential("SET", "a", rng.randbytes(150_001))
    differential("SET", "b", rng.randbytes(70_000))
    for operation in ("AND", "OR", "XOR"):
        differential.run_commands(
            f"BITOP {operation} c a b\nGET c\nBITCOUNT c\nBITCOUNT c 3 1100003 BIT"
        )
    differential.run_commands(
        "SETBIT z 1000003 1\nBITPOS z 1\nBITOP NOT z z\nBITPOS z 0\nBITPOS z 0 5 1000002 BIT"
    )


def test_bitcount_accepts_start_without_end_like_valkey(engine_client):
    engine_client("SET a 137")
    assert engine_client("BITCOUNT a 1") == engine_client("BITCOUNT a 1 -1") == 9
