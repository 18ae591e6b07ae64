"""Memory usage of the CPython objects that hold data, on a 64-bit build."""

from typing import Any

BYTES_OVERHEAD = 44
"""The size of a bytes object's header plus its average alignment padding."""
SORTED_LIST_OVERHEAD = 560
"""The size in bytes of a SortedList with one sublist."""
STORED_ROW_OVERHEAD = 100
"""The approximate size of a row's header and index entry in a store."""

_MAX_BYTES_PER_ENTRY = 192  # a dict that has only had insertions uses at most 120
_SMALL_DICT_BYTES = 512

get_dict_size = dict.__sizeof__
"""Return a dict's size in constant time. Excludes the linked list of an OrderedDict."""


def is_sparse(table: dict[Any, Any]) -> bool:
    """Return whether a copy of `table` would use much less memory.

    CPython does not shrink a dict when entries are removed.
    """
    return get_dict_size(table) > _MAX_BYTES_PER_ENTRY * len(table) + _SMALL_DICT_BYTES
