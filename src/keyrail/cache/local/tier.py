"""The local tier: in-process copies of entries and tokens, valid while the server tracks them.

The copies are the stored bytes, so each hit decodes its own value and is validated by the same
rules as a reply from the server. A read reserves its key names before it is sent. An invalidation
message cancels the reservation, so a reply that is older than that message is never stored.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence
from time import monotonic

from keyrail.cache.concurrency.synchronization import reset_after_fork
from keyrail.cache.keys.builder import EntryKeys, RawValues
from keyrail.cache.local.tracking import InvalidationListener
from keyrail.client import ClientCore

_TOKENS_PER_ENTRY = 4
_EXTRA_TOKEN_CAPACITY = 256

Reservation = dict[str, object]

_tiers: "set[weakref.ref[LocalTier]]" = set()


def evict_from_all_tiers(client_prefix: str, names: Collection[str]) -> None:
    """Evict `names`, which are relative to `client_prefix`, from every tier in this process.

    Two caches may reach one server by different URLs, so servers are not compared.
    """
    for reference in list(_tiers) if _tiers else ():
        if (tier := reference()) is not None:
            tier.evict((client_prefix + name).removeprefix(tier.client_prefix) for name in names)


class LocalTier:
    """An LRU cache of up to `size` entries whose key names start with `root_prefix`."""

    def __init__(self, size: int, core: ClientCore, root_prefix: str) -> None:
        self._max_entries = size
        self._core = core
        self._root_prefix = root_prefix
        self._closed = False
        self.client_prefix = core.guard.scope.prefix
        self.reset()
        _tiers.add(weakref.ref(self, _tiers.discard))
        reset_after_fork.add(self)

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._tokens: OrderedDict[str, bytes] = OrderedDict()
        self._reservations: Reservation = {}
        self._listener: InvalidationListener | None = None
        self.trusted_until = 0.0
        """The monotonic time at which the copies become unusable without another heartbeat."""

    def read(self, entry_keys: EntryKeys) -> RawValues | None:
        if monotonic() >= self.trusted_until:
            return None
        try:
            self._entries.move_to_end(entry_keys.name)
            return [self._entries[entry_keys.name], *map(self._tokens.get, entry_keys.tokens)]
        except KeyError:
            return None

    def reserve(self, batch: Sequence[EntryKeys]) -> Reservation:
        """Reserve the keys of `batch` before they are read. Always call `store_replies` after."""
        with self._lock:
            # A listener stops when a borrowed client is closed, and that client can be reopened.
            has_listener = self._listener is not None and not self._listener.is_stopped
            if not (has_listener or self._closed or self._core.router.closed):
                self._listener = InvalidationListener(
                    self._core, self._root_prefix, weakref.ref(self)
                )
            if monotonic() >= self.trusted_until:
                return {}
            marker, reserve = object(), self._reservations.setdefault
            return {
                name: reserve(name, marker)
                for entry_keys in batch
                for name in (entry_keys.name, *entry_keys.tokens)
            }

    def store_replies(
        self, reservation: Reservation, replies: Iterable[tuple[EntryKeys, RawValues | None]]
    ) -> None:
        """Store the `replies` whose keys are still reserved, and release `reservation`."""
        with self._lock:
            unchanged_names = {
                name
                for name, marker in reservation.items()
                if self._reservations.get(name) is marker
            }
            for name in unchanged_names:
                del self._reservations[name]
            for entry_keys, raw_values in replies:
                names = (entry_keys.name, *entry_keys.tokens)
                for name, raw_value in zip(names, raw_values or (), strict=False):
                    if raw_value is not None and name in unchanged_names:
                        (self._entries if name is entry_keys.name else self._tokens)[name] = (
                            raw_value
                        )
            while len(self._entries) > self._max_entries:
                self._entries.popitem(last=False)
            while len(self._tokens) > self._max_entries * _TOKENS_PER_ENTRY + _EXTRA_TOKEN_CAPACITY:
                self._tokens.popitem(last=False)

    def is_tracking(self, node_name: str) -> bool:
        """Return whether `node_name` sends invalidations.

        A node that is importing its first slot does not, because it is not yet listed as a primary.
        """
        return self._listener is not None and node_name in self._listener.node_names

    def evict(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                self._entries.pop(name, None)
                self._tokens.pop(name, None)
                self._reservations.pop(name, None)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._tokens.clear()
            self._reservations.clear()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._listener is not None:
            self._listener.stop()
