"""The traffic run: inject every fault in each round, and wait for recovery after each fault.

A restart would hide a leak in the server, so restarts occur only in the first half of the run.
"""

import contextlib
import random
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import postgres
from harness.calling import wait_until
from soak import negative_control
from soak.environment import STORES, WAIT_TIMEOUT_SECONDS, SoakEnvironment
from soak.network import close_connection, delay_data

FaultInjector = Callable[[], None]


def soak_all_stores(seconds: float) -> tuple[list[SoakEnvironment], set[str]]:
    """Run the soak test for `seconds` on every store and the negative control concurrently.

    Return the environments, and the violation categories that the negative control did not detect.
    """
    with ThreadPoolExecutor(len(STORES) + 1) as pool:
        undetected_categories = pool.submit(negative_control.find_undetected_violations)
        return list(
            pool.map(partial(soak_store, seconds=seconds), STORES)
        ), undetected_categories.result()


def soak_store(store: str, seconds: float) -> SoakEnvironment:
    """Inject faults into `store` for about `seconds`, and return the audited environment.

    At least one round of faults runs.
    """
    fault_seconds = min(1.0, max(0.1, seconds / 100))
    with contextlib.ExitStack() as stack:
        environment = SoakEnvironment(store, stack)
        transient_faults, restarts = (
            _build_transient_faults(environment, fault_seconds),
            _build_restart_faults(environment, fault_seconds),
        )
        with environment.run_traffic():
            started_at = time.monotonic()
            _run_round(environment, transient_faults | restarts, fault_seconds)
            environment.client_samples.clear()  # first-round usage depends on fault order
            for faults, end_offset in (
                (transient_faults | restarts, seconds / 2),
                (transient_faults, seconds),
            ):
                while time.monotonic() < started_at + end_offset:
                    _run_round(environment, faults, fault_seconds)
        wait_until(
            lambda: b"connected_clients:1\r" in environment.run_transaction("INFO clients")[0],
            WAIT_TIMEOUT_SECONDS,
        )
        environment.collect_tokens()
        environment.run_checks()
    return environment


def _run_round(
    environment: SoakEnvironment, faults: dict[str, FaultInjector], fault_seconds: float
) -> None:
    for name in random.sample(list(faults), len(faults)):
        faults[name]()
        environment.events[name] += 1
        environment.wait_for_writes(after=name)
        for _ in range(2):
            time.sleep(fault_seconds / 2)
            environment.measure_server()
    if "kill -9" not in faults:
        environment.collect_tokens()


def _build_transient_faults(
    environment: SoakEnvironment, fault_seconds: float
) -> dict[str, FaultInjector]:
    network = environment.network

    def inject_transient_fault(start_fault: FaultInjector, stop_fault: FaultInjector) -> None:
        start_fault()
        try:
            time.sleep(random.uniform(0, fault_seconds))
        finally:
            stop_fault()

    def inject_network_fault(*fault_arguments: object) -> None:
        with network.inject_fault(*fault_arguments, probability=0.2):
            time.sleep(fault_seconds)

    def make_signal_sender(signal_number: int) -> FaultInjector:
        return lambda: environment.server.process.send_signal(signal_number)

    faults: dict[str, FaultInjector] = {
        "refused connections": partial(
            inject_transient_fault, network.refuse_connections, network.listen
        ),
        "suspensions": partial(
            inject_transient_fault,
            make_signal_sender(signal.SIGSTOP),
            make_signal_sender(signal.SIGCONT),
        ),
        "script flushes": partial(environment.run_transaction, "SCRIPT FLUSH"),
    }
    for direction in "request", "reply":
        for name, fault in (
            ("disconnects", close_connection),
            ("black holes", network.start_dropping),
            ("delays", delay_data),
        ):
            faults[f"{direction} {name}"] = partial(inject_network_fault, direction, fault)
    return faults


def _build_restart_faults(
    environment: SoakEnvironment, fault_seconds: float
) -> dict[str, FaultInjector]:
    def crash_postgres(cluster: postgres.PostgresCluster) -> None:
        cluster.stop()
        time.sleep(random.uniform(0, fault_seconds))
        cluster.start()

    faults: dict[str, FaultInjector] = {
        "kill -9": partial(environment.restart, signal.SIGKILL),
        "kill -TERM": partial(environment.restart, signal.SIGTERM),
    }
    if environment.cluster:
        faults["PostgreSQL crashes"] = partial(crash_postgres, environment.cluster)
    return faults
