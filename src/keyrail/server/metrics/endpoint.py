"""The HTTP server for /metrics, /health and /ready."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from prometheus_client import CollectorRegistry, GCCollector, PlatformCollector, ProcessCollector
from prometheus_client.exposition import choose_encoder

from keyrail.server.frontends.tcp_server import TcpServer
from keyrail.server.metrics.collector import ServerCollector

MAX_CONNECTIONS = 32
SOCKET_TIMEOUT_SECONDS = 5
_SHUTDOWN_POLL_SECONDS = 0.1
_TEXT_TYPE = "text/plain; charset=utf-8"


@contextlib.contextmanager
def serve_metrics(
    listener: socket.socket, get_server: Callable[[], TcpServer | None]
) -> Iterator[None]:
    """Serve the endpoints on `listener` inside a `with` block, and then close it.

    `get_server` is called from other threads. It returns None while data is being loaded.
    """
    with _MetricsServer(listener, ServerCollector(get_server)) as server:
        threading.Thread(
            target=server.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), name="metrics", daemon=True
        ).start()
        try:
            yield
        finally:
            server.shutdown()


class _MetricsServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, collector: ServerCollector) -> None:
        super().__init__(listener.getsockname(), _RequestHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.collector = collector
        self.registry = CollectorRegistry()
        self.registry.register(collector)
        for collector_class in (ProcessCollector, PlatformCollector, GCCollector):
            collector_class(registry=self.registry)
        self._connections: set[object] = set()

    def verify_request(self, request: object, client_address: object) -> bool:
        self._connections.add(request)
        return len(self._connections) <= MAX_CONNECTIONS

    def close_request(self, request: socket.socket) -> None:  # type: ignore[override]
        self._connections.discard(request)
        request.close()


class _RequestHandler(BaseHTTPRequestHandler):
    server: _MetricsServer
    timeout = SOCKET_TIMEOUT_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # probes often close with a reset
            super().handle()

    def do_GET(self) -> None:
        status, content_type, body = self._build_response()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_OPTIONS = do_GET  # noqa: N815  (HAProxy's health check sends OPTIONS)

    def _build_response(self) -> tuple[HTTPStatus, str, bytes]:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            encode_metrics, content_type = choose_encoder(self.headers.get("Accept", ""))
            return HTTPStatus.OK, content_type, encode_metrics(self.server.registry)
        if path not in ("/health", "/ready"):
            return HTTPStatus.NOT_FOUND, _TEXT_TYPE, b"use /metrics, /health or /ready\n"
        state = self.server.collector.get_state()
        is_passing = path == "/health" or state == "ready"
        status = HTTPStatus.OK if is_passing else HTTPStatus.SERVICE_UNAVAILABLE
        return status, _TEXT_TYPE, f"{state}\n".encode()

    def version_string(self) -> str:
        return "keyrail"

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing: probes arrive every few seconds."""
