"""Optimistic transactions, which run only if their watched keys have not changed."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from keyrail.catalog import COMMAND_SPECS
from keyrail.client.batch import CommandBuffer
from keyrail.client.core import ClientCore
from keyrail.commands.base.arguments import to_list
from keyrail.commands.base.command import Command
from keyrail.commands.base.key import AnyKey
from keyrail.errors import ArgumentError, ConflictError, Error, Outcome
from keyrail.transport import Call, TransportError, Watch, get_backoff_delay

T = TypeVar("T")
WatchedKeys = AnyKey | Sequence[AnyKey]

DEFAULT_ATTEMPTS = 32


class WatchedCommandBuffer(CommandBuffer):
    """Sends WATCH when it opens, and its commands in MULTI/EXEC on the same connection."""

    def __init__(self, core: ClientCore, keys: WatchedKeys) -> None:
        super().__init__(core, atomic=True)
        self._watch_command = Command(COMMAND_SPECS["WATCH"], to_list(keys), bool)
        if not self._watch_command.args:
            raise ArgumentError("keys must contain at least one key to watch")
        self.is_retryable = False
        """Whether the transaction did not run, because of a conflict or a transient error."""

    async def _before_open(self) -> None:
        call = self._prepare_call(self._watch_command)
        self._watch = Watch(self._core.router, call)
        try:
            await self._watch.begin()
        except TransportError as error:
            raise error.value.to_exception("WATCH", self._core.router.name, call.args[1:]) from None

    async def _send_calls(self, calls: list[Call[Any]]) -> None:
        if (error := await self._watch.commit(calls)) is not None:
            is_transient = error.is_transient or error.error_class is ConflictError
            self.is_retryable = is_transient and error.outcome is Outcome.NOT_RUN
            args = [arg for call in calls for arg in call.args[1:]] if error.code else ()
            raise error.to_exception("EXEC", self._core.router.name, args)

    async def _discard_calls(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            await self._watch.unwatch()
        else:  # a cancelled or interrupted caller must not wait for a round trip
            self._watch.release()


def create_transaction_buffer(core: ClientCore, watched_keys: WatchedKeys | None) -> CommandBuffer:
    if watched_keys is None:
        return CommandBuffer(core, atomic=True)
    return WatchedCommandBuffer(core, watched_keys)


async def retry_transaction(
    core: ClientCore,
    keys: WatchedKeys,
    attempts: int,
    run_attempt: Callable[[CommandBuffer], Awaitable[T]],
) -> T:
    """Call `run_attempt` until its transaction runs, at most `attempts` times.

    `run_attempt` must open and close the buffer that it receives. The first retry is immediate.
    """
    if type(attempts) is not int or attempts < 1:
        raise ArgumentError(f"attempts must be an integer of at least 1, not {attempts!r}")
    watched_keys, failure_count = to_list(keys), 0
    while True:
        buffer = WatchedCommandBuffer(core, watched_keys)
        try:
            return await run_attempt(buffer)
        except Error as error:
            if not buffer.is_retryable:
                raise
            if failure_count + 1 == attempts:
                error.reason += f"; gave up after {attempts} attempts"
                raise
        if failure_count:
            await core.runtime.sleep(get_backoff_delay(failure_count - 1))
        failure_count += 1
