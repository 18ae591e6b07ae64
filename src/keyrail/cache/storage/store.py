"""The cache's access to the server: batched reads that tolerate outages, and writes."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from keyrail.cache.keys.builder import EntryKeys, RawValues
from keyrail.cache.local.tier import LocalTier, evict_from_all_tiers
from keyrail.cache.outcomes import (
    RECORDED,
    Reason,
    WriteResult,
    WriteStatus,
    make_unrecorded_result,
)
from keyrail.cache.storage import writes
from keyrail.cache.storage.admission import QUEUE_FULL, QUEUE_TIMEOUT
from keyrail.cache.storage.sender import CallSender
from keyrail.catalog import COMMAND_SPECS
from keyrail.client import Call, ErrorValue, run_sync
from keyrail.commands.base.command import Command
from keyrail.errors import ClosedError, Outcome, ReplyTooLarge, ServerError, UnsupportedError

WriteReply = int | Call[Any]
"""The server's reply to a write (1 if it was applied, otherwise 0), or the call if it failed."""

ALL_KEYS = "*"
"""In the names that must not be read, this wildcard matches every key."""

_MGET = COMMAND_SPECS["MGET"]
_KEYS_PER_COMMAND = 256
_MIN_KEYS_PER_READ = 8
_BYTES_PER_SCRIPT = 256 * 1024
_SWAP_OVERHEAD_BYTES = 256
_UNAVAILABLE: Any = object()
_copy_call: Callable[[Call[Any]], Call[Any]] = Call.__copy__  # type: ignore[attr-defined]
_SINGLE_KEY_ERROR_CODES = ("CROSSSLOT", "NOPERM")
"""Errors with which a single key can fail a read of many keys."""


