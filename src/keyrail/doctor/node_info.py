"""Collect information about one data node, with read-only commands.

A command that the server refuses is recorded as missing information, and is not an error.
"""

import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from time import monotonic, perf_counter
from typing import Any

from keyrail.catalog import COMMAND_SPECS, Access, CommandSpec
from keyrail.client import (
    Address,
    Call,
    ErrorValue,
    Node,
    Router,
    TransportError,
    build_internal_call,
    get_allowed_commands,
    identify_server,
)
from keyrail.errors import AuthError, Error
from keyrail.protocol.info import parse_info_fields

_PING_COUNT = 15
_UNKNOWN_SHA = "0" * 40
_WIDEST_ACCESS_LEVELS = (Access.RAW, Access.ADMIN)  # together they include every other level


@dataclass
class NodeInfo:
    """The settings and state of one node. A field is None if the server refused to report it."""

    address: Address
    error: Error | None = None
    """Why the node could not be examined."""
    server: str = ""
    version: str = ""
    is_primary: bool = False
    mode: str = ""
    latency_ms: float | None = None
    info_fields: dict[str, str] = field(default_factory=dict)
    min_replicas_settings: tuple[int, int] | None = None
    """min-replicas-to-write and min-replicas-max-lag."""
    forbidden_command: str = ""
    """A command that write confirmation needs, and that the server refuses."""
    is_proxy: bool = False
    missing_commands: list[str] = field(default_factory=list)
    """Those of HELLO, CLIENT, INFO and EVAL that the server lacks."""
    can_list_commands: bool = True
    """False if COMMAND INFO is forbidden, so that a missing EVAL cannot be detected."""
    may_run_scripts: bool = True
    """False if the account's permissions forbid scripts."""
    allows_anonymous_access: bool | None = None
    excess_commands: dict[str, list[str] | None] = field(default_factory=dict)
    """For each account, the commands that it may run and that keyrail never sends."""
    missing_accounts: list[str] = field(default_factory=list)


async def collect_node_info(node_info: NodeInfo, router: Router, accounts: Sequence[str]) -> None:
    """Fill in `node_info`. If the node cannot be examined, set `node_info.error`."""
    timeout = router.settings.timeout
    try:
        with closing(router.create_node(node_info.address)) as node:
            await _query_server_state(node_info, node, timeout)
            node_info.latency_ms = await _measure_latency_ms(node, timeout)
            if not node_info.is_proxy:
                await _find_missing_commands(node_info, node, timeout)
                for account in accounts:
                    await _find_excess_commands(node_info, node, account, timeout)
        node_info.allows_anonymous_access = await _test_anonymous_access(router, node_info.address)
    except TransportError as error:
        node_info.error = error.value.to_exception("doctor", str(node_info.address))


async def _query_server_state(node_info: NodeInfo, node: Node, timeout: float) -> None:
    calls = [
        build_internal_call("INFO"),
        build_internal_call("WAIT", 0, 1),
        build_internal_call("CLUSTER NODES"),
        build_internal_call("CONFIG GET", "min-replicas-to-write"),
        build_internal_call("CONFIG GET", "min-replicas-max-lag"),
    ]
    replies = await node.query(calls, monotonic() + timeout)
    info_reply, wait_reply, nodes_reply, *config_replies = replies
    fields = node_info.info_fields = parse_info_fields(info_reply)
    node_info.server, node_info.version = identify_server(node.hello, info_reply)
    if version := fields.get("keyrail_version"):
        node_info.server, node_info.version = "keyrail", version
    node_info.is_proxy = node.is_proxy
    role = fields.get("role", node.hello.get(b"role", b"master").decode())
    node_info.is_primary = role == "master"
    info_mode = fields.get("redis_mode", fields.get("server_mode", ""))
    node_info.mode = node.hello.get(b"mode", b"").decode() or info_mode
    if type(wait_reply) is not int:
        node_info.forbidden_command = "WAIT"
    elif node_info.mode == "cluster" and type(nodes_reply) is ErrorValue:
        node_info.forbidden_command = "CLUSTER NODES"
    if all(reply and type(reply) is not ErrorValue for reply in config_replies):
        replica_count, max_lag = map(_parse_config_integer, config_replies)
        node_info.min_replicas_settings = replica_count, max_lag


