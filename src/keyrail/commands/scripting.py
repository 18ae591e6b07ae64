"""Lua scripts and functions."""

import functools
from collections.abc import Sequence
from typing import Any

from keyrail.catalog import COMMAND_SPECS, CommandSpec
from keyrail.commands.base.arguments import to_list
from keyrail.commands.base.command import Command, R, build_scoped_command
from keyrail.commands.base.key import AnyKey
from keyrail.commands.base.scope import Scope
from keyrail.commands.base.script import Function, Script, ServerCode
from keyrail.errors import ArgumentError
from keyrail.serialization.codecs import Text
from keyrail.serialization.integers import describe_number

_get_script = functools.lru_cache(maxsize=256)(Script)
_EVALSHA_SPECS, _FCALL_SPECS = (
    (COMMAND_SPECS[name], COMMAND_SPECS[name + "_RO"]) for name in ("EVALSHA", "FCALL")
)


def evalsha(
    script: Script[R], keys: Sequence[AnyKey] = (), args: Sequence[Text] = ()
) -> Command[R]:
    """Run `script`. `keys` get the namespace. Under a read-only policy, the script cannot write.

    Returns:
        The reply, converted to the script's `returns` type.

    Raises:
        ArgumentError: If `keys` do not belong to the families that the script declares.
        DecodeError: If the reply is not valid for the `returns` type.
    """
    if not isinstance(script, Script):
        raise ArgumentError(f"script must be a keyrail.Script, not {type(script).__name__}")
    return _build_invocation(_EVALSHA_SPECS, script.sha, script, script.lua, keys, args)


def fcall(
    function: Function[R], keys: Sequence[AnyKey] = (), args: Sequence[Text] = ()
) -> Command[R]:
    """Call `function`. `keys` get the namespace. Under a read-only policy, it cannot write.

    The result and the exceptions are those of `evalsha`.
    """
    if not isinstance(function, Function):
        raise ArgumentError(
            'function must be a keyrail.Function("name", result_type), '
            f"not {type(function).__name__}"
        )
    return _build_invocation(_FCALL_SPECS, function.name, function, None, keys, args)


def _build_invocation(
    specs: tuple[CommandSpec, CommandSpec],
    sha_or_name: str,
    code: ServerCode[R],
    lua_source: str | None,
    keys: object,
    args: object,
) -> Command[R]:
    key_list = to_list(keys)
    code.check_keys(key_list)
    arguments = (sha_or_name, len(key_list), *key_list, *to_list(args))
    write_spec, read_only_spec = specs

    def bind_scope(scope: Scope) -> Command[R]:
        spec = write_spec if scope.writable and not code.read_only else read_only_spec
        return Command(spec, arguments, code.parse, lua_source=lua_source)

    return build_scoped_command(read_only_spec, bind_scope)


def eval(source: str, numkeys: int, *keys_and_args: AnyKey | Text) -> Command[Any]:
    """Run Lua `source` by its SHA-1 digest. Strings in the result are decoded as `str`.

    The first `numkeys` of `keys_and_args` are the keys.
    """
    if not 0 <= numkeys <= len(keys_and_args):
        raise ArgumentError(
            f"numkeys must be from 0 to the number of arguments ({len(keys_and_args)}), "
            f"not {describe_number(numkeys)}"
        )
    arguments: tuple[Any, ...] = keys_and_args
    return evalsha(_get_script(source), arguments[:numkeys], arguments[numkeys:])
