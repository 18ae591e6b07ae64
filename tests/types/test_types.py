import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE_DIRECTORY = Path(__file__).parent
SAMPLE_FILES = [str(path) for path in SAMPLE_DIRECTORY.glob("*.py") if path != Path(__file__)]


@pytest.mark.parametrize(
    "checker",
    [
        ["mypy", "--strict"],
        ["pyright", "--pythonpath", sys.executable, "--project", str(SAMPLE_DIRECTORY)],
    ],
    ids=lambda checker: checker[0],
)
def test_type_checkers_infer_expected_public_types(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # no check for a newer release
    command = [sys.executable, "-m", *checker, *SAMPLE_FILES]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=SAMPLE_DIRECTORY.parents[1]
    )
    assert result.returncode == 0, result.stdout + result.stderr
