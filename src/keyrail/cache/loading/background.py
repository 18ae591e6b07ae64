"""Miss handling under `background=True`, where a load may outlive the call that started it.

A stale value is served immediately, and refreshed in a thread or task. On any other miss an asyncio
caller waits for a task, which continues if the caller is cancelled while the loader runs. The entry
is therefore stored even if every caller times out. If the caller is cancelled before the loader
starts, the task is cancelled too, which keeps such loads within `max_loads`.
"""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from keyrail.cache.concurrency.single_flight import InFlightLoad
from keyrail.cache.concurrency.synchronization import run_in_background, run_shielded
from keyrail.cache.loading.miss import MissHandler
from keyrail.cache.lookup import Lookup
from keyrail.errors import Overloaded


class BackgroundMissHandler(MissHandler):
    _is_abandoned = False

    async def run(self, lookups: list[Lookup]) -> None:
        if stale_lookups := [
            replace(lookup, is_done=False)
            for lookup in lookups
            if not lookup.is_done and self._serve_stale_value(lookup)
        ]:
            _RefreshHandler(self._region, self._store, self._loader_config).start(stale_lookups)
        if self._store.is_blocking or all(lookup.is_done for lookup in lookups):
            await super().run(lookups)
        else:
            await run_shielded(super().run(lookups), self._mark_abandoned)

    def _mark_abandoned(self) -> float:
        """Record that the caller was cancelled.

        Return the seconds for which its task may continue.
        """
        self._is_abandoned = True
        return self._region.policy.load_timeout if self._is_loading else 0.0

    def _set_error(self, load: InFlightLoad, error: Exception) -> None:
        super()._set_error(load, error)
        if self._is_abandoned:
            self._region.warn(
                "failed to load after its caller was cancelled: %s.", type(error).__name__
            )


class _RefreshHandler(MissHandler):
    """Refreshes stale entries. No caller waits for it, so every failure counts as transient."""

    def start(self, stale_lookups: Sequence[Lookup]) -> None:
        """Start loading `stale_lookups`.

        Keys that would exceed a limit are left to a later call.
        """
        try:
            if self._slot.try_acquire():
                self._slot.detach()
                self._join_loads(stale_lookups)
            if self._led_loads:
                run_in_background(
                    partial(self._run_loads, self._led_loads),
                    not self._store.is_blocking,
                    self._finish_loads,
                )
            else:
                self._finish_loads()
        except BaseException as error:
            self._finish_loads()
            if not isinstance(error, Overloaded):
                raise

    def _set_error(self, load: InFlightLoad, error: Exception) -> None:
        load.error, load.delays_retry = error, self._serve_stale_value(load.lookup)
        self._region.warn("could not refresh a stale value: %s.", type(error).__name__)
