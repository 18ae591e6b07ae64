"""Prove that the audit can fail: run the same traffic while corrupting data and replies."""

import contextlib
import re
import time

from harness import postgres
from harness.differential import SocketClient
from soak.environment import WAIT_TIMEOUT_SECONDS, SoakEnvironment
from soak.records import WRITE_LOG_KEY

EXPECTED_CATEGORIES = {
    "acknowledged, but lost",
    "another caller's reply",
    "applied twice",
    "not_run, but present",
    "older than an invalidation",
}
_ROUND_COUNT = 40


def find_undetected_violations() -> set[str]:
    """Return the categories of injected violation that the audit did not detect."""
    undetected_categories, deadline = (
        set(EXPECTED_CATEGORIES),
        time.monotonic() + WAIT_TIMEOUT_SECONDS,
    )
    with contextlib.ExitStack() as stack:
        environment = SoakEnvironment("redis", stack)
        client = stack.enter_context(
            contextlib.closing(postgres.connect_when_ready(environment.server))
        )
        while undetected_categories and time.monotonic() < deadline:
            with (
                environment.run_traffic(),
                environment.network.inject_fault("reply", _corrupt_reply, probability=0.5),
            ):
                for _ in range(_ROUND_COUNT):
                    _corrupt_data(client)
            environment.collect_tokens()
            environment.run_checks()
            undetected_categories -= {finding.category for finding in environment.findings}
    return undetected_categories


def _corrupt_reply(reply: bytes) -> bytes:
    """Return `reply` with a push result replaced by an error, or a token by another string."""
    if re.fullmatch(rb":\d\d+\r\n", reply):
        return b"-OOM command not allowed when used memory > 'maxmemory'.\r\n"
    return re.sub(rb"\A\$16\r\n.{16}\r\n\Z", b"$5\r\nother\r\n", reply)


def _corrupt_data(client: SocketClient) -> None:
    """Overwrite one token with another, and undo the cache invalidations of the next 40 ms."""
    if client("LLEN", WRITE_LOG_KEY) > 1:
        client("LSET", WRITE_LOG_KEY, -1, client("LINDEX", WRITE_LOG_KEY, 0))
    entries = {key: client("GET", key) for key in client("KEYS", "shared:*")}
    time.sleep(0.04)
    for key, entry in entries.items():
        if entry is not None:
            client("SET", key, entry, "KEEPTTL")
