"""Detect which optional commands and options a server has, and reject calls that it lacks.

The first call that needs a capability runs the probe. The result is cached until the HELLO of a new
connection shows a different server release. If COMMAND INFO is refused, commands are sent anyway,
and an "unknown command" reply becomes the same UnsupportedError.
"""

from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary
from zlib import crc32

from keyrail.catalog import COMMAND_SPECS, Access, CommandSpec
from keyrail.catalog.capabilities import (
    CAPABILITIES,
    VALKEY_FORK_VERSION,
    describe_missing_command,
    get_deployment_restriction,
    parse_version,
)
from keyrail.catalog.options import OPTION_SPECS, OptionSpec
from keyrail.errors import Outcome, ServerError, UnsupportedError
from keyrail.protocol.info import parse_info_fields
from keyrail.transport.call import Call, build_internal_call, fail_calls, get_specs, pack_names
from keyrail.transport.connection.node import Node, PoolType
from keyrail.transport.error_value import ErrorValue, TransportError, make_timeout_error
from keyrail.transport.runtime import WaiterSet

_OPTIONAL_SPECS = [spec for specs in CAPABILITIES.values() for spec in specs]
_PROBED_SPECS = list(
    dict.fromkeys([*_OPTIONAL_SPECS, *(option.indicator for option in OPTION_SPECS)])
)


class ProbeResult(NamedTuple):
    server: str
    version: str
    """Empty if the server does not report it."""
    absent: frozenset[CommandSpec]
    """The commands and options that the server lacks."""
    probed: bool
    """False when COMMAND INFO was refused. No command is then known to be absent."""


class CapabilitySummary(NamedTuple):
    """The probe results of several nodes, combined."""

    server: str
    version: str
    """The oldest version among the nodes."""
    available: frozenset[str]
    """The capabilities that every node supports in full."""
    probed: bool
    proxy: bool


_probe_results: WeakKeyDictionary[Node, tuple[object, ProbeResult]] = WeakKeyDictionary()
_active_probes: dict[Node, WaiterSet] = {}
_run_id_checksums: WeakKeyDictionary[Node, tuple[object, int]] = WeakKeyDictionary()
_accepted_specs: WeakKeyDictionary[Node, dict[CommandSpec, object]] = WeakKeyDictionary()
_eval_checked: WeakKeyDictionary[Node, object] = WeakKeyDictionary()


def needs_capability_check(node: Node, specs: set[CommandSpec]) -> bool:
    """Return whether any of `specs` is optional and unchecked since `node` last connected."""
    for spec in specs:
        if spec.capability and _accepted_specs.get(node, {}).get(spec) is not node.hello:
            return True
    return False


async def filter_supported_calls(
    node: Node,
    access: Access,
    calls: Sequence[Call[Any]],
    atomic: bool,
    deadline: float,
) -> Sequence[Call[Any]]:
    """Return the calls that `node` supports, with emulated options rewritten as scripts.

    The others get an ErrorValue. A call is rejected if one of its follow-up calls is, so that it
    never runs without them. If one of the `atomic` calls is rejected, all are.
    """
    try:
        result = await get_probe_result(node, access, deadline)
        specs = get_specs(calls)
        reasons = {
            spec: reason for spec in specs if (reason := _get_rejection_reason(spec, node, result))
        }
        if not reasons:
            _accepted_specs.setdefault(node, {}).update(dict.fromkeys(specs, node.hello))
            return calls
        await _emulate_options(node, calls, reasons, deadline)
    except TransportError as error:
        fail_calls(calls, error.value)
        return ()
    supported_calls = []
    for call in calls:
        reason = next(
            filter(None, (reasons.get(member.spec) for member in (call, *call.follow_up_calls))),
            None,
        )
        if reason is None:
            supported_calls.append(call)
            continue
        fail_calls(
            calls if atomic else [call], ErrorValue(UnsupportedError, Outcome.NOT_RUN, reason)
        )
        if atomic:
            return ()
    return supported_calls


