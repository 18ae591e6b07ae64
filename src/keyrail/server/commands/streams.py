"""Stream commands that add, trim, delete and list entries."""

from collections.abc import Iterable, Sequence
from itertools import islice

from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import OptionReader, require_int64, require_keyword
from keyrail.server.protocol.errors import NO_SUCH_KEY, SYNTAX_ERROR, CommandError, make_arity_error
from keyrail.server.protocol.replies import NULL_ARRAY, OK, Reply
from keyrail.server.settings import ServerSettings
from keyrail.server.values.stream import StreamValue
from keyrail.server.values.stream_ids import (
    MAX_ID,
    MAX_ID_PART,
    SEQUENCE_BITS,
    format_id,
    parse_id,
    parse_range_end,
    parse_range_start,
)
from keyrail.server.values.stream_log import Entry

_BLOCKS_PER_TRIM = 100
_MAX_DEFAULT_TRIM_LIMIT = 1_000_000
_FALLBACK_TRIM_LIMIT = 10_000


def format_entries(entries: Iterable[Entry]) -> list[Reply]:
    return [(format_id(entry_id), fields) for entry_id, fields in entries]


def require_stream(session: Session, key: bytes, error: str = NO_SUCH_KEY) -> StreamValue:
    stream = session.db.get(key, StreamValue)
    if stream is None:
        raise CommandError(error)
    return stream


def _parse_non_negative_integer(argument: bytes, error: str) -> int:
    if (number := require_int64(argument)) < 0:
        raise CommandError(error)
    return number


class _TrimOptions:
    """The MAXLEN, MINID and LIMIT options of XADD and XTRIM."""

    strategy = b""
    approximate = False
    max_length = 0
    min_id = MAX_ID + 1
    limit: int | None = None

    def parse_option(self, option: bytes, options: OptionReader) -> bool:
        """Parse `option` and its arguments, and return whether it is a trimming option."""
        if option not in (b"MAXLEN", b"MINID", b"LIMIT") or not options.remaining_count:
            return False
        if option == b"LIMIT":
            self.limit = _parse_non_negative_integer(
                options.read_value(), "ERR The LIMIT argument must be >= 0."
            )
            return True
        if self.strategy:
            raise CommandError(
                f"{SYNTAX_ERROR}, MAXLEN and MINID options at the same time are not compatible"
            )
        self.strategy, threshold = option, options.read_value()
        if threshold in (b"~", b"=") and options.remaining_count:
            self.approximate, threshold = threshold == b"~", options.read_value()
        if option == b"MAXLEN":
            self.max_length = _parse_non_negative_integer(
                threshold, "ERR The MAXLEN argument must be >= 0."
            )
        else:
            self.min_id = parse_id(threshold)
        return True

    def validate_options(self, is_strategy_required: bool) -> None:
        if self.limit and not self.strategy:
            raise CommandError(
                f"{SYNTAX_ERROR}, LIMIT cannot be used without specifying a trimming strategy"
            )
        if is_strategy_required and not self.strategy:
            raise CommandError(f"{SYNTAX_ERROR}, XTRIM must be called with a trimming strategy")
        if self.limit is not None and not self.approximate:
            raise CommandError(f"{SYNTAX_ERROR}, LIMIT cannot be used without the special ~ option")

    def trim_stream(self, stream: StreamValue, settings: ServerSettings) -> int:
        """Trim `stream`, and return the number of entries removed."""
        excess_count, limit = stream.log.length - self.max_length, self.limit
        if excess_count <= 0 or not self.strategy:
            return 0
        if self.approximate and limit is None:
            default_limit = min(
                _BLOCKS_PER_TRIM * settings.stream_node_max_entries, _MAX_DEFAULT_TRIM_LIMIT
            )
            limit = default_limit or _FALLBACK_TRIM_LIMIT
        return stream.trim(min(excess_count, limit or excess_count), self.min_id, self.approximate)


@command("XADD")
def xadd(session: Session, key: bytes, *arguments: bytes) -> Reply:
    trim_options, create_stream, id_range, fields = None, True, None, arguments[1:]
    if arguments[0] != b"*":
        trim_options = _TrimOptions()
        create_stream, id_range, start = _parse_xadd_options(arguments, trim_options)
        fields = arguments[start:]
    if not fields or len(fields) & 1:
        raise make_arity_error("xadd")
    if id_range is not None and not id_range[1]:
        raise CommandError("ERR The ID specified in XADD must be greater than 0-0")
    db, settings = session.db, session.engine.settings
    stream = (
        db.get_or_create(key, StreamValue, ()) if create_stream else db.get(key, StreamValue, ())
    )
    if stream is None:
        return None
    entry_id = _generate_entry_id(
        stream.last_id, id_range or (session.engine.now << SEQUENCE_BITS, MAX_ID)
    )
    stream.append(entry_id, fields, settings)
    trimmed_count = trim_options and trim_options.trim_stream(stream, settings)
    db.mark_modified(key, stream, "xadd")
    if trimmed_count:
        db.notify(StreamValue.event_class, "xtrim", key)
    return format_id(entry_id)


