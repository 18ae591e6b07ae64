"""Fetch full pages while reading little more from the server than they contain.

Redis limits a reply by its number of items, but a page is limited in bytes, and the sizes of the
items are not known in advance. A page therefore starts with a small request, and estimates from the
reply how many items fit:

- A range is requested again from its start with a larger count, so that each page is one atomic
  read. The count grows geometrically, so the discarded replies are a fraction of the last one.
- A scan continues from its cursor. A cursor cannot point into the middle of a reply, so a reply
  that does not fit is discarded, and requested again with a smaller count or by the next page.

If the budget limits a page, its next call has a `fetch_count`, which replaces the small first
request. No state is kept between calls. A transaction step is always a single command.
"""

from collections.abc import Awaitable, Callable, Hashable
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from keyrail.adapter.argument_types import MAX_PAGE_SIZE
from keyrail.adapter.output import Json, OutputBudget, replace_parser
from keyrail.adapter.verb import Plan
from keyrail.catalog import COMMAND_SPECS
from keyrail.client import ClientCore
from keyrail.commands.base.command import Command
from keyrail.commands.base.script import register_internal_script
from keyrail.errors import ReplyTooLarge, ServerError, UnsupportedError

T = TypeVar("T", bound=Hashable)
RangeCommandBuilder = Callable[[OutputBudget, int], Command[Json]]
"""Takes a budget and the number of items to request, and builds the command for one page."""

INITIAL_FETCH_COUNT = 16
SCAN_TIME_LIMIT_SECONDS = 1.0
_RANGE_GROWTH_FACTOR = 16
_SCAN_GROWTH_FACTOR = 4
_FULL_FRACTION = 0.75  # a range page that uses this much of its budget is not requested again
_SCAN_TARGET_FRACTION = 0.875  # leaves a margin, because a reply's size varies

# ARGV: the offset, the maximum length, the number of bytes to ignore at each end of the value, the
# command's name, then its arguments after the key.
_READ_SLICE = register_internal_script(
    """
local value, margin = redis.call(ARGV[4], KEYS[1], unpack(ARGV, 5)), tonumber(ARGV[3])
if not value or (margin > 0 and #value == 2 * margin) then return false end
local start = math.min(tonumber(ARGV[1]), #value) + margin
return value:sub(start + 1, math.min(start + tonumber(ARGV[2]), #value - margin))
""",
    read_only=True,
)


def limit_fetch_count(count: int, fetch_count: int | None) -> int:
    """Return the number of items to request for a page of `count` items."""
    return min(count, fetch_count or count)


def estimate_fetch_count(
    budget: OutputBudget, returned_count: int, requested_count: int, count: int
) -> int | None:
    """Return the `fetch_count` of the next page, or None if `count` items are expected to fit."""
    estimate = returned_count
    if returned_count == requested_count:
        estimate = returned_count * budget.max_bytes // max(1, budget.used_bytes)
    return max(1, estimate) if estimate < count else None


async def fill_range_page(
    core: ClientCore,
    max_bytes: int,
    build_command: RangeCommandBuilder,
    count: int,
    fetch_count: int | None,
) -> Json:
    """Return a page that has `count` items, is nearly `max_bytes` in size, or is the last."""
    requested_count = min(count, fetch_count or INITIAL_FETCH_COUNT)
    while True:
        budget = OutputBudget(max_bytes)
        page = await core.run(build_command(budget, requested_count))
        if page["next"] is None or budget.used_bytes >= _FULL_FRACTION * max_bytes:
            return page
        if (estimate := page["next"]["args"].get("fetch_count", count)) <= requested_count:
            return page
        requested_count = min(estimate, requested_count * _RANGE_GROWTH_FACTOR)


def plan_range_page(
    budget: OutputBudget, build_command: RangeCommandBuilder, count: int, fetch_count: int | None
) -> Plan:
    """Return a plan that calls `fill_range_page` outside a transaction."""
    return Plan(
        build_command(budget, limit_fetch_count(count, fetch_count)),
        lambda core: fill_range_page(core, budget.max_bytes, build_command, count, fetch_count),
    )


