"""The router of a blocking `memory://` client."""

from collections.abc import Callable
from typing import Any

from keyrail.catalog import CommandSpec
from keyrail.transport.call import Call
from keyrail.transport.error_value import ErrorValue
from keyrail.transport.retry import execute_with_retry
from keyrail.transport.router import Router
from keyrail.transport.runtime import Runtime, run_sync
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.threads.memory_stream import MemoryPool
from keyrail.transport.topology.base import Route, TopologyFactory


class MemoryRouter(Router):
    """Remembers the pool of each command, so that a call needs no routing and no deadline.

    A remembered pool runs the call only if it can do so without waiting. If the engine is busy, or
    the pool is closed or was inherited through a fork, `Router` handles the call as usual.
    """

    def __init__(
        self,
        settings: ConnectionSettings,
        get_context_key: Callable[[], object],
        create_runtime: Callable[[], Runtime],
        create_topology: TopologyFactory,
    ) -> None:
        super().__init__(settings, get_context_key, create_runtime, create_topology)
        self._pools: dict[CommandSpec, MemoryPool] = {}
        self._node_name = str(settings.target.addresses[0])

    def send_call_sync(self, call: Call[Any], timeout: float = 0.0) -> None:
        pool = self._pools.get(call.spec)
        if pool is None or call.follow_up_calls or not pool.try_execute(call, 0.0):
            super().send_call_sync(call, timeout)
            self._remember_pool(call)
            return
        call.address = self._node_name
        if type(call.reply) is ErrorValue:
            topology, deadline = self.get_topology(), self.get_deadline(timeout)
            routes: list[Route] = [(node, [call]) for node in topology.get_nodes()]
            run_sync(execute_with_retry(topology, [call], False, deadline, routes))

    def _remember_pool(self, call: Call[Any]) -> None:
        node = self.get_known_node(call)
        executor = node.executor_cache[call.confirm].get(call.spec) if node else None
        if isinstance(executor, MemoryPool):
            self._pools[call.spec] = executor
