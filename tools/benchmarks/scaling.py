"""Measure how the server's commands scale from 10 to 1,000,000 elements, compared with Valkey.

Times come from each server's INFO commandstats. A case is one or more commands, separated by
semicolons, that leave the size of their collection unchanged.
"""

import re
from collections.abc import Callable, Sequence

from harness import servers
from harness.differential import SocketClient, TaggedReply

SIZES = (10, 1_000_000)


def compare_servers(
    populate: Callable[[SocketClient, int], None],
    constant_cases: Sequence[str],
    linear_cases: Sequence[str],
) -> None:
    """Print a table of the cases. `populate(client, size)` fills an empty server's collections."""
    columns = []
    for server in (servers.create_keyrail_server(), servers.create_real_server(build="valkey-9.1")):
        with server:
            client = SocketClient(server.port)
            for size in SIZES:
                client("FLUSHALL")
                populate(client, size)
                column = [_measure_case(client, case, size, 200) for case in constant_cases]
                column += [
                    _measure_case(client, case, size, 200 if size < 1000 else 1)
                    for case in linear_cases
                ]
                columns.append(column)
    print("| Microseconds | keyrail, 10 | 1,000,000 | Valkey 9.1, 10 | 1,000,000 |")
    print("|---|--:|--:|--:|--:|")
    for case, *durations in zip([*constant_cases, *linear_cases], *columns, strict=True):
        print(f"| `{case}` | {' | '.join(f'{duration:,.1f}' for duration in durations)} |")


def split_into_batches(size: int) -> list[range]:
    return [range(start, min(start + 10_000, size)) for start in range(0, size, 10_000)]


def _measure_case(client: SocketClient, case: str, size: int, repeat_count: int) -> float:
    client("CONFIG RESETSTAT")
    for iteration in range(repeat_count):
        commands = case.format(n=iteration, size=size, middle=size // 2, later=size // 2 + 4)
        for line in commands.split(";"):
            reply = client(line)
            if isinstance(reply, TaggedReply) and reply.marker == "-":
                raise RuntimeError(f"{line}: {reply.value}")
    command_stats = client("INFO commandstats")
    durations = re.findall(rb"cmdstat_(?!config)[a-z|]+:calls=\d+,usec=(\d+)", command_stats)
    return sum(map(int, durations)) / repeat_count
