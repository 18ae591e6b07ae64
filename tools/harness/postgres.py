"""Private PostgreSQL clusters and PgBouncer, in temporary directories on free loopback ports.

Both refuse to run as root, so under root they run as an unprivileged account.
"""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import psycopg

from harness import programs, servers
from harness.calling import wait_until
from harness.differential import SocketClient, TaggedReply, pack_command
from harness.engines import EngineDriver
from harness.servers import HOST
from keyrail.server.postgres import schema
from keyrail.server.postgres.config import PostgresConfig
from keyrail.server.postgres.connection import PostgresConnection
from keyrail.server.postgres.store import PostgresStore

BUILDS = ("postgresql-15", "postgresql-18")
TIMEOUT_SECONDS = 60  # for a start or a failover, on a busy machine
ROLE = "app"  # it owns the database of the same name, and has no other rights
REFUSED = TaggedReply(
    "-",
    b"LOADING keyrail is loading or unavailable: this gateway has lost or left its PostgreSQL "
    b"store, and the command had no effect",
)


class _SqlServerProcess:
    """A process with its own directory, which accepts SQL on `port` inside a `with` block."""

    stop_signal = signal.SIGQUIT  # to PostgreSQL, an immediate shutdown

    def __init__(self) -> None:
        self.port = servers.find_free_port()
        self.url = self.build_url(ROLE)
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="keyrail-")
        self.directory = Path(self._temporary_directory.name)
        self.log_file = self.directory / "log"
        self.command: list[str] = []
        self._account: dict[str, object] = {}
        if os.geteuid() == 0:
            names = {entry.pw_name for entry in pwd.getpwall()}
            user = pwd.getpwnam("postgres" if "postgres" in names else "nobody")
            self._account = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            os.chown(self.directory, user.pw_uid, user.pw_gid)

    def build_url(self, role: str, database: str = ROLE) -> str:
        return f"postgresql://{role}@{HOST}:{self.port}/{database}"

    def run_sql(self, statement: str, *parameters: object, role: str = ROLE) -> list[tuple]:
        with psycopg.connect(self.build_url(role), autocommit=True) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else []

    def start(self, probe_url: str = "") -> None:
        self.process = self._spawn(self.command)

        def is_accepting() -> bool:
            assert self.process.poll() is None, self.log_file.read_text()
            with contextlib.suppress(psycopg.OperationalError):
                psycopg.connect(probe_url or self.url).close()
                return True
            return False

        wait_until(is_accepting, TIMEOUT_SECONDS)

    def stop(self) -> None:
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def _spawn(self, command: list[str]) -> subprocess.Popen:
        with self.log_file.open("a") as log:
            return subprocess.Popen(
                command, cwd=self.directory, stdout=log, stderr=log, **self._account
            )

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._temporary_directory.cleanup()


class PostgresCluster(_SqlServerProcess):
    """A PostgreSQL server. `stop` is an immediate shutdown, so `start` then runs crash recovery."""

    def __init__(self, build: str = BUILDS[0], **settings: str) -> None:
        self.bin_directory = programs.get_install_directory(build)
        super().__init__()
        data = str(self.directory / "data")
        options = ["--no-sync", "--auth=trust", "--username=postgres", "-E", "UTF8", "--locale=C"]
        if self._spawn([str(self.bin_directory / "initdb"), *options, data]).wait():
            raise RuntimeError(self.log_file.read_text())
        settings |= {"listen_addresses": HOST, "unix_socket_directories": ""}
        self.command = [str(self.bin_directory / "postgres"), "-D", data, "-p", str(self.port)]
        self.command += [f"--{name}={value}" for name, value in settings.items()]

    def __enter__(self) -> Self:
        self.start(probe_url := self.build_url("postgres", "postgres"))
        with psycopg.connect(probe_url, autocommit=True) as connection:
            connection.execute(f"create role {ROLE} login")
            connection.execute(f"create database {ROLE} owner {ROLE}")
        return self

    def add_commit_trigger(self, schema: str, body: str) -> None:
        """Add a trigger that runs the PL/pgSQL `body` whenever a gateway stores a key."""
        self.run_sql(
            f"create function {schema}.hook() returns trigger language plpgsql as "
            f"$$ begin {body}; return null; end $$; create trigger hook "
            f"after insert on {schema}.stored_keys execute function {schema}.hook()",
            role="postgres",
        )


