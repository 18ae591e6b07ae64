"""Tests of the `keyrail serve` process: network exposure, limits and shutdown."""

import os
import re
import signal
import ssl
import subprocess
import sys

import pytest

from harness import programs, servers
from harness.calling import wait_until
from harness.certificates import create_certificate
from harness.differential import SocketClient, pack_command
from keyrail.cli.acl import acl

ENV_WITHOUT_PASSWORD = {
    name: value for name, value in os.environ.items() if name != "KEYRAIL_PASSWORD"
}

LOG_PREFIX = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z "


def get_startup_error(*options, env=ENV_WITHOUT_PASSWORD):
    command = [sys.executable, "-m", "keyrail", "serve", *map(str, options)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, env=env)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


def test_startup_errors_are_reported_on_one_line(keyrail_server_process, tmp_path):
    assert "already in use" in get_startup_error("--port", keyrail_server_process.port)
    assert "needs a password" in get_startup_error("--host", "0.0.0.0", "--port", 0)
    assert "memory value" in get_startup_error("--max-memory", "lots")
    assert "cannot read" in get_startup_error("--password-file", tmp_path / "absent")


def test_redis_cli_and_redis_benchmark_run_without_errors(keyrail_server_process):
    port = ["-p", str(keyrail_server_process.port)]
    cli, benchmark = (
        programs.find_executable(programs.REFERENCE_BUILD, role) for role in ("cli", "benchmark")
    )
    assert subprocess.check_output([cli, *port, "ping"]) == b"PONG\n"
    options = ["-t", "ping,set,get", "-n", "200", "--csv"]
    result = subprocess.run([benchmark, *port, *options], capture_output=True, check=True)
    assert (len(result.stdout.splitlines()), result.stderr) == (5, b"")


def test_tls_server_accepts_password_from_file_with_bom_and_crlf(tmp_path):
    ca_file, pem_file = create_certificate(tmp_path)
    (tmp_path / "password").write_bytes("\ufeffsécret\r\n".encode())
    options = ["--tls-cert", str(pem_file), "--password-file", str(tmp_path / "password")]
    context = ssl.create_default_context(cafile=ca_file)
    with servers.create_keyrail_server(*options) as server:
        with pytest.raises(EOFError):
            SocketClient(server.port)("PING")
        client = SocketClient(server.port)
        client.socket = context.wrap_socket(client.socket, server_hostname=servers.HOST)
        assert client("PING").value.startswith(b"NOAUTH")
        client("AUTH", "sécret")
        large_value = os.urandom(8 << 20)
        assert client("ECHO", large_value) == large_value


def test_client_over_limit_is_disconnected_without_affecting_others():
    limits = ["maxclients=3", "normal-output-limit=4mb", "pubsub-output-limit=1mb"]
    limits += ["client-query-buffer-limit=2mb"]
    with servers.create_keyrail_server(*(f"--config={limit}" for limit in limits)) as server:
        healthy_client = SocketClient(server.port)
        healthy_client("SET", "big", "x" * (1 << 20))

        def is_only_client():
            return healthy_client("CLIENT LIST").count(b"\n") == 1

        slow_reader = SocketClient(server.port)
        slow_reader.send_bytes(pack_command("GET big") * 1000)
        assert [len(slow_reader.read()) for _ in range(3)] == [1 << 20] * 3
        assert slow_reader.read().value == b"ERR client output buffer limit reached"

        transaction_client = SocketClient(server.port)
        transaction_client("MULTI")
        replies = [transaction_client("SET", "k", "x" * 900_000).value for _ in range(3)]
        assert replies[-1] == b"ERR client query buffer limit reached"

        stalled_subscriber = SocketClient(server.port)
        stalled_subscriber("SUBSCRIBE c")
        wait_until(lambda: healthy_client("PUBLISH", "c", "x" * 500_000) == 0, 30)
        stalled_subscriber.close()
        wait_until(is_only_client, 30)

        extra_clients = [SocketClient(server.port) for _ in range(3)]
        assert extra_clients[-1].read().value == b"ERR max number of clients reached"
        assert healthy_client("STRLEN big") == 1 << 20