async def _emulate_options(
    node: Node, calls: Sequence[Call[Any]], reasons: dict[CommandSpec, str], deadline: float
) -> None:
    """Rewrite as EVAL each call whose spec is in `reasons` and has an emulation."""
    for call in [
        member for parent_call in calls for member in (parent_call, *parent_call.follow_up_calls)
    ]:
        spec = call.spec
        if spec in reasons and isinstance(spec, OptionSpec) and spec.emulation:
            if not await _accepts_eval(node, call.args[1], deadline):
                reasons[spec] += "; its emulation, which Key(ttl=...) also uses, needs EVAL"
                return
            call.spec, call.args = (
                COMMAND_SPECS["EVAL"],
                (b"EVAL", spec.emulation, 1, *call.args[1:]),
            )
            call.packet = pack_names(call.args)


async def _accepts_eval(node: Node, key: str, deadline: float) -> bool:
    """Return whether `node` runs EVAL. Raises TransportError, always `not_run`."""
    if _eval_checked.get(node) is not node.hello:
        check = build_internal_call("EVAL", "return 0", 1, key.encode(errors="surrogateescape"))
        await node.get_executor(PoolType.REGULAR, Access.ADVANCED).exchange([check], deadline)
        if type(error_value := check.reply) is ErrorValue and not error_value.is_redirect:
            if error_value.is_transient or not _is_refusal(error_value):
                raise TransportError(error_value.with_outcome(Outcome.NOT_RUN))
            return False
        _eval_checked[node] = node.hello
    return True


def _get_rejection_reason(spec: CommandSpec, node: Node, result: ProbeResult) -> str | None:
    if spec in result.absent:
        reason = describe_missing_command(spec, result.server, result.version)
        return reason if result.probed else f"{reason} (presumed, because COMMAND INFO is refused)"
    return get_unsupported_reason(spec, node)


def get_unsupported_reason(spec: CommandSpec, node: Node) -> str | None:
    """Return why the mode or database of `node` does not support `spec`, or None if it does."""
    return get_deployment_restriction(spec, node.hello.get(b"mode") == b"cluster", node.db)


async def get_probe_result(node: Node, access: Access, deadline: float) -> ProbeResult:
    """Return the capabilities of `node`. Raises TransportError with the outcome `not_run`.

    Concurrent callers share one probe: the first runs it, and the others wait for it to end.
    """
    waiters = WaiterSet()
    try:
        while (cache_entry := _probe_results.get(node)) is None or cache_entry[0] != _get_release(
            node
        ):
            if (active_waiters := _active_probes.setdefault(node, waiters)) is waiters:
                result = await _run_probe(node, access, deadline)
                _probe_results[node] = _get_release(node), result
            elif monotonic() < deadline:
                await active_waiters.wait(
                    node.runtime, lambda: _active_probes.get(node) is not active_waiters, deadline
                )
            else:
                raise TransportError(make_timeout_error("probing the server's capabilities"))
        return cache_entry[1]
    finally:
        if _active_probes.get(node) is waiters:
            del _active_probes[node]
            waiters.notify_all()


async def probe_capabilities(nodes: Sequence[Node], deadline: float) -> CapabilitySummary:
    """Return the capabilities that all `nodes` have. Raises TransportError, always `not_run`."""
    results = [await get_probe_result(node, Access.ORDINARY, deadline) for node in nodes]
    is_probed = all(result.probed for result in results)
    missing_capabilities = {spec.capability for result in results for spec in result.absent}
    if any(get_unsupported_reason(spec, node) for node in nodes for spec in CAPABILITIES["SEARCH"]):
        missing_capabilities.add("SEARCH")
    oldest_result = min(results, key=lambda result: parse_version(result.version))
    available_capabilities = frozenset(
        CAPABILITIES.keys() - missing_capabilities if is_probed else ()
    )
    has_proxy = any(node.is_proxy for node in nodes)
    return CapabilitySummary(
        oldest_result.server, oldest_result.version, available_capabilities, is_probed, has_proxy
    )


