"""Read one page of a hash, set or sorted set.

A scan starts at cursor 0 and ends when the returned cursor is 0. `count` is a hint: a page may
contain more or fewer items, or none. An item may be returned more than once.
"""

from collections.abc import Callable
from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_options
from keyrail.commands.base.command import Command, R
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec
from keyrail.commands.base.replies import make_field_parser, make_scored_parser
from keyrail.protocol.parse_hints import ParseHint, attach_parse_hint


def hscan(
    key: KeyOf[T], cursor: int = 0, match: str | None = None, count: int | None = None
) -> Command[tuple[int, dict[str, T]]]:
    """Return the next cursor and one page of fields with their values."""
    return _build_scan_command(
        "HSCAN", key, cursor, match, count, make_field_parser(get_key_codec(key))
    )


def sscan(
    key: KeyOf[T], cursor: int = 0, match: str | None = None, count: int | None = None
) -> Command[tuple[int, list[T]]]:
    """Return the next cursor and one page of members."""
    return _build_scan_command("SSCAN", key, cursor, match, count, get_key_codec(key).decode_list)


def zscan(
    key: KeyOf[T], cursor: int = 0, match: str | None = None, count: int | None = None
) -> Command[tuple[int, list[tuple[T, float]]]]:
    """Return the next cursor and one page of (member, score) pairs."""
    return _build_scan_command(
        "ZSCAN", key, cursor, match, count, make_scored_parser(get_key_codec(key))
    )


def _build_scan_command(
    command_name: str,
    key: AnyKey,
    cursor: int,
    match: str | None,
    count: int | None,
    parse_items: Callable[[Any], R],
) -> Command[tuple[int, R]]:
    args = (key, cursor, *encode_options(match=match, count=count))

    def parse_page(reply: list[Any]) -> tuple[int, R]:
        return int(reply[0]), parse_items(reply[1])

    is_text = get_key_codec(key).decode is bytes.decode
    return Command(
        COMMAND_SPECS[command_name], args, attach_parse_hint(parse_page, ParseHint(is_text))
    )
