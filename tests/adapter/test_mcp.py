import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from unittest.mock import AsyncMock

import jsonschema
import pytest
from mcp import Client, MCPError, StdioServerParameters

from harness.calling import wait_until
from harness.servers import create_real_server
from keyrail.adapter import Adapter
from keyrail.adapter.mcp import create_server
from keyrail.adapter.stdio import MAX_REQUEST_BYTES
from keyrail.adapter.verb import VERBS
from keyrail.client import CLOSE_TIMEOUT_SECONDS

CORE_VERBS = {name for name in VERBS if "json" not in name and "search" not in name}


async def test_stdio_server_returns_results_and_errors_to_host():
    with create_real_server() as redis:
        flags = ["--redis-allow-write", "--redis-allow-prefix", "app:", "--redis-timeout-s", "1"]
        server_parameters = StdioServerParameters(
            command=sys.executable,
            args=["-m", "keyrail", "mcp", *flags],
            env={"AINL_REDIS_URL": redis.url},
        )
        async with Client(server_parameters) as host:

            async def call_tool(tool, **arguments):
                result = await host.call_tool(tool, arguments)
                return result.is_error, json.loads(result.content[0].text)

            assert {tool.name for tool in (await host.list_tools()).tools} == CORE_VERBS
            assert await call_tool("get", key="app:k") == (False, None)
            for value in ['{"a": 1}', "007", "é😀", {"base64": "/wA="}]:
                assert await call_tool("set", key="app:k", value=value, ttl=60) == (
                    False,
                    {"ok": True},
                )
                assert await call_tool("get", key="app:k") == (False, value)
            await call_tool("set", key="app:k", value="x" * 100_000)
            _, stub = await call_tool("get", key="app:k")
            _, continuation = await call_tool(stub["next"]["verb"], **stub["next"]["args"])
            assert (len(stub["value"]), len(continuation["value"])) == (4096, 65536)
            is_error, refusal = await call_tool("get", key="other")
            assert (is_error, refusal["error"]["code"]) == (True, "REFUSED")
            redis.kill()
            is_error, outage = await call_tool("get", key="app:k")
            assert (is_error, outage["ok"]) == (True, False)


async def test_read_only_server_does_not_list_or_run_write_tools():
    async with Adapter("memory://mcp") as adapter, Client(create_server(adapter)) as host:
        tools = (await host.list_tools()).tools
        assert {"get", "scan", "transaction"} <= {tool.name for tool in tools}
        assert all(tool.annotations.read_only_hint for tool in tools)
        assert not {"set", "lpop", "publish", "xreadgroup"} & {tool.name for tool in tools}
        assert (await host.call_tool("set", {"key": "k", "value": "v"})).is_error
        assert (await host.call_tool("get", {"key": "k"})).structured_content == {"result": None}


async def test_tools_have_valid_schemas_and_annotations():
    async with Client(create_server(Adapter("memory://mcp", allow_write=True))) as host:
        tools = {tool.name: tool for tool in (await host.list_tools()).tools}
    for tool in tools.values():
        jsonschema.Draft202012Validator.check_schema(tool.input_schema)
        for schema in tool.input_schema["properties"].values():
            if "default" in schema:
                jsonschema.validate(schema["default"], schema)
        assert tool.description
    assert '"array"}' not in json.dumps(tools["transaction"].input_schema)  # hosts require `items`
    assert tools["set"].input_schema["required"] == ["key", "value"]
    hints = {name: tool.annotations for name, tool in tools.items()}
    assert all(hints[name].destructive_hint for name in ("delete", "lpop", "transaction"))
    assert (hints["get"].read_only_hint, hints["get"].destructive_hint) == (True, False)


@pytest.mark.parametrize("name", ["nothing", "GET", " get"])
async def test_unknown_tool_is_protocol_error(name, tmp_path):
    adapter = Adapter("memory://mcp", audit_log=tmp_path / "audit.jsonl")
    async with adapter, Client(create_server(adapter)) as host:
        with pytest.raises(MCPError) as error:
            await host.call_tool(name, {"key": "k"})
    assert error.value.code == -32602
    record = json.loads((tmp_path / "audit.jsonl").read_text())
    assert (record["verb"], record["outcome"]) == (None, "not_run")


