"""A priority queue of items that expire at a timestamp in milliseconds.

Items with the same deadline share a bucket, and only the distinct deadlines are kept sorted. Under
load, setting or clearing a deadline is therefore nearly always a hash table operation, and the cost
of `pop_expired_items` is proportional to the number of expired items.
"""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from sortedcontainers import SortedList

from keyrail.server.values.allocation import is_sparse

T = TypeVar("T", bound=Hashable)


class DeadlineQueue(Generic[T]):
    __slots__ = ("_buckets", "_schedule_timer", "_sorted_deadlines", "deadline_by_item")

    def __init__(self, schedule_timer: Callable[[int], None]) -> None:
        """`schedule_timer` is called with each timestamp at which to call `pop_expired_items`."""
        self.deadline_by_item: dict[T, int] = {}
        """The deadline of each item."""
        # A single item is stored without a dict, which would triple the memory of jittered TTLs.
        self._buckets: dict[int, T | dict[T, None]] = {}
        self._sorted_deadlines: SortedList[int] = SortedList()
        self._schedule_timer = schedule_timer

    def set(self, item: T, deadline: int) -> None:
        if item in self.deadline_by_item:
            if self.deadline_by_item[item] == deadline:
                return
            self.discard(item)
        self.deadline_by_item[item] = deadline
        bucket = self._buckets.get(deadline)
        if isinstance(bucket, dict):
            bucket[item] = None
        elif bucket is not None:
            self._buckets[deadline] = {bucket: None, item: None}
        else:
            self._buckets[deadline] = item
            self._sorted_deadlines.add(deadline)
            self._schedule_timer(deadline + 1)

    def discard(self, item: T) -> bool:
        """Remove `item`, and return whether it was in the queue."""
        deadline = self.deadline_by_item.pop(item, None)
        if deadline is None:
            return False
        bucket = self._buckets[deadline]
        if not isinstance(bucket, dict) or len(bucket) == 1:
            self._remove_bucket(deadline)
        else:
            del bucket[item]
            if len(bucket) == 1:
                [self._buckets[deadline]] = bucket
            elif is_sparse(bucket):
                self._buckets[deadline] = dict(bucket)
        return True

    def get_next_check_time(self) -> int | None:
        """Return the earliest timestamp at which an item is expired, or None if there are none."""
        return self._sorted_deadlines[0] + 1 if self._buckets else None

    def pop_expired_items(self, now: int, max_count: int) -> list[T]:
        """Remove and return up to `max_count` items whose deadline is before `now`."""
        expired_items: list[T] = []
        while (
            len(expired_items) < max_count
            and self._buckets
            and (deadline := self._sorted_deadlines[0]) < now
        ):
            bucket = self._buckets[deadline]
            if isinstance(bucket, dict) and len(bucket) > max_count - len(expired_items):
                expired_items += [
                    bucket.popitem()[0] for _ in range(max_count - len(expired_items))
                ]
            else:
                expired_items += bucket if isinstance(bucket, dict) else [bucket]
                self._remove_bucket(deadline)
        for item in expired_items:
            del self.deadline_by_item[item]
        return expired_items

    def shrink_tables(self) -> None:
        """Free the memory of removed items. This can rebind `deadline_by_item`."""
        if is_sparse(self.deadline_by_item):
            self.deadline_by_item = dict(self.deadline_by_item)
        if is_sparse(self._buckets):
            self._buckets = dict(self._buckets)

    def _remove_bucket(self, deadline: int) -> None:
        del self._buckets[deadline]
        self._sorted_deadlines.remove(deadline)
