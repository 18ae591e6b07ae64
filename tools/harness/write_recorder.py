"""Write unique tokens at a fixed rate, and compare each outcome with what the server stored."""

import asyncio
import collections
import itertools
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import keyrail
from harness.calling import wait_until
from harness.deployments.base import STABILIZE_TIMEOUT_SECONDS

OK = "ok"


class OutcomeReport(NamedTuple):
    acknowledged: int
    lost: list[str]
    """Tokens that were acknowledged but not stored."""
    duplicated: list[str]
    phantom: list[str]
    """Tokens that were reported as not run but were stored."""
    errors: collections.Counter[str]
    """The number of failed writes by outcome. NOREPLICAS is counted separately."""


class WriteRecorder:
    """Appends `rate` tokens per second to the list `key`, inside a `with` block.

    The load is open-loop: each write starts on schedule, on its own thread or task, whether or not
    earlier writes have finished. `client_type` is "blocking" or "asyncio".
    """

    def __init__(
        self, url: str, key: str, client_type: str, rate: float = 200, **options: Any
    ) -> None:
        self.key = key
        self.outcomes: dict[str, str] = {}
        self.reasons: collections.Counter[str] = collections.Counter()
        self.sent_at: dict[str, float] = {}
        self._url, self._options, self._interval = url, options, 1 / rate
        self._stop = threading.Event()
        run = (
            self._write_from_threads
            if client_type == "blocking"
            else lambda: asyncio.run(self._write_from_tasks())
        )
        self._thread = threading.Thread(target=run)

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            self.wait_for_writes()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def wait_for_writes(self, count: int = 20) -> None:
        """Wait until `count` writes that start after this call are acknowledged."""
        first_index = len(self.sent_at)

        def count_acknowledged() -> int:
            return sum(
                self.outcomes.get(str(n)) == OK for n in range(first_index, len(self.sent_at))
            )

        wait_until(lambda: count_acknowledged() >= count, STABILIZE_TIMEOUT_SECONDS)

    def verify_outcomes(self, stored_tokens: list[str]) -> OutcomeReport:
        assert self.outcomes.keys() == self.sent_at.keys(), "a write has no recorded outcome"
        counts, outcomes = collections.Counter(stored_tokens), self.outcomes.items()
        not_run_outcomes = ("not_run", "NOREPLICAS")
        return OutcomeReport(
            acknowledged=sum(outcome == OK for _, outcome in outcomes),
            lost=[token for token, outcome in outcomes if outcome == OK and not counts[token]],
            duplicated=[token for token, count in counts.items() if count > 1],
            phantom=[
                token
                for token, outcome in outcomes
                if outcome in not_run_outcomes and counts[token]
            ],
            errors=collections.Counter(outcome for _, outcome in outcomes if outcome != OK),
        )

    def _iterate_schedule(self) -> Iterator[tuple[str, float]]:
        """Yield each token with the delay in seconds until it is to be written."""
        start = time.monotonic()
        for index in itertools.takewhile(lambda _: not self._stop.is_set(), itertools.count()):
            self.sent_at[str(index)] = start_time = start + index * self._interval
            yield str(index), max(0.0, start_time - time.monotonic())

    def _record_error(self, token: str, error: keyrail.Error) -> None:
        self.reasons[error.reason] += 1
        no_replicas = getattr(error, "code", "") == "NOREPLICAS" and error.outcome == "not_run"
        self.outcomes[token] = "NOREPLICAS" if no_replicas else str(error.outcome)

    def _write_from_threads(self) -> None:
        def write_token(token: str) -> None:
            try:
                db.rpush(self.key, token)
                self.outcomes[token] = OK
            except keyrail.Error as error:
                self._record_error(token, error)

        with keyrail.connect(self._url, **self._options) as db:
            threads = []
            for token, delay in self._iterate_schedule():
                time.sleep(delay)
                threads.append(thread := threading.Thread(target=write_token, args=(token,)))
                thread.start()
            for thread in threads:
                thread.join()

    async def _write_from_tasks(self) -> None:
        async def write_token(token: str) -> None:
            try:
                await db.rpush(self.key, token)
                self.outcomes[token] = OK
            except keyrail.Error as error:
                self._record_error(token, error)

        db = keyrail.connect_async(self._url, **self._options)
        async with db, asyncio.TaskGroup() as tasks:
            for token, delay in self._iterate_schedule():
                await asyncio.sleep(delay)
                tasks.create_task(write_token(token))
