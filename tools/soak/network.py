"""A proxy that injects only faults that TCP can produce: it never resumes after dropping bytes."""

import contextlib
import random
import threading
import time
from collections.abc import Iterator

from harness.proxies.fault_proxy import FaultProxy, Filter, forward_data
from soak.client_process import CLIENT_TIMEOUT_SECONDS


class FaultyNetwork(FaultProxy):
    def __init__(self, upstream_port: int) -> None:
        super().__init__(upstream_port)
        self.faults: dict[str, Filter] = {}
        """By direction: "request" or "reply"."""
        self._thread_state = threading.local()  # one thread per connection and direction
        self.on_request = lambda data: self._filter_chunk("request", data)
        self.on_reply = lambda data: self._filter_chunk("reply", data)

    @contextlib.contextmanager
    def inject_fault(self, direction: str, fault: Filter, probability: float) -> Iterator[None]:
        self.faults[direction] = lambda data: fault(data) if random.random() < probability else data
        try:
            yield
        finally:
            del self.faults[direction]

    def start_dropping(self, data: bytes) -> bytes:
        """Forward a possibly empty prefix of `data`, and drop everything after it."""
        self._thread_state.is_dropping = True
        return data[: random.choice([0, random.randrange(len(data))])]

    def _filter_chunk(self, direction: str, data: bytes) -> bytes | None:
        self.requests.clear()
        if getattr(self._thread_state, "is_dropping", False):
            return b""
        return self.faults.get(direction, forward_data)(data)


def close_connection(data: bytes) -> None:
    return None


def delay_data(data: bytes) -> bytes:
    """Delay `data` for between half and twice the client's timeout."""
    time.sleep(random.uniform(0.5, 2) * CLIENT_TIMEOUT_SECONDS)
    return data
