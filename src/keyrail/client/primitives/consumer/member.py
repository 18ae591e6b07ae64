"""One member of a consumer group: it fetches entries, and settles them as their deliveries ask."""

import os
import random
import socket
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from math import ceil
from time import monotonic
from typing import Any, NamedTuple

from keyrail.client.core import ClientCore
from keyrail.client.primitives.consumer.group import (
    DELETED_REASON,
    ENTRY_DELETED,
    GroupCommands,
    RawEntry,
    build_dead_letter,
)
from keyrail.client.primitives.lease import Lease
from keyrail.client.primitives.logs import get_logger
from keyrail.client.primitives.outages import is_outage, run_idempotent
from keyrail.commands.base.command import Command, R
from keyrail.commands.base.durations import Duration, to_milliseconds, to_seconds_or_zero
from keyrail.commands.base.key import AnyKey, get_key_codec, get_key_name
from keyrail.commands.base.module_support import require_integer
from keyrail.commands.base.stream_headers import TRACE_HEADERS, decode_fields_and_headers
from keyrail.commands.entries import EntryId
from keyrail.errors import (
    ArgumentError,
    ClosedError,
    DecodeError,
    Error,
    Outcome,
    PolicyError,
    ServerError,
)
from keyrail.transport import Runtime, get_backoff_delay

MAX_POLL_SECONDS = 0.5
"""The longest interval between searches for idle entries, and between checks for `stop`."""

_MAX_DELIVERIES = 2**31
_random = random.SystemRandom()  # does not disturb the application's seeded generator


class ConsumerOptions(NamedTuple):
    claim_after: Duration
    max_deliveries: int
    dead_letter: AnyKey | None
    backoff: Duration
    start_id: EntryId
    headers: Iterable[str]


class FetchedEntry(NamedTuple):
    raw: RawEntry
    fields: dict[str, Any]
    headers: dict[str, str]
    lease: Lease


