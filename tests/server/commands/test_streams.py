import pytest

from harness.differential import DifferentialClient, TaggedReply, normalize_to_types
from harness.sequences import compare_sequences

MAX_ID_PART = 2**64 - 1
IDS = [1, 2, 3, 4, 5, 6, 7, 8, 9, "2-1", "5-0"]
PLACEHOLDER_VALUES = {
    "key": [*"ssssssst", "missing", "text"],
    "id": [*IDS, *IDS, 0, "x", "-", "1-"],
    "new": [
        *IDS,
        "9-*",
        "9-*",
        "9-*",
        "0-*",
        "0-0",
        f"9-{MAX_ID_PART}",
        f"{MAX_ID_PART + 1}",
        "1-1-*",
        "+",
    ],
    "bound": [*IDS, *"--++", "(2", "(5-0", "(0-0", f"({MAX_ID_PART}-{MAX_ID_PART}", "(-", "(", "x"],
    "after": [0, 0, 2, "5-0", 9, "$", "+", ">", "-"],
    "next": [*">>>>>>>>", 0, 0, 3, "$", "+"],
    "start": [0, 0, 2, 4, 7, 99, "$", "-", "+"],
    "trim": [
        *("", "", "", "MAXLEN 4", "MAXLEN = 2", "MAXLEN 0", "MINID 3", "MINID = 7", "MAXLEN ~ 2"),
        *("MAXLEN ~ 0 LIMIT 2", "MAXLEN 1 LIMIT 1", "LIMIT 1", "LIMIT 0", "MAXLEN -1", "MINID x"),
        *("MAXLEN 1 MINID 1", "MAXLEN ~ 1 LIMIT -1", "NOMKSTREAM", "MAXLEN ~"),
    ],
    "count": ["", "", "COUNT 1", "COUNT 1", "COUNT 2", "COUNT 0", "COUNT -1", "COUNT x", "COUNT"],
    "number": [0, 1, 2, 9, 9, -1, "x"],
    "group": [*"gggggh", "none"],
    "consumer": ["ann", "bob", "''"],
    "read": ["", "", "", "ENTRIESREAD 2", "ENTRIESREAD -1", "ENTRIESREAD -2", "MKSTREAM", "x"],
    "set": ["", "", "ENTRIESADDED 20", "ENTRIESADDED 1", "ENTRIESADDED -1", "MAXDELETEDID 4", "x"],
    "noack": ["", "", "", "NOACK"],
    "idle": [0, 0, 0, -1, 400_000, "x"],
    "claim": [
        *("", "", "FORCE", "JUSTID", "IDLE 900000", "IDLE -5000", "TIME -1", "RETRYCOUNT 7"),
        *("LASTID 4", "IDLE x", "RETRYCOUNT", "other"),
    ],
    "justid": ["", "JUSTID"],
}
SETUP = """
    SET text x
    XADD s 1 a 1
    XADD s 2 a 2 b ''
    XADD s 3 a 3
    XADD s 4 a 4
    XADD s 5 a 5
    XGROUP CREATE s g 0
    XGROUP CREATE t g $ MKSTREAM
"""
CHECKS = "XINFO STREAM s FULL COUNT 0\nXINFO STREAM t FULL"


def normalize_times(reply):
    """Mask the timestamps and Redis's radix tree size in `reply`, and round its idle times."""
    if isinstance(reply, TaggedReply):
        return TaggedReply(reply.marker, normalize_times(reply.value))
    if not isinstance(reply, list):
        return "a time" if isinstance(reply, int) and reply > 10**12 else reply
    items = list(map(normalize_times, reply))
    if normalize_to_types(items) == [bytes, bytes, int, int]:
        items[2] //= 100_000
    for index, item in enumerate(items):
        if item in (b"idle", b"inactive", b"radix-tree-keys", b"radix-tree-nodes"):
            items[index + 1] = items[index + 1] >= 0
    return items


class TimeNormalizingClient(DifferentialClient):
    def read(self, normalize=None, context="a read"):
        return super().read(normalize or normalize_times, context)


@pytest.fixture
def connect_differential(connect_differential):
    def create_differential_client():
        differential = connect_differential()
        return TimeNormalizingClient(differential.keyrail_client, differential.redis_client)

    return create_differential_client


