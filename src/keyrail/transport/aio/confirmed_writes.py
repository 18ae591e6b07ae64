"""Automatic pipelining for confirmed writes.

All queued writes are sent as one batch, followed by one WAIT. The next batch stays queued until
that WAIT is answered. The server would not start on it any sooner, and a write that has not been
sent is still `not_run` if the primary turns out to have been replaced.
"""

import asyncio
from collections.abc import Callable
from itertools import islice
from typing import Any

from keyrail.errors import Outcome
from keyrail.transport.aio.multiplexer import Multiplexer
from keyrail.transport.aio.pipeline import CallGroup, Pipeline
from keyrail.transport.confirmation import WaitRequest, WriteConfirmer, mark_unconfirmed
from keyrail.transport.connection.connection import Connection, Connector
from keyrail.transport.error_value import ErrorValue, TransportError
from keyrail.transport.settings import ConnectionSettings


class ConfirmedWritePipeline(Pipeline):
    """Buffers the replies to a batch of writes until its WAIT has been answered."""

    def __init__(
        self, connection: Connection, on_progress: Callable[[], None], confirmer: WriteConfirmer
    ) -> None:
        super().__init__(connection, on_progress)
        self._confirmer = confirmer
        self._replies: list[Any] = []
        self._expected_reply_count = 0

    def before_write(self, packets: list[bytes]) -> None:
        deadline = max([group.deadline for group in self.groups])
        self._request = self._confirmer.build_wait_request(self._iterate_pending_calls(), deadline)
        cancelled_future: asyncio.Future[None] = asyncio.Future()  # no caller awaits the WAIT
        cancelled_future.cancel()
        self.groups.append(CallGroup(self._request.calls, cancelled_future, deadline))
        packets += [call.packet for call in self._request.calls]
        self._expected_reply_count = len(packets)

    def on_disconnect(self, error: ErrorValue) -> None:
        self._save_replies()
        super().on_disconnect(error)

    def expire(self, now: float) -> None:
        self._save_replies()
        super().expire(now)

    def _save_replies(self) -> None:
        """Save popped values, to attach them to errors raised before the WAIT reply arrives."""
        for call, reply in zip(self._iterate_pending_calls(), self._replies, strict=False):
            call.save_reply(reply)

    def _parse_replies(self, data: bytes) -> list[Any]:
        unanswered_calls = islice(self._iterate_pending_calls(), len(self._replies), None)
        self._replies += self._reader.feed(data, unanswered_calls)
        if len(self._replies) < self._expected_reply_count:
            return []
        replies, self._replies, self._expected_reply_count = self._replies, [], 0
        for call, reply in zip(reversed(self._request.calls), reversed(replies), strict=False):
            call.reply = reply
        if retry := self._confirmer.build_wait_retry(self._request):
            self._send_wait_retry(retry, write_replies=replies[: -len(self._request.calls)])
            return []
        if (error := self._confirmer.get_confirmation_error(self._request)) is None:
            return replies
        calls = (call for group in self.groups for call in group.calls)
        return [mark_unconfirmed(*pair, error) for pair in zip(calls, replies, strict=True)]

    def _send_wait_retry(self, request: WaitRequest, write_replies: list[Any]) -> None:
        group = self.groups[-1]
        self._request, group.calls = request, request.calls
        self._replies = write_replies
        self._expected_reply_count = len(write_replies) + len(request.calls)
        try:
            self.stream.write(b"".join(call.packet for call in request.calls), group.deadline)
        except TransportError as error:
            self.on_disconnect(error.value.with_outcome(Outcome.UNKNOWN))  # the writes have run


class ConfirmedWriteMultiplexer(Multiplexer):
    """A `Multiplexer` that has at most one batch of writes in flight."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        connect: Connector,
        settings: ConnectionSettings,
        confirmer: WriteConfirmer,
    ) -> None:
        super().__init__(loop, connect, settings)
        self._confirmer = confirmer

    def _create_pipeline(self, connection: Connection) -> Pipeline:
        return ConfirmedWritePipeline(connection, self._schedule_flush, self._confirmer)

    def _write_queued_calls(self, pipeline: Pipeline) -> None:
        if not self._queue:
            return
        if error := self._confirmer.get_precondition_error():
            self._fail_queued_calls(error)
        elif not pipeline.groups:
            self._write_batch(pipeline)
