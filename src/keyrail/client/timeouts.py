"""Override the default timeout of an existing router."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from keyrail.transport import Call, Node, Router

R = TypeVar("R")


class TimeoutRouter:
    """A proxy for a `Router` that replaces its default timeout, and delegates everything else."""

    def __init__(self, router: Router, timeout: float) -> None:
        self._router: Router = router._router if isinstance(router, TimeoutRouter) else router
        self.timeout = timeout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._router, name)

    def get_deadline(self, timeout: float = 0.0) -> float:
        return self._router.get_deadline(timeout or self.timeout)

    async def send_call(self, call: Call[Any], timeout: float = 0.0) -> None:
        await self._router.send_call(call, timeout or self.timeout)

    def send_call_sync(self, call: Call[Any], timeout: float = 0.0) -> None:
        self._router.send_call_sync(call, timeout or self.timeout)

    async def send_calls(
        self, calls: Sequence[Call[Any]], atomic: bool = False, timeout: float = 0.0
    ) -> None:
        await self._router.send_calls(calls, atomic, timeout or self.timeout)

    async def send_to_node(
        self, node: Node, calls: Sequence[Call[Any]], timeout: float = 0.0
    ) -> None:
        await self._router.send_to_node(node, calls, timeout or self.timeout)

    async def scan_cluster(
        self, cursor: int, build_call: Callable[[int], Call[tuple[int, R]]], timeout: float = 0.0
    ) -> tuple[int, R]:
        return await self._router.scan_cluster(cursor, build_call, timeout or self.timeout)
