"""Find Valkey's TCL suite, and run one unit of it against a server."""

import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

from harness import programs, servers

VALKEY_VERSION = "8.1.4"
ARCHIVE_URL = f"https://github.com/valkey-io/valkey/archive/refs/tags/{VALKEY_VERSION}.tar.gz"
DENIED_TAGS = "-needs:debug -needs:repl -needs:save -needs:config-maxmemory -needs:pfdebug -slow"
OPTIONS = ["--singledb", "--ignore-encoding", "--ignore-digest", "--durable", "--no-latency"]
SELF_STARTING_UNITS = ("acl", "acl-v2", "auth")
"""The suite skips these on an external server, so it starts their servers through `launcher`."""

_EVENT = re.compile(r"^\[(ok|err|skip|ignore|exception|TIMEOUT|\d+/\d+ done)\]: ?", re.M)


def get_suite_directory() -> Path:
    """Return the Valkey source tree that KEYRAIL_VALKEY_SUITE names, or a cached download."""
    configured_path = os.environ.get("KEYRAIL_VALKEY_SUITE")
    path = Path(configured_path) if configured_path else programs.CACHE_DIRECTORY / "valkey-suite"
    if not configured_path and not path.exists():
        _download_suite(path)
    if not (path / "tests" / "test_helper.tcl").exists():
        sys.exit(f"{path} is not a Valkey source tree: it has no tests/test_helper.tcl")
    return path


def _download_suite(path: Path) -> None:
    try:
        with urllib.request.urlopen(ARCHIVE_URL, timeout=60) as response:
            archive = io.BytesIO(response.read())
    except OSError as error:
        sys.exit(
            f"could not fetch {ARCHIVE_URL} ({error}). Unpack it and set KEYRAIL_VALKEY_SUITE."
        )
    with tarfile.open(fileobj=archive) as tar:
        tar.extractall(path.parent, filter="data")
    (path.parent / f"valkey-{VALKEY_VERSION}").rename(path)


def read_version(suite_directory: Path) -> str:
    match = re.search(r'VALKEY_VERSION "(.+)"', (suite_directory / "src" / "version.h").read_text())
    return match[1] if match else "unknown"


@dataclass
class UnitResult:
    passed: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # each with the suite's error output
    excluded: list[str] = field(default_factory=list)
    ignored: int = 0  # by the suite's own tags


def run_unit(
    suite_directory: Path, unit: str, port: int, options: list[str], timeout: int
) -> UnitResult:
    """Run `unit` against the server on `port`. Abort if a test takes over `timeout` seconds.

    For one of SELF_STARTING_UNITS, `port` only selects the range of the servers' ports.
    """
    command = ["tclsh", "tests/test_helper.tcl", "--single", f"unit/{unit}"]
    if unit in SELF_STARTING_UNITS:
        command += ["--clients", "1", "--tags", f"{DENIED_TAGS} -repl"]
    else:
        command += ["--host", servers.HOST, "--port", str(port), "--tags", DENIED_TAGS]
    command += ["--timeout", str(timeout)]
    base_port = 20_000 + port % 8000  # derived from `port`, so that concurrent runs differ
    command += ["--baseport", str(base_port), *OPTIONS, *options]
    with tempfile.TemporaryDirectory() as working_directory:  # the suite writes inside its own tree
        shutil.copytree(suite_directory / "tests", Path(working_directory) / "tests")
        (Path(working_directory) / "tests" / "tmp").mkdir(exist_ok=True)
        _install_launcher(Path(working_directory) / "src" / "valkey-server")
        log = Path(working_directory) / "log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                cwd=working_directory,
                env={**os.environ, "TERM": "dumb"},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                process.wait()
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        return _parse_log(log.read_text("utf-8", "replace"))


def _install_launcher(path: Path) -> None:
    launcher_command = shlex.join([sys.executable, str(Path(__file__).with_name("launcher.py"))])
    path.parent.mkdir()
    path.write_text(f'#!/bin/sh\nexec {launcher_command} "$@"\n')
    path.chmod(0o755)


def _parse_log(log: str) -> UnitResult:
    result, is_finished = UnitResult(), False
    _, *parts = _EVENT.split(log.partition("The End\n")[0])
    for event, text in zip(parts[::2], parts[1::2], strict=True):
        if event == "ok":
            result.passed.append(text.partition("\n")[0])
        elif event == "skip":
            result.excluded.append(text.partition("\n")[0])
        elif event == "ignore":
            result.ignored += 1
        elif event.endswith("done"):
            is_finished = True
        else:
            result.failed.append(text.strip())
    if not is_finished:
        result.failed.append(f"The unit did not finish:\n{log[-600:]}")
    return result
