"""Verbs for searching an index that the application created. Its schema is read from the server."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from keyrail.adapter.argument_types import FetchCount, Filters, Flag, Offset, PageSize, Text, Vector
from keyrail.adapter.fields import encode_fields, get_pair_size
from keyrail.adapter.output import (
    STUB_BYTES,
    Json,
    OutputBudget,
    build_next_call,
    build_page,
    map_result,
    name_to_json,
    replace_parser,
)
from keyrail.adapter.paging import estimate_fetch_count, fill_range_page
from keyrail.adapter.verb import VerbContext, verb
from keyrail.adapter.verbs.documents import encode_document
from keyrail.client import ClientCore
from keyrail.commands.base.arguments import to_list
from keyrail.commands.base.command import Command
from keyrail.commands.base.module_support import parse_map
from keyrail.commands.search import operations
from keyrail.commands.search.fields import (
    NumericField,
    SearchField,
    TagField,
    TextField,
    VectorField,
)
from keyrail.commands.search.indexes import Index
from keyrail.commands.search.queries import Query
from keyrail.commands.search.results import (
    Hit,
    IndexInfo,
    Neighbour,
    SearchPage,
    StoredFields,
    parse_index_info,
)
from keyrail.errors import ArgumentError
from keyrail.serialization.text import describe_name

_FIELD_CLASS_BY_TYPE = {
    field_class.field_type: field_class for field_class in (TextField, TagField, NumericField)
}
_PLACEHOLDER_FIELDS = [TagField("any")]
_RawHit = Hit[StoredFields] | Neighbour[StoredFields]


class _RawIndex(Index[StoredFields]):
    """An index whose documents are returned as stored, without decoding."""

    on_json = False

    def decode_document(self, stored_fields: StoredFields) -> StoredFields:
        return stored_fields


class _IndexSchema(NamedTuple):
    info: IndexInfo
    search_index: _RawIndex
    """The index with its text, tag and numeric fields."""
    vector_dimensions: dict[str, int | None]


@verb("FT.INFO")
async def search_info(
    context: VerbContext, budget: OutputBudget, prefix: Text, index: Text
) -> Json:
    """Return the document count and fields of the search index `index` over keys with `prefix`."""
    index_info = (await _fetch_schema(context.core, prefix, index)).info
    field_types = {name: field_type.lower() for name, (_, field_type) in index_info.fields.items()}
    return {"documents": index_info.documents, "ready": index_info.ready, "fields": field_types}


@verb("FT.SEARCH")
async def search(
    context: VerbContext,
    budget: OutputBudget,
    prefix: Text,
    index: Text,
    text: Text | None = None,
    where: Filters | None = None,
    sort_by: Text | None = None,
    descending: Flag = False,
    offset: Offset = 0,
    count: PageSize = 10,
    fetch_count: FetchCount | None = None,
) -> Json:
    """Return a page of the documents that contain every word of `text`, which is not query syntax.

    `where` maps a text field to words, a tag field to a tag or a list of tags, and a numeric field
    to a number or to [low, high], with null for no bound.
    """
    schema = await _fetch_schema(context.core, prefix, index)
    query = _build_query(schema.search_index, text, where)
    sort_field = None if sort_by is None else _get_field(schema.search_index, sort_by)
    query_args = {"prefix": prefix, "index": index, "text": text, "where": where}

    def build_command(page_budget: OutputBudget, limit: int) -> Command[Json]:
        def encode_page(result: SearchPage[StoredFields]) -> Json:
            hits = _encode_hits(page_budget, schema, result.hits)
            next_offset = offset + len(hits) if len(hits) < len(result.hits) else result.next_offset
            next_call = build_next_call(
                "search",
                **query_args,
                sort_by=sort_by,
                descending=descending,
                offset=next_offset,
                count=count,
                fetch_count=estimate_fetch_count(page_budget, len(hits), limit, count),
            )
            data = {"hits": hits, "total": result.total}
            return build_page(data, None if next_offset is None else next_call)

        command = operations.search(
            schema.search_index,
            query,
            limit=limit,
            offset=offset,
            sort_by=sort_field,
            descending=descending,
        )
        return map_result(command, encode_page)

    return await fill_range_page(context.core, budget.max_bytes, build_command, count, fetch_count)


@verb("FT.SEARCH")
async def vector_search(
    context: VerbContext,
    budget: OutputBudget,
    prefix: Text,
    index: Text,
    vector: Vector,
    count: PageSize = 10,
    text: Text | None = None,
    where: Filters | None = None,
    field: Text | None = None,
) -> Json:
    """Return the `count` documents nearest to `vector`, nearest first, each with its `distance`.

    `text` and `where` filter them as in search. `field` is needed only if the index has several
    vector fields.
    """
    if count > (max_count := max(10, budget.max_bytes // STUB_BYTES)):
        raise ArgumentError(
            f"count must be at most {max_count:,} under this max_output_bytes, not {count:,}"
        )
    schema = await _fetch_schema(context.core, prefix, index)
    vector_field = _select_vector_field(schema, field, len(vector))
    query = _build_query(schema.search_index, text, where)
    fields = [*schema.search_index.fields.values(), vector_field]
    neighbours = await context.core.run(
        operations.nearest(
            _RawIndex(index, prefix, fields), vector_field, vector, count, where=query
        )
    )
    hits = _encode_hits(budget, schema, neighbours)
    for neighbour in neighbours[len(hits) :]:  # a later page would repeat the whole search
        verb_name = "json_get" if schema.info.on_json else "hscan"
        stub = {"truncated": True, "next": build_next_call(verb_name, key=neighbour.key)}
        hits.append({"key": name_to_json(neighbour.key), "document": stub})
    return {
        "hits": [
            {**hit, "distance": distance if math.isfinite(distance) else str(distance)}
            for hit, distance in zip(hits, (item.distance for item in neighbours), strict=True)
        ]
    }


async def _fetch_schema(core: ClientCore, prefix: str, index: str) -> _IndexSchema:
    command = operations.info(_RawIndex(index, prefix, _PLACEHOLDER_FIELDS))
    index_info, vector_dimensions = await core.run(
        replace_parser(command, lambda reply: (parse_index_info(reply), _parse_dimensions(reply)))
    )
    searchable_fields = [
        _FIELD_CLASS_BY_TYPE[field_type](name, source=source)
        for name, (source, field_type) in index_info.fields.items()
        if field_type in _FIELD_CLASS_BY_TYPE
    ]
    search_index = _RawIndex(index, prefix, searchable_fields or _PLACEHOLDER_FIELDS)
    return _IndexSchema(index_info, search_index, vector_dimensions)


def _parse_dimensions(reply: object) -> dict[str, int | None]:
    """Map each vector field in an FT.INFO reply to its length, or None if it is not reported."""
    attributes = (
        attribute
        if type(attribute) is dict
        else dict(zip(attribute[::2], attribute[1::2], strict=False))
        for attribute in parse_map(reply)["attributes"]
    )
    return {
        attribute[b"attribute"].decode(): int(attribute.get(b"dim", 0)) or None
        for attribute in attributes
        if attribute.get(b"type") == b"VECTOR"
    }


def _select_vector_field(schema: _IndexSchema, name: str | None, length: int) -> VectorField:
    """Return the vector field `name`, or the only one. Raises ArgumentError on any mismatch."""
    field_names = list(schema.vector_dimensions)
    if name is None and len(field_names) == 1:
        name = field_names[0]
    if name is None or name not in field_names:
        raise ArgumentError(f"field must be one of the index's vector fields: {field_names}")
    if length != (dimensions := schema.vector_dimensions[name] or length):
        raise ArgumentError(f"vector must have {dimensions:,} components, not {length:,}")
    return VectorField(name, dimensions)


def _build_query(
    index: Index[StoredFields], text: str | None, where: dict[str, Any] | None
) -> Query | None:
    conditions = [index.matches(text)] if text else []
    conditions += (
        _build_condition(_get_field(index, name), expected_value)
        for name, expected_value in (where or {}).items()
    )
    return functools.reduce(operator.and_, conditions) if conditions else None


def _encode_hits(budget: OutputBudget, schema: _IndexSchema, hits: Sequence[_RawHit]) -> list[Json]:
    """Encode the leading `hits` that fit in `budget`; at least one."""
    vector_sources = {schema.info.fields[name][0].encode() for name in schema.vector_dimensions}

    def encode_hit(hit: _RawHit) -> Json:
        budget.used_bytes += len(hit.key)
        if schema.info.on_json:
            document = encode_document(budget, hit.key, "$", hit.document[b"$"])
        else:
            document = _encode_hash_document(budget, hit, vector_sources)
        return {"key": name_to_json(hit.key), "document": document}

    return budget.encode_until_full(hits, _get_hit_size, encode_hit)


def _get_field(index: Index[StoredFields], name: str) -> SearchField:
    if name not in index.fields:
        raise ArgumentError(
            "unknown field in where or sort_by; "
            f"the index's text, tag and numeric fields are {list(index.fields)}"
            f" (got {describe_name(name)})"
        )
    return index.fields[name]


def _build_condition(field: SearchField, expected_value: Any) -> Query:
    if isinstance(field, TextField):
        return field.matches(expected_value)
    if isinstance(field, TagField):
        return field.one_of(
            str(tag) if type(tag) is int else tag for tag in to_list(expected_value)
        )
    assert isinstance(field, NumericField)
    if not isinstance(expected_value, list) or len(expected_value) != 2:
        return field.equals(expected_value)
    lower_bound, upper_bound = expected_value
    return field.between(
        -math.inf if lower_bound is None else lower_bound,
        math.inf if upper_bound is None else upper_bound,
    )


def _get_hit_size(hit: _RawHit) -> int:
    return len(hit.key) + sum(map(get_pair_size, hit.document.items()))


def _encode_hash_document(
    budget: OutputBudget, hit: _RawHit, excluded_fields: set[bytes]
) -> object:
    """Encode the fields of `hit` that fit in `budget`. A truncated result continues with hscan."""
    field_pairs = [pair for pair in hit.document.items() if pair[0] not in excluded_fields]
    fields = encode_fields(budget, field_pairs, hit.key)[0]["fields"]
    if len(fields) == len(field_pairs):
        return fields
    return {"truncated": True, "value": fields, "next": build_next_call("hscan", key=hit.key)}
