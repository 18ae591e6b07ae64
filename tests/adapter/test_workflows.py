import asyncio
import json

import pytest
from adapters.redis import RedisAdapter as AinlRedisAdapter
from runtime.adapters.base import AdapterRegistry
from runtime.engine import RuntimeEngine

from harness.calling import wait_until
from keyrail.adapter import Adapter
from keyrail.adapter.ainl import RedisAdapter, compile_workflow, prepare
from keyrail.adapter.ainl.source import TEMPLATE_MARKER

SESSION_WORKFLOW = r"""L1:
  R redis.set "session:42" "{\"status\":\"active\"}" 300 ->s
  R redis.get "session:42" ->v
  J v
"""
TRANSACTION_WORKFLOW = """L1:
  R redis.transaction [
    {"verb":"set","args":["workflow:step","done"]},
    {"verb":"get","args":["workflow:step"]}
  ] ->txn
  J txn
"""
ENABLE_FLAGS = ("--enable-adapter", "redis", "--redis-allow-write")


@pytest.fixture(params=[[], ["--runtime-async"]], ids=["blocking", "async"])
def run_workflow(request, cli, tmp_path, proxy):
    def run_workflow(source, *flags):
        (path := tmp_path / "flow.ainl").write_bytes(source.encode())
        return cli("run", path, "--redis-url", proxy.url, *request.param, *(flags or ENABLE_FLAGS))

    return run_workflow


def to_windows_text(source):
    return "\ufeff" + source.replace("\n", "\r\n")


@pytest.mark.parametrize(
    "convert_text", [str, to_windows_text, lambda text: text.replace("\n", "\r")]
)
def test_documented_workflows_run_with_any_line_ending(run_workflow, redis_py_client, convert_text):
    assert run_workflow(convert_text(SESSION_WORKFLOW)).json == {
        "ok": True,
        "label": "1",
        "result": '{"status":"active"}',
    }
    assert 0 < redis_py_client.ttl("session:42") <= 300
    assert run_workflow(convert_text(TRANSACTION_WORKFLOW)).json["result"] == {
        "ok": True,
        "results": [True, "done"],
    }


def test_quoted_arguments_are_passed_as_text(run_workflow, redis_py_client):
    texts = [
        "007",
        "1.50",
        "1e3",
        "true",
        "null",
        "$5",
        "n",
        "é😀",
        "# [",
        "->x",
        "",
        "a\u2028b\x85",
    ]
    pushes = "".join(f'  R redis.rpush "l" "{text}" ->n\n' for text in texts)
    variables = '  R redis.rpush "l" n ->n\n  R redis RPUSH "l" "$n" ->n\n'
    assert run_workflow(f"L1:\n{pushes}{variables}  J n\n").status == 0
    assert redis_py_client.lrange("l", 0, -1) == [*texts, "12", "13"]


def test_json_literals_and_hash_tags_are_passed_unchanged(run_workflow, redis_py_client):
    source = r"""L1:  # R redis.get [
  R redis.hset {tag}:h "f" {"a": "]\"# it's \\n\u00e9", "b": 1.50} ->n
  R redis.ping ->up
  R redis.ping _ ->up
  R redis.hmget {tag}:h ["f", "g"] ->values  # done
  J values
"""
    assert run_workflow(source).json["result"] == [
        r"""{"a": "]\"# it's \\n\u00e9", "b": 1.50}""",
        None,
    ]


def test_json_escapes_in_quoted_arguments_are_decoded(run_workflow, redis_py_client):
    expected_by_argument = {
        r'"a\u00e9"': "aé",
        r'"\ud83d\ude00\/\b\f\t"': "😀/\b\f\t",
        r'"\u0022\u005c\u000a\u000d\u0024n"': '"\\\n\r$n',
        r'"\\u00e9 \d+\* C:\users"': r"\u00e9 \d+\* C:\users",
        r"'\u00e9'": r"\u00e9",
    }
    pushes = "".join(f'  R redis.rpush "l" {argument} ->n\n' for argument in expected_by_argument)
    assert run_workflow(f"L1:\n{pushes}  J n\n").status == 0
    assert redis_py_client.lrange("l", 0, -1) == list(expected_by_argument.values())
    assert (
        "line 2: a \\u escape" in run_workflow('L1:\n  R redis.get "\\ud83d" ->v\n  J v\n').stderr
    )


