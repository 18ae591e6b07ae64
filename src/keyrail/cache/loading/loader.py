"""The application's loader, and validation of its result."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from keyrail.cache.policy import Lifetime
from keyrail.errors import ArgumentError


class LoaderConfig(msgspec.Struct, frozen=True):
    """A loader, with the lifetime of the values that it returns."""

    loader: Callable[..., Any]
    lifetime: Lifetime
    is_batch: bool = False
    """If True, the loader takes a list of keys and returns a mapping.

    Otherwise it has no arguments.
    """


def validate_loader_result(result: object, keys: Sequence[object] | None) -> None:
    """Raise ArgumentError if `result` is a coroutine, or is not a mapping for the batch `keys`.

    `keys` is None for the loader of a single key.
    """
    if inspect.iscoroutine(result):
        result.close()
        raise ArgumentError(
            "the loader returned a coroutine, which a blocking call cannot await: "
            "use async def, aget or aget_many"
        )
    if keys is None:
        return
    if not isinstance(result, Mapping):
        raise ArgumentError(f"a batch loader must return a dict, not {type(result).__name__}")
    # A mapping with keys of another type, such as str for UUID, would cache every key as absent.
    key_types, result_types = set(map(type, keys)), set(map(type, result))
    has_other_types = result_types and key_types.isdisjoint(result_types)
    if has_other_types and not any(key in result for key in keys):
        raise ArgumentError(
            "the batch loader must return the keys that it receives: "
            f"it was given {key_types.pop().__name__} keys, "
            f"and its dict has {result_types.pop().__name__} keys"
        )
