"""Batches and transactions: queue commands in a `with` block, and send them when it ends."""

import weakref
from typing import Any, Generic, Self, TypeVar

import msgspec

from keyrail.client.core import ClientCore
from keyrail.client.facades import BatchCommands
from keyrail.client.migration_hints import add_migration_hints
from keyrail.client.policy.validation import validate_command
from keyrail.commands.base.command import Command
from keyrail.errors import ArgumentError
from keyrail.transport import NOT_SENT, Call, ErrorValue, run_sync

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Pending(msgspec.Struct, Generic[R_co], weakref=True, eq=False):
    """The result of a queued command. It is available after the batch's `with` block has ended."""

    _call: Call[R_co]

    def result(self) -> R_co:
        """Return the command's result.

        Raises:
            Error: This command failed. Its `outcome` is `not_run` if the batch was not sent.
        """
        return self._call.result()

    def __bool__(self) -> bool:
        if self._call.reply is NOT_SENT:  # `if batch.exists(key)` would always be true
            raise ArgumentError(
                "a Pending has no truth value until it is sent: call result() after the with block"
            )
        return True


class CommandBuffer:
    """The commands of one `with` block. The guard checks each one as it is queued."""

    def __init__(self, core: ClientCore, atomic: bool) -> None:
        self._core = core
        self._atomic = atomic
        self._prepare_call = core.guard.prepare_call
        self._pending_results: list[Pending[Any]] = []
        self._is_open = False
        self._capacity = 0  # 0 while closed, so that `add_command` needs only one comparison

    async def open(self) -> None:
        if self._is_open:  # the end of the inner block would send half of a transaction
            raise ArgumentError("this batch or transaction is already open")
        await self._before_open()
        self._is_open, self._capacity = True, self._core.guard.policy.max_batch_commands

    def add_command(self, command: Command[R]) -> Pending[R]:
        if len(self._pending_results) >= self._capacity:
            if not self._is_open:
                raise ArgumentError("commands can be queued only inside the batch's `with` block")
            reason = f"the batch exceeds Policy.max_batch_commands ({self._capacity:,})"
            self._core.guard.refuse(command.spec, reason)
        pending = Pending(self._prepare_call(command))
        self._pending_results.append(pending)
        return pending

    def add_user_command(self, command: Command[R]) -> Pending[R]:
        """Validate and queue a command that the user built."""
        return self.add_command(validate_command(self._core.guard, command))

    async def close(self, error: BaseException | None) -> None:
        """Send the queued commands, unless the block raised `error`."""
        pending_results, self._pending_results = self._pending_results, []
        self._is_open, self._capacity = False, 0
        if error is not None:
            await self._discard_calls(error)
            return
        await self._send_calls([pending._call for pending in pending_results])
        failures = [
            (weakref.ref(pending), pending._call)
            for pending in pending_results
            if type(pending._call.reply) is ErrorValue
        ]
        pending_results.clear()
        for reference, call in failures:
            if reference() is None:  # the caller dropped the Pending, and would never see the error
                call.result()

    async def _before_open(self) -> None:
        """Do nothing: a batch without WATCH sends no command until its `with` block exits."""

    async def _send_calls(self, calls: list[Call[Any]]) -> None:
        router = self._core.router
        if self._core.prefers_replicas and not self._atomic and router.can_read_from_replica(calls):
            await router.read_from_replicas(calls, router.get_deadline())
        else:
            await router.send_calls(calls, self._atomic)

    async def _discard_calls(self, error: BaseException) -> None:
        """Do nothing: a batch without WATCH has no state on the server."""


class _BaseBatch(BatchCommands):
    _core: CommandBuffer

    def run(self, command: Command[R]) -> Pending[R]:
        """Queue a `Command` object and return its `Pending`. See `Client.run`."""
        return self._core.add_user_command(command)


class Batch(_BaseBatch):
    """Commands that are sent together, in order, when the `with` block ends.

    Create it with `Client.batch` or `Client.transaction`. It has the client's command methods, but
    each returns a `Pending`, which holds that command's result or error after the block. If a
    command fails and its `Pending` was not kept, the end of the block raises its error. If the
    body of the block raises, nothing is sent.

    Example:
        >>> with db.batch() as batch:
        ...     count = batch.incr("visits")
        >>> count.result()
        1
    """

    def __enter__(self) -> Self:
        run_sync(self._core.open())
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        run_sync(self._core.close(error))


class AsyncBatch(_BaseBatch):
    """The asyncio version of `Batch`, for `async with`. Its command methods are not awaited."""

    async def __aenter__(self) -> Self:
        await self._core.open()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, *__: object) -> None:
        await self._core.close(error)


add_migration_hints(_BaseBatch, execute="its `with` block, which sends the commands when it ends")
