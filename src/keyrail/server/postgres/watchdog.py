"""A child process that renews the lease while the gateway's renewal thread cannot run.

One C call can hold the GIL for longer than the lease lasts: building a large Lua table, sorting, or
a garbage collection. The renewal thread writes a heartbeat to the watchdog after each renewal. If
the heartbeats stop while the CPU time of the gateway's main thread still increases, the watchdog
renews on a connection of its own, for up to five minutes. The main thread of a stopped, hung or
dead gateway uses no CPU time, so its lease expires as usual.

Safety does not depend on the watchdog. It only delays a takeover: the gateway still serves nothing
until its own thread has renewed the lease.
"""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

from keyrail.server.postgres.config import PostgresConfig
from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError

NO_EPOCH = 0
_POLL_INTERVAL_SECONDS = 0.25
_HEARTBEAT_TIMEOUT_SECONDS = 1.0
_MAX_BLOCKED_SECONDS = 300.0
_RESTART_INTERVAL_SECONDS = 10.0
_log = logging.getLogger("keyrail.server")


class Watchdog:
    """The gateway's handle on the child process. It reads /proc, so it runs only on Linux."""

    def __init__(self, config: PostgresConfig) -> None:
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None
        self._next_start_time = 0.0

    def send_heartbeat(self, epoch: int) -> None:
        """Report that the gateway holds `epoch`, or NO_EPOCH. Start the process if necessary."""
        if sys.platform != "linux":
            return
        if self._process is not None and self._process.poll() is not None:
            _log.warning("the lease watchdog exited with status %d", self._process.returncode)
            self.close()
        if self._process is None and time.monotonic() >= self._next_start_time:
            self._start_process()
        self._send_message(epoch)

    def close(self) -> None:
        if self._process is not None:
            with self._process as process:
                process.kill()
            self._process = None

    def _start_process(self) -> None:
        self._next_start_time = time.monotonic() + _RESTART_INTERVAL_SECONDS
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid())],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # the terminal's signals are for the gateway
            )
        except OSError as error:
            _log.warning("cannot start the lease watchdog: %s", error.strerror)
            return
        assert self._process.stdin is not None
        self._send_message(self._config)  # not an argument, because it can hold a password
        os.set_blocking(self._process.stdin.fileno(), False)

    def _send_message(self, message: PostgresConfig | int) -> None:
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(pickle.dumps(message))


class _HeartbeatReader(threading.Thread):
    """Reads standard input until the gateway exits."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.epoch = NO_EPOCH
        self.received_at = time.monotonic()

    def run(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self.epoch, self.received_at = pickle.load(sys.stdin.buffer), time.monotonic()
        os._exit(0)  # the main thread may be waiting for PostgreSQL

    def is_overdue(self) -> bool:
        elapsed = time.monotonic() - self.received_at
        return (
            self.epoch != NO_EPOCH and _HEARTBEAT_TIMEOUT_SECONDS < elapsed < _MAX_BLOCKED_SECONDS
        )


def _read_cpu_ticks(pid: int) -> int:
    """Return the CPU time of the main thread of process `pid`, or 0 if it has exited.

    Other threads are left out, because those that wait for the GIL use CPU time too.
    """
    try:
        fields = Path(f"/proc/{pid}/task/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return int(fields[11]) + int(fields[12])


def _wait_for_cpu_activity(pid: int) -> bool:
    """Sleep for one poll interval, and return whether process `pid` ran during it."""
    ticks_before = _read_cpu_ticks(pid)
    time.sleep(_POLL_INTERVAL_SECONDS)
    return _read_cpu_ticks(pid) > ticks_before


def _run_watchdog(gateway_pid: int) -> None:
    config: PostgresConfig = pickle.load(sys.stdin.buffer)
    heartbeats = _HeartbeatReader()
    heartbeats.start()

    def wait_for_blocked_gateway() -> bool:
        return _wait_for_cpu_activity(gateway_pid) and heartbeats.is_overdue()

    while True:
        if wait_for_blocked_gateway():
            # The gateway logs an outage itself.
            with (
                contextlib.suppress(StoreUnavailableError),
                PostgresConnection(config, "watchdog") as connection,
            ):
                renewal = f"select {{schema}}.renew_lease({heartbeats.epoch}, null)"
                while connection.execute(renewal) is not None and wait_for_blocked_gateway():
                    pass


if __name__ == "__main__":
    _run_watchdog(int(sys.argv[1]))