class GroupMember:
    def __init__(
        self, core: ClientCore, stream: AnyKey, group: str, options: ConsumerOptions
    ) -> None:
        if not isinstance(group, str) or not group:
            raise ArgumentError(f"group must be a non-empty str (got {type(group).__name__})")
        stream_name, claim_after_ms = (
            get_key_name(stream),
            to_milliseconds(options.claim_after, "claim_after"),
        )
        self.is_stopped = False
        self.is_closed = False
        self.is_connected = False
        self.running_ids: set[str] = set()
        """The entries whose `with` block is running, which `close` does not release."""
        self._core = core
        self._commands = GroupCommands(stream_name, group, _generate_member_name(), claim_after_ms)
        self._codec = get_key_codec(stream)
        self._claim_after = claim_after_ms / 1000
        self._poll_seconds = min(
            MAX_POLL_SECONDS, self._claim_after / 4, core.guard.policy.max_block_seconds
        )
        self._max_deliveries = require_integer(
            "max_deliveries", options.max_deliveries, 1, _MAX_DELIVERIES
        )
        self._dead_letter = _resolve_dead_letter(stream_name, options.dead_letter)
        self._backoff_seconds = to_seconds_or_zero(options.backoff, "backoff")
        self._start_id = str(options.start_id)
        self._text_fields = _resolve_text_fields(options.headers)
        self._runtime: Runtime | None = None
        self._has_group = False
        self._failure_count = 0
        self._next_claim_at = 0.0
        self._last_claimed_id: str | None = None
        # A refusal is raised now, and not at the first entry that fails.
        core.guard.prepare_call(self._commands.build_read(0))
        core.guard.prepare_call(build_dead_letter(self._dead_letter, [b"field", b""], {}))

    @property
    def name(self) -> str:
        return self._commands.member_name

    def require_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the consumer is closed", outcome=Outcome.NOT_RUN)

    async def join_group(self) -> None:
        """Create the stream and the group if they are missing."""
        self._bind_runtime()
        await self._run_with_retry(self._commands.build_join(self._start_id))
        # If the group disappears later, the entries that were added since must not be skipped.
        self._has_group, self._start_id, self.is_connected = True, "0", True

    async def fetch_entry(self, deadline: float) -> FetchedEntry | None:
        """Return the next entry, or None at `deadline` or after `stop`. It tries at least once."""
        self._bind_runtime()
        while not self.is_stopped:
            is_last_attempt = monotonic() >= deadline
            try:
                raw_entry, requested_at = await self._fetch_raw_entry(deadline, is_last_attempt)
                self._failure_count, self.is_connected = 0, True
                if raw_entry is not None:
                    if entry := await self._accept_entry(raw_entry, requested_at):
                        return entry
                    if monotonic() < deadline + self._core.timeout:
                        continue  # it was dead-lettered, and a valid entry may follow
            except Error as error:
                await self._handle_fetch_error(error, deadline)
                if self._failure_count and monotonic() >= deadline:
                    break
            if is_last_attempt and (self._has_group or self._failure_count):
                break
        return None

    async def acknowledge(self, entry: RawEntry) -> None:
        """Send XACK. It is retried for `claim_after`, as a failure would repeat a finished job."""
        deadline = monotonic() + max(self._claim_after, self._core.timeout)
        command = self._commands.build_ack(entry)
        await run_idempotent(self._core, command, deadline, lambda: self.is_closed)

    async def schedule_retry(
        self, entry: RawEntry, delay_seconds: float | None, cause: str
    ) -> None:
        """Make `entry` claimable after a delay, or dead-letter it after its last delivery."""
        if self.is_last_delivery(entry):
            await self.reject(entry, self._describe_exhaustion(cause))
            return
        if delay_seconds is None:
            delay_seconds = self._get_backoff_seconds(entry.delivery_count)
        delay_ms = min(self._commands.claim_after_ms, int(delay_seconds * 1000))
        if await self._run_with_retry(self._commands.build_retry(entry, delay_ms)) == ENTRY_DELETED:
            await self._move_to_dead_letter(entry, DELETED_REASON)
        self._next_claim_at = min(self._next_claim_at, monotonic() + delay_ms / 1000)

    async def reject(self, entry: RawEntry, reason: str) -> None:
        """Dead-letter `entry`, unless another member has claimed it."""
        if await self._run_with_retry(self._commands.build_heartbeat(entry)):
            await self._move_to_dead_letter(entry, reason)

    def is_last_delivery(self, entry: RawEntry) -> bool:
        return entry.delivery_count >= self._max_deliveries

    def resolve_delay(self, delay: Duration | None) -> float | None:
        """Return `delay` in seconds, or raise ArgumentError."""
        seconds = None if delay is None else to_seconds_or_zero(delay, "delay")
        if seconds is not None and seconds > self._claim_after:
            raise ArgumentError(
                f"delay must be at most claim_after ({self._claim_after:g} s), not {seconds:g} s"
            )
        return seconds

    async def close(self, error_type: type[BaseException] | None = None) -> None:
        """Stop fetching, and release the entries that are not being processed.

        `error_type` is that of the exception that ended the consumer's `with` block.
        """
        was_closed, self.is_closed, self.is_stopped = self.is_closed, True, True
        if not was_closed and self._runtime is self._core.runtime:
            await self._leave_group(has_failed=is_job_failure(error_type))

    def _bind_runtime(self) -> None:
        """Bind the member to the caller's process and event loop, where its heartbeats run."""
        runtime = self._core.runtime
        if self._runtime is None:  # a consumer that was created before a fork gets its own name
            self._commands = self._commands._replace(member_name=_generate_member_name())
            self._runtime = runtime
        elif self._runtime is not runtime:
            reason = "a consumer is usable only in the process and event loop that first used it"
            raise ClosedError(reason, outcome=Outcome.NOT_RUN)

    async def _fetch_raw_entry(
        self, deadline: float, must_claim: bool
    ) -> tuple[RawEntry | None, float]:
        """Claim an idle entry or read a new one. Also return when it was requested."""
        if not self._has_group:
            await self.join_group()
        core, now = self._core, monotonic()
        if must_claim or now >= self._next_claim_at:
            max_bytes = core.router.settings.max_reply_bytes
            entry = await core.run(self._commands.build_claim(self._last_claimed_id, max_bytes))
            self._last_claimed_id = entry and entry.id
            if entry is not None:
                self._next_claim_at = 0.0
                return entry, now
            self._next_claim_at = (now := monotonic()) + self._poll_seconds
        block_seconds = max(0.0, min(deadline, self._next_claim_at) - now)
        block_ms = min(ceil(block_seconds * 1000), int(self._poll_seconds * 1000))
        return await core.run(self._commands.build_read(block_ms)), now

    async def _accept_entry(self, entry: RawEntry, requested_at: float) -> FetchedEntry | None:
        """Decode `entry` and start its heartbeat, or dead-letter it and return None."""
        if self.is_closed:  # by another thread or task, during the read
            await self._leave_group(has_failed=False)
            return None
        if entry.unavailable_reason:
            reason = entry.unavailable_reason
        elif entry.delivery_count > self._max_deliveries:
            entry = entry._replace(delivery_count=entry.delivery_count - 1)
            reason = self._describe_exhaustion("no acknowledgement")
        else:
            try:
                fields, headers = decode_fields_and_headers(
                    entry.flat_fields, self._codec, self._text_fields
                )
            except DecodeError as error:
                reason = error.reason
            else:
                lease = Lease(self._core, self._claim_after, requested_at)
                lease.start_renewal(self._commands.build_heartbeat(entry))
                return FetchedEntry(entry, fields, headers, lease)
        await self._move_to_dead_letter(entry, reason)
        return None

    async def _handle_fetch_error(self, error: Error, deadline: float) -> None:
        """Prepare for the next attempt, or raise `error` if another attempt cannot succeed."""
        if isinstance(error, ServerError) and error.code == "NOGROUP":
            self._has_group = False
        elif is_outage(error):
            if not self._failure_count:
                get_logger().warning("a consumer cannot read, and keeps trying: %s", error)
            self._failure_count += 1
            self.is_connected = False
            delay = min(get_backoff_delay(self._failure_count), deadline - monotonic())
            await self._core.runtime.sleep(max(0.0, delay))
        elif not (self.is_stopped and isinstance(error, ClosedError)):
            raise error

    async def _move_to_dead_letter(self, entry: RawEntry, reason: str) -> None:
        build_command = partial(build_dead_letter, self._dead_letter)
        headers = {
            "dead-letter-stream": self._commands.stream.encode(errors="surrogateescape"),
            "dead-letter-group": self._commands.group.encode(),
            "dead-letter-id": entry.id.encode(),
            "dead-letter-delivery-count": b"%d" % entry.delivery_count,
            "dead-letter-reason": reason.encode(errors="replace"),
        }
        try:
            await self._run_with_retry(build_command(entry.flat_fields, headers))
        except PolicyError:  # a producer with higher size limits wrote it
            headers["dead-letter-reason"] += b"; its fields exceed the Policy's size limits"
            await self._run_with_retry(build_command([], headers))
        await self._run_with_retry(self._commands.build_ack(entry))
        get_logger().warning("entry %s was moved to the dead-letter stream", entry.id)

    async def _leave_group(self, has_failed: bool) -> None:
        # A clean shutdown never uses up an entry's last delivery.
        max_count = _MAX_DELIVERIES if has_failed else self._max_deliveries - 1
        with suppress(Error):  # the entries are then claimed after `claim_after`
            while not await self._run_with_retry(
                self._commands.build_leave(max_count, self.running_ids.copy())
            ):
                pass

    async def _run_with_retry(self, command: Command[R]) -> R:
        return await run_idempotent(self._core, command, self._core.router.get_deadline())

    def _get_backoff_seconds(self, delivery_count: int) -> float:
        seconds = self._backoff_seconds * 2.0 ** min(delivery_count - 1, 64)
        return min(self._claim_after, seconds) * _random.uniform(0.5, 1)

    def _describe_exhaustion(self, cause: str) -> str:
        return f"max_deliveries ({self._max_deliveries}) was reached; the last ended with {cause}"


def is_job_failure(error_type: type[BaseException] | None) -> bool:
    """Return whether a job may have caused `error_type`, unlike a cancellation or Ctrl-C."""
    return error_type is not None and issubclass(error_type, Exception | SystemExit)


def _generate_member_name() -> str:
    return f"{socket.gethostname()}-{os.getpid()}-{os.urandom(4).hex()}"


def _resolve_dead_letter(stream_name: str, dead_letter: AnyKey | None) -> str:
    name = f"{stream_name}:dead" if dead_letter is None else get_key_name(dead_letter)
    if name == stream_name:
        raise ArgumentError("dead_letter must differ from stream")
    return name


def _resolve_text_fields(headers: Iterable[str]) -> frozenset[str]:
    is_collection = isinstance(headers, Iterable) and not isinstance(headers, str)
    names = list(headers) if is_collection else [headers]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError("headers must be field names, as str")
    return TRACE_HEADERS.union(map(str, names))
