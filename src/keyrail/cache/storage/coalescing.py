"""Combine the reads that tasks request in one event loop iteration into one round trip.

The combined read is sent after the last task has joined it, so it is as recent for each task as a
separate read would be. The tasks share only stored bytes, from which each decodes its own value.
The read runs in its own task, so cancelling one caller does not affect the others.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from keyrail.cache.concurrency.exceptions import copy_exception
from keyrail.cache.concurrency.synchronization import run_in_background
from keyrail.cache.keys.builder import EntryKeys, RawValues
from keyrail.cache.storage.sender import CallSender

_MAX_BATCH_SIZE = 128

_Readers = defaultdict[EntryKeys, list[asyncio.Future[RawValues | None]]]


class ReadCoalescer:
    def __init__(
        self,
        sender: CallSender,
        read_all: Callable[[list[EntryKeys]], Awaitable[list[RawValues | None]]],
    ) -> None:
        self._sender = sender
        self._read_all = read_all
        self._open_batch: tuple[object, _Readers] = (None, defaultdict(list))
        """The batch that tasks can still join, with its event loop. Another loop may replace it."""

    def read(self, entry_keys: EntryKeys) -> Awaitable[RawValues | None]:
        loop = asyncio.get_running_loop()
        batch_loop, readers = self._open_batch
        if batch_loop is not loop or len(readers) >= _MAX_BATCH_SIZE:
            readers = defaultdict(list)
            self._open_batch = loop, readers
            run_in_background(
                partial(self._send_batch, readers),
                True,
                partial(self._resolve_remaining_futures, readers),
            )
        future: asyncio.Future[RawValues | None] = asyncio.Future(loop=loop)
        readers[entry_keys].append(future)
        return future

    async def _send_batch(self, readers: _Readers) -> None:
        self._close_batch(readers)
        reader_count = sum(map(len, readers.values()))
        self._sender.reader_count += reader_count
        try:
            replies = await self._read_all(list(readers))
            for futures, raw_values in zip(readers.values(), replies, strict=True):
                for future in futures:
                    if not future.done():
                        future.set_result(raw_values)
            readers.clear()
            await asyncio.sleep(0)  # count the burst until every reader has resumed
        except Exception as error:
            # The error may concern only one key, as a policy refusal does.
            if len(readers) > 1:
                single_reads = [defaultdict(list, [item]) for item in readers.items()]
                await asyncio.gather(*map(self._send_batch, single_reads))
            self._resolve_remaining_futures(readers, error)
        finally:
            self._sender.reader_count -= reader_count

    def _close_batch(self, readers: _Readers) -> None:
        """Stop further tasks from joining `readers`."""
        if self._open_batch[1] is readers:
            self._open_batch = None, defaultdict(list)

    def _resolve_remaining_futures(self, readers: _Readers, error: Exception | None = None) -> None:
        """Resolve the remaining futures with `error`, or as unavailable after a cancellation."""
        self._close_batch(readers)
        for futures in readers.values():
            for future in futures:
                if future.done():
                    continue
                if error is None:
                    future.set_result(None)
                else:
                    future.set_exception(copy_exception(error))
