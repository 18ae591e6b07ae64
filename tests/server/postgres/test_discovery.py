"""Sentinel clients find the owner through any gateway, and follow a failover."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import redis
from celery import Celery

import keyrail
from harness import packages, postgres
from harness.calling import wait_until
from harness.differential import SocketClient, TaggedReply
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, send_command
from harness.servers import HOST
from keyrail.server.postgres.config import PostgresConfig, StoreConfigError
from keyrail.server.postgres.connection import PostgresConnection
from keyrail.server.postgres.discovery.directory import GatewayDirectory, parse_announced_address

WORKLOADS = Path(__file__).parents[2] / "applications" / "workloads"
GET_OWNER = "SENTINEL GET-MASTER-ADDR-BY-NAME keyrail"


def to_dict(pairs):
    return dict(zip(pairs[::2], pairs[1::2], strict=True))


def wait_for_peer_count(gateway, count):
    def has_peer_count():
        peers = send_command(gateway, "SENTINEL SENTINELS keyrail")
        return isinstance(peers, list) and len(peers) == count

    wait_until(has_peer_count, TIMEOUT_SECONDS)


@pytest.fixture
def gateways(start_gateway):
    """An owner and a standby that know of each other."""
    connect_when_ready(owner := start_gateway())
    gateways = [owner, start_gateway()]
    for gateway in gateways:
        wait_for_peer_count(gateway, 1)
    return gateways


def test_every_gateway_reports_the_owner_and_its_peers(gateways):
    owner, standby = gateways
    epoch = postgres.get_info(owner)["keyrail_epoch"]
    for gateway, peer in (gateways, gateways[::-1]):
        client = SocketClient(gateway.port)
        assert client(GET_OWNER) == [HOST.encode(), b"%d" % owner.port]
        assert client("sentinel get-primary-addr-by-name keyrail") == client(GET_OWNER)
        assert client("SENTINEL MASTERS") == [entry := client("SENTINEL MASTER keyrail")]
        expected_fields = {
            b"name": b"keyrail",
            b"flags": b"master",
            b"config-epoch": epoch.encode(),
        }
        assert expected_fields.items() <= to_dict(entry).items()
        assert client("SENTINEL REPLICAS keyrail") == client("SENTINEL SLAVES keyrail") == []
        [peer_entry] = map(to_dict, client("SENTINEL SENTINELS keyrail"))
        assert int(peer_entry[b"port"]) == peer.port
        assert peer_entry[b"runid"] == send_command(peer, "SENTINEL MYID")
        assert client("SENTINEL CKQUORUM keyrail").value.startswith(b"OK 2 usable")
        assert client("PING") == TaggedReply("+", b"PONG")
        assert client("SENTINEL GET-MASTER-ADDR-BY-NAME other") == send_command(
            owner, "BLPOP none 0.001"
        )
        for command, error in {
            "SENTINEL MASTER other": b"ERR No such master with that name",
            "SENTINEL MASTER": b"ERR wrong number of arguments for 'sentinel|master' command",
            "SENTINEL FAILOVER keyrail": b"ERR unknown subcommand 'failover'. Try SENTINEL HELP.",
        }.items():
            assert client(command) == TaggedReply("-", error)
    for command in ("PING", "SUBSCRIBE news", "GET a"):
        assert send_command(standby, command).value.startswith(b"LOADING")


def test_standbys_publish_the_new_owner_and_a_stopped_gateway_is_forgotten(gateways, start_gateway):
    owner, *standbys = *gateways, start_gateway()
    wait_for_peer_count(standbys[1], 2)
    subscribers = [SocketClient(standby.port) for standby in standbys]
    for subscriber in subscribers:
        assert subscriber("SUBSCRIBE +switch-master")[0] == b"subscribe"
    assert postgres.read_until_closed(SocketClient(standbys[0].port)) == []  # they outlive this
    owner.process.terminate()
    [message] = {subscriber.read()[2] for subscriber in subscribers}
    [new_owner] = [standby for standby in standbys if message.endswith(b" %d" % standby.port)]
    assert message.decode() == f"keyrail {HOST} {owner.port} {HOST} {new_owner.port}"
    connect_when_ready(new_owner)
    wait_for_peer_count(new_owner, 1)


def test_owner_is_reported_down_while_postgresql_is_unreachable(start_gateway, store_proxy):
    connect_when_ready(gateway := start_gateway(url=store_proxy.store_url))
    store_proxy.on_request = lambda data: None
    wait_until(lambda: postgres.get_info(gateway).get("keyrail_role") == "disconnected", 60)
    with redis.Sentinel([(HOST, gateway.port)]) as sentinel:
        with pytest.raises(redis.sentinel.MasterNotFoundError):
            sentinel.discover_master("keyrail")
        store_proxy.on_request = lambda data: data
        connect_when_ready(gateway)
        assert sentinel.discover_master("keyrail") == (HOST, gateway.port)


def test_sentinel_needs_the_password_and_reports_the_configured_names(start_gateway, tmp_path):
    (password_file := tmp_path / "password").write_text("secret")
    options = "--service-name=jobs", "--announce=gateway-1.internal:7000"
    client = SocketClient(start_gateway(f"--password-file={password_file}", *options).port)
    assert client("SENTINEL MASTERS").value.startswith(b"NOAUTH")
    client("AUTH secret")
    assert client("SENTINEL GET-MASTER-ADDR-BY-NAME jobs") == [b"gateway-1.internal", b"7000"]


def test_wildcard_listener_announces_a_reachable_host(restarting_client, cluster, schema):
    with PostgresConnection(PostgresConfig(cluster.url, schema), "test") as connection:
        assert connection.get_local_host() == HOST
        for listen_host, local_host, expected_host in [
            ("0.0.0.0", "10.0.0.5", "10.0.0.5"),
            ("0.0.0.0", HOST, socket.gethostname()),
            ("0.0.0.0", None, socket.gethostname()),
            ("::", "10.0.0.5", socket.gethostname()),
            ("10.0.0.6", "10.0.0.5", "10.0.0.6"),
        ]:
            connection.get_local_host = lambda host=local_host: host
            directory = GatewayDirectory((listen_host, 6379), None, "keyrail")
            directory.refresh(connection)
            assert directory.view.own_record.address == (expected_host, 6379)


def test_announced_address_and_service_name_are_validated():
    assert parse_announced_address(" a.internal ", 6379) == ("a.internal", 6379)
    assert parse_announced_address("[fd00::5]:7000", 6379) == ("fd00::5", 7000)
    for text in ("", "a:0", "a:65536", "a b", "fd00::5", "0.0.0.0", "redis://a"):
        with pytest.raises(StoreConfigError, match="--announce must be"):
            parse_announced_address(text, 6379)
    with pytest.raises(StoreConfigError, match="--service-name must"):
        GatewayDirectory((HOST, 6379), None, "two words")


def open_redis_py(stack, ports, protocol):
    options = {"protocol": protocol, "socket_timeout": 2}
    sentinel = redis.Sentinel([(HOST, port) for port in ports], sentinel_kwargs=options, **options)
    client = stack.enter_context(stack.enter_context(sentinel).master_for("keyrail"))
    return lambda: client.set("redis-py", 1)


def open_keyrail(stack, ports):
    addresses = ",".join(f"{HOST}:{port}" for port in ports)
    db = stack.enter_context(keyrail.connect(f"redis+sentinel://{addresses}/keyrail"))
    return lambda: db.set("keyrail", "1")


def spawn_process(stack, command, **variables):
    process = subprocess.Popen(
        command,
        cwd=WORKLOADS,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def open_ioredis(stack, ports):
    command = ["node", "ioredis_sentinel.js", *map(str, ports)]
    process = spawn_process(stack, command, NODE_PATH=packages.install_bullmq())

    def set_key():
        print(file=process.stdin, flush=True)
        return process.stdout.readline() == "OK\n"

    return set_key


def open_celery(stack, ports, directory):
    url = ";".join(f"sentinel://{HOST}:{port}" for port in ports)
    options = {"master_name": "keyrail", "socket_timeout": 2}
    arguments = "-m celery --app=celery_sentinel --quiet worker --pool=solo --without-mingle"
    worker = spawn_process(stack, [sys.executable, *arguments.split()], REDIS_URL=url)
    app = stack.enter_context(Celery(broker=url, set_as_current=False))
    app.conf.broker_transport_options = options

    def send_task(path):
        """Celery drops a task whose BRPOP reply arrives after `socket_timeout`, so send several."""
        assert worker.poll() is None
        app.send_task("create_file", [str(path)])
        time.sleep(0.5)
        return path.exists()

    def run_task():
        path = directory / uuid.uuid4().hex
        return wait_until(lambda: send_task(path), 3 * TIMEOUT_SECONDS)

    return run_task


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "stop_signal",
    [
        signal.SIGTERM,
        pytest.param(signal.SIGKILL, marks=pytest.mark.lanes),
        pytest.param(signal.SIGSTOP, marks=pytest.mark.lanes),
    ],
    ids=lambda stop_signal: stop_signal.name,
)
def test_sentinel_clients_find_the_owner_and_follow_a_failover(gateways, stop_signal, tmp_path):
    owner, standby = gateways
    ports = [owner.port, standby.port]

    def try_write(write):
        with contextlib.suppress(redis.ConnectionError, redis.TimeoutError):
            try:
                return write()
            except keyrail.Error as error:
                if isinstance(error, keyrail.ConfigError | keyrail.UnsupportedError):
                    raise

    with contextlib.ExitStack() as stack:
        writers = [
            open_redis_py(stack, ports, protocol=2),
            open_redis_py(stack, ports[::-1], protocol=3),
            open_keyrail(stack, ports),
            open_keyrail(stack, [owner.port]),  # it learns of the standby from the owner
            open_keyrail(stack, [standby.port]),
            open_ioredis(stack, ports),
            open_celery(stack, ports, tmp_path),
        ]
        for write in writers:
            wait_until(lambda write=write: try_write(write), TIMEOUT_SECONDS)
        owner.process.send_signal(stop_signal)
        client = connect_when_ready(standby)
        client("DEL redis-py keyrail ioredis")
        for write in writers:
            wait_until(lambda write=write: try_write(write), TIMEOUT_SECONDS)
        assert client("EXISTS redis-py keyrail ioredis") == 3
