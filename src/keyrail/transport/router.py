"""The transport's entry point: send calls, and set each one's reply within one deadline."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from keyrail.transport.call import Call
from keyrail.transport.connection.node import Node
from keyrail.transport.connection.pool import Pool
from keyrail.transport.error_value import ErrorValue, TransportError
from keyrail.transport.replica_reads import is_replica_read, read_with_fallback
from keyrail.transport.retry import execute_with_retry, retry_transient_errors
from keyrail.transport.runtime import Runtime, run_sync
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.threads.pool import ThreadPool
from keyrail.transport.topology.base import R, Topology, TopologyFactory
from keyrail.transport.url import Address

CLOSE_TIMEOUT_SECONDS = 1.0
"""How long `Router.close` waits, at most, for the replies to calls in flight."""

# A forked child must not even close what it inherits: its event loop's poller is the parent's.
_inherited_topologies: list[object] = []
_routers: "WeakSet[Router]" = WeakSet()


def _reset_routers_after_fork() -> None:
    for router in _routers:
        router.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_routers_after_fork)


class Router:
    """Sends one client's calls. It keeps a `Topology` for each context that they come from.

    A context is a process or, under asyncio, an event loop. Use `create_router` to construct one. A
    `timeout` of 0.0 means `settings.timeout`.
    """

    def __init__(
        self,
        settings: ConnectionSettings,
        get_context_key: Callable[[], object],
        create_runtime: Callable[[], Runtime],
        create_topology: TopologyFactory,
    ) -> None:
        self.settings = settings
        self.name = str(settings.target)
        self.closed = False
        self.primary_readers: WeakSet[object] = WeakSet()
        """Held locks and open watches. While there is one, `read_from="replica"` is suspended."""
        self._timeout = settings.timeout
        self._get_context_key = get_context_key
        self._create_runtime = create_runtime
        self._create_topology = create_topology
        self._pid = os.getpid()
        self._topologies: dict[object, Topology] = {}
        self._live_topologies: WeakValueDictionary[int, Topology] = WeakValueDictionary()
        """By the hash of the context key. Includes those that only a stopped event loop references.
        """
        _routers.add(self)

    def get_topology(self) -> Topology:
        """Return the topology of the caller's context. For use inside the transport only."""
        return self._topologies.get(self._get_context_key()) or self._create_context_topology()

    def get_nodes(self) -> list[Node]:
        """Return the nodes of every topology in this process."""
        self.reset_after_fork()
        return [
            node for topology in self._get_live_topologies() for node in topology.get_all_nodes()
        ]

    def get_deadline(self, timeout: float = 0.0) -> float:
        return monotonic() + (timeout or self._timeout)

    def get_runtime(self) -> Runtime:
        """Return the runtime of the caller's process or event loop. Each has exactly one."""
        return self.get_topology().runtime

    async def get_primaries(self, deadline: float) -> list[Node]:
        """Return the nodes that together hold every key. Raises TransportError."""
        return await self.get_topology().get_primaries(deadline)

    def get_known_node(self, call: Call[Any]) -> Node | None:
        """Return the node for `call`, or None if finding it would require I/O."""
        return self.get_topology().get_known_node(call)

    def get_current_node(self, call: Call[Any]) -> Node | None:
        """Return `get_known_node(call)`, or None while the sentinels' last report is expired."""
        return self.get_topology().get_current_node(call)

    async def get_current_nodes(self, timeout: float) -> list[Node]:
        """Return the nodes whose replies are authoritative.

        Under Sentinel that is the primary, after waiting up to `timeout` for a current report.
        """
        return await self.get_topology().get_current_nodes(monotonic() + timeout)

    def find_node(self, name: str) -> Node | None:
        """Return the node whose `name`, as in `Call.address`, is `name`."""
        return next((node for node in self.get_topology().get_nodes() if node.name == name), None)

    def create_node(self, address: Address, *, anonymous: bool = False) -> Node:
        """Return a node for `address` outside the topology. The caller must close it.

        An `anonymous` node ignores the URL's credentials and database.
        """
        settings = self.settings
        if anonymous:
            target = replace(settings.target, username="", password="", db=0)
            settings = replace(settings, target=target)
        return Node(address, settings, self.get_runtime())

    async def list_replica_addresses(
        self, primaries: list[Node], deadline: float
    ) -> list[Address] | None:
        """Return the addresses of all replicas of `primaries`, or None if the query is refused.

        Raises TransportError.
        """
        return await self.get_topology().list_all_replicas(primaries, deadline)

    async def route_call(self, call: Call[Any], deadline: float) -> Node:
        """Return the node for `call`, without sending it. Raises TransportError."""
        return (await self.get_topology().route([call], True, deadline))[0][0]

    def report_error(self, node: Node, call: Call[Any], error: ErrorValue) -> None:
        """Update the topology after `call` failed on a `PushConnection` to `node`."""
        self.get_topology().handle_error(node, call, error)

    async def scan_cluster(
        self, cursor: int, build_call: Callable[[int], Call[tuple[int, R]]], timeout: float = 0.0
    ) -> tuple[int, R]:
        """Return the next cursor and one page of a SCAN over a cluster. Raises keyrail.Error.

        `build_call` returns the SCAN call for one node's own cursor.
        """
        topology, deadline = self.get_topology(), self.get_deadline(timeout)
        send_to_node = partial(self.send_to_node, timeout=timeout)
        attempt = partial(topology.scan_page, cursor, build_call, send_to_node, deadline)
        try:
            return await retry_transient_errors(topology.runtime, attempt, deadline)
        except TransportError as error:
            error_value = error.value
        raise error_value.to_exception("SCAN", self.name)

    def observe(self, calls: Sequence[Call[Any]], atomic: bool) -> AbstractContextManager[None]:
        """Return the context in which `Watch` sends `calls`. See `ObservedRouter`."""
        return nullcontext()

    async def send_call(self, call: Call[Any], timeout: float = 0.0) -> None:
        """Send `call`. The fast path skips the retry logic unless the first attempt fails."""
        deadline = monotonic() + (timeout or self._timeout)
        topology = self._topologies.get(self._get_context_key()) or self._create_context_topology()
        node = topology.get_known_node(call)
        executor = node.executor_cache[call.confirm].get(call.spec) if node else None
        if node is None or executor is None or call.block_seconds or call.follow_up_calls:
            await execute_with_retry(topology, [call], False, deadline)
            return
        call.address = node.name
        await executor.exchange((call,), deadline)
        if type(call.reply) is ErrorValue:
            await execute_with_retry(topology, [call], False, deadline, [(node, [call])])

    def send_call_sync(self, call: Call[Any], timeout: float = 0.0) -> None:
        """Send `call` synchronously, as `send_call` does, without coroutines if possible."""
        deadline = monotonic() + (timeout or self._timeout)
        topology = self._topologies.get(self._get_context_key()) or self._create_context_topology()
        node = topology.get_known_node(call)
        executor = node.executor_cache[call.confirm].get(call.spec) if node else None
        if (
            node is None
            or not isinstance(executor, Pool)
            or call.block_seconds
            or call.follow_up_calls
        ):
            run_sync(execute_with_retry(topology, [call], False, deadline))
            return
        call.address = node.name
        if not (isinstance(executor, ThreadPool) and executor.try_exchange(call, deadline)):
            run_sync(executor.exchange((call,), deadline))
        if type(call.reply) is ErrorValue:
            run_sync(execute_with_retry(topology, [call], False, deadline, [(node, [call])]))

    async def send_calls(
        self, calls: Sequence[Call[Any]], atomic: bool = False, timeout: float = 0.0
    ) -> None:
        """Send `calls`, and set the `reply` of each. `atomic` calls form a transaction."""
        if calls:
            await execute_with_retry(self.get_topology(), calls, atomic, self.get_deadline(timeout))

    async def send_to_node(
        self, node: Node, calls: Sequence[Call[Any]], timeout: float = 0.0
    ) -> None:
        """Send `calls` to `node`, without routing them."""
        await execute_with_retry(
            self.get_topology(), calls, False, self.get_deadline(timeout), pinned_node=node
        )

    def can_read_from_replica(self, calls: Sequence[Call[Any]]) -> bool:
        """Return whether `calls` may be passed to `read_from_replicas` at this moment."""
        return bool(calls) and not self.primary_readers and all(map(is_replica_read, calls))

    async def read_from_replicas(self, calls: Sequence[Call[Any]], deadline: float) -> None:
        """Send `calls`, preferring replicas. Every other method uses only primaries."""
        await read_with_fallback(self.get_topology(), calls, deadline)

    async def close(self) -> None:
        """Reject new calls, wait briefly for those in flight, then close every connection."""
        self.closed = True
        try:
            topology = self.get_topology()
            topology.close()
            deadline = monotonic() + min(self._timeout, CLOSE_TIMEOUT_SECONDS)
            for node in topology.get_all_nodes():
                await node.wait_until_idle(deadline)
        finally:
            self.abort()
        await topology.runtime.sleep(0)  # lets an event loop release the sockets

    def abort(self) -> None:
        """Close every connection now. It is safe to call from any thread, and from a finalizer."""
        self.closed = True
        if self._pid == os.getpid():
            for topology in self._get_live_topologies():
                topology.runtime.call_soon_threadsafe(topology.abort)

    def reopen(self) -> None:
        """Accept calls again after `close` or `abort`, on new connections."""
        if self.closed:
            self._topologies, self._live_topologies = {}, WeakValueDictionary()
            self.closed = False

    def reset_after_fork(self) -> None:
        """Discard the parent's topologies if this process is a forked child."""
        if self._pid != os.getpid():
            _inherited_topologies.append(self._topologies)
            self._topologies, self._live_topologies, self._pid = (
                {},
                WeakValueDictionary(),
                os.getpid(),
            )

    def _create_context_topology(self) -> Topology:
        self.reset_after_fork()  # a fork in C code runs no hook, but changes the key
        self._detach_stopped_loops()
        context_key = self._get_context_key()
        topology = self._live_topologies.get(hash(context_key)) or self._create_topology(
            self.settings, self._create_runtime()
        )
        topology = self._live_topologies[hash(context_key)] = self._topologies.setdefault(
            context_key, topology
        )
        if self.closed:
            topology.close()
        return topology

    def _detach_stopped_loops(self) -> None:
        """Move each stopped loop's topology into that loop's callback queue.

        If the loop runs again, the callback restores the topology. If the loop is garbage
        collected, so is the topology.
        """
        for context_key, topology in list(self._topologies.items()):
            if not topology.runtime.is_running:
                self._topologies.pop(context_key, None)
                topology.runtime.call_soon_threadsafe(
                    partial(self._topologies.update, {context_key: topology})
                )

    def _get_live_topologies(self) -> list[Topology]:
        topologies = (reference() for reference in self._live_topologies.valuerefs())
        return [topology for topology in topologies if topology and not topology.runtime.is_closed]
