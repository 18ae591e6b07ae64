"""Locate the timeout argument of a blocking command."""

from collections.abc import Sequence

from keyrail.catalog.positions import to_keyword
from keyrail.catalog.spec import CommandSpec


def find_timeout_indexes(spec: CommandSpec, args: Sequence[object]) -> list[int]:
    """Return the indexes of the timeout arguments in `args`, which starts with the command name.

    A list or sorted set command has exactly one. A stream read has one for each BLOCK option, so
    it can have none, or several, of which the server uses the last.
    """
    if not spec.is_blocking:
        return []
    if spec.family != "stream":
        return [1 if spec.name.endswith("MPOP") else len(args) - 1]
    first_option = 4 if spec.name == "XREADGROUP" else 1  # a group or consumer can be named BLOCK
    first_key = min(spec.keys.find_indexes(args), default=len(args))
    options = range(first_option, first_key - 1)
    return [index + 1 for index in options if to_keyword(args[index]) == "BLOCK"]


def get_timeout_scale(spec: CommandSpec) -> int:
    """Return the timeout argument's units per second: 1000 for streams and WAIT, otherwise 1."""
    return 1 if spec.family in ("list", "sorted-set") else 1000
