"""What the blocking and asyncio Cluster clients share.

A Cluster client wraps a `Redis` for a `redis+cluster://` deployment, so keyrail routes its
commands. redis-py's own node manager is never created. A command with `target_nodes` goes through
a standalone client for each of those nodes.
"""

import random
from collections.abc import Iterable
from functools import partial
from math import inf
from time import monotonic
from types import SimpleNamespace
from typing import Any, ClassVar

from redis.cluster import PRIMARY, REPLICA, ClusterNode
from redis.exceptions import SlotNotCoveredError

from keyrail.client import build_namespace_prefix
from keyrail.errors import ConfigError
from keyrail.protocol.hash_slots import get_key_slot
from keyrail.redis.arguments import refuse_arguments
from keyrail.redis.base.connection import StockClass, resolve_result
from keyrail.redis.exceptions import build_refusal
from keyrail.redis.urls import parse_url
from keyrail.transport import Address, ConnectionTarget

_NODE_TABLE_TTL_SECONDS = 1.0
_PER_NODE_COMMANDS = ("SCAN", "FUNCTION LIST")
_WHOLE_KEYSPACE_COMMANDS = ("DBSIZE", "FLUSHALL", "FLUSHDB", "KEYS")
_REFUSED_ARGUMENTS = {
    "address_remap": "set the addresses that nodes announce with cluster-announce-hostname",
    "connection_pool_class": "keyrail keeps the connections to each node",
    "policy_resolver": "keyrail routes commands by its own catalog",
}
# These tune redis-py's slot map and its retries, which keyrail replaces with its own.
_REPLACED_ARGUMENTS = (
    *("cluster_error_retry_attempts", "dynamic_startup_nodes", "reinitialize_steps"),
    *("require_full_coverage", "skip_full_coverage_check", "topology_refresh_min_interval"),
)


