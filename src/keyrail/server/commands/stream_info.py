"""The XINFO subcommands."""

from itertools import islice

from keyrail.server.commands.stream_groups import build_subcommand_error, require_group
from keyrail.server.commands.streams import format_entries, require_stream
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import require_int64
from keyrail.server.protocol.replies import Reply
from keyrail.server.values.stream import StreamValue
from keyrail.server.values.stream_group import UNKNOWN, ConsumerGroup, StreamConsumer
from keyrail.server.values.stream_ids import MAX_ID, format_id

_DEFAULT_COUNT = 10


@command("XINFO CONSUMERS")
def xinfo_consumers(session: Session, key: bytes, group_name: bytes) -> Reply:
    group, now = require_group(require_stream(session, key), key, group_name), session.engine.now
    return [
        {
            b"name": consumer.name,
            b"pending": len(consumer.pending_ids),
            b"idle": max(now - consumer.seen_at, 0),
            b"inactive": UNKNOWN
            if consumer.active_at == UNKNOWN
            else max(now - consumer.active_at, 0),
        }
        for _, consumer in sorted(group.consumers.items())
    ]


@command("XINFO GROUPS")
def xinfo_groups(session: Session, key: bytes) -> Reply:
    stream = require_stream(session, key)
    return [
        {
            b"name": name,
            b"consumers": len(group.consumers),
            b"pending": len(group.pending),
            **_describe_group_progress(stream, group),
        }
        for name, group in sorted(stream.groups.items())
    ]


def _describe_group_progress(stream: StreamValue, group: ConsumerGroup) -> dict[bytes, Reply]:
    return {
        b"last-delivered-id": format_id(group.last_id),
        b"entries-read": None if group.entries_read == UNKNOWN else group.entries_read,
        b"lag": stream.compute_lag(group),
    }


@command("XINFO STREAM")
def xinfo_stream(session: Session, key: bytes, *arguments: bytes) -> Reply:
    stream = require_stream(session, key)
    log = stream.log
    summary: dict[bytes, Reply] = {
        b"length": log.length,
        b"radix-tree-keys": log.block_count,
        b"radix-tree-nodes": log.block_count + 1,
        b"last-generated-id": format_id(stream.last_id),
        b"max-deleted-entry-id": format_id(stream.max_deleted_id),
        b"entries-added": stream.entries_added,
        b"recorded-first-entry-id": format_id(log.first_id),
    }
    if not arguments:
        summary[b"groups"] = len(stream.groups)
        for field, iter_entries in (
            (b"first-entry", log.iter_range),
            (b"last-entry", log.iter_range_reversed),
        ):
            summary[field] = (
                format_entries(islice(iter_entries(0, MAX_ID), 1))[0] if log.length else None
            )
        return summary
    count = _parse_full_count(session, [argument.upper() for argument in arguments])
    summary[b"entries"] = format_entries(islice(log.iter_range(0, MAX_ID), count))
    summary[b"groups"] = [
        _describe_group(stream, group, count) for _, group in sorted(stream.groups.items())
    ]
    return summary


def _parse_full_count(session: Session, arguments: list[bytes]) -> int | None:
    if arguments == [b"FULL"]:
        return _DEFAULT_COUNT
    if arguments[:-1] != [b"FULL", b"COUNT"]:
        raise build_subcommand_error(session)
    count = require_int64(arguments[-1])
    return _DEFAULT_COUNT if count < 0 else count or None


def _describe_group(stream: StreamValue, group: ConsumerGroup, count: int | None) -> Reply:
    return {
        b"name": group.name,
        **_describe_group_progress(stream, group),
        b"pel-count": len(group.pending),
        b"pending": [
            (
                format_id(entry_id),
                pending_delivery.consumer.name,
                pending_delivery.delivered_at,
                pending_delivery.delivery_count,
            )
            for entry_id in islice(group.pending_ids, count)
            for pending_delivery in [group.pending[entry_id]]
        ],
        b"consumers": [
            _describe_consumer(group, consumer, count)
            for _, consumer in sorted(group.consumers.items())
        ],
    }


def _describe_consumer(group: ConsumerGroup, consumer: StreamConsumer, count: int | None) -> Reply:
    return {
        b"name": consumer.name,
        b"seen-time": consumer.seen_at,
        b"active-time": consumer.active_at,
        b"pel-count": len(consumer.pending_ids),
        b"pending": [
            (
                format_id(entry_id),
                group.pending[entry_id].delivered_at,
                group.pending[entry_id].delivery_count,
            )
            for entry_id in islice(consumer.pending_ids, count)
        ],
    }
