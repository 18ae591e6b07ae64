"""The results of `examine`. These structures also define the JSON of `keyrail doctor --json`."""

from typing import Literal

import msgspec

CheckStatus = Literal["ok", "finding", "not_checked"]


class NodeReport(msgspec.Struct, frozen=True):
    """One data node.

    Attributes:
        address: Its host and port.
        role: "primary", "replica" or "unreachable".
        version: Its server version, or "" if that is unknown.
        latency_ms: The median round-trip time of PING, or None if it was not measured.
    """

    address: str
    role: str
    version: str
    latency_ms: float | None


class Check(msgspec.Struct, frozen=True):
    """The result of one check.

    Attributes:
        name: The check's identifier, such as "eviction".
        status: "ok", "finding", or "not_checked" if the server refused a required command.
        detail: What was observed.
        fix: How to resolve a finding.
        nodes: The addresses of the nodes that have this result.
    """

    name: str
    status: CheckStatus
    detail: str
    fix: str = ""
    nodes: tuple[str, ...] = ()


class Report(msgspec.Struct, frozen=True):
    """The nodes of a deployment, and its checks grouped by status.

    `capabilities` is None if a primary is unreachable, or the account may not run the probe.
    """

    server: str
    version: str
    topology: str
    capabilities: list[str] | None
    nodes: list[NodeReport]
    findings: list[Check]
    not_checked: list[Check]
    passed: list[Check]
