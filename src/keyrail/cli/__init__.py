"""The `keyrail` program. Each subcommand is a module that is imported only when it is needed."""

import gc
import sys

import cyclopts

from keyrail.cli.usage_errors import describe_usage_error
from keyrail.version import VERSION

_COMMANDS = ("acl", "call", "copy", "doctor", "mcp", "run", "serve")


def _format_parse_error(error: cyclopts.CycloptsError) -> object:
    return cyclopts.CycloptsPanel(describe_usage_error(error))


app = cyclopts.App(
    name="keyrail",
    help="The safe way to use Redis and Valkey.",
    version=VERSION,
    error_formatter=_format_parse_error,
)
for _name in _COMMANDS:
    app.command(f"keyrail.cli.{_name}:{_name}", name=_name)


def main() -> None:
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        app.resolved_commands()  # the overview describes only imported subcommands
    gc.freeze()  # garbage collections, including the one at exit, skip the imported modules
    app()
