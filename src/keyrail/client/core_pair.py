"""Manage a blocking core and an asyncio core for an object that offers both interfaces."""

from keyrail.client.core import ClientCore
from keyrail.errors import ClosedError, Outcome


class CorePair:
    """A blocking core and an asyncio core. The one not passed in is created on first use.

    Args:
        initial_core: The core whose guard and connection settings both cores use.
        is_borrowed: Whether `initial_core` belongs to the user. If so, it is never closed.
        owner_name: The name of the object that holds the pair, for error messages.

    Attributes:
        cores: The open cores, keyed by `asynchronous`. It is empty while the pair is closed, so a
            hot path can use `pair.cores.get(mode) or pair.get(mode)`.
    """

    def __init__(self, initial_core: ClientCore, *, is_borrowed: bool, owner_name: str) -> None:
        self.initial_core = initial_core
        self.cores = {initial_core.asynchronous: initial_core}
        self.closed = False
        self._borrowed_core = initial_core if is_borrowed else None
        self._owner_name = owner_name

    def get(self, asynchronous: bool) -> ClientCore:
        """Return the asyncio or the blocking core. Raise ClosedError if the pair is closed."""
        if self.closed:
            raise ClosedError(f"the {self._owner_name} is closed", outcome=Outcome.NOT_RUN)
        if (core := self.cores.get(asynchronous)) is None:
            core = self.initial_core.create_independent_core(asynchronous=asynchronous)
            core = self.cores.setdefault(asynchronous, core)  # another thread may have been first
        return core

    async def close(self, asynchronous: bool) -> None:
        """Close the core that matches the caller (blocking or asyncio), and abort the other.

        The caller cannot wait for the other core to close gracefully.
        """
        self.closed = True
        cores = self.cores.copy()
        self.cores.clear()
        owned_cores = {
            mode: core for mode, core in cores.items() if core is not self._borrowed_core
        }
        if other_core := owned_cores.get(not asynchronous):
            other_core.router.abort()
        if core := owned_cores.get(asynchronous):
            await core.close()

    def reopen(self) -> None:
        """Allow `get` again after `close`. Cores that the pair owned are recreated."""
        if self._borrowed_core is not None:
            self.cores[self._borrowed_core.asynchronous] = self._borrowed_core
        self.closed = False
