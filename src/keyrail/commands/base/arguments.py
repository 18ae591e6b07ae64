"""Helpers that validate and encode command arguments."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any, TypeVar

from keyrail.commands.base.key import KeyOf, T, TypedKey
from keyrail.errors import ArgumentError
from keyrail.serialization.integers import describe_number, to_integer

AnyMapping = TypeVar("AnyMapping", bound=Mapping[Any, Any])

MAX_REPEATED_SAMPLES = 1_000_000


def to_list(items: object) -> list[Any]:
    """Return `items` as a list. A string or other scalar becomes a list of one item."""
    if type(items) is list or type(items) is tuple:
        return [*items]
    if isinstance(items, (str, bytes)) or not isinstance(items, Iterable):
        return [items]
    return list(items)


def require_mapping(mapping: AnyMapping, name: str, contents: str) -> AnyMapping:
    """Return `mapping`, or raise ArgumentError if it is not a mapping.

    The message contains `name`, the parameter's name, and `contents`, such as "keys to values".
    """
    if type(mapping) is not dict and not isinstance(mapping, Mapping):
        raise ArgumentError(f"{name} must be a mapping of {contents}, not {type(mapping).__name__}")
    return mapping


def to_pairs(items: object, name: str, contents: str) -> Iterable[tuple[Any, Any]]:
    """Return the items of a mapping, or the pairs of an iterable, or raise ArgumentError.

    `name` and `contents` are used in the message, as in `require_mapping`.
    """
    if isinstance(items, (dict, Mapping)):
        return items.items()
    pairs = to_list(items)
    if not all(map(is_pair, pairs)):
        raise ArgumentError(
            f"{name} must be a mapping of {contents}, or an iterable of such pairs "
            f"(got {type(items).__name__})"
        )
    return pairs


def is_pair(value: object) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | bytes) and len(value) == 2


def encode_flags(**flags: bool) -> list[str]:
    """Return the names of the true flags: `encode_flags(nx=True, ch=False)` is ["NX"]."""
    return [name.upper() for name, is_set in flags.items() if is_set]


def encode_exclusive_flags(**flags: bool) -> list[str]:
    """Return the result of `encode_flags`, or raise ArgumentError if several flags are true."""
    names = encode_flags(**flags)
    if len(names) > 1:
        raise ArgumentError(f"{' and '.join(names).lower()} cannot be combined")
    return names


def encode_options(**options: object) -> list[Any]:
    """Return the name and value of each keyword argument that is not None.

    For example, `encode_options(count=5)` returns ["COUNT", 5].
    """
    args: list[Any] = []
    for name, value in options.items():
        if value is not None:
            args += name.upper(), value
    return args


def prefix_with_count(items: object) -> list[Any]:
    """Return `items` as a list that starts with their count, as `numkeys key...` requires."""
    item_list = to_list(items)
    return [len(item_list), *item_list]


def require_sample_size(count: int) -> int:
    """Return `count` as an int, or raise ArgumentError if it is below -MAX_REPEATED_SAMPLES.

    For a negative count the server generates that many items, however small the collection is.
    """
    if (size := to_integer(count)) is None or size < -MAX_REPEATED_SAMPLES:
        raise ArgumentError(
            f"count must be an integer of at least -{MAX_REPEATED_SAMPLES:,}, "
            f"not {describe_number(count)}"
        )
    return size


def encode_values(key: KeyOf[T], values: Iterable[T]) -> Iterable[Any]:
    """Encode `values` with the codec of `key`, if it is a typed key."""
    return map(key.codec.encode, values) if type(key) is TypedKey else values
