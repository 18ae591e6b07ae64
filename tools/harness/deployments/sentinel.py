"""A primary, its replicas and three sentinels."""

import contextlib
import secrets
from collections.abc import Sequence
from typing import Any

import redis

from harness import programs
from harness.calling import wait_until
from harness.deployments.base import STABILIZE_TIMEOUT_SECONDS, Deployment
from harness.servers import HOST, ServerProcess, find_free_port

SERVICE = "main"


class SentinelDeployment(Deployment):
    """A Sentinel service. `directives` are extra lines for each sentinel's configuration file.

    `short_timers` shortens Sentinel's INFO and publish periods. With the defaults, a former primary
    is demoted about 11 seconds after a failover.
    """

    scheme = "+sentinel"

    def __init__(
        self,
        *options: str,
        replicas: int = 1,
        short_timers: bool = True,
        directives: Sequence[str] = (),
        sentinel_password: str | None = None,
        **deployment_options: Any,
    ) -> None:
        super().__init__(*options, **deployment_options)
        self.sentinels: list[ServerProcess] = []
        self._replica_count = replicas
        self._short_timers = short_timers
        self._directives = list(directives)
        self._sentinel_password = sentinel_password
        if sentinel_password:
            self._directives.append(f"requirepass {sentinel_password}")

    @property
    def url(self) -> str:
        return self.build_url(self.sentinels, f"/{SERVICE}")

    @property
    def primary(self) -> ServerProcess:
        _, port = self.send_command(
            self._get_running_sentinels()[0], "SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE
        )
        return next(node for node in self.nodes if node.port == int(port))

    @property
    def replicas(self) -> list[ServerProcess]:
        primary = self.primary
        return [node for node in self.get_running_nodes() if node is not primary]

    def get_primary(self, key: str) -> ServerProcess:
        return self.primary

    def flush_all(self) -> None:
        self.send_command(self.primary, "FLUSHALL")

    def get_credentials(self, server: ServerProcess) -> tuple[str, str] | None:
        if server in self.nodes:
            return super().get_credentials(server)
        return ("default", self._sentinel_password) if self._sentinel_password else None

    def start(self) -> None:
        primary = self.add_node()
        for _ in range(self._replica_count):
            self.add_node("--replicaof", HOST, str(primary.port))
        wait_until(
            lambda: all(self.is_synced_with(node, primary) for node in self.nodes[1:]),
            STABILIZE_TIMEOUT_SECONDS,
        )
        ids = {find_free_port(): secrets.token_hex(20) for _ in range(3)}
        for port in ids:
            self._add_sentinel(port, ids, primary)
        self.wait_until_stable()

    def wait_until_stable(self) -> None:
        """Wait until every running replica is synced, and every sentinel reports that."""
        wait_until(self._is_stable, STABILIZE_TIMEOUT_SECONDS)

    def promote(self, *failover_options: str, leader: int = 0) -> ServerProcess:
        """Force a failover, and return the new primary once every sentinel reports it."""
        former_primary, sentinel = self.primary, self.sentinels[leader]
        if (
            "COORDINATED" in failover_options
        ):  # it takes an election, which a sentinel just started would lose
            wait_until(
                lambda: self.send_command(sentinel, "INFO", "server")["uptime_in_seconds"] > 3
            )

        def request_failover() -> bool:
            with contextlib.suppress(redis.ResponseError):  # until it has a fresh view
                return bool(
                    self.send_command(sentinel, "SENTINEL", "FAILOVER", SERVICE, *failover_options)
                )
            return False

        wait_until(request_failover, STABILIZE_TIMEOUT_SECONDS)
        return self.wait_for_new_primary(former_primary)

    def wait_for_new_primary(self, former_primary: ServerProcess) -> ServerProcess:
        def get_reported_ports() -> set[int]:
            command = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE)
            return {
                int(self.send_command(sentinel, *command)[1])
                for sentinel in self._get_running_sentinels()
            }

        wait_until(
            lambda: len(ports := get_reported_ports()) == 1 and former_primary.port not in ports,
            STABILIZE_TIMEOUT_SECONDS,
        )
        return self.primary

    def get_reported_replicas(self, *sentinels: ServerProcess) -> list[dict[str, str]]:
        """Return the SENTINEL REPLICAS entries of `sentinels`, or of every running sentinel."""
        queried_sentinels = sentinels or self._get_running_sentinels()
        return [
            _parse_fields(entry)
            for sentinel in queried_sentinels
            for entry in self.send_command(sentinel, "SENTINEL", "REPLICAS", SERVICE)
        ]

    def _get_running_sentinels(self) -> list[ServerProcess]:
        return [sentinel for sentinel in self.sentinels if sentinel.process.poll() is None]

    def _add_sentinel(self, port: int, ids: dict[int, str], primary: ServerProcess) -> None:
        # Listing the peers avoids waiting for discovery through hello messages.
        peers = [
            f"known-sentinel {SERVICE} {HOST} {peer_port} {ids[peer_port]}"
            for peer_port in ids
            if peer_port != port
        ]
        settings = [
            f"myid {ids[port]}",
            f"monitor {SERVICE} {HOST} {primary.port} 2",
            f"down-after-milliseconds {SERVICE} 2000",
            f"failover-timeout {SERVICE} 5000",
            *peers,
        ]
        lines = [f"port {port}", f"bind {HOST}", *(f"sentinel {setting}" for setting in settings)]
        tls = " ".join(self.get_tls_options(port)).split("--")
        config_file = self.directory / f"sentinel-{port}.conf"
        config_file.write_text("\n".join([*lines, *tls, *self._directives, ""]))
        command = [programs.find_executable(self.build, "server"), str(config_file), "--sentinel"]
        self.sentinels.append(sentinel := self.enter_context(ServerProcess(command, port)))
        if self._short_timers and self.build != "redis-6.2":  # which has no SENTINEL DEBUG
            self.send_command(
                sentinel, "SENTINEL", "DEBUG", "PUBLISH-PERIOD", 400, "INFO-PERIOD", 500
            )

    def _is_stable(self) -> bool:
        primary, replicas = self.primary, self.replicas
        for sentinel in self._get_running_sentinels():
            entry = _parse_fields(self.send_command(sentinel, "SENTINEL", "MASTER", SERVICE))
            synced_ports = {
                int(replica_fields["port"])
                for replica_fields in self.get_reported_replicas(sentinel)
                if (replica_fields["flags"], replica_fields["master-link-status"])
                == ("slave", "ok")
            }
            if (entry["flags"], int(entry["port"])) != ("master", primary.port):
                return False
            if synced_ports != {replica.port for replica in replicas}:
                return False
        return all(self.is_synced_with(replica, primary) for replica in replicas)


def _parse_fields(pairs: list[str]) -> dict[str, str]:
    return dict(zip(pairs[::2], pairs[1::2], strict=True))
