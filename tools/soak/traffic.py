"""The client operations. Each step is one coroutine, used with the blocking and asyncio clients.

Every write appends a unique token to the write log, directly or through a queue. A token's
outcome is `unknown` until the client reports another, which is what a cancelled caller must assume.
"""

import asyncio
import contextlib
import inspect
import mmap
import random
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import keyrail
from soak.records import (
    JOBS,
    OK,
    STREAM,
    WRITE_LOG_KEY,
    DeliveryRecord,
    Event,
    Finding,
    emit_record,
)

MAX_REPLY_BYTES = 1 << 17
CACHED_KEY_COUNT = 24
TAG_COUNT = 4

_PUSH = "redis.call('RPUSH', KEYS[1], ARGV[1]) "
_ECHO = keyrail.Script(_PUSH + "return ARGV[1]", str)
_FAIL = keyrail.Script(_PUSH + "return redis.call('INCR', KEYS[1])", int)
_OVERSIZED_REPLY = keyrail.Script(_PUSH + f"return string.rep('x', {2 * MAX_REPLY_BYTES})", str)
# Each writes, then fails with an error that a server also sends for a command that did not run.
_FALSE_REFUSALS = [
    keyrail.Script(_PUSH + ending, str)
    for ending in (
        "return redis.call('OBJECT', 'UNKNOWN', KEYS[1])",
        "return redis.pcall('OBJECT', 'UNKNOWN', KEYS[1])",
        "return redis.error_reply('NOSCRIPT No matching script. Please use EVAL.')",
        "error({err = [[READONLY You can't write against a read only replica.]]})",
    )
]
_ACKNOWLEDGE = keyrail.Script(
    """
    redis.call('XACK', KEYS[2], 'group', ARGV[2])
    if redis.call('XDEL', KEYS[2], ARGV[2]) == 1 then redis.call('RPUSH', KEYS[1], ARGV[1]) end
    return 1
    """,
    int,
)


