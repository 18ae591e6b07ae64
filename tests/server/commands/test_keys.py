import itertools

import pytest

from harness.differential import normalize_order


def test_rename_copy_move_and_database_commands_match_redis(differential):
    differential.run_commands("""
        RENAME a b
        SET a 1 EXAT 4000000000
        APPEND a 2
        RENAME a a
        RENAMENX a a
        SET b 2
        RENAMENX a b
        RENAME a b
        EXPIRETIME b
        COPY b b
        COPY b c
        APPEND c 3
        COPY c b
        MGET a b c
        COPY c b REPLACE DB 1
        COPY c b DB 16
        COPY c b DB x
        COPY c b what
        MOVE c 0
        MOVE b 1
        MOVE c 1
        SWAPDB 0 1
        MGET b c
        EXPIRETIME c
        SWAPDB x 1
        SWAPDB 1 x
        SWAPDB 1 16
        SELECT 1
        SELECT 16
        SELECT 99999999999
        RANDOMKEY
        TYPE b
        TYPE c
        TOUCH b b c
        EXISTS b b c
        FLUSHDB now
        FLUSHDB async
        DBSIZE
        RANDOMKEY
        SELECT 0
        UNLINK b b c
    """)


def test_expire_conditions_match_redis(differential):
    conditions = ["", "NX", "XX", "GT", "lt", "XX GT", "NX XX", "GT LT", "AB"]
    for setup_command, condition, expires_at in itertools.product(
        ["DEL k", "SET k v", "SET k v EXAT 4000000000"], conditions, [-1, 3999999999, 4000000001]
    ):
        differential(setup_command)
        differential(f"EXPIREAT k {expires_at} {condition}")
        differential("PEXPIRETIME k")
        differential("PERSIST k")
    for amount in (2**63 - 1, -(2**63), 2**63 // 1000, "x"):
        differential("EXPIRE", "k", amount)
        differential("PEXPIRE", "k", amount)


def test_keys_expire_actively_without_access(driver, engine_client):
    engine_client("SET soon v EX 10")
    engine_client("SET later v EX 100")
    driver.advance_clock(11)
    assert list(driver.engine.databases[0].data) == [b"later"]


def test_import_mode_exposes_expired_keys_only_to_import_source(driver, engine_client):
    source = driver.connect()
    engine_client("CONFIG SET import-mode yes")
    source("CLIENT IMPORT-SOURCE ON")
    source("SET k 1 PXAT 1")
    driver.advance_clock(1)
    assert [
        engine_client("GET k"),
        engine_client("RANDOMKEY"),
        engine_client("KEYS *"),
        source("INCR k"),
    ] == [
        None,
        None,
        [],
        2,
    ]
    engine_client("CONFIG SET import-mode no")
    driver.run_timers()
    assert engine_client("DBSIZE") == 0


def test_keys_glob_patterns_match_redis(differential):
    for key in ("a", "b", "ab", "abc", "a*", "a]", "a-", "^", "\\", "a\nb", "[", "aXbXc"):
        differential("SET", key, 1)
    symbols = ["a", "b", "*", "?", "[", "]", "^", "-", "\\"]
    for parts in itertools.chain(
        *(itertools.product(symbols, repeat=length) for length in (1, 2, 3))
    ):
        differential("KEYS", "".join(parts), normalize=normalize_order)
    for pattern in ("[a-c]*", "[c-a]?", "a[^b]", "a[\\]]", "*X?X*", "a*b*c", "[a-]", "a[*-]]"):
        differential("KEYS", pattern, normalize=normalize_order)


def scan_all_keys(client, *options, on_page=lambda keys: None):
    cursor, scanned_keys = b"0", []
    while True:
        cursor, keys = client("SCAN", cursor, *options)
        scanned_keys += keys
        on_page(keys)
        if cursor == b"0":
            return scanned_keys


def test_scan_returns_all_keys_when_each_page_is_deleted(engine_client):
    for number in range(50):
        engine_client("SET", number, number)
    scanned_keys = scan_all_keys(
        engine_client, "COUNT", 5, on_page=lambda keys: keys and engine_client("DEL", *keys)
    )
    assert len(scanned_keys) == 50
    assert engine_client("DBSIZE") == 0


def test_scan_returns_all_retained_keys_during_inserts_and_deletes(engine_client):
    for number in range(900):
        engine_client("SET", f"{'retained' if number % 9 == 0 else 'deleted'}:{number}", number)
    numbers = itertools.count()

    def mutate_keys(_):
        for number in itertools.islice(numbers, 40):
            engine_client("DEL", f"deleted:{number * 7 % 900}", f"new:{number - 5}")
            engine_client("SET", f"new:{number}", number)

    scanned_keys = scan_all_keys(engine_client, "MATCH", "retained:*", on_page=mutate_keys)
    assert set(scanned_keys) == {b"retained:%d" % number for number in range(0, 900, 9)}


@pytest.mark.parametrize("arguments", ["x", "0 COUNT 0", "0 COUNT", "0 NOVALUES", "0 TYPE list"])
def test_scan_argument_validation_matches_redis(differential, arguments):
    differential("SET k v")
    differential(f"SCAN {arguments}")
