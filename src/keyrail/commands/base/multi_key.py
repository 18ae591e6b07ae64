"""Commands over several keys whose reply names the key that supplied the result."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from keyrail.catalog import CommandSpec
from keyrail.commands.base.command import Command, R, build_scoped_command
from keyrail.commands.base.key import AnyKey, TypedKey
from keyrail.commands.base.scope import Scope
from keyrail.serialization.codecs import TEXT, Codec


def find_key_codec(keys: Iterable[AnyKey], name: str) -> Codec[Any]:
    """Return the codec of the typed key called `name` in `keys`, or TEXT if there is none."""
    for key in keys:
        if type(key) is TypedKey and key.name == name:
            return key.codec
    return TEXT


def build_multi_key_pop(
    spec: CommandSpec,
    keys: Sequence[AnyKey],
    args: Sequence[Any],
    parse_result: Callable[[str, Codec[Any], list[Any]], R],
    block_seconds: float = 0.0,
) -> Command[R | None]:
    """Build a command that pops from the first non-empty key of `keys`.

    `parse_result` receives that key's name and codec, and the whole reply.
    """

    def bind_scope(scope: Scope) -> Command[R | None]:
        def parse_pop_reply(reply: list[Any] | None) -> R | None:
            if reply is None:
                return None
            name = scope.strip_namespace(reply[0])
            return parse_result(name, find_key_codec(keys, name), reply)

        return Command(spec, args, parse_pop_reply, block_seconds)

    return build_scoped_command(spec, bind_scope)
