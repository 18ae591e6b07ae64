import os
import re
import subprocess
import sys
from pathlib import Path

from keyrail.integrations import pytest as plugin

MANUAL_PAGE = Path(__file__).parents[2] / "docs/guide/testing.md"

USER_TESTS = """
from datetime import timedelta
import asyncio, pytest, redis

def test_clock(keyrail_client, keyrail_url, keyrail_clock):
    keyrail_client.set("short", "v", ttl=60)
    keyrail_client.set("long", "v", ttl=3600)
    keyrail_clock.advance(timedelta(minutes=1))
    assert redis.from_url(keyrail_url).dbsize() == 1
    with pytest.raises(ValueError):
        keyrail_clock.advance(-1)

def test_each_test_starts_empty(keyrail_client):
    assert keyrail_client.get("long") is None

@pytest.mark.asyncio
async def test_async_client_under_pytest_asyncio(keyrail_async_client, keyrail_client):
    await keyrail_async_client.set("k", "v")
    assert keyrail_client.get("k") == "v"

def test_async_client_under_another_runner(keyrail_async_client):
    assert asyncio.run(keyrail_async_client.incr("n")) == 1
"""

APPLICATION = """
import os, keyrail

db = keyrail.connect()
cache = keyrail.Cache(os.environ["CACHE_URL"], local=100, timeout=10)

@cache.cached(ttl=600)
def load_count() -> int:
    return db.incr("loads")
"""

APPLICATION_TESTS = """
import time, pytest
from conftest import application

@pytest.mark.parametrize("repetition", range(3))
def test_data_local_tier_and_clock_are_reset(repetition, keyrail_client, keyrail_clock):
    assert abs(keyrail_clock.time() - time.time()) < 60
    hit_count, deadline = application.load_count.stats().local_hits, time.monotonic() + 30
    while application.load_count.stats().local_hits == hit_count:
        assert application.load_count() == 1 and time.monotonic() < deadline
    assert keyrail_client.get("loads") == "1"
    keyrail_clock.advance(120)

def test_data_is_reset_without_a_fixture():
    assert application.db.get("loads") is None

def test_outage_bypasses_the_cache_only_while_it_lasts(keyrail_outage):
    region = application.cache.region("r", ttl=60)
    region.put(1, "cached")
    with keyrail_outage():
        assert [region.get(1, lambda key: "loaded") for _ in range(5)] == ["loaded"] * 5
    assert region.get(1, lambda key: "loaded") == "cached"
"""


def run_pytest(directory, files):
    for name, text in files.items():
        (directory / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error::ResourceWarning"]
    environment = os.environ | {"KEYRAIL_URL": "an address that must not be used"}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_fixtures_are_available_without_configuration(tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", MANUAL_PAGE.read_text(), re.DOTALL | re.MULTILINE)
    files = {"test_user.py": USER_TESTS, "test_manual.py": "\n".join(blocks)}
    assert "8 passed" in run_pytest(tmp_path, files)


def test_application_that_connects_at_import_gets_a_reset_server(tmp_path):
    files = {
        "pytest.ini": "[pytest]\nkeyrail_env = KEYRAIL_URL CACHE_URL",
        "application.py": APPLICATION,
        "conftest.py": "import application",
        "test_application.py": APPLICATION_TESTS,
    }
    assert "5 passed" in run_pytest(tmp_path, files)


def test_hook_does_not_use_the_wrapper_option_that_pluggy_1_0_rejects():
    options = plugin.pytest_load_initial_conftests.pytest_impl
    assert (options["hookwrapper"], options["wrapper"]) == (True, False)
