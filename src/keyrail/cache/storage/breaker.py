"""Circuit breakers, which bypass a node that stops responding until it recovers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

FAILURES_TO_OPEN = 3
RETRY_DELAY_SECONDS = 1.0
_STATE_EXPIRY_SECONDS = 30.0

logger = logging.getLogger("keyrail.cache")


@dataclass
class _BreakerState:
    failure_count: int = 0
    retry_time: float = 0.0


class CircuitBreakers:
    """A circuit breaker for each failing node.

    A breaker opens after `FAILURES_TO_OPEN` consecutive failures. While it is open, one trial call
    is allowed after each `RETRY_DELAY_SECONDS`, and any response closes it.
    """

    def __init__(self, timeout: float) -> None:
        self.failing_nodes: dict[str, _BreakerState] = {}
        self._timeout = timeout

    def is_open(self, node_name: str) -> bool:
        state = self.failing_nodes.get(node_name)
        return state is not None and state.failure_count >= FAILURES_TO_OPEN

    def should_attempt(self, node_name: str) -> bool:
        state = self.failing_nodes.get(node_name)
        if state is None or state.failure_count < FAILURES_TO_OPEN:
            return True
        if monotonic() < state.retry_time:
            return False
        state.retry_time = monotonic() + self._timeout + RETRY_DELAY_SECONDS
        return True

    def record_failure(self, node_name: str, make_error: Callable[[], Exception]) -> None:
        state = self.failing_nodes.setdefault(node_name, _BreakerState())
        state.failure_count += 1
        state.retry_time = monotonic() + RETRY_DELAY_SECONDS
        if state.failure_count == FAILURES_TO_OPEN:
            logger.warning("The cache is bypassed until its server responds. %s", make_error())

    def record_success(self, node_name: str) -> None:
        state = self.failing_nodes.pop(node_name, None)
        if state and state.failure_count >= FAILURES_TO_OPEN:
            logger.info("The cache's server at %s is responding again.", node_name)
        for other_name, state in list(self.failing_nodes.items()):
            # No call is routed to that node any more.
            if monotonic() > state.retry_time + _STATE_EXPIRY_SECONDS:
                self.failing_nodes.pop(other_name, None)
