"""The ACL accounts that a deployment needs, derived from the catalog."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping

from keyrail.catalog import COMMAND_SPECS, Access, CommandSpec
from keyrail.catalog.capabilities import (
    CAPABILITIES,
    OLDEST_SUPPORTED_VERSION,
    VALKEY_FORK_VERSION,
    parse_version,
)
from keyrail.client.policy.guard import build_namespace_prefix
from keyrail.commands.base.scope import escape_glob
from keyrail.errors import ConfigError
from keyrail.serialization.text import describe_text

DEFAULT_SERVER_VERSION = "7.2"

# A batch uses the account of its most privileged command, so each of the first three levels
# includes the previous one.
_INCLUDED_LEVELS = {
    Access.ORDINARY: {Access.ORDINARY},
    Access.ADVANCED: {Access.ORDINARY, Access.ADVANCED},
    Access.RAW: {Access.ORDINARY, Access.ADVANCED, Access.RAW},
    Access.ADMIN: {Access.ADMIN},
}
_INFRASTRUCTURE_RULES = {
    "replica": "+ping +psync +replconf",
    "sentinel": "&__sentinel__:hello +ping +info +role +multi +exec +publish +subscribe +slaveof "
    "+replicaof +config|rewrite +client|setname +client|kill +script|kill "
    "+failover +client|pause +client|unpause",  # Valkey's coordinated failover
}
# A server does not start if its ACL file names an unknown command. Redis 7.0 and later have these
# capabilities. The newer hash commands are granted through their category instead of by name.
_UNIVERSAL_CAPABILITIES = {None, "FUNCTIONS", "SHARDED_PUBSUB"}
_CATEGORY_FAMILY = "hash"
_TRACKING_CHANNEL = "__redis__:invalidate"
# Logins are disabled. It keeps its permissions because the server replays its append-only file
# as this user, and would otherwise silently drop the transactions in it.
_DEFAULT_USER_RULE = "user default off resetpass ~* &* +@all"


def get_allowed_commands(access: Access) -> frozenset[CommandSpec]:
    """Return the commands that an account with the level `access` needs."""
    return frozenset(
        spec
        for spec in COMMAND_SPECS.values()
        if spec.is_internal or spec.access in _INCLUDED_LEVELS[access]
    )


def get_account_names(namespace: str) -> dict[str, str]:
    """Return each account's user name, keyed by access level or role. Raise ConfigError."""
    name = _require_acl_token("namespace", build_namespace_prefix(namespace).removesuffix(":"))
    levels = {str(level): f"{name}-{level}" for level in _INCLUDED_LEVELS}
    return levels | {role: role for role in _INFRASTRUCTURE_RULES}


def render_acl_file(
    namespace: str,
    passwords: Mapping[str, str],
    capabilities: Collection[str] = (),
    patterns: Iterable[str] = (),
    server_version: str = DEFAULT_SERVER_VERSION,
) -> str:
    """Return the text of an ACL file. `passwords` is keyed by user name. Raise ConfigError."""
    version = parse_version(server_version)
    if len(version) < 2 or version < OLDEST_SUPPORTED_VERSION:
        raise ConfigError(f"the server version must be 6.2 or later, not {server_version!r}")
    # After 7.2, every new command that an account needs belongs to a capability.
    specs_in_version = frozenset(
        spec
        for spec in COMMAND_SPECS.values()
        if version >= VALKEY_FORK_VERSION or parse_version(spec.since) <= version
    )
    if version < (7, 0):  # 6.2 has no QUIT entry, and logs a denial for an unknown subcommand
        specs_in_version = specs_in_version - {COMMAND_SPECS["QUIT"]} | {
            COMMAND_SPECS["CLIENT SETINFO"]
        }
    read_only_keys = "%R" if version >= (7, 0) else ""
    if unknown_capabilities := set(capabilities) - CAPABILITIES.keys():
        raise ConfigError(
            f"unknown capability {min(unknown_capabilities)!r}; "
            f"valid capabilities are {', '.join(CAPABILITIES)}"
        )
    names, prefix = get_account_names(namespace), escape_glob(build_namespace_prefix(namespace))
    globs = dict.fromkeys(["*", *(_require_acl_token("pattern", pattern) for pattern in patterns)])
    channels = " ".join([*(f"&{prefix}{glob}" for glob in globs), f"&{_TRACKING_CHANNEL}"])
    rules = {}
    for level in _INCLUDED_LEVELS:
        specs = get_allowed_commands(level) & specs_in_version
        command_rules = _render_command_rules(specs, {*_UNIVERSAL_CAPABILITIES, *capabilities})
        if level is Access.ADMIN:
            rules[str(level)] = f"{read_only_keys}~{prefix}* {command_rules}"
        else:
            rules[str(level)] = f"~{prefix}* {channels} {command_rules}"
    lines = [_DEFAULT_USER_RULE]
    for account, rule in (rules | _INFRASTRUCTURE_RULES).items():
        digest = hashlib.sha256(passwords[names[account]].encode()).hexdigest()
        lines.append(f"user {names[account]} on #{digest} resetchannels -@all {rule}")
    return "\n".join(lines) + "\n"


def _render_command_rules(
    specs: frozenset[CommandSpec], capabilities: Collection[str | None]
) -> str:
    family_specs = [spec for spec in COMMAND_SPECS.values() if spec.family == _CATEGORY_FAMILY]
    named_specs = {spec for spec in specs if spec.capability in capabilities}.difference(
        family_specs
    )
    rules = sorted(f"+{_to_acl_name(spec)}" for spec in named_specs)
    if specs.intersection(family_specs):
        denied_specs = [spec for spec in family_specs if spec not in specs and not spec.capability]
        rules += [f"+@{_CATEGORY_FAMILY}", *(f"-{_to_acl_name(spec)}" for spec in denied_specs)]
    return " ".join(rules)


def _to_acl_name(spec: CommandSpec) -> str:
    return spec.name.lower().replace(" ", "|")


def _require_acl_token(parameter_name: str, text: str) -> str:
    if not text.isprintable() or not re.fullmatch(r"[^\s\"']+", text):
        raise ConfigError(
            f"an ACL {parameter_name} must not contain spaces, quotes or control characters"
            f" (got {describe_text(text)})"
        )
    return text
