"""Fixtures for running unmodified third-party libraries and their workers on `keyrail serve`."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
import redis

from harness import postgres, servers

WORKLOADS = Path(__file__).parent / "workloads"


@pytest.fixture(
    scope="module",
    params=["memory", *(pytest.param(build, marks=pytest.mark.lanes) for build in postgres.BUILDS)],
)
def application_server(request, postgresql):
    """A `keyrail serve` process for each type of store."""
    options = []
    if request.param != "memory":
        options = [
            "--store",
            postgresql(request.param).url,
            "--schema",
            postgres.generate_schema_name(),
        ]
    with servers.create_keyrail_server(*options) as server:
        yield server


@pytest.fixture
def server_url(application_server):
    """The URL of the flushed server. The test fails if the server logs a traceback."""
    with redis.Redis.from_url(application_server.url) as client:
        client.flushall()
    yield application_server.url
    assert "Traceback" not in application_server.log_file.read_text()


@pytest.fixture
def client(server_url):
    with redis.Redis.from_url(server_url, decode_responses=True) as client:
        yield client


@pytest.fixture
def spawn(server_url):
    """A function that starts a process in the workloads directory, with REDIS_URL set.

    The process is killed at the end of the test.
    """
    processes = []

    def spawn_process(*command, stdout=None, **variables):
        env = os.environ | {"REDIS_URL": server_url, "PYTHONDONTWRITEBYTECODE": "1"} | variables
        process = subprocess.Popen(
            command, cwd=WORKLOADS, env=env, stdout=stdout, start_new_session=True
        )
        processes.append(process)
        return process

    yield spawn_process
    for process in processes:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the children that it forked
            process.communicate()
