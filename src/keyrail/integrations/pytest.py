"""The pytest plugin. Each test that uses one of these fixtures starts with an empty server.

By default each test gets its own server. The ini option `keyrail_env` starts one server before
collection instead, for an application that creates its client and cache when it is imported.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

import pytest

import keyrail
from keyrail.client import get_core

if TYPE_CHECKING:
    from keyrail.cache.core import CacheCore
    from keyrail.server.background import BackgroundServer, ServerClock

_SHARED_SERVER = pytest.StashKey["BackgroundServer"]()
_CACHE_TIMEOUT_SECONDS = 10  # a test must not see an outage because the machine is busy


def pytest_addoption(parser: pytest.Parser) -> None:
    help_text = "environment variables that keyrail sets to a test server's URL before collection"
    parser.addini("keyrail_env", help_text, type="args")


# pytest imports this module in every project, and pluggy 1.0 rejects `wrapper=True`.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Iterator[None]:
    """Start the shared server before a conftest.py or pytest-django imports the application."""
    if variable_names := early_config.getini("keyrail_env"):
        resources = ExitStack()
        early_config.add_cleanup(resources.close)
        server = early_config.stash[_SHARED_SERVER] = resources.enter_context(_create_server())
        monkeypatch = resources.enter_context(pytest.MonkeyPatch.context())
        for name in variable_names:
            monkeypatch.setenv(name, server.url)
        early_config.pluginmanager.register(_SharedServerPlugin(server))
    yield


class _SharedServerPlugin:
    def __init__(self, server: BackgroundServer) -> None:
        self._server = server

    @pytest.fixture(autouse=True)
    def _keyrail_reset(self) -> None:
        self._server.reset()
        for core in _list_cache_cores():
            core.reset_local_state()


@pytest.fixture
def keyrail_server(pytestconfig: pytest.Config) -> Iterator[BackgroundServer]:
    """An empty Redis-compatible server on a free loopback port, with `url`, `host` and `port`."""
    if shared_server := pytestconfig.stash.get(_SHARED_SERVER, None):
        yield shared_server
    else:
        with _create_server() as server:
            yield server


@pytest.fixture
def keyrail_url(keyrail_server: BackgroundServer) -> str:
    """The `redis://` URL of this test's server, for any client or child process."""
    return keyrail_server.url


@pytest.fixture
def keyrail_client(keyrail_url: str) -> Iterator[keyrail.Client]:
    """A blocking client of this test's server."""
    with keyrail.connect(keyrail_url) as client:
        yield client


@pytest.fixture
def keyrail_async_client(keyrail_url: str) -> Iterator[keyrail.AsyncClient]:
    """An asyncio client of this test's server. It works under any plugin that runs async tests."""
    client = keyrail.connect_async(keyrail_url)
    yield client
    get_core(client).router.abort()


@pytest.fixture
def keyrail_clock(keyrail_server: BackgroundServer) -> ServerClock:
    """The clock of this test's server: `advance(seconds)` expires keys and ends timed waits."""
    return keyrail_server.clock


@pytest.fixture
def keyrail_cache(keyrail_url: str, keyrail_clock: ServerClock) -> Iterator[keyrail.Cache]:
    """A cache on this test's server, whose entries become stale and expire by `keyrail_clock`."""
    clock = keyrail_clock.time
    with keyrail.Cache(keyrail_url, clock=clock, timeout=_CACHE_TIMEOUT_SECONDS) as cache:
        yield cache


@pytest.fixture
def keyrail_outage(keyrail_server: BackgroundServer) -> Callable[[], AbstractContextManager[None]]:
    """`with keyrail_outage():` makes this test's server unreachable, and keeps its data."""

    @contextmanager
    def simulate_outage() -> Iterator[None]:
        try:
            with keyrail_server.simulate_outage():
                for core in _list_cache_cores():
                    core.clear_local_tier()
                yield
        finally:
            for core in _list_cache_cores():
                core.close_breakers()

    return simulate_outage


def _create_server() -> BackgroundServer:
    from keyrail.server.background import BackgroundServer  # keeps pytest's startup fast

    return BackgroundServer()


def _list_cache_cores() -> list[CacheCore]:
    module = sys.modules.get("keyrail.cache.core")
    return list(module.live_cores) if module else []
