"""Redis glob-style patterns, matched in time linear in the length of the subject.

A pattern is split at each `*` into fixed-width segments. The first and last segments are anchored.
Each segment between them is matched at its leftmost position, which never requires backtracking.
Literal segments use `bytes.find`. The others are compiled to regular expressions that have no
repetition and a bounded width.
"""

import functools
import re
from collections.abc import Callable

from keyrail.server.protocol.errors import CommandError

MAX_STARS = 1000  # as in Redis, a pattern with more stars matches nothing
MAX_SEGMENT_WIDTH = 512
MAX_PATTERN_BYTES = 1 << 17

Matcher = Callable[[bytes], bool]

_TOKEN = re.compile(rb"\*++|\[\^?+(?>\\.|[^\]]-.|[^\]])*+\]?|\\.|.", re.S)
_CLASS_ITEM = re.compile(rb"\\(.)|([^\]])-(.)|([^\]])", re.S)
_PATTERN_TOO_LONG = "ERR pattern is too long"


def compile_pattern(pattern: bytes) -> Matcher:
    """Return a predicate that tests a subject against `pattern`.

    Raises CommandError if `pattern` exceeds `MAX_PATTERN_BYTES` or `MAX_SEGMENT_WIDTH`.
    """
    if len(pattern) > MAX_PATTERN_BYTES:
        raise CommandError(_PATTERN_TOO_LONG)
    return _compile_cached(pattern) if len(pattern) < 256 else _compile_uncached(pattern)


def _compile_uncached(pattern: bytes) -> Matcher:
    token_groups: list[list[bytes]] = [[]]
    for token in _TOKEN.findall(pattern):
        if token.startswith(b"*"):
            token_groups.append([])
        else:
            token_groups[-1].append(token)
    if len(token_groups) > MAX_STARS + 1:
        return lambda subject: False
    first_segment, *other_segments = map(_PatternSegment, token_groups)
    if not other_segments:
        return lambda subject: (
            len(subject) == first_segment.width and first_segment.matches_at(subject, 0)
        )
    *middle_segments, last_segment = other_segments
    if first_segment.literal is not None and not middle_segments and not last_segment.width:
        prefix = first_segment.literal
        return lambda subject: subject.startswith(prefix)

    literal_prefix = first_segment.literal or b""

    def match_subject(subject: bytes) -> bool:
        if not subject.startswith(literal_prefix):  # fast rejection of most PUBLISH channels
            return False
        start, end = first_segment.width, len(subject) - last_segment.width
        if (
            start > end
            or not first_segment.matches_at(subject, 0)
            or not last_segment.matches_at(subject, end)
        ):
            return False
        for segment in middle_segments:
            start = segment.find_match_end(subject, start, end)
            if start < 0:
                return False
        return True

    return match_subject


_compile_cached = functools.lru_cache(256)(_compile_uncached)


class _PatternSegment:
    def __init__(self, tokens: list[bytes]) -> None:
        self.width = len(tokens)
        self.literal: bytes | None = None
        if not any(token[0] in b"?[" for token in tokens):
            self.literal = bytes(token[-1] for token in tokens)
        elif self.width > MAX_SEGMENT_WIDTH:
            raise CommandError(_PATTERN_TOO_LONG)
        else:
            self._regex = re.compile(b"".join(map(_translate_token, tokens)), re.S)

    def matches_at(self, subject: bytes, start: int) -> bool:
        if self.literal is not None:
            return subject.startswith(self.literal, start)
        return self._regex.match(subject, start) is not None

    def find_match_end(self, subject: bytes, start: int, end: int) -> int:
        """Return the end offset of the first match in `subject[start:end]`, or -1."""
        if self.literal is not None:
            index = subject.find(self.literal, start, end)
            return index if index < 0 else index + self.width
        match = self._regex.search(subject, start, end)
        return match.end() if match else -1


def _translate_token(token: bytes) -> bytes:
    """Translate the glob `token` into a regular expression that matches one byte."""
    if token == b"?":
        return b"."
    if not token.startswith(b"["):
        return re.escape(token[-1:])
    is_negated = token.startswith(b"[^")
    ranges = set()
    for escaped_byte, range_start, range_end, literal_byte in _CLASS_ITEM.findall(
        token, 1 + is_negated
    ):
        bounds = sorted(range_start + range_end or escaped_byte or literal_byte)
        ranges.add(b"\\x%02x-\\x%02x" % (bounds[0], bounds[-1]))
    if not ranges:
        return b"." if is_negated else b"(?!)"
    return b"[%b%b]" % (b"^" * is_negated, b"".join(sorted(ranges)))
