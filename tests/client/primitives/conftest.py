import contextlib
import subprocess
import sys

import pytest

from harness.proxies.fault_proxy import forward_data
from keyrail.server.background import BackgroundServer


@pytest.fixture
def clock_server():
    """A built-in server whose clock a test can advance."""
    with BackgroundServer() as server:
        yield server


@pytest.fixture
def drop_next_reply(proxy):
    """A function that makes `proxy` disconnect instead of forwarding one successful reply.

    That is the reply to the next request that contains `marker`.
    """

    def drop_next_reply(marker):
        def drop_reply(data):
            if data.startswith(b"-NOSCRIPT"):
                return data
            proxy.on_reply = forward_data
            return None

        def watch_requests(data):
            if marker in data:
                proxy.on_request, proxy.on_reply = forward_data, drop_reply
            return data

        proxy.on_request = watch_requests

    return drop_next_reply


@pytest.fixture
def start_holder():
    """A function that runs `source` in a new process, and returns it after it calls `hold()`."""
    with contextlib.ExitStack() as stack:

        def start_holder(url, source):
            program = (
                "import sys, keyrail\n"
                f"db = keyrail.connect({url!r}, timeout=10)\n"
                "def hold():\n    print('holding', flush=True)\n    sys.stdin.read()\n"
            )
            process = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", program + source],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                )
            )
            stack.callback(process.kill)
            assert process.stdout.readline() == b"holding\n"
            return process

        yield start_holder
