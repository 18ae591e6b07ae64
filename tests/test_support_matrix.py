"""Checks that the support matrix is complete, and that a test backs each of its claims."""

import collections
import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import lanes, modules, programs
from harness.proxies import envoy
from keyrail.catalog import COMMAND_SPECS, Access
from keyrail.catalog.capabilities import CAPABILITIES
from tests.client.test_capabilities import EXPECTED_CAPABILITIES

ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORY = ROOT / "src" / "keyrail"
PAGE = (ROOT / "docs/reference/support-matrix.md").read_text("utf-8")
PACKAGES = {
    ".".join(path.parent.relative_to(SOURCE_DIRECTORY).parts)
    for path in SOURCE_DIRECTORY.glob("*/**/*.py")
}
MODULE_FAMILIES = {row.family for name, row in COMMAND_SPECS.items() if "." in name}
STATUSES = {"certified", "declared", "not tested"}


def parse_table(page, heading):
    """Return the rows of the table under `heading`, each as a dict by column name."""
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    names, _, *rows = ([cell.strip().replace("`", "") for cell in line] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def parse_topologies(text):
    return list(lanes.BUILDS) if text == "all" else text.lower().split(", ")


@functools.cache
def collect_test_ids():
    """Return the parameter ids of each test that the page can cite."""
    named_files = re.findall(r"`(\w+/[\w/]+\.py)::", PAGE)
    paths = ["transport/topology", "commands/modules", *named_files]
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *dict.fromkeys(paths)]
    result = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    if result.returncode:  # not an AssertionError, which would count as a rejected claim
        pytest.fail(result.stdout[-2000:])
    ids = collections.defaultdict(list)
    for test, bracket, parameters in (line.partition("[") for line in result.stdout.splitlines()):
        ids[test].append(bracket + parameters)
    return ids


def assert_test_runs(test, *parameters):
    """Assert that some parametrization of `test` has all of `parameters` in its id."""
    path = test if "/" in test else f"transport/topology/{test}"
    ids = collect_test_ids().get(f"tests/{path}", [])
    patterns = [re.compile(rf"[-\[]{re.escape(parameter)}[-\]]") for parameter in parameters]
    assert any(all(pattern.search(test_id) for pattern in patterns) for test_id in ids), (
        test,
        parameters,
    )


def check_packages(page):
    public_packages = [row["Package"] for row in parse_table(page, "Packages")]
    internal_packages = [
        ".".join(filter(None, [row["Parent"], name]))
        for row in parse_table(page, "Internal packages")
        for name in row["Packages"].split(", ")
    ]
    assert sorted(public_packages + internal_packages) == sorted(PACKAGES)


def check_families(page):
    risks = {}
    for row in COMMAND_SPECS.values():
        if row.access is not Access.NONE:
            risks.setdefault(row.family, set()).add(row.risk)
    rows = parse_table(page, "Command families")
    assert {row["Family"]: set(row["Risk"].split(", ")) for row in rows} == risks


def check_minimum_versions_and_topologies(page):
    """Check that each row's test runs on its minimum version, in each of its topologies."""
    for row in parse_table(page, "Packages") + parse_table(page, "Command families"):
        assert all(row.values()), row
        minimum, family = row["Minimum Redis"], row.get("Family")
        if row.get("Package", "").partition(".")[0] == "server":
            assert (minimum, row["Topologies"]) == ("none", "standalone")
            assert_test_runs(row["Test"])
            continue
        is_module = family in MODULE_FAMILIES
        version = minimum.removesuffix(" with the module" if is_module else "")
        assert is_module == (version != minimum), row
        for topology in parse_topologies(row["Topologies"]):
            assert_test_runs(row["Test"], f"{topology}-redis-{version}", *[family] * is_module)


