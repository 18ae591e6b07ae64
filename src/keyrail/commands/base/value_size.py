"""Enforcement of `Policy.max_value_bytes` for commands that write at an offset.

A command such as SETBIT is a few bytes long, but can create a value of any size.
"""

from keyrail.commands.base.command import Command, R, build_scoped_command
from keyrail.commands.base.scope import Scope
from keyrail.errors import ArgumentError, PolicyError
from keyrail.serialization.integers import describe_number, to_integer


def require_offset(offset: object) -> int:
    """Return `offset` as a non-negative int, or raise ArgumentError."""
    if (index := to_integer(offset)) is None or index < 0:
        raise ArgumentError(
            f"offset must be an integer of at least 0, not {describe_number(offset)}"
        )
    return index


def limit_value_size(command: Command[R], size_bytes: int) -> Command[R]:
    """Wrap `command` to raise PolicyError if `size_bytes` exceeds `Policy.max_value_bytes`.

    `size_bytes` is the minimum length of the value after the command has run.
    """

    def bind_scope(scope: Scope) -> Command[R]:
        if size_bytes > (limit := scope.max_value_bytes):
            reason = f"a value of {size_bytes:,} bytes is over Policy.max_value_bytes ({limit:,})"
            raise PolicyError(reason, command=command.spec.name)
        return command

    return build_scoped_command(command.spec, bind_scope)
