"""Resource limits on JSON paths and documents."""

import json
import random

import pytest

from harness.engines import StoreCheckingDriver
from keyrail.server.values import document

NESTED = "[" * 100 + "1" + "]" * 100


def get_error_message(reply):
    assert reply.marker == "-"
    return reply.value.decode()


@pytest.mark.parametrize(
    ("text", "command", "message"),
    [
        ("1", ["SET", "$", "[" * 129 + "]" * 129], "at most 128 deep"),
        ("1", ["SET", "$", "[" * 1_000_000], "at most 128 deep"),
        (NESTED, ["SET", "$" + "[0]" * 100, NESTED], "at most 128 deep"),
        (NESTED, ["MERGE", "$" + "[0]" * 100, NESTED], "at most 128 deep"),
        (NESTED, ["ARRAPPEND", "$" + "[0]" * 99, NESTED], "at most 128 deep"),
        (NESTED, ["GET", "$" + "..*" * 20], "too many steps"),
        ('{"a":[1]}', ["MSET", "$.b", "1", "d", "$.a", "[]", "d", "$.a[0]", "2"], "out of range"),
        ("1", ["GET", "$" + ".a" * 40_000], "longer than"),
        ("1", ["GET", "$[?" + "(" * 5000], "filters nest"),
        ("1", ["GET", "$" + "[?@" * 5000], "filters nest"),
        ("1", ["GET", b"$.\xff"], "not UTF-8"),
        (json.dumps(["x" * 100_000]), ["GET", "$[" + "0," * 9999 + "0]"], "too many times"),
        (json.dumps(["x" * 100_000]), ["GET", *["$"] * 9999], "too many times"),
        ('["x"]', ["STRAPPEND", "$[" + "0," * 99 + "0]", '"y"'], "over 16 times"),
        (NESTED, ["GET", "INDENT", "x" * 1_000_000], "reply would exceed"),
        ('["a"]', ["GET", '$[?(@=~"((a*){99999}){99999}")]'], "too many steps"),
        ('["a"]', ["GET", '$[?(@=~"(?=a)")]'], "not supported"),
        ('["a"]', ["GET", '$[?(@=~"[[:alpha:]]")]'], "not supported"),
        ('["a"]', ["GET", '$[?(@=~"' + "(" * 2000 + '")]'], "not supported"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_json_command_over_limit_returns_error_and_leaves_document_unchanged(
    engine_client, text, command, message
):
    engine_client("JSON.SET", "d", "$", text)
    assert message in get_error_message(engine_client("JSON." + command[0], "d", *command[1:]))
    assert engine_client("JSON.GET d").decode() == text


@pytest.mark.parametrize(
    ("build_path", "limit", "message"),
    [
        (lambda size: "$." + "a" * (size - 2), 64 << 10, "longer than"),
        (lambda depth: "$" + "[?@" * depth + "]" * depth, 32, "filters nest"),
        (lambda size: '$[?(@=~"' + "b" * size + '")]', 4096, "longer than 4096"),
    ],
    ids=["path", "filters", "pattern"],
)
def test_path_is_accepted_at_each_limit_and_rejected_above_it(
    engine_client, build_path, limit, message
):
    engine_client("JSON.SET", "d", "$", '["a"]')
    assert engine_client("JSON.GET", "d", build_path(limit)) in (b"[]", b'["a"]')
    assert message in get_error_message(engine_client("JSON.GET", "d", build_path(limit + 1)))


def test_matched_bytes_are_limited_to_16_mib_plus_16_times_document_size(engine_client):
    engine_client("JSON.SET", "d", "$", json.dumps(["x" * (1 << 20)]))
    assert len(engine_client("JSON.GET", "d", "$[" + "0," * 30 + "0]")) > 31 << 20
    assert "too many times" in get_error_message(
        engine_client("JSON.GET", "d", "$[" + "0," * 32 + "0]")
    )


def test_edit_is_limited_to_16_matches_per_value(engine_client):
    engine_client("JSON.SET", "d", "$", "[0]")
    engine_client("JSON.NUMINCRBY", "d", "$[" + "0," * 15 + "0]", 1)
    assert "over 16 times" in get_error_message(
        engine_client("JSON.NUMINCRBY", "d", "$[" + "0," * 16 + "0]", 1)
    )
    assert engine_client("JSON.GET d") == b"[16]"


@pytest.mark.lanes
def test_document_text_is_limited_to_128_mib(engine_client):
    assert engine_client("JSON.SET", "d", "$", b'"%b"' % (b"x" * ((128 << 20) - 2))).value == b"OK"
    assert "would exceed" in get_error_message(engine_client("JSON.STRAPPEND", "d", "$", '"x"'))


def test_reads_and_max_depth_filter_succeed_on_max_depth_document(engine_client):
    text = "[" * 128 + "]" * 128
    engine_client("JSON.SET", "d", "$", text)
    assert engine_client("JSON.GET d SPACE _").decode() == text
    assert engine_client("JSON.RESP d")[0].value == b"["
    assert engine_client("JSON.ARRLEN", "d", "$" + "[?@" * 32 + "==$[0]" + "]" * 32) == []


def test_regex_with_nested_quantifiers_returns_matches_within_step_budget(engine_client):
    engine_client("JSON.SET", "d", "$", json.dumps(["a" * 200 + "!", "aa"]))
    assert engine_client("JSON.GET", "d", '$[?(@=~"^(a+)+$")]') == b'["aa"]'


def test_step_budget_scales_with_document_size(engine_client, monkeypatch):
    monkeypatch.setattr("keyrail.server.algorithms.json.evaluator._BASE_STEP_BUDGET", 1000)
    users = [
        {"id": user_id, "name": f"user{user_id}", "tags": ["a", "b"]} for user_id in range(1000)
    ]
    engine_client("JSON.SET", "d", "$", json.dumps(users))
    assert len(engine_client("JSON.TYPE d $..*")) == 6000
    assert engine_client("JSON.GET", "d", '$[?(@.id>5 && @.name=~"(?i)^USER9{3}$")].id') == b"[999]"


def test_json_writes_cannot_exceed_document_size_limit(engine_client, monkeypatch):
    monkeypatch.setattr(document, "MAX_DOCUMENT_BYTES", 1000)
    large_string = json.dumps("x" * 600)
    for _ in range(2):
        engine_client("JSON.SET", "d", "$", f'{{"s":{large_string},"a":[]}}')
    for command in ("SET d $.new", "MERGE d $.new", "STRAPPEND d $.s", "ARRAPPEND d $.a"):
        assert "would exceed" in get_error_message(
            engine_client(*f"JSON.{command}".split(), large_string)
        )
    assert "would exceed" in get_error_message(
        engine_client("JSON.MERGE", "d", "$", f'{{"new":{large_string}}}')
    )
    engine_client("JSON.DEL d $.s")
    assert engine_client("JSON.ARRAPPEND", "d", "$.a", large_string) == [1]


def test_json_debug_help_succeeds_with_client_tracking(engine_client):
    engine_client("HELLO 3")
    engine_client("CLIENT TRACKING ON")
    assert engine_client("JSON.DEBUG HELP")[0].startswith(b"MEMORY")


def test_overlapping_edits_keep_size_estimate_and_stored_rows_consistent():
    rng, client = random.Random(5), StoreCheckingDriver(unload=False).connect()
    paths = ["$", "$..*", "$..a", "$..[0,0]", "$..[?@]", "$.*", "$.new", "$.a[1:]", "$..b.c"]
    values = ['{"a":{"a":null,"b":[]}}', '[[1],"é"]', "{}", "[]", "2", '"s"']
    edits = ["SET", "MERGE", "MSET", "ARRAPPEND", "STRAPPEND", "NUMMULTBY"]
    for step in range(1500):
        if step % 10 == 0 or not client("EXISTS d"):
            client("JSON.SET", "d", "$", '{"a":[1,{"a":[true,"x"],"b":{}}],"b":{"c":2}}')
        name = rng.choice([*edits, "DEL", "CLEAR", "ARRPOP", "TOGGLE"])
        operands = [rng.choice(values)] * (name in edits)
        assert "internal" not in repr(client(f"JSON.{name}", "d", rng.choice(paths), *operands))
        if client("COPY d e REPLACE"):
            assert client("MEMORY USAGE d") == client("MEMORY USAGE e")