def test_unauthenticated_client_is_disconnected_after_one_megabyte_of_unread_output():
    with servers.create_keyrail_server(
        env=ENV_WITHOUT_PASSWORD | {"KEYRAIL_PASSWORD": "secret"}
    ) as server:
        authenticated_client, unauthenticated_client = (
            SocketClient(server.port),
            SocketClient(server.port),
        )
        authenticated_client("AUTH secret")
        # An authenticated client has a higher output limit.
        authenticated_client.send_bytes(pack_command("ECHO", "x" * (1 << 20)) * 16)

        def is_disconnected():
            return b"output_buffer_limit_disconnections:1" in admin_client("INFO stats")

        admin_client = SocketClient(server.port)
        admin_client("AUTH secret")
        invalid_command = b"x" * 100 + b"\n"  # the error reply quotes it
        for _ in range(400):  # far more than the kernel's buffers hold
            if is_disconnected():
                break
            unauthenticated_client.send_bytes(invalid_command * 600)
        assert is_disconnected()
        assert [len(authenticated_client.read()) for _ in range(16)] == [1 << 20] * 16


@pytest.mark.parametrize("is_script_running", [False, True])
def test_sigterm_shuts_down_cleanly(is_script_running):
    with servers.create_keyrail_server("--config", "busy-reply-threshold=10") as server:
        client, second_client = SocketClient(server.port), SocketClient(server.port)
        client("PING")
        if is_script_running:
            client.send("EVAL 'while true do end' 0")
            wait_until(lambda: second_client("PING").value.startswith(b"BUSY"), 30)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
        [line] = server.log_file.read_text().splitlines()
        assert line.endswith(f" INFO keyrail is ready on 127.0.0.1:{server.port}")


def test_sighup_does_not_stop_the_server():
    with servers.create_keyrail_server() as server:
        client = SocketClient(server.port)
        client("SET k v")
        server.process.send_signal(signal.SIGHUP)
        assert [client("GET k"), SocketClient(server.port)("GET k")] == [b"v", b"v"]


def test_every_log_line_has_a_timestamp_and_a_level():
    with servers.create_keyrail_server() as server:
        SocketClient(server.port)("EVAL", r"redis.log(redis.LOG_WARNING, 'first\nsecond')", 0)
        ready_message = f"INFO keyrail is ready on 127.0.0.1:{server.port}"
        lines = (ready_message, "WARNING first", "WARNING second")
        assert re.fullmatch(
            "".join(f"{LOG_PREFIX}{line}\n" for line in lines), server.log_file.read_text()
        )


@pytest.mark.parametrize("text", ["hunter2 \n", "\thunter2"])
def test_password_file_with_surrounding_whitespace_is_rejected(tmp_path, text):
    (tmp_path / "password").write_text(text)
    message = get_startup_error("--port", 0, "--password-file", tmp_path / "password")
    assert "starts or ends with whitespace" in message
    assert "hunter2" not in message


def test_whitespace_around_the_password_variable_is_reported():
    assert "line break" in get_startup_error(
        "--port", 0, env=ENV_WITHOUT_PASSWORD | {"KEYRAIL_PASSWORD": "hunter2\n"}
    )
    with servers.create_keyrail_server(
        env=ENV_WITHOUT_PASSWORD | {"KEYRAIL_PASSWORD": "hunter2 "}
    ) as server:
        assert SocketClient(server.port)("AUTH", "hunter2 ").value == b"OK"
        assert (
            "WARNING KEYRAIL_PASSWORD starts or ends with whitespace" in server.log_file.read_text()
        )


def test_invalid_acl_passwords_file_reports_line_and_column(tmp_path):
    (path := tmp_path / "passwords.json").write_text('{\n  "shop": "hunter2"\n  "b": "c"}')
    with pytest.raises(SystemExit, match="line 3 column 3") as exc_info:
        acl(namespace="shop", passwords=path)
    assert "hunter2" not in str(exc_info.value)
