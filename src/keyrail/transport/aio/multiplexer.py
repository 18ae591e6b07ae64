"""Automatic pipelining: the calls of all tasks share one connection.

Calls made during one iteration of the event loop are queued, and sent in a single write. While
calls come one at a time, each is written immediately instead, which saves an iteration. A call that
is still queued has certainly not run; once written, it may have. The reply to a cancelled call is
read and discarded, so no reply can reach the wrong caller. One timer serves all deadlines.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Sequence
from math import inf
from time import monotonic
from typing import Any

from keyrail.transport.aio.pipeline import CallGroup, Pipeline
from keyrail.transport.call import Call
from keyrail.transport.connection.connection import Connection, Connector
from keyrail.transport.connection.pool import QUEUE_FULL
from keyrail.transport.error_value import (
    ABANDONED,
    CLOSED,
    CONNECTION_WAIT_TIMEOUT,
    ErrorValue,
    TransportError,
    make_connection_error,
    make_queue_timeout_error,
)
from keyrail.transport.runtime import ExecutorUsage, WaiterSet
from keyrail.transport.settings import ConnectionSettings

_MAX_WRITE_BYTES = 256 * 1024
# This many queued calls are sent before the loop iteration ends, so that the server can start.
_EARLY_FLUSH_COUNT = 32
_TIMER_RESOLUTION_SECONDS = 0.005
_TIMER_SECONDS_PER_CALL = 1e-6  # the timer scans the queue, so a long queue slows it
_QUEUE_TIMEOUT = make_queue_timeout_error("queued behind other calls; see Limits.max_in_flight")


class Multiplexer:
    """The `Executor` for asyncio. It replaces its connection when that fails or is retired."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, connect: Connector, settings: ConnectionSettings
    ) -> None:
        self._loop = loop
        self._connector = connect
        self._timeout = settings.timeout
        self._max_in_flight = settings.limits.max_in_flight
        self._max_waiting = settings.limits.max_waiting
        self._queue: deque[CallGroup] = deque()
        self._pipelines: list[Pipeline] = []  # only the last can be open
        self._connect_task: asyncio.Task[None] | None = None
        self._is_flush_scheduled = False
        self._had_sole_caller = False  # at the last write
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = inf
        self._closed = False
        self.idle_waiters = WaiterSet()

    @property
    def is_busy(self) -> bool:
        return any(pipeline.groups for pipeline in self._pipelines)

    def exchange(self, calls: Sequence[Call[Any]], deadline: float) -> Awaitable[None]:
        future = self._loop.create_future()
        group = CallGroup(calls, future, deadline)
        if len(self._queue) >= self._max_waiting:
            group.fail(QUEUE_FULL)
            return future
        self._queue.append(group)
        if self._is_flush_scheduled:
            if len(self._queue) == _EARLY_FLUSH_COUNT:
                self._flush()
        elif self._had_sole_caller and not self._pipelines[-1].groups:
            self._flush()
        else:
            self._schedule_flush()
        if deadline < self._timer_deadline:
            self._set_timer(deadline)
        return future

    def get_usage(self) -> ExecutorUsage:
        used_count = sum(bool(pipeline.groups) for pipeline in self._pipelines)
        idle_count = sum(pipeline.is_open and not pipeline.groups for pipeline in self._pipelines)
        return ExecutorUsage(1, used_count, idle_count, len(self._queue))

    def disconnect_all(self) -> None:
        for pipeline in self._pipelines:
            pipeline.on_disconnect(make_connection_error(None))

    def recycle_connections(self) -> None:
        for pipeline in self._pipelines:
            pipeline.retire()

    def close(self) -> None:
        self._closed = True
        self._fail_queued_calls(CLOSED)
        if self._connect_task is not None:
            self._connect_task.cancel()

    def abort(self) -> None:
        for pipeline in self._pipelines:
            pipeline.on_disconnect(ABANDONED)
        self._set_timer(inf)

    def _schedule_flush(self) -> None:
        if self._queue and not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            self._loop.call_soon(self._flush)
        if self._closed:  # a pipeline calls this whenever calls end
            self.idle_waiters.notify_all()

    def _flush(self) -> None:
        self._is_flush_scheduled = False
        if self._closed:
            self._fail_queued_calls(CLOSED)
            return
        pipeline = self._pipelines[-1] if self._pipelines else None
        if (
            pipeline
            and pipeline.is_open
            and not pipeline.groups
            and pipeline.stream.is_closed_or_readable()
        ):
            pipeline.retire()
        if pipeline and pipeline.is_open:
            try:
                self._write_queued_calls(pipeline)
            except BaseException:  # a signal handler raised, so what was written is not known
                pipeline.on_disconnect(ABANDONED)
                raise
        elif self._queue and self._connect_task is None:
            self._connect_task = self._loop.create_task(self._connect(), name="keyrail-connect")

    def _write_queued_calls(self, pipeline: Pipeline) -> None:
        while self._queue and pipeline.is_open and not pipeline.stream.is_congested:
            if not self._write_batch(pipeline):
                return

    def _write_batch(self, pipeline: Pipeline) -> bool:
        """Send queued calls on `pipeline` in one write. Return False if none could be sent."""
        queue, in_flight_groups, now = self._queue, pipeline.groups, monotonic()
        packets: list[bytes] = []
        in_flight_count, size = len(in_flight_groups), 0
        for _ in range(min(len(queue), self._max_in_flight - in_flight_count)):
            group = queue.popleft()
            if group.deadline <= now:
                group.fail(_QUEUE_TIMEOUT)
            elif pipeline.transaction_error and group.calls[-1].transaction_calls:
                group.fail(pipeline.transaction_error)
                self._loop.call_soon(pipeline.retire)  # the next connection checks MULTI again
            elif not group.future.done():
                in_flight_groups.append(group)
                for call in group.calls:
                    packets.append(call.packet)
                    size += len(call.packet)
                if size > _MAX_WRITE_BYTES:
                    break
        if len(in_flight_groups) == in_flight_count:
            # Below the limit, these calls were all cancelled or failed, and more may be queued.
            if in_flight_count < self._max_in_flight:
                self._schedule_flush()
            return False
        pipeline.before_write(packets)
        try:
            pipeline.stream.write(b"".join(packets), in_flight_groups[-1].deadline)
        except TransportError as error:
            while len(in_flight_groups) > in_flight_count:
                in_flight_groups.pop().fail(error.value)
            pipeline.retire()
        self._had_sole_caller = len(in_flight_groups) == 1
        return True

    def _create_pipeline(self, connection: Connection) -> Pipeline:
        return Pipeline(connection, self._schedule_flush)

    async def _connect(self) -> None:
        try:
            connection = await self._connector(monotonic() + self._timeout)
        except TransportError as error:
            self._fail_queued_calls(error.value)
        else:
            busy_pipelines = [pipeline for pipeline in self._pipelines if pipeline.groups]
            self._pipelines = [*busy_pipelines, self._create_pipeline(connection)]
            if self._closed:
                self.abort()
            self._schedule_flush()
        finally:
            self._connect_task = None

    def _fail_queued_calls(self, error_value: ErrorValue) -> None:
        while self._queue:
            self._queue.popleft().fail(error_value)

    def _set_timer(self, deadline: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_deadline = deadline
        if deadline < inf:
            resolution = max(_TIMER_RESOLUTION_SECONDS, _TIMER_SECONDS_PER_CALL * len(self._queue))
            self._timer = self._loop.call_later(
                max(deadline - monotonic(), resolution), self._expire_calls
            )

    def _expire_calls(self) -> None:
        """Fail the calls whose deadline has passed, and set the timer for the next deadline."""
        now, next_deadline, queue = monotonic(), inf, deque[CallGroup]()
        for group in self._queue:
            if group.deadline <= now:
                group.fail(CONNECTION_WAIT_TIMEOUT if self._connect_task else _QUEUE_TIMEOUT)
            elif not group.future.done():
                queue.append(group)
                if group.deadline < next_deadline:
                    next_deadline = group.deadline
        self._queue = queue
        for pipeline in self._pipelines:
            pipeline.expire(now)
        in_flight_deadlines = [
            group.deadline for pipeline in self._pipelines for group in pipeline.groups
        ]
        self._set_timer(min([next_deadline, *in_flight_deadlines]))
        self._schedule_flush()
