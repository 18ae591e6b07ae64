import math
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from keyrail.protocol.reader import MalformedReply, ReplyReader

TOO_LARGE = object()

values = st.recursive(
    st.none() | st.integers(-99, 99) | st.binary(max_size=40) | st.just(b"\r\n$5\r\n*2\r\n"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.binary(max_size=3), inner),
    max_leaves=8,
)


def encode_resp(value):
    match value:
        case None:
            return b"$-1\r\n"
        case int():
            return b":%d\r\n" % value
        case bytes():
            return b"$%d\r\n%b\r\n" % (len(value), value)
        case list():
            return b"*%d\r\n" % len(value) + b"".join(map(encode_resp, value))
    return b"%%%d\r\n" % len(value) + b"".join(
        encode_resp(key) + encode_resp(item) for key, item in value.items()
    )


def read_replies(stream, max_reply_bytes, chunk_size):
    reader = ReplyReader(max_reply_bytes, ValueError, TOO_LARGE)
    chunks = [stream[offset : offset + chunk_size] for offset in range(0, len(stream), chunk_size)]
    replies = [reply for chunk in chunks for reply in reader.feed(chunk)]
    assert not reader.is_mid_reply
    return replies


@settings(max_examples=300)
@given(st.lists(values, max_size=8), st.integers(5, 120), st.integers(1, 200))
@example([b"x" * 10, 1], 17, 1)  # exactly the budget
@example([b"x" * 10, 1], 16, 1)
def test_only_replies_over_size_limit_are_discarded(replies, max_reply_bytes, chunk_size):
    expected = [
        reply if len(encode_resp(reply)) <= max_reply_bytes else TOO_LARGE for reply in replies
    ]
    stream = b"".join(map(encode_resp, replies))
    assert (
        read_replies(stream, max_reply_bytes, chunk_size)
        == read_replies(stream, max_reply_bytes, 1)
        == expected
    )


def test_long_stream_of_small_replies_does_not_exceed_size_limit():
    replies = [[b"x" * 50, n] for n in range(5000)]
    assert read_replies(b"".join(map(encode_resp, replies)), 40_000, 33_333) == replies


@pytest.mark.parametrize("chunk_size", [999, 20_010, 70_000])
def test_size_limit_is_exact_for_long_strings(chunk_size):
    replies = [b"x" * size for size in (20_000, 99_990, 30_000, 99_991, 20_000, 99_990)]
    expected = [*replies[:3], TOO_LARGE, *replies[4:]]
    assert read_replies(b"".join(map(encode_resp, replies)), 100_000, chunk_size) == expected


@settings(max_examples=100)
@given(st.lists(st.integers(0, 900), max_size=30), st.integers(500, 20_000))
def test_size_limit_is_exact_when_hiredis_trims_its_buffer(lengths, chunk_size):
    replies = [[b"x" * 20] * length for length in lengths]
    expected = [reply if len(encode_resp(reply)) <= 21_000 else TOO_LARGE for reply in replies]
    assert read_replies(b"".join(map(encode_resp, replies)), 21_000, chunk_size) == expected


def test_memory_is_bounded_when_no_chunk_ends_at_reply_boundary():
    reader, stream = (
        ReplyReader(2**24, ValueError, TOO_LARGE),
        encode_resp([b"x" * 20] * 100) * 10,
    )
    reader.feed(stream[:100])
    tracemalloc.start()
    for _ in range(200):
        assert len(reader.feed(stream[100:] + stream[:100])) == 10
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize(
    ("data", "value"),
    [
        (b"_\r\n", None),
        (b"*-1\r\n", None),
        (b"#f\r\n", False),
        (b",-inf\r\n", -math.inf),
        (b",nan\r\n", math.nan),
        (b",1E+2\r\n", 100.0),
        (b"(-34928903284092385093248509\r\n", b"-34928903284092385093248509"),
        (b"=8\r\ntxt:a\r\nb\r\n", b"a\r\nb"),
        (b"~1\r\n+a\r\n", [b"a"]),
        (b">2\r\n+a\r\n*0\r\n", [b"a", []]),
        (b"%1\r\n:1\r\n-ERR no\r\n", {1: ValueError("ERR no")}),
    ],
)
def test_each_resp_type_is_parsed_and_measured(data, value):
    for chunk_size in (1, 99):
        assert repr(read_replies(data * 2, len(data), chunk_size)) == repr([value, value])
        assert read_replies(data * 2, len(data) - 1, chunk_size) == [TOO_LARGE] * 2


def test_long_simple_string_counts_against_size_limit():
    assert read_replies(b"+" + b"x" * 500 + b"\r\n:1\r\n", 100, 64) == [TOO_LARGE, 1]


@pytest.mark.parametrize("max_reply_bytes", [3, 1000])
def test_invalid_length_raises_malformed_reply(max_reply_bytes):
    with pytest.raises(MalformedReply):
        read_replies(b"$many\r\n", max_reply_bytes, 100)
