"""`Command`, the value that every operation returns."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from keyrail.catalog import COMMAND_SPECS, CommandSpec
from keyrail.commands.base.scope import Scope

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Command(msgspec.Struct, Generic[R_co], gc=False):
    """A command to send, and the parser of its reply.

    Keys and channels in `args` do not include the namespace; the guard adds it.
    """

    spec: CommandSpec
    args: Sequence[Any]
    """The arguments after the command name."""
    parse: Callable[[Any], R_co]
    block_seconds: float = 0.0
    """The maximum time for which the server may block before it replies."""
    lua_source: str | None = None
    """The script to send if the server replies with NOSCRIPT."""
    bind: "Callable[[Scope], Command[R_co]] | None" = None
    """If set, builds the actual command for a client's scope. See `build_scoped_command`."""
    needs_confirmation: bool = True
    """False for a write that may be lost in a failover, and so does not wait for replicas."""

    def __repr__(self) -> str:
        return f"<Command {self.spec.name}>"


def build_scoped_command(spec: CommandSpec, bind: Callable[[Scope], Command[R]]) -> Command[R]:
    """Return a placeholder that the guard replaces with `bind(scope)` for the client's scope.

    This is needed when the reply contains key names, or an argument is a pattern.
    """
    return Command(spec, (), _reject_unbound_reply, bind=bind)


def build_noop_command(result: R) -> Command[R]:
    """Return a no-op command whose parser returns `result`.

    It replaces a command with empty input, which Redis would reject, so that a batch still has one
    result per operation.
    """
    return Command(COMMAND_SPECS["PING"], (), lambda _: result)


def _reject_unbound_reply(reply: object) -> Any:
    raise AssertionError("a scoped command must be bound by the guard before it is sent")
