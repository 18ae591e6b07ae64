"""Parses a JSON path into a sequence of steps.

A JSONPath starts with `$`, and a command applies to every value that it matches. Any other path is
a legacy path, which has the same syntax without the `$`. For a legacy path, a command returns a
single result or an error.
"""

from __future__ import annotations

import functools
import re
from enum import Enum
from typing import NamedTuple, TypeAlias

from keyrail.server.algorithms.json.text import Json
from keyrail.server.protocol.errors import CommandError, format_argument

MAX_PATH_BYTES = 64 << 10
_MAX_NESTING = 32
_MAX_CACHED_PATH_BYTES = 256


class Wildcard(Enum):
    CHILD = "*"
    DESCENDANT = ".."
    """The value itself and all of its descendants."""


class FilterQuery(NamedTuple):
    """A path inside a filter expression, relative to `$` if `absolute`, else to `@`."""

    absolute: bool
    steps: tuple[Step, ...]


class Comparison(NamedTuple):
    """A binary comparison, or an existence test of `left` if `operator` is empty."""

    left: FilterQuery | Json
    operator: str = ""
    right: FilterQuery | Json = None


class Filter(NamedTuple):
    """A filter expression: an OR of `alternatives`, each of which is an AND of conditions."""

    alternatives: list[list[Comparison | Filter]]


class UnionSelector(NamedTuple):
    slots: list[str] | list[int]


Step: TypeAlias = "str | int | slice | Wildcard | UnionSelector | Filter"


class Path(NamedTuple):
    steps: tuple[Step, ...]
    legacy: bool
    original: str
    """The path as the client sent it, for error messages."""
    normalized: str
    """The path with a leading `$`, for error messages."""


def parse_path(text: bytes) -> Path:
    """Parse `text`. Raises CommandError, with the position of a syntax error, if it is invalid."""
    return _parse_cached(text) if len(text) <= _MAX_CACHED_PATH_BYTES else _parse_uncached(text)


def is_legacy_path(text: bytes) -> bool:
    return text[:2] not in (b"$", b"$.", b"$[")


def _parse_uncached(text: bytes) -> Path:
    if len(text) > MAX_PATH_BYTES:
        raise CommandError(f"ERR invalid path: longer than {MAX_PATH_BYTES} bytes")
    normalized_text, is_legacy = text, is_legacy_path(text)
    if is_legacy:
        normalized_text = (
            b"$" if text == b"." else b"$" + text if text.startswith(b".") else b"$." + text
        )
    try:
        source = normalized_text.decode()
    except UnicodeDecodeError:
        raise CommandError("ERR invalid path: not UTF-8") from None
    steps: tuple[Step, ...]
    if _SIMPLE_PATH.fullmatch(source):  # fast path: paths that embed IDs would overflow the cache
        steps = tuple([name or int(index) for name, index in _SIMPLE_STEP.findall(source)])
    else:
        steps = (parser := _PathParser(source)).parse_steps()
        parser.expect_token(_END, "'.' or '['")
    return Path(
        steps, is_legacy, format_argument(text, 1024), format_argument(normalized_text, 1024)
    )


_parse_cached = functools.lru_cache(1024)(_parse_uncached)


def _compile_token(pattern: str) -> re.Pattern[str]:
    return re.compile(rf" *+({pattern})", re.DOTALL)


_END = _compile_token(r"\Z")
_NAME = _compile_token(r"""[^\s\[\]{}().*"'><=!&|,?@]++""")
_STRING = _compile_token(r""""(?>[^"\\]|\\["'\\])*+"|'(?>[^'\\]|\\["'\\])*+'""")
_INDEX = _compile_token(r"-?[0-9]{1,19}+")
_STRIDE = _compile_token(r"[1-9][0-9]{0,18}+")
_NUMBER = _compile_token(r"-?[0-9]{1,300}+(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?")
_CONSTANT = _compile_token("true|false|null")
_OPERATOR = _compile_token("[=!<>]=|=~|[<>]")
_SIMPLE_STEP = re.compile(r"\.([\w:-]++)|\[(-?[0-9]{1,19}+)\]")
_SIMPLE_PATH = re.compile(rf"\$(?>{_SIMPLE_STEP.pattern})*+")
_ESCAPE = re.compile(r"\\(.)")
_CONSTANTS = {"true": True, "false": False, "null": None}


