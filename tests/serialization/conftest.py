import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

TOOLS_DIRECTORY = Path(__file__).parents[2] / "tools"


@pytest.fixture
def run_script(redis_url, tmp_path):
    """Run Python source in a new process, with KEYRAIL_URL set, and return its output."""

    def run_script(source):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        result = subprocess.run(
            [sys.executable, "script.py"],
            cwd=tmp_path,
            env=os.environ | {"KEYRAIL_URL": redis_url, "PYTHONPATH": str(TOOLS_DIRECTORY)},
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run_script
