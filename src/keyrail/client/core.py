"""The I/O-independent core of the blocking and asyncio clients: a guard and a router.

The guard turns a `Command` into a packed `Call` or refuses it, and the router sends the call.
`Client` and `AsyncClient` only add methods on top of a core.

A core either owns its router or is a view of a parent core. A view shares the parent's connections
and has another guard or timeout. Closing a view has no effect.
"""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from keyrail.client.policy.guard import Guard
from keyrail.client.policy.permits import Grants
from keyrail.client.policy.policy import Policy
from keyrail.client.timeouts import TimeoutRouter
from keyrail.commands.base.command import Command
from keyrail.transport import (
    Call,
    ConnectionSettings,
    Node,
    Observer,
    Router,
    Runtime,
    TransportError,
    create_router,
    preload_modules,
    run_sync,
)

R = TypeVar("R")


class ClientCore:
    """Runs commands. Await its coroutines under asyncio; otherwise pass them to `run_sync`."""

    def __init__(
        self,
        guard: Guard,
        settings: ConnectionSettings,
        *,
        asynchronous: bool,
        observer: Observer | None = None,
        parent: "ClientCore | None" = None,
    ) -> None:
        self.guard = guard
        self.asynchronous = asynchronous
        self.observer = observer
        self.prefers_replicas = settings.read_from == "replica"
        self._parent = parent  # the reference also stops the parent's finalizer from running
        self.router: Router
        self._dependents: weakref.WeakSet[ClientCore]
        """Cores that have their own router, but close together with this core's router."""
        if parent is None:
            self.router = create_router(settings, asynchronous=asynchronous, observer=observer)
            self._dependents = weakref.WeakSet()
            weakref.finalize(self, self.router.abort).atexit = False
        else:
            self.router, self._dependents = parent.router, parent._dependents

    @property
    def runtime(self) -> Runtime:
        return self.router.get_runtime()

    @property
    def timeout(self) -> float:
        """The default timeout of a call, in seconds."""
        router = self.router
        return router.timeout if isinstance(router, TimeoutRouter) else router.settings.timeout

    async def run(self, command: Command[R], timeout: float = 0.0) -> R:
        """Run `command` and return its result. A nonzero `timeout` replaces the client's."""
        call = self.guard.prepare_call(command)
        if self.prefers_replicas and self.router.can_read_from_replica((call,)):
            await self.router.read_from_replicas((call,), self.router.get_deadline(timeout))
        else:
            await self.router.send_call(call, timeout)
        return call.result()

    def run_blocking(self, command: Command[R], timeout: float = 0.0) -> R:
        """Run `command` as `run_sync(self.run(command))` would, without creating coroutines."""
        call = self.guard.prepare_call(command)
        if self.prefers_replicas and self.router.can_read_from_replica((call,)):
            run_sync(self.router.read_from_replicas((call,), self.router.get_deadline(timeout)))
        else:
            self.router.send_call_sync(call, timeout)
        return call.result()

    async def run_all(
        self, commands: Iterable[Command[Any]], *, atomic: bool = False, timeout: float = 0.0
    ) -> list[Call[Any]]:
        """Check all `commands`, then send them together. Each returned call holds its result."""
        calls = [self.guard.prepare_call(command) for command in commands]
        await self.router.send_calls(calls, atomic, timeout)
        return calls

    async def get_primaries(self, command_name: str) -> list[Node]:
        """Return the primary nodes, sorted by name. `command_name` is used in error messages."""
        try:
            nodes = await self.router.get_primaries(self.router.get_deadline())
        except TransportError as error:
            raise error.value.to_exception(command_name, self.router.name) from None
        return sorted(nodes, key=lambda node: node.name)

    def with_policy(self, policy: Policy) -> "ClientCore":
        """Return a view that enforces `policy`, with this core's namespace and permits.

        `policy.max_reply_bytes` has no effect, because the shared connections enforce that limit.
        """
        return self._create_view(self.guard.with_policy(policy))

    def with_grants(self, grants: Grants) -> "ClientCore":
        """Return a core with additional permits.

        It is a view, unless `grants` raises `max_reply_bytes`, which needs separate connections.
        """
        guard, settings = self.guard.with_grants(grants), self.router.settings
        if guard.policy.max_reply_bytes == settings.max_reply_bytes:
            return self._create_view(guard)
        settings = dataclasses.replace(settings, max_reply_bytes=guard.policy.max_reply_bytes)
        core = ClientCore(guard, settings, asynchronous=self.asynchronous, observer=self.observer)
        core.router.closed = self.router.closed
        core.router.primary_readers = self.router.primary_readers
        if isinstance(self.router, TimeoutRouter):
            core.router = cast(Router, TimeoutRouter(core.router, self.router.timeout))
        self._dependents.add(core)
        return core

    def with_timeout(self, timeout: float) -> "ClientCore":
        """Return a view whose calls time out after `timeout` seconds."""
        view = self._create_view(self.guard)
        view.router = cast(Router, TimeoutRouter(self.router, timeout))
        return view

    def create_independent_core(self, *, asynchronous: bool) -> "ClientCore":
        """Return a core with the same guard and settings. The caller must close it."""
        settings = self.router.settings
        return ClientCore(self.guard, settings, asynchronous=asynchronous, observer=self.observer)

    def preload_async_modules(self) -> None:
        """Import what an asyncio core needs, so that a later fork cannot interrupt the import."""
        preload_modules(self.router.settings, asynchronous=True)

    async def close(self) -> None:
        """Close the router and the dependent cores, unless this core is a view."""
        if self._parent is None:
            try:
                await self.router.close()
            finally:
                for dependent_core in list(self._dependents):
                    await dependent_core.close()

    def reopen(self) -> None:
        """Reverse `close`. It does nothing if this core is open, or is a view."""
        if self._parent is None:
            self.router.reopen()
            for dependent_core in list(self._dependents):
                dependent_core.reopen()

    def _create_view(self, guard: Guard) -> "ClientCore":
        return ClientCore(
            guard,
            self.router.settings,
            asynchronous=self.asynchronous,
            observer=self.observer,
            parent=self,
        )