class PgBouncer(_SqlServerProcess):
    """PgBouncer in transaction mode, which resets a session's state after every transaction."""

    stop_signal = signal.SIGKILL

    def __init__(self, cluster: PostgresCluster, **settings: str) -> None:
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if program is None:
            raise programs.MissingExecutableError(
                "pgbouncer was not found: install the Debian package pgbouncer"
            )
        super().__init__()
        (self.directory / "users").write_text(f'"{ROLE}" ""\n')
        (self.directory / "settings").write_text(
            f"[databases]\n{ROLE} = host={HOST} port={cluster.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
            "server_round_robin = 1\nserver_reset_query_always = 1\nserver_login_retry = 1\n"
            + "".join(f"{name} = {value}\n" for name, value in settings.items())
        )
        self.command = [program, "settings"]


def create_gateway(url: str, *options: str) -> servers.ServerProcess:
    """Return an unstarted `keyrail serve` on `url`. See also `connect_when_ready`."""
    return servers.create_keyrail_server("--store", url, *options)


def send_command(server: servers.ServerProcess, *command: object) -> object:
    """Return the reply to `command` on a new connection, or None if the server closes it."""
    with (
        contextlib.suppress(OSError, EOFError),
        contextlib.closing(SocketClient(server.port)) as client,
    ):
        return client(*command)
    return None


def connect_when_ready(server: servers.ServerProcess) -> SocketClient:
    """Return a connection to `server` once it answers PING, which a gateway does as the owner."""

    def try_connect() -> SocketClient | None:
        assert server.process.poll() is None, server.log_file.read_text()
        with contextlib.suppress(OSError, EOFError):
            client = SocketClient(server.port)
            if client("PING") == TaggedReply("+", b"PONG"):
                return client
            client.close()
        return None

    return wait_until(try_connect, TIMEOUT_SECONDS)


def wait_for_owner(gateways: Sequence[servers.ServerProcess]) -> servers.ServerProcess:
    """Return the one of `gateways` that answers PING, once there is one."""

    def find_owner() -> servers.ServerProcess | None:
        pong = TaggedReply("+", b"PONG")
        return next((server for server in gateways if send_command(server, "PING") == pong), None)

    return wait_until(find_owner, TIMEOUT_SECONDS)


def crash_and_restart(
    cluster: PostgresCluster, gateway: servers.ServerProcess, target: str
) -> None:
    """Kill and restart `target`, which is "gateway", "postgresql" or "both"."""
    if target != "gateway":
        cluster.stop()
    if target != "postgresql":
        gateway.kill()
    if target != "gateway":
        cluster.start()
    if target != "postgresql":
        gateway.start()


def read_until_closed(client: SocketClient) -> list[object]:
    """Return every reply that `client` receives until the gateway closes the connection."""
    replies = []
    with contextlib.suppress(EOFError):
        while True:
            replies.append(client.read())
    return replies


def run_pipeline(client: SocketClient, commands: list[tuple]) -> list[object]:
    """Send all `commands` in one write, and return their replies."""
    client.send_bytes(b"".join(pack_command(*command) for command in commands))
    return [client.read() for _ in commands]


def get_info(server: servers.ServerProcess) -> dict[str, str]:
    """Return the fields of INFO, or no fields if the gateway closes the connection."""
    lines = (send_command(server, "INFO") or b"").decode().splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def generate_schema_name() -> str:
    return f"s{uuid.uuid4().hex[:12]}"


class RestartingEngineDriver(EngineDriver):
    """An engine that discards its data after each command, and reloads it from PostgreSQL.

    Its sessions are kept, so that transactions and blocked clients can be tested too.
    """

    def __init__(self, cluster: PostgresCluster, schema_name: str = "") -> None:
        self._connection = PostgresConnection(
            PostgresConfig(cluster.url, schema_name or generate_schema_name()), "driver"
        )
        schema.ensure_schema(self._connection)
        super().__init__(store=PostgresStore(self._connection, self._acquire_lease()))
        self.engine.store.load_keys(self.engine)

    def flush_output(self) -> None:
        engine, store = self.engine, self.engine.store
        if not engine.busy_error and (
            store.changes.is_pending or store.get_info_fields()["keyrail_loads"]
        ):
            store.commit(engine, 1)
            for db in engine.databases:
                db._reset_tables()
            if engine.memory_tracker is not None:
                engine.memory_tracker.__init__(engine)
            sequence = store.sequence
            store.__init__(self._connection, store.epoch)
            store.sequence = sequence
            store.load_keys(engine)
        super().flush_output()

    def close(self) -> None:
        self._connection.execute(f"select {{schema}}.resign({self.engine.store.epoch})")
        self._connection.close()

    def _acquire_lease(self) -> int:
        return int(self._connection.execute("select {schema}.take_lease({schema}.lease_mark())"))
