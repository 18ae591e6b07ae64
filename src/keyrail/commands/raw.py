"""Commands without a typed method: those with unbounded replies, and those not in the catalog."""

import functools
from collections.abc import Sequence
from typing import Any

from keyrail.catalog import COMMAND_SPECS, Access
from keyrail.commands.base.command import Command, build_scoped_command
from keyrail.commands.base.custom import CUSTOM_COMMAND_USAGE, CustomCommand
from keyrail.commands.base.key import AnyKey
from keyrail.commands.base.result_types import make_result_parser
from keyrail.commands.base.scope import Scope
from keyrail.errors import ArgumentError, PolicyError
from keyrail.serialization.codecs import Text
from keyrail.serialization.text import describe_name

_get_result_parser = functools.lru_cache(maxsize=256)(make_result_parser)
_SORT_OPTION_ARITIES = {"ASC": 0, "DESC": 0, "ALPHA": 0, "BY": 1, "GET": 1, "STORE": 1, "LIMIT": 2}


def raw(command: str | CustomCommand, *args: AnyKey | Text, returns: Any = Any) -> Command[Any]:
    """Run a raw-only command, such as SMEMBERS, or a `CustomCommand`. It requires a permit.

    Args:
        command: The command name, or a `CustomCommand`.
        *args: Its arguments. Keys get the namespace, and the policy's size limits apply.
        returns: The result type, as for `Script`.

    Raises:
        PolicyError: If the command is neither raw-only nor custom, or no permit covers it.
        ArgumentError: If the command's keys cannot be located in `args`.
    """
    if isinstance(command, CustomCommand):
        return _build_custom_command(command, args, returns)
    spec = COMMAND_SPECS.get(command.upper()) if isinstance(command, str) else None
    if spec is None or spec.access is not Access.RAW:
        raw_names = ", ".join(
            spec.name for spec in COMMAND_SPECS.values() if spec.access is Access.RAW
        )
        reason = f"raw takes only {raw_names}; others have their own methods or are unavailable"
        if spec is None:
            reason += f" (got {describe_name(command)}). {CUSTOM_COMMAND_USAGE}"
        raise PolicyError(reason, command=spec.name if spec else None)
    if spec.keys.text == "sort":
        _require_static_keys(spec.name, args[1:])
    if not spec.keys.find_indexes((spec.name, *args)):
        raise ArgumentError("cannot locate the command's keys in args", command=spec.name)
    return Command(spec, args, _get_result_parser(returns))


def _build_custom_command(
    custom_command: CustomCommand, args: Sequence[object], returns: Any
) -> Command[Any]:
    custom_command.check_arguments(args)
    command = Command(custom_command.spec, args, _get_result_parser(returns))

    def bind_scope(scope: Scope) -> Command[Any]:
        if not custom_command.spec.keys and (scope.prefix or scope.allowed_prefixes):
            reason = (
                "the command declares no keys, so a namespace or Policy.allow_prefixes "
                "cannot be enforced"
            )
            raise PolicyError(reason, command=custom_command.spec.name)
        return command

    return build_scoped_command(custom_command.spec, bind_scope)


def _require_static_keys(command_name: str, options: Sequence[object]) -> None:
    """Reject the BY and GET patterns of SORT.

    They derive key names from stored data, so the guard cannot check those keys.
    """
    args = [
        argument.decode("latin-1") if isinstance(argument, bytes) else argument
        for argument in options
    ]
    index = 0
    while index < len(args):
        option = argument.upper() if isinstance(argument := args[index], str) else ""
        if option not in _SORT_OPTION_ARITIES or index + _SORT_OPTION_ARITIES[option] >= len(args):
            raise ArgumentError(
                f"the option at index {index + 1} of args is unknown or has no value",
                command=command_name,
            )
        if option in ("BY", "GET") and args[index + 1] != {"BY": "nosort", "GET": "#"}[option]:
            reason = (
                "BY and GET patterns access keys that cannot be checked; use BY nosort or GET #"
            )
            raise PolicyError(reason, command=command_name)
        index += 1 + _SORT_OPTION_ARITIES[option]
