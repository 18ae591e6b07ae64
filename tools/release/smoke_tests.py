"""Use an installed keyrail. The arguments are the installed extra and a PostgreSQL URL."""

import asyncio
import contextlib
import importlib
import json
import subprocess
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import keyrail

PROGRAM = Path(sys.executable).with_name("keyrail")
TIMEOUT_SECONDS = 120
_, EXTRA, STORE_URL = sys.argv


def run_program(*args: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [PROGRAM, *args], input=stdin, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


@contextlib.contextmanager
def start_server(*options: str) -> Iterator[str]:
    """Run `keyrail serve` on a free port during the block, and yield its URL."""
    command = [PROGRAM, "serve", "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready_line = next(line for line in server.stdout if "keyrail is ready" in line)
            yield f"redis://{ready_line.split()[-1]}"
        finally:
            server.terminate()
    assert server.returncode == 0


def check_core() -> None:
    assert Path(keyrail.__file__).is_relative_to(sys.prefix)
    assert files("keyrail").joinpath("py.typed").is_file()
    assert run_program("--version").stdout.strip() == keyrail.__version__
    with keyrail.connect("memory://", timeout=TIMEOUT_SECONDS) as db:
        region = keyrail.Cache(db).region("names", str, ttl=60)
        assert region.get(1, lambda _: "loaded") == "loaded"
        assert region.get(1, lambda _: "loaded again") == "loaded"
        assert db.eval("return 6 * 7", 0) == 42
    with start_server("--snapshot", "dump.rdb") as url:
        assert asyncio.run(keyrail.connect_async(url, timeout=TIMEOUT_SECONDS).set("name", "Ann"))
    with start_server("--snapshot", "dump.rdb") as url:
        assert run_program("call", "get", "name", "--redis-url", url).stdout == '"Ann"\n'


def check_missing_extras_are_named() -> None:
    modules = {"django": "django", "otel": "integrations.otel", "redis": "redis"}
    for extra, module in modules.items():
        message = ""
        try:
            importlib.import_module(f"keyrail.{module}")
        except ImportError as error:
            message = str(error)
        assert f"keyrail[{extra}]" in message
    commands = {
        "ainl": ["run", "workflow.ainl"],
        "mcp": ["mcp", "--redis-url", "memory://"],
        "postgres": ["serve", "--port", "0", "--store", STORE_URL],
    }
    for extra, args in commands.items():
        assert f"keyrail[{extra}]" in run_program(*args).stderr


def check_ainl() -> None:
    Path("workflow.ainl").write_text('L1:\n  R redis.incr "visits" ->count\n  J count\n')
    options = ["--enable-adapter", "redis", "--redis-allow-write", "--redis-url", "memory://"]
    assert json.loads(run_program("run", "workflow.ainl", *options).stdout)["result"] == 1


def check_django() -> None:
    from django.conf import settings
    from django.core.cache import cache

    backend = {"BACKEND": "keyrail.django.RedisCache", "LOCATION": "memory://"}
    settings.configure(SECRET_KEY="release check", CACHES={"default": backend})
    cache.set("name", "Ann")
    assert cache.get("name") == "Ann"


def check_mcp() -> None:
    client = {"name": "release check", "version": "1"}
    handshake = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    messages = [
        {"id": 1, "method": "initialize", "params": handshake},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "ping", "arguments": {}}},
    ]
    requests = "".join(json.dumps({"jsonrpc": "2.0", **message}) + "\n" for message in messages)
    output = run_program("mcp", "--redis-url", "memory://", stdin=requests).stdout
    response = json.loads(output.splitlines()[-1])
    assert (response["id"], response["result"].get("isError", False)) == (2, False)


def check_otel() -> None:
    from keyrail.integrations.otel import Telemetry

    with keyrail.connect("memory://otel", observer=Telemetry(), timeout=TIMEOUT_SECONDS) as db:
        assert db.incr("visits") == 1


def check_postgres() -> None:
    counts = []
    for _ in range(2):
        with start_server("--store", STORE_URL) as url, keyrail.connect(url, timeout=30) as db:
            counts.append(db.incr("starts"))
    assert counts[1] == counts[0] + 1


def check_redis() -> None:
    from keyrail import redis

    assert redis.from_url("memory://redis").incr("visits") == 1


CHECKS_BY_EXTRA = {
    "ainl": [check_ainl],
    "django": [check_django],
    "mcp": [check_mcp],
    "otel": [check_otel],
    "postgres": [check_postgres],
    "redis": [check_redis],
}
CHECKS_BY_EXTRA["all"] = [check for checks in CHECKS_BY_EXTRA.values() for check in checks]
CHECKS_BY_EXTRA["none"] = [check_core, check_missing_extras_are_named]

for check in CHECKS_BY_EXTRA[EXTRA]:
    check()
