"""Parse hints give the same results as hiredis alone, however the stream is split into chunks."""

import random
from itertools import cycle
from types import SimpleNamespace

import hiredis
import pytest

from keyrail.commands.base.key import TypedKey
from keyrail.commands.base.replies import make_field_parser, make_scored_parser
from keyrail.commands.collection_scans import hscan
from keyrail.commands.entries import make_entries_parser
from keyrail.commands.timeseries.samples import parse_samples
from keyrail.errors import DecodeError
from keyrail.protocol import reader as reader_module
from keyrail.protocol.parse_hints import ParsedResult
from keyrail.protocol.reader import MalformedReply, ReplyReader
from keyrail.serialization.codecs import TEXT, Codec, get_codec

TOO_LARGE = object()
BYTES = get_codec(bytes)
RESP_FRAGMENTS = [b"\r\n", b"*2\r\n", b"%40\r\n", b"$3\r\n", b",1.5\r\n", b"-ERR\r\n", b"\r", b"a"]
DOUBLES = [b"inf", b"-inf", b"0", b"1.5", b"-2e-7", b"17"]


def encode_bulk(data):
    return b"$%d\r\n%b\r\n" % (len(data), data)


def encode_array(items, type_marker=b"*"):
    return b"%b%d\r\n%b" % (type_marker, len(items), b"".join(items))


def generate_exchange(rng, counts):
    """Return a random parser, and a RESP2 or RESP3 reply for it."""
    words = [*RESP_FRAGMENTS, "é".encode(), *[b"\xff"] * (rng.random() < 0.2)]
    codec, item_indexes = (
        rng.choice([TEXT, BYTES] * 3 + [get_codec(int), Codec(bytes, repr)]),
        range(rng.choice(counts)),
    )

    page = hscan(TypedKey("key", codec)).parse

    def generate_word(suffix=b""):
        return encode_bulk(b"".join(rng.choices(words, k=rng.randrange(4))) + suffix)

    def generate_double():
        return b",%b\r\n" % rng.choice(DOUBLES)

    def generate_fields(names):
        return [item for n in names for item in (generate_word(b":%d" % n), generate_word())]

    def generate_entry(n):
        return encode_array(
            [
                encode_bulk(b"1-%d" % n),
                rng.choice([encode_array(generate_fields(range(2))), b"*-1\r\n"]),
            ]
        )

    return rng.choice(
        [
            lambda: (
                codec.decode_list,
                encode_array([generate_word() for _ in item_indexes], rng.choice([b"*", b"~"])),
            ),
            lambda: (
                make_field_parser(codec),
                b"%%%d\r\n%b" % (len(item_indexes), b"".join(generate_fields(item_indexes))),
            ),
            lambda: (make_field_parser(codec), encode_array(generate_fields(item_indexes))),
            lambda: (
                make_scored_parser(codec),
                encode_array(
                    [encode_array([generate_word(), generate_double()]) for _ in item_indexes]
                ),
            ),
            lambda: (
                make_scored_parser(codec),
                encode_array(
                    [
                        element
                        for _ in item_indexes
                        for element in (generate_word(), encode_bulk(b"inf"))
                    ]
                ),
            ),
            lambda: (
                make_entries_parser(codec),
                encode_array(list(map(generate_entry, item_indexes))),
            ),
            lambda: (
                parse_samples,
                encode_array(
                    [encode_array([b":%d\r\n" % n, generate_double()]) for n in item_indexes]
                ),
            ),
            lambda: (
                parse_samples,
                encode_array([encode_array([b":%d\r\n" % n, b"+1.5\r\n"]) for n in item_indexes]),
            ),
            lambda: (
                page,
                encode_array([encode_bulk(b"17"), encode_array(generate_fields(item_indexes))]),
            ),
            lambda: (repr, encode_array([encode_array([generate_word()]) for _ in item_indexes])),
            lambda: (
                BYTES.decode_optional,
                encode_bulk(encode_array([generate_word() for _ in item_indexes])),
            ),
        ]
    )()


def parse_reply_value(parse, reply):
    return reply.result if type(reply) is ParsedResult else parse(reply)


def describe_result(parse, reply):
    try:
        return reply if reply is TOO_LARGE else repr(parse_reply_value(parse, reply))
    except (UnicodeDecodeError, DecodeError):
        return "undecodable"


def parse_with_hiredis(data):
    parser = hiredis.Reader()
    parser.feed(data)
    return parser.gets()


def read_replies(parsers, stream, sizes, max_reply_bytes=2**24, is_destructive_read=False):
    reader, replies, offset = ReplyReader(max_reply_bytes, ValueError, TOO_LARGE), [], 0
    pending_calls = [
        SimpleNamespace(parse=parse, is_destructive_read=is_destructive_read) for parse in parsers
    ]
    for size in cycle(sizes):
        replies += reader.feed(stream[offset : offset + size], pending_calls[len(replies) :])
        if (offset := offset + size) >= len(stream):
            break
    assert not reader.is_mid_reply
    return replies


