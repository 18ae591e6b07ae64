"""`keyrail copy` against a pipelined redis-py script, and `--snapshot`, with a million small keys.

Each copy is a process of its own, so its time includes starting Python.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import servers
from harness.differential import SocketClient

KEY_COUNT = 1_000_000
KEYRAIL_COPY = [sys.executable, "-m", "keyrail", "copy"]
BASELINE = [sys.executable, str(Path(__file__).parents[1] / "dump_restore_script.py")]


def measure_process(case: str, command: list[str], baseline_seconds: float | None = None) -> float:
    """Run `command`, print its row, and return its duration in seconds."""
    started_at = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started_at
    if status:
        sys.exit(f"{case} failed with wait status {status}")
    ratio = f"{baseline_seconds / seconds:.2f}x" if baseline_seconds else ""
    cpu_seconds, peak_mb = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"| {case} | {seconds:.1f} | {ratio} | {cpu_seconds:.1f} | {peak_mb:.0f} |")
    return seconds


def measure_copies(path: Path) -> None:
    """Print the table of copies, and leave the keys in the file `path`."""
    with (
        servers.create_real_server("--enable-debug-command", "local") as source,
        servers.create_real_server() as target,
        contextlib.closing(SocketClient(source.port)) as source_client,
        contextlib.closing(SocketClient(target.port)) as target_client,
    ):

        def measure_copy(case: str, command: list[str], baseline_seconds: float | None) -> float:
            target_client("FLUSHALL")
            seconds = measure_process(case, [*command, target.url], baseline_seconds)
            if target_client("DBSIZE") != source_client("DBSIZE"):
                sys.exit(f"{case} did not copy every key")
            return seconds

        print("| Case | Seconds | Ratio | CPU seconds | Peak MB |\n|---|--:|--:|--:|--:|")
        source_client("DEBUG", "POPULATE", KEY_COUNT // 10)
        measure_copy("keyrail copy, 100,000 keys", [*KEYRAIL_COPY, source.url], None)
        source_client("DEBUG", "POPULATE", KEY_COUNT)
        baseline_seconds = measure_copy("redis-py script", [*BASELINE, source.url], None)
        measure_copy("keyrail copy", [*KEYRAIL_COPY, source.url], baseline_seconds)
        measure_process("keyrail copy, to a file", [*KEYRAIL_COPY, source.url, str(path)])
        measure_copy("keyrail copy, from a file", [*KEYRAIL_COPY, str(path)], None)


def measure_snapshot(path: Path) -> None:
    started_at = time.perf_counter()
    with (
        servers.create_keyrail_server("--snapshot", str(path)) as server,
        contextlib.closing(SocketClient(server.port)) as client,
    ):
        client("PING")
        load_seconds = time.perf_counter() - started_at
        started_at = time.perf_counter()
        client("BGSAVE")  # the fork precedes this reply
        longest_seconds, is_saving = time.perf_counter() - started_at, True
        while is_saving:
            sent_at = time.perf_counter()
            is_saving = b"rdb_bgsave_in_progress:1" in client("INFO persistence")
            longest_seconds = max(longest_seconds, time.perf_counter() - sent_at)
            time.sleep(0.001)
        save_seconds = time.perf_counter() - started_at
    print("\n| `--snapshot` | |\n|---|--:|")
    print(f"| Start and load | {load_seconds:.1f} s |")
    print(f"| BGSAVE | {save_seconds:.1f} s |")
    print(f"| Slowest reply during it, including the fork | {longest_seconds * 1000:.0f} ms |")


def run_suite() -> None:
    with tempfile.TemporaryDirectory() as directory:
        measure_copies(path := Path(directory) / "dump.rdb")
        measure_snapshot(path)
