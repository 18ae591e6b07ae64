"""Lua scripts and functions, with the declared types of their keys and results."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, overload

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.command import Command
from keyrail.commands.base.key import AnyKey, Key, TypedKey
from keyrail.commands.base.result_types import make_result_parser
from keyrail.errors import ArgumentError, ConfigError

R = TypeVar("R")
KeyFamilies = Sequence[Key[Any]] | None

INTERNAL_SCRIPT_SHAS: set[str] = set()
"""The digests of keyrail's own scripts, which are short and access only their declared keys."""


def compute_script_sha(source: str) -> str:
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


class ServerCode(Generic[R]):
    """The base class of `Script` and `Function`."""

    def __init__(
        self, source_or_name: str, returns: Any, keys: KeyFamilies, read_only: bool
    ) -> None:
        if not isinstance(source_or_name, str):
            raise ConfigError(
                f"the first argument of {type(self).__name__} must be str, "
                f"not {type(source_or_name).__name__}"
            )
        if keys is not None and not (
            isinstance(keys, Sequence) and all(isinstance(family, Key) for family in keys)
        ):
            raise ConfigError(
                "keys must be None or a sequence with one Key per element of KEYS "
                f"(got {type(keys).__name__})"
            )
        self.read_only = read_only
        self.parse: Callable[[Any], R] = make_result_parser(returns)
        self._families = (
            None if keys is None else [(family, _compile_name_pattern(family)) for family in keys]
        )

    def check_keys(self, keys: Sequence[object]) -> None:
        """Raise ArgumentError unless each key belongs to the family declared for its position."""
        if self._families is None:
            return
        if len(keys) != len(self._families):
            raise ArgumentError(
                f"the number of keys must be {len(self._families)}, not {len(keys)}"
            )
        declared_keys = zip(keys, self._families, strict=True)
        for position, (key, (family, name_pattern)) in enumerate(declared_keys, 1):
            if not (
                type(key) is TypedKey
                and key.codec == family.codec
                and name_pattern.fullmatch(key.name)
            ):
                raise ArgumentError(f"KEYS[{position}] must be a key of the family {family!r}")


def _compile_name_pattern(family: Key[Any]) -> re.Pattern[str]:
    """Return a regular expression that matches the key names of `family`."""
    return re.compile("[^:]+".join(map(re.escape, re.split(r"\{\w+\}", family.template))))


class Script(ServerCode[R]):
    """A Lua script for `db.evalsha`.

    It is sent by SHA-1 digest, and in full only if the server does not have it.

    Args:
        source: The Lua source.
        returns: The type that the reply is validated against and converted to, such as `int`,
            `list[str]`, `tuple[int, bytes]`, or a model class for JSON text.
        keys: The `Key` family of each element of KEYS. By default, any keys are accepted.
        read_only: If true, the server prevents the script from writing, so it is safe to retry.

    Raises:
        ConfigError: If `source`, `returns` or `keys` is invalid.
    """

    @overload
    def __init__(
        self, source: str, returns: type[R], *, keys: KeyFamilies = None, read_only: bool = False
    ) -> None: ...
    @overload
    def __init__(
        self: "Script[Any]",
        source: str,
        returns: object = Any,
        *,
        keys: KeyFamilies = None,
        read_only: bool = False,
    ) -> None: ...
    def __init__(
        self, source: str, returns: Any = Any, *, keys: KeyFamilies = None, read_only: bool = False
    ) -> None:
        super().__init__(source, returns, keys, read_only)
        self.sha = compute_script_sha(source)
        self.lua = source


class Function(ServerCode[R]):
    """A function in one of the server's libraries, for `db.fcall`.

    Args:
        name: The name under which the function is registered.
        returns: The result type, as for `Script`.
        keys: The `Key` family of each key argument, as for `Script`.
        read_only: If true, it is called with FCALL_RO, so it is safe to retry.

    Raises:
        ConfigError: If `name`, `returns` or `keys` is invalid.
    """

    @overload
    def __init__(
        self, name: str, returns: type[R], *, keys: KeyFamilies = None, read_only: bool = False
    ) -> None: ...
    @overload
    def __init__(
        self: "Function[Any]",
        name: str,
        returns: object = Any,
        *,
        keys: KeyFamilies = None,
        read_only: bool = False,
    ) -> None: ...
    def __init__(
        self, name: str, returns: Any = Any, *, keys: KeyFamilies = None, read_only: bool = False
    ) -> None:
        super().__init__(name, returns, keys, read_only)
        self.name = name


def register_internal_script(source: str, *, read_only: bool = False) -> Script[Any]:
    """Return a `Script` that keyrail itself runs: it needs no permit, and its reply is unparsed."""
    script: Script[Any] = Script(source, read_only=read_only)
    script.parse = lambda reply: reply
    INTERNAL_SCRIPT_SHAS.add(script.sha)
    return script


def build_internal_write(
    script: Script[Any], keys: Sequence[AnyKey], args: Sequence[object], parse: Callable[[Any], R]
) -> Command[R]:
    """Build a call to an internal script that writes.

    A read-only policy rejects it, whereas `evalsha` would run the script as read-only.
    """
    return Command(
        COMMAND_SPECS["EVALSHA"],
        (script.sha, len(keys), *keys, *args),
        parse,
        lua_source=script.lua,
    )
