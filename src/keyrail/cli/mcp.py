"""The `keyrail mcp` command."""

import asyncio
import sys
from typing import Annotated

from cyclopts import Parameter

from keyrail.cli.adapter_support import (
    DEFAULT_FLAGS,
    AdapterFlags,
    exit_on_error,
    prepare_extra_import,
)
from keyrail.errors import ConfigError

_DEFAULT_MAX_OUTPUT_BYTES = 64 * 1024  # a result has to fit in a model's context
_DEFAULT_HTTP_HOST = "127.0.0.1"


def mcp(
    *,
    http_port: int | None = None,
    http_host: str = _DEFAULT_HTTP_HOST,
    http_allow_origin: Annotated[
        tuple[str, ...], Parameter(negative=(), json_list=False, show_default=False)
    ] = (),
    flags: AdapterFlags = DEFAULT_FLAGS,
) -> None:
    """Serve the verbs as MCP tools, on stdio or over HTTP. Read-only by default.

    Examples:

    ```
    keyrail mcp --redis-url redis://localhost --redis-allow-prefix agent:
    KEYRAIL_MCP_TOKEN=... keyrail mcp --http-port 8765 --redis-allow-write-prefix agent:
    ```

    Parameters
    ----------
    http_port
        Serve streamable HTTP at /mcp on this port, instead of stdio; 0 selects a free port. Clients
        must send the value of KEYRAIL_MCP_TOKEN as a bearer token.
    http_host
        The address to listen on.
    http_allow_origin
        An Origin header to accept, such as https://app.example. Loopback origins and requests
        without the header are always accepted. May be repeated.
    """
    with exit_on_error(as_json=False):  # standard output belongs to the protocol
        if http_port is not None:
            _serve_http(flags, http_host, http_port, http_allow_origin)
            return
        if http_host != _DEFAULT_HTTP_HOST or http_allow_origin:
            raise ConfigError("--http-host and --http-allow-origin require --http-port")
        with prepare_extra_import("mcp"):
            from keyrail.adapter.mcp import serve_stdio
        asyncio.run(serve_stdio(flags.create_adapter(_DEFAULT_MAX_OUTPUT_BYTES)))


def _serve_http(flags: AdapterFlags, host: str, port: int, origins: tuple[str, ...]) -> None:
    with prepare_extra_import("mcp"):
        from keyrail.adapter import streamable_http
    token = streamable_http.read_token()
    allowed_origins = list(map(streamable_http.parse_origin, origins))
    adapter = flags.create_adapter(_DEFAULT_MAX_OUTPUT_BYTES)
    with streamable_http.open_listening_socket(host, port) as listener:
        url = streamable_http.get_endpoint_url(listener)
        print(f"keyrail: serving MCP at {url}", file=sys.stderr)
        asyncio.run(streamable_http.serve_http(adapter, listener, token, allowed_origins))
