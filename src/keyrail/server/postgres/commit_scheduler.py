"""Decide when a group's changes are sent to PostgreSQL. This affects only performance.

The cost of a commit depends little on its size, so the commit is delayed for up to 1 ms while
requests keep arriving. Meanwhile the rows are sent in partial batches of the same transaction, so
that PostgreSQL writes them while the gateway reads and executes further requests. Executing a
second group during a commit would overlap no more work, and would double the number of commits.

Long pipelines run in slices. While slices remain, the commit is delayed for up to 20 ms, so that
the input that has already been read shares one commit.
"""

import math
import time

_MAX_COMMIT_DELAY_SECONDS = 0.001
_MAX_PIPELINE_DELAY_SECONDS = 0.02
_INITIAL_BATCH_REQUESTS = 12
_BATCH_GROWTH_FACTOR = 3  # PostgreSQL is the bottleneck, so a few batches keep it busy


class CommitScheduler:
    """Decides when to commit a group, and when to send a partial batch.

    In every method, `request_count` is the current number of requests in the group.
    """

    def __init__(self) -> None:
        self._delay_started_at = 0.0
        self._last_request_count = self._last_load_count = 0
        self.partial_batch_threshold = math.inf
        """The `request_count` at which the next partial batch is due."""

    def record_partial_batch(self, request_count: int) -> None:
        self.partial_batch_threshold = request_count * _BATCH_GROWTH_FACTOR

    def should_delay_commit(self, request_count: int, has_deferred_input: bool) -> bool:
        """Return whether more requests are likely to join the group within the maximum delay."""
        now = time.monotonic()
        previous_count, self._last_request_count = self._last_request_count, request_count
        self._delay_started_at = self._delay_started_at or now
        delay_seconds = now - self._delay_started_at
        if has_deferred_input:
            return delay_seconds < _MAX_PIPELINE_DELAY_SECONDS
        return request_count > previous_count and delay_seconds < _MAX_COMMIT_DELAY_SECONDS

    def finish_group(self, had_writes: bool, load_count: int) -> None:
        """Reset the state for the next group, which is assumed to resemble this one.

        Partial batches are enabled only after a group that wrote and loaded no value, because each
        partial batch would need its own load query. `load_count` is the store's running total.
        """
        use_batches = had_writes and load_count == self._last_load_count
        self.partial_batch_threshold = _INITIAL_BATCH_REQUESTS if use_batches else math.inf
        self._delay_started_at, self._last_request_count, self._last_load_count = 0.0, 0, load_count
