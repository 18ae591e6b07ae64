"""The field types of a search index. Each has methods for the conditions that it supports."""

import math
import re
import struct
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal, NamedTuple, get_args

from keyrail.commands.base.arguments import encode_flags, to_list
from keyrail.commands.base.module_support import require_integer, require_number
from keyrail.commands.json.paths import AnyPath, JsonPath, encode_path
from keyrail.commands.search.queries import (
    PLACEHOLDER,
    Query,
    build_empty_query,
    build_word_query,
    require_text,
)
from keyrail.errors import ArgumentError, ConfigError

Metric = Literal["COSINE", "L2", "IP"]
DistanceUnit = Literal["m", "km", "mi", "ft"]

_UNUSED_SEPARATOR = "\x1f"  # a tag field of a hash must have a separator


class Reducer(NamedTuple):
    """A value computed for each group of an aggregation, such as `COUNT` or `price.sum()`."""

    function: str
    field: "SearchField | None" = None


COUNT = Reducer("COUNT")
"""The number of documents in the group."""


def require_identifier(name: object, description: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ConfigError(
            f"{description} must consist of ASCII letters, digits and _, and start with a letter"
            f", not {name!r}"
        )
    return str.__str__(name)


class SearchField:
    """The base class of an index's fields.

    Args:
        name: The name of the field in queries and results.
        source: The hash field or JSON path that holds the value. It defaults to `name`.
        sortable: Whether the server keeps a copy of the value for faster sorting.

    Raises:
        ConfigError: If `name` is not an ASCII identifier that starts with a letter.
    """

    field_type: ClassVar[str]

    def __init__(self, name: str, *, source: AnyPath | None = None, sortable: bool = False) -> None:
        self.name = require_identifier(name, "a field's name")
        self._query_prefix = f"@{self.name}:"
        self._source = source
        self._sortable = sortable

    def get_source(self, on_json: bool) -> str:
        """Return the JSON path if `on_json` is true, and otherwise the hash field name."""
        if on_json:
            return encode_path(JsonPath(self.name) if self._source is None else self._source)
        if isinstance(self._source, JsonPath):
            raise ConfigError(f"{self!r} cannot have a JsonPath as source in a HashIndex")
        return self._source or self.name

    def build_definition(self, on_json: bool) -> list[str | int | float]:
        """Return this field's arguments in the SCHEMA of FT.CREATE."""
        leading_args = (self.get_source(on_json), "AS", self.name, self.field_type)
        return [
            *leading_args,
            *self._build_options(on_json),
            *encode_flags(sortable=self._sortable),
        ]

    def count_distinct(self) -> Reducer:
        """Return a reducer for the number of distinct values in a group."""
        return Reducer("COUNT_DISTINCT", self)

    def _build_options(self, on_json: bool) -> Sequence[str | int | float]:
        return ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class TextField(SearchField):
    """A full-text field, matched by word and without regard to ASCII case.

    Punctuation only separates words, and a query text without a word matches nothing. `name`,
    `source` and `sortable` are as for `SearchField`.

    Args:
        weight: The field's weight in the relevance score.
        stem: Whether English words also match by their stem.
    """

    field_type = "TEXT"

    def __init__(
        self,
        name: str,
        *,
        source: AnyPath | None = None,
        sortable: bool = False,
        weight: float = 1.0,
        stem: bool = True,
    ) -> None:
        super().__init__(name, source=source, sortable=sortable)
        self._weight, self._stem = require_number("weight", weight), stem

    def matches(self, text: str) -> Query:
        """Return a query that matches every word of `text`, in any order."""
        return build_word_query(self._query_prefix, text)

    def matches_any(self, text: str) -> Query:
        """Return a query that matches at least one word of `text`."""
        return build_word_query(self._query_prefix, text, "|")

    def phrase(self, text: str) -> Query:
        """Return a query that matches the words of `text`, adjacent and in order."""
        query = build_word_query(self._query_prefix, text, keep_duplicates=True)
        return Query(f"({query.template})=>{{$slop:0;$inorder:true}}", query.values)

    def starts(self, text: str) -> Query:
        """Return a query like `matches`, in which the last word of `text` is a prefix."""
        return build_word_query(self._query_prefix, text, last_template=PLACEHOLDER + "*")

    def resembles(self, text: str) -> Query:
        """Return a query like `matches` that allows an edit distance of 1 in each word."""
        return build_word_query(
            self._query_prefix, text, " ", f"%{PLACEHOLDER}%", f"%{PLACEHOLDER}%"
        )

    def _build_options(self, on_json: bool) -> Sequence[str | int | float]:
        return "WEIGHT", self._weight, *encode_flags(nostem=not self._stem)


class TagField(SearchField):
    """A field that is matched exactly, such as a status or an owner.

    `name`, `source` and `sortable` are as for `SearchField`.

    Args:
        separator: An ASCII character that splits the value into several tags.
        case_sensitive: Whether tags that differ in case are different.
    """

    field_type = "TAG"

    def __init__(
        self,
        name: str,
        *,
        source: AnyPath | None = None,
        sortable: bool = False,
        separator: str | None = None,
        case_sensitive: bool = True,
    ) -> None:
        super().__init__(name, source=source, sortable=sortable)
        if separator is not None and not (len(separator) == 1 and separator.isascii()):
            raise ConfigError(f"separator must be one ASCII character, not {separator!r}")
        self._separator, self._case_sensitive = separator, case_sensitive

    def equals(self, tag: str | bool) -> Query:
        """Return a query that matches exactly `tag`. A bool matches JSON's true or false."""
        return self.one_of([tag])

    def one_of(self, tags: Iterable[str | bool]) -> Query:
        """Return a query that matches any of `tags`, or nothing if `tags` is empty."""
        tag_strings = [
            str(tag).lower() if isinstance(tag, bool) else require_text(tag)
            for tag in to_list(tags)
        ]
        # The server does not index empty tags, truncates at NUL, and unescapes parameters.
        indexable_tags = (tag for tag in dict.fromkeys(tag_strings) if tag and "\0" not in tag)
        values = tuple(tag.replace("\\", "\\\\") for tag in indexable_tags)
        if not values:
            return build_empty_query(self.equals("x"))
        return Query(f"{self._query_prefix}{{{'|'.join(PLACEHOLDER * len(values))}}}", values)

    def _build_options(self, on_json: bool) -> Sequence[str | int | float]:
        separator = self._separator or (None if on_json else _UNUSED_SEPARATOR)
        separator_args = ("SEPARATOR", separator) if separator else ()
        return *separator_args, *encode_flags(casesensitive=self._case_sensitive)


class NumericField(SearchField):
    """A numeric field, indexed as a float. The operators `<`, `<=`, `>` and `>=` return queries."""

    field_type = "NUMERIC"

    def between(self, low: float, high: float) -> Query:
        """Return a query that matches values from `low` to `high` inclusive."""
        return self._build_range_query("", low, "", high)

    def equals(self, value: float) -> Query:
        """Return a query that matches exactly `value`."""
        return self._build_range_query("", value, "", value)

    def __lt__(self, value: float) -> Query:
        return self._build_range_query("", -math.inf, "(", value)

    def __le__(self, value: float) -> Query:
        return self._build_range_query("", -math.inf, "", value)

    def __gt__(self, value: float) -> Query:
        return self._build_range_query("(", value, "", math.inf)

    def __ge__(self, value: float) -> Query:
        return self._build_range_query("", value, "", math.inf)

    def sum(self) -> Reducer:
        """Return a reducer for the sum of a group's values."""
        return Reducer("SUM", self)

    def avg(self) -> Reducer:
        """Return a reducer for the mean over the documents of a group that have this field."""
        return Reducer("AVG", self)

    def min(self) -> Reducer:
        """Return a reducer for the smallest value in a group."""
        return Reducer("MIN", self)

    def max(self) -> Reducer:
        """Return a reducer for the largest value in a group."""
        return Reducer("MAX", self)

    def _build_range_query(
        self, low_prefix: str, low: float, high_prefix: str, high: float
    ) -> Query:
        """Return a range query. A bound's prefix is "(" if it is exclusive, and otherwise ""."""
        bounds = (
            require_number("a bound", low, allow_infinite=True),
            require_number("a bound", high, allow_infinite=True),
        )
        return Query(
            f"{self._query_prefix}[{low_prefix}{PLACEHOLDER} {high_prefix}{PLACEHOLDER}]", bounds
        )


class GeoField(SearchField):
    """A geographic point, stored as the text "longitude,latitude"."""

    field_type = "GEO"

    def within(
        self, longitude: float, latitude: float, radius: float, unit: DistanceUnit = "m"
    ) -> Query:
        """Return a query that matches points within `radius` of (`longitude`, `latitude`)."""
        if unit not in get_args(DistanceUnit):
            raise ArgumentError(f"unit must be one of {get_args(DistanceUnit)}, not {unit!r}")
        values = tuple(
            require_number("a coordinate or radius", value)
            for value in (longitude, latitude, radius)
        )
        return Query(
            f"{self._query_prefix}[{PLACEHOLDER} {PLACEHOLDER} {PLACEHOLDER} {unit}]", values
        )


class VectorField(SearchField):
    """A vector of 32-bit floats, stored as an array in JSON and as `pack(vector)` in a hash.

    `name` and `source` are as for `SearchField`.

    Args:
        dimensions: The length of the vector.
        metric: The distance metric.
        approximate: Whether to use an HNSW index, which is much faster but can miss a neighbour.
    """

    field_type = "VECTOR"

    def __init__(
        self,
        name: str,
        dimensions: int,
        *,
        source: AnyPath | None = None,
        metric: Metric = "COSINE",
        approximate: bool = False,
    ) -> None:
        super().__init__(name, source=source)
        if metric not in get_args(Metric):
            raise ConfigError(f"metric must be one of {get_args(Metric)}, not {metric!r}")
        self.dimensions = require_integer("dimensions", dimensions, maximum=32_768)
        self._metric, self._algorithm = metric, "HNSW" if approximate else "FLAT"
        self._vector_struct = struct.Struct(f"<{dimensions}f")

    def pack(self, vector: Iterable[float]) -> bytes:
        """Return `vector` in the server's binary format.

        Raises:
            ArgumentError: Unless `vector` consists of `dimensions` finite numbers.
        """
        values: tuple[float, ...] = ()
        try:
            values = () if isinstance(vector, bytes) else tuple(vector)
            if math.isfinite(sum(values)):
                return self._vector_struct.pack(*values)
        except (struct.error, TypeError, OverflowError):
            pass
        raise ArgumentError(
            f"vector for {self!r} must consist of {self.dimensions} finite numbers"
            f" (got {type(vector).__name__}"
            f"{f' of length {len(values)}' if values else ''})"
        )

    def _build_options(self, on_json: bool) -> Sequence[str | int | float]:
        attributes = ("TYPE", "FLOAT32", "DIM", self.dimensions, "DISTANCE_METRIC", self._metric)
        return self._algorithm, len(attributes), *attributes
