import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.differential import pack_command
from keyrail.server.algorithms import glob
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.requests import RequestParser
from keyrail.server.settings import ServerSettings


def parse_chunks(*chunks):
    parser, requests = RequestParser(ServerSettings()), []
    for chunk in chunks:
        if not parser.error:
            requests += parser.feed(chunk)
    return requests, parser.error


def parse_single_byte_chunks(data):
    return parse_chunks(*(data[index : index + 1] for index in range(len(data))))


RAW_INPUTS = [
    b"PING\r\n",
    b"\r\n  \r\nECHO   a\n",
    b'ECHO "a b\\x41\\n\\"\\q\\xZZ"\r\n',
    b"ECHO 'it\\'s \\n'\r\n",
    b'ECHO a"b c"\r\n',
    b'ECHO ""\r\n',
    b'ECHO "a"b\r\n',
    b'ECHO "a\r\n',
    b"ECHO 'a\r\n",
    b"*0\r\n*-5\r\nPING\r\n",
    b"*x\r\n",
    b"*01\r\n$4\r\nPING\r\n",
    b"*3000000000\r\n",
    b"*1\r\n+PING\r\n",
    b"*1\r\n*1\r\n$4\r\nPING\r\n",
    b"*1\r\n$-1\r\n",
    b"*1\r\n$2000000000\r\n",
    b"*2\r\n$4\r\nECHO\r\n$6\r\n\r\n$1\r\n\r\n",
    b"x" * 70_000,
    b"*" + b"1" * 70_000,
    b"*1\r\n$" + b"1" * 70_000,
]


@pytest.mark.parametrize("data", RAW_INPUTS, ids=lambda data: repr(data[:24]))
def test_reply_to_raw_input_matches_redis(differential, data):
    differential.keyrail_client.send_bytes(data)
    differential.redis_client.send_bytes(data)
    differential.read()
    assert parse_single_byte_chunks(data[:200]) == parse_chunks(data[:200])


fragments = st.sampled_from([b"\r\n", b"\r", b"\n", b"*", b"$", b"1", b"2", b"0", b"-", b'"', b" "])
texts = st.lists(fragments | st.binary(max_size=2), max_size=6).map(b"".join)
requests = st.lists(st.lists(texts, min_size=1, max_size=4), max_size=4)


@given(requests, st.integers(0, 200))
def test_requests_parse_identically_when_split_at_any_offset(sent_requests, split_offset):
    data = b"".join(pack_command(*request) for request in sent_requests)
    assert (
        parse_chunks(data)
        == parse_single_byte_chunks(data)
        == parse_chunks(data[:split_offset], data[split_offset:])
        == (sent_requests, "")
    )


@settings(max_examples=300)
@given(requests, st.integers(0, 60), st.integers(0, 3), texts)
def test_corrupt_input_parses_identically_whole_and_bytewise(
    sent_requests, offset, dropped_count, inserted_bytes
):
    data = b"".join(pack_command(*request) for request in sent_requests)
    data = data[:offset] + inserted_bytes + data[offset + dropped_count :]
    assert parse_chunks(data) == parse_single_byte_chunks(data)


PIPELINE_PREFIX = pack_command("GET", "key") * 16


@settings(max_examples=300)
@given(requests, st.integers(0, 60), st.integers(0, 3), texts)
def test_corrupt_pipeline_parses_identically_whole_and_bytewise(
    sent_requests, offset, dropped_count, inserted_bytes
):
    data = b"".join(pack_command(*request) for request in sent_requests)
    data = PIPELINE_PREFIX + data[:offset] + inserted_bytes + data[offset + dropped_count :]
    assert parse_chunks(data) == parse_single_byte_chunks(data)


@pytest.mark.parametrize("data", RAW_INPUTS[:-3], ids=lambda data: repr(data[:24]))
def test_raw_input_parses_identically_after_pipeline(data):
    parsed_requests, error = parse_chunks(data)
    expected_requests = [[b"GET", b"key"]] * 16 + parsed_requests
    assert parse_chunks(PIPELINE_PREFIX + data) == (expected_requests, error)


def test_pipeline_parses_every_argument_length_and_count():
    sent_requests = [[b"SET", b"key", (b"\r\n*" * size)[:size]] for size in range(300)]
    for parsed_requests in (sent_requests, [[b"x" * 40] * count for count in range(1, 10)]):
        data = b"".join(pack_command(*request) for request in parsed_requests)
        assert parse_chunks(data) == (parsed_requests, "")
        assert parse_chunks(data[:-1]) == (parsed_requests[:-1], "")


def test_size_limits_apply_before_payload_arrives():
    assert parse_chunks(b"*16000000\r\n$500000000\r\n") == ([], "")
    assert "invalid multibulk length" in parse_chunks(b"*2000000000\r\n")[1]
    for data in (b"*11\r\n", b"*1\r\n$16385\r\n"):
        parser = RequestParser(ServerSettings())
        parser.feed(data, authenticated=False)
        assert "unauthenticated" in parser.error
    parser = RequestParser(ServerSettings(client_query_buffer_limit=1000))
    parser.feed(b"*1\r\n$2000\r\n")
    assert "client-query-buffer-limit" in parser.error


def test_http_request_runs_no_commands():
    assert parse_chunks(b"POST / HTTP/1.1\r\nHost: x\r\n\r\nFLUSHALL\r\n")[0] == []


def test_glob_matching_does_not_backtrack_exponentially():
    subject = b"a" * 1_000_000
    assert not glob.compile_pattern(b"a*" * 500 + b"b")(subject)
    assert not glob.compile_pattern(b"*a?" * 500 + b"*b*")(subject)
    assert not glob.compile_pattern(b"*" + b"a" * 100_000 + b"b*")(subject)
    with pytest.raises(CommandError, match="too long"):
        glob.compile_pattern(b"*" + b"?" * 100_000 + b"b*")
