"""XGROUP, and the lookup functions shared by the consumer group commands."""

from collections.abc import Sequence

from keyrail.server.commands.streams import report_metadata_change, require_stream
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import OptionReader, require_int64
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.replies import OK, Reply
from keyrail.server.values.stream import StreamValue
from keyrail.server.values.stream_group import UNKNOWN, ConsumerGroup, StreamConsumer
from keyrail.server.values.stream_ids import parse_id, parse_range_bound

_NO_STREAM = (
    "ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to use "
    "the MKSTREAM option to create an empty stream automatically."
)


def require_stream_and_group(
    session: Session,
    key: bytes,
    group_name: bytes,
    error_suffix: str = "",
    needs_pending: bool = True,
) -> tuple[StreamValue, ConsumerGroup]:
    """Return the stream at `key` and its group `group_name`.

    Raises a NOGROUP error that ends with `error_suffix` if either does not exist. Unless
    `needs_pending`, the group can lack some of its pending entries.
    """
    stream = session.db.get(key, StreamValue, None if needs_pending else ())
    group = None if stream is None else stream.get_group(group_name)
    if stream is None or group is None:
        raise CommandError(
            f"NOGROUP No such key '{format_argument(key)}' "
            f"or consumer group '{format_argument(group_name)}'{error_suffix}"
        )
    return stream, group


def require_group(stream: StreamValue, key: bytes, group_name: bytes) -> ConsumerGroup:
    group = stream.get_group(group_name)
    if group is None:
        raise CommandError(
            f"NOGROUP No such consumer group '{format_argument(group_name)}' "
            f"for key name '{format_argument(key)}'"
        )
    return group


def touch_consumer(
    session: Session, key: bytes, group: ConsumerGroup, consumer_name: bytes
) -> StreamConsumer:
    """Update the seen time of `consumer_name` in `group`, creating the consumer if it is missing.

    The caller must report the metadata change to the database.
    """
    if consumer_name not in group.consumers:
        session.db.notify(StreamValue.event_class, "xgroup-createconsumer", key)
    return group.touch_consumer(consumer_name, session.engine.now)


def build_subcommand_error(session: Session) -> CommandError:
    container, subcommand = session.engine.command.spec.name.split()
    return CommandError(
        f"ERR unknown subcommand or wrong number of arguments for '{subcommand}'. "
        f"Try {container} HELP."
    )


def _parse_group_options(
    session: Session, arguments: Sequence[bytes], is_create: bool
) -> tuple[bool, int]:
    create_stream, entries_read = False, UNKNOWN
    options = OptionReader(arguments)
    for option in options:
        if option == b"MKSTREAM" and is_create:
            create_stream = True
        elif option != b"ENTRIESREAD" or not options.remaining_count:
            raise build_subcommand_error(session)
        elif (entries_read := require_int64(options.read_value())) < UNKNOWN:
            raise CommandError("ERR value for ENTRIESREAD must be positive or -1")
    return create_stream, entries_read


@command("XGROUP CREATE")
def xgroup_create(
    session: Session, key: bytes, group_name: bytes, start: bytes, *options: bytes
) -> Reply:
    create_stream, entries_read = _parse_group_options(session, options, is_create=True)
    stream = (
        session.db.get_or_create(key, StreamValue, ())
        if create_stream
        else require_stream(session, key, _NO_STREAM)
    )
    last_id = stream.last_id if start == b"$" else parse_id(start)
    if group_name in stream.groups:
        raise CommandError("BUSYGROUP Consumer Group name already exists")
    stream.add_group(group_name).set_position(last_id, entries_read)
    if key not in session.db.data:
        session.db.mark_modified(key, stream, "")
    report_metadata_change(session, key, "xgroup-create")
    return OK


@command("XGROUP SETID")
def xgroup_setid(
    session: Session, key: bytes, group_name: bytes, start: bytes, *options: bytes
) -> Reply:
    _, entries_read = _parse_group_options(session, options, is_create=False)
    stream = require_stream(session, key, _NO_STREAM)
    group = require_group(stream, key, group_name)
    group.set_position(stream.last_id if start == b"$" else parse_range_bound(start), entries_read)
    report_metadata_change(session, key, "xgroup-setid")
    return OK


@command("XGROUP DESTROY")
def xgroup_destroy(session: Session, key: bytes, group_name: bytes) -> Reply:
    stream = require_stream(session, key, _NO_STREAM)
    group = stream.get_group(group_name)
    if group is None:
        return 0
    stream.remove_group(group)
    report_metadata_change(session, key, "xgroup-destroy")
    # Wake the group's blocked readers, which receive NOGROUP.
    session.engine.blocked_clients.on_key_modified(session.db, key)
    return 1


@command("XGROUP CREATECONSUMER")
def xgroup_createconsumer(
    session: Session, key: bytes, group_name: bytes, consumer_name: bytes
) -> Reply:
    group = require_group(require_stream(session, key, _NO_STREAM), key, group_name)
    if consumer_name in group.consumers:
        return 0
    touch_consumer(session, key, group, consumer_name)
    session.db.mark_metadata_modified(key)
    return 1


@command("XGROUP DELCONSUMER")
def xgroup_delconsumer(
    session: Session, key: bytes, group_name: bytes, consumer_name: bytes
) -> Reply:
    group = require_group(require_stream(session, key, _NO_STREAM), key, group_name)
    if consumer_name not in group.consumers:
        return 0
    pending_count = group.delete_consumer(consumer_name)
    report_metadata_change(session, key, "xgroup-delconsumer")
    return pending_count
