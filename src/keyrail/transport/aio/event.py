import asyncio
from math import inf
from time import monotonic


class LoopEvent:
    """The `OneShotEvent` for tasks on one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._future: asyncio.Future[bool] = loop.create_future()

    def set(self, is_before_deadline: bool = True) -> None:
        if not self._future.done():
            self._future.set_result(is_before_deadline)

    async def wait(self, deadline: float) -> bool:
        if deadline == inf:
            return await self._future
        timer = self._loop.call_later(deadline - monotonic(), self.set, False)
        try:
            return await self._future
        finally:
            timer.cancel()