async def maybe_await(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


@contextlib.asynccontextmanager
async def enter_context(manager: Any) -> AsyncIterator[Any]:
    """Enter `manager`, which may be a synchronous or an asynchronous context manager."""
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context if hasattr(manager, "__aenter__") else stack.enter_context
        yield await maybe_await(enter(manager))


class CacheProbe:
    """A cache region, and the start time of the last completed invalidation of each key.

    A loaded value contains its key and its load time. Forked children share the invalidation times.
    """

    def __init__(self, name: str, *caches: keyrail.Cache) -> None:
        options = {"ttl": 2, "stale": 2, "lease": 0.5, "max_loads": 4, "tags": ["tag:{key[1]}"]}
        self.regions = [
            (
                cache,
                cache.region(name, tuple[int, float], background=bool(index % 2), **options),
            )
            for index, cache in enumerate(caches)
        ]
        self.invalidated_at = memoryview(mmap.mmap(-1, 8 * CACHED_KEY_COUNT)).cast("d")


class StepContext:
    """The client, cache region and results of one step."""

    def __init__(self, db: Any, cache_probe: CacheProbe) -> None:
        self.db = db
        self.is_async = isinstance(db, keyrail.AsyncClient)
        self.cache_probe = cache_probe
        self.cache, self.region = random.choice(cache_probe.regions)
        self.outcomes: dict[str, str] = {}
        self.is_atomic = False
        self.deliveries: list[DeliveryRecord] = []

    def create_token(self) -> str:
        token = secrets.token_hex(8)
        self.outcomes[token] = "unknown"
        return token

    async def record_outcome(self, token: str, call: Callable[[], Any]) -> Any:
        try:
            result = await maybe_await(call())
        except keyrail.Error as error:
            self.outcomes[token] = error.outcome
            return None
        self.outcomes[token] = OK
        return result

    async def write_token(self, method: Callable[..., Any], *arguments: object) -> None:
        token = self.create_token()
        await self.record_outcome(token, lambda: method(*arguments, token))

    async def run_script(self, script: keyrail.Script) -> None:
        token = self.create_token()
        reply = await self.record_outcome(
            token, lambda: self.db.evalsha(script, [WRITE_LOG_KEY], [token])
        )
        check_reply(reply in (None, token), "a script's reply")
        emit_record(Event(f"script writes, {self.outcomes[token]}"))

    async def run_batch(self, manager: Any) -> None:
        tokens = [self.create_token() for _ in range(random.randint(2, 6))]
        pending_results = []
        try:
            async with enter_context(manager) as batch:
                pending_results = [batch.rpush(WRITE_LOG_KEY, token) for token in tokens[1:]]
                pending_results.insert(0, batch.evalsha(_ECHO, [WRITE_LOG_KEY], tokens[:1]))
        except keyrail.Error as error:
            self.outcomes.update(dict.fromkeys(tokens, error.outcome))
        else:
            for token, pending_result in zip(tokens, pending_results, strict=True):
                await self.record_outcome(token, pending_result.result)

    def get_method(self, owner: object, name: str) -> Any:
        """Return the method `name` of `owner`, or its async variant for an asyncio client."""
        return getattr(owner, "a" * self.is_async + name)

    async def lookup(self, count: int) -> None:
        numbers = random.sample(range(CACHED_KEY_COUNT), count)
        invalidation_times = {
            _make_key(key_number): self.cache_probe.invalidated_at[key_number]
            for key_number in numbers
        }
        load_one, load_many = (
            (_aload_value, _aload_values) if self.is_async else (_load_value, _load_values)
        )
        if count == 1:
            key = _make_key(numbers[0])
            fetch_result = await maybe_await(self.get_method(self.region, "fetch")(key, load_one))
            emit_record(Event(f"cache {fetch_result.status}"))
            values = {key: fetch_result.value}
        else:
            values = await maybe_await(
                self.get_method(self.region, "get_many")(list(invalidation_times), load_many)
            )
        for key, invalidated_at in invalidation_times.items():
            number, loaded_at = values[key]
            check_reply(number == key[0], "a cached value")
            if loaded_at < invalidated_at:
                detail = (
                    f"{self.region.name}: loaded {invalidated_at - loaded_at:.4f} s before it began"
                )
                emit_record(Finding("older than an invalidation", detail))

    async def invalidate(
        self, numbers: range, call: Callable[..., Any], *arguments: object
    ) -> None:
        started_at = time.monotonic()
        await maybe_await(call(*arguments))
        for key_number in numbers:  # a race can only lower the time, which causes no false finding
            self.cache_probe.invalidated_at[key_number] = max(
                started_at, self.cache_probe.invalidated_at[key_number]
            )
        emit_record(Event("cache invalidations"))


def check_reply(is_correct: bool, description: str) -> None:
    if not is_correct:
        emit_record(Finding("another caller's reply", description))


def _make_key(number: int) -> tuple[int, int]:
    return number, number % TAG_COUNT


def _load_values(keys: list[tuple[int, int]]) -> dict[tuple[int, int], tuple[int, float]]:
    started_at = time.monotonic()
    time.sleep(_pick_load_seconds())
    return {key: (key[0], started_at) for key in keys}


async def _aload_values(keys: list[tuple[int, int]]) -> dict[tuple[int, int], tuple[int, float]]:
    started_at = time.monotonic()
    await asyncio.sleep(_pick_load_seconds())
    return {key: (key[0], started_at) for key in keys}


def _load_value(key: tuple[int, int]) -> tuple[int, float]:
    return _load_values([key])[key]


async def _aload_value(key: tuple[int, int]) -> tuple[int, float]:
    return (await _aload_values([key]))[key]


def _pick_load_seconds() -> float:
    """Return a duration that often overlaps an invalidation, and sometimes exceeds the lease."""
    return random.choices([0.001, 0.08, 0.7], [70, 29, 1])[0]


async def _run_transaction(context: StepContext) -> None:
    context.is_atomic = True
    await context.run_batch(context.db.transaction(watch=random.choice([None, [JOBS]])))


async def _set_and_get_value(context: StepContext) -> None:
    key = secrets.token_hex(8)
    value = key * random.choice([1, 10, 100, 4000])
    await maybe_await(context.db.set(key, value, ttl=1))
    check_reply(await maybe_await(context.db.get(key)) in (value, None), "GET")


async def _pop_job(context: StepContext) -> None:
    if token := await maybe_await(context.db.blmove(JOBS, WRITE_LOG_KEY, 0.05)):
        context.deliveries.append(DeliveryRecord(token))


async def _consume_entries(context: StepContext) -> None:
    db = context.db
    try:
        streams = await maybe_await(db.xreadgroup("group", "one", {STREAM: ">"}, count=5, block=50))
    except keyrail.ServerError as error:
        if error.code != "NOGROUP":
            raise
        await maybe_await(db.xgroup_create(STREAM, "group", 0, mkstream=True))
        return
    entries = streams.get(STREAM, [])
    context.deliveries += [DeliveryRecord(entry.fields["token"]) for entry in entries]
    for entry in entries or (await maybe_await(db.xautoclaim(STREAM, "group", "two", 500))).entries:
        await maybe_await(
            db.evalsha(_ACKNOWLEDGE, [WRITE_LOG_KEY, STREAM], [entry.fields["token"], entry.id])
        )


async def _publish_and_receive(context: StepContext) -> None:
    channel = secrets.token_hex(8)
    async with enter_context(context.db.subscribe(channel)) as subscription:
        await maybe_await(context.db.publish(channel, channel))
        message = await maybe_await(subscription.get(timeout=0.1))
        check_reply(
            not isinstance(message, keyrail.Message) or message.data == channel, "a message"
        )


async def _invalidate_key(context: StepContext) -> None:
    key_number = random.randrange(CACHED_KEY_COUNT)
    await context.invalidate(
        range(key_number, key_number + 1),
        context.get_method(context.region, "invalidate"),
        _make_key(key_number),
    )


async def _invalidate_tag(context: StepContext) -> None:
    tag = random.randrange(TAG_COUNT)
    call = context.get_method(context.cache, "invalidate_tag")
    await context.invalidate(range(tag, CACHED_KEY_COUNT, TAG_COUNT), call, f"tag:{tag}")


async def _clear_region(context: StepContext) -> None:
    await context.invalidate(range(CACHED_KEY_COUNT), context.get_method(context.region, "clear"))


Step = Callable[[StepContext], Awaitable[None]]

STEPS: dict[Step, float] = {
    lambda context: context.write_token(context.db.rpush, WRITE_LOG_KEY): 16,
    lambda context: context.write_token(context.db.rpush, JOBS): 5,
    lambda context: context.write_token(lambda token: context.db.xadd(STREAM, {"token": token})): 5,
    lambda context: context.run_script(_ECHO): 6,
    lambda context: context.run_script(_FAIL): 1,
    lambda context: context.run_script(random.choice(_FALSE_REFUSALS)): 3,
    lambda context: context.run_script(_OVERSIZED_REPLY): 0.5,
    lambda context: context.run_batch(context.db.batch()): 5,
    _run_transaction: 6,
    _set_and_get_value: 4,
    _pop_job: 6,
    _consume_entries: 3,
    _publish_and_receive: 0.5,
    lambda context: context.lookup(1): 28,
    lambda context: context.lookup(4): 4,
    _invalidate_key: 7,
    _invalidate_tag: 1,
    _clear_region: 0.2,
}
"""The relative frequency of each step."""