def test_stream_entry_commands_match_redis(connect_differential):
    templates = """
        XADD {key} {trim} {new} field value
        XADD {key} {new} field value other {noack}
        XADD {key} 9-* field value
        XTRIM {key} {trim}
        XDEL {key} {id} {id}
        XLEN {key}
        XRANGE {key} {bound} {bound} {count}
        XREVRANGE {key} {bound} {bound} {count}
        XREAD {count} STREAMS {key} {after}
        XREAD {noack} STREAMS {key} {key} {after} {after} {noack}
        XSETID {key} {id} {set} {set}
        XINFO STREAM {key}
        XINFO STREAM {key} FULL {count}
        COPY s t REPLACE
    """
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP, checks=CHECKS
    )


def test_consumer_group_commands_and_lag_match_redis(connect_differential):
    templates = """
        XADD s 9-* field value
        XDEL s {id}
        XTRIM s MAXLEN {number}
        XSETID s 9-9 {set}
        XGROUP CREATE {key} {group} {start} {read}
        XGROUP SETID {key} {group} {start} {read}
        XGROUP DESTROY {key} h
        XREADGROUP GROUP {group} {consumer} {count} {noack} STREAMS {key} {next}
        XREADGROUP GROUP g ann COUNT 1 STREAMS s >
        XREADGROUP GROUP g bob STREAMS {key} {key} {next} {next} {noack}
        XINFO GROUPS {key}
        XINFO GROUPS s
    """
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP, checks=CHECKS, examples=40
    )


def test_pending_entry_commands_match_redis(connect_differential):
    templates = """
        XADD s 9-* field value
        XDEL s {id}
        XGROUP SETID s g {start}
        XGROUP CREATECONSUMER {key} {group} {consumer}
        XGROUP DELCONSUMER {key} {group} {consumer}
        XREADGROUP GROUP g {consumer} {count} {noack} STREAMS s {next}
        XREADGROUP GROUP g {consumer} COUNT 2 STREAMS s >
        XACK {key} {group} {id} {id}
        XPENDING {key} {group}
        XPENDING {key} {group} {bound} {bound} {number}
        XPENDING s g IDLE {idle} - + {number} {consumer}
        XPENDING s g - + 99
        XCLAIM {key} {group} {consumer} {idle} {id} {id} {claim} {claim}
        XCLAIM s g {consumer} 0 {id} {claim}
        XAUTOCLAIM {key} {group} {consumer} {idle} {bound} {count} {justid}
        XINFO CONSUMERS {key} {group}
        XINFO STREAM s FULL {count}
        COPY s t REPLACE
    """
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP, checks=CHECKS, examples=40
    )


def test_invalid_stream_reads_and_max_id_match_redis(differential):
    differential.run_commands(f"""
        XREAD COUNT 1 STREAMS
        XREAD COUNT 1 BLOCK 1
        XREAD BLOCK -1 STREAMS s 0
        XREAD BLOCK 0.5 STREAMS s 0
        XREAD GROUP g c STREAMS s 0
        XREADGROUP COUNT 1 NOACK STREAMS s 0
        XREAD BLOCK 10 STREAMS s $
        XADD s {MAX_ID_PART - 1}-{MAX_ID_PART} a b
        XADD s * a b
        XADD s {MAX_ID_PART}-{MAX_ID_PART} a b
        XADD s * a b
        XRANGE s ({MAX_ID_PART - 1}-{MAX_ID_PART} +
        XPENDING s g - +
        XPENDING s g IDLE 1 - +
        XINFO STREAM s COUNT 1
    """)


