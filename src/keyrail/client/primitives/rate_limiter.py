"""A sliding-window rate limiter: no interval of length `period` has more than `limit` hits.

A fixed window allows twice its limit around its edge. A token bucket and a weighted pair of windows
allow almost as much within one period. An exact log of hits does not, but grows with the limit.

This limiter keeps a log in which the hits of each 1/32 of the period are merged into one record,
which expires one period after the last of them. A hit therefore counts for at least one period and
for at most 1/32 of a period longer, and a subject has at most 33 records.

The state is one string: the total cost, followed by an (expiry time in microseconds, cost) pair for
each record, oldest first. All numbers are little-endian doubles. This is a stored format.
"""

from typing import Any, Literal

import msgspec

from keyrail.client.core import ClientCore
from keyrail.client.primitives.key_names import KeyId, build_key_prefix, format_key_id
from keyrail.client.primitives.outages import is_outage
from keyrail.commands import keys
from keyrail.commands.base.command import Command
from keyrail.commands.base.durations import Duration, to_milliseconds
from keyrail.commands.base.module_support import require_integer
from keyrail.commands.base.script import build_internal_write, register_internal_script
from keyrail.errors import ArgumentError, Error

OutageMode = Literal["raise", "allow"]

MAX_LIMIT = 2**52  # Lua's numbers are doubles, and the script adds a cost to the total

# KEYS: the subject's state. ARGV: the limit, the period in milliseconds, and the cost.
# Returns the remaining cost if the hit is allowed, and else that and the microseconds to wait.
_HIT = register_internal_script("""
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local limit, period, cost = tonumber(ARGV[1]), ARGV[2] * 1000, tonumber(ARGV[3])
local state = redis.call('GET', KEYS[1]) or '\\0\\0\\0\\0\\0\\0\\0\\0'
local total, first, last = struct.unpack('<d', state), 9, #state
while first < last do
  local expires_at, record_cost = struct.unpack('<dd', state, first)
  if expires_at > now then break end
  total, first = total - record_cost, first + 16
end
local excess = total + cost - limit
if excess > 0 then
  for offset = first, last, 16 do
    local expires_at, record_cost = struct.unpack('<dd', state, offset)
    excess = excess - record_cost
    if excess <= 0 then return {math.max(0, limit - total), expires_at - now} end
  end
end
if cost == 0 then return limit - total end
local expires_at, record_cost, width = now + period, cost, period / 32
if first < last then
  local last_expires_at, last_cost = struct.unpack('<dd', state, last - 15)
  if math.floor(last_expires_at / width) >= math.floor(expires_at / width) then
    expires_at = math.max(expires_at, last_expires_at)
    record_cost, last = cost + last_cost, last - 16
  end
end
state = struct.pack('<dc0dd', total + cost, string.sub(state, first, last), expires_at, record_cost)
redis.call('SET', KEYS[1], state, 'PX', ARGV[2])
return limit - total - cost
""")


class RateLimitResult(msgspec.Struct, frozen=True, gc=False):
    """The result of `RateLimiter.hit`. It is true if the hit is allowed.

    Attributes:
        allowed: Whether the hit is within the limit. A denied hit is not counted.
        remaining: The cost that the subject can still use now.
        retry_after: The seconds until a hit of the same cost fits, or 0.0 if this one did.
        degraded: Whether the hit was allowed without a check, because of `on_outage="allow"`.
    """

    allowed: bool
    remaining: int
    retry_after: float = 0.0
    degraded: bool = False

    def __bool__(self) -> bool:
        return self.allowed


def _parse_result(reply: Any) -> RateLimitResult:
    if type(reply) is int:
        return RateLimitResult(True, reply)
    return RateLimitResult(False, reply[0], reply[1] / 1_000_000)


