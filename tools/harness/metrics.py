"""A client of the HTTP endpoints of `keyrail serve --metrics-port`."""

import contextlib
from http.client import HTTPConnection

from harness.servers import HOST


class MetricsClient:
    def __init__(self, port: int) -> None:
        self.port = port

    def request(self, path: str, method: str = "GET") -> tuple[int, str]:
        """Return the status code and the body of the response."""
        with contextlib.closing(HTTPConnection(HOST, self.port, timeout=30)) as connection:
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def read_samples(self) -> dict[str, float]:
        """Return each sample's value by its name and labels, such as `keyrail_keys{db="0"}`."""
        lines = self.request("/metrics")[1].splitlines()
        samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
        return {name: float(value) for name, _, value in samples}
