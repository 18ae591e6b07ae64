"""Generate the manual's API reference from docstrings.

It covers the `__all__` of each public module, the other names listed here, and every operation. The
module that defines a name selects its page. A public name without a docstring is an error.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from typing import NamedTuple

from codegen.api import entries
from codegen.commands import get_modules_by_section
from keyrail.client.registry import GROUPS, iterate_operations
from keyrail.commands.admin import records
from keyrail.integrations import pytest as pytest_plugin

PUBLIC_MODULES = (
    "keyrail",
    "keyrail.adapter",
    "keyrail.adapter.ainl",
    "keyrail.cache",
    "keyrail.django",
    "keyrail.doctor",
    "keyrail.extensions",
    "keyrail.redis",
    "keyrail.redis.asyncio",
)
OTHER_NAMES = (
    "keyrail.adapter.ainl.workflow.WorkflowError",
    "keyrail.adapter.errors.AuditLogError",
    "keyrail.adapter.errors.NoSuchPath",
    "keyrail.cache.decorator.Cached",
    "keyrail.commands.entries.Claimed",
    "keyrail.commands.entries.PendingEntry",
    "keyrail.commands.entries.PendingSummary",
    "keyrail.commands.geo.GeoSearchOptions",
    "keyrail.commands.geo.Place",
    "keyrail.django.lock.CacheLock",
    "keyrail.integrations.after_commit.AfterCommit",
    "keyrail.integrations.otel.Telemetry",
    "keyrail.server.background.BackgroundServer",
    "keyrail.server.background.ServerClock",
    "keyrail.transport.Observer",
    *(f"{records.__name__}.{record.__name__}" for record in records.AdminRecord.__subclasses__()),
    *(f"{pytest_plugin.__name__}.{n}" for n in vars(pytest_plugin) if n.startswith("keyrail_")),
)
LEADING_NAMES = (
    "connect",
    "connect_async",
    "Client",
    "Cache",
    "Adapter",
    "Redis",
    "Error",
    "Outcome",
)
MODULE_BY_CONSTANT = {
    "keyrail.adapter.MANIFEST": "keyrail.adapter.profiles",
    "keyrail.extensions.COUNT": "keyrail.commands.search.fields",
    "keyrail.extensions.Sample": "keyrail.commands.timeseries.samples",
}


class ApiPage(NamedTuple):
    title: str
    introduction: str
    packages: tuple[str, ...]
    """The packages in `keyrail` whose definitions it holds. The longest match takes a name."""


PAGES = {
    "client": ApiPage(
        "Client API",
        "The clients and the types that they take. Their Redis commands are in\n"
        "[the commands API](commands.md), and [the guide](../../guide/client.md) has examples.",
        ("catalog", "client", "commands.base", "serialization", "transport"),
    ),
    "commands": ApiPage(
        "Commands API",
        "`db` is a `keyrail.Client`. An `AsyncClient` has the same methods as coroutines, and\n"
        "in a batch they return a `Pending`. [Commands](../commands.md) has the conventions, and\n"
        "a line for each method.\n\n"
        "| In a signature | Meaning |\n|---|---|\n"
        "| `AnyKey` | A key: `str`, `bytes` or a `TypedKey`. |\n"
        "| `KeyOf[T]` | The same, where `T` is the typed key's value type, or else `str`. |\n"
        "| `Text` | `str`, `bytes`, `int` or `float`. |\n"
        "| `Duration` | Seconds, or a `timedelta`. |",
        ("commands",),
    ),
    "admin": ApiPage(
        "Diagnostics API",
        "The methods of `db.admin`, their result types, and the checks of\n"
        "[`keyrail doctor`](../../guide/doctor.md).",
        ("commands.admin", "doctor"),
    ),
    "primitives": ApiPage(
        "Primitives API",
        "[Locks](../../guide/locks.md), [rate limiters](../../guide/rate-limits.md),\n"
        "[idempotent requests](../../guide/idempotency.md) and\n"
        "[stream consumers](../../guide/consumers.md). The methods of [a client](client.md)\n"
        "create them, and document their options.",
        ("client.primitives",),
    ),
    "extensions": ApiPage(
        "Extensions API",
        "JSON, search, time series and probabilistic structures. `db` is a client, and\n"
        "[the guide](../../guide/extensions.md) has examples.",
        ("commands.json", "commands.probabilistic", "commands.search", "commands.timeseries"),
    ),
    "cache": ApiPage(
        "Cache API",
        "[The cache](../../guide/cache.md) and its [Django backend](../../guide/django.md).",
        ("cache", "django", "integrations.after_commit"),
    ),
    "adapter": ApiPage(
        "Adapter API",
        "[The adapter's guide](../../guide/adapter.md) describes the verbs.",
        ("adapter",),
    ),
    "redis": ApiPage(
        "keyrail.redis API",
        "These classes have the methods of redis-py's classes of the same names, with\n"
        "[a few differences](../redis-py.md).",
        ("redis",),
    ),
    "integrations": ApiPage(
        "Integrations API",
        "[The outbox](../../guide/outbox.md), [OpenTelemetry](../../guide/observability.md), and\n"
        "[the pytest fixtures](../../guide/testing.md) with the server that they start.",
        ("integrations", "server"),
    ),
    "exceptions": ApiPage(
        "Exceptions",
        "To look up the text of an error, see [Troubleshooting](../../guide/troubleshooting.md).",
        ("errors",),
    ),
}


def list_public_paths() -> list[str]:
    """Return an import path for each public name. One that `keyrail` exports appears once."""
    top_level = importlib.import_module("keyrail")
    paths = [
        f"{module.__name__}.{name}"
        for module in map(importlib.import_module, PUBLIC_MODULES)
        for name in module.__all__
        if not inspect.ismodule(value := getattr(module, name))
        and (module is top_level or vars(top_level).get(name) is not value)
    ]
    return [*paths, *OTHER_NAMES]


def select_page(path: str) -> str:
    definition = pkgutil.resolve_name(path)
    if inspect.isclass(definition) and issubclass(definition, Exception):
        return "exceptions"
    module = MODULE_BY_CONSTANT.get(path) or definition.__module__
    page_by_package = {
        package: name
        for name, page in PAGES.items()
        for package in page.packages
        if f"{module}.".startswith(f"keyrail.{package}.")
    }
    return page_by_package[max(page_by_package, key=len)]


def get_sort_key(path: str) -> tuple[object, ...]:
    """Order by module, with `LEADING_NAMES` first and each asyncio class after the blocking one."""
    module, _, name = path.rpartition(".")
    base_name = name.removeprefix("Async")
    is_leading = base_name in LEADING_NAMES
    rank = LEADING_NAMES.index(base_name) if is_leading else len(LEADING_NAMES)
    return module.count("."), module, rank, base_name.lower(), len(name)


def render_operations(page_name: str) -> Iterator[str]:
    if page_name == "commands":
        sections = [(title, "db", modules) for title, modules in get_modules_by_section().items()]
    else:
        sections = [
            (f"`db.{group}`", f"db.{group}", modules)
            for group, modules in GROUPS.items()
            if page_name == ("admin" if group == "admin" else "extensions")
        ]
    for title, receiver, modules in sections:
        yield f"## {title}"
        for operation in iterate_operations(modules):
            yield from entries.render_operation(receiver, operation)


def render_files() -> dict[str, str]:
    blocks_by_page = {
        name: [
            f"# {page.title}",
            "<!-- Generated by `make generate` from docstrings. Do not edit. -->",
            page.introduction,
            *render_operations(name),
        ]
        for name, page in PAGES.items()
    }
    for path in sorted(list_public_paths(), key=get_sort_key):
        blocks_by_page[select_page(path)] += (
            entries.render_constant(path, MODULE_BY_CONSTANT[path])
            if path in MODULE_BY_CONSTANT
            else entries.render_definition(path)
        )
    return {
        f"docs/reference/api/{name}.md": "\n\n".join(blocks) + "\n"
        for name, blocks in blocks_by_page.items()
    }