class _BaseRateLimiter:
    def __init__(
        self, core: ClientCore, name: str, limit: int, period: Duration, on_outage: OutageMode
    ) -> None:
        if on_outage not in ("raise", "allow"):
            raise ArgumentError(f'on_outage must be "raise" or "allow", not {on_outage!r}')
        self._core = core
        self._limit = require_integer("limit", limit, 1, MAX_LIMIT)
        self._period_ms = to_milliseconds(period, "period")
        self._key_prefix = f"{build_key_prefix(name, 'keyrail-rate')}{self._period_ms}:"
        self._allows_during_outage = on_outage == "allow"

    def _build_key(self, subject: KeyId) -> str:
        return self._key_prefix + format_key_id("subject", subject)

    def _build_hit(self, subject: KeyId, cost: int) -> Command[RateLimitResult]:
        if type(cost) is not int or not 0 <= cost <= self._limit:
            cost = require_integer("cost", cost, 0, self._limit)
        args = (self._limit, self._period_ms, cost)
        return build_internal_write(_HIT, (self._build_key(subject),), args, _parse_result)

    def _get_outage_result(self, error: Error) -> RateLimitResult:
        if not (self._allows_during_outage and is_outage(error)):
            raise error
        return RateLimitResult(True, 0, degraded=True)


class RateLimiter(_BaseRateLimiter):
    """Limits each subject to `limit` hits in any `period`. Create it with `db.rate_limiter`.

    Example:
        >>> result = db.rate_limiter("api", limit=100, period=60).hit(user_id)
        >>> if not result.allowed:
        ...     reject_request(retry_after=result.retry_after)
    """

    def hit(self, subject: KeyId, cost: int = 1) -> RateLimitResult:
        """Count a hit if it fits within the limit, in one atomic round trip.

        Args:
            subject: Whose limit applies, such as a user ID or an IP address.
            cost: How much of the limit the hit uses, from 0 to `limit`. 0 only reads `remaining`.

        Returns:
            A `RateLimitResult`.

        Raises:
            ArgumentError: `subject` is empty or of an unsupported type, or `cost` is out of range.
            Error: The server is unavailable and `on_outage` is "raise", or it refused the call.
        """
        try:
            return self._core.run_blocking(self._build_hit(subject, cost))
        except Error as error:
            return self._get_outage_result(error)

    def reset(self, subject: KeyId) -> None:
        """Discard the hits of `subject`. During an outage it raises, whatever `on_outage` is."""
        self._core.run_blocking(keys.delete(self._build_key(subject)))


class AsyncRateLimiter(_BaseRateLimiter):
    """The asyncio version of `RateLimiter`."""

    async def hit(self, subject: KeyId, cost: int = 1) -> RateLimitResult:
        """Count a hit if it fits within the limit. See `RateLimiter.hit`."""
        try:
            return await self._core.run(self._build_hit(subject, cost))
        except Error as error:
            return self._get_outage_result(error)

    async def reset(self, subject: KeyId) -> None:
        """Discard the hits of `subject`. See `RateLimiter.reset`."""
        await self._core.run(keys.delete(self._build_key(subject)))


class RateLimiterMethods:
    _core: ClientCore

    def rate_limiter(
        self, name: str, limit: int, period: Duration, *, on_outage: OutageMode = "raise"
    ) -> RateLimiter:
        """Return a rate limiter, without any I/O.

        Args:
            name: The prefix of its keys. Limiters with equal `name` and `period` share counts.
            limit: The maximum total cost for one subject in any interval of length `period`.
            period: The length of the sliding window, in seconds or as a `timedelta`.
            on_outage: Whether `hit` raises or allows while the server is unavailable.

        Raises:
            ArgumentError: An argument has the wrong type or is out of range.
        """
        return RateLimiter(self._core, name, limit, period, on_outage)


class AsyncRateLimiterMethods:
    _core: ClientCore

    def rate_limiter(
        self, name: str, limit: int, period: Duration, *, on_outage: OutageMode = "raise"
    ) -> AsyncRateLimiter:
        """Return a rate limiter, without any I/O. See `Client.rate_limiter`."""
        return AsyncRateLimiter(self._core, name, limit, period, on_outage)
