"""Send the cache's calls with its own short timeout, through circuit breakers.

The timeout measures the server, so time spent in this process does not count against it: threads
queue for admission first, and a call that timed out in a local queue is sent again.
"""

from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from keyrail.cache.storage.admission import AdmissionQueue
from keyrail.cache.storage.breaker import CircuitBreakers
from keyrail.cache.storage.verification import ReadVerifier
from keyrail.client import Call, ErrorValue, Node, fail_calls, run_sync
from keyrail.errors import (
    ConnectionFailed,
    DeadlineExceeded,
    Error,
    Outcome,
    ReplyTooLarge,
    ServerError,
    Unconfirmed,
    UnsupportedError,
)

_KEYS_PER_TIMEOUT = 1000
_MAX_BURST_FACTOR = 8
_MAX_LOCAL_RETRIES = 4
_MIN_STALL_SECONDS = 0.05
_RESPONSE_ERRORS = (ReplyTooLarge, Unconfirmed, UnsupportedError)
_BREAKER_OPEN = ErrorValue(
    ConnectionFailed, Outcome.NOT_RUN, "the cache's circuit breaker for this node is open"
)


class CallSender:
    """Sends calls through one client, which is either blocking or asyncio."""

    def __init__(
        self,
        verifier: ReadVerifier,
        timeout: float,
        breakers: CircuitBreakers,
        queue: AdmissionQueue,
    ) -> None:
        self.client = verifier.client
        self.failing_nodes = breakers.failing_nodes
        self.reader_count = 0
        """The number of tasks that wait for a read. A burst of them extends the timeout."""
        self._router = self.client.router
        self._is_blocking = not self.client.asynchronous
        self._timeout = timeout
        self._breakers = breakers
        self._queue = queue
        self._verifier = verifier

    async def send(
        self, calls: Sequence[Call[Any]], key_count: int = 1, bypass_breaker: bool = False
    ) -> None:
        """Send `calls`, and set each one's reply to the server's reply or an `ErrorValue`.

        A large `key_count` extends the timeout. `bypass_breaker` sends even if a node's breaker is
        open.
        """
        if not calls:
            return
        try:
            if self._is_blocking:
                self._queue.callers[calls[0]] = None
                must_wait = len(self._queue.callers) > self._queue.capacity
                if must_wait and not await self._wait_for_admission(calls):
                    return
            allowed_calls = (
                self._apply_breakers(calls) if self.failing_nodes and not bypass_breaker else calls
            )
            is_small = key_count + self.reader_count < _KEYS_PER_TIMEOUT
            timeout = self._timeout if is_small else self._scale_timeout(key_count)
            start_time, generation = monotonic(), self._verifier.restarts.generation
            if len(allowed_calls) != 1:
                await self._router.send_calls(allowed_calls, False, timeout)
            elif self._is_blocking:
                self._router.send_call_sync(allowed_calls[0], timeout)
            else:
                await self._router.send_call(allowed_calls[0], timeout)
            if self.failing_nodes or not self._verifier.are_final(allowed_calls, generation):
                await self._process_replies(allowed_calls, start_time, generation, timeout)
        finally:
            if self._is_blocking:
                self._queue.release(calls[0])

    def send_sync(self, call: Call[Any]) -> None:
        """Send `call` from a thread as `send` does, without coroutines if possible."""
        queue, verifier = self._queue, self._verifier
        callers = queue.callers
        if len(callers) >= queue.capacity or self.failing_nodes:
            run_sync(self.send((call,)))
            return
        try:
            callers[call] = None
            if len(callers) > queue.capacity and not run_sync(self._wait_for_admission((call,))):
                return
            start_time, generation = monotonic(), verifier.restarts.generation
            hello, checked_hellos = verifier.verified_state
            self._router.send_call_sync(call, self._timeout)
            if (
                hello is not Node.latest_hello
                or checked_hellos is not verifier.restarts.checked_hellos
                or type(call.reply) is ErrorValue
            ) and not verifier.are_final((call,), generation):
                run_sync(self._process_replies([call], start_time, generation, self._timeout))
        finally:
            callers.pop(call, None)
            if len(callers) >= queue.capacity:
                queue.release(call)

    async def _wait_for_admission(self, calls: Sequence[Call[Any]]) -> bool:
        """Wait in the admission queue. Return False, after failing `calls`, if it rejects them."""
        if self.failing_nodes and any(map(self._breakers.is_open, map(self._get_node_name, calls))):
            return True  # it is bypassed at once, or waits for the pool within its own timeout
        if error_value := await self._queue.wait(calls[0], self.client.runtime):
            fail_calls(calls, error_value)
        return error_value is None

    async def _process_replies(
        self, calls: Sequence[Call[Any]], start_time: float, generation: int, timeout: float
    ) -> None:
        await self._retry_local_timeouts(calls, start_time, timeout)
        await self._verifier.verify(calls, generation, timeout)
        self._update_breakers(calls)

    async def _retry_local_timeouts(
        self, calls: Sequence[Call[Any]], start_time: float, timeout: float
    ) -> None:
        # The process or its event loop may have been busy for most of the timeout. That is likely
        # if the timeout was noticed late, or if threads are queueing.
        was_stalled = monotonic() - start_time - timeout > max(_MIN_STALL_SECONDS, timeout / 10)
        was_stalled |= len(self._queue.callers) > self._queue.capacity
        for _ in range(_MAX_LOCAL_RETRIES):
            calls = [
                call
                for call in calls
                if _is_local_timeout(call, was_stalled)
                and not self._breakers.is_open(self._get_node_name(call))
            ]
            if not calls:
                return
            if any(call.reply.is_queue_timeout for call in calls):
                timeout *= 2  # it rejoins the queue at the end
            was_stalled = False
            await self._router.send_calls(calls, False, timeout)

    def _scale_timeout(self, key_count: int) -> float:
        burst_factor = min(1 + self.reader_count // _KEYS_PER_TIMEOUT, _MAX_BURST_FACTOR)
        return self._timeout * (burst_factor + key_count // _KEYS_PER_TIMEOUT)

    def _apply_breakers(self, calls: Sequence[Call[Any]]) -> list[Call[Any]]:
        """Fail those of `calls` whose node's circuit breaker is open, and return the others."""
        node_names = list(map(self._get_node_name, calls))
        allowed_names = {
            node_name
            for node_name in set(node_names)
            if self._router.closed or self._breakers.should_attempt(node_name)
        }
        for call, node_name in zip(calls, node_names, strict=True):
            if node_name not in allowed_names:
                call.reply, call.address = _BREAKER_OPEN, node_name
        return [
            call
            for call, node_name in zip(calls, node_names, strict=True)
            if node_name in allowed_names
        ]

    def _update_breakers(self, calls: Sequence[Call[Any]]) -> None:
        failed_calls = {self._get_node_name(call): call for call in calls if _is_node_failure(call)}
        for node_name, call in failed_calls.items():
            self._breakers.record_failure(node_name, partial(to_call_exception, call))
        if self.failing_nodes and len(failed_calls) < len(calls):
            responsive_names = {
                self._get_node_name(call) for call in calls if not _is_node_failure(call)
            }
            if responsive_names:
                responsive_names.add(self._router.name)
            for node_name in responsive_names - failed_calls.keys():
                self._breakers.record_success(node_name)

    def _get_node_name(self, call: Call[Any]) -> str:
        node = self._router.get_known_node(call)
        return node.name if node else self._router.name


def to_call_exception(call: Call[Any]) -> Error:
    error_value: ErrorValue = call.reply
    return error_value.to_exception(call.spec.name, call.address, call.args[1:])


def _is_local_timeout(call: Call[Any], was_stalled: bool) -> bool:
    error_value = call.reply
    if type(error_value) is not ErrorValue or error_value.error_class is not DeadlineExceeded:
        return False
    is_repeatable = error_value.outcome is Outcome.NOT_RUN or not call.spec.is_write
    return is_repeatable and (error_value.is_queue_timeout or was_stalled)


def _is_node_failure(call: Call[Any]) -> bool:
    """Return whether `call` counts as a failure for its node's breaker.

    A refused read does, because nothing can be cached then and the breaker logs a warning.
    """
    reply = call.reply
    if (
        type(reply) is not ErrorValue
        or reply.error_class in _RESPONSE_ERRORS
        or reply.code == "CROSSSLOT"
    ):
        return False
    return reply.error_class is not ServerError or reply.is_transient or not call.spec.is_write
