"""Verbs that scan the keyspace, a hash or a set.

Outside a transaction, `fill_scan_page` sends as many commands as a page needs. A transaction step
is one command, so if its reply exceeds the output budget, the next call repeats the same cursor
with a smaller `fetch_count`. Items may be returned twice, as in any scan, but none is skipped.
"""

import itertools
import re
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, Generic, TypeVar

from keyrail.adapter.argument_types import Cursor, FetchCount, KeyType, Name, PageSize, Text
from keyrail.adapter.fields import FieldPair, encode_fields, get_pair_size
from keyrail.adapter.output import (
    ITEM_OVERHEAD_BYTES,
    Json,
    OutputBudget,
    build_next_call,
    build_page,
    map_result,
    replace_parser,
)
from keyrail.adapter.paging import (
    INITIAL_FETCH_COUNT,
    ScanPosition,
    fill_scan_page,
    limit_fetch_count,
)
from keyrail.adapter.verb import Plan, VerbContext, verb
from keyrail.client import ClientCore, build_scan_command, scan_keyspace
from keyrail.commands import collection_scans
from keyrail.commands.base.command import Command
from keyrail.commands.base.replies import iterate_pairs
from keyrail.commands.base.scope import Scope
from keyrail.errors import ArgumentError

T = TypeVar("T", bound=Hashable)

_LITERAL_GLOB_TEXT = re.compile(r"[\w:./]*", re.ASCII)


