"""Enforce the limits that the client's guard cannot: write prefixes, denied verbs and `max_ttl`.

The guard sees commands, and these limits concern verbs and their arguments. A single call and each
step of a transaction pass the same methods: `check_verb`, and for a write `check_write` and
`bound_lifetime`. The resulting command then passes the guard as well.
"""

from collections.abc import Collection, Mapping
from typing import Any

from keyrail.adapter.effects import REMOVAL_VERBS, expand_denied_verbs
from keyrail.adapter.retention import add_max_ttl, build_non_deleting_write
from keyrail.client import ClientCore
from keyrail.commands import strings
from keyrail.commands.base.command import Command
from keyrail.commands.base.durations import Duration, to_milliseconds
from keyrail.commands.json.values import load_json
from keyrail.errors import ArgumentError, ConfigError, PolicyError

NamedArguments = Mapping[str, Any]

# Writes that store no new value, so `max_ttl` does not apply to their key.
_NON_STORING_VERBS = {*REMOVAL_VERBS, "publish", "xack", "xautoclaim", "xreadgroup"}


class Restrictions:
    """One adapter's verb-level limits. See `Adapter` for the arguments.

    Attributes:
        write_prefixes: The prefixes of writable names, including any namespace. None allows all.
        denied_verbs: Maps each refused verb to the member of `deny_verbs` that is the cause.
        max_ttl_ms: The maximum TTL of a written key, or 0 for none.
        is_empty: Whether there is nothing to enforce.
    """

    def __init__(
        self,
        write_prefixes: tuple[str, ...] | None,
        deny_verbs: Collection[str],
        max_ttl: Duration | None,
    ) -> None:
        self.write_prefixes = write_prefixes
        self.denied_verbs = expand_denied_verbs(deny_verbs)
        try:
            self.max_ttl_ms = 0 if max_ttl is None else to_milliseconds(max_ttl, "max_ttl")
        except ArgumentError as error:
            raise ConfigError(error.reason) from None
        self.is_empty = not (write_prefixes or deny_verbs or self.max_ttl_ms)

    def check_verb(self, verb_name: str) -> None:
        """Raise PolicyError if the verb is denied, or has the effect of a denied verb."""
        if (cause := self.denied_verbs.get(verb_name)) == verb_name:
            raise PolicyError(f"deny_verbs forbids {verb_name}")
        if cause:
            raise _make_effect_error(verb_name, cause)

    def check_write(self, core: ClientCore, verb_name: str, args: NamedArguments) -> None:
        """Raise PolicyError if the limits refuse the write's key, channel or options."""
        name_type = "channel" if "channel" in args else "key"
        full_name = core.guard.scope.prefix + args[name_type]
        if self.write_prefixes and not full_name.startswith(self.write_prefixes):
            raise PolicyError(f"{verb_name} writes a {name_type} outside allow_write_prefixes")
        self._check_options(verb_name, args)

    def bound_lifetime(
        self, core: ClientCore, verb_name: str, args: NamedArguments, command: Command[Any]
    ) -> Command[Any]:
        """Return a form of the write `command` that applies `max_ttl` and cannot delete its key."""
        if replacement := self._build_protected_write(verb_name, args, is_dry_run=False):
            core.guard.prepare_call(command)  # the guard cannot check a command inside a script
            return replacement
        if not self.max_ttl_ms or verb_name in _NON_STORING_VERBS or args.get("ttl") is not None:
            return command
        if verb_name == "set":
            conditions = {"nx": args["nx"], "xx": args["xx"]}
            conditions |= {} if args["ifeq"] is None else {"ifeq": args["ifeq"]}
            return strings.set(args["key"], args["value"], px=self.max_ttl_ms, **conditions)
        core.guard.prepare_call(command)
        return add_max_ttl(command, self.max_ttl_ms)

    def build_dry_run(self, verb_name: str, args: NamedArguments) -> Command[bool] | None:
        """Return a command that only checks the write, if its refusal depends on stored data."""
        return self._build_protected_write(verb_name, args, is_dry_run=True)

    def _check_options(self, verb_name: str, args: NamedArguments) -> None:
        """Raise PolicyError if `args` exceed `max_ttl`, or give the verb a denied effect."""
        denied_verbs, ttl = self.denied_verbs, args.get("ttl")
        if ttl is not None and 0 < self.max_ttl_ms < to_milliseconds(ttl):
            max_ttl = self.max_ttl_ms / 1000
            raise PolicyError(f"a ttl of {ttl} s exceeds max_ttl ({max_ttl:.15g} s)")
        if ttl is not None and "expire" in denied_verbs and not args.get("nx"):
            raise _make_effect_error("set with ttl and without nx", "expire")
        if args.get("maxlen") is not None and denied_verbs.get("delete") == "delete":
            raise _make_effect_error("xadd with maxlen", "delete")
        if (
            verb_name == "json_merge"
            and "json_delete" in denied_verbs
            and _removes_member(load_json(args["value"]))
        ):
            raise _make_effect_error("json_merge with null", denied_verbs["json_delete"])

    def _build_protected_write(
        self, verb_name: str, args: NamedArguments, *, is_dry_run: bool
    ) -> Command[bool] | None:
        """Return the non-deleting form of the write, or None if it does not need one."""
        if "delete" not in self.denied_verbs or verb_name not in ("set", "expire"):
            return None
        if verb_name == "expire":
            set_args: tuple[object, ...] = ()
        elif args["nx"]:  # it never modifies an existing key
            return None
        elif args["ifeq"] is None:
            set_args = (args["value"], "XX" if args["xx"] else "")
        else:
            set_args = (args["value"], "IFEQ", args["ifeq"])
        ttl_ms = self.max_ttl_ms if args["ttl"] is None else to_milliseconds(args["ttl"])
        return build_non_deleting_write(
            args["key"], ttl_ms, self.max_ttl_ms, set_args, is_dry_run=is_dry_run
        )


def _make_effect_error(operation: str, denied_verb: str) -> PolicyError:
    return PolicyError(
        f"{operation} can have the effect of {denied_verb}, which deny_verbs forbids"
    )


def _removes_member(patch: object) -> bool:
    """Return whether the JSON merge patch `patch` has a null outside an array."""
    pending_values = [patch]
    while pending_values:
        if (value := pending_values.pop()) is None:
            return True
        if isinstance(value, dict):
            pending_values += value.values()
    return False
