"""Tests of protocol negotiation, authentication, TLS and Unix sockets."""

import pickle
import ssl
import tempfile
import traceback

import pytest
import redis
import uvloop

import keyrail
from harness.certificates import create_certificate
from harness.servers import create_real_server, find_free_port

PASSWORD = "a/b#c+d"
ESCAPED = "a%2Fb%23c+d"


@pytest.fixture(scope="module", params=["resp3", "no-hello"])
def password_server(request):
    legacy_options = ["--rename-command", "HELLO", "", "--rename-command", "CLIENT", ""]
    options = ["--requirepass", PASSWORD, "--user", "ann", "on", ">pw", "~*", "+get", "+select"]
    with create_real_server(
        *options, *(legacy_options if request.param == "no-hello" else [])
    ) as server:
        yield server


def test_url_password_and_database_are_applied(connect, password_server):
    db = connect(f"redis://:{ESCAPED}@127.0.0.1:{password_server.port}/2")
    db.hset("h", "f", "v")
    assert db.hgetall("h") == {"f": "v"}
    with redis.Redis(
        port=password_server.port, password=PASSWORD, db=2, protocol=2
    ) as direct_client:
        assert direct_client.delete("h") == 1


def test_restricted_account_connects_and_noperm_is_not_run(connect, password_server):
    db = connect(f"redis://ann:pw@127.0.0.1:{password_server.port}/1")
    assert db.get("k") is None
    with pytest.raises(keyrail.ServerError) as error_info:
        db.set("k", "v")
    assert (error_info.value.code, error_info.value.outcome) == ("NOPERM", "not_run")


@pytest.mark.parametrize("account", ["", ":hunter2@", "ann:hunter2@"])
def test_auth_error_does_not_contain_password(connect, password_server, account):
    db = connect(f"redis://{account}127.0.0.1:{password_server.port}")
    with pytest.raises(keyrail.AuthError) as error_info:
        db.get("k")
    assert error_info.value.outcome == "not_run"
    error_text = repr(db) + "".join(traceback.format_exception(error_info.value))
    assert b"hunter2" not in error_text.encode() + pickle.dumps(error_info.value)


def test_credentials_function_is_called_for_each_connection(connect, password_server):
    credential_values = iter([("default", "expired"), ("default", PASSWORD)])
    db = connect(password_server.url, credentials=lambda: next(credential_values))
    with pytest.raises(keyrail.AuthError):
        db.ping()
    assert db.ping()


async def test_async_credentials_function_is_awaited(password_server):
    async def get_credentials():
        return "default", PASSWORD

    async with keyrail.connect_async(password_server.url, credentials=get_credentials) as db:
        assert await db.ping()


def test_failing_credentials_function_raises_auth_error(connect, password_server):
    with pytest.raises(keyrail.AuthError, match="ZeroDivisionError"):
        connect(password_server.url, credentials=lambda: 1 / 0).ping()


def test_out_of_range_database_raises_config_error(connect, real_redis, redis_py_client):
    with pytest.raises(keyrail.ConfigError, match="refused SELECT"):
        connect(f"{real_redis.url}/99").set("k", "v")
    assert redis_py_client.info("keyspace") == {}


def test_client_name_option_sets_connection_name(connect, real_redis, redis_py_client):
    connect(f"{real_redis.url}?client_name=checkout").ping()
    assert ("checkout", "keyrail") in {
        (client_info["name"], client_info["lib-name"])
        for client_info in redis_py_client.client_list()
    }


def test_unix_socket_url_connects(connect):
    with (
        tempfile.TemporaryDirectory() as directory,  # tmp_path can be too long for a socket
        create_real_server("--unixsocket", f"{directory}/redis.sock"),
    ):
        assert connect(f"unix://{directory}/redis.sock?db=1").incr("n") == 1


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    """A TLS port whose certificate is valid only for "localhost", and the CA file."""
    certificate, port = (
        create_certificate(tmp_path_factory.mktemp("tls"), "localhost"),
        find_free_port(),
    )
    with create_real_server(*certificate.get_server_options(port)):
        yield port, certificate.ca_file


def test_tls_transfers_small_and_large_values(connect, tls_server):
    port, ca_file = tls_server
    db = connect(f"rediss://localhost:{port}?ssl_ca_certs={ca_file}")
    value = "x" * 1_000_000
    with db.batch() as batch:
        results = [(batch.set("k", value), batch.get("k")) for _ in range(12)]
    assert all(result.result() == value for _, result in results)
    context = ssl.create_default_context(cafile=ca_file)
    assert connect(f"rediss://localhost:{port}", ssl_context=context).delete("k") == 1


def test_tls_and_unix_sockets_connect_under_uvloop(tls_server):
    port, ca_file = tls_server
    with (
        tempfile.TemporaryDirectory() as directory,
        create_real_server("--unixsocket", f"{directory}/redis.sock"),
    ):
        for url in (
            f"rediss://localhost:{port}?ssl_ca_certs={ca_file}",
            f"unix://{directory}/redis.sock",
        ):
            assert uvloop.run(keyrail.connect_async(url, timeout=10).ping())


@pytest.mark.parametrize("url_template", ["127.0.0.1:{}?ssl_ca_certs={}", "localhost:{}"])
def test_tls_rejects_wrong_hostname_or_unknown_ca(connect, tls_server, url_template):
    with pytest.raises(keyrail.ConnectionFailed, match="certificate was refused") as error_info:
        connect("rediss://" + url_template.format(*tls_server)).ping()
    assert error_info.value.outcome == "not_run"
