"""Optional server features. A capability is the set of commands that name it in the catalog.

The capability probe determines whether a server has a command. A spec's `since` version is used
only in the error message.
"""

import re

from keyrail.catalog import COMMAND_SPECS, CommandSpec
from keyrail.catalog.options import OptionSpec

Version = tuple[int, ...]

CAPABILITIES: dict[str, tuple[CommandSpec, ...]] = {
    name: tuple(spec for spec in COMMAND_SPECS.values() if spec.capability == name)
    for name in sorted({spec.capability for spec in COMMAND_SPECS.values() if spec.capability})
}
OLDEST_SUPPORTED_VERSION = (6, 2)
VALKEY_FORK_VERSION = (7, 2)
"""Valkey has the commands of this Redis version. Later version numbers are not comparable."""

_REMEDIES = {
    "EVAL": "scripting is disabled: enable EVAL, EVALSHA and SCRIPT LOAD on the server",
    "EVAL_RO": "a script needs it under read_only=True, or if Policy.allow_write is off",
}


def parse_version(text: str) -> Version:
    """Return the major and minor numbers of the version in `text`."""
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def describe_missing_command(spec: CommandSpec, server: str = "", version: str = "") -> str:
    """Return the error message for a command or option that the server lacks."""
    since = parse_version(spec.since)
    is_recent = "." not in spec.name and since > OLDEST_SUPPORTED_VERSION  # "." marks a module
    is_new_enough = server == "redis" and parse_version(version) >= since
    release = f"Redis {spec.since}" if is_recent and not is_new_enough else ""
    subject = f"this server ({server} {version})" if version else "this server"
    if isinstance(spec, OptionSpec):
        origin = f", which is new in {release}" if release else ""
        return f"{subject} lacks {spec.name} with {spec.description}{origin}"
    requirement = (
        f"{spec.capability} ({release})" if spec.capability and release else spec.capability
    )
    if requirement:
        return f"{spec.name} needs {requirement}, and {subject} lacks the command"
    origin = f", which is new in {release}" if release else ""
    remedy = _REMEDIES.get(spec.name.replace("SHA", "").replace("SCRIPT LOAD", "EVAL"))
    return f"{subject} lacks {spec.name}{origin}" + (f"; {remedy}" if remedy else "")


def get_deployment_restriction(spec: CommandSpec, is_cluster: bool, db: int) -> str | None:
    """Return why the deployment does not support the command, or None if it does.

    A command is unsupported if its results would be incomplete or incorrect.
    """
    if is_cluster and (spec.family == "search" or (spec.family == "timeseries" and not spec.keys)):
        return f"{spec.name} is refused on a Cluster, where a node returns only its own keys"
    if db and spec.family == "search":
        return f"{spec.name} is refused in database {db}: search indexes only database 0"
    return None