def test_generated_stream_ids_are_monotonic_when_clock_moves_backward(driver, engine_client):
    def add_entry():
        return tuple(map(int, engine_client("XADD s * a b").split(b"-")))

    start_ms = driver.engine.clock() // 1_000_000
    first_id = add_entry()
    assert (start_ms, 0) <= first_id <= (driver.engine.clock() // 1_000_000, 0)
    driver.advance_clock(-60)
    assert add_entry() == (first_id[0], 1)


def test_multi_block_stream_ranges_and_trimming_match_redis(differential):
    differential("EVAL", "for n = 1, 1050 do redis.call('XADD', 's', n, 'a', n) end", 0)
    differential.run_commands("""
        XRANGE s 95 305
        XREVRANGE s (401 (99 COUNT 250
        XTRIM s MAXLEN ~ 720 LIMIT 250
        XTRIM s MAXLEN ~ 720
        XTRIM s MINID ~ 550
        XADD s MAXLEN ~ 400 1051 a b
        XINFO STREAM s
        XTRIM s MINID 777
    """)
    differential("XDEL", "s", *range(790, 910))
    differential.run_commands("XRANGE s - +\nXREVRANGE s 850 -\nXREAD COUNT 3 STREAMS s 800")


def test_approximate_trimming_reaches_maxlen_with_large_entries(differential):
    for entry_id in range(1, 9):
        differential("XADD", "s", "MAXLEN", "~", 2, entry_id, "field", "x" * 5000)
    assert differential("XLEN s") == 2


def test_xadd_unblocks_every_reader_and_one_consumer_per_group(differential, connect_differential):
    differential.run_commands("XGROUP CREATE s g $ MKSTREAM\nXGROUP CREATE s h $")
    readers = [connect_differential() for _ in range(5)]
    readers[0].send_blocking_command("XREADGROUP GROUP g ann BLOCK 0 STREAMS s >")
    readers[1].send_blocking_command("XREAD BLOCK 0 STREAMS other s $ $")
    readers[2].send_blocking_command("XREADGROUP GROUP h ann BLOCK 0 NOACK STREAMS s >")
    readers[3].send_blocking_command("XREADGROUP GROUP g bob COUNT 1 BLOCK 0 STREAMS s >")
    readers[4].send_blocking_command("XREAD BLOCK 0 STREAMS s 1")
    differential.run_commands("XADD s 1 a b\nMULTI\nXADD s 2 a b\nXADD s 3 a b\nEXEC")
    for reader in readers:
        reader.read()
    differential("XINFO STREAM s FULL")


@pytest.mark.parametrize("command", ["DEL s", "SET s x", "XGROUP DESTROY s g", "FLUSHALL"])
def test_blocked_consumer_receives_error_when_group_is_deleted(
    differential, connect_differential, command
):
    differential("XGROUP CREATE s g $ MKSTREAM")
    reader = connect_differential()
    reader.send_blocking_command("XREADGROUP GROUP g ann BLOCK 0 STREAMS s >")
    differential(command)
    assert reader.read().marker == "-"


@pytest.mark.parametrize(
    "command",
    [
        *("XDEL s 1", "XDEL s 99", "XTRIM s MAXLEN 1", "XSETID s 99", "XGROUP CREATE s h 0"),
        *("XGROUP CREATE new h 0 MKSTREAM", "XREADGROUP GROUP g ann STREAMS s >"),
    ],
)
def test_stream_commands_invalidate_watch_like_redis(differential, command):
    differential.run_commands(f"{SETUP}\nWATCH s new\n{command}\nMULTI\nEXEC")


def test_stream_reads_in_scripts_match_redis(differential):
    differential.run_commands(SETUP)
    for version in (2, 3):
        for command in ("XREAD COUNT 2 STREAMS s 1", "XREAD BLOCK 0 STREAMS s $", "XINFO GROUPS t"):
            script = (
                f"redis.setresp({version}) return cjson.encode(#(redis.call(unpack(ARGV)) or ''))"
            )
            differential("EVAL", script, 0, *command.split())
    differential(
        "EVAL", "return redis.call('XREADGROUP', 'GROUP', 'g', 'c', 'STREAMS', 's', '>')", 0
    )


@pytest.mark.parametrize(
    ("command", "expected_row_count"),
    [
        ("XADD s MAXLEN 500 * a b", 2),
        ("XDEL s 250", 1),
        ("XREADGROUP GROUP g ann COUNT 1 STREAMS s >", 3),
        ("XACK s g 7", 1),
        ("XCLAIM s g bob 0 7", 2),
        ("XAUTOCLAIM s g bob 0 - COUNT 1", 2),
        ("XSETID s 999", 0),
    ],
)
def test_stream_write_marks_only_modified_rows_dirty(
    driver, engine_client, command, expected_row_count
):
    engine_client("EVAL", "for n = 1, 500 do redis.call('XADD', 's', n, 'a', n) end", 0)
    for group in ("g 0", "idle $"):
        engine_client(f"XGROUP CREATE s {group}")
    engine_client("XREADGROUP GROUP g ann COUNT 300 STREAMS s >")
    dirty_ids = driver.engine.databases[0].data[b"s"].dirty = set()
    assert getattr(engine_client(command), "marker", "") != "-"
    assert len(dirty_ids) == expected_row_count


def test_xadd_does_not_dirty_rows_of_consumers_that_remain_blocked(driver, engine_client):
    engine_client("XGROUP CREATE s g $ MKSTREAM")
    for consumer in range(20):
        driver.connect().send(f"XREADGROUP GROUP g {consumer} BLOCK 0 STREAMS s >")
    dirty_ids = driver.engine.databases[0].data[b"s"].dirty = set()
    engine_client("XADD s * a b")
    assert len(dirty_ids) == 4  # the entry, the group, one consumer and one pending entry