class CacheStore:
    """Reads and writes entries through one client, which is either blocking or asyncio.

    Its reads raise only ClosedError, and the errors of the admission queue's limits. `outdated`
    holds the names of the entries and tokens that must not be read.
    """

    def __init__(
        self, sender: CallSender, local: LocalTier | None, outdated: Mapping[str, object]
    ) -> None:
        client = self.client = sender.client
        self.local = local
        self.is_blocking = not client.asynchronous
        self.is_writable = client.guard.policy.allow_write
        self.prepare_call = client.guard.prepare_call
        self._sender = sender
        self._outdated = outdated
        self._is_single_key_only = client.router.settings.target.topology == "cluster"
        self._has_run_script = False
        """Plain SET is used only after a script has succeeded, since invalidation needs scripts."""
        self._keys_per_read = _KEYS_PER_COMMAND
        self._max_script_bytes = min(_BYTES_PER_SCRIPT, client.guard.policy.max_command_bytes // 2)
        if client.asynchronous:
            # Imported lazily, so that blocking programs do not import asyncio.
            from keyrail.cache.storage.coalescing import ReadCoalescer

            self._read_coalesced = ReadCoalescer(sender, self.read_all).read

    def read(self, entry_keys: EntryKeys) -> Awaitable[RawValues | None]:
        """Read the entry and tokens of `entry_keys` in one round trip. Return None on failure."""
        # A coalesced read would make all of its callers wait for one failing node.
        if self._sender.reader_count and not self._sender.failing_nodes:
            return self._read_coalesced(entry_keys)
        return self._read_entry_directly(entry_keys)

    def read_sync(self, entry_keys: EntryKeys) -> RawValues | None:
        """Return the result of `read` to a thread, without coroutines if possible."""
        if len(entry_keys.reads) != 1 or self._outdated or self.local is not None:
            return run_sync(self._read_entry_directly(entry_keys))
        call = _copy_call(entry_keys.reads[0])
        self._sender.send_sync(call)
        if type(reply := call.reply) is list:
            return reply
        return run_sync(self._collect_row([call]))

    async def read_all(self, batch: Sequence[EntryKeys]) -> list[RawValues | None]:
        """Return the result of `read` for each element of `batch`, with one round trip per node."""
        outdated_entry_keys = set(filter(self._is_outdated, batch)) if self._outdated else ()
        token_groups = {entry_keys.tokens for entry_keys in batch}
        tokens = list(dict.fromkeys(chain.from_iterable(token_groups)))
        names = [entry_keys.name for entry_keys in batch] + tokens
        calls = self._prepare_reads(names)
        await self._sender.send(calls, len(names))
        values = await self._collect_values(calls)
        token_values = values[len(batch) :]
        if not tokens:
            rows = [[raw_value] for raw_value in values]
        elif len(token_groups) == 1 and len(token_values) == len(batch[0].tokens):
            rows = [[raw_value, *token_values] for raw_value in values[: len(batch)]]
        else:
            get_token = dict(zip(tokens, token_values, strict=True)).__getitem__
            rows = [
                [raw_value, *map(get_token, entry_keys.tokens)]
                for entry_keys, raw_value in zip(batch, values, strict=False)
            ]
        if not (outdated_entry_keys or _UNAVAILABLE in values):
            return [*rows]
        return [
            None if _UNAVAILABLE in row or entry_keys in outdated_entry_keys else row
            for entry_keys, row in zip(batch, rows, strict=True)
        ]

    async def read_and_cache(self, batch: Sequence[EntryKeys]) -> list[RawValues | None]:
        """Return the result of `read_all` for `batch`, and store copies in the local tier."""
        if (local_tier := self.local) is None:
            return await self.read_all(batch)
        replies: list[RawValues | None] = []
        reservation = local_tier.reserve(batch)
        try:
            replies = await self.read_all(batch) if batch[1:] else [await self.read(batch[0])]
        finally:
            local_tier.store_replies(reservation, zip(batch, replies, strict=False))
        return replies

    async def write(
        self, command: Command[Any], preceding_calls: Iterable[Call[Any]] = ()
    ) -> Call[Any]:
        """Send `preceding_calls` and `command`, and return the call with its reply or error."""
        call = self.prepare_call(command)
        await self._sender.send([*preceding_calls, call])
        return call

    async def send(self, calls: Sequence[Call[Any]]) -> None:
        """Send `calls`, each of which then has its reply or error."""
        await self._sender.send(calls, len(calls))

    async def compare_and_swap(
        self,
        swaps: Sequence[writes.Swap],
        confirm: bool,
        preceding_calls: Collection[Call[Any]] = (),
    ) -> list[WriteReply]:
        """Send `preceding_calls` and `swaps`, and return a `WriteReply` for each swap.

        If `confirm` is False, the writes do not wait for replicas.
        """
        groups = [swaps] if len(swaps) == 1 else self._group_swaps(swaps)
        calls = [
            self.prepare_call(writes.build_swap_command(group, confirm, self._has_run_script))
            for group in groups
        ]
        await self._sender.send(
            [*preceding_calls, *calls] if preceding_calls else calls,
            len(swaps) + len(preceding_calls),
        )
        replies: list[WriteReply] = []
        for index, call in enumerate(calls):
            if type(reply := call.reply) is list:
                replies += reply
                self._has_run_script = True
            elif type(reply) is not ErrorValue:
                replies.append(reply is not None)
            elif reply.code == "CROSSSLOT" and len(groups[index]) > 1:
                self._is_single_key_only = True
                replies += await self.compare_and_swap(groups[index], confirm)
            else:
                replies += [call] * len(groups[index])
        return replies

    async def overwrite(self, name: str, raw_value: bytes, seconds: float) -> WriteReply:
        """Store `raw_value` in the key `name` for `seconds`, whatever the key holds."""
        if not self._has_run_script:
            swap = writes.build_swap(name, writes.ANY_HEAD, raw_value, seconds)
            return (await self.compare_and_swap([swap], True))[0]
        call = self.prepare_call(writes.build_set(name, raw_value, writes.encode_ttl(seconds)))
        if self.is_blocking:
            self._sender.send_sync(call)
        else:
            await self._sender.send((call,))
        return call if type(call.reply) is ErrorValue else 1

    async def swap_or_raise(self, swap: writes.Swap) -> bool:
        """Send `swap` with `execute_or_raise`. Return whether the key had the expected head."""
        command = writes.build_swap_command([swap], True, self._has_run_script)
        [reply] = await self.execute_or_raise([command], [swap[0]])
        self._has_run_script = True
        return reply not in (None, [0])

    async def execute_or_raise(
        self, commands: Sequence[Command[Any]], changed_names: Collection[str]
    ) -> list[Any]:
        """Send `commands` even if a breaker is open, and return their results or raise an error.

        `changed_names` are evicted from the local tiers.
        """
        calls = list(map(self.prepare_call, commands))
        await self.send_invalidations(calls, changed_names)
        return list(map(Call.result, calls))

    async def send_invalidations(
        self, calls: Sequence[Call[Any]], changed_names: Collection[str]
    ) -> None:
        """Send `calls` even if a breaker is open, and evict `changed_names` from local tiers."""
        try:
            await self._sender.send(calls, len(calls), True)
        finally:
            self.evict_local(changed_names)

    def evict_local(self, names: Collection[str]) -> None:
        """Evict `names` from all local tiers, so that this process reads its own writes."""
        if self.local is not None and ALL_KEYS in names:
            self.local.clear()
        evict_from_all_tiers(self.client.guard.scope.prefix, names)

    async def _read_entry_directly(self, entry_keys: EntryKeys) -> RawValues | None:
        if self._outdated and self._is_outdated(entry_keys):
            return None
        if not entry_keys.reads:
            entry_keys.reads = self._prepare_reads((entry_keys.name, *entry_keys.tokens))
        calls = list(map(_copy_call, entry_keys.reads))
        sender, task_count = self._sender, not self.is_blocking
        sender.reader_count += task_count
        try:
            await sender.send(calls)
        finally:
            sender.reader_count -= task_count
        if len(calls) == 1 and type(reply := calls[0].reply) is list and self.local is None:
            return reply
        return await self._collect_row(calls)

    async def _collect_row(self, calls: Sequence[Call[Any]]) -> RawValues | None:
        values = await self._collect_values(calls)
        return None if _UNAVAILABLE in values else values

    def _is_outdated(self, entry_keys: EntryKeys) -> bool:
        return not self._outdated.keys().isdisjoint((ALL_KEYS, entry_keys.name, *entry_keys.tokens))

    def _prepare_reads(self, names: Sequence[str]) -> list[Call[Any]]:
        keys_per_read = 1 if self._is_single_key_only else self._keys_per_read
        if len(names) <= keys_per_read:
            return [self.prepare_call(Command(_MGET, names, list))]
        return [
            self.prepare_call(Command(_MGET, names[offset : offset + keys_per_read], list))
            for offset in range(0, len(names), keys_per_read)
        ]

    async def _collect_values(self, calls: Sequence[Call[Any]]) -> RawValues:
        """Return the stored value of each key that `calls` read, or _UNAVAILABLE."""
        values: RawValues = []
        for call in calls:
            if type(call.reply) is not list or len(call.reply) != len(call.args) - 1:
                values += await self._recover_failed_read(call)
                continue
            values += call.reply
            if self.local is not None and not self.local.is_tracking(call.address):
                self.local.evict(self._get_key_names(call))
        return values

    async def _recover_failed_read(self, call: Call[Any]) -> RawValues:
        """Return the values for the failed read `call`.

        Its keys are read again separately if the error may be specific to one key.
        """
        names, error_value = self._get_key_names(call), call.reply
        if type(error_value) is not ErrorValue:
            return [_UNAVAILABLE] * len(names)
        is_closed = error_value.error_class is ClosedError and self.client.router.closed
        if is_closed or error_value is QUEUE_FULL or error_value is QUEUE_TIMEOUT:
            call.result()
        is_too_large = error_value.error_class is ReplyTooLarge
        if len(names) == 1 or not (is_too_large or error_value.code in _SINGLE_KEY_ERROR_CODES):
            value = writes.ANY_HEAD if is_too_large else _UNAVAILABLE
            return [value] * len(names)
        if is_too_large:
            self._keys_per_read = max(_MIN_KEYS_PER_READ, len(names) // 2)
        elif error_value.code == "CROSSSLOT":
            self._is_single_key_only = True
        single_reads = [read_call for name in names for read_call in self._prepare_reads([name])]
        await self._sender.send(single_reads, len(names))
        return await self._collect_values(single_reads)

    def _get_key_names(self, read_call: Call[Any]) -> list[str]:
        prefix_length = len(self.client.guard.scope.prefix)
        return [name[prefix_length:] for name in read_call.args[1:]]

    def _group_swaps(self, swaps: Sequence[writes.Swap]) -> list[Sequence[writes.Swap]]:
        max_swap_bytes = max([len(swap[2]) for swap in swaps], default=0) + _SWAP_OVERHEAD_BYTES
        max_keys = 1 if self._is_single_key_only else _KEYS_PER_COMMAND
        swaps_per_group = min(max_keys, self._max_script_bytes // max_swap_bytes) or 1
        return [
            swaps[offset : offset + swaps_per_group]
            for offset in range(0, len(swaps), swaps_per_group)
        ]


def to_write_result(write_reply: WriteReply) -> WriteResult:
    if not isinstance(write_reply, Call):
        return RECORDED if write_reply else make_unrecorded_result(Reason.SUPERSEDED)
    reply = write_reply.reply
    if type(reply) is not ErrorValue:
        return to_write_result(reply)
    if reply.error_class in (ServerError, UnsupportedError) and not reply.is_transient:
        return make_unrecorded_result(Reason.REFUSED)
    status = WriteStatus.NO if reply.outcome is Outcome.NOT_RUN else WriteStatus.UNKNOWN
    return WriteResult(status, Reason.UNAVAILABLE)
