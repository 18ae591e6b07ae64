"""XREAD and XREADGROUP."""

from collections.abc import Callable, Sequence
from itertools import islice

from keyrail.server.commands.stream_groups import require_stream_and_group, touch_consumer
from keyrail.server.commands.streams import format_entries
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    parse_timeout_milliseconds,
    require_int64,
)
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError
from keyrail.server.protocol.replies import NULL_ARRAY, FlatMapReply, Reply
from keyrail.server.values.stream import StreamValue
from keyrail.server.values.stream_group import ConsumerGroup, StreamConsumer
from keyrail.server.values.stream_ids import MAX_ID, format_id, parse_id

_IN_XREADGROUP = " in XREADGROUP with GROUP option"
_UNDELIVERED_ID = MAX_ID  # represents the special ID `>`


class _StreamReadRequest:
    count: int | None = None
    timeout_ms: int | None = None
    group_name: bytes = b""
    consumer_name: bytes = b""
    no_ack = False

    def __init__(self, session: Session, arguments: Sequence[bytes], is_group_read: bool) -> None:
        has_group = False
        options = OptionReader(arguments)
        while (option := options.read_value().upper()) != b"STREAMS":
            if option == b"COUNT":
                self.count = max(require_int64(options.read_value()), 0) or None
            elif option == b"BLOCK":
                self.timeout_ms = parse_timeout_milliseconds(
                    options.read_value(), session.engine.now
                )
            elif option != b"NOACK" and (option != b"GROUP" or options.remaining_count < 2):
                raise CommandError(SYNTAX_ERROR)
            elif not is_group_read:
                raise CommandError(
                    f"ERR The {option.decode()} option is only supported by XREADGROUP. "
                    "You called XREAD instead."
                )
            elif option == b"GROUP":
                has_group = True
                self.group_name, self.consumer_name = options.read_value(), options.read_value()
            else:
                self.no_ack = True
        keys_and_ids = options.read_remaining()
        if not keys_and_ids:
            raise CommandError(SYNTAX_ERROR)
        if len(keys_and_ids) & 1:
            raise CommandError(
                f"ERR Unbalanced '{session.engine.command.name}' list of streams: for each stream "
                f"key an ID or '{'>' if is_group_read else '$'}' must be specified."
            )
        if is_group_read and not has_group:
            raise CommandError("ERR Missing GROUP option for XREADGROUP")
        key_count = len(keys_and_ids) // 2
        self.keys, self.ids = keys_and_ids[:key_count], keys_and_ids[key_count:]


def _read_or_block(
    session: Session,
    request: _StreamReadRequest,
    start_ids: Sequence[int],
    read_entries: Callable[[bytes, int], Reply],
    value_type: type[StreamValue] | None,
) -> Reply:
    """Read each stream in `request.keys`, after the corresponding ID in `start_ids`.

    Blocks if no stream has entries and `request.timeout_ms` is not None. `read_entries` returns a
    key's entries after an ID, or None to omit that key from the reply.
    """

    def try_read() -> Reply:
        results = [
            (key, entries)
            for key, after_id in zip(request.keys, start_ids, strict=True)
            if (entries := read_entries(key, after_id)) is not None
        ]
        if results and session.resp3:
            return FlatMapReply([part for pair in results for part in pair])
        return results or None

    if request.timeout_ms is None:
        return try_read() or NULL_ARRAY
    return session.block(request.keys, value_type, request.timeout_ms, try_read)


@command("XREAD")
def xread(session: Session, *arguments: bytes) -> Reply:
    request = _StreamReadRequest(session, arguments, is_group_read=False)
    start_ids = [
        _parse_read_start(session.db.get_or_create(key, StreamValue, ()), entry_id)
        for key, entry_id in zip(request.keys, request.ids, strict=True)
    ]

    def read_entries(key: bytes, after_id: int) -> Reply:
        stream = session.db.get(key, StreamValue, ())
        if stream is None or stream.log.top_id <= after_id:
            return None
        return format_entries(islice(stream.log.iter_range(after_id + 1, MAX_ID), request.count))

    return _read_or_block(session, request, start_ids, read_entries, StreamValue)


def _parse_read_start(stream: StreamValue, id_argument: bytes) -> int:
    if id_argument == b"$":
        return stream.last_id
    if id_argument == b"+":
        return max(stream.log.top_id - 1, 0)
    if id_argument == b">":
        raise CommandError(
            "ERR The > ID can be specified only when calling XREADGROUP using the "
            "GROUP <group> <consumer> option."
        )
    return parse_id(id_argument)


@command("XREADGROUP")
def xreadgroup(session: Session, *arguments: bytes) -> Reply:
    request = _StreamReadRequest(session, arguments, is_group_read=True)
    start_ids = []
    for key, entry_id in zip(request.keys, request.ids, strict=True):
        require_stream_and_group(session, key, request.group_name, _IN_XREADGROUP, entry_id != b">")
        start_ids.append(_parse_group_read_start(entry_id))

    def read_entries(key: bytes, after_id: int) -> Reply:
        stream, group = require_stream_and_group(
            session, key, request.group_name, _IN_XREADGROUP, after_id != _UNDELIVERED_ID
        )
        is_caught_up = after_id == _UNDELIVERED_ID and stream.log.top_id <= group.last_id
        if is_caught_up and session.blocked_command and request.consumer_name in group.consumers:
            return None  # otherwise each new entry would dirty every blocked consumer's row
        consumer = touch_consumer(session, key, group, request.consumer_name)
        if after_id != _UNDELIVERED_ID:
            entries = _redeliver_pending_entries(stream, group, consumer, after_id, request.count)
        else:
            entries = (
                None if is_caught_up else _deliver_new_entries(stream, group, consumer, request)
            )
        session.db.mark_metadata_modified(key)
        return entries

    return _read_or_block(session, request, start_ids, read_entries, None)


def _parse_group_read_start(id_argument: bytes) -> int:
    if id_argument in (b"$", b"+"):
        raise CommandError(
            f"ERR The {id_argument.decode()} ID is meaningless in the context of XREADGROUP: "
            "you want to read the history of this consumer by specifying a proper ID, or use the "
            f"> ID to get new messages. The {id_argument.decode()} ID would just return an empty "
            "result set."
        )
    return _UNDELIVERED_ID if id_argument == b">" else parse_id(id_argument)


def _deliver_new_entries(
    stream: StreamValue, group: ConsumerGroup, consumer: StreamConsumer, request: _StreamReadRequest
) -> Reply:
    entries = stream.read_new_entries(group, request.count)
    if not request.no_ack:
        for entry_id, _ in entries:
            group.deliver_entry(entry_id, consumer, consumer.seen_at, 1)
        group.mark_consumer_active(consumer, consumer.seen_at)
    return format_entries(entries)


def _redeliver_pending_entries(
    stream: StreamValue,
    group: ConsumerGroup,
    consumer: StreamConsumer,
    after_id: int,
    count: int | None,
) -> Reply:
    entries: list[Reply] = []
    for entry_id in islice(consumer.pending_ids.irange(after_id + 1), count):
        fields = stream.log.get_fields(entry_id)
        if fields:
            group.deliver_entry(
                entry_id, consumer, consumer.seen_at, group.pending[entry_id].delivery_count + 1
            )
        entries.append((format_id(entry_id), fields or NULL_ARRAY))
    return entries
