"""Start servers on free loopback ports, in temporary directories, and stop them by process id."""

import contextlib
import itertools
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from harness import programs

HOST = "127.0.0.1"


def _list_worker_ports() -> list[int]:
    """Return this worker's ports, all below the ephemeral range that outgoing connections use."""
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    ports = list(range(10_000 + worker_index, 32_000, worker_count))
    secrets.SystemRandom().shuffle(ports)
    return ports


_ports = itertools.cycle(_list_worker_ports())


def find_free_port() -> int:
    """Return a free port that no other test worker can get, even while it is unbound."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port := next(_ports)))
            return port


def find_free_port_pair(distance: int) -> tuple[int, int]:
    """Return two free ports, the second of which is `distance` above the first."""
    while True:
        port = find_free_port()
        with socket.socket() as probe, contextlib.suppress(OSError):
            if port + distance < 32_000:
                probe.bind((HOST, port + distance))
                return port, port + distance


class ServerProcess:
    """A child process that listens on `port` inside a `with` block. It can be restarted."""

    def __init__(
        self, command: Sequence[str], port: int, env: Mapping[str, str] | None = None
    ) -> None:
        self.command = list(command)
        self.port = port
        self.url = f"redis://{HOST}:{port}"
        self._env = env
        # A forked child, such as an AOF rewrite, may write here just after its server is killed.
        self._temporary_directory = tempfile.TemporaryDirectory(
            prefix="keyrail-", ignore_cleanup_errors=True
        )
        self.directory = Path(self._temporary_directory.name)
        self.log_file = self.directory / "server.log"

    def start(self) -> None:
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.directory, env=self._env, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 60
        ports = [self.port]
        if "--tls-port" in self.command:  # Redis listens on it a moment later
            ports.append(int(self.command[self.command.index("--tls-port") + 1]))
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                for port in ports:
                    socket.create_connection((HOST, port), timeout=1).close()
            except OSError:
                time.sleep(0.01)
            else:
                return
        self.kill()
        raise RuntimeError(f"{self.command[0]} did not start:\n{self.log_file.read_text()}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._temporary_directory.cleanup()


def create_real_server(
    *options: str,
    build: str = programs.REFERENCE_BUILD,
    port: int = 0,
    env: Mapping[str, str] | None = None,
) -> ServerProcess:
    """Return a Redis or Valkey process, with persistence disabled unless `options` enable it."""
    port = port or find_free_port()
    command = [programs.find_executable(build, "server"), "--bind", HOST, "--port", str(port)]
    if build == "redis-6.2" and "--enable-debug-command" in options:  # it always allows DEBUG
        index = options.index("--enable-debug-command")
        options = options[:index] + options[index + 2 :]
    return ServerProcess([*command, "--save", "", *options], port, env)


def create_keyrail_server(
    *options: str, port: int = 0, env: Mapping[str, str] | None = None
) -> ServerProcess:
    """Return a `keyrail serve` process."""
    port = port or find_free_port()
    command = [sys.executable, "-m", "keyrail", "serve", "--port", str(port), *options]
    return ServerProcess(command, port, env)
