"""The pytest plugin that is loaded into a run of redis-py's tests.

It confines the run to the server under test, and writes each test's result to a JSON file.
"""

import errno
import json
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pytest

from compat.redis_py.suite import get_test_name

_SERVER = urlsplit(os.environ["COMPAT_SERVER_URL"])
_SERVER_ADDRESSES = {(_SERVER.hostname, _SERVER.port)}
if _SERVER.hostname == "127.0.0.1":
    _SERVER_ADDRESSES.add(("localhost", _SERVER.port))

_refused_addresses: list[object] = []
_results: dict[str, str] = {}


def _refuse_other_addresses(event: str, args: tuple[Any, ...]) -> None:
    if event == "socket.connect":
        address = args[1][:2]
    elif event == "socket.getaddrinfo":
        address = args[:2]
    else:
        return
    if address not in _SERVER_ADDRESSES:
        _refused_addresses.append(address)
        raise ConnectionRefusedError(errno.ECONNREFUSED, "not the server under test")


sys.addaudithook(_refuse_other_addresses)

if os.environ["COMPAT_CLIENT"] == "keyrail":
    import keyrail.redis

    keyrail.redis.install()


def pytest_runtest_setup(item: pytest.Item) -> None:
    if get_test_name(item.nodeid) in os.environ["COMPAT_SKIPPED_TESTS"].split():
        pytest.skip("excluded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if _refused_addresses:
        _refused_addresses.clear()
        report.outcome = "skipped"
        report.longrepr = (str(item.path), 0, "connects to an address other than the server's")
    if _results.get(item.nodeid, "passed") == "passed":
        # A test that redis-py expects to fail passes only by chance, so it is not compared.
        _results[item.nodeid] = "skipped" if hasattr(report, "wasxfail") else report.outcome
    return report


def pytest_sessionfinish() -> None:
    Path(os.environ["COMPAT_RESULTS_FILE"]).write_text(json.dumps(_results))
