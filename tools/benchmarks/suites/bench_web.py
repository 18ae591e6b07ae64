"""Benchmark whole requests to a Django site and a FastAPI service, with each cache library.

Each library gets one worker process. The load is a fixed number of keep-alive connections on
loopback, each of which sends its next request when the previous response has arrived.
"""

import asyncio
import contextlib
import itertools
import re
import sys

from benchmarks import measure
from benchmarks.django_environment import BACKENDS, get_environment_variables
from benchmarks.web import USER_COUNT
from harness import packages
from harness.servers import HOST, ServerProcess, create_real_server, find_free_port

CONNECTION_COUNT, THREAD_COUNT = 16, 8
ROUND_SECONDS = 0.5  # a request is slower than a call, and p99 needs many samples
KEEP_ALIVE_SECONDS = "600"
FASTAPI_LIBRARIES = ("keyrail", "glide", "aiocache", "cashews")
CONTENT_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
CHUNKED_BODY_END = b"\r\n0\r\n\r\n"


class WebServer(ServerProcess):
    def kill(self):
        self.process.terminate()  # SIGKILL would orphan gunicorn's worker
        self.process.wait()


def build_gunicorn_command(port):
    return [
        *(packages.install_django_backends(), "-m", "gunicorn", "--bind", f"{HOST}:{port}"),
        *("--threads", str(THREAD_COUNT), "--keep-alive", KEEP_ALIVE_SECONDS),
        *("--no-control-socket", "--graceful-timeout", "1"),
        "benchmarks.web.django_site:application",
    ]


def build_uvicorn_command(port):
    return [
        *(sys.executable, "-m", "uvicorn", "--host", HOST, "--port", str(port)),
        *("--no-access-log", "--timeout-keep-alive", KEEP_ALIVE_SECONDS),
        "benchmarks.web.fastapi_service:application",
    ]


class LoadGenerator:
    """Requests the pages of all users in turn from `port`, and reuses its connections."""

    def __init__(self, port):
        self._port = port
        self._idle_connections = []
        self._user_ids = itertools.cycle(range(USER_COUNT))

    async def send_request(self):
        if self._idle_connections:
            reader, writer = self._idle_connections.pop()
        else:
            reader, writer = await asyncio.open_connection(HOST, self._port)
        writer.write(b"GET /users/%d HTTP/1.1\r\nHost: benchmark\r\n\r\n" % next(self._user_ids))
        headers = await reader.readuntil(b"\r\n\r\n")
        if not headers.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the request failed: {headers.splitlines()[0]}")
        if match := CONTENT_LENGTH.search(headers):
            await reader.readexactly(int(match[1]))
        else:
            await reader.readuntil(CHUNKED_BODY_END)
        self._idle_connections.append((reader, writer))

    async def warm_cache(self):
        for _ in range(USER_COUNT):
            await self.send_request()

    async def close(self):
        for _, writer in self._idle_connections:
            writer.close()
            await writer.wait_closed()


def add_row(runner, case, build_command, libraries, url):
    benchmarks = {}
    with contextlib.ExitStack() as stack:
        for library in libraries:
            port = find_free_port()
            variables = {"BENCHMARK_LIBRARY": library, "BENCHMARK_URL": url}
            env = get_environment_variables() | variables
            stack.enter_context(WebServer(build_command(port), port, env))
            generator = LoadGenerator(port)
            stack.callback(runner.run, generator.close())
            runner.run(generator.warm_cache())
            benchmarks[library] = measure.make_async_benchmark(
                runner, generator.send_request, CONNECTION_COUNT, is_slow=True
            )
        results = measure.run_benchmarks(benchmarks)
    own_result = results.pop(measure.KEYRAIL)
    best_name = max(results, key=lambda name: results[name].rate)
    best_result = results.pop(best_name)
    other_rates = ", ".join(f"{name} {result.rate:,.0f}" for name, result in results.items())
    print(
        f"| {case} | {own_result.rate:,.0f} | {best_name} {best_result.rate:,.0f} "
        f"| {own_result.rate / best_result.rate:.2f}x "
        f"| {own_result.p99_ms:.1f} vs {best_result.p99_ms:.1f} | {other_rates} |",
        flush=True,
    )


def create_latency_proxy(server):
    port = find_free_port()
    command = [sys.executable, "-m", "benchmarks.latency_proxy", str(port), str(server.port)]
    return ServerProcess(command, port, get_environment_variables())


def run_suite():
    measure.ROUND_SECONDS = ROUND_SECONDS
    print("| Case | keyrail requests/s | Best peer /s | Ratio | p99 ms | Others /s |")
    print("|---|--:|--:|--:|--:|---|")
    applications = {
        f"Django, gunicorn with {THREAD_COUNT} threads": (build_gunicorn_command, BACKENDS),
        "FastAPI, uvicorn": (build_uvicorn_command, FASTAPI_LIBRARIES),
    }
    with (
        create_real_server() as server,
        create_latency_proxy(server) as proxy,
        asyncio.Runner() as runner,
    ):
        for name, (build_command, libraries) in applications.items():
            for distance, url in [("loopback", server.url), ("Redis 1 ms away", proxy.url)]:
                add_row(runner, f"{name}, {distance}", build_command, libraries, url)
