"""The results of a key scheme: the identity of a call, and the targets of an invalidation."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from keyrail.cache.keys.encoding import UnsupportedKeyError, encode_value
from keyrail.errors import ArgumentError

Texts = str | tuple[str, ...]
Identity = tuple[Texts, ...]
"""The key, then the result of each tag template.

A key that is a tuple holds a variant's own text, then the texts of its anchors. A template's result
that is a tuple holds several tags.
"""


@dataclass
class InvalidationTargets:
    """The key texts that one invalidation overwrites."""

    keys: set[str] = field(default_factory=set)
    possible_keys: set[str] = field(default_factory=set)
    """Keys that the caller may have meant. They are overwritten only if they exist."""
    clears_region: bool = False
    """The arguments do not determine a key, so the region is cleared."""

    @classmethod
    def merge(cls, parts: "list[InvalidationTargets]") -> "InvalidationTargets":
        return cls(
            {key for part in parts for key in part.keys},
            {key for part in parts for key in part.possible_keys},
            any(part.clears_region for part in parts),
        )


class SuppliedArgument(NamedTuple):
    """A placeholder for an argument that a decorator supplies, and the caller does not pass."""

    def raise_missing_argument(self) -> NoReturn:
        raise ArgumentError(
            "a key or tag template names a parameter that the call does not pass. "
            "If another decorator supplies it, apply cached() below that decorator"
        )

    def __format__(self, spec: str) -> str:
        self.raise_missing_argument()

    def __str__(self) -> str:
        self.raise_missing_argument()


SUPPLIED = SuppliedArgument()


def encode_argument(value: object, label: str) -> object:
    """Return the exact encoding of `value`. Raises ArgumentError naming the parameter `label`."""
    try:
        return encode_value(value)
    except UnsupportedKeyError as error:
        problem = f"holds a {error}"
    except RecursionError:
        problem = "is nested too deeply"
    raise ArgumentError(
        f"the parameter {label} {problem}, which cannot be part of a cache key. Pass plain data, "
        'or name the fields that identify a call, as in key="{id}" or key="{user.id}"'
    )


def to_tuple(texts: Texts) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else texts


def merge_texts(groups: Iterable[Texts]) -> tuple[str, ...]:
    """Return the distinct texts of all `groups`, in order."""
    return tuple(dict.fromkeys(text for texts in groups for text in to_tuple(texts)))
