"""`python -m compat [UNIT...] [-- SERVE_ARGUMENT...]`. A run of every unit writes STATUS.md."""

import argparse
import contextlib
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

from compat import suite
from harness import postgres, servers

PACKAGE_DIRECTORY = Path(__file__).parent
Exclusions = dict[str, str]  # maps a test's name or a /regex to the reason for excluding it


def read_allowlist(on_postgresql: bool) -> dict[str, Exclusions]:
    units: dict[str, Exclusions] = {}
    reason = ""
    for line in (PACKAGE_DIRECTORY / "allowlist.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            unit, postgresql_suffix, _ = line.strip("[]").partition(" on postgresql")
            exclusions = (
                units.setdefault(unit, {}) if on_postgresql or not postgresql_suffix else {}
            )
        elif line.startswith("  "):
            exclusions[line.strip()] = reason
        elif line and not line.startswith("#"):
            reason = line
    return units


def main() -> None:
    units = read_allowlist(
        on_postgresql=any(argument.startswith("--store") for argument in sys.argv)
    )
    own_args, serve_args = sys.argv[1:], []
    if "--" in own_args:
        separator_index = own_args.index("--")
        own_args, serve_args = own_args[:separator_index], own_args[separator_index + 1 :]
    parser = argparse.ArgumentParser(prog="python -m compat", description=__doc__)
    parser.add_argument("units", nargs="*", metavar="UNIT", help=", ".join(units))
    parser.add_argument("--only", help="run only the test with this name, or /regex")
    parser.add_argument(
        "--timeout", type=int, default=60, help="the timeout of each test, in seconds"
    )
    parser.add_argument(
        "--store", choices=postgres.BUILDS, help="run on a new cluster of this build"
    )
    options = parser.parse_args(own_args)
    if unknown_units := set(options.units) - units.keys():
        parser.error(f"no unit named {', '.join(unknown_units)}")
    if not shutil.which("tclsh"):
        sys.exit("the suite needs tclsh (Debian's package `tcl`)")
    with contextlib.ExitStack() as stack:
        if options.store:
            cluster = stack.enter_context(postgres.PostgresCluster(options.store))
            serve_args += ["--store", cluster.url]
        results = run_units(options, units, serve_args)
    if not (options.units or options.only or serve_args):
        status_page = render_status(suite.read_version(suite.get_suite_directory()), units, results)
        (PACKAGE_DIRECTORY / "STATUS.md").write_text(status_page, "utf-8")
    sys.exit(any(result.failed for result in results.values()))


def run_units(
    options: argparse.Namespace, units: dict[str, Exclusions], serve_args: list[str]
) -> dict[str, suite.UnitResult]:
    suite_directory, results = suite.get_suite_directory(), {}
    for unit in options.units or units:
        selection = [argument for name in units[unit] for argument in ("--skiptest", name)]
        if options.only:
            selection = ["--only", options.only]
        if unit not in suite.SELF_STARTING_UNITS:
            result = run_on_new_server(unit, selection, options.timeout, serve_args)
        elif serve_args:
            print(f"{unit}: not run, because it starts servers with arguments of its own")
            continue
        else:
            port = servers.find_free_port()
            result = suite.run_unit(suite_directory, unit, port, selection, options.timeout)
        results[unit] = result
        for failure in result.failed:
            print("FAILED", "\n    ".join(line[:300] for line in failure.splitlines()[:20]))
        print(f"{unit}: {len(result.passed)} passed, {len(result.failed)} failed", flush=True)
    print(f"{sum(len(result.passed) for result in results.values())} passed in all")
    return results


def run_on_new_server(
    unit: str, selection: list[str], timeout: int, serve_args: list[str]
) -> suite.UnitResult:
    with servers.create_keyrail_server(*serve_args) as server:
        if "--store" in serve_args:
            # The previous unit's server was killed, so wait for its lease to expire.
            postgres.connect_when_ready(server).close()
        result = suite.run_unit(suite.get_suite_directory(), unit, server.port, selection, timeout)
        if "Traceback" in (log := server.log_file.read_text()):
            result.failed.append(f"The server logged an error:\n{log[-2000:]}")
    return result


def render_status(
    version: str, units: dict[str, Exclusions], results: dict[str, suite.UnitResult]
) -> str:
    counts = {
        unit: (len(result.passed), len(result.failed), len(result.excluded), result.ignored)
        for unit, result in results.items()
    }
    counts["**Total**"] = tuple(map(sum, zip(*counts.values(), strict=True)))
    lines = [
        "# Valkey's test suite against `keyrail serve`\n",
        f"Written by `make compat` from the suite of Valkey {version}, in external-server mode",
        f"except for {', '.join(suite.SELF_STARTING_UNITS)}, which start their own servers.",
        "Excluded tests are listed below. The last column counts what the suite itself leaves out",
        f"for an external server and for the tags `{suite.DENIED_TAGS}`.\n",
        "| Unit | Passed | Failed | Excluded | Left out by tag |",
        "|---|--:|--:|--:|--:|",
        *(f"| {unit} | {' | '.join(map(str, row))} |" for unit, row in counts.items()),
    ]
    for unit, result in results.items():
        rows = [(failure.partition("\n")[0], "**Failed**") for failure in result.failed]
        for name, result_count in Counter(result.excluded).items():
            label = f"{name} (x{result_count})" if result_count > 1 else name
            rows.append((label, find_exclusion_reason(name, units[unit])))
        if rows:
            lines += [f"\n## {unit}\n", "| Test | Reason |", "|---|---|"]
            lines += [f"| {name.replace('|', '&#124;')} | {reason} |" for name, reason in rows]
    return "\n".join(lines) + "\n"


def find_exclusion_reason(test: str, exclusions: Exclusions) -> str:
    return next(
        reason
        for name, reason in exclusions.items()
        if name == test.strip() or (name.startswith("/") and re.search(name[1:], test))
    )


if __name__ == "__main__":
    main()
