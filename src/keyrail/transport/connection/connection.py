"""One connection, used by one caller at a time."""

from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any

from keyrail.errors import Outcome
from keyrail.protocol.reader import MalformedReply, ReplyReader
from keyrail.transport.call import Call, fail_calls
from keyrail.transport.error_replies import classify_error
from keyrail.transport.error_value import (
    MALFORMED_REPLY,
    REPLY_TIMEOUT,
    ErrorValue,
    TransportError,
    make_reply_size_error,
)
from keyrail.transport.runtime import ByteStream


class Connection:
    def __init__(self, stream: ByteStream, max_reply_bytes: int) -> None:
        self.stream = stream
        self.reader = ReplyReader(
            max_reply_bytes, classify_error, make_reply_size_error(max_reply_bytes)
        )
        self.is_reusable = True
        """No reply is pending and no state remains. Cleared before each write, in case of an
        interrupt.
        """
        self.idle_since = 0.0
        self.transaction_error: ErrorValue | None = None
        """Set by the handshake if the server refused MULTI. No transaction is then sent."""

    async def exchange(self, calls: Sequence[Call[Any]], deadline: float) -> None:
        """Send `calls`, and set the `reply` of each."""
        self.is_reusable = False
        if self.transaction_error and any(call.transaction_calls for call in calls):
            fail_calls(calls, self.transaction_error)  # the next connection checks MULTI again
            return
        try:
            self.stream.write(b"".join([call.packet for call in calls]), deadline)
        except TransportError as error:
            self.close_and_fail_calls(calls, error)
        else:
            await self.read_replies(calls, [], deadline)

    async def read_replies(
        self, calls: Sequence[Call[Any]], replies: list[Any], deadline: float
    ) -> None:
        """Read the replies to the already sent `calls`. `replies` holds those already read."""
        cause: TransportError | MalformedReply | None = None
        try:
            while len(replies) < len(calls):
                pending_calls = (
                    map(calls.__getitem__, range(len(replies), len(calls))) if replies else calls
                )
                replies += self.reader.feed(await self.stream.read(deadline), pending_calls)
                if len(replies) < len(calls) and monotonic() >= deadline:
                    raise TransportError(REPLY_TIMEOUT)
        except (TransportError, MalformedReply) as error:
            cause = error.with_traceback(None)
        if len(replies) > len(calls):
            replies, cause = [], MalformedReply()
        for call, reply in zip(calls, replies, strict=False):
            call.reply = reply
        if cause is None:
            self.is_reusable = not self.reader.is_mid_reply
        else:
            self.close_and_fail_calls(calls[len(replies) :], cause)

    async def receive(self, deadline: float) -> list[Any]:
        """Return the next pushes or replies, or [] at `deadline`. Raises TransportError."""
        while data := await self.stream.read(deadline):
            try:
                if replies := self.reader.feed(data):
                    return replies
            except MalformedReply:
                raise TransportError(MALFORMED_REPLY) from None
        return []

    def close_and_fail_calls(
        self, calls: Sequence[Call[Any]], cause: TransportError | MalformedReply
    ) -> None:
        """Close the connection, and fail the unanswered `calls` with the error for `cause`."""
        error_value = cause.value if isinstance(cause, TransportError) else MALFORMED_REPLY
        unsent_bytes = self.stream.unsent_bytes
        self.stream.close()
        fail_calls(calls, error_value)
        for call in reversed(calls):
            if unsent_bytes <= 0:
                break
            call.reply = error_value.with_outcome(Outcome.NOT_RUN)  # it was not sent in full
            unsent_bytes -= len(call.packet)


ConnectionExchange = Callable[[Connection, Sequence[Call[Any]], float], Awaitable[None]]
"""`Connection.exchange`, or a wrapper such as `WriteConfirmer.exchange`."""

Connector = Callable[[float], Awaitable[Connection]]
"""Opens a connection and completes its handshake before a deadline. Raises TransportError."""
