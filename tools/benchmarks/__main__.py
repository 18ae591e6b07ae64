"""`python -m benchmarks [--record] [NAME...]` runs the named suites, or all of them.

With `--record`, the results replace those in benchmarks.md, and the chart is regenerated.
"""

import importlib
import os
import pkgutil
import platform
import subprocess
import sys

import benchmarks.suites
from benchmarks import record


def run_in_subprocess(suite: str) -> str:
    """Run `suite` in a new process, echo its output as it arrives, and return that output."""
    lines = []
    command = [sys.executable, "-u", "-m", "benchmarks", "--in-process", suite]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        sys.exit(f"the suite {suite} failed")
    return "".join(lines)


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--in-process"]:
        importlib.import_module(f"benchmarks.suites.bench_{arguments[1]}").run_suite()
        return
    modules = (module.name for module in pkgutil.iter_modules(benchmarks.suites.__path__))
    suites = [name.removeprefix("bench_") for name in modules if name.startswith("bench_")]
    suites.sort(key=lambda suite: suite != "client")
    selected_suites = [argument for argument in arguments if argument != "--record"]
    if unknown_suites := set(selected_suites) - set(suites):
        sys.exit(f"no suite named {', '.join(unknown_suites)}; choose from {', '.join(suites)}")
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    for suite in selected_suites or suites:
        print(f"\n## {suite}\n", flush=True)
        output = run_in_subprocess(suite)
        if "--record" in arguments:
            record.save_results(suite, output)


if __name__ == "__main__":
    main(sys.argv[1:])
