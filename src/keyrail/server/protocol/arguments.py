"""Parse command arguments. Invalid ones raise CommandError with Redis's error message."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

from keyrail.server.protocol import numbers
from keyrail.server.protocol.errors import (
    NOT_FLOAT,
    NOT_INTEGER,
    NOT_POSITIVE,
    SYNTAX_ERROR,
    CommandError,
    make_arity_error,
)
from keyrail.server.protocol.numbers import INT64_MAX, parse_integer


def require_int64(argument: bytes, error: str = NOT_INTEGER) -> int:
    number = parse_integer(argument)
    if number is None:
        raise CommandError(error)
    return number


def require_integer_in_range(
    argument: bytes, minimum: int, maximum: int = INT64_MAX, error: str = ""
) -> int:
    """Parse an integer from `minimum` to `maximum`. `error` replaces both default messages."""
    number = require_int64(argument, error or NOT_INTEGER)
    if not minimum <= number <= maximum:
        default_error = f"ERR value is out of range, value must between {minimum} and {maximum}"
        raise CommandError(error or default_error)
    return number


def require_non_negative(argument: bytes, error: str = NOT_POSITIVE) -> int:
    return require_integer_in_range(argument, 0, error=error)


def require_double(argument: bytes, error: str = NOT_FLOAT) -> float:
    number = numbers.parse_double(argument)
    if number is None:
        raise CommandError(error)
    return number


def require_long_double(argument: bytes, error: str = NOT_FLOAT) -> Fraction | float:
    """Parse `argument` as an operand for `numbers.add_long_doubles`, or raise `error`."""
    number = numbers.parse_long_double(argument)
    if number is None:
        raise CommandError(error)
    return number


def parse_timeout_seconds(argument: bytes, now: int) -> int:
    """Convert `argument`, a blocking timeout in seconds, to milliseconds. 0 means no timeout."""
    milliseconds = require_double(argument, "ERR timeout is not a float or out of range") * 1000
    return _validate_timeout(math.ceil(max(-1.0, min(milliseconds, 1e19))), now)


def parse_timeout_milliseconds(argument: bytes, now: int) -> int:
    return _validate_timeout(
        require_int64(argument, "ERR timeout is not an integer or out of range"), now
    )


def _validate_timeout(milliseconds: int, now: int) -> int:
    if milliseconds < 0:
        raise CommandError("ERR timeout is negative")
    if milliseconds > INT64_MAX - now:
        raise CommandError("ERR timeout is out of range")
    return milliseconds


def require_keyword(argument: bytes, *keywords: bytes, error: str = SYNTAX_ERROR) -> bytes:
    """Return `argument` in upper case. Raise `error` unless it is one of `keywords`."""
    keyword = argument.upper()
    if keyword not in keywords:
        raise CommandError(error)
    return keyword


def iter_pairs(arguments: Sequence[bytes], command: str) -> Iterator[tuple[bytes, bytes]]:
    """Iterate over `arguments` in pairs. An odd count raises the arity error of `command`."""
    if len(arguments) & 1:
        raise make_arity_error(command)
    iterator = iter(arguments)
    return zip(iterator, iterator)  # noqa: B905


def to_slice_bounds(start: int, stop: int, length: int) -> tuple[int, int]:
    """Convert the inclusive indexes `start` and `stop` to slice bounds within `length`.

    As in Redis, a negative index counts from the end.
    """
    start = max(start + length, 0) if start < 0 else min(start, length)
    stop = stop + length + 1 if stop < 0 else min(stop + 1, length)
    return start, max(start, stop)


class OptionReader:
    """Reads keyword options. Iteration yields each keyword in upper case."""

    __slots__ = ("_arguments", "_next_index")

    def __init__(self, arguments: Sequence[bytes]) -> None:
        self._arguments = arguments
        self._next_index = 0

    def __iter__(self) -> Iterator[bytes]:
        while self._next_index < len(self._arguments):
            self._next_index += 1
            yield self._arguments[self._next_index - 1].upper()

    @property
    def remaining_count(self) -> int:
        """The number of arguments that have not been read."""
        return len(self._arguments) - self._next_index

    @property
    def last_argument(self) -> bytes:
        """The argument that was read last, in its original case."""
        return self._arguments[self._next_index - 1]

    def read_value(self, error: str = SYNTAX_ERROR) -> bytes:
        """Consume and return the next argument. Raise `error` if there is none."""
        if self._next_index == len(self._arguments):
            raise CommandError(error)
        self._next_index += 1
        return self._arguments[self._next_index - 1]

    def read_remaining(self) -> Sequence[bytes]:
        """Consume and return all remaining arguments."""
        start, self._next_index = self._next_index, len(self._arguments)
        return self._arguments[start:]