async def find_unsupported_specs(
    nodes: Sequence[Node], specs: set[CommandSpec], deadline: float
) -> set[CommandSpec]:
    """Return the `specs` that one of `nodes` is known to lack. Raises TransportError."""
    results = {node: await get_probe_result(node, Access.ORDINARY, deadline) for node in nodes}
    return {
        spec
        for node, result in results.items()
        for spec in specs
        if _get_rejection_reason(spec, node, result)
    }


def _get_release(node: Node) -> object:
    return [node.hello.get(field) for field in (b"server", b"version", b"modules")]


async def _run_probe(node: Node, access: Access, deadline: float) -> ProbeResult:
    info = build_internal_call("INFO", "server")
    commands = build_internal_call(
        "COMMAND INFO", *(b"|".join(spec.name_parts) for spec in _PROBED_SPECS)
    )
    await node.get_executor(PoolType.REGULAR, access).exchange([info, commands], deadline)
    for error_value in (info.reply, commands.reply):
        if type(error_value) is ErrorValue and (
            error_value.is_transient or not _is_refusal(error_value)
        ):
            raise TransportError(error_value.with_outcome(Outcome.NOT_RUN))
    server, version = identify_server(node.hello, info.reply)
    if not isinstance(commands.reply, list) or len(commands.reply) != len(_PROBED_SPECS):
        absent_specs = frozenset(
            spec for spec in OPTION_SPECS if _is_presumed_absent(spec, server, version)
        )
        return ProbeResult(server, version, absent_specs, probed=False)
    arities = {
        spec: entry[1] for spec, entry in zip(_PROBED_SPECS, commands.reply, strict=True) if entry
    }
    absent_options = [
        spec for spec in OPTION_SPECS if arities.get(spec.indicator) != spec.indicator.arity
    ]
    absent_commands = [spec for spec in _OPTIONAL_SPECS if spec not in arities]
    return ProbeResult(server, version, frozenset([*absent_commands, *absent_options]), probed=True)


def _is_presumed_absent(option: OptionSpec, server: str, version: str) -> bool:
    """Return whether `version` predates `option` or is unknown. Used without COMMAND INFO."""
    parsed_version = parse_version(version)
    if server == "valkey":
        parsed_version = min(parsed_version, VALKEY_FORK_VERSION)
    return parsed_version < parse_version(option.since)


async def get_run_id_checksum(node: Node, deadline: float) -> int:
    """Return a 32-bit checksum that changes when the server of `node` restarts or is replaced.

    Both cause a new connection and so a new `hello`, which invalidates the cached number. If INFO
    is refused, the number depends only on the address.
    """
    if (cache_entry := _run_id_checksums.get(node)) and cache_entry[0] is node.hello:
        return cache_entry[1]
    hello, info = node.hello, build_internal_call("INFO", "server")
    await node.get_executor(PoolType.REGULAR).exchange([info], deadline)
    checksum = crc32(f"{node.name} {parse_info_fields(info.reply).get('run_id')}".encode())
    if type(info.reply) is not ErrorValue or _is_refusal(info.reply):
        _run_id_checksums[node] = hello, checksum
    return checksum


def _is_refusal(error_value: ErrorValue) -> bool:
    """Return whether `error_value` is a permanent error reply from the server."""
    return error_value.error_class is ServerError or error_value.outcome is Outcome.RAN


def identify_server(hello: dict[bytes, Any], info: object) -> tuple[str, str]:
    """Return the server's name and version, from its `hello` and `info` fields."""
    # Valkey can be set to call itself Redis 7.2 in HELLO. INFO always has its own number too.
    fields = parse_info_fields(info)
    for server in ("valkey", "redis"):
        if version := fields.get(f"{server}_version"):
            return server, version
    if b"proxy" in hello:  # its HELLO need not describe the servers behind it
        return "redis", ""
    return hello.get(b"server", b"redis").decode(), hello.get(b"version", b"").decode()