@pytest.mark.parametrize("seed", range(60))
def test_parse_hints_do_not_change_results(seed):
    rng = random.Random(seed)
    counts = [2, 100, 200, 201] if seed < 10 else [0, 1, 199, 255, 256, 257, 512, 2100]
    parsers, replies = zip(*(generate_exchange(rng, counts) for _ in range(6)), strict=True)
    stream, boundary_size = b"".join(replies), len(rng.choice(replies))
    chunkings = [[len(stream)], [rng.randrange(1, 9000) for _ in range(9)], [700]]
    if seed < 10:  # one byte per chunk; then the same after a complete header
        chunkings += [1], [n for reply in replies for n in (len(reply[:5]), *[1] * len(reply[5:]))]
    for max_reply_bytes in (2**24, boundary_size, boundary_size - 1):
        expected = [
            parse_with_hiredis(reply) if len(reply) <= max_reply_bytes else TOO_LARGE
            for reply in replies
        ]
        for sizes in chunkings:
            actual = read_replies(parsers, stream, sizes, max_reply_bytes)
            assert list(map(describe_result, parsers, actual)) == list(
                map(describe_result, parsers, expected)
            )


PAIRS = encode_array([encode_array([encode_bulk(b"m%d" % n), b",1\r\n"]) for n in range(600)])


@pytest.mark.parametrize("size", [7, 3000])
@pytest.mark.parametrize("before", [0, 1, 900])
def test_multi_chunk_reply_uses_parse_hint_at_any_offset(before, size):
    parsers = [*[int] * before, make_scored_parser(TEXT), int]
    *_, pairs, last_reply = read_replies(parsers, b":1\r\n" * before + PAIRS + b":2\r\n", [size])
    assert (pairs, last_reply) == (ParsedResult([(f"m{n}", 1.0) for n in range(600)]), 2)


def test_consecutive_long_replies_use_parse_hints():
    replies = read_replies([make_scored_parser(BYTES)] * 3, PAIRS * 3, [2**20])
    assert [pairs.result[-1] for pairs in replies] == [(b"m599", 1.0)] * 3


def test_application_codec_does_not_run_in_reader():
    assert read_replies([make_scored_parser(Codec(bytes, pytest.fail))], PAIRS, [2**20]) == [
        parse_with_hiredis(PAIRS)
    ]


@pytest.mark.parametrize("sizes", [[2**20], [9, 1], [100_009, 1, 1, 1], [100_010, 4096]])
def test_long_string_is_complete_and_size_limit_is_exact(sizes):
    value = (b"\r\n$3\r\n*" * 20_000)[:100_000]
    stream = encode_bulk(value) + encode_bulk(value[::-1]) + encode_bulk(value + b"!") + b":1\r\n"
    assert read_replies([], stream, sizes, len(encode_bulk(value))) == [
        value,
        value[::-1],
        TOO_LARGE,
        1,
    ]


def test_long_reply_with_invalid_resp_raises_malformed_reply():
    with pytest.raises(MalformedReply):
        read_replies([make_scored_parser(TEXT)], PAIRS.replace(b"m599\r\n,", b"m599\r\n?"), [2**20])


@pytest.mark.parametrize("size", [1, 999, 2**20])
def test_destructive_read_has_separate_size_limit(monkeypatch, size):
    monkeypatch.setattr(reader_module, "MAX_POP_REPLY_BYTES", len(PAIRS))
    stream = PAIRS + PAIRS.replace(b"$2\r\nm0", b"$3\r\nm00") + b":1\r\n"
    replies = read_replies(
        [make_scored_parser(TEXT), make_scored_parser(TEXT), int],
        stream,
        [size],
        max_reply_bytes=500,
        is_destructive_read=True,
    )
    assert replies == [parse_with_hiredis(PAIRS), TOO_LARGE, 1]


def test_is_destructive_read_is_evaluated_once_per_reply():
    class Transaction:  # evaluating the property would visit each of its commands
        parse, access_count = repr, 0

        @property
        def is_destructive_read(self):
            self.access_count += 1
            return True

    reader, pending_calls = ReplyReader(500, ValueError, TOO_LARGE), [Transaction()]
    results = [
        reader.feed(PAIRS[offset : offset + 100], pending_calls)
        for offset in range(0, len(PAIRS), 100)
    ]
    assert (results[-1], pending_calls[0].access_count) == ([parse_with_hiredis(PAIRS)], 1)
    assert reader.feed(PAIRS) == [TOO_LARGE]
