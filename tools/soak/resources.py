"""Read a process's memory, descriptor and thread counts from /proc, and detect leaks."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median_low

from soak.records import Finding

MIN_SAMPLE_COUNT = 60
# Pools and the allocator retain some of what they allocate in the burst after a fault.
ALLOWED_GROWTH = {"KiB": 2048, "blocks": 3000, "descriptors": 8, "threads": 2, "tasks": 4}


def read_status_field(pid: int, field: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0])


def read_usage(pid: int) -> dict[str, int]:
    return {
        "KiB": read_status_field(pid, "VmRSS"),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": read_status_field(pid, "Threads"),
    }


def compute_trends(samples: Sequence[dict[str, int]]) -> dict[str, tuple[int, int]]:
    """Return each resource's median in the second quarter of `samples` and in the last quarter.

    The first quarter is warm-up. The result is empty if there are too few samples.
    """
    if len(samples) < MIN_SAMPLE_COUNT:
        return {}
    quarter = len(samples) // 4
    early_usage, late_usage = samples[quarter : 2 * quarter], samples[-quarter:]
    return {
        name: (
            median_low(sample[name] for sample in early_usage),
            median_low(sample[name] for sample in late_usage),
        )
        for name in samples[0]
    }


def find_leaks(process_name: str, samples: Sequence[dict[str, int]]) -> Iterator[Finding]:
    for name, (early_usage, late_usage) in compute_trends(samples).items():
        if late_usage - early_usage > ALLOWED_GROWTH[name]:
            yield Finding(
                "leak", f"{process_name}: {name} rose from {early_usage:,} to {late_usage:,}"
            )
