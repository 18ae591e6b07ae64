"""Report a client's calls and pool usage to an observer. Other clients have no overhead."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

from keyrail.errors import Error
from keyrail.transport.call import Call
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import ErrorValue
from keyrail.transport.router import Router
from keyrail.transport.runtime import Runtime
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.topology.base import TopologyFactory


@runtime_checkable
class Observer(Protocol):
    """The interface of the `observer` option, which `integrations.otel.Telemetry` implements."""

    def attach(self, router: Router) -> None:
        """Register a new client's `router`, whose pools `get_lane_stats` can read."""

    def observe(
        self, router: Router, calls: Sequence[Call[Any]], atomic: bool
    ) -> AbstractContextManager[None]:
        """Return a context manager that is entered while `calls` are sent.

        When it exits without an exception, every call has its reply.
        """

    def record_refusal(self, error: Error) -> None:
        """Record `error`, which the guard is about to raise."""


class ObservedRouter(Router):
    """A `Router` that wraps each send in `Observer.observe`."""

    def __init__(
        self,
        settings: ConnectionSettings,
        get_context_key: Callable[[], object],
        create_runtime: Callable[[], Runtime],
        create_topology: TopologyFactory,
        observer: Observer,
    ) -> None:
        super().__init__(settings, get_context_key, create_runtime, create_topology)
        self._observe = observer.observe
        observer.attach(self)

    def observe(self, calls: Sequence[Call[Any]], atomic: bool) -> AbstractContextManager[None]:
        return self._observe(self, calls, atomic)

    async def send_call(self, call: Call[Any], timeout: float = 0.0) -> None:
        with self._observe(self, (call,), False):
            await super().send_call(call, timeout)

    def send_call_sync(self, call: Call[Any], timeout: float = 0.0) -> None:
        with self._observe(self, (call,), False):
            super().send_call_sync(call, timeout)

    async def send_calls(
        self, calls: Sequence[Call[Any]], atomic: bool = False, timeout: float = 0.0
    ) -> None:
        if calls:
            with self._observe(self, calls, atomic):
                await super().send_calls(calls, atomic, timeout)

    async def send_to_node(
        self, node: Node, calls: Sequence[Call[Any]], timeout: float = 0.0
    ) -> None:
        with self._observe(self, calls, False):
            await super().send_to_node(node, calls, timeout)

    async def read_from_replicas(self, calls: Sequence[Call[Any]], deadline: float) -> None:
        with self._observe(self, calls, False):
            await super().read_from_replicas(calls, deadline)


def get_call_error(call: Call[Any]) -> ErrorValue | None:
    """Return the error that `call.result()` will raise, or None. `call` must have its reply.

    Only decoding shows whether a reply is valid, so it is decoded here. The result is cached for
    the caller, so that a codec still runs once.
    """
    parse, reply = call.parse, call.reply
    if type(reply) is ErrorValue:
        return reply
    try:
        cached_results = [call.result()]
    except Error as error:
        return ErrorValue(type(error), error.outcome, error.reason)
    call.parse = lambda raw_reply: (
        cached_results.pop() if cached_results and raw_reply is reply else parse(raw_reply)
    )
    return None


class LaneStats(NamedTuple):
    """A snapshot of one pool of connections to one server, from `pool_stats()`."""

    address: str
    lane: str
    access: str
    """The access level whose credentials the pool uses."""
    limit: int
    used: int
    idle: int
    waiting: int
    """The number of callers that are queued for a connection."""


def get_lane_stats(router: Router) -> list[LaneStats]:
    """Return the usage of every existing executor of `router`, summed over event loops."""
    usages: dict[tuple[str, str, str], list[tuple[int, ...]]] = {}
    for node in router.get_nodes():
        for (pool_type, access, *_), executor in list(node.executors.items()):
            usages.setdefault((node.name, str(pool_type), str(access)), []).append(
                executor.get_usage()
            )
    return [
        LaneStats(*name, *map(sum, zip(*executor_usages, strict=True)))
        for name, executor_usages in sorted(usages.items())
    ]
