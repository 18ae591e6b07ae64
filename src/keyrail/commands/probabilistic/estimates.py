"""Type aliases for approximate results, and helpers shared by the probabilistic structures."""

from collections.abc import Iterator, Mapping
from typing import Any

from keyrail.commands.base.arguments import require_mapping
from keyrail.commands.base.key import KeyOf, T, get_key_codec
from keyrail.commands.base.module_support import raise_first_error, require_integer, require_number
from keyrail.errors import ArgumentError
from keyrail.serialization.codecs import Text

MaybePresent = bool
"""True can be a false positive."""

CertainlyNew = bool
"""False means only that the item was probably present already."""

EstimatedCount = int
EstimatedValue = float

MAX_STRUCTURE_BYTES = 2**30


def check_size_limit(size_bytes: float) -> None:
    """Raise ArgumentError if `size_bytes` exceeds MAX_STRUCTURE_BYTES.

    The server allocates a structure all at once, and exits if the allocation fails.
    """
    if size_bytes > MAX_STRUCTURE_BYTES:
        raise ArgumentError(
            f"the data structure must be at most {MAX_STRUCTURE_BYTES:,} bytes, "
            f"but its size parameters require {size_bytes:,.0f} bytes"
        )


def require_probability(name: str, value: float) -> float:
    if not 1e-300 < require_number(name, value) < 1:
        raise ArgumentError(f"{name} must be more than 0 and less than 1, not {value}")
    return float(value)


def parse_booleans(reply: list[Any]) -> list[bool]:
    try:
        return [result > 0 for result in reply]
    except TypeError:  # the reply contains an error
        return raise_first_error(reply)


def encode_increments(key: KeyOf[T], amounts: Mapping[T, int], maximum: int) -> Iterator[Text]:
    """Yield each encoded item followed by its amount, which must be from 0 to `maximum`."""
    encode = get_key_codec(key).encode
    for item, amount in require_mapping(amounts, "amounts", "items to integers").items():
        yield encode(item)
        yield require_integer("an amount", amount, 0, maximum)
