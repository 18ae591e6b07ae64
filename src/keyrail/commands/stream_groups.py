"""Consumer groups: shared reading of a stream, acknowledgement, and claiming of idle entries."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal

from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.options import XGROUP_CREATE_ENTRIES_READ, XGROUP_SETID_ENTRIES_READ
from keyrail.commands.base.arguments import encode_flags, encode_options, prefix_with_count, to_list
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.durations import Millis, require_milliseconds
from keyrail.commands.base.key import AnyKey, DictByName, KeyOf, T, get_key_codec
from keyrail.commands.base.replies import parse_integers, parse_ok
from keyrail.commands.base.scope import decode_name
from keyrail.commands.entries import (
    Claimed,
    EntryId,
    PendingEntry,
    PendingSummary,
    RefPolicy,
    StreamEntry,
    build_stream_read,
    make_entries_parser,
)
from keyrail.serialization.codecs import TEXT


def xgroup_create(
    key: AnyKey,
    groupname: str,
    id: EntryId = "$",
    mkstream: bool = False,
    entries_read: int | None = None,
) -> Command[bool]:
    """Create a group that reads after `id`. Raise ServerError (BUSYGROUP) if it already exists."""
    args = (
        key,
        groupname,
        id,
        *encode_flags(mkstream=mkstream),
        *encode_options(entriesread=entries_read),
    )
    spec = COMMAND_SPECS["XGROUP CREATE"] if entries_read is None else XGROUP_CREATE_ENTRIES_READ
    return Command(spec, args, parse_ok)


def xgroup_setid(
    key: AnyKey, groupname: str, id: EntryId, entries_read: int | None = None
) -> Command[bool]:
    """Set the group's last delivered ID, so that it continues reading after `id`."""
    args = (key, groupname, id, *encode_options(entriesread=entries_read))
    spec = COMMAND_SPECS["XGROUP SETID"] if entries_read is None else XGROUP_SETID_ENTRIES_READ
    return Command(spec, args, parse_ok)


def xgroup_destroy(key: AnyKey, groupname: str) -> Command[bool]:
    """Delete a group and its pending entries list, and return whether the group existed."""
    return Command(COMMAND_SPECS["XGROUP DESTROY"], (key, groupname), bool)


def xgroup_createconsumer(key: AnyKey, groupname: str, consumername: str) -> Command[bool]:
    """Add a consumer to a group. Return False if it already exists."""
    return Command(COMMAND_SPECS["XGROUP CREATECONSUMER"], (key, groupname, consumername), bool)


def xgroup_delconsumer(key: AnyKey, groupname: str, consumername: str) -> Command[int]:
    """Remove a consumer, and return the number of pending entries that were discarded with it."""
    return Command(COMMAND_SPECS["XGROUP DELCONSUMER"], (key, groupname, consumername), int)


def xreadgroup(
    groupname: str,
    consumername: str,
    streams: Mapping[KeyOf[T], EntryId],
    count: int | None = None,
    block: Millis | None = None,
    noack: bool = False,
) -> Command[DictByName[list[StreamEntry[T]]]]:
    """Read as a group's consumer: ">" reads new entries, and an ID rereads its pending entries.

    `count`, `block` and the result are as in `xread`. With `noack`, entries do not become pending.
    """
    leading_args = (
        "GROUP",
        groupname,
        consumername,
        *encode_options(count=count),
        *encode_flags(noack=noack),
    )
    return build_stream_read(COMMAND_SPECS["XREADGROUP"], leading_args, streams, block)


def xack(key: AnyKey, groupname: str, *ids: EntryId) -> Command[int]:
    """Acknowledge the entries `ids`, and return the number that were pending."""
    return (
        Command(COMMAND_SPECS["XACK"], (key, groupname, *ids), int)
        if ids
        else build_noop_command(0)
    )


def xackdel(
    key: AnyKey, groupname: str, *ids: EntryId, ref_policy: RefPolicy = "KEEPREF"
) -> Command[list[int]]:
    """Acknowledge and delete entries atomically. The results are those of `xdelex`."""
    args = (key, groupname, ref_policy, "IDS", *prefix_with_count(ids))
    return (
        Command(COMMAND_SPECS["XACKDEL"], args, parse_integers) if ids else build_noop_command([])
    )


def xnack(
    key: AnyKey,
    groupname: str,
    mode: Literal["SILENT", "FAIL", "FATAL"],
    *ids: EntryId,
    retrycount: int | None = None,
    force: bool = False,
) -> Command[int]:
    """Release pending entries so that other consumers can claim them, and return their number.

    `mode` SILENT does not count this delivery, FAIL counts it, and FATAL sets the delivery count to
    its maximum.
    """
    options = (*encode_options(retrycount=retrycount), *encode_flags(force=force))
    args = (key, groupname, mode, "IDS", *prefix_with_count(ids), *options)
    return Command(COMMAND_SPECS["XNACK"], args, int) if ids else build_noop_command(0)


