"""Parse a pipeline of short requests with hiredis, which is about twice as fast as Python.

hiredis is a parser of replies. It accepts any RESP type, and allocates whatever an array header
declares, so it must not see a client's input unchecked. A regular expression therefore first finds
the leading requests that are well formed. It can check that an argument has its declared length
because it has one branch for each length, and likewise for each argument count.
"""

import re
from functools import cache

import hiredis

MIN_PIPELINE_BYTES = 256
"""Shorter input holds too few requests to gain from this parser."""

_MAX_ARGUMENT_BYTES = 255
_MAX_ARGUMENT_COUNT = 5


def parse_short_requests(data: bytes, requests: list[list[bytes]]) -> bytes:
    """Append the short, complete requests at the start of `data`, and return the other bytes."""
    if (match := _compile_pattern().match(data)) is None:
        return data
    reader = hiredis.Reader()
    reader.feed(match[0])
    requests += iter(reader.gets, False)
    return data[match.end() :]


@cache  # compiling takes several milliseconds, and many engines never receive a pipeline
def _compile_pattern() -> re.Pattern[bytes]:
    argument = rb"(?:\$%b\r\n)" % _build_length_branches(b"")
    requests = [
        rb"%d\r\n%b{%d}" % (count, argument, count) for count in range(1, _MAX_ARGUMENT_COUNT + 1)
    ]
    return re.compile(rb"(?>\*(?:%b))+" % b"|".join(requests), re.DOTALL)


def _build_length_branches(digits: bytes) -> bytes:
    """Return a pattern for the rest of a length that starts with `digits`, and that many bytes."""
    branches = [rb"\r\n.{%b}" % digits] if digits else []
    for digit in b"0123456789" if digits != b"0" else b"":
        if int(longer_digits := b"%b%c" % (digits, digit)) <= _MAX_ARGUMENT_BYTES:
            branches.append(b"%c%b" % (digit, _build_length_branches(longer_digits)))
    return b"(?:%b)" % b"|".join(branches)
