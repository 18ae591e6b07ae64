"""Query which optional features a client's servers have."""

from collections.abc import Generator
from typing import Any

import msgspec

from keyrail.catalog.capabilities import CAPABILITIES
from keyrail.client.core import ClientCore
from keyrail.transport import TransportError, probe_capabilities


class Capabilities(msgspec.Struct, frozen=True):
    """The optional features of a deployment. Test for one with `"FUNCTIONS" in db.capabilities`.

    Testing for an unknown name raises ValueError.

    Attributes:
        server: "redis" or "valkey".
        version: The server's version. In a Cluster, the oldest primary's.
        available: The capabilities that every primary supports in full.
        probed: False if the account may not run COMMAND INFO. `available` is then empty.
        proxy: Whether the client is connected to a proxy, such as Envoy.
    """

    server: str
    version: str
    available: frozenset[str]
    probed: bool
    proxy: bool = False

    def __contains__(self, name: str) -> bool:
        if name not in CAPABILITIES:
            raise ValueError(
                f"unknown capability {name!r}; valid capabilities are {', '.join(CAPABILITIES)}"
            )
        return name in self.available


class CapabilitiesRequest:
    """An awaitable for the `capabilities` property of an asyncio client.

    Unlike a coroutine, it emits no warning if it is never awaited, as when a debugger reads it.
    """

    def __init__(self, core: ClientCore) -> None:
        self._core = core

    def __await__(self) -> Generator[Any, None, Capabilities]:
        return get_capabilities(self._core).__await__()


async def get_capabilities(core: ClientCore) -> Capabilities:
    """Return the capabilities that all primaries have, probing those not yet probed."""
    deadline = core.router.get_deadline()
    nodes = await core.get_primaries("COMMAND INFO")
    try:
        summary = await probe_capabilities(nodes, deadline)
    except TransportError as error:
        raise error.value.to_exception("COMMAND INFO", core.router.name) from None
    return Capabilities(**summary._asdict())
