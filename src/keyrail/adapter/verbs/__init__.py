"""The verbs, one module for each command family. Importing a module registers its verbs."""

from keyrail.adapter.verbs import (
    documents,
    hashes,
    keys,
    lists,
    pubsub,
    scans,
    search,
    sets,
    stream_groups,
    streams,
    strings,
    transaction,
)

__all__ = [
    "documents",
    "hashes",
    "keys",
    "lists",
    "pubsub",
    "scans",
    "search",
    "sets",
    "stream_groups",
    "streams",
    "strings",
    "transaction",
]
