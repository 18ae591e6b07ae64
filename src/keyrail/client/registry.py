"""The modules whose public functions, called operations, become methods.

A plain function returns a `Command`, and becomes a method of clients and batches. An `async def` or
an asynchronous generator takes a `ClientCore` first and sends several commands, so it becomes a
method of clients only. A generator yields `Pages`, and its method iterates over their items.
"""

import importlib
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

FAMILIES = (
    "keyrail.client.scan.iterators",
    "keyrail.commands.bitmaps",
    "keyrail.commands.connection",
    "keyrail.commands.geo",
    "keyrail.commands.hash_expiry",
    "keyrail.commands.hashes",
    "keyrail.commands.hyperloglog",
    "keyrail.commands.keys",
    "keyrail.commands.lists",
    "keyrail.commands.collection_scans",
    "keyrail.commands.publishing",
    "keyrail.commands.raw",
    "keyrail.commands.scripting",
    "keyrail.commands.sets",
    "keyrail.commands.sorted_ranges",
    "keyrail.commands.sorted_sets",
    "keyrail.commands.stream_groups",
    "keyrail.commands.streams",
    "keyrail.commands.strings",
)

GROUPS: dict[str, tuple[str, ...]] = {
    "admin": (
        "keyrail.client.libraries",
        "keyrail.commands.admin.cluster",
        "keyrail.commands.admin.keyspace",
        "keyrail.commands.admin.server",
    ),
    "json": ("keyrail.commands.json.documents", "keyrail.commands.json.elements"),
    "search": ("keyrail.client.indexes", "keyrail.commands.search.operations"),
    "timeseries": ("keyrail.commands.timeseries.ranges", "keyrail.commands.timeseries.series"),
    "bloom": ("keyrail.commands.probabilistic.bloom",),
    "cuckoo": ("keyrail.commands.probabilistic.cuckoo",),
    "count_min": ("keyrail.commands.probabilistic.count_min",),
    "top_k": ("keyrail.commands.probabilistic.top_k",),
    "t_digest": ("keyrail.commands.probabilistic.t_digest",),
}
"""Operations that are grouped under an attribute, such as `db.json`. Imported on first use."""


def build_class_name(prefix: str, group: str = "") -> str:
    """Return the name of a facade class, such as "SyncCommands" or "AsyncTopKCommands"."""
    return f"{prefix}{group.title().replace('_', '')}Commands"


def iterate_operations(modules: Iterable[str]) -> Iterator[Callable[..., Any]]:
    """Yield the public functions that are defined in the named `modules`."""
    for module in modules:
        for name, member in vars(importlib.import_module(module)).items():
            if isinstance(member, FunctionType) and member.__module__ == module and name[0] != "_":
                yield member
