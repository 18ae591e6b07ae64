"""Verbs for consumer groups, which share a stream's entries among workers."""

from time import monotonic
from typing import Any

from keyrail.adapter.argument_types import (
    FetchCount,
    IdleSeconds,
    Name,
    PageSize,
    Text,
    TextList,
    Timeout,
)
from keyrail.adapter.output import (
    STUB_BYTES,
    Json,
    OutputBudget,
    build_next_call,
    build_page,
    replace_parser,
)
from keyrail.adapter.paging import SCAN_TIME_LIMIT_SECONDS, limit_fetch_count
from keyrail.adapter.verb import Plan, verb
from keyrail.adapter.verbs.streams import (
    EntryReader,
    encode_entries,
    get_stream_entries,
    to_block_ms,
)
from keyrail.client import ClientCore
from keyrail.commands import stream_groups
from keyrail.commands.base.command import Command
from keyrail.commands.base.durations import to_milliseconds

_FIRST_ID = "0-0"


@verb("XGROUP CREATE", result_key="ok")
def xgroup_create(budget: OutputBudget, key: Name, group: Text, after: Text = "0") -> Command[Any]:
    """Create a consumer group that starts after the id `after`, and the stream if necessary."""
    return stream_groups.xgroup_create(key, group, after, mkstream=True)


@verb("XREADGROUP")
def xreadgroup(
    budget: OutputBudget,
    key: Name,
    group: Text,
    consumer: Text,
    count: PageSize = 10,
    timeout_s: Timeout = 0,
    after: Text = ">",
    fetch_count: FetchCount | None = None,
) -> Command[Any]:
    """Return up to `count` entries not yet delivered to the group. They stay pending until xack.

    If `after` is an id, such as 0, return this consumer's pending entries instead.
    """
    reader = EntryReader(
        count,
        lambda limit: stream_groups.xreadgroup(
            group, consumer, {key: after}, limit + (after != ">"), to_block_ms(timeout_s)
        ),
        lambda last_id: build_next_call(  # omitted entries are now pending
            "xreadgroup", key=key, group=group, consumer=consumer, after=last_id
        ),
        get_stream_entries,
    )
    # Each request counts as a delivery, so a page is never requested twice.
    return reader.build_command(budget, limit_fetch_count(count, fetch_count))


@verb("XACK", result_key="acknowledged")
def xack(budget: OutputBudget, key: Name, group: Text, ids: TextList) -> Command[Any]:
    """Acknowledge entries for a consumer group, and return how many of them were pending."""
    return stream_groups.xack(key, group, *ids)


@verb("XPENDING")
def xpending(
    budget: OutputBudget,
    key: Name,
    group: Text,
    start: Text = "-",
    end: Text = "+",
    count: PageSize = 100,
    consumer: Text | None = None,
    min_idle_s: IdleSeconds = 0,
) -> Command[Any]:
    """Return up to `count` entries that were delivered to the group but not acknowledged.

    Each has its `id`, its `consumer`, the seconds since its last delivery (`idle_s`) and its
    `delivery_count`. `consumer` and `min_idle_s` filter them.
    """

    def encode_entry(entry: list[Any]) -> Json:
        entry_id, consumer_name, idle_ms, delivery_count = entry
        budget.used_bytes += len(entry_id)
        return {
            "id": entry_id.decode(),
            "consumer": budget.encode_value(consumer_name),
            "idle_s": idle_ms / 1000,
            "delivery_count": delivery_count,
        }

    def parse_page(reply: list[Any]) -> Json:
        entries = budget.encode_until_full(
            reply[:count], lambda entry: len(entry[0]) + len(entry[1]), encode_entry
        )
        if len(entries) == len(reply):
            return build_page({"entries": entries}, None)
        filters = {"end": end, "count": count, "consumer": consumer, "min_idle_s": min_idle_s}
        next_start = f"({entries[-1]['id']}"
        next_call = build_next_call("xpending", key=key, group=group, start=next_start, **filters)
        return build_page({"entries": entries}, next_call)

    command = stream_groups.xpending_range(
        key, group, start, end, count + 1, consumer or None, _to_idle_ms(min_idle_s)
    )
    return replace_parser(command, parse_page)


@verb("XAUTOCLAIM")
def xautoclaim(
    budget: OutputBudget,
    key: Name,
    group: Text,
    consumer: Text,
    min_idle_s: IdleSeconds,
    start: Text = _FIRST_ID,
    count: PageSize = 10,
) -> Plan:
    """Transfer to `consumer` up to `count` pending entries idle for `min_idle_s`, and return them.

    This recovers the jobs of a consumer that died. Acknowledge each with xack. `deleted` lists
    pending ids whose entries no longer exist.
    """

    def parse_page(reply: list[Any]) -> Json:
        next_start, raw_entries = reply[0].decode(), list(filter(None, reply[1]))
        entries = encode_entries(budget, raw_entries)
        for raw_id, _ in raw_entries[len(entries) :]:  # already claimed, so none may be omitted
            budget.used_bytes += STUB_BYTES
            entry_id = raw_id.decode()
            read_call = build_next_call("xrange", key=key, start=entry_id, end=entry_id)
            entries.append({"id": entry_id, "truncated": True, "next": read_call})
        # Redis 6.2 has a null for a deleted entry instead of this list.
        deleted_ids = [raw_id.decode() for raw_id in reply[2]] if len(reply) > 2 else []
        claim_args = {"key": key, "group": group, "consumer": consumer, "min_idle_s": min_idle_s}
        next_call = build_next_call("xautoclaim", **claim_args, start=next_start, count=count)
        return build_page(
            {"entries": entries, "deleted": deleted_ids},
            None if next_start == _FIRST_ID else next_call,
        )

    def build_command(start_id: str) -> Command[Json]:
        claim_count = min(count, budget.max_bytes // STUB_BYTES)
        command: Command[Any] = stream_groups.xautoclaim(
            key, group, consumer, _to_idle_ms(min_idle_s), start_id, claim_count
        )
        return replace_parser(command, parse_page)

    async def claim_until_found(core: ClientCore) -> Json:
        """Skip empty pages. Stop at the first claim, which a later error would otherwise hide."""
        start_id, deadline = start, monotonic() + SCAN_TIME_LIMIT_SECONDS
        while True:
            page = await core.run(build_command(start_id))
            if page["entries"] or page["deleted"] or not page["next"] or monotonic() >= deadline:
                return page
            start_id = page["next"]["args"]["start"]

    return Plan(build_command(start), claim_until_found)


def _to_idle_ms(min_idle_s: float) -> int:
    return to_milliseconds(min_idle_s, "min_idle_s") if min_idle_s else 0
