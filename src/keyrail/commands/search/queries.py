"""Search queries as values.

A query is a template and its values. The template contains only syntax that keyrail generates and
validated field names. Every value is sent separately as a parameter, so it is never parsed as query
syntax.
"""

import functools
import re
from collections.abc import Set
from typing import NoReturn

import msgspec

from keyrail.errors import ArgumentError

PLACEHOLDER = "\0"
"""Marks the position of a value in a template."""

MAX_QUERY_VALUES = 10_000
MAX_QUERY_DEPTH = 32
_MAX_CACHED_TEMPLATE_LENGTH = 1000
_MAX_BARE_WORDS = 32  # the server's parser stack overflows at about 250 unparenthesized words

# The server splits text at ASCII spaces and punctuation, except for the underscore.
_WORD = re.compile(r"[0-9A-Za-z_\x80-\U0010ffff]+")

QueryValue = str | int | float


class Query(msgspec.Struct, frozen=True, gc=False):
    """A search condition. Create one with a field's methods, and combine with `&`, `|` and `~`."""

    template: str
    values: tuple[QueryValue, ...]
    operator: str = ""
    """The template's outermost operator, so that a chain of that operator does not nest."""
    depth: int = 0

    def __post_init__(self) -> None:
        if len(self.values) > MAX_QUERY_VALUES or self.depth > MAX_QUERY_DEPTH:
            raise ArgumentError(
                f"query must have at most {MAX_QUERY_VALUES:,} words and values "
                f"and a nesting depth of at most {MAX_QUERY_DEPTH}, "
                f"not {len(self.values):,} and {self.depth}"
            )

    def __and__(self, other: "Query") -> "Query":
        return self._combine(" ", other)

    def __or__(self, other: "Query") -> "Query":
        return self._combine("|", other)

    def __invert__(self) -> "Query":
        return Query(f"-({self.template})", self.values, "", self.depth + 1)

    def __bool__(self) -> NoReturn:
        raise ArgumentError(
            "a Query has no truth value: combine queries with &, | and ~, not `and`, `or`, `not`"
        )

    def __repr__(self) -> str:
        return "<Query>"

    def _combine(self, operator: str, other: "Query") -> "Query":
        left_text, left_depth = self._format_operand(operator)
        right_text, right_depth = require_query(other)._format_operand(operator)
        return Query(
            left_text + operator + right_text,
            self.values + other.values,
            operator,
            max(left_depth, right_depth),
        )

    def _format_operand(self, operator: str) -> tuple[str, int]:
        """Return the template and its depth, parenthesized unless it already uses `operator`."""
        if self.operator == operator:
            return self.template, self.depth
        return f"({self.template})", self.depth + 1


def require_query(query: object) -> Query:
    if not isinstance(query, Query):
        raise ArgumentError(
            "query must be built from a field, such as title.matches(text), not "
            f"{type(query).__name__}"
        )
    return query


def build_empty_query(operand: Query) -> Query:
    """Return a query that matches no document.

    The query syntax has no literal for false, so the result is derived from `operand`, which can be
    any query.
    """
    return operand & ~operand


def build_word_query(
    field_prefix: str,
    text: str,
    operator: str = " ",
    word_template: str = PLACEHOLDER,
    last_template: str = PLACEHOLDER,
    *,
    keep_duplicates: bool = False,
) -> Query:
    """Return a query on the words of `text`, joined by `operator`.

    `field_prefix` is "@name:", or "" for all text fields. `last_template` is the template of the
    last word, and `word_template` that of the others.
    """
    words = _WORD.findall(require_text(text))
    if not words:
        return build_empty_query(build_word_query(field_prefix, "x"))
    if not keep_duplicates and len(words) > 2:
        # Each duplicate would cost the server another pass over its matches.
        words[:-1] = dict.fromkeys(words[:-1])
    if len(words) > _MAX_BARE_WORDS:
        word_template, last_template = f"({word_template})", f"({last_template})"
    return Query(
        f"{field_prefix}({(word_template + operator) * (len(words) - 1)}{last_template})",
        tuple(words),
    )


def require_text(text: object) -> str:
    if not isinstance(text, str):
        raise ArgumentError(f"a text or tag query requires str, not {type(text).__name__}")
    return text


def render_query(
    query: Query | None, fields: Set[str], *extra_parameters: str | bytes
) -> tuple[str, list[QueryValue | bytes]]:
    """Return the query text, and the arguments that must come last in its command.

    `fields` are the index's field names. `extra_parameters` alternates names and values.
    """
    text, parameters = "*", list[QueryValue | bytes](extra_parameters)
    if query is not None:
        is_cacheable = len(require_query(query).template) < _MAX_CACHED_TEMPLATE_LENGTH
        compile_template = _compile_template_cached if is_cacheable else _compile_template
        text, parameter_names, used_fields = compile_template(query.template)
        if not used_fields <= fields:
            raise ArgumentError(f"the index has no field {min(used_fields - fields)}")
        for pair in zip(parameter_names, query.values, strict=True):
            parameters += pair
    if parameters:
        parameters[:0] = "PARAMS", len(parameters)
    # When its own timeout expires, the server returns a partial result as if it were complete.
    # RESP3 has a warning for that, but a partial count can arrive without it.
    parameters += "TIMEOUT", 0, "DIALECT", 2
    return text, parameters


def _compile_template(template: str) -> tuple[str, list[str], set[str]]:
    """Return the query text with numbered parameters, their names, and the field names used."""
    head, *segments = template.split(PLACEHOLDER)
    names = [f"p{index}" for index in range(len(segments))]
    text = head + "".join(
        f"${name}{segment}" for name, segment in zip(names, segments, strict=True)
    )
    return text, names, set(re.findall(r"@(\w+)", template))


_compile_template_cached = functools.lru_cache(maxsize=512)(_compile_template)