@pytest.mark.parametrize("document", [1, {"result": 1}])
async def test_structured_content_wraps_scalars_and_objects_that_resemble_wrapper(document):
    adapter = Adapter("memory://mcp")
    adapter.call_async = AsyncMock(return_value=document)
    async with Client(create_server(adapter)) as host:
        assert (await host.call_tool("json_get", {})).structured_content == {"result": document}


async def test_integers_beyond_javascript_precision_are_returned_as_text(redis_url):
    large_integer = 725653563933458433
    steps = [{"verb": "incr", "args": ["a", 2**53 - 1]}, {"verb": "decr", "args": ["b", 2**53]}]
    async with (
        Adapter(redis_url, allow_write=True) as adapter,
        Client(create_server(adapter)) as host,
    ):
        result = await host.call_tool("incr", {"key": "n", "by": str(large_integer)})
        assert result.structured_content == {"result": str(large_integer)}
        assert json.loads(result.content[0].text) == str(large_integer)
        result = await host.call_tool("transaction", {"steps": steps})
        assert result.structured_content["results"] == [2**53 - 1, str(-(2**53))]
        assert await adapter.call_async("incr", ["n", 0]) == large_integer


async def list_tool_names(url, **options):
    async with Adapter(url, **options) as adapter, Client(create_server(adapter)) as host:
        return {tool.name for tool in (await host.list_tools()).tools}


async def test_tool_list_has_only_verbs_that_server_and_limits_allow(redis_url):
    assert await list_tool_names(redis_url, allow_write=True) == CORE_VERBS
    assert VERBS.keys() - await list_tool_names("memory://mcp", allow_write=True) == {
        "search",
        "search_info",
        "vector_search",
    }
    tool_names = await list_tool_names(redis_url, allow_write=True, deny_verbs=["delete"])
    assert CORE_VERBS - tool_names == {"delete", "hdel", "lpop", "rpop", "srem", "zrem"}


async def test_tool_list_hides_nothing_while_server_is_unreachable(proxy):
    proxy.drop_traffic()
    assert await list_tool_names(proxy.url, allow_write=True, timeout_s=0.1) == set(VERBS)


def test_instructions_state_limits_without_namespace():
    limits = {"allow_prefixes": "team:app:", "allow_write_prefixes": "team:agent:", "max_ttl": 60}
    instructions = create_server(Adapter("memory://mcp", namespace="team", **limits)).instructions
    assert instructions.splitlines()[1:] == [
        "Keys and channels must start with one of: app:, agent:",
        "Written keys and channels must start with one of: agent:",
        "Every written key expires within 60 seconds.",
    ]


def build_command(url):
    flags = ["--redis-url", url, "--redis-allow-write", "--max-output-bytes", "1000000"]
    return [sys.executable, "-m", "keyrail", "mcp", *flags]


async def test_calls_run_concurrently_and_cancellation_closes_subscription(
    real_redis, redis_py_client
):
    async def check_round_trip(index):
        value = f"{index}é" * 100_000  # more than a pipe holds
        await host.call_tool("set", {"key": f"k{index}", "value": value})
        result = await host.call_tool("get", {"key": f"k{index}"})
        return result.structured_content["result"] == value

    program, *args = build_command(real_redis.url)
    async with Client(StdioServerParameters(command=program, args=args)) as host:
        subscribe_task = asyncio.create_task(
            host.call_tool("subscribe", {"channel": "c", "timeout_s": 60})
        )
        await asyncio.to_thread(wait_until, redis_py_client.pubsub_channels, 30)
        assert all(await asyncio.gather(*map(check_round_trip, range(20))))
        subscribe_task.cancel()
        await asyncio.to_thread(wait_until, lambda: not redis_py_client.pubsub_channels(), 30)


PING = b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\r\n'


