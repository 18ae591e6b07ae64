"""The state that all regions of one cache share: options, clients and stores."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from time import monotonic
from typing import cast
from weakref import WeakSet

from keyrail.cache.concurrency.synchronization import next_sequence_number
from keyrail.cache.config import CacheConfig
from keyrail.cache.keys.builder import KeyBuilder
from keyrail.cache.local.tier import LocalTier
from keyrail.cache.storage.admission import AdmissionQueue
from keyrail.cache.storage.breaker import CircuitBreakers
from keyrail.cache.storage.pending_invalidations import (
    ANY_REVISION,
    InvalidationRetryQueue,
    InvalidationTask,
    PendingInvalidation,
    is_retryable,
)
from keyrail.cache.storage.restarts import RestartDetector
from keyrail.cache.storage.result_tags import ResultTagStore
from keyrail.cache.storage.sender import CallSender
from keyrail.cache.storage.store import CacheStore
from keyrail.cache.storage.verification import ReadVerifier
from keyrail.client import (
    AsyncClient,
    Client,
    ClientOptions,
    CorePair,
    build_namespace_prefix,
    create_core,
    get_core,
    require_seconds,
)

DEFAULT_TIMEOUT_SECONDS = 0.5
_EMBEDDED_TIMEOUT_SECONDS = 30.0  # it cannot be down, but its first use imports the engine

live_cores: WeakSet[CacheCore] = WeakSet()
"""The core of every cache in this process, for the pytest plugin."""


class CacheCore:
    """Owns the blocking and the asyncio client, and creates a `CacheStore` for each on demand."""

    def __init__(self, config: CacheConfig) -> None:
        target, timeout = config.target, config.timeout
        is_borrowed = isinstance(target, Client | AsyncClient)
        if isinstance(target, Client | AsyncClient):
            client = get_core(target)
        else:
            # A disabled cache never connects, so it needs no URL.
            url = target if config.enabled else "memory://"
            client = create_core(
                url, cast(ClientOptions, config.connection_options), asynchronous=False
            )
        settings, policy = client.router.settings, client.guard.policy
        self.is_embedded = settings.target.addresses[0].scheme == "memory"
        if timeout is None:
            timeout = _EMBEDDED_TIMEOUT_SECONDS if self.is_embedded else DEFAULT_TIMEOUT_SECONDS
        # The first task could otherwise import these while another thread forks.
        if "asyncio" in sys.modules:
            client.preload_async_modules()
            import_module("keyrail.cache.storage.coalescing")
        self.enabled = config.enabled
        self.is_signed = config.pickle
        self.clock = config.clock
        self.local_size = config.local
        self.max_entry_bytes = min(policy.max_value_bytes, policy.max_reply_bytes)
        self.key_builder = KeyBuilder(build_namespace_prefix(config.namespace), config.secret)
        self.retry_queue = InvalidationRetryQueue()
        self.restarts = RestartDetector()
        self._clients = CorePair(client, is_borrowed=is_borrowed, owner_name="cache")
        self._timeout = require_seconds("timeout", timeout)
        self._admission_queue = AdmissionQueue(settings.limits)
        self._local: LocalTier | None
        self._reset_stores()
        live_cores.add(self)

    @cached_property
    def blocking_store(self) -> CacheStore:
        return self.get_store(False)

    @cached_property
    def async_store(self) -> CacheStore:
        return self.get_store(True)

    def get_store(self, asynchronous: bool, min_timeout: float = 0.0) -> CacheStore:
        """Return the asyncio or the blocking store, with a timeout of at least `min_timeout`."""
        if (store := self._stores.get((asynchronous, min_timeout))) is None:
            sender = self._create_sender(asynchronous, min_timeout)
            store = CacheStore(sender, self._local, self.retry_queue.pending)
            store = self._stores.setdefault((asynchronous, min_timeout), store)
        return store

    def get_result_tag_store(self, asynchronous: bool) -> CacheStore:
        """Return the asyncio or the blocking store for regions that have result tags."""
        if (store := self._stores.get((asynchronous, None))) is None:
            sender = self._create_sender(asynchronous, 0.0)
            store = ResultTagStore(sender, self.retry_queue.pending, self.key_builder)
            store = self._stores.setdefault((asynchronous, None), store)
        return store

    def defer_invalidation(self, name: str, invalidation: PendingInvalidation) -> bool:
        """Queue `invalidation` of the key `name` for a retry. Return False if it is not queued."""
        if self._clients.closed:
            return False
        return self.retry_queue.add(self.blocking_store, name, invalidation)

    def defer_task(self, name: str, task: InvalidationTask, start_sequence: int) -> bool:
        """Queue `task` under `name` for a background retry. Return False if it is not queued."""
        invalidation = PendingInvalidation(start_sequence, ANY_REVISION, None, task)
        return self.defer_invalidation(name, invalidation)

    @contextmanager
    def defer_on_failure(self, name: str, task: InvalidationTask) -> Iterator[None]:
        """Queue `task` under `name` if the block fails or is cancelled."""
        start_sequence = next_sequence_number()
        try:
            yield
        except BaseException as error:
            if is_retryable(error):
                self.defer_task(name, task, start_sequence)
            raise

    def reopen(self) -> None:
        if self._clients.closed:
            self._clients.reopen()
            self._reset_stores()

    async def close(self, asynchronous: bool) -> None:
        """Wait briefly for pending invalidations, then close the owned clients.

        `asynchronous` is the caller's mode. Calls in that mode get a short time to finish. The
        other client is aborted, because the caller cannot wait for it.
        """
        if self.retry_queue.pending and not self._clients.closed:
            await self.retry_queue.drain(self._clients.get(asynchronous).runtime, monotonic())
        self._clients.closed = True  # so that no other thread creates a store from here on
        self._stores.clear()
        self.retry_queue.reset()
        for attribute_name in ("blocking_store", "async_store"):
            vars(self).pop(attribute_name, None)
        if self._local is not None:
            self._local.close()
        await self._clients.close(asynchronous)

    def reset_local_state(self) -> None:
        """Discard what this process has learned from the server, after the server was emptied."""
        self.retry_queue.pending.clear()
        self.close_breakers()
        self.clear_local_tier()

    def close_breakers(self) -> None:
        self._breakers.failing_nodes.clear()

    def clear_local_tier(self) -> None:
        if self._local is not None:
            self._local.clear()

    def _create_sender(self, asynchronous: bool, min_timeout: float) -> CallSender:
        verifier = ReadVerifier(self._clients.get(asynchronous), self.restarts)
        timeout = max(self._timeout, min_timeout)
        return CallSender(verifier, timeout, self._breakers, self._admission_queue)

    def _reset_stores(self) -> None:
        self._stores: dict[tuple[bool, float | None], CacheStore] = {}
        self._breakers = CircuitBreakers(self._timeout)
        local_size, root_prefix = self.local_size, self.key_builder.root_prefix
        self._local = (
            LocalTier(local_size, self._clients.get(False), root_prefix) if local_size else None
        )