def _parse_xadd_options(
    arguments: Sequence[bytes], trim_options: _TrimOptions
) -> tuple[bool, tuple[int, int] | None, int]:
    """Parse the options and the ID in XADD's `arguments`, and populate `trim_options`.

    Returns whether to create a missing stream, the inclusive range of allowed IDs (None for `*`),
    and the index of the first field in `arguments`.
    """
    create_stream, id_range = True, None
    options = OptionReader(arguments)
    for option in options:
        if option == b"NOMKSTREAM":
            create_stream = False
        elif not trim_options.parse_option(option, options):
            if option.endswith(b"-*"):
                min_id = parse_id(option[:-1] + b"0")
                id_range = min_id, min_id + MAX_ID_PART
            elif option != b"*":
                id_range = (parse_id(option),) * 2
            break
    trim_options.validate_options(is_strategy_required=False)
    return create_stream, id_range, len(arguments) - options.remaining_count


def _generate_entry_id(last_id: int, id_range: tuple[int, int]) -> int:
    min_id, max_id = id_range
    if last_id == MAX_ID:
        raise CommandError(
            "ERR The stream has exhausted the last possible ID, unable to add more items"
        )
    if last_id >= max_id:
        raise CommandError(
            "ERR The ID specified in XADD is equal or smaller than the target stream top item"
        )
    return min_id if min_id > last_id else last_id + 1


@command("XTRIM")
def xtrim(session: Session, key: bytes, *arguments: bytes) -> Reply:
    trim_options, options = _TrimOptions(), OptionReader(arguments)
    for option in options:
        if not trim_options.parse_option(option, options):
            raise CommandError(SYNTAX_ERROR)
    trim_options.validate_options(is_strategy_required=True)
    stream = session.db.get(key, StreamValue, ())
    if stream is None:
        return 0
    if trimmed_count := trim_options.trim_stream(stream, session.engine.settings):
        session.db.mark_modified(key, stream, "xtrim")
    return trimmed_count


@command("XDEL")
def xdel(session: Session, key: bytes, *entry_ids: bytes) -> Reply:
    stream = session.db.get(key, StreamValue, ())
    if stream is None:
        return 0
    if deleted_count := sum(map(stream.delete, list(map(parse_id, entry_ids)))):
        session.db.mark_modified(key, stream, "xdel")
    return deleted_count


@command("XLEN")
def xlen(session: Session, key: bytes) -> Reply:
    stream = session.db.get(key, StreamValue, ())
    return 0 if stream is None else stream.log.length


@command("XRANGE", "XREVRANGE")
def xrange(
    session: Session, key: bytes, first_bound: bytes, second_bound: bytes, *arguments: bytes
) -> Reply:
    reverse = session.engine.command.name == "xrevrange"
    start, end = (
        parse_range_start(second_bound if reverse else first_bound),
        parse_range_end(first_bound if reverse else second_bound),
    )
    count = None
    options = OptionReader(arguments)
    for option in options:
        require_keyword(option, b"COUNT")
        count = max(require_int64(options.read_value()), 0)
    stream = session.db.get(key, StreamValue, ())
    if stream is None:
        return []
    if count == 0:
        return NULL_ARRAY
    iter_entries = stream.log.iter_range_reversed if reverse else stream.log.iter_range
    return format_entries(islice(iter_entries(start, end), count))


@command("XSETID")
def xsetid(session: Session, key: bytes, last_id_argument: bytes, *arguments: bytes) -> Reply:
    last_id, entries_added, max_deleted_id = parse_id(last_id_argument), None, 0
    error_prefix = "ERR The ID specified in XSETID is smaller than"
    options = OptionReader(arguments)
    for option in options:
        if require_keyword(option, b"ENTRIESADDED", b"MAXDELETEDID") == b"ENTRIESADDED":
            entries_added = _parse_non_negative_integer(
                options.read_value(), "ERR entries_added must be positive"
            )
        elif (max_deleted_id := parse_id(options.read_value())) > last_id:
            raise CommandError(f"{error_prefix} the provided max_deleted_entry_id")
    stream = require_stream(session, key)
    if last_id < stream.max_deleted_id:
        raise CommandError(f"{error_prefix} current max_deleted_entry_id")
    if last_id < stream.log.top_id:
        raise CommandError(f"{error_prefix} the target stream top item")
    if entries_added is None:
        entries_added = stream.entries_added
    elif entries_added < stream.log.length:
        raise CommandError(
            "ERR The entries_added specified in XSETID is smaller than the target stream length"
        )
    stream.set_metadata(last_id, max_deleted_id or stream.max_deleted_id, entries_added)
    report_metadata_change(session, key, "xsetid")
    return OK


def report_metadata_change(session: Session, key: bytes, event: str) -> None:
    """Report a metadata change of the stream at `key`, and publish the keyspace `event`."""
    session.db.mark_metadata_modified(key)
    session.db.notify(StreamValue.event_class, event, key)
