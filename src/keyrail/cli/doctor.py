"""The `keyrail doctor` command."""

import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
from cyclopts import Parameter

from keyrail.doctor import Check, Report, examine
from keyrail.errors import Error

_EXIT_HEALTHY, _EXIT_FINDINGS, _EXIT_NOT_EXAMINED = 0, 1, 2


def doctor(
    url: str | None = None,
    *,
    json: Annotated[bool, Parameter(negative=())] = False,
    account: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
    timeout: float = 2.0,
) -> None:
    """Check a deployment's configuration, without modifying it.

    The exit status is 0 with no findings, 1 with some, and 2 when no server could be examined.

    Parameters
    ----------
    url
        The deployment's URL. Defaults to KEYRAIL_URL.
    json
        Print the report as JSON.
    account
        Check this account's permissions instead of those of the URL's account. May be repeated.
    timeout
        Seconds to wait for each reply.
    """
    try:
        report = examine(url, accounts=account, timeout=timeout)
    except Error as error:
        address_prefix = f"{error.address}: " if error.address else ""
        if json:
            _print_json({"error": address_prefix + error.reason})
        print(f"keyrail doctor: {address_prefix}{error.reason}", file=sys.stderr)
        sys.exit(_EXIT_NOT_EXAMINED)
    if json:
        _print_json(report)
    else:
        print(*_format_report(report), sep="\n")
    sys.exit(_EXIT_FINDINGS if report.findings else _EXIT_HEALTHY)


def _print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def _format_report(report: Report) -> Iterator[str]:
    capabilities = "not checked" if report.capabilities is None else ", ".join(report.capabilities)
    yield from _format_table(
        [
            ("Server", f"{report.server} {report.version}"),
            ("Topology", report.topology),
            ("Capabilities", capabilities or "none"),
        ]
    )
    nodes = [
        (
            node.address,
            node.role,
            node.version,
            f"{latency_ms:.2f} ms" if (latency_ms := node.latency_ms) else "",
        )
        for node in report.nodes
    ]
    yield from ("", *_format_table([("Node", "Role", "Version", "Latency"), *nodes]))
    checks = [*report.findings, *report.not_checked, *report.passed]
    rows = [row for check in checks for row in _build_check_rows(check, len(report.nodes))]
    yield from ("", *_format_table([("Result", "Check", "Detail"), *rows]))
    yield from ("", f"Findings: {len(report.findings)}. Not checked: {len(report.not_checked)}.")


def _build_check_rows(check: Check, node_count: int) -> Iterator[tuple[str, str, str]]:
    status = "FINDING" if check.status == "finding" else check.status.replace("_", " ")
    yield status, check.name, check.detail
    if check.status != "ok" and check.nodes and node_count > 1:
        affected_nodes = "every node" if len(check.nodes) == node_count else ", ".join(check.nodes)
        yield "", "", f"on: {affected_nodes}"
    if check.fix:
        yield "", "", f"fix: {check.fix}"


def _format_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
