"""Create and query search indexes. A query of None matches every document."""

from collections.abc import Iterable, Mapping
from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import to_list
from keyrail.commands.base.command import Command
from keyrail.commands.base.key import T
from keyrail.commands.base.module_support import require_integer
from keyrail.commands.base.scope import Scope
from keyrail.commands.search import results
from keyrail.commands.search.fields import (
    Reducer,
    SearchField,
    VectorField,
)
from keyrail.commands.search.grouping import AggregationPlan
from keyrail.commands.search.indexes import Index
from keyrail.commands.search.queries import Query, render_query
from keyrail.commands.search.results import Groups, Hit, IndexInfo, Neighbour, SearchPage
from keyrail.errors import ArgumentError

MAX_RESULTS = 10_000
MAX_OFFSET = 990_000  # the server buffers all results up to a page's end, at most a million

_SEARCH = COMMAND_SPECS["FT.SEARCH"]
_DISTANCE_FIELD = b"__keyrail_distance"


def create(index: Index[Any]) -> Command[bool]:
    """Create `index`. Existing keys are indexed in the background.

    Raises:
        ServerError: If the index already exists.
    """

    def build_args(scope: Scope) -> list[Any]:
        key_type = "JSON" if index.on_json else "HASH"
        leading_args = ["ON", key_type, "PREFIX", 1, scope.prefix + index.prefix]
        # With stop words, a search for "the" would match every document or none.
        return [*leading_args, "STOPWORDS", 0, "SCHEMA", *index.schema]

    return _require_index(index).build_command(
        COMMAND_SPECS["FT.CREATE"], build_args, lambda scope, reply: True
    )


def info(index: Index[Any]) -> Command[IndexInfo]:
    """Return the server's definition and state of `index`. Raise ServerError if it is missing."""
    return _require_index(index).build_command(
        COMMAND_SPECS["FT.INFO"], (), lambda _, reply: results.parse_index_info(reply)
    )


def search(
    index: Index[T],
    query: Query | None = None,
    *,
    limit: int = 10,
    offset: int = 0,
    sort_by: SearchField | None = None,
    descending: bool = False,
) -> Command[SearchPage[T]]:
    """Return one page of the documents that match `query`, by relevance or sorted by `sort_by`."""
    query_text, trailing_args = render_query(query, _require_index(index).fields.keys())
    sort_args = (
        ()
        if sort_by is None
        else ("SORTBY", index.get_field_name(sort_by), _encode_direction(descending))
    )

    def parse_page(scope: Scope, reply: object) -> SearchPage[T]:
        documents = results.parse_documents(scope, index.prefix, reply)
        total_count = results.parse_total_count(reply)
        if (
            sort_by is not None
            and index.fields[sort_by.name].get_source(index.on_json) != sort_by.name
        ):
            for (
                _,
                raw_fields,
                _,
            ) in documents:  # the server adds the sort value under the field's name
                raw_fields.pop(sort_by.name.encode(), None)
        hits = [
            Hit(key, index.decode_document(raw_fields), score)
            for key, raw_fields, score in documents
        ]
        return SearchPage(
            hits, total_count, offset + limit if offset + limit < total_count else None
        )

    args = (query_text, "WITHSCORES", *sort_args, *_encode_limit(offset, limit), *trailing_args)
    return index.build_command(_SEARCH, args, parse_page)


def count(index: Index[Any], query: Query | None = None) -> Command[int]:
    """Return the number of documents that match `query`."""
    query_text, trailing_args = render_query(query, _require_index(index).fields.keys())
    args = (query_text, "LIMIT", 0, 0, *trailing_args)
    return index.build_command(_SEARCH, args, lambda _, reply: results.parse_total_count(reply))


def nearest(
    index: Index[T],
    field: VectorField,
    vector: Iterable[float],
    k: int = 10,
    *,
    where: Query | None = None,
) -> Command[list[Neighbour[T]]]:
    """Return the `k` documents nearest to `vector` that match `where`, nearest first."""
    field_name = _require_index(index).get_field_name(field)
    if not isinstance(field, VectorField):
        raise ArgumentError(f"field must be a VectorField, not {field!r}")
    query_text, trailing_args = render_query(
        where, index.fields.keys(), "vector", field.pack(vector)
    )
    k = require_integer("k", k, maximum=MAX_RESULTS)
    query_text = f"({query_text})=>[KNN {k} @{field_name} $vector AS {_DISTANCE_FIELD.decode()}]"

    def parse_neighbours(scope: Scope, reply: object) -> list[Neighbour[T]]:
        documents = results.parse_documents(scope, index.prefix, reply)
        neighbours = (
            (key, float(raw_fields.pop(_DISTANCE_FIELD)), raw_fields)
            for key, raw_fields, _ in documents
        )
        return [
            Neighbour(key, index.decode_document(raw_fields), distance)
            for key, distance, raw_fields in neighbours
        ]

    args = (query_text, "WITHSCORES", "SORTBY", _DISTANCE_FIELD, "LIMIT", 0, k, *trailing_args)
    return index.build_command(_SEARCH, args, parse_neighbours)


def aggregate(
    index: Index[Any],
    query: Query | None = None,
    *,
    group_by: SearchField | Iterable[SearchField] = (),
    compute: Mapping[str, Reducer],
    sort_by: str | None = None,
    descending: bool = False,
    limit: int = 100,
    offset: int = 0,
) -> Command[Groups]:
    """Group the documents that match `query`, and compute named results for each group.

    Args:
        index: The index to query.
        query: The condition, or None for all documents.
        group_by: The field or fields whose values define a group.
        compute: Maps each result name to a reducer, such as `COUNT` or `price.sum()`.
        sort_by: The name of a result or group field. The group fields break ties.
        descending: Whether to sort in descending order.
        limit: The maximum number of groups to return.
        offset: The number of groups to skip.
    """
    query_text, trailing_args = render_query(query, _require_index(index).fields.keys())
    plan = AggregationPlan(index, to_list(group_by), compute)
    _encode_limit(offset, limit)  # validates both; LIMIT below requests one extra row
    sort_keys = plan.build_sort_args(sort_by, _encode_direction(descending))
    sort_args = (
        ("SORTBY", len(sort_keys), *sort_keys, "MAX", offset + limit + 1) if sort_keys else ()
    )

    def parse_groups(scope: Scope, reply: object) -> Groups:
        raw_rows = results.parse_groups(reply)
        rows = list(map(plan.parse_row, raw_rows[:limit]))
        return Groups(rows, offset + limit if len(raw_rows) > limit else None)

    args = (query_text, *plan.build_steps(), *sort_args, "LIMIT", offset, limit + 1, *trailing_args)
    return index.build_command(COMMAND_SPECS["FT.AGGREGATE"], args, parse_groups)


def _require_index(index: Index[T]) -> Index[T]:
    if not isinstance(index, Index):
        raise ArgumentError(f"index must be a HashIndex or a JsonIndex, not {type(index).__name__}")
    return index


def _encode_limit(offset: int, limit: int) -> tuple[str, int, int]:
    return (
        "LIMIT",
        require_integer("offset", offset, 0, MAX_OFFSET),
        require_integer("limit", limit, 1, MAX_RESULTS),
    )


def _encode_direction(descending: bool) -> str:
    return "DESC" if descending else "ASC"