def check_capabilities(page):
    def find_oldest_valkey(name):
        builds = [build for build, names in EXPECTED_CAPABILITIES.items() if name in names]
        return min(
            (build_name.removeprefix("valkey-") for build_name in builds if "valkey" in build_name),
            default="no",
        )

    expected = {
        name: ("by probe",) * 2 if "." in row.name else (row.since, find_oldest_valkey(name))
        for name, (row, *_) in CAPABILITIES.items()
    }
    rows = parse_table(page, "Capabilities")
    assert {row["Capability"]: (row["Redis"], row["Valkey"]) for row in rows} == expected


def get_certified_rows(page, heading):
    rows = parse_table(page, heading)
    assert {row["Status"] for row in rows} <= STATUSES
    return [row for row in rows if row["Status"] == "certified"]


def check_certified_versions(page):
    certified_rows = get_certified_rows(page, "Versions")
    assert {
        (row["Lane"], row["Topology"].lower(), row["Server"].lower()) for row in certified_rows
    } == {
        (f"{topology}-{build}", topology, programs.BUILDS[build].replace("-server=", " "))
        for topology, builds in lanes.BUILDS.items()
        for build in builds
    }
    for evidence in parse_table(page, "Evidence"):
        for row in certified_rows:
            if row["Topology"].lower() in parse_topologies(evidence["Topologies"]):
                assert_test_runs(evidence["Test"], row["Lane"])


def check_certified_modules(page):
    versions = ", ".join(f"{name} {version}" for name, version in modules.VERSIONS.items())
    builds = {package.replace("-server=", " "): name for name, package in programs.BUILDS.items()}
    for row in get_certified_rows(page, "Modules"):
        assert row["Modules"] == versions
        assert_test_runs(row["Test"], builds.get(row["Loaded into"].lower(), "no such build"))


def check_certified_proxies(page):
    builds = {f"Envoy {version}": build for build, (version, _) in envoy.WHEELS.items()}
    for row in get_certified_rows(page, "Proxies"):
        assert_test_runs(row["Test"], builds.get(row["Proxy"], "no such build"))


def check_no_other_table_certifies(page):
    for heading in re.findall(r"^## (.*)\n(?:(?!## ).*\n)*?\|", page, re.MULTILINE):
        is_checked = heading in ("Versions", "Modules", "Proxies")
        for row in parse_table(page, heading):
            cells = [cell for name, cell in row.items() if not (is_checked and name == "Status")]
            assert "certified" not in " ".join(cells).lower(), row


CHECKS = [value for name, value in globals().copy().items() if name.startswith("check_")]


@pytest.mark.parametrize("check", CHECKS)
def test_page_is_complete_and_backed_by_tests(check):
    check(PAGE)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("`aio`, ", ""),
        ("| `cache` | 6.2 |", "| `cache` | 6.0 |"),
        ("| `json` | 7.4 with the module |", "| `json` | 6.2 with the module |"),
        ("| `json` | 7.4 with the module |", "| `json` | 7.4 |"),
        ("| standalone, Sentinel |", "| all |"),
        ("| `server` | none | standalone |", "| `server` | none | all |"),
        ("| Valkey's own modules | | not tested |", "| Valkey's own modules | | certified |"),
        ("| Valkey's own modules | | not tested |", "| Valkey's own modules | | Certified! |"),
        ("| Redis 7.4.7 | certified |", "| Redis 7.2.11 | certified |"),
        ("| all | declared |", "| all | certified |"),
        ("| Envoy 1.37.0 |", "| Envoy 1.30.0 |"),
        ("| 8.2 | no |", "| 8.2 | 9.1 |"),
        ("Counts are approximate.", "Certified on Dragonfly."),
        ("test_client_connects_to_every_node_over_tls", "test_that_does_not_exist"),
    ],
)
def test_support_matrix_check_rejects_a_claim_without_a_test(original, replacement):
    assert original in PAGE
    with pytest.raises(AssertionError):  # noqa: PT012
        for check in CHECKS:
            check(PAGE.replace(original, replacement, 1))
