import pytest

from harness.differential import TaggedReply

OK = TaggedReply("+", b"OK")


@pytest.fixture
def writer(driver):
    return driver.connect()


def test_pause_arguments_match_redis(differential):
    differential.run_commands("""
        CLIENT PAUSE x
        CLIENT PAUSE -1 WRITE
        CLIENT PAUSE 1 READ
        CLIENT PAUSE 9223372036854775807
        CLIENT PAUSE 10000 write
        GET k
        CLIENT UNPAUSE
        CLIENT UNPAUSE
        CLIENT PAUSE 20
        SET k v
    """)


@pytest.mark.parametrize(
    "request_text",
    ["SET k v", "EVAL 'return 1' 0", "PUBLISH c m", "BLPOP q 0", "FUNCTION FLUSH", "FLUSHALL"],
)
def test_write_pause_delays_writes_but_serves_reads(engine_client, writer, request_text):
    engine_client("RPUSH q item")
    engine_client("CLIENT PAUSE 60000 WRITE")
    writer.send(request_text)
    writer.send("ECHO after")
    assert engine_client("EXISTS k q") == engine_client("EVAL_RO 'return 1' 0") == 1
    assert b"blocked_clients:1\r\n" in engine_client("INFO clients")
    assert not writer.received
    engine_client("CLIENT UNPAUSE")
    writer.read()
    assert writer.read() == b"after"


def test_write_pause_delays_only_a_transaction_that_writes(driver, engine_client, writer):
    reader = driver.connect()
    for client, request_text in (writer, "INCR k"), (reader, "GET k"):
        client("MULTI")
        client(request_text)
    engine_client("CLIENT PAUSE 60000 WRITE")
    writer.send("EXEC")
    assert reader("EXEC") == [None]
    driver.advance_clock(61)
    assert writer.read() == [1]


def test_later_pause_neither_shortens_nor_narrows_the_current_one(driver, engine_client, writer):
    for request_text in "MULTI", "CLIENT PAUSE 60000 ALL", "CLIENT PAUSE 1000 WRITE", "EXEC":
        engine_client(request_text)
    writer.send("GET k")
    driver.advance_clock(30)
    assert not writer.received
    driver.advance_clock(31)
    assert writer.read() is None
    assert not driver.engine.needs_slow_path


def test_write_of_a_client_that_disconnects_during_a_pause_never_runs(engine_client, writer):
    engine_client("CLIENT PAUSE 60000 WRITE")
    writer.send("SET k v")
    writer.close()
    engine_client("CLIENT UNPAUSE")
    assert engine_client("EXISTS k") == 0


def test_write_behind_a_blocked_command_waits_for_the_pause(driver, engine_client, writer):
    writer.send("BLPOP q 10")
    writer.send("SET k v")
    engine_client("CLIENT PAUSE 60000 WRITE")
    driver.advance_clock(11)
    writer.read()
    assert engine_client("EXISTS k") == 0
    engine_client("CLIENT UNPAUSE")
    assert writer.read() == OK
