"""The server-wide counters that INFO reports."""

import bisect
from collections import Counter
from dataclasses import dataclass, field

from keyrail.server.engine.registry import CommandEntry
from keyrail.server.protocol.errors import CommandError

COMMIT_BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
DENIAL_FIELD_BY_REASON = {
    "auth": "acl_access_denied_auth",
    "command": "acl_access_denied_cmd",
    "key": "acl_access_denied_key",
    "channel": "acl_access_denied_channel",
}
_MAX_ERROR_CODES = 128  # scripts can return arbitrary error codes


class CommitHistogram:
    """The durations of a store's commits."""

    def __init__(self) -> None:
        self.counts = [0] * (len(COMMIT_BUCKET_SECONDS) + 1)
        """The commits in each of COMMIT_BUCKET_SECONDS, followed by the longer ones."""
        self.total_seconds = 0.0

    def record_commit(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(COMMIT_BUCKET_SECONDS, seconds)] += 1
        self.total_seconds += seconds


class RateMeter:
    """The rate of a counter between two readings, so that no timer has to sample it."""

    def __init__(self) -> None:
        self._sampled_at = self._sampled_count = 0
        self._rate = 0.0

    def measure_rate(self, count: int, now: int) -> float:
        """Return the increase of `count` per second. It is updated at most once per second."""
        if (elapsed_ms := now - self._sampled_at) >= 1000:
            if self._sampled_at:
                self._rate = (count - self._sampled_count) * 1000 / elapsed_ms
            self._sampled_at, self._sampled_count = now, count
        return self._rate


@dataclass(slots=True)
class ServerStats:
    """Everything that CONFIG RESETSTAT resets. INFO reports each `int` field under its name."""

    total_connections_received: int = 0
    total_net_input_bytes: int = 0
    total_net_output_bytes: int = 0
    rejected_connections: int = 0
    expired_keys: int = 0
    expired_subkeys: int = 0
    evicted_keys: int = 0
    evicted_clients: int = 0
    evicted_scripts: int = 0
    total_error_replies: int = 0
    client_query_buffer_limit_disconnections: int = 0
    client_output_buffer_limit_disconnections: int = 0
    acl_access_denied_auth: int = 0
    acl_access_denied_cmd: int = 0
    acl_access_denied_key: int = 0
    acl_access_denied_channel: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    commits: CommitHistogram = field(default_factory=CommitHistogram)
    command_rate: RateMeter = field(default_factory=RateMeter)

    def count_error(self, error: CommandError, failed_command: CommandEntry | None = None) -> None:
        """Count an error reply, and a failed call of `failed_command` if a command ran."""
        self.total_error_replies += 1
        code = error.message[:32].partition(" ")[0]
        if code.replace("_", "").replace("-", "").isalnum() and (
            code in self.errors or len(self.errors) < _MAX_ERROR_CODES
        ):
            self.errors[code] += 1
        if failed_command is not None:
            failed_command.failed_calls += 1

    def count_denial(self, reason: str) -> None:
        """Count an ACL denial. `reason` is a key of DENIAL_FIELD_BY_REASON."""
        field_name = DENIAL_FIELD_BY_REASON[reason]
        setattr(self, field_name, getattr(self, field_name) + 1)
