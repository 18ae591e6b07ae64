"""A single `memory://` command bypasses RESP, with no other change in behaviour."""

import asyncio
import itertools
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import freezegun
import hiredis
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keyrail
from harness.calling import run_with_interrupt_at
from keyrail.server.engine.session import Session
from keyrail.server.factory import create_engine
from keyrail.server.frontends import embedded
from keyrail.server.protocol import direct_replies
from keyrail.server.protocol.replies import (
    NULL_ARRAY,
    OK,
    EncodedReply,
    FlatMapReply,
    PairsReply,
    SetReply,
    encode_reply,
)
from tests.commands import cases, steps

BULK_STRINGS = st.binary(max_size=50)
SCALARS = BULK_STRINGS | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.booleans() | st.none()
REPLIES = st.recursive(
    SCALARS | st.sampled_from([OK, "PONG", NULL_ARRAY]) | st.sets(BULK_STRINGS, max_size=4),
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=5).map(reply_type) for reply_type in (list, tuple, SetReply)),
        st.lists(st.tuples(BULK_STRINGS, inner), max_size=4).map(PairsReply),
        st.lists(st.tuples(inner, st.lists(inner, min_size=1, max_size=1)), min_size=3, max_size=4),
        st.tuples(BULK_STRINGS, inner).map(FlatMapReply),
        st.dictionaries(BULK_STRINGS, inner, max_size=4),
    ),
    max_leaves=12,
)
SESSION = Session(create_engine())
SESSION.resp3 = True


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}"


@settings(max_examples=400, derandomize=True, deadline=None)
@given(REPLIES)
def test_copied_reply_equals_parsed_reply_and_respects_size_limit(reply):
    data, reader = encode_reply(reply, True), hiredis.Reader()
    reader.feed(data)
    copy = direct_replies.copy_reply(SESSION, reply, 1 << 20)
    assert copy.data == data if type(copy) is EncodedReply else repr(copy) == repr(reader.gets())
    assert direct_replies.copy_reply(SESSION, reply, len(data) - 1).data == data


def test_single_commands_bypass_resp_encoding(url, monkeypatch):
    async def read_hash():
        async with keyrail.connect_async(url) as db:
            await db.hgetall("h")
            monkeypatch.delattr(embedded.EmbeddedConnection, "send")
            return await db.hgetall("h")

    with keyrail.connect(url) as db:
        db.hset("h", "f", "v")
        db.hgetall("h")
        assert asyncio.run(read_hash()) == db.hgetall("h") == {"f": "v"}


@pytest.mark.parametrize("protocol", [2, 3])
def test_every_operation_returns_expected_result_in_process(connect, url, protocol):
    db = connect(f"{url}?protocol={protocol}", namespace="test")
    engine = embedded._get_embedded_engine(url.removeprefix("memory://")).engine
    # A thread's first call of a command does not use the in-process path.
    for convert_argument, convert_expected in [
        (steps.to_plain, steps.to_plain),
        (steps.to_typed, steps.to_boxed),
    ] * 2:
        for case in cases.SINCE_7_4.values():
            engine.databases[0].flush()
            for step in case:
                result = step.call(db, convert_argument)
                assert steps.is_strict_match(
                    result, steps.map_leaves(step.expected, convert_expected)
                ), (
                    step,
                    result,
                )


def test_command_does_not_run_after_lock_timeout(connect, url):
    embedded_engine = embedded._get_embedded_engine(url.removeprefix("memory://"))
    db = connect(url, timeout=1)
    assert [db.incr("n"), db.incr("n")] == [1, 2]
    with embedded_engine._lock, ThreadPoolExecutor() as executor:
        error = executor.submit(db.incr, "n").exception()
    assert (type(error), error.outcome) == (keyrail.DeadlineExceeded, "not_run")
    assert db.get("n") == "2"


def test_reply_is_encoded_when_copy_fails(url, monkeypatch):
    def raise_memory_error(reply):
        raise MemoryError

    monkeypatch.setattr(direct_replies, "_copy_value", raise_memory_error)
    with keyrail.connect(url) as db:
        db.rpush("jobs", "a", "b")
        assert [db.lmpop("jobs") for _ in range(2)] == [("jobs", ["a"]), ("jobs", ["b"])]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_interrupt_at_any_point_leaves_no_buffered_request(url):
    with keyrail.connect(url) as db:
        for interrupt_point in itertools.count():
            initial_count = db.incr("n")
            if not run_with_interrupt_at(lambda: db.incr("n"), interrupt_point):
                break
            assert db.echo("mine") == "mine"
            assert int(db.get("n")) - initial_count in (0, 1)
    assert interrupt_point > 10


