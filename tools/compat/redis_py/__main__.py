"""`python -m compat.redis_py`: compare a run of redis-py's tests with a reference run.

The reference is the stock client on real Redis with its modules. The other run changes either the
client (`--subject client`: `keyrail.redis` installed) or the server (`--subject server`: the stock
client on `keyrail serve`). Each test that passes only in the reference run needs a reason in
`SUBJECT_exclusions.txt`. Arguments after `--` go to pytest, as in `-- -k watch --tb=short`.
"""

import argparse
import sys
from collections import defaultdict
from importlib.metadata import version

from compat.redis_py.suite import SUITES, fetch_source, get_test_name, read_exclusions, run_tests
from harness.modules import create_module_server
from harness.servers import create_keyrail_server

MIN_CLIENT_PASS_RATE = 0.98


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m compat.redis_py", description=__doc__)
    parser.add_argument("--subject", choices=["client", "server"], default="client")
    parser.add_argument("--suite", choices=list(SUITES), action="append", help="repeatable")
    parser.add_argument("--redis-py", default=version("redis"), metavar="VERSION")
    parser.add_argument("--no-reference", action="store_true", help="skip the comparison")
    parser.add_argument("pytest_args", nargs="*")
    return parser.parse_args()


def report_differences(
    suite: str, reference: dict[str, str], results: dict[str, str], subject: str
) -> bool:
    """Print the tests that pass only in `reference`. Return whether that is acceptable."""
    reasons = read_exclusions(subject)
    expected_ids = [test_id for test_id, outcome in reference.items() if outcome == "passed"]
    failed_ids = [test_id for test_id in expected_ids if results.get(test_id) != "passed"]
    ids_by_reason = defaultdict(list)
    for test_id in failed_ids:
        ids_by_reason[reasons.get(get_test_name(test_id))].append(test_id)
    for reason, test_ids in ids_by_reason.items():
        print(reason or "FAILED, with no listed reason:", *test_ids, sep="\n    ")
    passed_count = len(expected_ids) - len(failed_ids)
    pass_rate = passed_count / len(expected_ids)
    print(f"{suite}: {passed_count} of {len(expected_ids)} pass ({pass_rate:.1%})\n", flush=True)
    return None not in ids_by_reason and (subject == "server" or pass_rate >= MIN_CLIENT_PASS_RATE)


def run_suite(suite: str, options: argparse.Namespace) -> bool:
    source_directory, is_client = fetch_source(options.redis_py), options.subject == "client"
    server = (
        create_module_server() if is_client else create_keyrail_server("--snapshot", "dump.rdb")
    )
    with server:
        client = "keyrail" if is_client else "stock"
        results = run_tests(source_directory, suite, client, server.url, options.pytest_args)
    if options.no_reference:
        return "failed" not in results.values()
    with create_module_server() as server:
        reference = run_tests(source_directory, suite, "stock", server.url, options.pytest_args)
    return report_differences(suite, reference, results, options.subject)


def main() -> None:
    options = parse_arguments()
    suites = options.suite or (list(SUITES) if options.subject == "client" else ["blocking"])
    print(f"redis-py {options.redis_py}", flush=True)
    failed_suites = [suite for suite in suites if not run_suite(suite, options)]
    sys.exit(bool(failed_suites))


if __name__ == "__main__":
    main()
