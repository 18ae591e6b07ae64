"""Find the data nodes of a deployment, check each one, and combine the results in a report."""

import re
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from keyrail.client import (
    DEFAULT_TIMEOUT_SECONDS,
    Client,
    ClientCore,
    ClientOptions,
    TransportError,
    create_core,
    run_sync,
)
from keyrail.doctor.checks import run_checks
from keyrail.doctor.node_info import NodeInfo, collect_node_info
from keyrail.doctor.report import Check, NodeReport, Report
from keyrail.errors import Error

_DISCONNECT_PATTERN = re.compile("closed by the server|reset by peer")


def examine(
    url: str | None = None,
    *,
    accounts: Sequence[str] = (),
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> Report:
    """Check the configuration of a deployment, without changing it.

    Args:
        url: The deployment's URL. The default is the environment variable KEYRAIL_URL.
        accounts: The ACL users whose permissions to check. The default is the URL's user.
        timeout: The limit in seconds for each request.

    Returns:
        A `Report` with the nodes and the result of each check.

    Raises:
        Error: The URL is invalid, or no data node could be examined.
    """
    core = create_core(
        url, ClientOptions(timeout=timeout, confirm_writes=False), asynchronous=False
    )
    with Client(core) as db:
        target = core.router.settings.target
        accounts = accounts or [target.username or "default"]
        nodes, has_replica_list = run_sync(_collect_nodes(core, accounts))
        first_node = next((node for node in nodes if not node.error), nodes[0])
        if first_node.error:
            raise first_node.error
        capabilities = _list_capabilities(db)
    addresses_by_check: dict[Check, list[str]] = {}
    is_replicated = target.topology != "standalone" or not all(node.is_primary for node in nodes)
    for node in nodes:
        for check in run_checks(node, target, is_replicated):
            addresses_by_check.setdefault(check, []).append(str(node.address))
    checks = [
        replace(check, nodes=tuple(addresses)) for check, addresses in addresses_by_check.items()
    ]
    if not has_replica_list and not first_node.is_proxy:
        checks.append(Check("replicas", "not_checked", "the server refused to list its replicas"))
    return Report(
        first_node.server,
        first_node.version,
        target.topology,
        capabilities,
        [_build_node_report(node) for node in nodes],
        findings=[check for check in checks if check.status == "finding"],
        not_checked=[check for check in checks if check.status == "not_checked"],
        passed=[check for check in checks if check.status == "ok"],
    )


async def _collect_nodes(core: ClientCore, accounts: Sequence[str]) -> tuple[list[NodeInfo], bool]:
    """Return the information of each data node, and whether the replicas could be listed."""
    router, deadline = core.router, core.router.get_deadline()
    try:
        primaries = await router.get_primaries(deadline)
        replicas = await router.list_replica_addresses(primaries, deadline)
    except TransportError as transport_error:
        error = transport_error.value.to_exception("doctor", router.name)
        if not router.settings.target.tls and _DISCONNECT_PATTERN.search(error.reason):
            error.reason += "; if the server requires TLS, use rediss://"
        raise error from None
    roles = {node.address: True for node in primaries} | dict.fromkeys(replicas or (), False)
    nodes = [NodeInfo(address, is_primary=is_primary) for address, is_primary in roles.items()]
    await core.runtime.gather(
        [partial(collect_node_info, node, router, accounts) for node in nodes]
    )
    return nodes, replicas is not None


def _list_capabilities(db: Client) -> list[str] | None:
    try:
        capabilities = db.capabilities
    except Error:  # a primary is unreachable, which is reported as a separate finding
        return None
    return sorted(capabilities.available) if capabilities.probed else None


def _build_node_report(node: NodeInfo) -> NodeReport:
    role = "unreachable" if node.error else "primary" if node.is_primary else "replica"
    return NodeReport(str(node.address), role, node.version, node.latency_ms)
