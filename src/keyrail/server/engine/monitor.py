"""Record commands for SLOWLOG, LATENCY and MONITOR."""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence

from keyrail.server.engine.context import EngineContext
from keyrail.server.engine.registry import CommandEntry
from keyrail.server.engine.session_state import SessionState
from keyrail.server.protocol.replies import Reply

_COMMANDS_WITH_PASSWORDS = ("acl|setuser", "auth", "hello", "config|set", "migrate")
_MAX_LATENCY_SPIKES = 160
_MAX_SLOWLOG_ARGUMENTS = 32
_MAX_SLOWLOG_ARGUMENT_BYTES = 128
_ESCAPES = {byte: f"\\x{byte:02x}" for byte in range(256) if not 32 <= byte < 127} | str.maketrans(
    {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t", "\a": "\\a", "\b": "\\b"}
)


class LatencyHistory:
    """The recent latency spikes of one event."""

    def __init__(self) -> None:
        self.spikes: deque[tuple[int, int]] = deque(maxlen=_MAX_LATENCY_SPIKES)
        """A Unix time in seconds, and the longest spike of that second in milliseconds."""
        self.max_ms = 0

    def record_spike(self, timestamp: int, duration_ms: int) -> None:
        if self.spikes and self.spikes[-1][0] == timestamp:
            duration_ms = max(duration_ms, self.spikes.pop()[1])
        self.spikes.append((timestamp, duration_ms))
        self.max_ms = max(self.max_ms, duration_ms)


class CommandMonitor:
    def __init__(self, context: EngineContext) -> None:
        self.slowlog: deque[Reply] = deque()
        self.latency_by_event: dict[bytes, LatencyHistory] = defaultdict(LatencyHistory)
        self.monitors: dict[SessionState, None] = {}
        """The sessions that have sent MONITOR, as an ordered set."""
        self._entry_ids = itertools.count()
        self._context = context

    def add_monitor(self, session: SessionState) -> None:
        self.monitors[session] = None
        self._context.request_slow_path()

    def record_slow_command(
        self,
        session: SessionState,
        command: CommandEntry,
        arguments: Sequence[bytes],
        duration_ns: int,
    ) -> None:
        """Add `command` to the slowlog and the latency history, if it reaches their thresholds."""
        settings = self._context.settings
        if 0 < settings.latency_monitor_threshold <= duration_ns // 1_000_000:
            event = b"fast-command" if "fast" in command.spec.flags else b"command"
            history = self.latency_by_event[event]
            history.record_spike(self._context.now // 1000, duration_ns // 1_000_000)
        if session.peer is None or not 0 <= settings.slowlog_log_slower_than * 1000 <= duration_ns:
            return
        entry_id, timestamp = next(self._entry_ids), self._context.now // 1000
        logged_arguments = _truncate_arguments(_redact_arguments(command, arguments))
        address = session.peer.address.encode()
        self.slowlog.appendleft(
            [entry_id, timestamp, duration_ns // 1000, logged_arguments, address, session.name]
        )
        while len(self.slowlog) > settings.slowlog_max_len:
            self.slowlog.pop()

    def feed_monitors(
        self, session: SessionState, command: CommandEntry, arguments: Sequence[bytes]
    ) -> None:
        """Send `command` to every MONITOR client, unless it is an admin command."""
        if "admin" in command.spec.flags:
            return
        text = " ".join(
            f'"{argument.decode("latin-1").translate(_ESCAPES)}"'
            for argument in _redact_arguments(command, arguments)
        )
        origin = session.peer.address if session.peer else "lua"
        line = f"{self._context.clock() / 1e9:.6f} [{session.db.index} {origin}] {text}"
        for monitor in tuple(self.monitors):
            monitor.push(line)


def _redact_arguments(command: CommandEntry, arguments: Sequence[bytes]) -> Sequence[bytes]:
    if command.name not in _COMMANDS_WITH_PASSWORDS:
        return arguments
    redacted_count = len(arguments) - command.name_length
    return [*arguments[: command.name_length], *[b"(redacted)"] * redacted_count]


def _truncate_arguments(arguments: Sequence[bytes]) -> Sequence[bytes]:
    if len(arguments) > _MAX_SLOWLOG_ARGUMENTS:
        kept_count = _MAX_SLOWLOG_ARGUMENTS - 1
        omitted_count = len(arguments) - kept_count
        arguments = [*arguments[:kept_count], b"... (%d more arguments)" % omitted_count]
    max_bytes = _MAX_SLOWLOG_ARGUMENT_BYTES
    return [
        b"%b... (%d more bytes)" % (argument[:max_bytes], len(argument) - max_bytes)
        if len(argument) > max_bytes
        else argument
        for argument in arguments
    ]
