"""Argument validation and reply parsing shared by the operations of Redis modules."""

import math
from typing import Any

from keyrail.commands.base.replies import iterate_pairs
from keyrail.errors import ArgumentError
from keyrail.serialization.integers import describe_number, to_integer


def require_integer(name: str, value: object, minimum: int = 1, maximum: int = 2**32 - 1) -> int:
    """Return `value` as an int from `minimum` to `maximum`, or raise ArgumentError for `name`."""
    if (integer := to_integer(value)) is None or not minimum <= integer <= maximum:
        raise ArgumentError(
            f"{name} must be an integer from {minimum:,} to {maximum:,}, "
            f"not {describe_number(value)}"
        )
    return integer


def require_number(name: str, value: object, *, allow_infinite: bool = False) -> int | float:
    """Return `value` as a plain int or float other than NaN, or raise ArgumentError for `name`."""
    if (integer := to_integer(value)) is not None and abs(integer) < 10**300:
        return integer
    if isinstance(value, float) and (
        math.isfinite(value) or (allow_infinite and math.isinf(value))
    ):
        return float(value)
    raise ArgumentError(
        f"{name} must be a{'' if allow_infinite else ' finite'} number, "
        f"not {describe_number(value)}"
    )


def raise_first_error(reply: list[Any]) -> list[Any]:
    """Return `reply`, which has one result per item, or raise the first error among them."""
    error_indexes = [index for index, result in enumerate(reply) if hasattr(result, "to_exception")]
    if error_indexes:
        error = reply[error_indexes[0]].to_exception(None, "")
        error.add_note(f"Items before index {error_indexes[0]} took effect; later items may have.")
        raise error
    return reply


def parse_map(reply: Any) -> dict[str, Any]:
    """Return a map reply, such as that of BF.INFO, as a dict with `str` keys."""
    return {name.decode(): value for name, value in iterate_pairs(reply)}
