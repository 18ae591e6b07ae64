"""Verbs for streams, and the encoding of their entries."""

from collections.abc import Callable
from typing import Any, NamedTuple

from keyrail.adapter.argument_types import (
    FetchCount,
    Fields,
    Name,
    PageSize,
    PositiveInteger,
    Text,
    Timeout,
)
from keyrail.adapter.fields import FieldPair, encode_fields, get_pair_size
from keyrail.adapter.output import (
    ITEM_OVERHEAD_BYTES,
    NO_CONTINUATION_HINT,
    Json,
    OutputBudget,
    build_next_call,
    build_page,
    replace_parser,
)
from keyrail.adapter.paging import estimate_fetch_count, plan_range_page
from keyrail.adapter.verb import Plan, verb
from keyrail.commands import streams
from keyrail.commands.base.command import Command
from keyrail.commands.base.durations import to_milliseconds
from keyrail.commands.base.replies import iterate_pairs

RawStreamEntry = tuple[bytes, list[FieldPair]]


@verb("XADD", result_key="id")
def xadd(
    budget: OutputBudget, key: Name, fields: Fields, maxlen: PositiveInteger | None = None
) -> Command[Any]:
    """Append an entry to a stream and return its id. `maxlen` trims the stream to that length."""
    return streams.xadd(key, fields, maxlen=maxlen)


@verb("XRANGE")
def xrange(
    budget: OutputBudget,
    key: Name,
    start: Text = "-",
    end: Text = "+",
    count: PageSize = 100,
    fetch_count: FetchCount | None = None,
) -> Plan:
    """Return up to `count` stream entries between two ids, inclusive, oldest first."""
    return _plan_id_range(budget, streams.xrange, key, count, fetch_count, start=start, end=end)


@verb("XREVRANGE")
def xrevrange(
    budget: OutputBudget,
    key: Name,
    end: Text = "+",
    start: Text = "-",
    count: PageSize = 100,
    fetch_count: FetchCount | None = None,
) -> Plan:
    """Return up to `count` stream entries from the id `end` back to `start`, newest first."""
    return _plan_id_range(budget, streams.xrevrange, key, count, fetch_count, end=end, start=start)


def _plan_id_range(
    budget: OutputBudget,
    operation: Callable[..., Command[Any]],
    key: str,
    count: int,
    fetch_count: int | None,
    **bounds: str,
) -> Plan:
    """Plan a page of `operation`, which reads from the first of the two `bounds` to the second."""
    first_bound_name, _ = bounds
    reader = EntryReader(
        count,
        lambda limit: operation(key, *bounds.values(), limit + 1),
        lambda last_id: build_next_call(
            operation.__name__, key=key, **{**bounds, first_bound_name: f"({last_id}"}
        ),
    )
    return plan_range_page(budget, reader.build_command, count, fetch_count)


@verb("XREAD")
def xread(
    budget: OutputBudget,
    key: Name,
    after: Text = "0",
    count: PageSize = 100,
    timeout_s: Timeout = 0,
    fetch_count: FetchCount | None = None,
) -> Command[Any] | Plan:
    """Return up to `count` entries after the id `after`, or only new entries if it is $.

    Wait up to `timeout_s` seconds for the first entry.
    """
    reader = EntryReader(
        count,
        lambda limit: streams.xread({key: after}, limit + 1, to_block_ms(timeout_s)),
        lambda last_id: build_next_call("xread", key=key, after=last_id),
        get_stream_entries,
    )
    plan = plan_range_page(budget, reader.build_command, count, fetch_count)
    return plan.step if after in ("$", "+") else plan  # a second request would start elsewhere


def to_block_ms(timeout_s: float) -> int | None:
    return to_milliseconds(timeout_s) if timeout_s else None


def get_stream_entries(reply: dict[bytes, Any] | list[Any] | None) -> Any:
    """Return the entries in an XREAD or XREADGROUP reply for a single stream."""
    return next(iter(dict(reply or ()).values()), [])


class EntryReader(NamedTuple):
    """Builds the commands of one call that returns a page of stream entries."""

    page_size: int
    build_read: Callable[[int], Command[Any]]
    """Builds the command for this many entries. If its reply has more, another page follows."""
    build_continuation: Callable[[str], Json]
    """Builds the call that continues after the entry with this id."""
    get_entries: Callable[[Any], list[Any]] = list

    def build_command(self, budget: OutputBudget, requested_count: int) -> Command[Json]:
        def parse_page(reply: Any) -> Json:
            raw_entries = self.get_entries(reply)
            entries = encode_entries(budget, raw_entries[:requested_count])
            if len(entries) == len(raw_entries):
                return build_page({"entries": entries}, None)
            next_call = self.build_continuation(entries[-1]["id"])
            next_call["args"]["count"] = self.page_size
            if estimate := estimate_fetch_count(
                budget, len(entries), requested_count, self.page_size
            ):
                next_call["args"]["fetch_count"] = estimate
            return build_page({"entries": entries}, next_call)

        return replace_parser(self.build_read(requested_count), parse_page)


def encode_entries(budget: OutputBudget, raw_entries: list[Any]) -> list[Json]:
    """Encode the leading `raw_entries` that fit in `budget`; at least one."""

    def encode_entry(entry: RawStreamEntry) -> Json:
        budget.used_bytes += len(entry[0])
        fields, pair_count = encode_fields(budget, entry[1])
        truncation = (
            {"truncated": True, "hint": NO_CONTINUATION_HINT} if pair_count < len(entry[1]) else {}
        )
        return {"id": entry[0].decode(), **fields, **truncation}

    plain_entries = _encode_plain_entries(budget, raw_entries)
    other_entries = (
        (entry_id, list(iterate_pairs(flat_fields or [])))
        for entry_id, flat_fields in raw_entries[len(plain_entries) :]
    )
    return budget.encode_until_full(other_entries, _get_entry_size, encode_entry, plain_entries)


def _encode_plain_entries(budget: OutputBudget, raw_entries: list[Any]) -> list[Json]:
    """Encode the leading `raw_entries` that fit in `budget`, and have only distinct text fields."""
    entries = []
    for entry_id, flat_fields in raw_entries:
        if type(flat_fields) is not list:
            break
        size = len(entry_id) + sum(map(len, flat_fields)) + ITEM_OVERHEAD_BYTES * len(flat_fields)
        if budget.used_bytes + size > budget.max_bytes:
            break
        texts = map(bytes.decode, flat_fields)
        try:
            fields = dict(zip(texts, texts, strict=False))
        except UnicodeDecodeError:
            break
        if 2 * len(fields) != len(flat_fields):
            break
        budget.used_bytes += size
        entries.append({"id": entry_id.decode(), "fields": fields})
    return entries


def _get_entry_size(entry: RawStreamEntry) -> int:
    """Return the budget that encoding `entry` uses, so that an accepted entry is not truncated."""
    return len(entry[0]) + sum(map(get_pair_size, entry[1]))