class BaseCluster(StockClass):
    """Replaces the routing of the redis-py Cluster class that follows it in the bases."""

    client_class: ClassVar[Any]
    pool_class: ClassVar[Any]
    tls_connection_class: ClassVar[type]

    def __init__(
        self,
        host: str | None = None,
        port: int = 6379,
        startup_nodes: Iterable[Any] | None = None,
        *,
        url: str | None = None,
        **arguments: Any,
    ) -> None:
        addresses = [Address(node.host, int(node.port)) for node in startup_nodes or ()]
        if url is not None:
            arguments |= parse_url(url, asynchronous=self.pool_class.is_asynchronous)
            host, port = arguments.pop("host", "localhost"), arguments.pop("port", 6379)
        if deployment := arguments.pop("deployment", None):
            if deployment.topology != "cluster":
                raise ConfigError("a Cluster URL must start with redis:// or redis+cluster://")
            addresses += deployment.addresses
        elif host:
            addresses.append(Address(host, int(port)))
        if not addresses:
            raise ConfigError("RedisCluster requires host, startup_nodes or url")
        self._node_arguments = self._convert_arguments(arguments)
        deployment = ConnectionTarget("cluster", tuple(addresses))
        self.connection_pool = self.pool_class(deployment=deployment, **self._node_arguments)
        self._client = self.client_class.from_pool(self.connection_pool)
        self._prefix = build_namespace_prefix(arguments.get("namespace")).encode()
        self._nodes_by_name: dict[str, Any] = {}
        self._slot_ranges: list[tuple[range, list[Any]]] = []
        self._refreshed_at = -inf
        self._default_node: Any = None
        self.encoder = self._client.get_encoder()
        self.response_callbacks = self._client.response_callbacks
        # redis-py's module clients read the protocol from here.
        self.nodes_manager = SimpleNamespace(connection_kwargs=self.get_connection_kwargs())

    def __del__(self) -> None:
        """Do nothing: each pool closes its connections when it is collected."""

    @classmethod
    def from_url(cls, url: str, **arguments: Any) -> Any:
        """Return a client for a `redis://`, `rediss://` or `redis+cluster://` URL."""
        return cls(url=url, **arguments)

    def get_connection_kwargs(self) -> Any:
        return self.connection_pool.connection_kwargs

    def set_retry(self, retry: Any) -> None:
        self._client.set_retry(retry)

    def set_response_callback(self, command: str, callback: Any) -> None:
        self._client.set_response_callback(command, callback)

    def register_script(self, script: Any) -> Any:
        return self._client.register_script(script)

    def pipeline(self, transaction: bool | None = None, shard_hint: Any = None) -> Any:
        """Return a pipeline. Only a transaction needs all its keys in one slot."""
        return self._client.pipeline(bool(transaction), shard_hint)

    def transaction(self, *args: Any, **options: Any) -> Any:
        return self._client.transaction(*args, **options)

    def pubsub(self, node: Any = None, host: Any = None, port: Any = None, **options: Any) -> Any:
        """Return a `PubSub` with one connection, so its shard channels must be on one node."""
        node = node or (host and ClusterNode(host, port))
        return (self.get_redis_connection(node) if node else self._client).pubsub(**options)

    def monitor(self, target_node: Any = None) -> Any:
        return self.get_redis_connection(target_node or self.get_default_node()).monitor()

    def json(self, *args: Any, **options: Any) -> Any:
        return _default_to_plain_pipelines(self._client.json(*args, **options))

    def ts(self) -> Any:
        return _default_to_plain_pipelines(self._client.ts())

    def ft(self, *args: Any, **options: Any) -> Any:
        return _default_to_plain_pipelines(self._client.ft(*args, **options))

    def mget_nonatomic(self, keys: Any, *args: Any) -> Any:
        return self._client.mget(keys, *args)

    def mset_nonatomic(self, mapping: Any) -> Any:
        pipeline = self.pipeline()
        for key, value in mapping.items():
            pipeline.mset({key: value})
        return pipeline.execute()

    def scan_iter(self, *args: Any, **options: Any) -> Any:
        """Iterate over all keys. Without `target_nodes`, keys in migrating slots are not missed."""
        source: Any = super() if options.get("target_nodes") else self._client
        return source.scan_iter(*args, **options)

    def keyslot(self, key: Any) -> int:
        return get_key_slot(self._prefix + bytes(self.encoder.encode(key)))

    def get_nodes(self) -> list[Any]:
        return list(
            {node.name: node for _, nodes in self._get_slot_ranges() for node in nodes}.values()
        )

    def get_primaries(self) -> list[Any]:
        return [node for node in self.get_nodes() if node.server_type == PRIMARY]

    def get_replicas(self) -> list[Any]:
        return [node for node in self.get_nodes() if node.server_type == REPLICA]

    def get_random_node(self) -> Any:
        return random.choice(self.get_nodes())

    def get_default_node(self) -> Any:
        is_current = self._default_node in self.get_nodes()
        return self._default_node if is_current else next(iter(self.get_primaries()), None)

    def set_default_node(self, node: Any) -> bool:
        self._default_node = node
        return node in self.get_nodes()

    def get_node(self, host: Any = None, port: Any = None, node_name: str | None = None) -> Any:
        name = ClusterNode(host, port).name if host else node_name
        return next((node for node in self.get_nodes() if node.name == name), None)

    def get_node_from_key(self, key: Any, replica: bool = False) -> Any:
        slot = self.keyslot(key)
        for slots, nodes in self._get_slot_ranges():
            if slot in slots:
                return next(iter(nodes[replica:]), None)
        raise SlotNotCoveredError(f"no node serves slot {slot}")

    def get_redis_connection(self, node: Any) -> Any:
        """Return a client for `node` alone."""
        known_node = self._nodes_by_name.setdefault(node.name, ClusterNode(node.host, node.port))
        if known_node.redis_connection is None:
            overrides = {"confirm_writes": False, "read_from": "primary"}
            arguments = self._node_arguments | overrides | {"host": node.host, "port": node.port}
            client = self.client_class.from_pool(self.pool_class(**arguments))
            client.response_callbacks = self.response_callbacks
            known_node.redis_connection = client
        return known_node.redis_connection

    def _split_command_across_slots(self, command: str, *keys: Any) -> Any:
        return self._client.execute_command(command, *keys)

    def _get_slot_ranges(self) -> list[tuple[range, list[Any]]]:
        return self._slot_ranges

    def _convert_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        refuse_arguments(arguments, _REFUSED_ARGUMENTS)
        for name in (*_REFUSED_ARGUMENTS, *_REPLACED_ARGUMENTS):
            arguments.pop(name, None)
        if arguments.pop("load_balancing_strategy", None):
            arguments["read_from"] = "replica"
        if arguments.pop("ssl", False):
            arguments["connection_class"] = self.tls_connection_class
        elif "connection_class" not in arguments:  # redis-py uses ssl_ arguments only with `ssl`
            return {name: value for name, value in arguments.items() if not name.startswith("ssl_")}
        return arguments

    def _needs_target_nodes(self, command: Any, options: dict[str, Any]) -> bool:
        """Return whether redis-py's result for `command` depends on which nodes it is sent to."""
        if options.get("target_nodes"):
            return True
        options.pop("target_nodes", None)
        return command in _PER_NODE_COMMANDS or self.COMMAND_FLAGS.get(command) == self.DEFAULT_NODE

    async def _execute_on_nodes(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        command, backend = args[0], self.connection_pool.backend
        target = options.pop("target_nodes", None)
        spec = backend.codec.build_call(args).spec
        guard = backend.codec.guard
        is_scoped = guard and guard.is_confined and command in ("DBSIZE", "FLUSHDB")
        if command in _WHOLE_KEYSPACE_COMMANDS and (
            target is None or target in (self.PRIMARIES, self.ALL_NODES)
        ):
            return await resolve_result(self._client.execute_command(*args, **options))
        if is_scoped or (spec.name and spec.keys and spec.is_write):
            raise build_refusal(spec.name, "it is routed by its keys, so omit target_nodes")
        await self._refresh_nodes()
        results = {}
        for node in self._select_nodes(target or self.COMMAND_FLAGS[command]):
            client = self.get_redis_connection(node)
            results[node.name] = await resolve_result(client.execute_command(*args, **options))
        if callback := self.CLUSTER_COMMANDS_RESPONSE_CALLBACKS.get(command):
            results = {name: callback(result, **options) for name, result in results.items()}
        if merge_results := self.RESULT_CALLBACKS.get(command):
            return merge_results(command, results)
        return results.popitem()[1] if len(results) == 1 else results

    def _select_nodes(self, target: Any) -> list[Any]:
        if isinstance(target, str):
            selectors = {
                self.ALL_NODES: self.get_nodes,
                self.PRIMARIES: self.get_primaries,
                self.REPLICAS: self.get_replicas,
                self.RANDOM: self.get_random_node,
                self.DEFAULT_NODE: self.get_default_node,
            }
            if target not in selectors:
                raise build_refusal("", f"target_nodes must be nodes, or one of {list(selectors)}")
            target = selectors[target]()
        if isinstance(target, dict):
            return list(target.values())
        return target if isinstance(target, list) else [target]

    async def _refresh_nodes(self) -> None:
        """Query CLUSTER SLOTS, unless the node table is recent."""
        if monotonic() < self._refreshed_at + _NODE_TABLE_TTL_SECONDS:
            return
        backend = self.connection_pool.backend
        call = backend.codec.build_call(("CLUSTER", "SLOTS"))
        await backend.send_call(call)
        slot_ranges = []
        for first_slot, last_slot, *entries in backend.codec.convert_reply(call, True):
            nodes = [
                # An empty host means the host that was queried.
                ClusterNode(host.decode() or call.address.rpartition(":")[0], port, REPLICA)
                for host, port, *_ in entries
            ]
            nodes[0].server_type = PRIMARY
            for node in nodes:
                node.redis_connection = self.get_redis_connection(node)
            slot_ranges.append((range(first_slot, last_slot + 1), nodes))
        self._slot_ranges, self._refreshed_at = slot_ranges, monotonic()
        self._nodes_by_name = {node.name: node for _, nodes in slot_ranges for node in nodes}

    def _get_all_clients(self) -> list[Any]:
        return [self._client, *(node.redis_connection for node in self._nodes_by_name.values())]


def _default_to_plain_pipelines(module_client: Any) -> Any:
    """Make the pipelines of `module_client` transactions only on request, as in a Cluster."""
    module_client.pipeline = partial(module_client.pipeline, transaction=False)
    return module_client
