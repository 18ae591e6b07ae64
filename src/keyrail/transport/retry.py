"""Route calls, send them, and retry the ones that are safe to retry, until one deadline.

Each attempt routes the calls, checks that their nodes support them, sends them, and resolves any
error replies (`error_resolution`). Every call then has a reply or an `ErrorValue`. Errors that
indicate a node's state are reported to the topology, so that the next attempt can be routed better.

`retry_policy` selects the calls for the next attempt. The error must be transient, a write must be
known not to have run, and no call may be reordered after a later one that conflicts with it. The
first retry is immediate, and later ones use exponential backoff. Retrying stops when the next
attempt would start after the deadline, or after `MAX_REDIRECTS` consecutive redirects.

The deadline covers queueing, connecting and all attempts, but not the time for which the server
holds a blocking call. A call that was `unknown` in any attempt is never reported as `not_run`.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from math import inf
from time import monotonic
from typing import Any, TypeVar

from keyrail.catalog import Access, CommandSpec
from keyrail.errors import DeadlineExceeded, Outcome, ServerError
from keyrail.transport.call import Call, fail_calls, get_specs, has_error
from keyrail.transport.confirmation import WriteConfirmer
from keyrail.transport.connection import probe, proxy
from keyrail.transport.connection.node import Node, PoolType
from keyrail.transport.connection.send import Exchange, send_calls
from keyrail.transport.error_resolution import is_still_refused, resolve_errors
from keyrail.transport.error_value import (
    ABANDONED,
    NOT_SENT,
    ErrorValue,
    TransportError,
    make_timeout_error,
)
from keyrail.transport.retry_policy import (
    convert_evalsha_to_eval,
    get_backoff_delay,
    get_retryable_calls,
    reduce_block_timeout,
)
from keyrail.transport.runtime import Runtime
from keyrail.transport.topology.base import Route, Topology

T = TypeVar("T")

MAX_REDIRECTS = 16
"""The most consecutive MOVED or ASK replies that one call follows."""

_NEAR_DEADLINE_SECONDS = 0.1
_NOT_LOADED = make_timeout_error("sending a script that the server lacks")
_ACCESS_RANKS = {Access.ORDINARY: 0, Access.ADVANCED: 1, Access.RAW: 2, Access.ADMIN: 3}


class RetryTimer:
    """Schedules the attempts of one operation: the first retry at once, later ones with backoff.

    No later retry starts more than `retry_seconds` after the first.
    """

    def __init__(self, runtime: Runtime, retry_seconds: float = inf) -> None:
        self._runtime = runtime
        self._retry_seconds = retry_seconds
        self._retry_deadline = inf
        self._failure_count = 0

    async def wait_for_retry(self, deadline: float) -> bool:
        """Sleep until the next attempt. Return False at once if it would start after `deadline`."""
        delay = get_backoff_delay(self._failure_count) if self._failure_count else 0.0
        if (now := monotonic()) + delay >= min(deadline, self._retry_deadline):
            return False
        if not self._failure_count:
            self._retry_deadline = now + self._retry_seconds
        self._failure_count += 1
        if delay:
            await self._runtime.sleep(delay)
        return True


async def retry_transient_errors(
    runtime: Runtime,
    attempt: Callable[[], Awaitable[T]],
    deadline: float,
    retry_seconds: float = inf,
) -> T:
    """Return the result of `attempt`, repeating it while it raises a transient TransportError."""
    timer = RetryTimer(runtime, retry_seconds)
    while True:
        try:
            return await attempt()
        except TransportError as error:
            error_value = error.value
        if not (error_value.is_transient and await timer.wait_for_retry(deadline)):
            raise TransportError(error_value)


async def execute_with_retry(
    topology: Topology,
    calls: Sequence[Call[Any]],
    atomic: bool,
    deadline: float,
    first_attempt: list[Route] | None = None,
    pinned_node: Node | None = None,
) -> None:
    """Set the `reply` of every call. `atomic` calls are sent as one transaction.

    `first_attempt` is an attempt that the caller has already made. With `pinned_node`, every
    attempt goes to that node and is not routed.
    """
    split = None if atomic or first_attempt or pinned_node else topology.split_calls(calls)
    calls = split.calls if split else calls
    started_at = monotonic()
    routes = first_attempt or await _run_attempt(topology, calls, atomic, deadline, pinned_node)
    if first_attempt:
        await resolve_errors(*first_attempt[0], deadline)
    unknown_calls: set[Call[Any]] = set()
    timer, redirect_count = None, 0
    while has_error(calls):
        report_node_errors(topology, routes)
        retries = _select_retries(topology, calls, atomic)
        if not retries or (pinned_node and pinned_node.retired):
            break
        is_redirected = all(call.reply.is_redirect for call in retries)
        redirect_count = redirect_count + 1 if is_redirected else 0
        elapsed_seconds = monotonic() - started_at
        deadline += max([reduce_block_timeout(call, elapsed_seconds) for call in retries])
        timer = timer or RetryTimer(topology.runtime, topology.settings.retry_seconds)
        if redirect_count > MAX_REDIRECTS or not await timer.wait_for_retry(deadline):
            if monotonic() >= deadline:
                fail_calls([call for call in retries if call.reply.code == "NOSCRIPT"], _NOT_LOADED)
            break
        unknown_calls.update(call for call in retries if call.reply.outcome is Outcome.UNKNOWN)
        started_at = monotonic()
        is_near_deadline = deadline - started_at < _NEAR_DEADLINE_SECONDS
        previous_errors = {call: call.reply for call in retries} if is_near_deadline else {}
        routes = await _run_attempt(topology, retries, atomic, deadline, pinned_node)
        _restore_previous_errors(previous_errors)
    for call in unknown_calls:  # a later attempt that did not run says nothing about the first
        if type(call.reply) is ErrorValue and call.reply.outcome is Outcome.NOT_RUN:
            call.reply = call.reply.with_outcome(Outcome.UNKNOWN)
    if split:
        split.merge_replies()


async def prepare_confirmation(
    confirmer: WriteConfirmer, calls: Sequence[Call[Any]], deadline: float
) -> bool:
    """Return whether replicas must confirm `calls`. Raise TransportError if they could not."""
    if any(call.needs_confirmation for call in calls):
        await confirmer.wait_until_ready(deadline)
        return True
    if not all(call.confirm for call in calls):
        await confirmer.require_support(deadline)
    return False


def report_node_errors(topology: Topology, routes: list[Route]) -> None:
    """Pass to `topology` each error that may mean that its node has failed or changed role."""
    for node, calls in routes:
        for call in calls:
            # A script that gets READONLY has run, so that error is not transient.
            if type(error := call.reply) is ErrorValue and (
                error.is_transient
                or error.error_class is DeadlineExceeded
                or error.code == "READONLY"
            ):
                topology.handle_error(node, call, error)


def _select_retries(
    topology: Topology, calls: Sequence[Call[Any]], atomic: bool
) -> list[Call[Any]]:
    """Return the calls for the next attempt, with EVALSHA rewritten as EVAL after NOSCRIPT."""
    return [
        call
        for call in get_retryable_calls(calls, atomic, topology.get_ordering_keys)
        if call.reply.code != "NOSCRIPT" or convert_evalsha_to_eval(call)
    ]


def _restore_previous_errors(previous_errors: dict[Call[Any], ErrorValue]) -> None:
    """Restore the error in `previous_errors` of each retry that timed out before it was sent."""
    for call, previous_error in previous_errors.items():
        if (
            type(error := call.reply) is ErrorValue
            and error.error_class is DeadlineExceeded
            and error.outcome is Outcome.NOT_RUN
            and previous_error.error_class is not ServerError
        ):
            call.reply = previous_error


async def _run_attempt(
    topology: Topology,
    calls: Sequence[Call[Any]],
    atomic: bool,
    deadline: float,
    pinned_node: Node | None,
) -> list[Route]:
    """Route `calls`, send them to their nodes concurrently, and return the routes."""
    try:
        if pinned_node:
            routes = [(pinned_node, calls)]
        else:
            routes = await topology.route(calls, atomic, deadline)
    except TransportError as error:
        for call in calls:
            call.reply, call.address = error.value, str(topology.settings.target)
        return []
    try:
        if len(routes) == 1:
            await _send_to_node(*routes[0], atomic, deadline)
        elif routes:
            jobs = [partial(_send_to_node, *route, atomic, deadline) for route in routes]
            await topology.runtime.gather(jobs)
    except BaseException:
        for _, routed_calls in routes:
            fail_calls(routed_calls, ABANDONED)
        raise
    return routes


async def _send_to_node(
    node: Node, calls: Sequence[Call[Any]], atomic: bool, deadline: float
) -> None:
    """Check that `node` supports `calls`, send them on their executor, and resolve errors."""
    address, is_single_call = node.name, len(calls) == 1 and not atomic
    for call in calls:
        call.address = address
    is_retry = calls[0].reply is not NOT_SENT
    if is_retry and not atomic and await is_still_refused(node, calls, deadline):
        return
    specs = get_specs(calls)
    access = _get_access(specs, atomic)
    if probe.needs_capability_check(node, specs):
        calls = await probe.filter_supported_calls(node, access, calls, atomic, deadline)
        specs = get_specs(calls)
        access = _get_access(specs, atomic)  # an emulated option is now a script
    pool_type = PoolType.ADMIN if access is Access.ADMIN else PoolType.REGULAR
    may_be_proxy, confirmer = not proxy.is_known_server(node), node.write_confirmer
    try:
        if may_be_proxy:
            calls = await proxy.filter_routable_calls(node, access, calls, atomic, deadline)
        if not calls:
            return
        if confirmer and await prepare_confirmation(confirmer, calls, deadline):
            pool_type = PoolType.CONFIRMED
    except TransportError as error:
        fail_calls(calls, error.value)
        return
    if any(spec.is_blocking for spec in specs) and any(call.block_seconds for call in calls):
        executor = node.get_executor(PoolType.BLOCKING, access)
    else:
        executor, call = node.get_executor(pool_type, access), calls[0]
        if is_single_call and not call.follow_up_calls and proxy.allows_fast_path(node, call.spec):
            node.executor_cache[call.confirm][call.spec] = executor
    exchange: Exchange = executor.exchange
    if atomic and may_be_proxy and node.is_proxy:
        exchange = partial(proxy.exchange_transaction, node, access)
    if not await send_calls(exchange, calls, atomic, deadline):
        node.recycle_connections()
    if may_be_proxy:
        proxy.inspect_replies(node, calls)
    if has_error(calls):
        await resolve_errors(node, calls, deadline)


def _get_access(specs: Iterable[CommandSpec], atomic: bool) -> Access:
    """Return the highest access level that `specs` need."""
    access = Access.ADVANCED if atomic else Access.ORDINARY
    for spec in specs:
        if _ACCESS_RANKS.get(spec.access, 0) > _ACCESS_RANKS[access]:
            access = spec.access
    return access
