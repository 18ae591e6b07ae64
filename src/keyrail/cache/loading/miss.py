"""Handle the misses of one call, for one key or many, from a thread or a task.

Each missing key joins or starts an in-flight load (see `single_flight`). Then the caller:

1. Runs the loads that it leads. It acquires a bulkhead slot and the leases, calls the loader once
   for all keys, and stores the results. If another process holds the lease of a key, it polls that
   key until it has a value or the lease expires.
2. Waits for the loads that other callers in this process lead.
3. Reads the keys that still have no result again, and repeats.

A caller never waits for another load while it holds a lease, so batches cannot deadlock.

A loader runs in its caller's thread or task, and is cancelled with it. Its exception is stored in
the `Lookup` and raised outside these coroutines, which would convert a StopIteration to a
RuntimeError.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from keyrail.cache.concurrency.bulkhead import LoadSlot, make_wait_timeout_error
from keyrail.cache.concurrency.exceptions import copy_exception, snapshot_exception
from keyrail.cache.concurrency.single_flight import InFlightLoad
from keyrail.cache.concurrency.synchronization import (
    CrossThreadEvent,
    next_sequence_number,
    run_in_background,
)
from keyrail.cache.envelope import VALUE
from keyrail.cache.loading.leases import LeaseManager
from keyrail.cache.loading.loader import LoaderConfig, validate_loader_result
from keyrail.cache.loading.result_tags import ResultTagLeaseManager
from keyrail.cache.lookup import Lookup
from keyrail.cache.outcomes import Status
from keyrail.cache.region_state import RegionState
from keyrail.cache.storage.store import CacheStore
from keyrail.errors import DeadlineExceeded, Overloaded

_TRANSIENT_ERRORS: tuple[type[Exception], ...] = (ConnectionError, TimeoutError)
_INITIAL_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.05


class MissHandler:
    """Resolves the lookups of one call. An instance is used once."""

    def __init__(self, region: RegionState, store: CacheStore, loader_config: LoaderConfig) -> None:
        self._region = region
        self._store = store
        self._loader_config = loader_config
        self._single_flight = region.single_flight
        # Resolve it now, so that an invalid return annotation raises before any load.
        self._serializer = region.serializer
        self._slot = LoadSlot(region.bulkhead, store.is_blocking)
        manager_class = ResultTagLeaseManager if region.has_result_tags else LeaseManager
        self._lease_manager = manager_class(region, store, loader_config.lifetime)
        self._deadline = monotonic() + region.policy.load_timeout
        self._led_loads: list[InFlightLoad] = []
        self._is_loading = False

    async def run(self, lookups: list[Lookup]) -> None:
        """Set a value or an error in each of `lookups`. Raises Overloaded or DeadlineExceeded.

        A lookup that only assumes a miss never waits, and may be left without a result.
        """
        try:
            while lookups := [lookup for lookup in lookups if not lookup.is_done]:
                joined_loads = self._join_loads(lookups)
                await self._run_loads(self._led_loads)
                self._finish_loads()
                if lookups[0].is_assumed_miss or (len(lookups) == 1 and lookups[0].is_done):
                    return
                await self._wait_for_loads(joined_loads, lookups)
        except BaseException as error:
            # Also completes a cleanup that a signal handler interrupted.
            self._finish_loads()
            if isinstance(error, Overloaded | DeadlineExceeded):
                self._region.counters.rejected += sum(not lookup.is_done for lookup in lookups)
            raise

    def _join_loads(self, lookups: Sequence[Lookup]) -> list[tuple[Lookup, InFlightLoad]]:
        """Register loads for `lookups`, and return the existing loads that they must wait for."""
        is_held = self._lease_manager.is_held_by_other_process
        lookups = [
            lookup
            for lookup in lookups
            if not (lookup.lease_id and is_held(lookup) and self._serve_stale_value(lookup))
        ]
        joined_loads = self._single_flight.join(lookups, self._slot, self._led_loads)
        return joined_loads and [
            pair for pair in joined_loads if not self._serve_stale_value(pair[0])
        ]

    def _finish_loads(self) -> None:
        self._slot.release()
        self._single_flight.finish(self._led_loads)
        self._led_loads = []

    async def _run_loads(self, loads: list[InFlightLoad]) -> None:
        """Acquire leases for `loads`, call the loader and store the results.

        It calls `_call_loader` directly to keep the stack shallow, because a loader may recurse
        deeply.
        """
        try:
            while loads and (ready_loads := await self._wait_for_leases(loads)):
                await self._call_loader(ready_loads)
                self._slot.release()
                await self._lease_manager.commit_or_release(ready_loads)
                self._record_writes(ready_loads)
                if len(ready_loads) == len(loads):
                    return
                self._single_flight.finish(ready_loads)
                loads = [load for load in loads if not load.is_finished]
        except GeneratorExit:
            raise
        except BaseException:
            try:
                # If the caller was cancelled while it waited for the server, do not wait again.
                if self._is_loading:
                    self._record_cancellation(loads)
                    await self._lease_manager.commit_or_release(loads)
            finally:
                if any(load.lease_entry for load in loads):
                    release_leases = partial(self._lease_manager.commit_or_release, loads)
                    run_in_background(release_leases, not self._store.is_blocking)
            raise

    async def _wait_for_leases(self, loads: list[InFlightLoad]) -> list[InFlightLoad]:
        """Wait until some of `loads` may call the loader, and return them.

        Return [] if all of `loads` finish without a loader call.
        """
        if loads[0].lookup.is_assumed_miss:
            has_slot = self._slot.try_acquire()
            if not (has_slot and await self._lease_manager.acquire_without_read(loads[0])):
                return []
            self._region.counters.misses += 1
            return loads
        delay, is_held = _INITIAL_POLL_SECONDS, self._lease_manager.is_held_by_other_process
        while loads:
            if unleased_loads := [
                load for load in loads if not (load.lookup.lease_id and is_held(load.lookup))
            ]:
                admitted_loads = await self._acquire_slot(unleased_loads)
                if ready_loads := await self._lease_manager.acquire_leases(admitted_loads):
                    return ready_loads
                self._slot.release()
            if loads := self._filter_pending_loads(loads):
                await self._poll_entries(loads, delay)
                loads = self._filter_pending_loads(loads)
                delay = min(1.5 * delay, _MAX_POLL_SECONDS)
        return []

    async def _poll_entries(self, loads: list[InFlightLoad], delay: float) -> None:
        self._check_deadline()
        _extend_deadlines(loads, delay)
        await self._store.client.runtime.sleep(delay)
        lookups = [load.lookup for load in loads]
        read_sequence = await self._region.reread_entries(self._store, lookups)
        for load in loads:
            if load.lookup.is_done and (entry := load.lookup.entry):
                load.start_sequence = read_sequence
                load.payload = entry.payload if entry.entry_type == VALUE else b""

    def _filter_pending_loads(self, loads: list[InFlightLoad]) -> list[InFlightLoad]:
        """Finish those of `loads` that are resolved or were taken over, and return the others."""
        active_loads = self._single_flight.active_loads
        ended_loads = [
            load
            for load in loads
            if self._serve_stale_value(load.lookup) or active_loads.get(load.name) is not load
        ]
        self._single_flight.finish(ended_loads)
        return [load for load in loads if not load.is_finished]

    async def _acquire_slot(self, loads: list[InFlightLoad]) -> list[InFlightLoad]:
        """Acquire a bulkhead slot for `loads`. If none is free, serve any stale values."""
        if not self._slot.try_acquire():
            if not (loads := [load for load in loads if not self._serve_stale_value(load.lookup)]):
                return loads
            _extend_deadlines(loads, self._region.policy.queue_timeout)
            await self._slot.acquire(self._store.client.runtime)
        if not self._store.is_blocking and loads[0].lookup.tokens is None:
            # During an outage, yield so that ready tasks can join this load.
            await self._store.client.runtime.sleep(0)
        return loads

    async def _call_loader(self, loads: list[InFlightLoad]) -> None:
        loader_config = self._loader_config
        start_sequence = next_sequence_number()
        now = monotonic()
        for load in loads:
            load.start_sequence, load.deadline = start_sequence, now + load.lease_timeout
        keys = [load.lookup.key for load in loads] if loader_config.is_batch else None
        self._region.counters.loads += 1
        self._is_loading = True
        try:
            with self._slot:
                loader = loader_config.loader
                result = loader() if keys is None else loader(list(keys))
                if not self._store.is_blocking and inspect.isawaitable(result):
                    result = await result
            validate_loader_result(result, keys)
        except Exception as error:
            self._region.counters.load_failures += 1
            for load in loads:
                self._set_error(load, error)
        else:
            self._set_results(loads, [result] if keys is None else list(map(result.get, keys)))
        self._is_loading = False

    def _set_results(self, loads: list[InFlightLoad], values: list[Any]) -> None:
        if monotonic() > loads[0].deadline:
            self._region.warn(
                "had a load that exceeded its lease. Set lease= above the maximum load time."
            )
        lifetime = self._loader_config.lifetime
        for load, value in zip(loads, values, strict=True):
            lookup = load.lookup
            try:
                if lifetime.get_ttl is not None:
                    load.lifetime = lifetime.resolve_for_value(value)
                load.payload, lookup.value = self._region.serialize_value(lookup.entry_keys, value)
                lookup.is_done = True
            except Exception as error:
                self._set_error(load, error)

    def _set_error(self, load: InFlightLoad, error: Exception) -> None:
        lookup, load.error = load.lookup, snapshot_exception(error)
        transient_errors = _TRANSIENT_ERRORS + self._region.policy.transient
        load.delays_retry = isinstance(error, transient_errors) and self._serve_stale_value(lookup)
        if load.delays_retry:
            self._region.warn("could not refresh a stale value: %s.", type(error).__name__)
        else:
            lookup.is_done, lookup.error = True, error

    def _record_cancellation(self, loads: list[InFlightLoad]) -> None:
        should_suggest_background = not (self._store.is_blocking or self._region.policy.background)
        if should_suggest_background and self._single_flight.record_cancellation(loads):
            self._region.warn(
                "has a key that is never cached, because its loads are repeatedly cancelled with "
                "their callers. To let them outlive their callers, pass background=True."
            )

    def _record_writes(self, loads: list[InFlightLoad]) -> None:
        for load in loads:
            if load.lookup.write is not None and load.error is None:
                self._region.count_write(load.lookup.write)
        if self._single_flight.cancelled_names:
            self._single_flight.cancelled_names.difference_update([load.name for load in loads])

    async def _wait_for_loads(
        self, joined_loads: list[tuple[Lookup, InFlightLoad]], lookups: list[Lookup]
    ) -> None:
        for lookup, load in joined_loads:
            await self._wait_for_load(lookup, load)
        if lookups := [lookup for lookup in lookups if not lookup.is_done]:
            self._check_deadline()
            await self._region.reread_entries(self._store, lookups)

    async def _wait_for_load(self, lookup: Lookup, load: InFlightLoad) -> None:
        policy = self._region.policy
        if len(load.waiters) >= policy.max_waiters:
            raise Overloaded(
                f"the number of waiters for one key exceeds max_waiters ({policy.max_waiters})"
            )
        while not load.is_finished and monotonic() < load.deadline:
            self._check_deadline()
            waiter = CrossThreadEvent(self._store.client.runtime)
            load.waiters.add(waiter)
            wake_time = min(self._deadline, load.deadline, self._slot.get_recheck_time())
            try:
                if not load.is_finished:
                    await waiter.wait(min(wake_time, monotonic() + policy.lease))
            finally:
                load.waiters.discard(waiter)
            if not (load.is_finished or load.is_safe_to_wait_for(self._slot)):
                return
        if load.error is not None:
            lookup.is_done, lookup.error = True, copy_exception(load.error)
        elif load.payload is not None and self._can_share(load, lookup):
            lookup.value = self._serializer.load(load.payload, load.name) if load.payload else None
            lookup.is_done = True
            self._region.counters.shared += 1

    def _can_share(self, load: InFlightLoad, lookup: Lookup) -> bool:
        """Return whether the result of `load` is recent enough for `lookup`."""
        has_started_later = load.start_sequence > lookup.start_sequence
        if lookup.is_refresh:  # any other load may have ended by reading a stored value
            return has_started_later and load.lookup.is_refresh
        # The invalidation of a result tag leaves the lease in place.
        return has_started_later if self._region.has_result_tags else load.is_current_for(lookup)

    def _serve_stale_value(self, lookup: Lookup) -> bool:
        """Resolve `lookup` with its stale value if that is unexpired. Return whether it is done."""
        entry = lookup.entry if lookup.entry_status is Status.STALE and not lookup.is_done else None
        if entry and not lookup.is_refresh and self._region.clock() < entry.hard_expiry:
            lookup.is_done, lookup.status = True, Status.STALE
        return lookup.is_done

    def _check_deadline(self) -> None:
        if monotonic() >= self._deadline:
            raise make_wait_timeout_error(
                f"load_timeout ({self._region.policy.load_timeout:g} s) elapsed while waiting "
                "for another caller's load"
            )


def _extend_deadlines(loads: Sequence[InFlightLoad], extra_seconds: float) -> None:
    """Add `extra_seconds` to the deadlines after which waiters take over `loads`."""
    start_time = monotonic() + extra_seconds
    for load in loads:
        load.deadline = start_time + load.lease_timeout
