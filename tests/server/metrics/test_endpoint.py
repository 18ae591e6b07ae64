"""/metrics, /health and /ready of `keyrail serve --metrics-port`."""

import contextlib
import signal
import socket
import subprocess
import sys

import pytest

from harness import postgres, servers
from harness.calling import wait_until
from harness.differential import SocketClient
from harness.metrics import MetricsClient
from harness.proxies.fault_proxy import FaultProxy
from keyrail.server.frontends.tcp_server import create_listener
from keyrail.server.metrics import endpoint


@contextlib.contextmanager
def start_server(*options):
    """Yield a `keyrail serve` process, whose `http` attribute is a client of its metrics port."""
    port = servers.find_free_port()
    with servers.create_keyrail_server("--metrics-port", str(port), *options) as server:
        server.http = MetricsClient(port)
        yield server
        assert "Traceback" not in server.log_file.read_text()


def wait_for_state(server, state):
    expected_response = (200 if state == "ready" else 503, f"{state}\n")
    wait_until(lambda: server.http.request("/ready") == expected_response, postgres.TIMEOUT_SECONDS)
    assert server.http.request("/health")[0] == 200


@pytest.fixture(scope="module")
def server():
    with start_server("--config", "busy-reply-threshold=1", "--max-memory", "64mb") as server:
        wait_for_state(server, "ready")
        yield server


def test_metrics_count_commands_clients_keys_and_memory_without_user_data(server):
    client = SocketClient(server.port)
    for request in ("CONFIG RESETSTAT", "SET hunter2 hunter2 EX 100", "GET hunter2", "GET absent"):
        client(request)
    for request in ("INCR hunter2", "GET", "hunter2", "AUTH hunter2 hunter2"):
        assert client(request).marker == "-"
    samples = server.http.read_samples()
    expected_samples = {
        'keyrail_role{role="owner"}': 1,
        'keyrail_role{role="standby"}': 0,
        "keyrail_ready": 1,
        'keyrail_commands_total{command="get"}': 2,
        'keyrail_commands_rejected_total{command="get"}': 1,
        'keyrail_commands_failed_total{command="incr"}': 1,
        'keyrail_acl_denials_total{reason="auth"}': 1,
        'keyrail_keys{db="0"}': 1,
        'keyrail_expiring_keys{db="0"}': 1,
        "keyrail_keyspace_misses_total": 1,
        "keyrail_memory_max_bytes": 64 << 20,
    }
    assert {name: samples[name] for name in expected_samples} == expected_samples
    assert samples["keyrail_connected_clients"] >= 1
    assert samples['keyrail_commands_duration_seconds_total{command="set"}'] > 0
    assert 0 < samples["keyrail_memory_used_bytes"] < samples["process_resident_memory_bytes"]
    assert "hunter2" not in server.http.request("/metrics")[1]


def test_endpoints_answer_while_a_script_blocks_the_server(server):
    connection_count = server.http.read_samples()["keyrail_connections_total"]
    client = SocketClient(server.port)
    client.send("EVAL", "while true do end", 0)
    wait_for_state(server, "busy")
    samples = server.http.read_samples()
    assert (samples["keyrail_ready"], samples["keyrail_connections_total"]) == (0, connection_count)
    assert samples["keyrail_statistics_age_seconds"] >= 1
    SocketClient(server.port)("SCRIPT KILL")
    wait_for_state(server, "ready")
    assert server.http.read_samples()["keyrail_connections_total"] == connection_count + 2


def test_probes_may_use_head_options_or_a_query(server):
    assert server.http.request("/ready", "HEAD") == (200, "")
    assert server.http.request("/ready?verbose", "OPTIONS") == (200, "ready\n")
    assert server.http.request("/other")[0] == 404


def test_metrics_port_binds_to_loopback_by_default(server):
    assert f"metrics on 127.0.0.1:{server.http.port}" in server.log_file.read_text()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--metrics-port", "70000"], "--metrics-port must be from 0 to 65535, not 70000"),
        (["--metrics-host", "127.0.0.1"], "--metrics-host needs --metrics-port"),
    ],
)
def test_invalid_metrics_option_is_named(options, expected_message):
    command = [sys.executable, "-m", "keyrail", "serve", "--port", "0", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (1, f"keyrail serve: {expected_message}\n")


def test_silent_connections_are_limited_and_time_out(monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(endpoint._RequestHandler, "timeout", 1)
    listener = create_listener(servers.HOST, 0)
    address = listener.getsockname()
    with (
        endpoint.serve_metrics(listener, lambda: None),
        socket.create_connection(address, 30) as silent_socket,
    ):
        with pytest.raises(ConnectionError):
            MetricsClient(address[1]).request("/health")
        assert silent_socket.recv(1) == b""

        def is_loading():
            with contextlib.suppress(ConnectionError):
                return MetricsClient(address[1]).request("/ready") == (503, "loading\n")

        wait_until(is_loading)


def test_only_the_owner_is_ready_through_a_failover_and_an_outage(postgresql):
    cluster, schema = postgresql(postgres.BUILDS[0]), postgres.generate_schema_name()
    with FaultProxy(cluster.port) as proxy, contextlib.ExitStack() as stack:
        url = cluster.url.replace(str(cluster.port), str(proxy.port))
        owner = stack.enter_context(start_server("--store", url, "--schema", schema))
        wait_for_state(owner, "ready")
        standby = stack.enter_context(start_server("--store", url, "--schema", schema))
        wait_for_state(standby, "standby")
        samples = standby.http.read_samples()
        assert (samples['keyrail_role{role="standby"}'], samples["keyrail_ready"]) == (1, 0)

        client = SocketClient(owner.port)
        for _ in range(3):
            client("INCR counter")
        samples = owner.http.read_samples()
        assert samples['keyrail_commit_latency_seconds_bucket{le="+Inf"}'] == 3
        assert samples["keyrail_commit_latency_seconds_sum"] > 0

        owner.process.send_signal(signal.SIGTERM)
        assert owner.process.wait(postgres.TIMEOUT_SECONDS) == 0
        wait_for_state(standby, "ready")
        assert standby.http.read_samples()['keyrail_keys{db="0"}'] == 1

        proxy.refuse_connections()
        wait_for_state(standby, "disconnected")
