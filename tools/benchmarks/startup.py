"""Measure the run time of whole programs, including interpreter startup."""

import os
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager


@contextmanager
def create_environment():
    """Yield environment variables that enable bytecode caching, as in an installed package."""
    with tempfile.TemporaryDirectory() as cache_directory:
        yield {**os.environ, "PYTHONPYCACHEPREFIX": cache_directory, "PYTHONDONTWRITEBYTECODE": ""}


def time_process(command, env):
    start = time.perf_counter()
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.perf_counter() - start


def print_table(cases, round_count=9):
    """Print the median time of keyrail and of its peer for each of `cases`.

    A case maps "keyrail", and then the peer's name, to a function that returns elapsed seconds.
    """
    print("\n| Case | keyrail ms | Peer ms | Ratio |\n|---|--:|--:|--:|")
    for case, launchers in cases.items():
        rounds = [[launcher() for launcher in launchers.values()] for _ in range(round_count + 1)]
        warm_rounds = rounds[1:]  # the first round fills the bytecode cache
        keyrail_ms, peer_ms = (
            statistics.median(samples) * 1000 for samples in zip(*warm_rounds, strict=True)
        )
        _, peer = launchers
        print(
            f"| {case} | {keyrail_ms:.0f} | {peer} {peer_ms:.0f} | {peer_ms / keyrail_ms:.2f}x |",
            flush=True,
        )