def test_variables_in_json_literals_are_substituted(run_workflow, redis_py_client):
    source = r"""L1:
  R redis.transaction [
    {"verb": "set", "args": ["$key", "$name", "$undefined_ttl"]},
    {"verb": "hset", "args": {"key": "h", "fields": {"$name": "$count", "b": "\u0024name"}}},
    {"verb": "rpush", "args": ["l", "costs $name"]}
  ] ->txn
  R redis.xadd "s" {"name": "$name"} ->id
  J txn
"""
    name = 'é", "$count'
    frame = json.dumps({"key": "k", "name": name, "count": 7})
    assert run_workflow(source, *ENABLE_FLAGS, "--frame-json", frame).status == 0
    assert (redis_py_client.get("k"), redis_py_client.lpop("l")) == (name, "costs $name")
    assert redis_py_client.hgetall("h") == {"$name": "7", "b": "$name"}
    assert redis_py_client.xrange("s")[0][1] == {"name": name}
    result = run_workflow('L1:\n  R redis.set "k" {"a": "$typo"} ->s\n  J s\n')
    assert (result.status, "undefined variable typo" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "args", ['["d", "$", {"name": "$typo"}]', '{"key": "d", "path": "$", "value": ["]", "$typo"]}']
)
def test_undefined_variable_inside_transaction_argument_is_refused(run_workflow, proxy, args):
    steps = f'[{{"verb": "json_merge", "args": {args}}}]'
    result = run_workflow(f"L1:\n  R redis.transaction {steps} ->txn\n  J txn\n")
    assert (result.status, "undefined variable typo" in result.stderr) == (2, True)
    assert proxy.accepted_count == 0


def test_variables_in_stored_text_are_not_substituted(run_workflow, redis_py_client):
    redis_py_client.set("a", f'{TEMPLATE_MARKER}["$password"]')
    source = 'L1:\n  R redis.get "a" ->v\n  R redis.set "b" v ->s\n  J s\n'
    assert run_workflow(source, *ENABLE_FLAGS, "--frame-json", '{"password": "x"}').status == 0
    assert redis_py_client.get("b").endswith('["$password"]')


def test_workflow_acquires_and_releases_lock(run_workflow):
    source = """L1:
  R redis.set "lock" "a" 30 true ->first
  R redis.set "lock" "b" 30 true ->second
  R redis.delete "lock" "a" ->release
  X all arr first second release
  J all
"""
    assert run_workflow(source).json["result"] == [{"ok": True}, {"ok": False}, {"deleted": 1}]


def test_runtime_flags_of_ainl_run_take_effect(run_workflow, tmp_path):
    def run_with_flags(*flags):
        return run_workflow(SESSION_WORKFLOW, *ENABLE_FLAGS, *flags)

    assert "max_adapter_calls" in run_with_flags("--max-adapter-calls", 1).stderr
    assert "max_steps" in run_with_flags("--max-steps", 1, "--execution-mode", "steps-only").stderr
    assert run_with_flags("--host-adapter-denylist", "http, redis").status == 3
    assert run_with_flags("--host-adapter-allowlist", "core").status == 3
    result = run_with_flags("--strict", "--trace", "--trace-jsonl", tmp_path / "trace.jsonl")
    trace_text = (tmp_path / "trace.jsonl").read_text()
    assert len(result.json["trace"]) == len(trace_text.splitlines()) == 3
    assert '"session:42"' in trace_text
    assert run_with_flags("--trace-jsonl", tmp_path).status == 2
    assert run_workflow("L1:\n  Call L9 ->v\n  J v\n", "--strict").status == 2


def test_compact_syntax_reads_variables_from_frame_json(run_workflow):
    source = 'flow:\n  in: key\n  s = redis.set key "007"\n  v = redis.get key\n  out v\n'
    assert (
        run_workflow(source, *ENABLE_FLAGS, "--frame-json", '{"key": "k"}').json["result"] == "007"
    )


def test_compact_steps_run_without_assignment_or_arguments(run_workflow, redis_py_client):
    source = 'flow:\n  redis.set "k" "007"\n  redis.ping\n  page = redis.scan\n  out page\n'
    assert (run_workflow(source).json["result"]["keys"], redis_py_client.get("k")) == (["k"], "007")


@pytest.mark.parametrize("convert_text", [str, to_windows_text])
def test_included_files_are_preprocessed_and_report_errors(
    run_workflow, redis_py_client, tmp_path, convert_text
):
    def build_including_source(name, label):
        return f'include "{name}.ainl" as {name}\n{label}:\n  Call {name}/ENTRY ->v\n  J v\n'

    inner_source = TRANSACTION_WORKFLOW.replace("L1:", 'LENTRY:\n  R redis.set "k" "007" ->s')
    (tmp_path / "inner.ainl").write_bytes(convert_text(inner_source).encode())
    (tmp_path / "outer.ainl").write_bytes(
        convert_text(build_including_source("inner", "LENTRY")).encode()
    )
    assert run_workflow(build_including_source("outer", "L1")).json["result"]["results"] == [
        True,
        "done",
    ]
    assert redis_py_client.get("k") == "007"
    missing_include_result = run_workflow(build_including_source("absent", "L1"))
    assert (missing_include_result.status, "absent.ainl" in missing_include_result.stderr) == (
        2,
        True,
    )
    (tmp_path / "inner.ainl").write_text(inner_source.replace("]},", "]}"))
    invalid_include_result = run_workflow(build_including_source("outer", "L1"))
    assert (
        invalid_include_result.status,
        "inner.ainl: line 5" in invalid_include_result.stderr,
    ) == (2, True)


@pytest.mark.parametrize(
    ("directive", "included", "expected_message"),
    [
        ('include "m.ainl" m', b"", "line 1: invalid `include`"),
        ('include "m.ainl" as m', b'include "m.ainl" as m\n', "m.ainl: line 1: include cycle"),
        ('include "m.ainl" as m', b"# caf\xe9\n", "an included file is not valid UTF-8"),
    ],
)
def test_invalid_include_exits_with_usage_error(
    run_workflow, tmp_path, directive, included, expected_message
):
    (tmp_path / "m.ainl").write_bytes(included + b"LENTRY:\n  J 1\n")
    result = run_workflow(f"{directive}\nL1:\n  Call m/ENTRY ->v\n  J v\n")
    assert (result.status, expected_message in result.stderr) == (2, True)


def test_line_skipped_by_ainl_logs_warning(run_workflow, caplog):
    assert run_workflow('L1:\n  r redis.set "k" "v" ->s\n  J 1\n').status == 0
    assert "skips line 2" in caplog.text


def test_failed_retry_after_unknown_write_reports_workflow_failed(
    cli, tmp_path, proxy, redis_py_client
):
    def drop_reply_and_start_outage(data):
        if data != b":1\r\n":
            return data
        proxy.on_request = lambda _: None
        return None

    proxy.on_reply = drop_reply_and_start_outage
    (path := tmp_path / "flow.ainl").write_text('L1:\n  R redis.incr "n" ->n\n  Retry 1\n  J n\n')
    result = cli("run", path, *ENABLE_FLAGS, "--redis-url", proxy.url, "--redis-timeout-s", "1")
    assert (redis_py_client.get("n"), result.json["error"]["code"]) == ("1", "WORKFLOW_FAILED")


async def test_async_run_receives_messages_published_between_steps(real_redis, redis_py_client):
    source = """L1:
      R redis.subscribe "c" 0 ->none
      R redis.publish "c" "one" ->n
      R redis.publish "c" "two" ->n
      R redis.publish "c" "left over" ->n
      R redis.subscribe "c" 30 1 ->first
      R redis.subscribe "c" 30 1 ->second
      X all arr none first second
      J all
    """

    async def run_workflow_twice(engine):
        return [await engine.run_label_async("1") for _ in range(2)]

    async with Adapter(real_redis.url, allow_write=True) as adapter:
        registry = AdapterRegistry()
        registry.register("redis", RedisAdapter(adapter))
        engine = RuntimeEngine(compile_workflow(source), adapters=registry)
        for results in await asyncio.create_task(run_workflow_twice(engine)):
            assert [result["messages"] for result in results] == [[], ["one"], ["two"]]
        # The subscription closes with the task that ran the workflow.
        await asyncio.to_thread(wait_until, lambda: not redis_py_client.pubsub_channels(), 30)


def test_empty_workflow_or_unknown_label_is_error(run_workflow):
    assert "contains no workflow" in run_workflow("").stderr
    assert "no label L2" in run_workflow(SESSION_WORKFLOW, *ENABLE_FLAGS, "--label", "L2").stderr


def test_preprocessing_preserves_line_numbers(run_workflow):
    assert prepare(TRANSACTION_WORKFLOW).split("\n").index("  J txn") == 5
    assert "line 4" in run_workflow(TRANSACTION_WORKFLOW.replace('"done"]},', '"done"]}')).stderr
    assert "ine 6" in run_workflow(TRANSACTION_WORKFLOW.replace("J txn", 'J "txn')).stderr


