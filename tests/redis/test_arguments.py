"""Each of redis-py's arguments is applied or refused."""

import inspect
import socket
import ssl

import pytest
import redis
from redis.cache import CacheConfig

import keyrail
import keyrail.redis
from harness.certificates import create_certificate
from harness.servers import HOST, create_real_server, find_free_port
from keyrail.redis import arguments as arguments_module

# docs/reference/redis-py.md says what becomes of each of these.
ACCEPTED_ARGUMENTS = """
    host port unix_socket_path db username password credential_provider client_name protocol
    legacy_responses encoding encoding_errors decode_responses connection_pool max_connections
    single_connection_client auto_close_connection_pool lib_name lib_version driver_info
    socket_timeout socket_connect_timeout socket_keepalive socket_keepalive_options socket_read_size
    retry retry_on_error retry_on_timeout health_check_interval event_dispatcher metadata_resolver
    ssl ssl_keyfile ssl_certfile ssl_cert_reqs ssl_include_verify_flags ssl_exclude_verify_flags
    ssl_ca_certs ssl_ca_path ssl_ca_data ssl_check_hostname ssl_password ssl_min_version ssl_ciphers
    maint_notifications_config oss_cluster_maint_notifications_handler
"""


def test_every_argument_of_redis_py_is_accounted_for():
    known_names = {*ACCEPTED_ARGUMENTS.split(), *arguments_module._REFUSED_ARGUMENTS}
    for client_class in (redis.Redis, redis.asyncio.Redis):
        assert set(inspect.signature(client_class).parameters) <= known_names


@pytest.mark.parametrize(
    "arguments",
    [
        {"cache_config": CacheConfig(), "protocol": 3},
        {"redis_connect_func": print},
        {"ssl_validate_ocsp": True, "ssl": True},
        {"socket_timeout": 0},
        {"namespace": ""},
        {"policy": "read-only"},
        {"read_from": "nearest"},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_argument_that_cannot_be_applied_is_refused(arguments):
    with pytest.raises(keyrail.ConfigError, match=next(iter(arguments)).removesuffix("_config")):
        keyrail.redis.Redis(**arguments)


def test_unknown_argument_is_refused(api):
    with pytest.raises(TypeError, match="namespce"):
        api.from_url("memory://", namespce="shop")


def test_connection_class_with_its_own_transport_is_refused():
    class TunnelConnection(redis.Connection):
        def _connect(self):
            raise NotImplementedError

    with pytest.raises(keyrail.ConfigError, match="TunnelConnection"):
        keyrail.redis.ConnectionPool(connection_class=TunnelConnection)


def test_connection_subclass_is_told_of_disconnects(redis_url):
    disconnected_ports = []

    class NotifyingConnection(redis.Connection):  # as kombu defines one
        def disconnect(self, *args):
            if self._sock is not None:
                disconnected_ports.append(self.port)
            super().disconnect(*args)

    pool = keyrail.redis.ConnectionPool.from_url(redis_url, connection_class=NotifyingConnection)
    connection = pool.get_connection()
    assert isinstance(connection, keyrail.redis.Connection)
    pool.disconnect()
    assert disconnected_ports == [connection.port]


def test_stock_pool_is_replaced_and_left_unchanged(api, adopt, proxy):
    stock_api = redis if api is keyrail.redis else redis.asyncio
    pool = stock_api.BlockingConnectionPool(host=HOST, port=proxy.port, db=2, timeout=3)
    clients = [adopt(api.Redis.from_pool(pool)) for _ in range(3)]
    assert [client.client_info()["db"] for client in clients] == [2, 2, 2]
    assert (proxy.accepted_count, pool.connection_class) == (1, stock_api.Connection)


@pytest.mark.parametrize(
    ("url", "expected_arguments", "topology"),
    [
        ("memory://a?decode_responses=1&timeout=3", {"socket_timeout": 3.0}, "standalone"),
        ("valkey://ann:s%40@db:7000/2", {"port": 7000, "db": 2, "password": "s@"}, "standalone"),
        ("redis+socket:///run/a.sock?db=1", {"path": "/run/a.sock", "db": 1}, "standalone"),
        ("redis+sentinel://a,b/main/3?sentinel_password=hidden", {"db": 3}, "sentinel"),
        ("sentinel://a/1?master_name=main;sentinel://b/1", {"db": 1}, "sentinel"),
        ("rediss+cluster://a,b?ssl_cert_reqs=none&client_name=c", {"client_name": "c"}, "cluster"),
    ],
)
def test_any_keyrail_url_is_accepted(api, url, expected_arguments, topology):
    pool = api.from_url(url).connection_pool
    settings = pool.backend.router.settings
    assert pool.connection_kwargs.items() >= expected_arguments.items()
    assert (settings.target.topology, settings.confirm_writes) == (
        topology,
        topology != "standalone",
    )
    assert (settings.tls is not None) == url.startswith("rediss")
    assert "hidden" not in repr(pool)


def test_keyrail_options_are_accepted_in_a_redis_url():
    client = keyrail.redis.from_url("redis://db?confirm_writes=true&read_from=replica")
    settings = client.connection_pool.backend.router.settings
    assert (settings.confirm_writes, settings.read_from) == (True, "replica")


def test_client_name_and_keepalive_options_are_applied(redis_url):
    options = {socket.TCP_KEEPCNT: 7}
    arguments = {"client_name": "worker", "socket_keepalive_options": options}
    with keyrail.redis.from_url(redis_url, single_connection_client=True, **arguments) as client:
        assert client.client_info()["name"] == "worker"
        assert client.connection._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 7


def test_credential_provider_is_asked_for_each_connection(from_url):
    class RotatingProvider(redis.CredentialProvider):
        password = "first"

        def get_credentials(self):
            return (self.password,)

    with create_real_server("--requirepass", "first") as server:
        client = from_url(server.url, credential_provider=(provider := RotatingProvider()))
        client.config_set("requirepass", "second")
        with pytest.raises(redis.AuthenticationError):
            client.blpop("jobs", 0.01)  # it needs a new connection
        provider.password = "second"
        assert client.blpop("jobs", 0.01) is None


def test_tls_arguments_are_applied(api, adopt, tmp_path):
    certificate, port = create_certificate(tmp_path, "db.example"), find_free_port()
    ca_file = str(certificate.ca_file)

    def ping(**arguments):
        return adopt(api.Redis(host=HOST, port=port, ssl=True, **arguments)).ping()

    with create_real_server(*certificate.get_server_options(port)):
        assert ping(ssl_ca_certs=ca_file, ssl_server_hostname="db.example")
        assert ping(ssl_ca_data=certificate.ca_file.read_text(), ssl_check_hostname=False)
        assert ping(ssl_cert_reqs=ssl.CERT_NONE, ssl_min_version=ssl.TLSVersion.TLSv1_3)
        for arguments in ({}, {"ssl_ca_certs": ca_file}):
            with pytest.raises(redis.ConnectionError, match="certificate"):
                ping(**arguments)


def test_unix_socket_is_used(api, adopt, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("socket") / "redis.sock")
    with create_real_server("--unixsocket", path):
        assert adopt(api.Redis(unix_socket_path=path)).client_info()["addr"].startswith(path)
