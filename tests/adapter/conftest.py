import contextlib
import io
import json
import os
import sys
import uuid
from typing import NamedTuple

import pytest

import keyrail
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SentinelDeployment
from keyrail.adapter import Adapter
from keyrail.cli import app


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        url = metafunc.config.getoption("--redis-url") or os.environ.get("AINL_REDIS_URL")
        local_targets = ["memory", "redis", "redis-resp2", "sentinel", "cluster"]
        targets = [pytest.param(url, id="configured")] if url else local_targets
        metafunc.parametrize("target", targets, indirect=True, scope="module")


@pytest.fixture(scope="module")
def target(request):
    """The URL from --redis-url or AINL_REDIS_URL, or else that of each type of local deployment."""
    if "://" in request.param:
        yield request.param
    elif request.param == "memory":
        yield f"memory://{uuid.uuid4().hex}"
    elif request.param.startswith("redis"):
        yield request.getfixturevalue("real_redis").url + "?protocol=2" * ("resp2" in request.param)
    else:
        deployment_classes = {"sentinel": SentinelDeployment, "cluster": ClusterDeployment}
        with deployment_classes[request.param]() as deployment:
            yield deployment.url


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AINL_", "KEYRAIL_URL"))]:
        monkeypatch.delenv(name)


@pytest.fixture(params=["call", "call_async"])
def create_caller(request, background_loop):
    """A function that creates an adapter and returns `call(verb, *args)` for it.

    It is parametrized to use `Adapter.call` and `Adapter.call_async`.
    """
    with contextlib.ExitStack() as adapters:

        def create_caller(url=None, **options):
            if isinstance(url, str):
                options.setdefault("timeout_s", 10)
            adapter = adapters.enter_context(Adapter(url, **options))

            def call_verb(verb, *args, **kwargs):
                if request.param == "call":
                    return adapter.call(verb, kwargs or list(args))
                return background_loop.call(adapter.call_async, verb, kwargs or list(args))

            return call_verb

        yield create_caller


class ScratchNamespace(NamedTuple):
    url: str
    namespace: str
    db: keyrail.Client


@pytest.fixture
def scratch(target):
    """A temporary namespace on the target, and a client that is restricted to it."""
    namespace = f"keyrail-it:{uuid.uuid4().hex}"
    policy = keyrail.Policy(max_value_bytes=32 << 20)
    with keyrail.connect(target, namespace=namespace, timeout=10, policy=policy) as db:
        yield ScratchNamespace(target, namespace, db)
        with db.batch() as batch:
            for key in db.scan_iter():
                batch.delete(key)


class CliResult(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(capsys, monkeypatch):
    """A function that runs the `keyrail` program in this process and returns a CliResult."""

    def run_cli(*args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit_info:
            app(list(map(str, args)))
        return CliResult(exit_info.value.code, *capsys.readouterr())

    return run_cli
