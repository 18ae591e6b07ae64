"""The base class of test deployments: data nodes, TLS, admin connections and process control."""

import contextlib
import signal
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness import programs
from harness.certificates import create_certificate
from harness.servers import HOST, ServerProcess, create_real_server, find_free_port

STABILIZE_TIMEOUT_SECONDS = 60.0
"""The maximum wait for a deployment to become stable, which allows for a busy machine."""


class Deployment(contextlib.ExitStack):
    """A group of server processes that run inside a `with` block.

    `options` are passed to every data node, because a failover swaps their roles. `certified_for`
    enables TLS with a certificate for that host name. `account` is the user name and password
    that the harness itself authenticates with.
    """

    scheme: str

    def __init__(
        self,
        *options: str,
        build: str = programs.REFERENCE_BUILD,
        certified_for: str | None = None,
        account: tuple[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.build = build
        self.nodes: list[ServerProcess] = []
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="keyrail-")))
        self._certificate = (
            create_certificate(self.directory, certified_for) if certified_for else None
        )
        self.ca_file = str(self._certificate.ca_file) if self._certificate else None
        self._options = ["--repl-diskless-sync-delay", "0", "--enable-debug-command", "local"]
        self._options += options
        self._account = account
        self._admin_clients: dict[int, redis.Redis] = {}

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def start(self) -> None:
        raise NotImplementedError

    def build_url(self, servers: Sequence[ServerProcess], path: str) -> str:
        hosts = ",".join(f"{HOST}:{server.port}" for server in servers)
        if self.ca_file:
            return f"rediss{self.scheme}://{hosts}{path}?ssl_ca_certs={quote(self.ca_file)}"
        return f"redis{self.scheme}://{hosts}{path}"

    def add_node(self, *options: str, port: int = 0) -> ServerProcess:
        port = port or find_free_port()
        node_options = [*self._options, *self.get_tls_options(port), *options]
        node = self.enter_context(create_real_server(*node_options, build=self.build, port=port))
        self.nodes.append(node)
        return node

    def get_tls_options(self, port: int) -> list[str]:
        if self._certificate is None:
            return []
        return [
            "--port",
            "0",
            "--tls-replication",
            "yes",
            *self._certificate.get_server_options(port),
        ]

    def get_admin_client(self, server: ServerProcess) -> redis.Redis:
        """Return a redis-py client for `server` that neither retries nor converts replies."""
        if server.port not in self._admin_clients:
            username, password = self.get_credentials(server) or (None, None)
            client = redis.Redis(
                HOST,
                server.port,
                username=username,
                password=password,
                ssl=bool(self.ca_file),
                ssl_ca_certs=self.ca_file,
                ssl_check_hostname=False,
                protocol=2,
                decode_responses=True,
                socket_timeout=STABILIZE_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
            client.response_callbacks = {"INFO": client.response_callbacks["INFO"]}
            self._admin_clients[server.port] = self.enter_context(client)
        return self._admin_clients[server.port]

    def get_credentials(self, server: ServerProcess) -> tuple[str, str] | None:
        return self._account

    def send_command(self, server: ServerProcess, *command: Any) -> Any:
        """Send `command` to `server`, and retry once if a role change closed the connection."""
        try:
            return self.get_admin_client(server).execute_command(*command)
        except redis.ConnectionError:
            return self.get_admin_client(server).execute_command(*command)

    def is_synced_with(self, replica: ServerProcess, primary: ServerProcess) -> bool:
        """Return whether both `replica` and `primary` report their replication link as up."""
        with contextlib.suppress(redis.RedisError):
            replica_info, primary_info = (
                self.send_command(node, "INFO", "replication") for node in (replica, primary)
            )
            replica_entries = [entry for entry in primary_info.values() if isinstance(entry, dict)]
            return replica_info.get("master_link_status") == "up" and any(
                (entry["port"], entry["state"]) == (replica.port, "online")
                for entry in replica_entries
            )
        return False

    def get_primary(self, key: str) -> ServerProcess:
        raise NotImplementedError

    def get_replicas(self, key: str) -> list[ServerProcess]:
        """Return the synced replicas of the primary that holds `key`."""
        primary = self.get_primary(key)
        return [node for node in self.nodes if self.is_synced_with(node, primary)]

    def get_running_nodes(self) -> list[ServerProcess]:
        return [node for node in self.nodes if node.process.poll() is None]

    def count_calls(self, command: str, counter: str = "calls") -> int:
        """Return the sum of a `commandstats` counter for `command` over the running data nodes."""
        stats = [
            self.send_command(node, "INFO", "commandstats") for node in self.get_running_nodes()
        ]
        return sum(node_stats.get(f"cmdstat_{command}", {}).get(counter, 0) for node_stats in stats)

    def count_errors(self, code: str) -> int:
        """Return how many replies of the running data nodes had the error code `code`."""
        stats = [self.send_command(node, "INFO", "errorstats") for node in self.get_running_nodes()]
        return sum(node_stats.get(f"errorstat_{code}", {}).get("count", 0) for node_stats in stats)


def extend_url(url: str, account: str = "", **options: str) -> str:
    """Return `url` with the `user:password` in `account`, and `options` added to its query."""
    url = url.replace("://", f"://{account}@", 1) if account else url
    for name, value in options.items():
        url += f"{'&' if '?' in url else '?'}{name}={quote(value)}"
    return url


class StandaloneDeployment(Deployment):
    """One server, with the same interface as the Sentinel and Cluster deployments."""

    scheme = ""

    @property
    def url(self) -> str:
        return self.build_url(self.nodes[:1], "")

    def start(self) -> None:
        self.add_node()

    def get_primary(self, key: str) -> ServerProcess:
        return self.nodes[0]

    def flush_all(self) -> None:
        self.send_command(self.nodes[0], "FLUSHALL")


@contextlib.contextmanager
def suspend_servers(*servers: ServerProcess) -> Iterator[None]:
    """Suspend `servers` with SIGSTOP inside the `with` block, so that they do not reply."""
    for server in servers:
        server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for server in servers:
            server.process.send_signal(signal.SIGCONT)
