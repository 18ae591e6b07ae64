import contextlib

import pytest

from harness import postgres
from harness.proxies.fault_proxy import FaultProxy


@pytest.fixture(
    params=[postgres.BUILDS[0], pytest.param(postgres.BUILDS[1], marks=pytest.mark.lanes)]
)
def build(request):
    return request.param


@pytest.fixture
def cluster(postgresql, build):
    return postgresql(build)


@pytest.fixture
def schema():
    return postgres.generate_schema_name()


@pytest.fixture
def run_sql(cluster, schema):
    """A function that runs a statement, in which `redis.` is replaced by the test's schema."""
    return lambda statement, *parameters: cluster.run_sql(
        statement.replace("redis.", f"{schema}."), *parameters
    )


@pytest.fixture
def start_gateway(cluster, schema):
    """A function that starts a gateway on the test's schema. A logged traceback fails the test."""
    with contextlib.ExitStack() as stack:
        gateways = []

        def start_gateway(*options, url=cluster.url, prelude=""):
            """`prelude` is Python source that the process runs first, to inject a fault."""
            gateway = postgres.create_gateway(url, "--schema", schema, *options)
            if prelude:
                program = f"{prelude}\nfrom keyrail.cli import main\nmain()"
                gateway.command[1:3] = "-c", program
            gateways.append(stack.enter_context(gateway))
            return gateway

        yield start_gateway
        for gateway in gateways:
            assert "Traceback" not in gateway.log_file.read_text(), gateway.log_file.read_text()


@pytest.fixture
def store_proxy(cluster):
    """A fault-injecting proxy in front of PostgreSQL. A gateway connects to its `store_url`."""
    with FaultProxy(cluster.port) as proxy:
        proxy.store_url = cluster.url.replace(str(cluster.port), str(proxy.port))
        yield proxy


@pytest.fixture
def restarting_client(cluster, schema):
    """A client of an in-process engine that reloads from PostgreSQL after each command."""
    with contextlib.closing(postgres.RestartingEngineDriver(cluster, schema)) as driver:
        yield driver.connect()
