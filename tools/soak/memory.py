"""Compare the server's peak RSS with the documented upper bound for `--max-memory`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from harness.differential import SocketClient
from harness.engines import EngineDriver
from keyrail.server.engine.memory import estimate_used_memory
from keyrail.server.settings import ServerSettings
from soak import resources
from soak.datasets import DATASETS, Command
from soak.pipelines import get_info, run_pipeline, start_server

MAX_MEMORY = 64 << 20
ALLOWANCE = 50_000_000 + MAX_MEMORY * 5 // 4
FRAGMENTED_ALLOWANCE = 50_000_000 + MAX_MEMORY * 2
"""The manual's allowance for large values that replace small ones."""
_FRAGMENTING_CASE = "large values after small"
STORES = ("memory", "postgresql")
_BYTES_PER_NAME = 200
_SUBSCRIBER_COUNT = 30
_PUBLISHED_BYTES = 25_000_000


class MemoryUsage(NamedTuple):
    used_memory: int
    peak_rss: int
    allowance: int


def fill_server(client: SocketClient, dataset: str) -> None:
    """Write 1.5 times MAX_MEMORY of `dataset` through `client`, to force eviction or unloading."""
    bytes_per_number = _estimate_bytes_per_number(dataset)
    batch_size = max((1 << 20) // bytes_per_number, 1)
    for start in range(0, MAX_MEMORY * 3 // 2 // bytes_per_number, batch_size):
        run_pipeline(client, _create_commands(dataset, range(start, start + batch_size)))


def _create_commands(dataset: str, numbers: range) -> Iterator[Command]:
    return itertools.chain.from_iterable(map(DATASETS[dataset], numbers))


def _estimate_bytes_per_number(dataset: str) -> int:
    client = (driver := EngineDriver(ServerSettings(maxmemory=MAX_MEMORY))).connect()
    run_pipeline(client, _create_commands(dataset, range(100)))
    return estimate_used_memory(driver.engine) // 100


def remove_sampled_members(client: SocketClient, _: Callable[[], SocketClient]) -> None:
    large_member = "x" * 200_000
    for number in range(1000):
        key = f"set:{number}"
        commands = [("SADD", key, *range(50), large_member), ("SRANDMEMBER", key)]
        run_pipeline(client, [*commands, ("SREM", key, large_member)])


def publish_to_stalled_subscribers(
    client: SocketClient,
    connect: Callable[[], SocketClient],
    *,
    channel_count: int,
    message_size: int,
    is_full: bool,
) -> None:
    if is_full:
        fill_server(client, "long strings")
    for number in range(_SUBSCRIBER_COUNT):
        connect()("SUBSCRIBE", number % channel_count)
    batch_size = max(20_000 // message_size, 1)
    for number in range(_PUBLISHED_BYTES // (batch_size * message_size)):
        for channel in range(channel_count):
            message = f"{channel}:{number}".ljust(message_size)
            run_pipeline(client, [("PUBLISH", channel, message)] * batch_size)


def replace_data(
    client: SocketClient, _: Callable[[], SocketClient], *, old_dataset: str, new_dataset: str
) -> None:
    """Load `old_dataset`, then `new_dataset`: small and large objects use separate heaps."""
    fill_server(client, old_dataset)
    fill_server(client, new_dataset)


CASES: dict[str, Callable[[SocketClient, Callable[[], SocketClient]], None]] = {
    **{name: lambda client, _, name=name: fill_server(client, name) for name in DATASETS},
    "large members, sampled and removed": remove_sampled_members,
    "small values after large": partial(
        replace_data, old_dataset="long strings", new_dataset="large hashes"
    ),
    _FRAGMENTING_CASE: partial(
        replace_data, old_dataset="large hashes", new_dataset="long strings"
    ),
    "30 stalled subscribers of one channel": partial(
        publish_to_stalled_subscribers, channel_count=1, message_size=1000, is_full=False
    ),
    "30 stalled subscribers of one channel, data at the limit": partial(
        publish_to_stalled_subscribers, channel_count=1, message_size=1000, is_full=True
    ),
    "30 stalled subscribers of 30 channels, data at the limit": partial(
        publish_to_stalled_subscribers, channel_count=30, message_size=50_000, is_full=True
    ),
}


def measure_usage(case: str, store: str) -> MemoryUsage:
    allowance = FRAGMENTED_ALLOWANCE if case == _FRAGMENTING_CASE else ALLOWANCE
    with start_server(store, MAX_MEMORY) as (server, connect):
        CASES[case](client := connect(), connect)
        peak_rss = resources.read_status_field(server.process.pid, "VmHWM") << 10
        info = get_info(client)
        if store == "postgresql" and "db0" in info:  # where key names are outside the limit
            name_size = _BYTES_PER_NAME + len(client("RANDOMKEY"))
            allowance += name_size * (info["db0"]["keys"] + info["db0"]["expires"])
        return MemoryUsage(info["used_memory"], peak_rss, allowance)
