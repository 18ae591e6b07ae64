"""Free a large unloaded value in steps, between other clients' requests.

Dropping the last reference to a collection frees all of its members at once, while every client
waits. `Deallocator` instead keeps the value on a stack, replaces each object there with the objects
that it refers to, and empties long lists and dicts in slices. It modifies only objects that nothing
else refers to, so it needs no knowledge of the value's class.
"""

import gc
import sys

from keyrail.server.values.base import Value

MIN_VALUE_BYTES = 1 << 20  # a smaller value is freed at once
OBJECTS_PER_STEP = 10_000
_MAX_ATTRIBUTE_COUNT = 64  # a longer dict holds members, not an instance's attributes
_MEMBER_TYPES = bytes, int, float, tuple
_UNSHARED_REFERENCE_COUNT = 2  # the stack's reference, and the argument of `getrefcount`


class Deallocator:
    def __init__(self) -> None:
        self.pending_objects: list[object] = []

    def add_value(self, value: Value) -> None:
        """Free `value` in later steps if it is large. At most one value waits, to bound memory."""
        if value.estimate_size() >= MIN_VALUE_BYTES:
            self.pending_objects = [value]

    def run_step(self) -> None:
        """Free approximately `OBJECTS_PER_STEP` objects."""
        stack, remaining_count = self.pending_objects, OBJECTS_PER_STEP
        while stack and remaining_count > 0:
            is_shared = sys.getrefcount(stack[-1]) > _UNSHARED_REFERENCE_COUNT
            item, count = stack[-1], 1
            if is_shared:
                stack.pop()
            elif type(item) is dict and len(item) > _MAX_ATTRIBUTE_COUNT:
                for _ in range(count := min(len(item), remaining_count)):
                    item.popitem()
            elif type(item) is list and item and isinstance(item[-1], _MEMBER_TYPES):
                del item[-(count := min(len(item), remaining_count)) :]
            else:
                stack[-1:] = gc.get_referents(item)
            del item
            remaining_count -= count
