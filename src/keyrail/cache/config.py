"""The arguments of one `Cache`."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller

from keyrail.client import AsyncClient, Client, ConnectionOptions
from keyrail.errors import ConfigError

get_current_time: Callable[[], float] = partial(methodcaller("time"), time)
"""Resolves `time.time` on each call, so that freezegun and `mock.patch` take effect."""


@dataclass(frozen=True)
class CacheConfig:
    """The validated arguments of `Cache`, which documents them. Raises ConfigError."""

    target: str | Client | AsyncClient | None = field(repr=False)
    namespace: str | None
    secret: str | bytes | None = field(repr=False)
    pickle: bool
    local: int
    timeout: float | None
    clock: Callable[[], float]
    enabled: bool
    connection_options: ConnectionOptions

    def __post_init__(self) -> None:
        if type(self.local) is not int or self.local < 0:
            actual_value = self.local if type(self.local) is int else type(self.local).__name__
            raise ConfigError(
                "local (the size of the local tier) must be a non-negative integer, "
                f"not {actual_value}"
            )
        if not isinstance(self.enabled, bool):
            raise ConfigError(f"enabled must be True or False, not {type(self.enabled).__name__}")
        if not callable(self.clock):
            raise ConfigError(f"clock must be callable, not {type(self.clock).__name__}")
        if isinstance(self.target, Client | AsyncClient) and self.connection_options:
            raise ConfigError(
                f"cannot pass {', '.join(self.connection_options)} to a Cache that borrows a "
                "client: set connection options on the client"
            )
