"""Serve the MCP SDK's streamable HTTP transport, behind an Origin check and a bearer token.

Both checks run before a request's body is read, on every path. The transport is stateless and
answers in plain JSON: no verb needs a session or sends notifications, so a client that disappears
leaves nothing behind, and a restart is invisible to clients.
"""

import hmac
import re
import socket
from collections.abc import Sequence

import uvicorn
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from keyrail.adapter.adapter import Adapter
from keyrail.adapter.mcp import create_server
from keyrail.adapter.settings import read_variable
from keyrail.adapter.stdio import MAX_REQUEST_BYTES
from keyrail.errors import ConfigError

TOKEN_VARIABLE = "KEYRAIL_MCP_TOKEN"
ENDPOINT_PATH = "/mcp"
MAX_CONNECTIONS = 1024
_SHUTDOWN_TIMEOUT_SECONDS = 5
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#@\s]+")
_LOOPBACK_ORIGINS = [
    f"http://{host}{port}" for host in ("127.0.0.1", "localhost", "[::1]") for port in ("", ":*")
]


def read_token() -> str:
    """Return the bearer token. Raises ConfigError if it is unset or cannot be sent in a header."""
    if (token := read_variable(TOKEN_VARIABLE)) is None:
        raise ConfigError(
            f"--http-port requires a bearer token: set {TOKEN_VARIABLE}, "
            "for example to the output of `openssl rand -hex 32`"
        )
    if not all("!" <= character <= "~" for character in token):
        raise ConfigError(f"{TOKEN_VARIABLE} must be printable ASCII without spaces")
    return token


def parse_origin(text: str) -> str:
    """Return `text` in the form of an Origin header. Raises ConfigError if it is not an origin."""
    if not _ORIGIN.fullmatch(origin := text.strip().rstrip("/").lower()):
        raise ConfigError(
            "--http-allow-origin must be a scheme and a host, with an optional port and no path, "
            "such as https://app.example"
        )
    return origin


def open_listening_socket(host: str, port: int) -> socket.socket:
    """Listen on `port`, or on a free port if it is 0. Raises ConfigError."""
    if not 0 <= port <= 65535:
        raise ConfigError(f"--http-port must be from 0 to 65535, not {port}")
    if not (host := host.strip(" []")):  # it would mean every interface
        raise ConfigError("--http-host must not be empty; 0.0.0.0 means every interface")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]  # the rest repeats the host
        raise ConfigError(f"cannot listen on --http-host, port {port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def get_endpoint_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{ENDPOINT_PATH}"


class _AuthorizingApp:
    """The ASGI application, which passes only accepted requests to the SDK."""

    def __init__(
        self, manager: StreamableHTTPSessionManager, token: str, origins: Sequence[str]
    ) -> None:
        self._manager = manager
        self._token = token.encode()
        allowed_origins = [*_LOOPBACK_ORIGINS, *origins]
        # A reverse proxy may forward any Host. DNS rebinding gains nothing without the token.
        self._origin_check = TransportSecurityMiddleware(
            TransportSecuritySettings(validate_host=False, allowed_origins=allowed_origins)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = await self._get_refusal(Request(scope)) or self._manager.handle_request
        await handler(scope, receive, send)

    async def _get_refusal(self, request: Request) -> Response | None:
        if origin_refusal := await self._origin_check.validate_request(request):
            return origin_refusal
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_bearer = scheme.lower() == "bearer"
        if not (is_bearer and hmac.compare_digest(token.strip().encode(), self._token)):
            challenge = 'Bearer error="invalid_token"' if is_bearer else "Bearer"
            message = f"send the server's {TOKEN_VARIABLE} as Authorization: Bearer TOKEN"
            return PlainTextResponse(message, 401, {"WWW-Authenticate": challenge})
        if request.scope["path"].rstrip("/") != ENDPOINT_PATH:
            return PlainTextResponse(f"the MCP endpoint is {ENDPOINT_PATH}", 404)
        return None


async def serve_http(
    adapter: Adapter, listener: socket.socket, token: str, origins: Sequence[str]
) -> None:
    """Serve MCP clients on `listener` until SIGINT or SIGTERM.

    `origins` are the values of the Origin header to accept, in addition to loopback origins.
    """
    manager = StreamableHTTPSessionManager(
        create_server(adapter),
        json_response=True,
        stateless=True,
        max_request_body_size=MAX_REQUEST_BYTES,
        json_cancel_on_disconnect=True,
    )
    config = uvicorn.Config(
        _AuthorizingApp(manager, token, origins),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        limit_concurrency=MAX_CONNECTIONS + 1,  # it counts the request that is being admitted
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    async with adapter, manager.run():
        await uvicorn.Server(config).serve([listener])
