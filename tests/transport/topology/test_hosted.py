"""The configurations in docs/guide/hosted.md, each tested against a local simulation."""

import contextlib
import sys

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import keyrail
from harness.certificates import (
    create_certificate,
    create_legacy_certificate,
    create_self_signed_certificate,
)
from harness.deployments.base import StandaloneDeployment, extend_url
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SentinelDeployment
from harness.proxies import envoy
from harness.servers import HOST, create_keyrail_server, create_real_server, find_free_port
from keyrail.doctor import examine

pytestmark = pytest.mark.topologies

PASSWORD_OPTIONS = ("--requirepass", "secret", "--masterauth", "secret")
ACCOUNT = ("default", "secret")
STRICT = "VERIFY_X509_STRICT"


def remove_commands(*names):
    return [word for name in names for word in ("--rename-command", name, "")]


@contextlib.contextmanager
def serve_tls(certificate, *options):
    """Yield the URL of a TLS server with a password and, like hosted services, without CONFIG."""
    port = find_free_port()
    options = (*certificate.get_server_options(port), *remove_commands("CONFIG"), *options)
    with create_real_server(*PASSWORD_OPTIONS, *options):
        yield f"rediss://:secret@{HOST}:{port}"


def assert_usable(connect, url):
    """Assert that commands, a transaction, a lock and cache invalidation succeed at `url`."""
    db = connect(url, timeout=10)
    db.set("n", 1)
    with db.transaction() as transaction:
        transaction.incr("n")
    with db.lock("job"):
        assert db.get("n") == "2"
    with keyrail.Cache(url, timeout=10) as cache:
        region = cache.region("numbers", int, ttl=60)
        region.invalidate(1)
        assert [region.get(1, lambda _: 7), region.get(1, lambda _: 8)] == [7, 7]
        region.invalidate(1)
        assert region.get(1, lambda _: 9) == 9


def assert_certificate_refused(connect, url, remedy):
    for attempt in (lambda: connect(url, timeout=10).get("n"), lambda: examine(url, timeout=10)):
        with pytest.raises(keyrail.ConnectionFailed, match=f"was refused.*{remedy}") as error_info:
            attempt()
        assert error_info.value.outcome == "not_run"


def get_checks(url, name):
    report = examine(url, timeout=10)
    checks = [*report.findings, *report.not_checked, *report.passed]
    return [check for check in checks if check.name == name]


@pytest.fixture(scope="module")
def serverless():
    """ElastiCache Serverless: a TLS cluster without WAIT."""
    options = [*PASSWORD_OPTIONS, *remove_commands("WAIT", "CONFIG", "KEYS")]
    with ClusterDeployment(*options, replicas=0, certified_for=HOST, account=ACCOUNT) as cluster:
        yield cluster


def test_a_cluster_without_wait_refuses_every_write_and_stores_no_cache_entry(connect, serverless):
    url = extend_url(serverless.url, "default:secret")
    serverless.flush_all()
    with pytest.raises(keyrail.UnsupportedError, match=r"\?confirm_writes=false") as error_info:
        connect(url, timeout=10).set("k", "v")
    assert error_info.value.outcome == "not_run"
    with keyrail.Cache(url, timeout=10) as cache:
        region = cache.region("numbers", int, ttl=60)
        assert [region.get(1, lambda _: 7), region.get(1, lambda _: 8)] == [7, 8]
        with pytest.raises(keyrail.UnsupportedError, match="confirm_writes=False"):
            region.invalidate(1)
    assert [serverless.send_command(node, "DBSIZE") for node in serverless.nodes] == [0, 0, 0]
    (check,) = get_checks(url, "confirmation")
    assert (check.status, "?confirm_writes=false" in check.fix) == ("finding", True)


def test_elasticache_serverless_accepts_writes_without_confirmation(connect, serverless):
    url = extend_url(serverless.url, "default:secret", confirm_writes="false")
    assert_usable(connect, url)
    assert [check.status for check in get_checks(url, "confirmation")] == ["ok"]


def test_cache_fills_stop_when_wait_is_revoked():
    with SentinelDeployment(replicas=0) as server, keyrail.Cache(server.url, timeout=10) as cache:
        region = cache.region("numbers", int, ttl=60)
        assert [region.get(1, lambda _: 7), region.get(1, lambda _: 8)] == [7, 7]
        server.send_command(server.primary, "ACL", "SETUSER", "default", "-wait")
        pytest.raises(keyrail.Error, region.invalidate, 1)  # it may have been sent
        pytest.raises(keyrail.UnsupportedError, region.invalidate, 1)
        assert [region.get(2, lambda _: 7), region.get(2, lambda _: 8)] == [7, 8]


def test_elasticache_and_memorydb_commands_succeed_with_an_acl_user(connect):
    account = ["--user", "app", "on", ">pw", "~*", "&*", "+@all", *remove_commands("CONFIG")]
    with ClusterDeployment(*account, certified_for=HOST) as cluster:
        assert_usable(connect, extend_url(cluster.url, "app:pw"))
        assert connect(cluster.url, credentials=lambda: ("app", "pw"), timeout=10).incr("n") == 3


def test_azure_cluster_commands_succeed_with_ssl_server_hostname(connect):
    settings = {"replicas": 0, "certified_for": "localhost", "account": ACCOUNT}
    with ClusterDeployment(*PASSWORD_OPTIONS, **settings) as cluster:
        url = extend_url(cluster.url.replace(HOST, "localhost"), ":secret")
        assert_certificate_refused(connect, url, "ssl_server_hostname")
        assert_certificate_refused(
            connect, extend_url(url, ssl_server_hostname="other.invalid"), ""
        )
        assert_usable(connect, extend_url(url, ssl_server_hostname="localhost"))
        assert connect(extend_url(url, ssl_check_hostname="False"), timeout=10).get("n") == "2"


