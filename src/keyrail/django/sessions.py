"""Django's cache-only sessions, for which the cache holds the only copy.

Other keys degrade in an outage: a read misses, and a failed `set` removes the previous value.
Either would log the user out. So a session's calls get a longer timeout, always go to the server,
and fail the request while leaving the stored session unchanged.
"""

from collections.abc import Iterator, MutableMapping
from importlib import import_module
from typing import Any, NoReturn

from django.apps import apps
from django.conf import settings
from django.contrib.sessions.backends.cache import SessionStore

from keyrail.cache.key_value import (
    KeyValueRegion,
    StrictKeyValueRegion,
    copy_exception,
    snapshot_exception,
)
from keyrail.errors import Error, PolicyError

MIN_TIMEOUT_SECONDS = 2.0

_CACHED_DB_PREFIX = "django.contrib.sessions.cached_db"


class SessionKeyMatcher:
    """Recognizes the keys of sessions that are stored nowhere else."""

    def __init__(self) -> None:
        self._prefixes: tuple[str, ...] = ()

    def matches(self, key: object) -> bool:
        # The default prefix is also the start of cached_db's, whose sessions are in the database.
        return (
            type(key) is str
            and key.startswith(self._prefixes or self._load_prefixes())
            and not key.startswith(_CACHED_DB_PREFIX)
        )

    def _load_prefixes(self) -> tuple[str, ...]:
        default_prefixes = (SessionStore.cache_key_prefix,)
        if not apps.ready:  # a custom engine may import models
            self._prefixes = (
                default_prefixes if settings.SESSION_ENGINE.startswith("django.") else ()
            )
            return default_prefixes
        store_class = import_module(settings.SESSION_ENGINE).SessionStore
        is_cache_only = issubclass(store_class, SessionStore)
        self._prefixes = (
            (*default_prefixes, store_class.cache_key_prefix) if is_cache_only else default_prefixes
        )
        return self._prefixes


class UnavailableSession(MutableMapping[str, Any]):
    """The data of a session that could not be read. Every use of it raises the read's error.

    `get` cannot raise the error itself: Django would catch it, and delete the session's cookie.
    """

    def __init__(self, error: Error) -> None:
        self._error = snapshot_exception(error)

    def raise_error(self, *_: object) -> NoReturn:
        raise copy_exception(self._error)

    __getitem__ = __setitem__ = __delitem__ = __reduce_ex__ = raise_error

    def __iter__(self) -> Iterator[str]:
        self.raise_error()

    def __len__(self) -> int:
        self.raise_error()


def create_session_view(region: KeyValueRegion) -> StrictKeyValueRegion:
    return region.create_strict_view(MIN_TIMEOUT_SECONDS, _make_size_error)


async def get_session(
    view: StrictKeyValueRegion, asynchronous: bool, key: str, default: Any
) -> Any:
    """Return the session data of `key` in `view`, or `default` if there is none.

    Return an `UnavailableSession` if the read fails.
    """
    try:
        return await view.get_or_raise(asynchronous, key, default)
    except Error as error:
        return UnavailableSession(error)


def _make_size_error(size: int, limit: int) -> PolicyError:
    # If `add` returned False instead, Django would assume a key collision and retry 10,000 times.
    return PolicyError(
        f"the session ({size:,} bytes) exceeds Policy.max_value_bytes ({limit:,}). Store less "
        'in it, or set OPTIONS["policy"] to a keyrail.Policy with a larger max_value_bytes'
    )
