"""Test each documented size and count limit at its bound and just above it."""

import os
import resource
import time

from soak import resources
from soak.limits import adapter, cache, client, server  # noqa: F401 (they register limits)
from soak.limits.registry import LIMITS


def check_limit(name: str) -> tuple[float, int]:
    """Check limit `name`; return its duration, and the peak MiB of this process or a server."""
    started_at = time.monotonic()
    LIMITS[name].check_below_and_above_limit()
    # For this process, getrusage would include the supervisor's peak.
    own_peak_kib = resources.read_status_field(os.getpid(), "VmHWM")
    server_peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return time.monotonic() - started_at, max(own_peak_kib, server_peak_kib) >> 10