def test_memorystore_certificate_is_accepted_without_strict_verification(connect, tmp_path):
    certificate = create_legacy_certificate(tmp_path)
    with serve_tls(certificate) as url:
        assert_certificate_refused(
            connect, extend_url(url, ssl_exclude_verify_flags=STRICT), "ca_certs"
        )
        url = extend_url(url, ssl_ca_certs=str(certificate.ca_file))
        if sys.version_info < (3, 13):  # later versions set the flag by default
            url = extend_url(url, ssl_include_verify_flags=STRICT)
        assert_certificate_refused(connect, url, f"ssl_exclude_verify_flags={STRICT}")
        assert_usable(connect, extend_url(url, ssl_exclude_verify_flags=STRICT))


def test_heroku_self_signed_certificate_needs_ssl_cert_reqs_none(connect, tmp_path):
    with serve_tls(create_self_signed_certificate(tmp_path)) as url:
        assert_certificate_refused(connect, url, "ssl_cert_reqs=none")
        assert_certificate_refused(connect, extend_url(url, ssl_cert_reqs="optional"), "")
        url = extend_url(url, ssl_cert_reqs="none", max_connections="4")
        assert_usable(connect, url)
        assert [check.status for check in get_checks(url, "tls")] == ["finding"]


def test_redis_cloud_commands_succeed_with_an_encrypted_client_key(connect, tmp_path):
    certificate, client_issuer = create_certificate(tmp_path), trustme.CA()
    client_certificate = client_issuer.issue_cert("client.invalid")
    key = serialization.load_pem_private_key(client_certificate.private_key_pem.bytes(), None)
    encryption = serialization.BestAvailableEncryption(b"passphrase")
    files = {name: tmp_path / name for name in ("ssl_certfile", "ssl_keyfile")}
    files["ssl_keyfile"].write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    client_certificate.cert_chain_pems[0].write_to_path(files["ssl_certfile"])
    client_issuer.cert_pem.write_to_path(client_ca := tmp_path / "client-ca.pem")
    options = ["--tls-auth-clients", "yes", "--tls-ca-cert-file", str(client_ca)]
    with serve_tls(certificate, *options, *remove_commands("WAIT")) as url:
        url = extend_url(url, ssl_ca_data=certificate.ca_file.read_text())
        url = extend_url(url, **{name: str(path) for name, path in files.items()})
        with pytest.raises(keyrail.ConfigError, match="cannot load ssl_certfile, ssl_keyfile"):
            keyrail.connect(url)
        assert_usable(connect, extend_url(url, ssl_password="passphrase"))


def test_upstash_calls_succeed_without_wait_hello_client_and_command(connect, tmp_path):
    certificate = create_certificate(tmp_path)
    with serve_tls(certificate, *remove_commands("WAIT", "HELLO", "CLIENT", "COMMAND")) as url:
        url = extend_url(url, ssl_ca_certs=str(certificate.ca_file), socket_timeout="5")
        assert_usable(connect, url)
        assert [check.status for check in get_checks(url, "tls")] == ["ok"]


@pytest.mark.parametrize("build", envoy.BUILDS)
def test_doctor_recognizes_envoy(real_redis, build):
    with envoy.create_envoy(build, [real_redis.port], password="secret") as proxy:
        report = examine(extend_url(proxy.url, ":secret"), timeout=10)
    assert report.findings == []
    assert "proxy" in {check.name for check in report.passed}


@pytest.mark.parametrize(
    ("command", "status", "expected_text"),
    [
        ("HELLO", "ok", "forbids HELLO"),
        ("CLIENT", "ok", "forbids CLIENT"),
        ("INFO", "ok", "forbids INFO"),
        ("EVAL", "finding", "no scripting"),
        ("EVALSHA", "finding", "no scripting"),
        ("COMMAND", "not_checked", "forbids COMMAND INFO"),
    ],
)
def test_doctor_reports_a_missing_command(command, status, expected_text):
    with create_real_server(*remove_commands(command)) as server:
        (check,) = get_checks(server.url, "commands")
    assert (check.status, expected_text in check.detail) == (status, True)


def test_doctor_reports_an_account_without_scripting():
    with StandaloneDeployment() as server:
        server.send_command(server.nodes[0], "ACL", "SETUSER", "default", "-@scripting")
        assert "may not run scripts" in get_checks(server.url, "commands")[0].detail


def test_doctor_suggests_tls_when_the_server_closes_the_connection(tmp_path):
    with (
        serve_tls(create_certificate(tmp_path)) as url,
        pytest.raises(keyrail.ConnectionFailed, match="rediss://"),
    ):
        examine(url.replace("rediss", "redis"), timeout=10)


def test_doctor_recognizes_the_keyrail_server():
    with create_keyrail_server() as server:
        report = examine(server.url, timeout=10)
    assert (report.server, report.version, report.not_checked) == (
        "keyrail",
        keyrail.__version__,
        [],
    )
    fixes = {check.name: check.fix for check in report.findings}
    assert fixes.keys() == {"default-user", "account"}
    assert "--password-file" in fixes["default-user"]
    assert any("in memory only" in check.detail for check in report.passed)
