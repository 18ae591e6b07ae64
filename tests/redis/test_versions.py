"""The oldest supported redis-py. Everywhere else, tests run on the newest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import packages
from keyrail.extras import EXTRAS

DIRECTORY = Path(__file__).parent


@pytest.mark.lanes
@pytest.mark.timeout(600)
def test_this_directory_passes_on_the_oldest_supported_redis_py():
    version = packages.OLDEST_REDIS_PY.removeprefix("redis==")
    assert EXTRAS["redis"][1].startswith(f"redis>={version.removesuffix('.0')},")
    env = os.environ | {"PYTHONPATH": packages.install_oldest_redis_py()}
    program = f"import redis; assert redis.__version__ == '{version}'"
    subprocess.run([sys.executable, "-c", program], env=env, check=True)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not lanes", DIRECTORY]
    subprocess.run(command, env=env, cwd=DIRECTORY.parents[1], check=True)
