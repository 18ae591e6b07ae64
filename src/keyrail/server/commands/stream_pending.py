"""Commands on a consumer group's pending entries list: XACK, XPENDING, XCLAIM and XAUTOCLAIM."""

from collections.abc import Sequence
from itertools import islice, takewhile

from keyrail.server.commands.stream_groups import require_stream_and_group, touch_consumer
from keyrail.server.commands.streams import format_entries
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    require_int64,
    require_integer_in_range,
    require_keyword,
)
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError, format_argument
from keyrail.server.protocol.numbers import INT64_MAX
from keyrail.server.protocol.replies import NULL_ARRAY, Reply
from keyrail.server.values.stream import StreamValue
from keyrail.server.values.stream_group import ConsumerGroup
from keyrail.server.values.stream_ids import (
    format_id,
    parse_id,
    parse_range_end,
    parse_range_start,
    try_parse_id,
)
from keyrail.server.values.stream_log import Entry

_ATTEMPTS_PER_CLAIM = 10


@command("XACK")
def xack(session: Session, key: bytes, group_name: bytes, *entry_ids: bytes) -> Reply:
    stream = session.db.get(key, StreamValue, ())
    group = None if stream is None else stream.get_group(group_name)
    if stream is None or group is None:
        return 0
    parsed_ids = list(map(parse_id, entry_ids))
    stream.load_pending_entries(group, parsed_ids)
    if acknowledged_count := sum(map(group.acknowledge_entry, parsed_ids)):
        session.db.mark_metadata_modified(key)
    return acknowledged_count


@command("XPENDING")
def xpending(session: Session, key: bytes, group_name: bytes, *arguments: bytes) -> Reply:
    if not arguments:
        return _summarize_pending_entries(require_stream_and_group(session, key, group_name)[1])
    if not 3 <= len(arguments) <= 6:
        raise CommandError(SYNTAX_ERROR)
    min_idle_time = 0
    if arguments[0].upper() == b"IDLE":
        min_idle_time, arguments = require_int64(arguments[1]), arguments[2:]
        if len(arguments) < 3:
            raise CommandError(SYNTAX_ERROR)
    count = max(require_int64(arguments[2]), 0)
    start, end = parse_range_start(arguments[0]), parse_range_end(arguments[1])
    _, group = require_stream_and_group(session, key, group_name)
    owner = group.consumers.get(arguments[3]) if arguments[3:] else group
    if owner is None:
        return []
    details = (
        (
            format_id(entry_id),
            pending_delivery.consumer.name,
            idle_time_ms,
            pending_delivery.delivery_count,
        )
        for entry_id in owner.pending_ids.irange(start, end)
        for pending_delivery in [group.pending[entry_id]]
        if (idle_time_ms := max(session.engine.now - pending_delivery.delivered_at, 0))
        >= min_idle_time
    )
    return list(islice(details, count))


def _summarize_pending_entries(group: ConsumerGroup) -> Reply:
    if not group.pending:
        return [0, None, None, NULL_ARRAY]
    consumer_counts = [
        (name, b"%d" % len(consumer.pending_ids))
        for name, consumer in group.consumers.items()
        if consumer.pending_ids
    ]
    return [
        len(group.pending),
        format_id(group.pending_ids[0]),
        format_id(group.pending_ids[-1]),
        sorted(consumer_counts),
    ]


