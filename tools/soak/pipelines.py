"""Start a server with a memory limit, and send it pipelines over raw sockets."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import hiredis

from harness import postgres, servers
from harness.differential import RespClient, SocketClient
from keyrail.commands.admin.parsing import parse_info
from soak.datasets import Command


@contextlib.contextmanager
def start_server(
    store: str, max_memory: int
) -> Iterator[tuple[servers.ServerProcess, Callable[[], SocketClient]]]:
    """Yield a server with the memory limit `max_memory`, and a function that connects to it.

    If `store` is "redis", the server is Redis instead of keyrail.
    """
    limit, policy = str(max_memory), "allkeys-lru"
    with contextlib.ExitStack() as stack:
        if store == "redis":
            server = servers.create_real_server("--maxmemory", limit, "--maxmemory-policy", policy)
        elif store == "memory":
            server = servers.create_keyrail_server(
                "--max-memory", limit, "--max-memory-policy", policy
            )
        else:
            cluster = stack.enter_context(postgres.PostgresCluster())
            server = servers.create_keyrail_server("--store", cluster.url, "--max-memory", limit)
        stack.enter_context(server)
        yield (
            server,
            lambda: stack.enter_context(contextlib.closing(postgres.connect_when_ready(server))),
        )


def run_pipeline(client: RespClient, commands: Iterable[Command]) -> None:
    """Send `commands` as one pipeline, and raise the first error reply."""
    requests = list(map(hiredis.pack_command, commands))
    client.send_bytes(b"".join(requests))
    for reply in read_replies(client, len(requests)):
        if isinstance(reply, Exception):
            raise reply


def read_replies(client: RespClient, count: int) -> Iterator[object]:
    """Yield `count` replies from `client`, using hiredis: the harness's parser is too slow."""
    reader = hiredis.Reader()
    for _ in range(count):
        while (reply := reader.gets()) is False:
            if not client.received:
                client.receive_bytes()
            reader.feed(client.received)
            client.received.clear()
        yield reply


def get_info(client: SocketClient) -> dict[str, Any]:
    return parse_info(client("INFO"))
