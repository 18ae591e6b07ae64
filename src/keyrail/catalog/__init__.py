"""The command catalog, which the guard, retries, routing, ACL files and the server all use."""

import os
from collections.abc import Iterator

from keyrail.catalog.spec import Access, CommandSpec, Risk

__all__ = ["COMMAND_SPECS", "Access", "CommandSpec", "Risk"]

_TABLE_FILES = ("core.txt", "modules.txt")


def _read_table(file_name: str) -> Iterator[CommandSpec]:
    family = ""
    with open(os.path.join(os.path.dirname(__file__), file_name), encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("["):
                family = line.strip("[]\n")
            elif line[0] not in "#\n":
                yield CommandSpec(family, line)


COMMAND_SPECS: dict[str, CommandSpec] = {
    spec.name: spec for file_name in _TABLE_FILES for spec in _read_table(file_name)
}
"""The specs by name: "GET", "XINFO STREAM", and "XINFO" for the container of subcommands."""
