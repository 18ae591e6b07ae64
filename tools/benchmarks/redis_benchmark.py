"""Compare two servers with `redis-benchmark -c 50`, in interleaved rounds."""

import csv
import itertools
import statistics
import subprocess
from collections import defaultdict

from harness import programs
from harness.servers import ServerProcess

ROUND_COUNT = 3


class ServerComparisonTable:
    """A Markdown table, printed row by row, that compares `keyrail serve` with another server."""

    def __init__(
        self,
        keyrail_server: ServerProcess,
        peer_server: ServerProcess,
        peer_name: str,
        *options: str,
    ) -> None:
        self._servers = keyrail_server, peer_server
        self._options = ["-c", "50", *options]
        print(
            f"| redis-benchmark {' '.join(self._options)} | keyrail /s | {peer_name} /s | Ratio |"
        )
        print("|---|--:|--:|--:|")

    def add_rows(self, request_count: int, *arguments: str, case: str = "") -> None:
        """Print a row for each test that `arguments` select, or one row `case` for a command."""
        rates: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        executable = programs.find_executable(programs.REFERENCE_BUILD, "benchmark")
        for _, (server_index, server) in itertools.product(
            range(ROUND_COUNT), enumerate(self._servers)
        ):
            options = [*self._options, "--csv", "-n", str(request_count), "-p", str(server.port)]
            output = subprocess.check_output([executable, *options, *arguments], text=True)
            for row in csv.reader(output.splitlines()[1:]):
                # Index from the end: the first column holds a command's arguments, unescaped.
                rates[case or row[0].partition(" ")[0]][server_index].append(float(row[-7]))
        for test, rates_by_server in rates.items():
            keyrail_rate, peer_rate = map(statistics.median, rates_by_server)
            ratio = keyrail_rate / peer_rate
            print(f"| {test} | {keyrail_rate:,.0f} | {peer_rate:,.0f} | {ratio:.2f}x |", flush=True)
