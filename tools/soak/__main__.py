"""`python -m soak`. The exit status is 1 if any check fails."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterable

from soak import expiry, faults, growth, memory, negative_control, resources
from soak.environment import SoakEnvironment
from soak.limits import LIMITS, check_limit
from soak.memory_cap import run_with_memory_limit

_LIMITS_HEADING = "Limit | Passed | Refused | Seconds | Peak MiB | Cap"
_GROWTH_HEADING = "Growth | Size | CPU seconds | MiB"
_MEMORY_HEADING = "Memory, in MB | used_memory | Peak RSS | Allowance"
_MEMORY_CASES = {
    f"{case} ({store})": (case, store) for store in memory.STORES for case in memory.CASES
}
_EXPIRY_SECONDS = 20


def run_traffic(seconds: float) -> bool:
    environments, undetected_categories = faults.soak_all_stores(seconds)
    _print_table(
        environments, [environment.audit.count_outcomes() for environment in environments], "Tokens"
    )
    _print_table(environments, [environment.events for environment in environments], "Events")
    _print_table(environments, list(map(_format_trends, environments)), "Resources, early → late")
    if not all(map(_format_trends, environments)):
        print("The run was too short to detect resource leaks.")
    for category in sorted(negative_control.EXPECTED_CATEGORIES):
        print(
            f"Control, {category}: "
            f"{'NOT CAUGHT' if category in undetected_categories else 'caught'}"
        )
    for environment in environments:
        examples = {finding.category: finding.detail for finding in environment.findings}
        counts = Counter(finding.category for finding in environment.findings)
        for category, count in counts.items():
            print(f"FOUND on {environment.store}, {count} of: {category}. {examples[category]}")
    return not undetected_categories and not any(
        environment.findings for environment in environments
    )


def run_expiry(seconds: float) -> bool:
    servers, violations = expiry.SERVERS, []
    for workload in expiry.WORKLOADS:
        results = {store: expiry.measure_expiry(workload, store, seconds) for store in servers}
        print(f"| Expiry, {workload} | {' | '.join(servers)} |\n|---|{'--:|' * len(servers)}")
        for name, *values in zip(expiry.ExpiryResult._fields, *results.values(), strict=True):
            print(f"| {name} | {' | '.join(f'{round(value, 1):,}' for value in values)} |")
        print()
        violations += [
            f"FOUND on {store}, {workload}: {violation}"
            for store in memory.STORES
            for violation in results[store].find_violations()
        ]
    print(*violations, sep="\n")
    return not violations


def _measure_memory_row(name: str) -> str:
    usage = memory.measure_usage(*_MEMORY_CASES[name])
    row = " | ".join(f"{size / 1e6:.0f}" for size in usage)
    assert usage.peak_rss <= usage.allowance, f"RSS exceeded the allowance: {row}"
    return row


def _measure_limit_row(name: str) -> str:
    limit = LIMITS[name]
    seconds, peak_mib = run_with_memory_limit(limit.cap_mib, check_limit, name)
    return f"{limit.below:,} | {limit.above:,} | {seconds:.1f} | {peak_mib:,} | {limit.cap_mib:,}"


def _measure_growth_row(name: str) -> str:
    size = growth.CASES[name].size
    small_cost, large_cost = (
        run_with_memory_limit(growth.CAP_MIB, growth.measure_cost, name, case_size)
        for case_size in (size, 10 * size)
    )
    row = f"{size:,} → {10 * size:,} | {small_cost.seconds:.2f} → {large_cost.seconds:.2f}"
    row += f" | {small_cost.mib:.0f} → {large_cost.mib:.0f}"
    assert small_cost.is_linear_to(large_cost), f"the cost grew faster than linearly: {row}"
    return row


def _run_cases(
    heading: str, measure_row: Callable[[str], str], names: Iterable[str], name_filter: str
) -> bool:
    """Print `heading`, and the `measure_row` result for each of `names` containing `name_filter`.

    Return whether all cases passed.
    """
    print(f"| {heading} |\n|---|{'--:|' * heading.count('|')}")
    failures = {}
    for name in (name for name in names if name_filter in name):
        try:
            print(f"| {name} | {measure_row(name)} |")
        except Exception as error:
            failures[name] = error
    print()
    for name, error in failures.items():
        print(f"FOUND at {name}: {error.__cause__ or repr(error)}")
    return not failures


def _format_trends(environment: SoakEnvironment) -> dict[str, str]:
    return {
        f"{process_name} {name}": f"{early_usage:,} → {late_usage:,}"
        for process_name, samples in (
            ("client", environment.client_samples),
            ("server", environment.server_samples),
        )
        for name, (early_usage, late_usage) in resources.compute_trends(samples).items()
    }


def _print_table(environments: list[SoakEnvironment], columns: list[dict], title: str) -> None:
    stores = [environment.store for environment in environments]
    print(f"| {title} | {' | '.join(stores)} |\n|---|{'--:|' * len(stores)}")
    for name in sorted(set().union(*columns)):
        print(f"| {name} | {' | '.join(str(column.get(name, '')) for column in columns)} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m soak")
    parser.add_argument(
        "--seconds", type=float, help="of traffic (default: 600), and of each expiry run (20)"
    )
    parser.add_argument(
        "--part", choices=["traffic", "limits", "growth", "expiry", "memory"], action="append"
    )
    parser.add_argument("--only", default="", help="limit, growth and memory cases with this text")
    arguments = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the soak needs Linux, for /proc and memory caps")
    if not any(arguments.only in name for name in [*LIMITS, *growth.CASES, *_MEMORY_CASES]):
        parser.error(f"no limit, growth or memory case has {arguments.only!r} in its name")
    sys.stdout.reconfigure(line_buffering=True)
    parts = {
        "traffic": lambda: run_traffic(600 if arguments.seconds is None else arguments.seconds),
        "limits": lambda: _run_cases(_LIMITS_HEADING, _measure_limit_row, LIMITS, arguments.only),
        "growth": lambda: _run_cases(
            _GROWTH_HEADING, _measure_growth_row, growth.CASES, arguments.only
        ),
        "expiry": lambda: run_expiry(arguments.seconds or _EXPIRY_SECONDS),
        "memory": lambda: _run_cases(
            _MEMORY_HEADING, _measure_memory_row, _MEMORY_CASES, arguments.only
        ),
    }
    part_results = [parts[name]() for name in arguments.part or parts]
    print("Nothing was found." if all(part_results) else "The soak failed.")
    sys.exit(not all(part_results))


if __name__ == "__main__":
    main()
