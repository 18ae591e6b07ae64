"""Streams. Field names are text; values are encoded with the key's codec."""

import re
from collections.abc import Mapping
from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.options import XADD_AUTO_SEQUENCE, XADD_REF_POLICY, XTRIM_REF_POLICY
from keyrail.commands.base.arguments import encode_options, prefix_with_count, require_mapping
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.durations import Millis
from keyrail.commands.base.key import AnyKey, DictByName, KeyOf, T, get_key_codec
from keyrail.commands.base.replies import parse_integers
from keyrail.commands.base.stream_headers import encode_headers
from keyrail.commands.entries import (
    EntryId,
    RefPolicy,
    StreamEntry,
    build_stream_read,
    make_entries_parser,
)
from keyrail.errors import ArgumentError
from keyrail.serialization.codecs import TEXT
from keyrail.serialization.integers import to_integer
from keyrail.serialization.text import describe_text

_NEW_ID = re.compile(r"\d+(-(\d+|\*))?")


def xadd(
    key: KeyOf[T],
    fields: Mapping[str, T],
    id: EntryId = "*",
    maxlen: int | None = None,
    approximate: bool = False,
    *,
    minid: EntryId | None = None,
    limit: int | None = None,
    ref_policy: RefPolicy | None = None,
    headers: Mapping[str, str] | None = None,
) -> Command[str]:
    """Append an entry and return its ID. `maxlen` and `minid` trim the stream as in `xtrim`.

    `headers` are stored as text whatever the key's type, and a consumer gets `delivery.headers`.
    """
    if not require_mapping(fields, "fields", 'field names to values, such as {"job": job}'):
        raise ArgumentError("fields must contain at least one field")
    spec = COMMAND_SPECS["XADD"]
    if id != "*":
        id = to_integer(id) or id
        if not _NEW_ID.fullmatch(str(id)):  # the server would parse other text as an option
            raise ArgumentError(
                'id must be "*" or an entry ID: MILLISECONDS, "MILLISECONDS-SEQUENCE" or '
                '"MILLISECONDS-*", where both numbers are non-negative integers'
                f" (got {describe_text(id)})"
            )
        if str(id).endswith("*"):
            spec = XADD_AUTO_SEQUENCE
    encode = get_key_codec(key).encode
    args = [key, *_encode_trim_options(maxlen, approximate, minid, limit, ref_policy), id]
    for field, value in fields.items():
        args += field, encode(value)
    if headers is not None:
        args += encode_headers(headers, fields)
    return Command(spec if ref_policy is None else XADD_REF_POLICY, args, bytes.decode)


def xadd_if_exists(
    key: KeyOf[T],
    fields: Mapping[str, T],
    id: EntryId = "*",
    maxlen: int | None = None,
    approximate: bool = False,
    *,
    minid: EntryId | None = None,
    headers: Mapping[str, str] | None = None,
) -> Command[str | None]:
    """Append an entry as `xadd` does, but return None instead of creating a missing stream."""
    command = xadd(key, fields, id, maxlen, approximate, minid=minid, headers=headers)
    return Command(command.spec, (key, "NOMKSTREAM", *command.args[1:]), TEXT.decode_optional)


def xtrim(
    key: AnyKey,
    maxlen: int | None = None,
    approximate: bool = False,
    *,
    minid: EntryId | None = None,
    limit: int | None = None,
    ref_policy: RefPolicy | None = None,
) -> Command[int]:
    """Delete the oldest entries, down to `maxlen` or up to `minid`, and return their number.

    `approximate` is faster but may keep more entries. With it, `limit` is the maximum number of
    entries to delete.
    """
    if maxlen is None and minid is None:
        raise ArgumentError("xtrim requires maxlen or minid")
    args = (key, *_encode_trim_options(maxlen, approximate, minid, limit, ref_policy))
    return Command(COMMAND_SPECS["XTRIM"] if ref_policy is None else XTRIM_REF_POLICY, args, int)


def _encode_trim_options(
    maxlen: int | None,
    approximate: bool,
    minid: EntryId | None,
    limit: int | None,
    ref_policy: RefPolicy | None,
) -> list[Any]:
    args: list[Any] = []
    if maxlen is not None:
        args += "MAXLEN", "~" if approximate else "=", maxlen
    if minid is not None:
        args += "MINID", "~" if approximate else "=", minid
    if limit is not None:
        args += "LIMIT", limit
    if ref_policy is not None:
        args.append(ref_policy)
    return args


def xlen(key: AnyKey) -> Command[int]:
    """Return the number of entries."""
    return Command(COMMAND_SPECS["XLEN"], (key,), int)


def xrange(
    key: KeyOf[T], min: EntryId = "-", max: EntryId = "+", count: int | None = None
) -> Command[list[StreamEntry[T]]]:
    """Return the entries from ID `min` to `max`, oldest first. A "(" before an ID excludes it."""
    args = (key, min, max, *encode_options(count=count))
    return Command(COMMAND_SPECS["XRANGE"], args, make_entries_parser(get_key_codec(key)))


def xrevrange(
    key: KeyOf[T], max: EntryId = "+", min: EntryId = "-", count: int | None = None
) -> Command[list[StreamEntry[T]]]:
    """Return the entries from ID `max` down to `min`, newest first."""
    args = (key, max, min, *encode_options(count=count))
    return Command(COMMAND_SPECS["XREVRANGE"], args, make_entries_parser(get_key_codec(key)))


def xread(
    streams: Mapping[KeyOf[T], EntryId], count: int | None = None, block: Millis | None = None
) -> Command[DictByName[list[StreamEntry[T]]]]:
    """Return the entries after each stream's ID, by stream name. Block for up to `block` ms."""
    return build_stream_read(COMMAND_SPECS["XREAD"], encode_options(count=count), streams, block)


def xdel(key: AnyKey, *ids: EntryId) -> Command[int]:
    """Delete the entries `ids`, and return the number that existed."""
    return Command(COMMAND_SPECS["XDEL"], (key, *ids), int) if ids else build_noop_command(0)


def xdelex(key: AnyKey, *ids: EntryId, ref_policy: RefPolicy = "KEEPREF") -> Command[list[int]]:
    """Delete the entries `ids`, and return one status code per ID.

    The code is 1 if the entry was deleted, -1 if it is missing, or 2 if it was not deleted because
    a consumer group references it.
    """
    args = (key, ref_policy, "IDS", *prefix_with_count(ids))
    return Command(COMMAND_SPECS["XDELEX"], args, parse_integers) if ids else build_noop_command([])
