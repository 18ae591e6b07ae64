import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

TOKEN = "correct-token"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
INCR_REQUEST = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "tools/call",
    "params": {"name": "incr", "arguments": {"key": "agent:count"}},
}
# Takes the lock and a job, prints the job's id, and never finishes it.
STALLED_WORKER = """
import asyncio, sys
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

async def run_worker(url, token):
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False)
    async with Client(streamable_http_client(url, http_client=http)) as host:
        read_args = {"key": "agent:jobs", "group": "workers", "consumer": "first", "count": 1}
        (job,) = (await host.call_tool("xreadgroup", read_args)).structured_content["entries"]
        lock_args = {"key": "agent:lock", "value": "first", "ttl": 2}
        assert (await host.call_tool("set", {**lock_args, "nx": True})).structured_content["ok"]
        print(job["id"], flush=True)
        while True:
            await host.call_tool("set", {**lock_args, "ifeq": "first"})
            await asyncio.sleep(0.1)

asyncio.run(run_worker(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def endpoint_url(real_redis):
    flags = "--http-port 0 --http-allow-origin https://App.example/ --max-ttl 3600"
    flags += f" --redis-allow-write-prefix agent: --redis-url {real_redis.url}"
    with subprocess.Popen(
        [sys.executable, "-m", "keyrail", "mcp", *flags.split()],
        env=os.environ | {"KEYRAIL_MCP_TOKEN": f"{TOKEN}\r\n"},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process.stderr.readline().split()[-1]
        finally:
            process.terminate()
        stderr = process.communicate(timeout=30)[1]
    assert TOKEN not in stderr
    assert "Traceback" not in stderr


@contextlib.asynccontextmanager
async def connect_host(url, **options):
    async with (
        httpx2.AsyncClient(headers=AUTHORIZATION, trust_env=False, timeout=30) as http,
        Client(streamable_http_client(url, http_client=http), **options) as host,
    ):
        yield host


def post_request(url, headers):
    headers = {"Accept": "application/json, text/event-stream", **headers}
    return httpx2.post(url, json=INCR_REQUEST, headers=headers, trust_env=False, timeout=30)


@pytest.mark.parametrize("options", [{}, {"mode": "legacy"}], ids=["default", "legacy"])
async def test_client_with_token_calls_tools_on_loopback(endpoint_url, redis_py_client, options):
    assert endpoint_url.startswith("http://127.0.0.1:")
    async with connect_host(endpoint_url, **options) as host:
        assert "xautoclaim" in {tool.name for tool in (await host.list_tools()).tools}
        value = "\0" * 2**20  # 6 MiB of JSON, which is more than the SDK's default limit
        assert not (await host.call_tool("set", {"key": "agent:k", "value": value})).is_error
        assert (await host.call_tool("set", {"key": "other", "value": "v"})).is_error
    assert redis_py_client.keys() == ["agent:k"]


@pytest.mark.parametrize(
    "authorization",
    [None, "Bearer", "Bearer wrong", f"Bearer {TOKEN}x", TOKEN, f"Basic {TOKEN}", b"Bearer \xe9"],
)
def test_missing_or_wrong_token_is_refused(endpoint_url, redis_py_client, authorization):
    response = post_request(endpoint_url, {"Authorization": authorization} if authorization else {})
    assert response.status_code == 401
    assert response.headers["WWW-Authenticate"].startswith("Bearer")
    assert redis_py_client.get("agent:count") is None


@pytest.mark.parametrize("method", ["GET", "DELETE", "OPTIONS"])
def test_token_is_required_for_every_method_and_is_not_read_from_url(endpoint_url, method):
    response = httpx2.request(method, f"{endpoint_url}?access_token={TOKEN}", trust_env=False)
    assert response.status_code == 401


@pytest.mark.parametrize(
    ("origin", "expected_status"),
    [
        ("http://localhost:6274", 200),
        ("https://app.example", 200),
        ("https://other.example", 403),
        ("http://localhost.other.example", 403),
        ("null", 403),
    ],
)
def test_origin_must_be_loopback_or_allowed(endpoint_url, redis_py_client, origin, expected_status):
    response = post_request(endpoint_url, {**AUTHORIZATION, "Origin": origin})
    assert response.status_code == expected_status
    assert redis_py_client.exists("agent:count") == (expected_status == 200)


def test_invalid_http_settings_exit_with_usage_error(cli, monkeypatch):
    def get_error(*args):
        result = cli("mcp", "--redis-url", "memory://", *args)
        assert result.status == 2
        return result.stderr

    monkeypatch.setenv("KEYRAIL_MCP_TOKEN", " ")
    assert "set KEYRAIL_MCP_TOKEN" in get_error("--http-port", 0)
    monkeypatch.setenv("KEYRAIL_MCP_TOKEN", "two words")
    assert "printable ASCII" in get_error("--http-port", 0)
    monkeypatch.setenv("KEYRAIL_MCP_TOKEN", TOKEN)
    assert "from 0 to 65535" in get_error("--http-port", 70_000)
    assert "must not be empty" in get_error("--http-port", 0, "--http-host", "")
    assert "require --http-port" in get_error("--http-allow-origin", "https://app.example")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port_flags = ("--http-port", listener.getsockname()[1])
        for origin in ("app.example", "*", "https://app.example/chat"):
            assert "a scheme and a host" in get_error(*port_flags, "--http-allow-origin", origin)
        assert "already in use" in get_error("--http-port", listener.getsockname()[1])


async def test_second_client_finishes_job_of_killed_client(endpoint_url, redis_py_client):
    async def call_tool(tool, **arguments):
        result = await host.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return json.loads(result.content[0].text)

    async def acquire_lock():
        return (await call_tool("set", key="agent:lock", value="second", ttl=60, nx=True))["ok"]

    group = {"key": "agent:jobs", "group": "workers"}
    async with connect_host(endpoint_url) as host:
        await call_tool("xgroup_create", **group)
        job_id = (await call_tool("xadd", key="agent:jobs", fields={"task": "resize"}))["id"]
        worker = await asyncio.create_subprocess_exec(
            sys.executable, "-c", STALLED_WORKER, endpoint_url, TOKEN, stdout=subprocess.PIPE
        )
        try:
            assert (await worker.stdout.readline()).decode().strip() == job_id
            assert not await acquire_lock()
            assert await call_tool("delete", key="agent:lock", ifeq="second") == {"deleted": 0}
            assert (await call_tool("xreadgroup", **group, consumer="second"))["entries"] == []
            early_claim = await call_tool("xautoclaim", **group, consumer="second", min_idle_s=60)
            assert early_claim["entries"] == []
        finally:
            worker.kill()
            await worker.wait()
        async with asyncio.timeout(60):
            while not await acquire_lock():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        (pending_entry,) = (await call_tool("xpending", **group))["entries"]
        assert (pending_entry["id"], pending_entry["consumer"]) == (job_id, "first")
        claim = await call_tool("xautoclaim", **group, consumer="second", min_idle_s=1)
        assert claim["entries"] == [{"id": job_id, "fields": {"task": "resize"}}]
        steps = [
            {"verb": "hset", "args": ["agent:results", job_id, "done"]},
            {"verb": "xack", "args": {**group, "ids": [job_id]}},
            {"verb": "delete", "args": {"key": "agent:lock", "ifeq": "second"}},
        ]
        assert (await call_tool("transaction", steps=steps))["results"] == [1, 1, 1]
    assert redis_py_client.hgetall("agent:results") == {job_id: "done"}
    assert redis_py_client.xpending("agent:jobs", "workers")["pending"] == 0
