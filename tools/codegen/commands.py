"""Generate the manual's table of operations from their signatures and docstrings."""

import ast
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from codegen.facades import get_declaration
from keyrail.client.registry import FAMILIES, iterate_operations

OUTPUT_PATH = "docs/reference/commands.md"
GENERATED_MARKER = "<!-- Generated from here on by `make generate`. -->"
SECTIONS = {
    "Strings": ["commands.strings"],
    "Keys": ["commands.keys"],
    "Hashes": ["commands.hashes", "commands.hash_expiry"],
    "Lists": ["commands.lists"],
    "Sets": ["commands.sets"],
    "Sorted sets": ["commands.sorted_sets", "commands.sorted_ranges"],
    "Streams": ["commands.streams", "commands.stream_groups"],
    "Scans": ["client.scan.iterators", "commands.collection_scans"],
    "Bitmaps": ["commands.bitmaps"],
    "HyperLogLog": ["commands.hyperloglog"],
    "Geo": ["commands.geo"],
    "Publishing": ["commands.publishing"],
}


def format_result_type(node: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    """Return the type that the blocking method of the operation `node` returns."""
    result = ast.unparse(node.returns)
    if result.startswith("Command["):
        result = result.removeprefix("Command[")[:-1]
    return result.replace("Pages", "Iterator").replace("DictByName[", "dict[str, ")


def render_row(operation: Callable[..., Any]) -> str:
    parameters = inspect.signature(operation).parameters.values()
    untyped_parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name != "core"
    ]
    call = f"{operation.__name__}{inspect.Signature(untyped_parameters)}".replace("typing.", "")
    result = format_result_type(get_declaration(operation))
    cells = [f"`{call}`", f"`{result}`", inspect.getdoc(operation).splitlines()[0]]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def get_modules_by_section() -> dict[str, list[str]]:
    sections = {title: [f"keyrail.{name}" for name in names] for title, names in SECTIONS.items()}
    listed_modules = {module for modules in sections.values() for module in modules}
    sections["Others"] = [module for module in FAMILIES if module not in listed_modules]
    return sections


def render_tables() -> Iterator[str]:
    for title, modules in get_modules_by_section().items():
        yield f"\n### {title}\n\n| Operation | Result | |\n|---|---|---|"
        yield from map(render_row, iterate_operations(modules))


def render_files() -> dict[str, str]:
    prose = Path(OUTPUT_PATH).read_text(encoding="utf-8").partition(GENERATED_MARKER)[0]
    return {OUTPUT_PATH: "\n".join([prose + GENERATED_MARKER, *render_tables(), ""])}