class _ClaimOperation:
    """The options and results of one XCLAIM or XAUTOCLAIM command."""

    force = False
    just_ids = False
    delivery_count = -1  # set by RETRYCOUNT; if negative, the count is incremented instead
    last_id = 0

    def __init__(self, session: Session, min_idle_time: bytes) -> None:
        self._command_name = session.engine.command.spec.name
        self._min_idle_time = require_int64(
            min_idle_time, self._format_argument_error("min-idle-time")
        )
        self._now = self._delivered_at = session.engine.now
        self.claimed_entries: list[Entry] = []
        self.deleted_ids: list[int] = []

    def parse_options(self, arguments: Sequence[bytes]) -> None:
        options = OptionReader(arguments)
        for option in options:
            if option == b"FORCE":
                self.force = True
            elif option == b"JUSTID":
                self.just_ids = True
            elif option == b"LASTID" and options.remaining_count:
                self.last_id = parse_id(options.read_value())
            elif option in (b"IDLE", b"TIME", b"RETRYCOUNT") and options.remaining_count:
                number = require_int64(
                    options.read_value(), self._format_argument_error(f"{option.decode()} option")
                )
                if option == b"RETRYCOUNT":
                    self.delivery_count = number
                else:
                    delivered_at = self._now - number if option == b"IDLE" else number
                    self._delivered_at = (
                        delivered_at if 0 <= delivered_at <= self._now else self._now
                    )
            else:
                raise CommandError(
                    f"ERR Unrecognized XCLAIM option '{format_argument(options.last_argument)}'"
                )

    def _format_argument_error(self, argument: str) -> str:
        return f"ERR Invalid {argument} argument for {self._command_name}"

    def claim_entry(
        self, stream: StreamValue, group: ConsumerGroup, consumer_name: bytes, entry_id: int
    ) -> None:
        """Assign `entry_id` to `consumer_name` if the minimum idle time and FORCE options allow it.

        If the entry was deleted from `stream`, it is removed from the pending entries list of
        `group` instead.
        """
        pending_delivery, fields = group.pending.get(entry_id), stream.log.get_fields(entry_id)
        if fields is None:
            if group.acknowledge_entry(entry_id):
                self.deleted_ids.append(entry_id)
            return
        if pending_delivery is None and not self.force:
            return
        if (
            pending_delivery is not None
            and max(self._now - pending_delivery.delivered_at, 0) < self._min_idle_time
        ):
            return
        delivery_count = self.delivery_count
        if delivery_count < 0:
            delivery_count = (pending_delivery.delivery_count if pending_delivery else 1) + (
                not self.just_ids
            )
        consumer = group.consumers[consumer_name]
        group.deliver_entry(entry_id, consumer, self._delivered_at, delivery_count)
        group.mark_consumer_active(consumer, self._now)
        self.claimed_entries.append((entry_id, fields))

    def build_reply(self) -> Reply:
        return (
            [format_id(entry_id) for entry_id, _ in self.claimed_entries]
            if self.just_ids
            else format_entries(self.claimed_entries)
        )


@command("XCLAIM")
def xclaim(
    session: Session,
    key: bytes,
    group_name: bytes,
    consumer_name: bytes,
    min_idle_time: bytes,
    *arguments: bytes,
) -> Reply:
    stream, group = require_stream_and_group(session, key, group_name)
    claim = _ClaimOperation(session, min_idle_time)
    entry_ids = list(
        map(parse_id, takewhile(lambda text: try_parse_id(text) is not None, arguments))
    )
    claim.parse_options(arguments[len(entry_ids) :])
    if claim.last_id > group.last_id:
        group.set_position(claim.last_id, group.entries_read)
    touch_consumer(session, key, group, consumer_name)
    for entry_id in entry_ids:
        claim.claim_entry(stream, group, consumer_name, entry_id)
    session.db.mark_metadata_modified(key)
    return claim.build_reply()


@command("XAUTOCLAIM")
def xautoclaim(
    session: Session,
    key: bytes,
    group_name: bytes,
    consumer_name: bytes,
    min_idle_time: bytes,
    *arguments: bytes,
) -> Reply:
    claim, count = _ClaimOperation(session, min_idle_time), 100
    cursor = parse_range_start(arguments[0])
    options = OptionReader(arguments[1:])
    for option in options:
        if require_keyword(option, b"COUNT", b"JUSTID") == b"COUNT":
            count = require_integer_in_range(
                options.read_value(), 1, INT64_MAX // 16, "ERR COUNT must be > 0"
            )
        else:
            claim.just_ids = True
    stream, group = require_stream_and_group(session, key, group_name)
    touch_consumer(session, key, group, consumer_name)
    remaining_attempts = count * _ATTEMPTS_PER_CLAIM
    while (entry_id := next(group.pending_ids.irange(cursor), None)) is not None:
        if not remaining_attempts or len(claim.claimed_entries) + len(claim.deleted_ids) == count:
            break
        claim.claim_entry(stream, group, consumer_name, entry_id)
        cursor, remaining_attempts = entry_id + 1, remaining_attempts - 1
    session.db.mark_metadata_modified(key)
    return [format_id(entry_id or 0), claim.build_reply(), list(map(format_id, claim.deleted_ids))]
