"""The client process. `python -m soak.client_process URL` runs until its stdin is closed.

Threads, tasks and forked children share one blocking client, one asyncio client and the same
caches. At random times, tasks are cancelled and a signal handler raises in the main thread. The
supervisor treats any output on stderr as a finding.
"""

import asyncio
import contextlib
import faulthandler
import gc
import logging
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator

import keyrail
from harness.calling import Interrupted
from keyrail.transport.runtime import run_sync
from soak import resources
from soak.records import Event, Finding, ResourceSample, Write, emit_record
from soak.traffic import MAX_REPLY_BYTES, STEPS, CacheProbe, Step, StepContext

CLIENT_TIMEOUT_SECONDS = 0.3
HANG_TIMEOUT_SECONDS = 30
THREAD_COUNT, TASK_COUNT = 3, 6
MEAN_DELAY_SECONDS = 0.03
FORK_INTERVAL_SECONDS = 2.0


class ClientProcess:
    def __init__(self, url: str) -> None:
        policy = keyrail.Policy(max_reply_bytes=MAX_REPLY_BYTES)
        # Small pools make a leaked connection visible.
        limits = keyrail.Limits(regular=3, blocking=2, transaction=2, pubsub=2, max_in_flight=4)
        options = {"timeout": CLIENT_TIMEOUT_SECONDS, "policy": policy, "limits": limits}
        self.db = keyrail.connect(url, **options)
        self.adb = keyrail.connect_async(url, **options)
        self.caches = [
            keyrail.Cache(url, namespace="shared", timeout=CLIENT_TIMEOUT_SECONDS) for _ in range(2)
        ]
        self.shared_probe = CacheProbe("shared", *self.caches)
        # Another process's local tier may lag, so forked children do not use this cache.
        self.caches.append(
            keyrail.Cache(url, namespace="local", timeout=CLIENT_TIMEOUT_SECONDS, local=16)
        )
        self.cache_probes = [self.shared_probe, CacheProbe("local", self.caches[-1])]
        self.stopping = threading.Event()
        self._is_interrupt_armed = False

    def run(self) -> None:
        thread_targets = [self._run_thread] * THREAD_COUNT + [
            self._run_fork_loop,
            lambda: asyncio.run(self._run_event_loop()),
        ]
        threads = [
            threading.Thread(target=thread_target)
            for thread_target in [*thread_targets, self._wait_for_stdin_eof]
        ]
        for thread in threads:
            thread.start()
        signal.signal(signal.SIGALRM, self._raise_interrupt)
        while not self.stopping.wait(_pick_step_delay()):
            with self._record_step(self.db) as (step, context):
                self._run_interruptible_step(step, context)
        for thread in threads:
            thread.join()
        self._close()

    @contextlib.contextmanager
    def _record_step(self, db: object) -> Iterator[tuple[Step, StepContext]]:
        context, started_at = StepContext(db, random.choice(self.cache_probes)), time.monotonic()
        try:
            yield random.choices(list(STEPS), list(STEPS.values()))[0], context
        except keyrail.Error as error:
            emit_record(Event(f"other calls: {error.code}, {error.outcome}"))
            if isinstance(error, keyrail.DecodeError):
                emit_record(Finding("another caller's reply", str(error)))
        finally:
            ended_at = time.monotonic()
            if outcomes := context.outcomes:
                emit_record(
                    Write(
                        list(outcomes),
                        list(outcomes.values()),
                        context.is_atomic,
                        started_at,
                        ended_at,
                    )
                )
            for delivery in context.deliveries:
                emit_record(delivery)
            if ended_at - started_at > HANG_TIMEOUT_SECONDS:
                emit_record(Finding("hang", f"a step took {ended_at - started_at:.0f} s"))

    def _run_interruptible_step(self, step: Step, context: StepContext) -> None:
        coroutine = step(context)
        try:
            self._is_interrupt_armed = True
            signal.setitimer(signal.ITIMER_REAL, _pick_interrupt_delay())
            run_sync(coroutine)
            self._is_interrupt_armed = False
        except Interrupted:
            emit_record(Event("interrupts"))
        finally:
            self._is_interrupt_armed = False
            coroutine.close()

    def _raise_interrupt(self, *_: object) -> None:
        if self._is_interrupt_armed:
            self._is_interrupt_armed = False
            raise Interrupted

    def _run_thread(self) -> None:
        while not self.stopping.wait(_pick_step_delay()):
            self._run_sync_step()

    def _run_sync_step(self) -> None:
        with self._record_step(self.db) as (step, context):
            run_sync(step(context))

    async def _run_event_loop(self) -> None:
        async with self.adb, asyncio.TaskGroup() as group:
            for _ in range(TASK_COUNT):
                group.create_task(self._run_task())
            while not self.stopping.is_set():
                counts = {"tasks": len(asyncio.all_tasks()), "blocks": sys.getallocatedblocks()}
                emit_record(ResourceSample(resources.read_usage(os.getpid()) | counts))
                await asyncio.sleep(0.5)

    async def _run_task(self) -> None:
        while not self.stopping.is_set():
            await asyncio.sleep(_pick_step_delay())
            await self._run_async_step(_pick_interrupt_delay() if random.random() < 0.15 else None)

    async def _run_async_step(self, cancel_after: float | None = None) -> None:
        with self._record_step(self.adb) as (step, context):
            try:
                async with asyncio.timeout(cancel_after) as scope:
                    await step(context)
            except TimeoutError:
                if not scope.expired():
                    raise
                emit_record(Event("cancellations"))

    def _run_fork_loop(self) -> None:
        while True:
            if not (child_pid := os.fork()):
                self._run_child()
            if status := os.waitpid(child_pid, 0)[1]:
                emit_record(Finding("a forked child failed", f"wait status {status}"))
            emit_record(Event("forks"))
            if self.stopping.wait(FORK_INTERVAL_SECONDS):
                return

    def _run_child(self) -> None:
        try:
            threading.Timer(HANG_TIMEOUT_SECONDS, _exit_with_stack_dump).start()
            self.cache_probes = [self.shared_probe]
            for _ in range(3):
                self._run_sync_step()
                asyncio.run(self._run_async_step())
            self._close()  # must not close the parent's connections
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)

    def _wait_for_stdin_eof(self) -> None:
        os.read(0, 1)
        self.stopping.set()
        watchdog = threading.Timer(HANG_TIMEOUT_SECONDS, _exit_with_stack_dump)
        watchdog.daemon, watchdog.name = True, "watchdog"
        watchdog.start()

    def _close(self) -> None:
        for resource in [self.db, *self.caches]:
            resource.close()


