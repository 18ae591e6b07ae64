"""The registry of limits, and the helpers that their checks share.

A limit's `attempt(size)` performs an operation of that size and verifies the result. At the bound
it must return. Just above the bound it must raise a keyrail error, or LimitEnforced if the limit
takes effect without an exception, as queueing or truncation does.
"""

import asyncio
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keyrail
from soak.memory_cap import run_if_coroutine

Attempt = Callable[[Any], Any]
WAIT_TIMEOUT_SECONDS = 180


class LimitEnforced(Exception):
    """A limit was enforced without a keyrail error, for example by queueing or truncation."""


class Limit(NamedTuple):
    name: str
    attempt: Attempt
    below: float
    above: float
    error_pattern: str
    """A regular expression that the error message must match."""
    cap_mib: int
    """The memory cap of each process."""

    def check_below_and_above_limit(self) -> None:
        """Check that `below` is accepted and `above` is refused for the expected reason."""
        run_if_coroutine(self.attempt(self.below))
        try:
            run_if_coroutine(self.attempt(self.above))
        except (keyrail.Error, LimitEnforced) as error:
            if not re.search(self.error_pattern, str(error)):
                raise
        else:
            raise AssertionError(
                f"size {self.above:,} was accepted, but limit {self.name!r} must reject it"
            )


LIMITS: dict[str, Limit] = {}


def register_limit(
    name: str, bound: float, error_pattern: str, *, margin: float = 0, cap_mib: int = 256
) -> Callable[[Attempt], Attempt]:
    """Return a decorator that registers an attempt as the check of the limit `name`.

    `margin` is the tolerance for a `bound` that includes framing bytes or is not an integer.
    """

    def register_attempt(attempt: Attempt) -> Attempt:
        LIMITS[name] = Limit(
            name, attempt, bound - margin, bound + (margin or 1), error_pattern, cap_mib
        )
        return attempt

    return register_attempt


async def async_wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition was still false at the timeout"
        await asyncio.sleep(0.01)


def raise_only_failure(results: list[object]) -> None:
    """Raise the exception in `results`, if any.

    Raise AssertionError if `results` contains more than one exception.
    """
    failures = [result for result in results if isinstance(result, BaseException)]
    assert len(failures) <= 1, f"{len(failures):,} callers failed, first with {failures[0]!r}"
    if failures:
        raise failures[0]