@dataclass(frozen=True)
class _ScanPager(Generic[T]):
    """Builds the pages of one scan call."""

    budget: OutputBudget
    count: int
    build_call: Callable[..., Json]
    get_size: Callable[[T], int]
    encode_items: Callable[[list[T], bool], tuple[Json, int]]
    """Returns the page's data and its item count. If the flag is true, it encodes every item."""

    async def fill_page(
        self,
        fetch_batch: Callable[[int, int], Awaitable[tuple[int, list[T]]]],
        position: ScanPosition,
    ) -> Json:
        items, next_position = await fill_scan_page(
            fetch_batch, self.get_size, self.budget.max_bytes, self.count, position
        )
        next_call = self._build_next_call(next_position) if next_position.cursor else None
        return build_page(self.encode_items(items, True)[0], next_call)

    def build_step_page(self, cursor: int, step: int, batch: tuple[int, list[T]]) -> Json:
        """Return the page for `batch`, the reply to one command with `cursor` and COUNT `step`."""
        next_cursor, items = batch
        data, returned_count = self.encode_items(items, step == 1)
        if returned_count < len(items):
            position = ScanPosition(cursor, max(1, step * returned_count // len(items) // 2))
        elif next_cursor:
            position = ScanPosition(next_cursor, None)
        else:
            return build_page(data, None)
        return build_page(data, self._build_next_call(position))

    def _build_next_call(self, position: ScanPosition) -> Json:
        cursor_text = str(Decimal(position.cursor))  # `str` limits an int's digits
        return self.build_call(
            cursor=cursor_text, count=self.count, fetch_count=position.fetch_count
        )


def _create_name_pager(
    budget: OutputBudget, count: int, build_call: Callable[..., Json], result_key: str
) -> _ScanPager[bytes]:
    """Return a pager for keys or set members, which a page lists under `result_key`."""

    def encode_names(names: list[bytes], encode_all: bool) -> tuple[Json, int]:
        if encode_all:
            values = budget.encode_all_if_fits(names) or list(map(budget.encode_value, names))
        else:
            values = budget.encode_values(names, budget.encode_value)
        return {result_key: values}, len(values)

    return _ScanPager(
        budget, count, build_call, lambda name: len(name) + ITEM_OVERHEAD_BYTES, encode_names
    )


def _create_key_pager(
    budget: OutputBudget, match: str | None, count: int, key_type: str | None
) -> _ScanPager[bytes]:
    build_call = partial(build_next_call, "scan", match=match, type=key_type)
    return _create_name_pager(budget, count, build_call, "keys")


def _encode_key_batch(batch: tuple[int, list[str]]) -> tuple[int, list[bytes]]:
    return batch[0], [name.encode(errors="surrogateescape") for name in batch[1]]


def _get_key_pattern(scope: Scope, match: str | None) -> str | None:
    """Return `match`, or if it selects every key, a pattern that narrows the server's reply.

    A glob has no alternatives, so several allowed prefixes become one character class for each
    position: app: and agent: give [a][gp][ep][:n]*. The client removes the remaining extra keys.
    """
    if match and match != "*":
        return match
    prefixes = scope.allowed_prefixes or ()
    if len(prefixes) < 2 or not all(prefix.startswith(scope.prefix) for prefix in prefixes):
        return None
    columns = zip(*(prefix.removeprefix(scope.prefix) for prefix in prefixes), strict=False)
    character_sets = ("".join(sorted(set(column))) for column in columns)
    literal_sets = itertools.takewhile(_LITERAL_GLOB_TEXT.fullmatch, character_sets)
    return "".join(f"[{characters}]" for characters in literal_sets) + "*"


async def _build_scan_step(
    core: ClientCore,
    budget: OutputBudget,
    cursor: int,
    match: str | None,
    count: int,
    key_type: str | None,
    fetch_count: int | None,
) -> Command[Any]:
    """Return the SCAN command for a `scan` step of a transaction."""
    pattern, step = _get_key_pattern(core.guard.scope, match), limit_fetch_count(count, fetch_count)
    command = await build_scan_command(core, cursor, pattern, step, key_type)
    if command is None:
        raise ArgumentError("a transaction runs on one node, so it cannot scan a Cluster")
    pager = _create_key_pager(budget, match, count, key_type)
    return map_result(
        command, lambda batch: pager.build_step_page(cursor, step, _encode_key_batch(batch))
    )


@verb("SCAN", build_step=_build_scan_step)
async def scan(
    context: VerbContext,
    budget: OutputBudget,
    cursor: Cursor = 0,
    match: Text | None = None,
    count: PageSize = 1000,
    type: KeyType | None = None,
    fetch_count: FetchCount | None = None,
) -> Json:
    """Return a page of the keys that match a glob pattern such as user:*.

    The listing is complete only when `truncated` is false.
    """
    pattern = _get_key_pattern(context.core.guard.scope, match)

    async def fetch_batch(batch_cursor: int, step: int) -> tuple[int, list[bytes]]:
        batch = await scan_keyspace(context.core, batch_cursor, pattern, step, type)
        return _encode_key_batch(batch)

    pager = _create_key_pager(budget, match, count, type)
    return await pager.fill_page(fetch_batch, ScanPosition(cursor, fetch_count))


@verb("HSCAN")
def hscan(
    budget: OutputBudget,
    key: Name,
    cursor: Cursor = 0,
    match: Text | None = None,
    count: PageSize = 100,
    fetch_count: FetchCount | None = None,
) -> Plan:
    """Return a page of a hash's fields and values. `match` is a glob pattern for field names."""

    def build_command(batch_cursor: int, step: int) -> Command[tuple[int, list[FieldPair]]]:
        return replace_parser(
            collection_scans.hscan(key, batch_cursor, match or None, step),
            lambda reply: (int(reply[0]), list(iterate_pairs(reply[1]))),
        )

    def encode_pairs(pairs: list[FieldPair], encode_all: bool) -> tuple[Json, int]:
        unique_pairs = list(dict(pairs).items())
        fields, pair_count = encode_fields(budget, unique_pairs, key, encode_all=encode_all)
        return fields, len(pairs) if pair_count == len(unique_pairs) else pair_count

    build_call = partial(build_next_call, "hscan", key=key, match=match)
    pager = _ScanPager(budget, count, build_call, get_pair_size, encode_pairs)
    return _plan_collection_scan(pager, build_command, cursor, fetch_count)


@verb("SSCAN")
def sscan(
    budget: OutputBudget,
    key: Name,
    cursor: Cursor = 0,
    match: Text | None = None,
    count: PageSize = 100,
    fetch_count: FetchCount | None = None,
) -> Plan:
    """Return a page of a set's members. `match` is a glob pattern."""

    def build_command(batch_cursor: int, step: int) -> Command[tuple[int, list[bytes]]]:
        return replace_parser(
            collection_scans.sscan(key, batch_cursor, match or None, step),
            lambda reply: (int(reply[0]), reply[1]),
        )

    build_call = partial(build_next_call, "sscan", key=key, match=match)
    pager = _create_name_pager(budget, count, build_call, "members")
    return _plan_collection_scan(pager, build_command, cursor, fetch_count)


def _plan_collection_scan(
    pager: _ScanPager[T],
    build_command: Callable[[int, int], Command[tuple[int, list[T]]]],
    cursor: int,
    fetch_count: int | None,
) -> Plan:
    step = limit_fetch_count(pager.count, fetch_count)
    position = ScanPosition(cursor, fetch_count or INITIAL_FETCH_COUNT)
    return Plan(
        map_result(build_command(cursor, step), partial(pager.build_step_page, cursor, step)),
        lambda core: pager.fill_page(lambda *args: core.run(build_command(*args)), position),
    )
