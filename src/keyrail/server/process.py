"""Measurements of the server's own process."""

import mmap
from pathlib import Path

_STATM = Path("/proc/self/statm")


def read_rss() -> int:
    """Return the resident set size in bytes. Raise OSError if /proc cannot be read."""
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE
