"""Track which values of `commit_order` may still appear in the outbox.

While any old snapshot is open, as during pg_dump, PostgreSQL keeps the deleted rows, and a scan
from the start of the index would visit them all. The reader therefore skips the values that it has
already applied. A missing value is never skipped, because its transaction may still commit.
"""

from collections.abc import Iterable

MAX_RANGE_COUNT = 64
_MAX_BIGINT = 2**63 - 1


class UnreadRanges:
    def __init__(self) -> None:
        self.ranges = [range(_MAX_BIGINT)]
        """Disjoint and ascending. They contain every value that was not passed to `remove`."""

    def remove(self, commit_orders: Iterable[int]) -> None:
        """Remove the ascending `commit_orders`, each of which must be in one of the ranges."""
        new_ranges, old_ranges = [], iter(self.ranges)
        current_range = next(old_ranges)
        for commit_order in commit_orders:
            while commit_order not in current_range:
                new_ranges.append(current_range)
                current_range = next(old_ranges)
            new_ranges.append(range(current_range.start, commit_order))
            current_range = range(commit_order + 1, current_range.stop)
        ranges = list(filter(None, [*new_ranges, current_range, *old_ranges]))
        # A transaction that fails during its commit leaves a gap forever. Merge the oldest gaps.
        if (excess_count := len(ranges) - MAX_RANGE_COUNT) > 0:
            ranges[: excess_count + 1] = [range(ranges[0].start, ranges[excess_count].stop)]
        self.ranges = ranges