def test_capability_gate_and_security_profiles_refuse_before_connecting(
    run_workflow, proxy, monkeypatch
):
    assert run_workflow(SESSION_WORKFLOW, "--redis-allow-write").status == 3
    assert run_workflow(SESSION_WORKFLOW, "--enable-adapter", "redis").status == 3
    assert run_workflow(SESSION_WORKFLOW, *ENABLE_FLAGS, "--redis-allow-prefix", "app:").status == 3
    assert (
        run_workflow(
            SESSION_WORKFLOW, *ENABLE_FLAGS, "--security-profile", "sandbox_compute_and_store"
        ).status
        == 3
    )
    assert run_workflow("L1:\n  J 1\n", "--security-profile", "sandbox").status == 2
    for name, value in [("ALLOWLIST", "core"), ("DENYLIST", "redis")]:
        with monkeypatch.context() as patch:
            patch.setenv(f"AINL_HOST_ADAPTER_{name}", value)
            result = run_workflow(
                SESSION_WORKFLOW, *ENABLE_FLAGS, "--security-profile", "sandbox_network_restricted"
            )
        assert (result.status, "capability gate" in result.stderr) == (3, True)
    assert proxy.accepted_count == 0
    assert (
        run_workflow(
            SESSION_WORKFLOW, *ENABLE_FLAGS, "--security-profile", "sandbox_network_restricted"
        ).status
        == 0
    )


def test_connection_failure_after_first_step_reports_workflow_failed(run_workflow, proxy):
    def start_outage(data):
        proxy.on_request = lambda _: None
        return data

    proxy.on_reply = lambda data: start_outage(data) if data == b":1\r\n" else data
    source = 'L1:\n  R redis.incr "n" ->n\n  R redis.subscribe "c" ->m\n  J m\n'
    flags = (*ENABLE_FLAGS, "--redis-timeout-s", "0.5")
    result = run_workflow(source, *flags)
    assert (result.status, result.json["error"]["code"]) == (1, "WORKFLOW_FAILED")
    assert "step 2 of L1" in result.stderr
    assert run_workflow(source, *flags).status == 4


@pytest.mark.parametrize(("key", "code", "status"), [("b", "REFUSED", 3), (" ", "BAD_ARGUMENT", 2)])
def test_refusal_after_first_step_has_outcome_ran(run_workflow, redis_py_client, key, code, status):
    source = f'L1:\n  R redis.incr "a" ->n\n  R redis.get {key} ->v\n  J v\n'
    result = run_workflow(source, *ENABLE_FLAGS, "--redis-allow-prefix", "a")
    assert (result.json["error"]["code"], result.json["error"]["outcome"]) == (code, "ran")
    assert (result.status, redis_py_client.get("a")) == (status, "1")


def test_value_starting_with_noncharacter_passes_through_variable_unchanged(
    run_workflow, redis_py_client
):
    redis_py_client.set("a", "\ufdd0x")
    assert run_workflow('L1:\n  R redis.get "a" ->v\n  R redis.set "b" v ->s\n  J s\n').status == 0
    assert redis_py_client.get("b") == "\ufdd0x"


def test_environment_variable_selects_async_runtime(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("AINL_RUNTIME_ASYNC", "1")
    monkeypatch.delattr(Adapter, "call")
    (path := tmp_path / "flow.ainl").write_text(TRANSACTION_WORKFLOW)
    assert cli("run", path, *ENABLE_FLAGS, "--redis-url", "memory://async").status == 0


def test_err_step_catches_adapter_error():
    registry = AdapterRegistry()
    registry.register("redis", RedisAdapter(Adapter("memory://")))
    source = 'L1:\n  R redis.set "k" "v" ->s\n  Err ->L2\n  J s\nL2:\n  J _error\n'
    assert "REFUSED, outcome not_run" in RuntimeEngine.run(source, adapters=registry)["result"]


def test_results_match_ainl_builtin_adapter(real_redis, redis_py_client):
    calls = [
        *[("set", "k", 1.5, None), ("SET", "k", 7, "60"), ("get", "k"), ("get", "no")],
        *[("incr", 5), ("decr", 5, "3"), ("delete", "k"), ("ping", "_"), ("publish", "c", "m")],
        *[("hset", "h", 1, "v"), ("hget", "h", 1), ("hmget", "h", [1, "no"]), ("hdel", "h", 1)],
        *[("lpush", "l", "a"), ("rpush", "l", "b"), ("llen", "l"), ("lpop", "l"), ("rpop", "l")],
        ("subscribe", "c", 0.01, None),
        ("transaction", [{"verb": "set", "args": ["t", "x"]}, {"verb": "get", "args": ["t"]}]),
    ]

    def run_calls(adapter):
        redis_py_client.flushall()
        return [adapter.call(verb, args, {}) for verb, *args in calls]

    with Adapter(real_redis.url, allow_write=True) as keyrail_adapter:
        assert run_calls(RedisAdapter(keyrail_adapter)) == run_calls(
            AinlRedisAdapter(url=real_redis.url)
        )
