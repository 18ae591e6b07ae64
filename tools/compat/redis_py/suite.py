"""Download redis-py's source distribution, and run its tests against one server."""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from harness import programs

Client = Literal["stock", "keyrail"]

_SUBJECTS = "commands pipeline pubsub scripting lock json bloom hash function monitor encoding"
SUITES = {
    "blocking": [f"tests/test_{subject}.py" for subject in _SUBJECTS.split()],
    "asyncio": [f"tests/test_asyncio/test_{subject}.py" for subject in _SUBJECTS.split()],
    "modules": [
        f"tests/{directory}test_{subject}.py"
        for directory in ("", "test_asyncio/")
        for subject in ("search", "timeseries")
    ],
}
_MARKERS = "not onlycluster and not replica and not ssl"


def fetch_source(version: str) -> Path:
    """Return the unpacked source distribution of redis-py `version`, downloading it once."""
    source_directory = programs.CACHE_DIRECTORY / f"redis-py-{version}"
    if not source_directory.exists():
        programs.CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=programs.CACHE_DIRECTORY) as staging_path:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            options = ["--no-binary", "redis", "--dest", staging_path]
            subprocess.run([*pip, *options, f"redis=={version}"], check=True)
            with tarfile.open(next(Path(staging_path).glob("*.tar.gz"))) as archive:
                archive.extractall(staging_path, filter="data")
            Path(staging_path, f"redis-{version}").rename(source_directory)
    return source_directory


def run_tests(
    source_directory: Path, suite: str, client: Client, url: str, pytest_args: Sequence[str] = ()
) -> dict[str, str]:
    """Run `suite` on the server at `url`. Return "passed", "failed" or "skipped" by test id.

    The tests import the redis package of `source_directory`, and flush the server.
    """
    paths = [path for path in SUITES[suite] if (source_directory / path).exists()]
    # Some of these would wait forever for a mock that keyrail never calls.
    skipped_names = read_exclusions("client") if client == "keyrail" else ()
    with tempfile.TemporaryDirectory() as directory:
        results_file = Path(directory, "results.json")
        env = {
            **os.environ,
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "COMPAT_CLIENT": client,
            "COMPAT_SKIPPED_TESTS": " ".join(skipped_names),
            "COMPAT_SERVER_URL": url,
            "COMPAT_RESULTS_FILE": str(results_file),
        }
        plugins = ["compat.redis_py.plugin", "pytest_asyncio.plugin", "pytest_timeout"]
        command = [
            *(sys.executable, "-m", "pytest", "-q", "--tb=no", "-rN", "--capture=fd"),
            *(f"-p{name}" for name in [*plugins, "no:cacheprovider"]),
            *("-o", "filterwarnings=ignore", "--redis-url", url, "--redis-mod-url", url),
            *("-m", _MARKERS, *pytest_args, *paths),
        ]
        subprocess.run(command, cwd=source_directory, env=env)
        results: dict[str, str] = json.loads(results_file.read_text())
    if not results:
        raise RuntimeError(f"no test of the {suite} suite ran")
    return results


def read_exclusions(subject: str) -> dict[str, str]:
    """Return the reason for each test name in the exclusions file of `subject`.

    A line that starts in the first column is a reason, and the indented lines after it are names.
    """
    reasons, reason = {}, ""
    for line in Path(__file__).with_name(f"{subject}_exclusions.txt").read_text().splitlines():
        if line.startswith(" "):
            reasons[line.strip()] = reason
        elif line and not line.startswith("#"):
            reason = line
    return reasons


def get_test_name(test_id: str) -> str:
    """Return `test_id` without its directory, class and parameters: `test_lock.py::test_x`."""
    path, *_, function = re.sub(r"\[.*", "", test_id, flags=re.DOTALL).split("::")
    return f"{Path(path).name}::{function}"