def test_server_errors_and_max_reply_bytes_apply_in_process(url):
    with keyrail.connect(url, policy=keyrail.Policy(max_reply_bytes=1009)) as db:
        db.mset({"fits": "x" * 1000, "over": "x" * 1001})
        for _ in range(2):
            assert len(db.get("fits")) == 1000
            with pytest.raises(keyrail.ReplyTooLarge):
                db.get("over")
            with pytest.raises(keyrail.ServerError, match="WRONGTYPE") as error:
                db.llen("fits")
            assert error.value.outcome == "ran"


def test_proto_max_bulk_len_applies_in_process(url):
    with keyrail.connect(url, policy=keyrail.Policy(max_value_bytes=2**21)) as db:
        db.set("k", "small")
        embedded._get_embedded_engine(
            url.removeprefix("memory://")
        ).engine.settings.proto_max_bulk_len = 2**20
        with pytest.raises(keyrail.ServerError, match="invalid bulk length"):
            db.set("k", "x" * (2**20 + 1))
        assert db.get("k") == "small"


def test_mutating_result_does_not_modify_stored_value(url):
    with keyrail.connect(url) as db:
        for _ in range(2):
            db.hgetall("h")["new"] = "x"
            assert db.hlen("h") == 0


def test_single_write_unblocks_blocked_client(url):
    with keyrail.connect(url) as db:
        db.rpush("other", "x")
        results = []
        blocked_thread = threading.Thread(target=lambda: results.append(db.blpop("q", timeout=20)))
        blocked_thread.start()
        engine = embedded._get_embedded_engine(url.removeprefix("memory://")).engine
        while not any(session.blocked_command for session in list(engine.sessions.values())):
            blocked_thread.join(0.001)
        assert db.rpush("q", "job") == 1
        blocked_thread.join()
        assert results == [("q", "job")]


def test_polling_task_yields_to_other_tasks_and_order_is_preserved(url):
    async def main():
        async with keyrail.connect_async(url) as db:
            await db.set("flag", "down")
            await db.get("flag")
            writer = asyncio.create_task(db.set("flag", "up"))
            assert "up" in [await db.get("flag") for _ in range(50)]
            await writer
            return await asyncio.gather(db.mset({"flag": "next"}), db.get("flag"))

    assert asyncio.run(main())[1] == "next"


def test_concurrent_tasks_alternate_after_each_call(url):
    async def increment_counter(db):
        return [await db.incr("n") for _ in range(5)]

    async def main():
        async with keyrail.connect_async(url) as db:
            await db.incr("n")
            return await asyncio.gather(increment_counter(db), increment_counter(db))

    assert asyncio.run(main()) == [[2, 4, 6, 8, 10], [3, 5, 7, 9, 11]]


def test_timers_run_while_sole_task_polls(url):
    async def main():
        async with keyrail.connect_async(url) as db, asyncio.timeout(0.01):
            while not await db.get("missing"):
                pass

    with pytest.raises(TimeoutError):
        asyncio.run(main())


def test_sockets_are_polled_while_sole_task_polls_with_frozen_clock(url):
    async def main():
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        reader, writer = socket.socketpair()
        with reader, writer, freezegun.freeze_time("2020-01-01"):
            async with keyrail.connect_async(url) as db:
                for _ in range(5):
                    await db.get("missing")
                writer.send(b"x")
                loop.add_reader(reader, is_readable.set)
                for _ in range(5):
                    await db.get("missing")
                loop.remove_reader(reader)
                return is_readable.is_set()

    assert asyncio.run(main())


def test_closed_client_refuses_command_that_it_ran_before(url):
    with keyrail.connect(url) as db:
        assert [db.incr("n") for _ in range(3)] == [1, 2, 3]
    with pytest.raises(keyrail.Error, match="closed") as error:
        db.incr("n")
    assert error.value.outcome == "not_run"


def test_flushed_script_is_sent_again_in_process(url):
    script = keyrail.Script("return 7")
    with keyrail.connect(url) as db:
        assert [db.evalsha(script) for _ in range(3)] == [7, 7, 7]
        connection = embedded.connect_embedded(url.removeprefix("memory://"), len, list)
        connection.send(b"SCRIPT FLUSH\r\n", 30)
        assert db.evalsha(script) == 7