@pytest.mark.parametrize(("trigger", "status"), [("input", 0), ("output", 0), ("Ctrl-C", 130)])
def test_server_exits_without_stderr_output_on_closed_stream_or_sigint(trigger, status):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A shell starts a background job with SIGINT ignored.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        build_command("memory://"), bufsize=0, preexec_fn=restore_sigint, **pipes
    ) as process:
        process.stdin.write(PING)
        assert json.loads(process.stdout.readline())["id"] == 1
        if trigger == "input":
            process.stdin.close()
        elif trigger == "output":
            process.stdout.close()
            process.stdin.write(PING)
        else:
            process.send_signal(signal.SIGINT)
        assert (process.wait(15), process.stderr.read()) == (status, b"")


def build_requests(*calls):
    """Return the MCP handshake followed by a tools/call request for each (tool, arguments) pair."""
    client = {"name": "script", "version": "1"}
    initialize_params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    messages = [
        {"id": 0, "method": "initialize", "params": initialize_params},
        {"method": "notifications/initialized"},
    ]
    for request_id, (name, arguments) in enumerate(calls, 1):
        params = {"name": name, "arguments": arguments}
        messages.append({"id": request_id, "method": "tools/call", "params": params})
    return "\n".join(
        json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False) for message in messages
    )


@pytest.mark.parametrize("stream_type", ["pipes", "files"])
def test_requests_sent_just_before_eof_get_responses(
    real_redis, redis_py_client, tmp_path, stream_type
):
    requests = build_requests(("lpop", {"key": "l"}))
    redis_py_client.rpush("l", "job")
    run_server = partial(subprocess.run, build_command(real_redis.url), text=True, check=True)
    if stream_type == "pipes":
        output = run_server(input=requests, stdout=subprocess.PIPE).stdout
    else:
        (tmp_path / "in").write_text(requests)
        with (tmp_path / "in").open() as stdin, (tmp_path / "out").open("w") as stdout:
            run_server(stdin=stdin, stdout=stdout)
        output = (tmp_path / "out").read_text()
    _, pop_response = map(json.loads, output.splitlines())
    assert pop_response["result"]["structuredContent"] == {"result": "job"}


def run_requests(url, requests):
    result = subprocess.run(build_command(url), input=requests, capture_output=True, check=True)
    responses = map(json.loads, result.stdout.splitlines())
    return {response["id"]: response for response in responses}, result.stderr


def test_slow_reader_receives_every_response_after_eof(real_redis, redis_py_client):
    redis_py_client.rpush("l", *["x" * 100_000] * 5)
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(build_command(real_redis.url), text=True, **pipes) as process:
        process.stdin.write(build_requests(*[("lpop", {"key": "l"})] * 5))
        process.stdin.close()
        wait_until(lambda: not redis_py_client.exists("l"), 60)
        time.sleep(2.5 * CLOSE_TIMEOUT_SECONDS)
        assert process.stdout.read().count("x" * 100_000) == 10  # as text, and as structure


def test_first_request_is_parsed_after_byte_order_mark():
    responses, _ = run_requests("memory://", build_requests(("ping", {})).encode("utf-8-sig"))
    assert responses.keys() == {0, 1}


def test_oversized_request_stops_server_after_earlier_responses():
    requests = build_requests(("ping", {})).encode() + b"\n" + b" " * (MAX_REQUEST_BYTES + 1)
    result = subprocess.run(
        build_command("memory://"), input=requests, capture_output=True, check=False
    )
    assert [json.loads(line)["id"] for line in result.stdout.splitlines()] == [0, 1]
    assert result.returncode
    assert b"the request exceeds 268,435,456 bytes" in result.stderr
    assert b"Traceback" not in result.stderr


def test_non_utf8_request_is_rejected_and_not_stored_or_logged(real_redis, redis_py_client):
    requests = build_requests(("set", {"key": "k", "value": "secrét"}), ("ping", {}))
    responses, stderr = run_requests(real_redis.url, requests.encode("latin-1"))
    assert "error" in responses[1]
    assert "result" in responses[2]
    assert redis_py_client.get("k") is None
    assert b"secr" not in stderr


def test_stdout_blocking_mode_is_restored_on_exit():
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor), open(write_descriptor, "w") as stdout:
        subprocess.run(build_command("memory://"), input=PING, stdout=stdout, check=True)
        assert os.get_blocking(write_descriptor)