def _parse_config_integer(reply: dict[bytes, bytes] | list[bytes]) -> int:
    return int(next(iter(reply.values())) if isinstance(reply, dict) else reply[1])


async def _measure_latency_ms(node: Node, timeout: float) -> float:
    """Return the median round-trip time of PING."""
    durations = []
    for _ in range(_PING_COUNT):
        start_time = perf_counter()
        await node.query([build_internal_call("PING")], monotonic() + timeout)
        durations.append(perf_counter() - start_time)
    return round(statistics.median(durations) * 1000, 3)


async def _find_missing_commands(node_info: NodeInfo, node: Node, timeout: float) -> None:
    """Check for HELLO, CLIENT, INFO and scripting, without running or loading a script."""
    calls = [
        build_internal_call("CLIENT ID"),
        build_internal_call("COMMAND INFO", "EVAL", "EVALSHA"),
        build_internal_call("EVALSHA_RO", _UNKNOWN_SHA, 0),
    ]
    # Not `query`, which would raise for the expected NOSCRIPT.
    await node.exchange(calls, monotonic() + timeout)
    client_id, script_commands, script_reply = (call.reply for call in calls)
    node_info.can_list_commands = type(script_commands) is list
    is_missing = {
        "HELLO": b"server" not in node.hello,
        "CLIENT": type(client_id) is ErrorValue,
        "INFO": not node_info.info_fields,
        "EVAL": node_info.can_list_commands and not all(script_commands),
    }
    node_info.missing_commands = [name for name in is_missing if is_missing[name]]
    node_info.may_run_scripts = (
        type(script_reply) is not ErrorValue or script_reply.code != "NOPERM"
    )


async def _find_excess_commands(
    node_info: NodeInfo, node: Node, account: str, timeout: float
) -> None:
    """Find the commands that `account` may run but does not need, using ACL DRYRUN."""
    required_specs = frozenset[CommandSpec]().union(
        *map(get_allowed_commands, _WIDEST_ACCESS_LEVELS)
    )
    containers = {spec.name.split()[0] for spec in COMMAND_SPECS.values() if " " in spec.name}
    specs = [
        spec
        for spec in COMMAND_SPECS.values()
        if not (spec in required_specs or spec.name in containers or "no_auth" in spec.flags)
    ]
    calls = [_build_dry_run_call(account, spec) for spec in (COMMAND_SPECS["PING"], *specs)]
    ping_reply, *replies = await node.query(calls, monotonic() + timeout)
    if type(ping_reply) is not ErrorValue:
        # A denial that is about the placeholder key means that the command itself is allowed.
        node_info.excess_commands[account] = [
            spec.name
            for spec, reply in zip(specs, replies, strict=True)
            if type(reply) is bytes and b"permissions to run" not in reply
        ]
    elif ping_reply.reason == f"ERR User '{account}' not found":
        node_info.missing_accounts.append(account)
    else:
        node_info.excess_commands[account] = None


def _build_dry_run_call(account: str, spec: CommandSpec) -> Call[Any]:
    placeholders = ["1"] * (abs(spec.arity) - len(spec.name_parts))
    return build_internal_call("ACL DRYRUN", account, *spec.name_parts, *placeholders)


async def _test_anonymous_access(router: Router, address: Address) -> bool | None:
    """Return whether a connection without a password can read, or None if it gets no reply."""
    calls = [
        build_internal_call("DBSIZE"),
        build_internal_call("SCAN", 0, "COUNT", 1),
        build_internal_call("INFO"),
    ]
    with closing(router.create_node(address, anonymous=True)) as node:
        try:
            replies = await node.query(calls, router.get_deadline())
        except TransportError as error:
            return False if error.value.error_class is AuthError else None
    return any(type(reply) is not ErrorValue for reply in replies)