def xpending(key: AnyKey, groupname: str) -> Command[PendingSummary]:
    """Return the number of pending entries, their lowest and highest ID, and counts by consumer."""
    return Command(COMMAND_SPECS["XPENDING"], (key, groupname), _parse_pending_summary)


def _parse_pending_summary(reply: list[Any]) -> PendingSummary:
    pending_count, min_id, max_id, consumer_counts = reply
    consumers = {decode_name(name): int(count) for name, count in consumer_counts or ()}
    return PendingSummary(
        pending_count, TEXT.decode_optional(min_id), TEXT.decode_optional(max_id), consumers
    )


def xpending_range(
    key: AnyKey,
    groupname: str,
    min: EntryId,
    max: EntryId,
    count: int,
    consumername: str | None = None,
    idle: Millis | None = None,
) -> Command[list[PendingEntry]]:
    """Return up to `count` pending entries, filtered by `consumername` and `idle` milliseconds."""
    idle_filter = () if idle is None else ("IDLE", require_milliseconds(idle, "idle", 0))
    consumer_filter = () if consumername is None else (consumername,)
    args = (key, groupname, *idle_filter, min, max, count, *consumer_filter)
    return Command(COMMAND_SPECS["XPENDING"], args, _parse_pending_entries)


def _parse_pending_entries(reply: list[Any]) -> list[PendingEntry]:
    return [PendingEntry(id.decode(), decode_name(name), *counts) for id, name, *counts in reply]


def xclaim(
    key: KeyOf[T],
    groupname: str,
    consumername: str,
    min_idle_time: Millis,
    message_ids: Iterable[EntryId],
    *,
    idle: Millis | None = None,
    retrycount: int | None = None,
    force: bool = False,
) -> Command[list[StreamEntry[T]]]:
    """Claim and return those of `message_ids` that have been idle for `min_idle_time` ms."""
    ids = to_list(message_ids)
    idle_ms = None if idle is None else require_milliseconds(idle, "idle", 0)
    options = (*encode_options(idle=idle_ms, retrycount=retrycount), *encode_flags(force=force))
    args = (*_encode_claim_args(key, groupname, consumername, min_idle_time), *ids, *options)
    if not ids:
        return build_noop_command([])
    return Command(COMMAND_SPECS["XCLAIM"], args, partial(_parse_claimed_entries, key))


def _parse_claimed_entries(key: KeyOf[T], reply: list[Any]) -> list[StreamEntry[T]]:
    """Parse claimed entries, skipping the null that Redis 6.2 returns for a deleted entry."""
    return make_entries_parser(get_key_codec(key))(list(filter(None, reply)))


def xclaim_ids(
    key: AnyKey,
    groupname: str,
    consumername: str,
    min_idle_time: Millis,
    message_ids: Iterable[EntryId],
) -> Command[list[str]]:
    """Claim entries as `xclaim` does, but return only IDs and leave delivery counts unchanged."""
    ids = to_list(message_ids)
    args = (*_encode_claim_args(key, groupname, consumername, min_idle_time), *ids, "JUSTID")
    return (
        Command(COMMAND_SPECS["XCLAIM"], args, TEXT.decode_list) if ids else build_noop_command([])
    )


def xautoclaim(
    key: KeyOf[T],
    groupname: str,
    consumername: str,
    min_idle_time: Millis,
    start_id: EntryId = "0-0",
    count: int = 100,
) -> Command[Claimed[T]]:
    """Find and claim up to `count` entries that have been idle for `min_idle_time` ms."""
    args = (
        *_encode_claim_args(key, groupname, consumername, min_idle_time),
        start_id,
        "COUNT",
        count,
    )

    def parse_claim_reply(reply: list[Any]) -> Claimed[T]:
        # Redis 6.2 does not list the deleted entries.
        deleted_ids = TEXT.decode_list(reply[2]) if len(reply) > 2 else []
        return Claimed(reply[0].decode(), _parse_claimed_entries(key, reply[1]), deleted_ids)

    return Command(COMMAND_SPECS["XAUTOCLAIM"], args, parse_claim_reply)


def xautoclaim_ids(
    key: AnyKey,
    groupname: str,
    consumername: str,
    min_idle_time: Millis,
    start_id: EntryId = "0-0",
    count: int = 100,
) -> Command[tuple[str, list[str]]]:
    """Claim as `xautoclaim` does, but return (cursor, IDs) and leave delivery counts unchanged."""
    args = (
        *xautoclaim(key, groupname, consumername, min_idle_time, start_id, count).args,
        "JUSTID",
    )
    return Command(
        COMMAND_SPECS["XAUTOCLAIM"],
        args,
        lambda reply: (reply[0].decode(), TEXT.decode_list(reply[1])),
    )


def _encode_claim_args(
    key: AnyKey, group: str, consumer: str, min_idle_time: Millis
) -> tuple[Any, ...]:
    return key, group, consumer, require_milliseconds(min_idle_time, "min_idle_time", 0)