def _pick_step_delay() -> float:
    return random.expovariate(1 / MEAN_DELAY_SECONDS)


def _pick_interrupt_delay() -> float:
    """Return a log-uniform delay from 20 µs to 20 ms, so that every phase of a call is hit."""
    return 2e-5 * 1000 ** random.random()


def _exit_with_stack_dump() -> None:
    print("hang: these threads did not exit", file=sys.stderr, flush=True)
    faulthandler.dump_traceback()
    os._exit(1)


def _handle_unraisable(details: "sys.UnraisableHookArgs") -> None:
    if details.exc_type is not Interrupted:  # Python discards one raised in a finalizer
        sys.__unraisablehook__(details)


def main(url: str) -> None:
    logging.getLogger("keyrail").setLevel(logging.ERROR)  # outage warnings are expected
    # A process that closes its caches during an outage reports the invalidations still pending.
    logging.getLogger("keyrail.cache").addFilter(lambda record: "older value" not in record.msg)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # after an interrupt
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)  # on purpose
    sys.unraisablehook = _handle_unraisable
    initial_usage = resources.read_usage(os.getpid())
    client_process = ClientProcess(url)
    client_process.run()
    gc.collect()
    initial_usage["threads"] += 1  # the watchdog
    deadline = time.monotonic() + 10
    for name in "descriptors", "threads":
        while (count := resources.read_usage(os.getpid())[name]) > initial_usage[name]:
            if time.monotonic() > deadline:
                emit_record(
                    Finding("leak", f"{count - initial_usage[name]} {name} are left after closing")
                )
                break
            time.sleep(0.02)


if __name__ == "__main__":
    main(sys.argv[1])
