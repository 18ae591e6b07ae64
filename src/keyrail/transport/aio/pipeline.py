"""One shared connection, and the calls in flight on it in the order of their replies."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any

import msgspec

from keyrail.protocol.reader import MalformedReply
from keyrail.transport.aio.stream import LoopStream
from keyrail.transport.call import Call, fail_calls
from keyrail.transport.connection.connection import Connection
from keyrail.transport.error_value import ABANDONED, MALFORMED_REPLY, REPLY_TIMEOUT, ErrorValue


class CallGroup(msgspec.Struct, gc=False):
    """One caller's calls. `future` is done when all have a reply, or the caller is cancelled."""

    calls: Sequence[Call[Any]]
    future: asyncio.Future[None]
    deadline: float
    reply_count: int = 0

    def fail(self, error_value: ErrorValue) -> None:
        if not self.future.done():
            fail_calls(self.calls[self.reply_count :], error_value)
            self.future.set_result(None)


class Pipeline:
    def __init__(self, connection: Connection, on_progress: Callable[[], None]) -> None:
        assert isinstance(connection.stream, LoopStream)
        self.stream = connection.stream
        self.groups: deque[CallGroup] = deque()
        self.is_open = True
        """Whether it accepts new calls. If not, it closes when its last caller is done."""
        self.transaction_error = connection.transaction_error
        self._reader = connection.reader
        self.on_progress = on_progress
        self.stream.listener = self

    def before_write(self, packets: list[bytes]) -> None:
        """Run before `packets` are written. A subclass may append to them."""

    def on_data(self, data: bytes) -> None:
        groups = self.groups
        try:
            for reply in self._parse_replies(data):
                group = groups[0]
                calls = group.calls
                calls[group.reply_count].reply = reply
                group.reply_count += 1
                if group.reply_count == len(calls):
                    groups.popleft()
                    if not group.future.done():
                        group.future.set_result(None)
        except (MalformedReply, IndexError):
            self.on_disconnect(MALFORMED_REPLY)
        except BaseException:  # a signal handler raised, so a reply may have been dropped
            self.on_disconnect(ABANDONED)
            raise
        # New calls must not wait for the remainder of an oversized reply.
        if not self.is_open or self._reader.is_discarding:
            self.retire()
        self.on_progress()

    def _parse_replies(self, data: bytes) -> list[Any]:
        return self._reader.feed(data, self._iterate_pending_calls())

    def _iterate_pending_calls(self) -> Iterator[Call[Any]]:
        for group in self.groups:
            for index in range(group.reply_count, len(group.calls)):
                yield group.calls[index]

    def on_disconnect(self, error_value: ErrorValue) -> None:
        self.is_open = False
        while self.groups:
            self.groups.popleft().fail(error_value)
        self.stream.listener = None
        self.stream.close()
        self.on_progress()

    def expire(self, now: float) -> None:
        """Fail the groups whose deadline has passed at time `now`. The others stay in flight."""
        expired_groups = [group for group in self.groups if group.deadline <= now]
        for group in expired_groups:
            group.fail(REPLY_TIMEOUT)
            # A late reply must not overwrite the error that the caller has received.
            group.calls, group.deadline = [copy(call) for call in group.calls], float("inf")
        if expired_groups:
            self.retire()  # the connection may be dead

    def retire(self) -> None:
        """Stop accepting calls, and close the connection once no caller is waiting on it."""
        self.is_open = False
        if all(group.future.done() for group in reversed(self.groups)):
            self.on_disconnect(REPLY_TIMEOUT)
