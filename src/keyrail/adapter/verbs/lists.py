"""Verbs for lists and sorted sets, which are read by index."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from keyrail.adapter.argument_types import (
    MAX_PAGE_SIZE,
    FetchCount,
    Integer,
    Name,
    Offset,
    PageSize,
    Value,
)
from keyrail.adapter.output import (
    Json,
    OutputBudget,
    build_next_call,
    build_page,
    bytes_to_json,
    replace_parser,
)
from keyrail.adapter.paging import (
    INITIAL_FETCH_COUNT,
    estimate_fetch_count,
    fill_range_page,
    limit_fetch_count,
    plan_value_read,
)
from keyrail.adapter.range_paging import IndexRange
from keyrail.adapter.verb import Plan, verb
from keyrail.client import ClientCore
from keyrail.commands import lists, sorted_ranges, sorted_sets
from keyrail.commands.base.command import Command
from keyrail.commands.base.replies import split_columns


@verb("LPUSH")
def lpush(budget: OutputBudget, key: Name, value: Value) -> Command[Any]:
    """Add `value` at the head of the list `key`, and return the new length."""
    return lists.lpush(key, value)


@verb("RPUSH")
def rpush(budget: OutputBudget, key: Name, value: Value) -> Command[Any]:
    """Add `value` at the tail of the list `key`, and return the new length."""
    return lists.rpush(key, value)


@verb("LPOP")
def lpop(budget: OutputBudget, key: Name) -> Command[Any]:
    """Remove and return a list's first item, or null when it is empty."""
    return replace_parser(lists.lpop(key), _encode_popped_item)


@verb("RPOP")
def rpop(budget: OutputBudget, key: Name) -> Command[Any]:
    """Remove and return a list's last item, or null when it is empty."""
    return replace_parser(lists.rpop(key), _encode_popped_item)


def _encode_popped_item(raw_value: bytes | None) -> object:
    """Encode a popped item in full, ignoring the budget: the caller receives its only copy."""
    return None if raw_value is None else bytes_to_json(raw_value)


@verb("LLEN")
def llen(budget: OutputBudget, key: Name) -> Command[Any]:
    """Return the number of items in a list."""
    return lists.llen(key)


@verb("LINDEX")
def lindex(
    budget: OutputBudget, key: Name, index: Integer, offset: Offset = 0
) -> Command[Any] | Plan:
    """Return the list item at `index` (-1 is the last), starting at a byte offset, or null."""
    command = replace_parser(
        lists.lindex(key, index),
        lambda remainder: _encode_item(budget, key, index, remainder, offset),
    )
    return plan_value_read(budget, command, offset) if offset else command


def _encode_item(
    budget: OutputBudget, key: str, index: int, remainder: bytes | None, offset: int = 0
) -> object:
    return budget.encode_value_from_offset(offset, remainder, "lindex", key=key, index=index)


@verb("LRANGE")
def lrange(
    budget: OutputBudget,
    key: Name,
    start: Integer = 0,
    stop: Integer = -1,
    count: PageSize = 100,
    fetch_count: FetchCount | None = None,
) -> Plan:
    """Return up to `count` list items from `start` to `stop`, inclusive. -1 is the last item."""
    return _RangeRead(_LIST, key, IndexRange(start, stop), count).create_plan(budget, fetch_count)


@verb("ZRANGE")
def zrange(
    budget: OutputBudget,
    key: Name,
    start: Integer = 0,
    stop: Integer = -1,
    count: PageSize = 100,
    fetch_count: FetchCount | None = None,
) -> Plan:
    """Return up to `count` sorted set members with their scores, by rank from the lowest score."""
    range_read = _RangeRead(_SORTED_SET, key, IndexRange(start, stop), count)
    return range_read.create_plan(budget, fetch_count)


def _encode_list_items(
    budget: OutputBudget, key: str, first_index: int, raw_values: list[bytes]
) -> list[Any]:
    indexes = itertools.count(first_index)
    return budget.encode_values(
        raw_values, lambda raw_value: _encode_item(budget, key, next(indexes), raw_value)
    )


def _encode_scored_members(
    budget: OutputBudget, key: str, first_index: int, pairs: list[tuple[bytes, Any]]
) -> list[Any]:
    names = budget.encode_values([member for member, _ in pairs], budget.encode_value)
    scores = (float(score) for _, score in pairs)
    return [
        {"member": name, "score": score if math.isfinite(score) else str(score)}
        for name, score in zip(names, scores, strict=False)
    ]


class _IndexedType(NamedTuple):
    """The differences between paging through a list and through a sorted set."""

    verb_name: str
    result_key: str
    build_length_read: Callable[[str], Command[int]]
    build_range_read: Callable[[str, int, int], Command[Any]]
    parse_items: Callable[[Any], list[Any]]
    encode_items: Callable[[OutputBudget, str, int, list[Any]], list[Any]]


_LIST = _IndexedType("lrange", "items", lists.llen, lists.lrange, list, _encode_list_items)
_SORTED_SET = _IndexedType(
    "zrange",
    "members",
    sorted_sets.zcard,
    sorted_ranges.zrange_with_scores,
    lambda reply: list(zip(*split_columns(reply), strict=True)),
    _encode_scored_members,
)


class _RangeRead(NamedTuple):
    """One call of `lrange` or `zrange`."""

    indexed_type: _IndexedType
    key: str
    index_range: IndexRange
    page_size: int

    def create_plan(self, budget: OutputBudget, fetch_count: int | None) -> Plan:
        async def fill_page(core: ClientCore) -> Json:
            start, stop = self.index_range
            range_read, is_clamped = self, start < 0 and stop - start >= INITIAL_FETCH_COUNT
            if is_clamped:  # so that a page can be a window from `start`, not the whole range
                length = await core.run(self.indexed_type.build_length_read(self.key))
                range_read = self._replace(index_range=IndexRange(max(start, -(length or 1)), stop))
            build_command = partial(range_read.build_command, is_clamped=is_clamped)
            return await fill_range_page(
                core, budget.max_bytes, build_command, self.page_size, fetch_count
            )

        step = self.build_command(budget, limit_fetch_count(self.page_size, fetch_count))
        return Plan(step, fill_page)

    def build_command(
        self, budget: OutputBudget, requested_count: int, *, is_clamped: bool = False
    ) -> Command[Json]:
        """Return the command for a page of up to `requested_count` items.

        `is_clamped` means that a negative start is known not to lie before the first item.
        """
        indexed_type, key, index_range, page_size = self
        window = index_range.get_window(requested_count) if is_clamped else index_range

        def parse_page(reply: list[Any]) -> Json:
            items = indexed_type.parse_items(reply)
            first_index = window.get_absolute_index(0, len(items))
            values = indexed_type.encode_items(budget, key, first_index, items[:requested_count])
            if len(values) == len(items) and window == index_range:
                return build_page({indexed_type.result_key: values}, None)
            next_call = build_next_call(
                indexed_type.verb_name,
                key=key,
                start=first_index + len(values),
                stop=index_range.stop,
                count=page_size,
                fetch_count=estimate_fetch_count(budget, len(values), requested_count, page_size),
            )
            return build_page({indexed_type.result_key: values}, next_call)

        last_index = window.get_last_index(requested_count, MAX_PAGE_SIZE)
        return replace_parser(
            indexed_type.build_range_read(key, window.start, last_index), parse_page
        )
