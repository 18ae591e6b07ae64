"""Verify that a cache is stored in the schema whose gateway applies the outbox.

Otherwise its invalidations would succeed on the wrong server, and it would keep its stale entries.
The outbox must also work while no gateway runs, so a server that does not answer passes the check.
"""

from contextlib import suppress
from math import inf
from time import monotonic
from weakref import WeakKeyDictionary

from keyrail.cache.core import DEFAULT_TIMEOUT_SECONDS, CacheCore
from keyrail.client import TransportError
from keyrail.errors import ConfigError

_RETRY_SECONDS = 30.0

_next_check_times: WeakKeyDictionary[CacheCore, dict[str, float]] = WeakKeyDictionary()
"""For each cache, the time of the next check by schema. It is infinite after a match."""


async def require_cache_in_schema(cache: CacheCore, schema: str, is_async: bool) -> None:
    """Raise ConfigError if the server of `cache` reports that it is not a gateway of `schema`."""
    check_times = _next_check_times.setdefault(cache, {})
    if monotonic() < check_times.get(schema, -inf):
        return
    fields = await _query_info(cache, is_async)
    if fields and fields.get("keyrail_schema") != schema:
        raise ConfigError(
            f"the outbox cannot invalidate this cache, whose server is not a gateway of the schema "
            f"{schema}: give the cache that gateway's URL, or invalidate it after the commit"
        )
    check_times[schema] = inf if fields else monotonic() + _RETRY_SECONDS


async def _query_info(cache: CacheCore, is_async: bool) -> dict[str, str]:
    """Return the fields of the server's INFO, or no fields if it is unavailable or refuses."""
    router = cache.get_store(is_async).client.router
    deadline = router.get_deadline(0.0 if cache.is_embedded else DEFAULT_TIMEOUT_SECONDS)
    with suppress(TransportError):
        for node in await router.get_primaries(deadline):
            return await node.query_info(deadline)
    return {}
