"""Conversion of integer-like arguments."""

import operator
from typing import Any


def to_integer(value: Any) -> int | None:
    """Return an int, IntEnum or NumPy integer as a plain int; None for a bool or any other type."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        return None
    try:
        return int(operator.index(value))
    except TypeError:  # a NumPy array has `__index__` too
        return None


def describe_number(value: object) -> str:
    """Format an invalid numeric argument for an error message: its value, or else its type."""
    if (integer := to_integer(value)) is not None:
        bit_count = integer.bit_length()
        return f"{integer:,}" if bit_count <= 64 else f"an integer of {bit_count:,} bits"
    return str(value) if isinstance(value, float) else type(value).__name__
