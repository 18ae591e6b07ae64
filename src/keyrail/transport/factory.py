"""Create a router with the topology and the runtime that its settings select.

Sentinel, Cluster, write confirmation, asyncio and the embedded engine are imported only by clients
that use them, which keeps `import keyrail` fast. They are imported when the client is constructed,
not at its first call. There, the import would count against the timeout, and a process that forks
while another thread is importing gives its child a module lock that is never released.
"""

import codecs
from collections.abc import Callable
from functools import partial
from os import getpid

from keyrail.transport.observer import ObservedRouter, Observer
from keyrail.transport.router import Router
from keyrail.transport.runtime import Runtime
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.threads.runtime import ThreadRuntime
from keyrail.transport.topology.base import TopologyFactory
from keyrail.transport.topology.standalone import StandaloneTopology


def create_router(
    settings: ConnectionSettings, *, asynchronous: bool, observer: Observer | None = None
) -> Router:
    """Return a router for `settings`: for asyncio if `asynchronous`, otherwise for threads.

    The router connects at its first call.
    """
    create_topology = _load_topology_factory(settings)
    get_context_key, create_runtime = _load_runtime(asynchronous)
    router_class = _load_router_class(settings, asynchronous)
    if observer is None:
        return router_class(settings, get_context_key, create_runtime, create_topology)
    return ObservedRouter(settings, get_context_key, create_runtime, create_topology, observer)


def preload_modules(settings: ConnectionSettings, *, asynchronous: bool) -> None:
    """Import the modules that `create_router` needs for `settings` and `asynchronous`."""
    _load_topology_factory(settings)
    _load_runtime(asynchronous)
    _load_router_class(settings, asynchronous)


def _load_router_class(settings: ConnectionSettings, asynchronous: bool) -> type[Router]:
    """Return the router class of a client without an observer. Load the engine for `memory://`."""
    if settings.target.addresses[0].scheme != "memory":
        return Router
    from keyrail.transport.connection.embedded import load_engine
    from keyrail.transport.memory.router import MemoryRouter

    load_engine()
    return Router if asynchronous or settings.confirm_writes else MemoryRouter


def _load_topology_factory(settings: ConnectionSettings) -> TopologyFactory:
    if settings.target.topology == "sentinel":
        from keyrail.transport.topology.sentinel.topology import SentinelTopology

        return SentinelTopology
    if settings.target.topology == "cluster":
        from keyrail.transport.topology.cluster.topology import ClusterTopology

        return ClusterTopology
    if settings.confirm_writes:
        from keyrail.transport.replication.write_confirmer import ReplicaWriteConfirmer

        return partial(StandaloneTopology, create_write_confirmer=ReplicaWriteConfirmer)
    return StandaloneTopology


def _load_runtime(asynchronous: bool) -> tuple[Callable[[], object], Callable[[], Runtime]]:
    """Return the context lookup function and runtime class, for asyncio if `asynchronous`."""
    codecs.lookup("idna")  # getaddrinfo would import this codec at the first connection
    if not asynchronous:
        return getpid, ThreadRuntime
    from asyncio import get_running_loop

    from keyrail.transport.aio.runtime import AsyncioRuntime

    return get_running_loop, AsyncioRuntime
