import itertools

import pytest


def test_set_matches_redis_for_every_option_pair(differential):
    options = [
        "",
        "NX",
        "xx",
        "GET",
        "KEEPTTL",
        "EX 100",
        "PX 200000",
        "EXAT 4000000000",
        "EX",
        "?",
    ]
    for first_option, second_option in itertools.product(options, repeat=2):
        for setup_command in ("DEL k", "SET k old EX 500"):
            differential(setup_command)
            differential(f"SET k new {first_option} {second_option}")
            differential("GET k")
            differential(
                "TTL k", normalize=lambda ttl: round(ttl, -1) if 0 < ttl < 1000 else min(ttl, 1000)
            )


@pytest.mark.parametrize("amount", ["0", "-1", "x", "1.5", "9223372036854775807", "''"])
def test_invalid_expire_time_errors_match_redis(differential, amount):
    differential("SET k v")
    for template in (
        "SET k v EX {}",
        "SET k v PX {}",
        "SETEX k {} v",
        "PSETEX k {} v",
        "GETEX k EX {}",
    ):
        differential(template.format(amount))


def test_string_get_and_set_commands_match_redis(differential):
    differential.run_commands("""
        GET k
        SETNX k 1
        SETNX k 2
        GETSET k 3
        GETEX k PXAT 4000000000123
        PEXPIRETIME k
        GETEX k PERSIST
        GETEX k PERSIST EX 1
        TTL k
        GETEX k EXAT 1
        GETDEL k
        SET k v PXAT 1
        EXISTS k
        MSET a 1 b ''
        MSET a 1 b
        MSETNX b 1 c 2
        MSETNX c 1 d 2
        MSETNX c 1 d
        APPEND d x
        MGET a b c d nothing
        GETDEL d
        STRLEN b
        GET
        GET a b
    """)
    differential("SET", b"\x00\r\n\xff", b"\r\n$1\r\n")
    differential("GET", b"\x00\r\n\xff")


def test_append_setrange_and_getrange_match_redis(differential):
    differential.run_commands("""
        SETRANGE k 5 ''
        EXISTS k
        APPEND k ''
        EXISTS k
        EXPIREAT k 4000000000
        APPEND k hello
        SETRANGE k 3000 world
        SETRANGE k 1022 across
        SETRANGE k -1 x
        SETRANGE k 536870912 x
        GET k
        EXPIRETIME k
        SET k 1
        APPEND k 2
        INCR k
        SET k abcdef
    """)
    for start, end in itertools.product([-100, -6, -2, -1, 0, 2, 5, 100], repeat=2):
        differential("GETRANGE", "k", start, end)


NUMBERS = ["0", "-0", "7", "-7", "+7", "07", " 7", "7 ", "", "1_0", "1.5", "0.1", "1e3", ".5", "5."]
NUMBERS += ["9223372036854775807", "-9223372036854775808", "9223372036854775808", "1e-20", "0x10"]
NUMBERS += ["inf", "-inf", "nan", "1e400", "1e5000", "5.0e3", "3.0000000000000001", "123456.789"]


def test_counter_parsing_and_overflow_match_redis(differential):
    for initial_value, amount in itertools.product(NUMBERS, repeat=2):
        for command in ("INCRBY", "DECRBY", "INCRBYFLOAT"):
            differential("SET", "k", initial_value)
            differential(command, "k", amount)


def test_set_ifeq_and_delifeq_apply_only_when_value_matches(engine_client):
    assert engine_client("SET k new IFEQ old") is None
    engine_client("SET k old")
    assert engine_client("SET k new IFEQ other GET") == b"old"
    assert engine_client("SET k new IFEQ old").value == b"OK"
    assert [
        engine_client("DELIFEQ k old"),
        engine_client("DELIFEQ k new"),
        engine_client("EXISTS k"),
    ] == [0, 1, 0]
