"""Result types of the stream operations, and the code that XREAD and XREADGROUP share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, NoReturn

from keyrail.catalog import CommandSpec
from keyrail.commands.base.arguments import require_mapping
from keyrail.commands.base.command import Command, build_scoped_command
from keyrail.commands.base.durations import Millis, require_milliseconds
from keyrail.commands.base.key import DictByName, KeyOf, T
from keyrail.commands.base.multi_key import find_key_codec
from keyrail.commands.base.replies import cache_per_codec, iterate_pairs
from keyrail.commands.base.scope import Scope, decode_name
from keyrail.commands.base.stream_headers import decode_fields_and_headers
from keyrail.errors import DecodeError
from keyrail.protocol.parse_hints import ParseHint, attach_parse_hint
from keyrail.serialization.codecs import Codec
from keyrail.signals import reraise_if_signalled

EntryId = str | int
"""An ID such as "1700000000000-0", Unix milliseconds, or a special ID such as "$" or ">"."""

RefPolicy = Literal["KEEPREF", "DELREF", "ACKED"]
"""Whether a deletion keeps pending references, removes them, or requires acknowledgement."""


class StreamEntry(NamedTuple, Generic[T]):
    """A stream entry: its ID, and its fields with their decoded values."""

    id: str
    fields: dict[str, T]
    """Empty for a pending entry that has since been deleted. Access raises `error`, if any."""

    @property
    def error(self) -> DecodeError | None:
        """The error from decoding the entry with the key's codec, or None.

        Its `reply` attribute contains the fields with their values as bytes.
        """
        fields: object = self.fields
        return fields.build_error() if isinstance(fields, _UndecodableFields) else None


class _UndecodableFields(Mapping[str, Any]):
    """The fields of an entry that could not be decoded. Any access raises DecodeError.

    If it were an empty mapping, a consumer could acknowledge an entry that it never processed.
    """

    def __init__(self, raw_fields: dict[str, bytes], reason: str) -> None:
        self._raw_fields = raw_fields
        self._reason = reason

    def build_error(self) -> DecodeError:
        error = DecodeError(self._reason)
        error.reply = self._raw_fields
        return error

    def _raise_error(self, *_: object) -> NoReturn:
        raise self.build_error()

    __getitem__ = __iter__ = __len__ = _raise_error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _UndecodableFields) and self._raw_fields == other._raw_fields

    def __repr__(self) -> str:
        return "<undecodable fields>"


class Claimed(NamedTuple, Generic[T]):
    """The result of `xautoclaim`."""

    cursor: str
    """The `start_id` for the next call, or "0-0" when the scan is complete."""
    entries: list[StreamEntry[T]]
    deleted: list[str]
    """IDs of deleted entries, which are no longer pending. Always empty on Redis 6.2."""


class PendingSummary(NamedTuple):
    """The result of `xpending`: the entry count, the ID range, and the count per consumer."""

    pending: int
    min: str | None
    max: str | None
    consumers: dict[str, int]


class PendingEntry(NamedTuple):
    """An entry that was delivered to a consumer and has not been acknowledged."""

    id: str
    consumer: str
    idle_ms: int
    deliveries: int


@cache_per_codec
def make_entries_parser(codec: Codec[T]) -> Callable[[list[Any] | None], list[StreamEntry[T]]]:
    """Return a parser that converts a reply to a list of entries decoded with `codec`."""
    new_tuple, decode = tuple.__new__, codec.decode  # avoids a Python-level call per entry

    def parse_entries(reply: list[Any] | None) -> list[StreamEntry[T]]:
        entries = []
        for entry_id, flat_fields in reply or ():
            fields, items = {}, iter(flat_fields or ())
            try:
                if type(entry_id) is str:  # the reader has decoded it
                    for field in items:
                        fields[field] = next(items)
                elif decode is bytes:
                    entry_id = entry_id.decode()
                    for field in items:
                        fields[field.decode()] = next(items)
                else:
                    entry_id = entry_id.decode()
                    for field in items:
                        fields[field.decode()] = decode(next(items))
            except Exception as error:
                reraise_if_signalled(error)
                fields = _parse_irregular_fields(codec, flat_fields)
            entries.append(new_tuple(StreamEntry, (entry_id, fields)))
        return entries

    return attach_parse_hint(
        parse_entries,
        ParseHint(decode is bytes.decode, parse_entries if codec.is_built_in else None),
    )


def _parse_irregular_fields(codec: Codec[Any], reply: list[bytes]) -> Any:
    """Parse an entry that has a field name that is not UTF-8, or a value that `codec` rejects.

    Headers are omitted, because they need not have the codec's type.
    """
    try:
        return decode_fields_and_headers(reply, codec)[0]
    except DecodeError as error:
        raw_fields = {decode_name(field): value for field, value in iterate_pairs(reply)}
        return _UndecodableFields(raw_fields, error.reason)


def build_stream_read(
    spec: CommandSpec,
    leading_args: Sequence[Any],
    streams: Mapping[KeyOf[T], EntryId],
    block: Millis | None,
) -> Command[DictByName[list[StreamEntry[T]]]]:
    """Build XREAD or XREADGROUP. `leading_args` are the arguments before BLOCK and STREAMS."""
    block_ms = 0 if block is None else require_milliseconds(block, "block")
    keys = list(require_mapping(streams, "streams", "keys to entry ids"))
    block_args = ("BLOCK", block_ms) if block_ms else ()
    args = (*leading_args, *block_args, "STREAMS", *keys, *streams.values())

    def bind_scope(scope: Scope) -> Command[Any]:
        def parse_streams(
            reply: dict[bytes, Any] | list[Any] | None,
        ) -> dict[str, list[StreamEntry[T]]]:
            entries_by_stream = {}
            for full_name, items in reply.items() if isinstance(reply, dict) else reply or ():
                if items:
                    name = scope.strip_namespace(full_name)
                    entries_by_stream[name] = make_entries_parser(find_key_codec(keys, name))(items)
            return entries_by_stream

        return Command(spec, args, parse_streams, block_ms / 1000)

    return build_scoped_command(spec, bind_scope)
