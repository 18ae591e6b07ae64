"""One server, the proxy in front of it, and the client process whose records are audited."""

import contextlib
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from harness import postgres, programs, servers
from harness.calling import wait_until
from harness.differential import TaggedReply
from soak import records, resources
from soak.audit import TokenAudit
from soak.network import FaultyNetwork
from soak.records import JOBS, OK, STREAM, WRITE_LOG_KEY, Finding

WAIT_TIMEOUT_SECONDS = 60
BUILDS = {"redis": programs.REFERENCE_BUILD, "valkey": "valkey-9.1"}
STORES = (*BUILDS, "memory", "postgresql")


class RecoveryTimeoutError(Exception):
    """No write was acknowledged within the timeout after a fault."""


class SoakEnvironment:
    def __init__(self, store: str, stack: contextlib.ExitStack) -> None:
        self.store = store
        self.audit = TokenAudit()
        self.events: Counter[str] = Counter()
        self.findings: list[Finding] = []
        self.client_samples: list[dict[str, int]] = []
        self.server_samples: list[dict[str, int]] = []
        """The samples since the server last started."""
        self._client_output = threading.Condition()
        self._is_client_running = False
        self.cluster = (
            stack.enter_context(postgres.PostgresCluster()) if store == "postgresql" else None
        )
        self.server = stack.enter_context(self._create_server())
        self.network = stack.enter_context(FaultyNetwork(self.server.port))
        self.run_transaction("PING")

    @contextlib.contextmanager
    def run_traffic(self) -> Iterator[None]:
        command = [sys.executable, "-Xfaulthandler", "-m", "soak.client_process", self.network.url]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with tempfile.TemporaryFile("w+") as stderr_file:
            tools_directory = Path(__file__).parents[1]
            with subprocess.Popen(
                command, cwd=tools_directory, stderr=stderr_file, **pipes
            ) as process:
                self._is_client_running = True
                reader = threading.Thread(target=self._read_records, args=(process.stdout,))
                reader.start()
                try:
                    self.wait_for_writes(after="the start")
                    yield
                except RecoveryTimeoutError as error:
                    self.findings.append(Finding("no recovery", str(error)))
                finally:
                    process.stdin.close()
                    reader.join()
            stderr_file.seek(0)
            if (stderr_text := stderr_file.read()) or process.returncode:
                detail = f"exit status {process.returncode}\n{stderr_text}"
                self.findings.append(Finding("client process error", detail))
        # A delayed write can reach the server until its connection is closed.
        wait_until(lambda: not self.network.open_connections, WAIT_TIMEOUT_SECONDS)

    def wait_for_writes(self, after: str) -> None:
        """Wait until three new writes are acknowledged, or raise RecoveryTimeoutError.

        `after` names the preceding event, for the error message.
        """
        now, writes = time.monotonic(), self.audit.writes
        next_index, acknowledged_count = len(writes), 0

        def has_recovered() -> bool:
            # Read each write once. The proxies share this GIL, so rescanning would delay them.
            nonlocal next_index, acknowledged_count
            new_writes = writes[next_index:]
            next_index += len(new_writes)
            acknowledged_count += sum(
                write.started_at > now and OK in write.outcomes for write in new_writes
            )
            return acknowledged_count >= 3

        with self._client_output:
            self._client_output.wait_for(
                lambda: has_recovered() or not self._is_client_running, WAIT_TIMEOUT_SECONDS
            )
        if not has_recovered():
            raise RecoveryTimeoutError(f"timed out waiting for 3 acknowledged writes after {after}")

    def run_transaction(self, *commands: str) -> list:
        """Run `commands` in a transaction, bypassing the proxy, once the server is ready."""
        with contextlib.closing(postgres.connect_when_ready(self.server)) as client:
            for command in ("MULTI", *commands):
                client(command)
            replies = client("EXEC")
        assert not isinstance(replies, TaggedReply), replies
        return replies

    def collect_tokens(self) -> None:
        """Move every token from the server into the audit."""
        write_log, jobs, entries, *_ = self.run_transaction(
            f"LRANGE {WRITE_LOG_KEY} 0 -1",
            f"LRANGE {JOBS} 0 -1",
            f"XRANGE {STREAM} - +",
            f"DEL {WRITE_LOG_KEY} {JOBS}",
            f"XTRIM {STREAM} MAXLEN 0",
        )
        tokens = [*write_log, *jobs, *(fields[1] for _, fields in entries)]
        self.audit.stored_tokens.update(token.decode() for token in tokens)

    def restart(self, signal: int) -> None:
        """Stop the server with `signal`, and start it again.

        A durable store's tokens are collected only afterwards, which shows that they survived.
        """
        started_at = time.monotonic()
        if self.store == "memory":
            self.collect_tokens()
        self.server.process.send_signal(signal)
        self.server.process.wait(WAIT_TIMEOUT_SECONDS)
        if self.store == "memory":
            self.audit.loss_windows.append((started_at, time.monotonic()))
        self.server.start()
        self.server_samples = []
        self.collect_tokens()

    def measure_server(self) -> None:
        if self.store not in BUILDS:
            self.server_samples.append(resources.read_usage(self.server.process.pid))

    def run_checks(self) -> None:
        self.findings += self.audit.find_violations()
        self.findings += resources.find_leaks("client", self.client_samples)
        self.findings += resources.find_leaks("server", self.server_samples)
        if "Traceback" in (log := self.server.log_file.read_text()):
            self.findings.append(Finding("server traceback", log[log.index("Traceback") :]))

    def _create_server(self) -> servers.ServerProcess:
        if self.cluster:
            return postgres.create_gateway(self.cluster.url)
        if self.store == "memory":
            return servers.create_keyrail_server()
        options = ("--appendonly", "yes", "--appendfsync", "always")
        return servers.create_real_server(*options, build=BUILDS[self.store])

    def _read_records(self, lines: Iterator[bytes]) -> None:
        try:
            for record in map(records.decode, lines):
                with self._client_output:
                    self._store_record(record)
                    self._client_output.notify_all()
        finally:
            with self._client_output:
                self._is_client_running = False
                self._client_output.notify_all()

    def _store_record(self, record: records.Record) -> None:
        match record:
            case records.Write():
                self.audit.writes.append(record)
            case records.DeliveryRecord(token):
                self.audit.delivered_tokens[token] += 1
            case records.Event(name):
                self.events[name] += 1
            case records.Finding():
                self.findings.append(record)
            case records.ResourceSample(usage):
                self.client_samples.append(usage)
