"""Commands that are not in the catalog, such as a module's, declared by the application."""

import functools
import re
from collections.abc import Sequence

from keyrail.catalog import COMMAND_SPECS, CommandSpec
from keyrail.commands.base.arguments import to_list
from keyrail.errors import ArgumentError, ConfigError
from keyrail.serialization.integers import describe_number
from keyrail.serialization.text import describe_text

CUSTOM_COMMAND_USAGE = (
    "For a command that the catalog lacks, declare the indexes of its key arguments, and pass "
    'the declaration to both permit and raw: vadd = keyrail.CustomCommand("VADD", keys=0); '
    'db.with_permit(keyrail.permit(vadd, reason="embeddings", ttl=3600)).raw(vadd, key, *args)'
)
_COMMAND_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


class CustomCommandSpec(CommandSpec):
    """The spec of a `CustomCommand`.

    Only the key positions are known, so the command is treated as a write that creates its keys.
    """

    __slots__ = ("permit_name",)

    def __init__(self, name: str, key_positions: str) -> None:
        if name in COMMAND_SPECS:
            raise ConfigError(f"{name} is in the catalog, so it cannot be a CustomCommand")
        super().__init__("custom", f"{name} -1 {key_positions} write R2 raw 0 write denyoom")
        self.permit_name = f"{name} keys={key_positions}"
        """Includes the key positions, so that a permit matches only this declaration."""


# Cached, because guards and nodes keep an entry for each spec that they have seen.
_get_spec = functools.cache(CustomCommandSpec)


class CustomCommand:
    """The declaration of a command that is not in the catalog, for use with `db.raw`.

    The command requires a permit and `Policy.allow_write`, and is never retried if it may have run.
    Example: `CustomCommand("VADD", keys=0)`.

    Args:
        name: The command name. Pass a subcommand as the first argument of the call.
        keys: The positions of the key arguments, counted from 0 after the name: an index, a list of
            indexes, or a slice such as `slice(0, None, 2)`. These arguments get the namespace and
            are checked against `Policy.allow_prefixes`.

    Raises:
        ConfigError: If `name` is invalid or is in the catalog, or if `keys` is invalid.
    """

    def __init__(self, name: str, *, keys: int | Sequence[int] | slice) -> None:
        if not (isinstance(name, str) and _COMMAND_NAME.fullmatch(name)):
            raise ConfigError(
                "name must be a str with a single command name; pass a subcommand as an argument"
                f" (got {describe_text(name)})"
            )
        if isinstance(keys, slice):
            key_positions = _format_slice(keys)
            self._min_argument_count = (keys.start or 0) + 1
        else:
            indexes = sorted(set(map(_require_index, to_list(keys))))
            key_positions = ",".join(str(index + 1) for index in indexes) or "-"
            self._min_argument_count = indexes[-1] + 1 if indexes else 0
        self.spec = _get_spec(name.upper(), key_positions)

    def check_arguments(self, args: Sequence[object]) -> None:
        """Raise ArgumentError if a declared key is missing from `args`."""
        spec = self.spec
        lacks_keys = spec.keys and not spec.keys.find_indexes((spec.name, *args))
        if lacks_keys or len(args) < self._min_argument_count:
            reason = f"args (length {len(args)}) does not include every key index declared in keys"
            raise ArgumentError(reason, command=spec.name)

    def __repr__(self) -> str:
        return f"<CustomCommand {self.spec.name}>"


def _require_index(index: object) -> int:
    if type(index) is not int or index < 0:
        raise ConfigError(
            "keys must be a non-negative argument index, a list of indexes or a slice, "
            f"not {describe_number(index)}"
        )
    return index


def _format_slice(keys: slice) -> str:
    """Return the catalog's FIRST:LAST:STEP notation, where 0 is the name and LAST is inclusive."""
    first_key_index = _require_index(0 if keys.start is None else keys.start) + 1
    step = 1 if keys.step is None else keys.step
    if type(step) is not int or step < 1 or not isinstance(keys.stop, int | None):
        raise ConfigError(
            f"keys must be a slice with an integer or None stop and a positive step, not {keys!r}"
        )
    last_key_index = -1 if keys.stop is None else keys.stop - (keys.stop < 0)
    return f"{first_key_index}:{last_key_index}:{step}"
