import pytest


def test_runtime_error_in_transaction_keeps_other_writes(differential):
    differential.run_commands("MULTI\n SET a text\n INCR a\n SET b 2\n PING a b\n EXEC\n MGET a b")


@pytest.mark.parametrize(
    "invalid_command", ["NOSUCH x", "GET", "CLIENT NOSUCH", "CLIENT", "EXEC extra"]
)
def test_queueing_error_discards_transaction(differential, invalid_command):
    differential.run_commands(
        f"MULTI\n SET a 1\n {invalid_command}\n SET b 2\n EXEC\n DBSIZE\n MULTI\n EXEC"
    )


def test_transaction_commands_in_wrong_state_match_redis(differential):
    differential.run_commands("EXEC\n DISCARD\n MULTI\n MULTI\n WATCH k\n SET k 1\n EXEC")
    differential.run_commands(
        "MULTI\n SET k 2\n DISCARD\n MULTI\n SELECT 1\n GET k\n EXEC\n MULTI\n RESET\n GET k"
    )


@pytest.mark.parametrize(
    "concurrent_commands",
    [
        "SET k same",
        "SET k other NX",
        "GET k",
        "DEL k",
        "DEL absent",
        "EXPIRE k 100",
        "PERSIST k",
        "RENAME k j",
        "MOVE k 1",
        "FLUSHALL",
        "SELECT 1\n FLUSHDB\n SET k v",
        "SWAPDB 0 1",
        "SWAPDB 1 2",
        "SET absent 1\n DEL absent",
    ],
)
def test_watch_detects_same_modifications_as_redis(
    differential, connect_differential, concurrent_commands
):
    differential.run_commands("SET k same\n WATCH k absent")
    connect_differential().run_commands(concurrent_commands)
    differential.run_commands("MULTI\n PING\n EXEC\n MULTI\n PING\n EXEC")


def test_watch_aborts_only_if_key_expires_after_watch(driver, engine_client):
    for seconds_before, seconds_after, should_abort in ((0, 11, True), (11, 0, False)):
        engine_client("SET k v EX 10")
        driver.advance_clock(seconds_before)
        engine_client("WATCH k")
        driver.advance_clock(seconds_after)
        engine_client("MULTI")
        assert (engine_client("EXEC") != []) == should_abort
    assert driver.engine.observers == ()
