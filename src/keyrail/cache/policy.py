"""The options of a region: entry lifetimes, and limits on concurrent loads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, Required, Self, TypedDict
from zlib import crc32

import msgspec

from keyrail.client import require_count, require_seconds
from keyrail.commands.base.durations import Duration, to_seconds
from keyrail.errors import ArgumentError, ConfigError

_DEFAULT_NEGATIVE_TTL_SECONDS = 30.0
_ASSUMED_TTL_SECONDS = 300.0  # for leases and tokens, until the ttl function has a value
_OPTIONAL_DURATIONS = ("stale", "negative_ttl", "min_ttl", "retry_pause")
_TIMEOUT_OPTIONS = ("lease", "queue_timeout", "load_timeout")


class PolicyOptions(TypedDict, total=False):
    """The fields of `CachePolicy`, as keyword arguments of `cached` and `region`."""

    ttl: Required[Duration | Callable[[Any], Duration]]
    result_tags: Callable[[Any], Iterable[str]] | None
    stale: Duration
    negative_ttl: Duration | None
    jitter: float
    min_ttl: Duration
    revision: int
    background: bool
    transient: type[Exception] | Iterable[type[Exception]]
    retry_pause: Duration
    lease: Duration
    max_loads: int
    max_queue: int
    max_flights: int
    max_waiters: int
    queue_timeout: Duration
    load_timeout: Duration


@dataclass(frozen=True, kw_only=True)
class CachePolicy:
    """The immutable options of a region. All durations are in seconds.

    Attributes:
        ttl: The soft expiry: how long a value is fresh. A function computes it from each value
            other than None, and returns 0 or less for a value that must not be stored.
        result_tags: A function that returns more tags for each value other than None.
        stale: How long after `ttl` a value may be served while it is refreshed, or while refreshing
            fails.
        negative_ttl: How long a loader's None is cached. The default is `ttl`, up to 30 seconds. 0
            disables negative caching.
        jitter: The maximum fraction by which a lifetime is shortened, so that entries do not expire
            together.
        min_ttl: The minimum lifetime after jitter.
        revision: The version of the loader. Entries of another revision are incompatible. It also
            seeds the jitter.
        background: Whether a load may outlive its call, to refresh a stale value or after the
            caller is cancelled.
        transient: The loader exceptions after which a stale value is served, in addition to
            ConnectionError and TimeoutError.
        retry_pause: The delay before the loader is called again after a transient exception.
        lease: How long a load may take before another caller takes it over, with a lease that is
            twice as long.
        max_loads: The maximum number of concurrent loader calls in this process.
        max_queue: The maximum number of callers that wait to call the loader.
        max_flights: The maximum number of keys that are being loaded or waited for.
        max_waiters: The maximum number of callers that wait for one key.
        queue_timeout: The maximum wait for one of the `max_loads` slots.
        load_timeout: The maximum wait for other callers' loads. It also limits how long a load may
            outlive its caller.

    Raises:
        ConfigError: An option is invalid.
    """

    ttl: float | Callable[[Any], Duration]
    result_tags: Callable[[Any], Iterable[str]] | None = None
    stale: float = 0
    negative_ttl: float | None = None
    jitter: float = 0.1
    min_ttl: float = 1
    revision: int = 0
    background: bool = False
    transient: tuple[type[Exception], ...] = ()
    retry_pause: float = 1
    lease: float = 10
    max_loads: int = 64
    max_queue: int = 100_000
    max_flights: int = 250_000
    max_waiters: int = 100_000
    queue_timeout: float = 30
    load_timeout: float = 60

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith("max_"):
                require_count(name, value)
            elif name in _TIMEOUT_OPTIONS:
                require_seconds(name, value)
            elif (name == "ttl" and not callable(value)) or (
                name in _OPTIONAL_DURATIONS and not _is_disabled(name, value)
            ):
                _require_lifetime(name, value)
        if not (self.result_tags is None or callable(self.result_tags)):
            raise ConfigError(
                "result_tags must be a function from a value to its tags, "
                f"not {type(self.result_tags).__name__}"
            )
        if type(self.jitter) not in (int, float) or not 0 <= self.jitter < 1:
            raise ConfigError(
                f"jitter must be a number that is at least 0 and less than 1, not {self.jitter!r}"
            )
        if type(self.revision) is not int:
            raise ConfigError(f"revision must be an integer, not {type(self.revision).__name__}")
        if not isinstance(self.background, bool):
            raise ConfigError(
                f"background must be True or False, not {type(self.background).__name__}"
            )
        transient: object = self.transient
        error_classes = tuple(transient) if isinstance(transient, Iterable) else (transient,)
        if not all(
            isinstance(error_class, type) and issubclass(error_class, Exception)
            for error_class in error_classes
        ):
            raise ConfigError(
                "transient must be a subclass of Exception or an iterable of such classes, "
                f"not {self.transient!r}"
            )
        object.__setattr__(self, "transient", error_classes)

    @classmethod
    def from_options(cls, options: PolicyOptions) -> Self:
        """Return the policy for keyword `options`, whose durations may be timedeltas."""
        field_names = [field.name for field in fields(cls)]
        for name in options.keys() - field_names:
            raise ConfigError(f"unknown option {name}; valid options are {', '.join(field_names)}")
        if "ttl" not in options:
            raise ConfigError("ttl is required: the number of seconds for which a value is fresh")
        values = {
            name: value.total_seconds() if isinstance(value, timedelta) else value
            for name, value in options.items()
        }
        return cls(**values)  # type: ignore[arg-type]  # __post_init__ checks each one

    @property
    def lifetime(self) -> "Lifetime":
        ttl, get_ttl = (_ASSUMED_TTL_SECONDS, self.ttl) if callable(self.ttl) else (self.ttl, None)
        negative_ttl = self.negative_ttl
        if negative_ttl is None:
            negative_ttl = min(ttl, _DEFAULT_NEGATIVE_TTL_SECONDS)
        seed = crc32(b"%d" % self.revision)
        return Lifetime(ttl, negative_ttl, self.stale, self.jitter, self.min_ttl, seed, get_ttl)


class Lifetime(msgspec.Struct, frozen=True):
    """The options that determine an entry's expiry, in seconds. Infinity means no expiry."""

    ttl: float
    negative_ttl: float
    stale: float = 0.0
    jitter: float = 0.0
    min_ttl: float = 0.0
    seed: int = 0
    get_ttl: Callable[[Any], Duration] | None = None

    @property
    def max_seconds(self) -> float:
        return max(self.ttl + self.stale, self.negative_ttl)

    def replace_ttl(self, ttl: Duration) -> Self:
        """Return this lifetime with `ttl` for values and for None. Raises ArgumentError."""
        seconds = to_seconds(ttl)
        return msgspec.structs.replace(self, ttl=seconds, negative_ttl=seconds, get_ttl=None)

    def resolve_for_value(self, value: object) -> Self:
        """Return the lifetime of `value`. Raises ArgumentError, and what `get_ttl` raises."""
        if self.get_ttl is None or value is None:
            return self
        ttl = self.get_ttl(value)
        ttl = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
        if isinstance(ttl, int | float) and ttl is not False and ttl <= 0:
            return msgspec.structs.replace(self, ttl=0.0, stale=0.0)
        return self.replace_ttl(to_seconds(ttl, "the result of the ttl function"))

    def compute_ttls(self, name: str, is_absent: bool) -> tuple[float, float]:
        """Return the seconds until the soft and the hard expiry of the entry in the key `name`."""
        ttl = self.negative_ttl if is_absent else self.ttl
        if self.jitter and ttl > self.min_ttl:
            fraction = crc32(name.encode(), self.seed) / 2**32
            ttl = max(self.min_ttl, ttl * (1 - self.jitter * fraction))
        return ttl, ttl if is_absent else ttl + self.stale


def _is_disabled(name: str, value: object) -> bool:
    return (value == 0 and value is not False) or (value is None and name == "negative_ttl")


def _require_lifetime(name: str, value: float) -> None:
    try:
        to_seconds(value, name)
    except ArgumentError as error:
        raise ConfigError(error.reason) from None
