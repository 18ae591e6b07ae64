import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from keyrail import extras
from keyrail.adapter.verb import VERBS


@pytest.fixture
def call(cli, proxy):
    return lambda *args, **kwargs: cli("call", "--redis-url", proxy.url, *args, **kwargs)


@pytest.mark.parametrize("text", ["007", '{"a": 1}', "-5", "", "null", "[1]", "é😀", "a b", "@x"])
def test_arguments_are_stored_as_text_without_parsing(call, redis_py_client, text):
    assert call("set", "k", text, "300", "--redis-allow-write").json == {"ok": True}
    assert call("get", "k").json == redis_py_client.get("k") == text


def test_exit_status_depends_on_error_code_and_outcome(call, proxy, redis_py_client):
    def get_failure(*args):
        result = call(*args)
        assert result.stderr.startswith("keyrail: ")
        return result.status, result.json["error"]["code"], result.json["error"]["outcome"]

    redis_py_client.set("text", "x")
    assert call("get", "missing")[:2] == (0, "null\n")
    assert get_failure("llen", "text") == (1, "WRONGTYPE", "ran")
    assert get_failure("get") == (2, "BAD_ARGUMENT", "not_run")
    assert get_failure("get", "k", "--redis-allow-prefix", "") == (2, "BAD_CONFIG", "not_run")
    assert get_failure("lpop", "k") == (3, "REFUSED", "not_run")
    prefixes = ["--redis-allow-prefix", "a:", "--redis-allow-prefix", "b:"]
    assert [call("get", key, *prefixes).status for key in ("a:1", "b:1", "c:1")] == [0, 0, 3]
    assert get_failure("ping", "--security-profile", "sandbox_compute_and_store")[0] == 3
    proxy.on_reply = lambda data: None if data == b":1\r\n" else data
    assert get_failure("incr", "n", "--redis-allow-write") == (5, "CONNECTION_FAILED", "unknown")
    proxy.on_request = lambda _: None
    status, _, outcome = get_failure("get", "k", "--redis-timeout-s", "0.1")
    assert (status, outcome) == (4, "not_run")


def test_json_arguments_accept_bom_and_crlf_but_not_utf16(call, tmp_path):
    steps = [{"verb": "set", "args": ["k", "é😀"]}, {"verb": "get", "args": {"key": "k"}}]
    text = "\ufeff" + json.dumps(steps, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (path := tmp_path / "steps.json").write_bytes(text.encode())
    for json_args in (["--json", f"@{path}"], ["--json", "-"], ["--json", text], [text]):
        result = call("transaction", *json_args, "--redis-allow-write", stdin=text.encode())
        assert result.json == {"ok": True, "results": [True, "é😀"]}
    assert "save it as UTF-8" in call("get", "--json", "-", stdin=text.encode("utf-16")).stderr


def test_binary_values_round_trip_as_base64(call):
    call("set", "--json", '["k", {"base64": "/wA="}]', "--redis-allow-write")
    assert call("get", "k").json == {"base64": "/wA="}
    call("set", "k", "\udcff", "--redis-allow-write")
    assert call("get", "k").json == {"base64": "/w=="}


def test_help_lists_examples_and_every_verb(cli):
    text = cli("call", "--help").stdout
    assert "keyrail call get session:42" in text
    assert all(verb.usage in " ".join(text.split()) for verb in VERBS.values())


def test_call_command_does_not_import_slow_modules(real_redis):
    command = [sys.executable, "-X", "importtime", "-m", "keyrail", "call", "ping"]
    result = subprocess.run(
        [*command, "--redis-url", real_redis.url], capture_output=True, text=True
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.stdout, "msgspec" in imported_modules) == ("true\n", True)
    assert not imported_modules & {
        "asyncio",
        "ssl",
        "rich",
        "mcp",
        "lupa",
        "keyrail.server.engine.engine",
    }


@pytest.mark.parametrize(
    ("args", "module", "extra"), [(["mcp"], "mcp", "mcp"), (["run", "x"], "compiler_v2", "ainl")]
)
def test_missing_extra_error_includes_install_command(cli, monkeypatch, args, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    result = cli(*args)
    assert (result.status, extras.get_install_hint(extra) in result.stderr) == (2, True)


def test_install_command_matches_requirement_of_each_extra():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared_extras = project["optional-dependencies"]
    for extra in declared_extras.keys() - {"all"}:
        command = shlex.split(extras.get_install_hint(extra).partition("add it with:")[2])
        assert (sys.executable in command, command[-1:]) == (True, declared_extras[extra])


@pytest.mark.parametrize(
    "args",
    [
        ["redis://:hunter2@host"],
        ["mcp", "redis://:hunter2@host"],
        ["call", "ping", "--redis-pasword=hunter2"],
        ["call", "ping", "--redis-port", "redis://:hunter2@host"],
        ["call", "ping", "--redis-ssl=hunter2"],
        ["call", "ping", "-phunter2"],
        ["run", "flow.ainl", "--enable-adapter=redis://:hunter2@host"],
        ["doctor", "memory://", "redis://:hunter2@host"],
        ["serve", "postgresql://app:hunter2@host"],
    ],
    ids=" ".join,
)
def test_parse_error_does_not_echo_misplaced_password(cli, args):
    result = cli(*args)
    assert (result.status, result.stdout) == (2, "")
    assert "Error" in result.stderr
    assert "hunter2" not in result.stderr


def test_docs_list_usage_and_write_flag_of_every_verb():
    docs_text = (Path(__file__).parents[2] / "docs/reference/verbs.md").read_text("utf-8")
    docs_text = re.sub(r"=[-\d]+\]", "]", docs_text)
    for verb in VERBS.values():
        usage = verb.usage.removesuffix(" [fetch_count]")  # the page describes it once
        assert f"`{usage}`" in docs_text
        assert (f"✎ `{usage}`" in docs_text) == verb.spec.is_write


def test_call_on_memory_url_warns_that_nothing_outlives_process(cli, call):
    result = cli("call", "set", "k", "v", "--redis-url", "memory://cli", "--redis-allow-write")
    assert (result.json, "outlives this process" in result.stderr) == ({"ok": True}, True)
    assert call("ping").stderr == ""


def test_conditions_and_collections_are_accepted_as_text(call):
    def write(*args):
        return call(*args, "--redis-allow-write").json

    assert [write("set", "lock", token, "30", "true")["ok"] for token in "ab"] == [True, False]
    assert [write("delete", "lock", token)["deleted"] for token in "ba"] == [0, 1]
    assert write("hset", "h", '{"a": 1.50, "b": "x"}') == {"updated": 2}
    assert write("hget", "h", "a") == "1.50"
    assert [write("sadd", "s", members)["added"] for members in ("a", '["a", "b", 3]')] == [1, 2]
    assert write("zadd", "z", '{"a": 1.5}') == {"added": 1}
