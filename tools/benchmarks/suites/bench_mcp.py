"""Benchmark `keyrail mcp` against Redis's own MCP server, using the SDK's client over stdio.

The CPU figures are those of the client process, not of the servers.
"""

import asyncio
import os
import subprocess
import sys
import time
import venv
from contextlib import asynccontextmanager
from functools import partial

from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from benchmarks import measure, startup
from harness import programs
from harness.servers import create_real_server

PEER, PEER_VERSION = "redis-mcp-server", "0.5.1"
VALUES = {"100 B": "x" * 100, "100 kB": "x" * 100_000}


def install_peer():
    """Return the peer's executable, in its own virtual environment: it requires an older SDK."""
    venv_directory = programs.CACHE_DIRECTORY / f"{PEER}-{PEER_VERSION}"
    if not (executable := venv_directory / "bin" / PEER).exists():
        venv.create(venv_directory, with_pip=True)
        install = [venv_directory / "bin" / "pip", "install", "--quiet", f"{PEER}=={PEER_VERSION}"]
        subprocess.run(install, check=True, stdout=sys.stderr)
    return str(executable)


def build_server_parameters(url, env):
    # Raise the output limit, so that both servers return the large value in full.
    limit_args = ["--redis-allow-write", "--max-output-bytes", "1000000"]
    commands = {
        "keyrail": [sys.executable, "-m", "keyrail", "mcp", "--redis-url", url, *limit_args],
        PEER: [install_peer(), "--url", url],
    }
    return {
        name: StdioServerParameters(command=command, args=args, env=env)
        for name, (command, *args) in commands.items()
    }


@asynccontextmanager
async def connect_host(server):
    with open(os.devnull, "w") as log:  # noqa: ASYNC230
        # Both servers support this handshake, so the peer's time includes no failed attempt.
        async with Client(stdio_client(server, errlog=log), mode="legacy") as host:
            yield host


async def call_tool(host, tool, **arguments):
    result = await host.call_tool(tool, arguments)
    assert not result.is_error
    return result.structured_content


def time_first_result(runner, server):
    async def measure_startup():
        start_time = time.perf_counter()
        async with connect_host(server) as host:
            await call_tool(host, "get", key="bench:key")
            return time.perf_counter() - start_time

    return runner.run(measure_startup())


def benchmark_tools(runner, hosts):
    table = measure.ComparisonTable()
    for size, value in VALUES.items():
        for tool, arguments in {"set": {"value": value}, "get": {}}.items():
            calls = {
                name: partial(call_tool, host, tool, key="bench:key", **arguments)
                for name, host in hosts.items()
            }
            if tool == "get":
                assert all(
                    runner.run(tool_call()) == {"result": value} for tool_call in calls.values()
                )
            for callers, task_count in {"one caller": 1, "16 callers": 16}.items():
                make_benchmark = partial(
                    measure.make_async_benchmark, runner, task_count=task_count, is_slow=True
                )
                benchmarks = {name: make_benchmark(tool_call) for name, tool_call in calls.items()}
                table.add_row(f"MCP {tool} of {size}, {callers}", benchmarks)


def run_suite():
    with (
        create_real_server() as redis,
        asyncio.Runner() as runner,
        startup.create_environment() as env,
    ):
        parameters_by_name = build_server_parameters(redis.url, env)
        hosts, ready_barrier, done_event = (
            {},
            asyncio.Barrier(len(parameters_by_name) + 1),
            asyncio.Event(),
        )

        async def hold_connection(name):  # the SDK's client must be entered and left in one task
            async with connect_host(parameters_by_name[name]) as hosts[name]:
                await ready_barrier.wait()
                await done_event.wait()

        connection_tasks = [
            runner.get_loop().create_task(hold_connection(name)) for name in parameters_by_name
        ]
        runner.run(asyncio.wait_for(ready_barrier.wait(), 60))
        benchmark_tools(runner, hosts)
        done_event.set()
        runner.run(asyncio.wait(connection_tasks))
        launchers = {
            name: partial(time_first_result, runner, parameters)
            for name, parameters in parameters_by_name.items()
        }
        startup.print_table({"MCP, start to first result": launchers}, round_count=5)