class _PathParser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._offset = 1
        self._nesting = 0

    def parse_steps(self) -> tuple[Step, ...]:
        steps: list[Step] = []
        while True:
            if is_recursive := self._accept_symbol(".."):
                steps.append(Wildcard.DESCENDANT)
            has_dot = is_recursive or self._accept_symbol(".")
            if self._accept_symbol("["):
                steps.append(self._parse_selector())
                self._expect_symbol("]")
            elif not has_dot:
                return tuple(steps)
            else:
                steps.append(
                    Wildcard.CHILD
                    if self._accept_symbol("*")
                    else self.expect_token(_NAME, "a name or '*'")
                )

    def _parse_selector(self) -> Step:
        if self._accept_symbol("*"):
            return Wildcard.CHILD
        if self._accept_symbol("?"):
            return self._parse_filter()
        if name := self._accept_token(_STRING):
            names = [
                _unquote_string(token)
                for token in self._parse_token_list(name, _STRING, "a quoted name")
            ]
            return names[0] if len(names) == 1 else UnionSelector(names)
        start = self._accept_token(_INDEX)
        if self._accept_symbol(":"):
            stop = self._accept_token(_INDEX)
            stride = self._accept_token(_STRIDE) if self._accept_symbol(":") else ""
            return slice(*(int(bound) if bound else None for bound in (start, stop, stride)))
        if not start:
            raise self._build_syntax_error("a quoted name, an index, a slice, '*' or '?'")
        indexes = [int(token) for token in self._parse_token_list(start, _INDEX, "an index")]
        return indexes[0] if len(indexes) == 1 else UnionSelector(indexes)

    def _parse_token_list(
        self, first_token: str, token: re.Pattern[str], description: str
    ) -> list[str]:
        tokens = [first_token]
        while self._accept_symbol(","):
            tokens.append(self.expect_token(token, description))
        return tokens

    def _parse_filter(self) -> Filter:
        self._nesting += 1
        if self._nesting > _MAX_NESTING:
            raise CommandError(f"ERR invalid path: filters nest more than {_MAX_NESTING} deep")
        alternatives = [[self._parse_condition()]]
        while (is_or := self._accept_symbol("||")) or self._accept_symbol("&&"):
            if is_or:
                alternatives.append([])
            alternatives[-1].append(self._parse_condition())
        self._nesting -= 1
        return Filter(alternatives)

    def _parse_condition(self) -> Comparison | Filter:
        if self._accept_symbol("("):
            nested_filter = self._parse_filter()
            self._expect_symbol(")")
            return nested_filter
        left_operand = self._parse_operand()
        operator = self._accept_token(_OPERATOR)
        return Comparison(left_operand, operator, self._parse_operand() if operator else None)

    def _parse_operand(self) -> FilterQuery | Json:
        if (is_absolute := self._accept_symbol("$")) or self._accept_symbol("@"):
            return FilterQuery(is_absolute, self.parse_steps())
        if string := self._accept_token(_STRING):
            return _unquote_string(string)
        if number := self._accept_token(_NUMBER):
            return int(number) if number.lstrip("-").isdigit() else float(number)
        return _CONSTANTS[self.expect_token(_CONSTANT, "a path, string, number, boolean or null")]

    def _accept_symbol(self, symbol: str) -> bool:
        while self._text.startswith(" ", self._offset):
            self._offset += 1
        is_match = self._text.startswith(symbol, self._offset)
        self._offset += is_match * len(symbol)
        return is_match

    def _expect_symbol(self, symbol: str) -> None:
        if not self._accept_symbol(symbol):
            raise self._build_syntax_error(repr(symbol))

    def _accept_token(self, token: re.Pattern[str]) -> str:
        if match := token.match(self._text, self._offset):
            self._offset = match.end()
        return match[1] if match else ""

    def expect_token(self, token: re.Pattern[str], description: str) -> str:
        if not token.match(self._text, self._offset):
            raise self._build_syntax_error(description)
        return self._accept_token(token)

    def _build_syntax_error(self, description: str) -> CommandError:
        return CommandError(f"ERR invalid path: expected {description} at position {self._offset}")


def _unquote_string(string: str) -> str:
    return _ESCAPE.sub(r"\1", string[1:-1])
