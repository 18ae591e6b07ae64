"""Install the committed code from a wheel and from a git URL, with no extras and with each one.

Each installation gets a new environment, without the project's pins, and runs `smoke_tests.py`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from harness.postgres import PostgresCluster

ROOT = Path(__file__).parents[2]
SMOKE_TESTS = Path(__file__).with_name("smoke_tests.py")
UV = (sys.executable, "-m", "uv", "--quiet")
NO_EXTRA = "none"


def run_command(*command: str | Path, directory: Path) -> None:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("KEYRAIL_", "AINL_", "PYTHONPATH"))
    }
    subprocess.run(command, cwd=directory, env=environment, check=True)


def build_wheel(directory: Path) -> Path:
    """Build the source distribution of the last commit, and the wheel from that."""
    run_command("git", "clone", "--quiet", ROOT, "clone", directory=directory)
    run_command(*UV, "build", "clone", "--out-dir", "dist", directory=directory)
    return next(directory.glob("dist/*.whl"))


def check_installation(url: str, extra: str, python: str, store_url: str) -> None:
    """Install `extra` from `url` and test it. Raises CalledProcessError."""
    requirement = "keyrail" if extra == NO_EXTRA else f"keyrail[{extra}]"
    with tempfile.TemporaryDirectory(prefix="keyrail-") as directory_name:
        directory = Path(directory_name)
        interpreter = directory / "venv/bin/python"
        run_command(*UV, "venv", "--python", python, "venv", directory=directory)
        install_command = (*UV, "pip", "install", "--python", interpreter)
        run_command(*install_command, f"{requirement} @ {url}", directory=directory)
        run_command(interpreter, "-I", SMOKE_TESTS, extra, store_url, directory=directory)


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [NO_EXTRA, *project["optional-dependencies"]]
    parser = argparse.ArgumentParser(prog="make release-check ARGS=", description=__doc__)
    parser.add_argument("--extra", action="append", choices=extras, help="default: each one")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    options = parser.parse_args()
    failure_count = 0
    with (
        tempfile.TemporaryDirectory(prefix="keyrail-") as directory,
        PostgresCluster(fsync="off") as cluster,
    ):
        urls = {"wheel": build_wheel(Path(directory)).as_uri()}
        urls["git"] = f"git+{Path(directory, 'clone').as_uri()}"
        for source, url in urls.items():
            for extra in options.extra or extras:
                try:
                    check_installation(url, extra, options.python, cluster.url)
                    result = "ok"
                except subprocess.CalledProcessError:
                    failure_count, result = failure_count + 1, "FAILED"
                print(f"{source:6}{extra:10}{result}", flush=True)
    sys.exit(1 if failure_count else 0)


main()
