"""Result types of `db.search`, and their parsers for RESP2 and RESP3."""

from typing import Any, Generic

import msgspec

from keyrail.commands.base.key import T
from keyrail.commands.base.module_support import parse_map
from keyrail.commands.base.replies import iterate_pairs
from keyrail.commands.base.scope import Scope, decode_name
from keyrail.errors import DecodeError

StoredFields = dict[bytes, bytes]


class Hit(msgspec.Struct, Generic[T], frozen=True):
    """A document that matched a search, with its key and relevance score."""

    key: str
    document: T
    score: float
    """The relevance score. Higher is better."""


class Neighbour(msgspec.Struct, Generic[T], frozen=True):
    """A document that `nearest` returned, with its key and its distance from the query vector."""

    key: str
    document: T
    distance: float


class SearchPage(msgspec.Struct, Generic[T], frozen=True):
    """One page of search results."""

    hits: list[Hit[T]]
    total: int
    """The number of matching documents on all pages."""
    next_offset: int | None
    """The offset of the next page, or None on the last page."""


class Groups(msgspec.Struct, frozen=True):
    """One page of aggregation results."""

    rows: list[dict[str, Any]]
    """Each group's fields and results by name: text, a number, or None where there is no value."""
    next_offset: int | None


class IndexInfo(msgspec.Struct, frozen=True):
    """The definition and state of an index on the server."""

    documents: int
    ready: bool
    """False while the server is still indexing the keys that existed before the index."""
    failures: int
    """The number of documents that were not indexed because a field had the wrong type."""
    on_json: bool
    fields: dict[str, tuple[str, str]]
    """Maps each field name to its source and its type, such as "TEXT"."""


def parse_total_count(reply: Any) -> int:
    count: int = reply[b"total_results"] if type(reply) is dict else reply[0]
    return count


def parse_documents(scope: Scope, prefix: str, reply: Any) -> list[tuple[str, StoredFields, float]]:
    """Return (key, stored fields, score) for each result, omitting keys that have just expired."""
    if type(reply) is dict:
        rows = [
            (result[b"id"], result.get(b"extra_attributes"), result[b"score"])
            for result in reply[b"results"]
        ]
    else:
        results = zip(reply[1::3], reply[2::3], reply[3::3], strict=True)
        rows = [
            (key, dict(iterate_pairs(raw_fields or [])), float(score))
            for key, score, raw_fields in results
        ]
    key_prefix = (scope.prefix + prefix).encode(errors="surrogateescape")
    namespace_length = len(scope.prefix)
    for key, _, _ in rows:
        if not key.startswith(key_prefix):
            raise DecodeError(
                "the server's index with this name returned a key outside the index prefix"
            )
    return [
        (decode_name(key)[namespace_length:], raw_fields, score)
        for key, raw_fields, score in rows
        if raw_fields
    ]


def parse_groups(reply: Any) -> list[dict[str, Any]]:
    if type(reply) is dict:
        return [parse_map(row[b"extra_attributes"]) for row in reply[b"results"]]
    return list(map(parse_map, reply[1:]))


def parse_index_info(reply: object) -> IndexInfo:
    info = parse_map(reply)
    # Under RESP2 a field's three name-value pairs are followed by unpaired flags.
    attributes = [
        parse_map(attribute if type(attribute) is dict else attribute[:6])
        for attribute in info["attributes"]
    ]
    return IndexInfo(
        documents=int(info["num_docs"]),
        ready=not float(info["indexing"]),
        failures=int(info["hash_indexing_failures"]),
        on_json=parse_map(info["index_definition"])["key_type"] == b"JSON",
        fields={
            attribute["attribute"].decode(): (
                attribute["identifier"].decode(),
                attribute["type"].decode(),
            )
            for attribute in attributes
        },
    )
