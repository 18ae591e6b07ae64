"""Keep cached state about several servers current, without making callers wait for it.

Refreshes run in the background, one at a time, and only after the state has been used, so an idle
client sends nothing. Each refresh returns the TTL of its result. The next one starts after half of
that TTL, so a busy client never finds the state expired.
"""

import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Generic, NamedTuple, TypeVar

from keyrail.errors import ConnectionFailed, DeadlineExceeded, Outcome
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import ErrorValue, TransportError, make_timeout_error
from keyrail.transport.runtime import OneShotEvent, Runtime

T = TypeVar("T")

STABLE_TTL_SECONDS = 2.0
"""The TTL of a result when no change is expected."""
UNSTABLE_TTL_SECONDS = 0.2
"""The TTL of a result when a change is expected."""

_MIN_INTERVAL_SECONDS = 0.03  # between refreshes, however many calls fail
_RESPAWN_SECONDS = 0.25  # before a refresh that has not started is spawned again
_POLL_DELAY_PER_WAITER = 0.002
_QUORUM_GRACE_SECONDS = 0.05  # for the other nodes, once a quorum has replied
_INVALID_TOPOLOGY = ErrorValue(
    ConnectionFailed, Outcome.NOT_RUN, "a server returned an invalid topology reply"
)
_TOPOLOGY_TIMEOUT = make_timeout_error("querying the servers for their topology")


class BackgroundRefresher:
    """Schedules `refresh`, which updates some state and returns its TTL in seconds.

    `refresh` may raise TransportError.
    """

    def __init__(self, runtime: Runtime, refresh: Callable[[], Awaitable[float]]) -> None:
        self.error: ErrorValue | None = None
        """The error of the latest refresh, if it failed."""
        self._runtime = runtime
        self._refresh = refresh
        self._refresh_lock = threading.Lock()  # never waited on
        self._waiters: dict[OneShotEvent, None] = {}
        self._next_refresh_time = self._expiry_time = 0.0
        self._earliest_start_time = self._spawned_at = 0.0
        self._started_count = self._finished_count = self._invalidated_count = 0

    def refresh_if_due(self) -> bool:
        """Start a refresh if one is due, and return whether the state is still unexpired."""
        now = monotonic()
        if (
            now >= self._next_refresh_time
            and now >= self._spawned_at + _RESPAWN_SECONDS
            and not self._refresh_lock.locked()
        ):
            self._spawned_at = now  # not a lock, which a signal could leave held
            with suppress(RuntimeError):  # out of threads, or the interpreter is ending
                self._runtime.spawn(self._run_refresh)
        return now < self._expiry_time

    def start_refresh(self) -> None:
        """Refresh in the background now, without expiring the current state."""
        self._next_refresh_time = 0.0
        self.refresh_if_due()

    @property
    def has_result(self) -> bool:
        """Whether the latest refresh succeeded and has not been invalidated. It may be expired."""
        return self.error is None and self._expiry_time > 0

    def invalidate(self) -> None:
        """Expire the current state, and also the result of any refresh in progress."""
        self._invalidated_count = self._started_count
        self._next_refresh_time = self._expiry_time = 0.0

    async def wait_until_current(self, deadline: float) -> None:
        """Wait until the state is current. Raise TransportError on failure or at `deadline`."""
        required_count = self._started_count + 1  # any later refresh suffices, even if invalidated
        while self._finished_count < required_count and not self.refresh_if_due():
            if monotonic() >= deadline:
                raise TransportError(self.error or _TOPOLOGY_TIMEOUT)
            event = self._runtime.create_event()
            try:
                self._waiters[event] = None
                if self._spawned_at or self._refresh_lock.locked():
                    # Thousands of tasks that all polled this often would starve the refresh.
                    poll_delay = _RESPAWN_SECONDS + _POLL_DELAY_PER_WAITER * len(self._waiters)
                    await event.wait(min(deadline, monotonic() + poll_delay))
            finally:
                del self._waiters[event]
        if self.error is not None:
            raise TransportError(self.error)

    async def _run_refresh(self) -> None:
        if not self._refresh_lock.acquire(blocking=False):
            return
        try:
            if (delay := self._earliest_start_time - monotonic()) > 0:
                await self._runtime.sleep(delay)
            self._started_count += 1
            started_at = monotonic()
            ttl, self.error = await self._try_refresh()
            now, self._finished_count = monotonic(), self._started_count
            if self.error is None:  # a slow refresh implies slow use of its result
                ttl += 2 * (now - started_at)
            self._earliest_start_time = now + _MIN_INTERVAL_SECONDS
            self._next_refresh_time, self._expiry_time = now + ttl / 2, now + ttl
            # Checked last, so no invalidation is lost.
            if self._invalidated_count == self._started_count:
                self._next_refresh_time = self._expiry_time = 0.0
        finally:
            self._spawned_at = 0.0
            self._refresh_lock.release()
            for event in list(self._waiters):
                event.set()

    async def _try_refresh(self) -> tuple[float, ErrorValue | None]:
        try:
            return await _convert_parse_errors(self._refresh()), None
        except TransportError as error:
            return UNSTABLE_TTL_SECONDS / 2, error.value


class QueryResults(NamedTuple, Generic[T]):
    results: list[T]
    error: ErrorValue
    """The most informative error among the nodes that gave no result."""


async def query_nodes(
    runtime: Runtime,
    nodes: Sequence[Node],
    query: Callable[[Node], Awaitable[T]],
    quorum: int,
    deadline: float,
    quorum_timeout: float = inf,
) -> QueryResults[T]:
    """Run `query` on all `nodes` concurrently, and return the results that arrive in time.

    After the first result, the others have `quorum_timeout` seconds. Once there are `quorum`
    results, the rest have only a short grace period.
    """
    results: list[T] = []
    errors: list[ErrorValue] = []
    first_event, quorum_event, all_event = (
        runtime.create_event(),
        runtime.create_event(),
        runtime.create_event(),
    )

    async def collect_result(node: Node) -> None:
        try:
            results.append(await _convert_parse_errors(query(node)))
        except TransportError as error:
            errors.append(error.value)
        is_finished = len(results) + len(errors) == len(nodes)
        for event, is_reached in (
            (all_event, False),
            (quorum_event, len(results) >= quorum),
            (first_event, results),
        ):
            if is_finished or is_reached:
                event.set()

    for node in nodes:
        runtime.spawn(partial(collect_result, node))
    if (
        nodes
        and await first_event.wait(deadline)
        and await quorum_event.wait(min(deadline, monotonic() + quorum_timeout))
    ):
        await all_event.wait(min(deadline, monotonic() + _QUORUM_GRACE_SECONDS))
    timeout_error = ErrorValue(
        DeadlineExceeded, Outcome.NOT_RUN, _TOPOLOGY_TIMEOUT.reason, is_transient=True
    )
    return QueryResults(
        results[:], min([*errors, timeout_error], key=lambda error_value: error_value.is_transient)
    )


async def _convert_parse_errors(operation: Awaitable[T]) -> T:
    """Await `operation`, and convert a parsing exception into a TransportError."""
    try:
        return await operation
    except (ValueError, TypeError, LookupError, AttributeError):
        raise TransportError(_INVALID_TOPOLOGY) from None
