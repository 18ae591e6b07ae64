"""Page through an index range without querying the length of the list, sorted set or string."""

from typing import NamedTuple

from keyrail.errors import ArgumentError


class IndexRange(NamedTuple):
    """A Redis index range: both ends are inclusive, and a negative index counts from the end."""

    start: int
    stop: int

    def get_last_index(self, count: int, max_distance_from_end: int) -> int:
        """Return the last index to fetch for a page of `count` items.

        A range of non-negative indexes fetches one extra item, which shows whether another page
        follows. A range of negative indexes is fetched in full, so its start is limited to
        `max_distance_from_end`. Raises ArgumentError for any other range.
        """
        start, stop = self
        if start >= 0 and stop >= -1:
            return start + count if stop == -1 else min(stop, start + count)
        if start >= 0 or stop >= 0:
            raise ArgumentError(
                "both ends of a range must be non-negative or both negative, "
                f"or its end must be -1, not {start} and {stop}"
            )
        if start < -max_distance_from_end:
            raise ArgumentError(f"start must be at least -{max_distance_from_end:,}, not {start:,}")
        return stop

    def get_window(self, count: int) -> "IndexRange":
        """Return the part of a negative range that has `count` items and one extra item.

        If `start` lies before the first item, the window has fewer items, or none.
        """
        return IndexRange(self.start, min(self.stop, self.start + count))

    def get_absolute_index(self, reply_index: int, fetched_count: int) -> int:
        """Return the index in the collection of the item at `reply_index` in the reply.

        A negative `start` may lie before the first item, so such a range is counted from `stop`.
        """
        return (
            self.start + reply_index
            if self.start >= 0
            else self.stop + 1 - fetched_count + reply_index
        )
