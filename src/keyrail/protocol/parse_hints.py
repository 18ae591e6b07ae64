"""Hints from a command's parser to the reply reader, which speed up parsing of long replies."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec

Parser = TypeVar("Parser", bound=Callable[[Any], Any])


class ParseHint(NamedTuple):
    """How the reader may preprocess a long reply. The parser must also accept the plain reply.

    With a hint, a map may be delivered as a flat list, as it is under RESP2.
    """

    text: bool = False
    """Whether strings may be delivered already decoded as UTF-8."""
    items: Callable[[list[Any]], Iterable[Any]] | None = None
    """Builds the result's items from a segment of the reply's elements, in place of the parser.

    It runs inside the transport, so it must not call application code.
    """
    keyed: bool = False
    """Whether the result is a dict of those items instead of a list."""


class ParsedResult(msgspec.Struct, gc=False):
    """A result that the reader has already built, stored in place of the reply."""

    result: Any


def attach_parse_hint(parse: Parser, hint: ParseHint) -> Parser:
    """Attach `hint` to the function `parse`, and return `parse`."""
    vars(parse)["parse_hint"] = hint
    return parse


def get_parse_hint(parse: object) -> ParseHint | None:
    return getattr(parse, "parse_hint", None)
