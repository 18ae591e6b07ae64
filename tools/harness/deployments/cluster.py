"""A Redis Cluster of three primaries, with slot migration and failover."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from harness.calling import wait_until
from harness.deployments.base import STABILIZE_TIMEOUT_SECONDS, Deployment
from harness.servers import HOST, ServerProcess, find_free_port, find_free_port_pair

SLOT_COUNT = 16384


class ClusterDeployment(Deployment):
    scheme = "+cluster"

    def __init__(
        self, *options: str, replicas: int = 1, node_timeout: float = 3.0, **deployment_options: Any
    ) -> None:
        timeout = str(int(node_timeout * 1000))
        cluster_options = ["--cluster-enabled", "yes", "--cluster-node-timeout", timeout]
        # A node is listed as a replica once its offset is above 0, which a PING ensures.
        cluster_options += [
            "--repl-ping-replica-period",
            "1",
            "--cluster-allow-replica-migration",
            "no",
        ]
        super().__init__(*cluster_options, *options, **deployment_options)
        self._replica_count = replicas
        self._node_ids: dict[ServerProcess, str] = {}
        self._bus_ports: dict[ServerProcess, int] = {}

    @property
    def url(self) -> str:
        return self.build_url(self.nodes[:3], "")

    def start(self) -> None:
        for index in range(3 * (1 + self._replica_count)):
            self.send_command(self._add_cluster_node(), "CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(self.nodes[:3]):
            slots = range(SLOT_COUNT * index // 3, SLOT_COUNT * (index + 1) // 3)
            self.send_command(node, "CLUSTER", "ADDSLOTS", *slots)
        for node, other_node in itertools.combinations(self.nodes, 2):
            self._meet_node(node, other_node)
        for replica, primary in zip(self.nodes[3:], itertools.cycle(self.nodes[:3])):
            wait_until(
                lambda replica=replica, primary=primary: (
                    self._node_ids[primary] in self._get_node_table(replica)
                ),
                STABILIZE_TIMEOUT_SECONDS,
            )
            self.send_command(replica, "CLUSTER", "REPLICATE", self._node_ids[primary])
        self.wait_until_stable()

    def add_primary(self) -> ServerProcess:
        """Add a node without slots, and return it once every node lists every other node."""
        new_node = self._add_cluster_node()
        for node in self.nodes[:-1]:
            self._meet_node(node, new_node)
        wait_until(
            lambda: {len(self._get_node_table(n)) for n in self.nodes} == {len(self.nodes)},
            STABILIZE_TIMEOUT_SECONDS,
        )
        wait_until(
            lambda: "cluster_state:ok" in self.send_command(new_node, "CLUSTER", "INFO"),
            STABILIZE_TIMEOUT_SECONDS,
        )
        return new_node

    def wait_until_stable(self) -> None:
        """Wait until the running nodes agree on the slot map, and every replica is synced."""
        try:
            wait_until(self._is_stable, STABILIZE_TIMEOUT_SECONDS)
        except AssertionError as error:
            error.add_note(
                "\n".join(
                    self.send_command(node, "CLUSTER", "NODES") for node in self.get_running_nodes()
                )
            )
            raise

    def flush_all(self) -> None:
        for primary in self.get_primaries():
            self.send_command(primary, "FLUSHALL")

    def get_slot(self, key: str | bytes) -> int:
        return int(self.send_command(self.get_running_nodes()[0], "CLUSTER", "KEYSLOT", key))

    def get_primaries(self) -> list[ServerProcess]:
        ports = {
            slot_range[2][1]
            for slot_range in self.send_command(self.get_running_nodes()[0], "CLUSTER", "SLOTS")
        }
        return [node for node in self.nodes if node.port in ports]

    def get_primary(self, key: str) -> ServerProcess:
        slot, slot_ranges = (
            self.get_slot(key),
            self.send_command(self.get_running_nodes()[0], "CLUSTER", "SLOTS"),
        )
        port = next(
            owner[1]
            for first_slot, last_slot, owner, *_ in slot_ranges
            if first_slot <= slot <= last_slot
        )
        return next(node for node in self.nodes if node.port == port)

    def list_synced_replicas(self, primary: ServerProcess) -> list[ServerProcess]:
        return [node for node in self.get_running_nodes() if self.is_synced_with(node, primary)]

    def promote(self, key: str, *failover_options: str) -> ServerProcess:
        """Run CLUSTER FAILOVER on a replica of the primary of `key`, and return that replica."""
        replica = self.list_synced_replicas(self.get_primary(key))[0]
        self.send_command(replica, "CLUSTER", "FAILOVER", *failover_options)
        wait_until(lambda: self.get_primary(key) is replica, STABILIZE_TIMEOUT_SECONDS)
        return replica

    @contextlib.contextmanager
    def migrate_slot(self, key: str, target: ServerProcess | None = None) -> Iterator["Migration"]:
        """Mark the slot of `key` MIGRATING and IMPORTING, and complete the migration on exit."""
        source = self.get_primary(key)
        target = target or next(node for node in self.get_primaries() if node is not source)
        migration = Migration(self, self.get_slot(key), source, target)
        self.send_command(
            target, "CLUSTER", "SETSLOT", migration.slot, "IMPORTING", self._node_ids[source]
        )
        self.send_command(
            source, "CLUSTER", "SETSLOT", migration.slot, "MIGRATING", self._node_ids[target]
        )
        try:
            yield migration
        finally:
            while keys := self.send_command(
                source, "CLUSTER", "GETKEYSINSLOT", migration.slot, 100
            ):
                migration.move_keys(*keys)
            for node in dict.fromkeys([target, source, *self.get_primaries()]):
                self.send_command(
                    node, "CLUSTER", "SETSLOT", migration.slot, "NODE", self._node_ids[target]
                )

    def move_slot(self, key: str, target: ServerProcess | None = None) -> None:
        with self.migrate_slot(key, target):
            pass

    def _add_cluster_node(self) -> ServerProcess:
        bus_port, tls_options = find_free_port(), ["--tls-cluster", "yes"] if self.ca_file else []
        if self.build == "redis-6.2":  # its bus port is always the client port plus 10,000
            port, bus_port = find_free_port_pair(10_000)
            node = self.add_node(*tls_options, port=port)
        else:
            node = self.add_node("--cluster-port", str(bus_port), *tls_options)
        self._node_ids[node], self._bus_ports[node] = (
            self.send_command(node, "CLUSTER", "MYID"),
            bus_port,
        )
        return node

    def _meet_node(self, node: ServerProcess, other_node: ServerProcess) -> None:
        self.send_command(
            node, "CLUSTER", "MEET", HOST, other_node.port, self._bus_ports[other_node]
        )

    def _get_node_table(self, node: ServerProcess) -> dict[str, list[str]]:
        lines = [line.split() for line in self.send_command(node, "CLUSTER", "NODES").splitlines()]
        return {fields[0]: fields for fields in lines if "handshake" not in fields[2]}

    def _is_stable(self) -> bool:
        running_nodes = self.get_running_nodes()
        if not all(
            "cluster_state:ok" in self.send_command(node, "CLUSTER", "INFO")
            for node in running_nodes
        ):
            return False
        views = set()
        for table in map(self._get_node_table, running_nodes):
            rows = [table.get(self._node_ids[node]) for node in running_nodes]
            if not all(row and "fail" not in row[2] for row in rows):
                return False
            # Compare epochs too: a node that imports a slot under a stale epoch can lose it again.
            views.add(tuple((row[3], *row[8:], len(row) > 8 and row[6]) for row in rows if row))
        primaries = self.get_primaries()
        replica_count = sum(len(self.list_synced_replicas(primary)) for primary in primaries)
        return (
            len(views) == 1
            and len(primaries) + replica_count == len(running_nodes)
            and all(self._lists_nodes(node, running_nodes) for node in running_nodes)
        )

    def _lists_nodes(self, node: ServerProcess, expected_nodes: list[ServerProcess]) -> bool:
        """Return whether CLUSTER SLOTS on `node` lists all of `expected_nodes`.

        It omits a replica until gossip has reported a replication offset above 0 for it.
        """
        slot_ranges = self.send_command(node, "CLUSTER", "SLOTS")
        listed_ports = {entry[1] for slot_range in slot_ranges for entry in slot_range[2:]}
        return listed_ports >= {expected_node.port for expected_node in expected_nodes}


class Migration:
    def __init__(
        self, cluster: ClusterDeployment, slot: int, source: ServerProcess, target: ServerProcess
    ):
        self.slot, self.source, self.target = slot, source, target
        self._cluster = cluster

    def move_keys(self, *keys: str) -> None:
        credentials = self._cluster.get_credentials(self.target)
        auth_arguments = ["AUTH2", *credentials] if credentials else []
        command = ["MIGRATE", HOST, self.target.port, "", 0, 10_000, *auth_arguments, "KEYS", *keys]
        self._cluster.send_command(self.source, *command)
