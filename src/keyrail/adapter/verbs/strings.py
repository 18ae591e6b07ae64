"""Verbs for strings and counters."""

from typing import Any

from keyrail.adapter.argument_types import ExpectedValue, Flag, Integer, Name, Seconds, Value
from keyrail.adapter.output import Json, OutputBudget, build_next_call, replace_parser
from keyrail.adapter.range_paging import IndexRange
from keyrail.adapter.verb import verb
from keyrail.commands import strings
from keyrail.commands.base.command import Command


@verb("GET", fallback="getrange")
def get(budget: OutputBudget, key: Name) -> Command[Any]:
    """Return a string's value, or null if the key does not exist."""

    def build_continuation(byte_count: int) -> Json:
        return build_next_call("getrange", key=key, start=byte_count)

    return replace_parser(
        strings.get(key), lambda raw_value: budget.encode_value(raw_value, build_continuation)
    )


@verb("GETRANGE")
def getrange(
    budget: OutputBudget, key: Name, start: Integer = 0, end: Integer = -1
) -> Command[Any]:
    """Return a string's bytes from `start` to `end`, inclusive. -1 is the last byte."""
    index_range = IndexRange(start, end)

    def parse_substring(raw_value: bytes) -> object:
        def build_continuation(byte_count: int) -> Json:
            return build_next_call(
                "getrange",
                key=key,
                start=index_range.get_absolute_index(byte_count, len(raw_value)),
                end=end,
            )

        return budget.encode_value(raw_value, build_continuation, is_continuation=True)

    return replace_parser(
        strings.getrange(
            key, start, index_range.get_last_index(budget.max_bytes, budget.max_bytes)
        ),
        parse_substring,
    )


@verb("SET", result_key="ok")
def set_(
    budget: OutputBudget,
    key: Name,
    value: Value,
    ttl: Seconds | None = None,
    nx: Flag = False,
    xx: Flag = False,
    ifeq: ExpectedValue | None = None,
) -> Command[Any]:
    """Set `key` to `value`, replacing any existing value. `ttl` is an optional TTL in seconds.

    One condition may be added: `nx` (the key does not exist), `xx` (it exists) or `ifeq` (it has
    this value). `ok` is false if the condition is not met. To acquire a lock, set a unique token
    with `nx` and `ttl`; to renew it, set it with `ifeq` and `ttl`.
    """
    if ifeq is None:
        return strings.set(key, value, ttl, nx=nx, xx=xx)
    return strings.set(key, value, ttl, nx=nx, xx=xx, ifeq=ifeq)


@verb("INCRBY")
def incr(budget: OutputBudget, key: Name, by: Integer = 1) -> Command[Any]:
    """Add `by` to a counter, which starts at 0, and return its new value."""
    return strings.incr(key, by)


@verb("DECRBY")
def decr(budget: OutputBudget, key: Name, by: Integer = 1) -> Command[Any]:
    """Subtract `by` from a counter, which starts at 0, and return its new value."""
    return strings.decr(key, by)
