"""Paths into a JSON document.

The server's JSONPath syntax has filters, unions, slices and recursion, none of which can be
expressed here. A path is a list of steps, and each name is sent quoted, so it matches at most one
member. A path given as text is parsed into steps and never sent as it is. Only `each()`, which has
no text form, matches several values.
"""

import functools
import re
from typing import Self

from keyrail.errors import ArgumentError
from keyrail.serialization.integers import describe_number, to_integer
from keyrail.serialization.text import describe_text

MAX_PATH_STEPS = 128  # the server's nesting limit
_MAX_ARRAY_INDEX = 2**31 - 1  # much larger indexes crash the server

_STEP = re.compile(r"""\.([\w-]+)|\[(-?[0-9]{1,10})\]|\["([^"]*)"\]|\['([^']*)'\]""")


class JsonPath:
    """A path of member names and array indexes from the root: `JsonPath("scores", name, 0)`.

    Args:
        *steps: Member names and array indexes. A name is never interpreted as path syntax. An index
            is 0 or more, or -1 for the last element.

    Raises:
        ArgumentError: If the server cannot address a step exactly: another negative index, or a
            name that contains a backslash, NUL, or both kinds of quote.
    """

    __slots__ = ("_depth", "has_wildcard", "text")

    def __init__(self, *steps: str | int) -> None:
        self.text, self.has_wildcard, self._depth = "$", False, 0
        self._extend(list(map(_format_step, steps)))

    def __truediv__(self, step: str | int) -> Self:
        """Return this path extended by `step`."""
        return self._copy()._extend([_format_step(step)])

    def each(self) -> Self:
        """Return a path that matches every element or member of the value at this path."""
        path = self._copy()._extend(["[*]"])
        path.has_wildcard = True
        return path

    def _copy(self) -> Self:
        path = type(self)()
        path.text, path.has_wildcard, path._depth = self.text, self.has_wildcard, self._depth
        return path

    def _extend(self, steps: list[str]) -> Self:
        self._depth += len(steps)
        if self._depth > MAX_PATH_STEPS:
            raise ArgumentError(f"path must have at most {MAX_PATH_STEPS} steps, not {self._depth}")
        self.text += "".join(steps)
        return self

    def __repr__(self) -> str:
        return "<JsonPath>"


AnyPath = str | JsonPath
"""A `JsonPath`, or text made of `$` and then `.name`, `["name"]` and `[index]` steps."""


def encode_path(path: AnyPath) -> str:
    """Return `path` in the server's syntax, or raise ArgumentError."""
    if isinstance(path, JsonPath):
        return path.text
    if not isinstance(path, str):
        raise ArgumentError(f"path must be a str or a JsonPath, not {type(path).__name__}")
    return _normalize_path_cached(path) if len(path) < 200 else _normalize_path(path)


def encode_single_path(path: AnyPath) -> str:
    """Return `path` as `encode_path` does, but reject a path that can match several values."""
    if isinstance(path, JsonPath) and path.has_wildcard:
        raise ArgumentError(
            "path must match a single value: only get_all, delete and clear accept each()"
        )
    return encode_path(path)


def require_array_index(index: object, minimum: int = -_MAX_ARRAY_INDEX) -> int:
    if (integer := to_integer(index)) is None or not minimum <= integer <= _MAX_ARRAY_INDEX:
        raise ArgumentError(
            f"an array index must be an integer from {minimum:,} to {_MAX_ARRAY_INDEX:,}, "
            f"not {describe_number(index)}"
        )
    return integer


def _normalize_path(text: str) -> str:
    steps: list[str | int] = []
    offset = 1
    while len(steps) <= MAX_PATH_STEPS and (step := _STEP.match(text, offset)):
        steps.append(int(step[2]) if step[2] else step[1] or step[3] or step[4] or "")
        offset = step.end()
    path = JsonPath(*steps)
    if not text.startswith("$") or offset != len(text):
        error_index = offset if text.startswith("$") else 0
        raise ArgumentError(
            'path must be "$" followed by .name, ["name"] and [index] steps; '
            "for other paths, use keyrail.extensions.JsonPath"
            f" (invalid syntax at index {error_index})"
        )
    return path.text


_normalize_path_cached = functools.lru_cache(maxsize=1024)(_normalize_path)


def _format_step(step: object) -> str:
    if not isinstance(step, str):
        # The server clamps an index before the start of the array to its first element.
        return f"[{require_array_index(step, minimum=-1)}]"
    quote = "'" if '"' in step else '"'
    if quote in step or "\\" in step or "\0" in step:
        raise ArgumentError(
            "a member name in path cannot contain a backslash, NUL, or both quote characters"
            f" (got {describe_text(step)})"
        )
    return "".join(("[", quote, step, quote, "]"))