class ScanPosition(NamedTuple):
    """The arguments that continue a scan. A `cursor` of 0 starts it, or means that it has ended."""

    cursor: int
    fetch_count: int | None


async def fill_scan_page(
    fetch_batch: Callable[[int, int], Awaitable[tuple[int, list[T]]]],
    get_size: Callable[[T], int],
    max_bytes: int,
    count: int,
    position: ScanPosition,
) -> tuple[list[T], ScanPosition]:
    """Scan until a page has about `count` items or `max_bytes`, or the scan or its time limit ends.

    `fetch_batch` takes a cursor and a COUNT, and returns the next cursor and the matching items.
    The page exceeds `max_bytes` only if a single reply with a COUNT of 1 does.
    """
    cursor, step = position.cursor, limit_fetch_count(count, position.fetch_count)
    items: dict[T, None] = {}
    used_bytes = scanned_count = 0
    deadline = monotonic() + SCAN_TIME_LIMIT_SECONDS
    while True:
        try:
            next_cursor, batch = await fetch_batch(cursor, step)
        except ReplyTooLarge:
            if step == 1:
                raise
            step = max(1, step // _SCAN_GROWTH_FACTOR)
            continue
        batch_bytes = sum(map(get_size, batch))
        excess_ratio = max(
            batch_bytes / max(1, max_bytes - used_bytes),
            len(batch) / (2 * count) if step > count else 0,
        )
        if excess_ratio > 1 and items and (step == 1 or 2 * used_bytes >= max_bytes):
            break
        if excess_ratio > 1 and step > 1:
            step = max(1, int(step * _FULL_FRACTION / excess_ratio))
            continue
        items |= dict.fromkeys(batch)
        cursor = next_cursor
        used_bytes += batch_bytes
        scanned_count += step
        if not cursor or len(items) >= count or monotonic() >= deadline:
            return list(items), ScanPosition(cursor, None)
        capacity = len(items) * _SCAN_TARGET_FRACTION * max_bytes / used_bytes if items else count
        if (missing_count := int(min(count, capacity)) - len(items)) <= 0:
            break
        estimate = missing_count * scanned_count // max(1, len(items))
        step = max(1, min(estimate, step * _SCAN_GROWTH_FACTOR, MAX_PAGE_SIZE))
    fetch_count = max(1, int(scanned_count * _FULL_FRACTION))
    return list(items), ScanPosition(cursor, fetch_count if fetch_count < count else None)


def plan_value_read(
    budget: OutputBudget, command: Command[Any], offset: int, *, is_json_array: bool = False
) -> Plan:
    """Return a plan that runs `command`, and passes its parser the reply from byte `offset`.

    Redis cannot read part of a hash field, a list item or a JSON document, so a script cuts the
    value on the server. If the server or the account does not allow scripts, all of it is read.

    With `is_json_array`, the reply's brackets are removed first, and an empty array becomes None.
    """

    def parse_complete_value(raw_value: bytes | None) -> object:
        if is_json_array:
            raw_value = (raw_value and raw_value[1:-1]) or None
        return command.parse(raw_value and raw_value[offset:])

    complete_read = replace_parser(command, parse_complete_value)

    async def read_slice(core: ClientCore) -> object:
        core.guard.prepare_call(complete_read)  # the guard cannot check a script's commands
        key, *command_args = command.args
        slice_args = (min(offset, 2**53), budget.max_bytes + 1, int(is_json_array))
        script_args = (_READ_SLICE.sha, 1, key, *slice_args, command.spec.name, *command_args)
        slice_read = Command(
            COMMAND_SPECS["EVALSHA_RO"], script_args, command.parse, lua_source=_READ_SLICE.lua
        )
        try:
            return await core.run(slice_read)
        except (ServerError, UnsupportedError):
            pass  # if the error is not about the script, the plain command reports it again
        return await core.run(complete_read)

    return Plan(complete_read, read_slice)
