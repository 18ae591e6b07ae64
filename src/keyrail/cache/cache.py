"""`Cache`, the entry point of the package."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar, Unpack, overload

from keyrail.cache import invalidation
from keyrail.cache.cached_function import FunctionDefinition
from keyrail.cache.config import CacheConfig, get_current_time
from keyrail.cache.core import CacheCore
from keyrail.cache.decorator import Decorator, decorate_function, is_async
from keyrail.cache.keys.builder import RESULT_TAGS_TAG
from keyrail.cache.keys.closures import ClosureFingerprint, get_named_function, raise_name_required
from keyrail.cache.keys.scheme import KeyScheme
from keyrail.cache.outcomes import Stats, WriteResult
from keyrail.cache.policy import CachePolicy, PolicyOptions
from keyrail.cache.region import Region
from keyrail.cache.registry import RegionRegistry
from keyrail.client import AsyncClient, Client, ConnectionOptions, run_sync
from keyrail.errors import ArgumentError
from keyrail.serialization.codecs import Codec
from keyrail.serialization.inspection import get_full_name

T = TypeVar("T")


class Cache:
    """A cache-aside layer on Redis for both threads and asyncio tasks.

    No connection is opened until the first call. While the server is unavailable, reads call their
    loaders and do not raise. The methods whose names start with "a" are the asyncio counterparts of
    the blocking ones.

    Args:
        url: A URL, or a client to borrow, which the cache never closes. The default is the
            KEYRAIL_URL environment variable.
        namespace: A prefix for all of the cache's keys.
        secret: The key of the HMAC that derives key names, which makes them unguessable.
        pickle: Whether to store a value that has no safe encoding as a signed pickle. It requires
            `secret`.
        local: The maximum number of entries in the in-process tier. 0 disables the tier.
        timeout: Seconds to wait for each call to the server. The default is 0.5, or 30 for
            memory://. Large batches get a multiple of it.
        clock: A function that returns the seconds since the Unix epoch, for expiry times.
        enabled: If False, every read calls its loader and nothing is sent to a server.
        **connection_options: Connection options of `keyrail.connect`, such as `policy` and
            `limits`. They cannot be combined with a client.

    Raises:
        ConfigError: An argument is invalid.
    """

    def __init__(
        self,
        url: str | Client | AsyncClient | None = None,
        *,
        namespace: str | None = None,
        secret: str | bytes | None = None,
        pickle: bool = False,
        local: int = 0,
        timeout: float | None = None,
        clock: Callable[[], float] = get_current_time,
        enabled: bool = True,
        **connection_options: Unpack[ConnectionOptions],
    ) -> None:
        config = CacheConfig(
            url, namespace, secret, pickle, local, timeout, clock, enabled, connection_options
        )
        self._registry = RegionRegistry(config)
        self._core = self._registry.core
        self._functions: dict[str, object] = {}
        self._context_depth = 0

    def cached(
        self,
        *,
        key: str | None = None,
        name: str | None = None,
        tags: Iterable[str] = (),
        returns: object = None,
        **options: Unpack[PolicyOptions],
    ) -> Decorator:
        """Return a decorator that caches a `def` or an `async def` by its arguments.

        The decorated function also has the methods `invalidate`, `clear`, `peek`, `refresh`, `put`
        and `stats`.

        Args:
            key: A template over the parameters, such as "{self.id}", that selects the fields which
                identify a call. By default all arguments do.
            name: The name of the function's region. The default is its qualified name.
            tags: Templates over the parameters, such as "user:{id}", for `invalidate_tag`.
            returns: A type or a `Codec` to use instead of the return annotation.
            **options: The fields of `CachePolicy`. `ttl` is required.

        Raises:
            ConfigError: An option, a template or the return type is invalid.
            ArgumentError: The function needs `key` or `name`, or is a generator. This is a
                TypeError, and the decorator raises it when it is applied.
        """
        policy = CachePolicy.from_options(options)
        tags = _list_templates(tags, policy)

        def create_definition(function: Any) -> FunctionDefinition:
            region_name, closure = self._derive_name(function) if name is None else (name, None)
            identity = function, returns, key
            return FunctionDefinition(
                function,
                region_name,
                key,
                tags,
                returns,
                policy,
                closure,
                is_async(function),
                identity,
            )

        return partial(decorate_function, self._registry, create_definition)

    @overload
    def region(
        self,
        name: str,
        kind: type[T] | Codec[T],
        *,
        tags: Iterable[str] = (),
        **options: Unpack[PolicyOptions],
    ) -> Region[T]: ...
    @overload
    def region(
        self,
        name: str,
        kind: object = Any,
        *,
        tags: Iterable[str] = (),
        **options: Unpack[PolicyOptions],
    ) -> Region[Any]: ...
    def region(
        self,
        name: str,
        kind: object = Any,
        *,
        tags: Iterable[str] = (),
        **options: Unpack[PolicyOptions],
    ) -> Region[Any]:
        """Return a named group of entries that have one value type and one policy.

        Args:
            name: The region's name. Processes that use the same name share its entries.
            kind: The type of the values, or a `Codec`.
            tags: Templates over the key, such as "user:{id}" or "org:{key.org}".
            **options: The fields of `CachePolicy`. `ttl` is required.

        Raises:
            ConfigError: `name`, an option or a template is invalid, or `kind` cannot be stored.
        """
        policy = CachePolicy.from_options(options)
        registry, scheme = (
            self._registry,
            KeyScheme.create_for_region(_list_templates(tags, policy)),
        )
        registry.tag_templates.update(scheme.list_tag_templates())
        create_serializer = partial(registry.serializers.create_for_type, kind, policy.revision)
        return Region(registry.get_or_create_region(name, policy, create_serializer, kind), scheme)

    def invalidate_tag(self, *tags: str) -> WriteResult:
        """Invalidate every entry that has one of `tags`, in all regions.

        Returns:
            A result that is true unless the cache is disabled.

        Raises:
            ArgumentError: A tag is not a str, or is a template whose fields are not filled in.
            keyrail.Error: The server did not confirm the invalidation. It is retried in the
                background until the server responds.
        """
        return run_sync(invalidation.invalidate_tags(self._core, False, self._validate_tags(tags)))

    async def ainvalidate_tag(self, *tags: str) -> WriteResult:
        """Invalidate every entry that has one of `tags`, from asyncio. See `invalidate_tag`."""
        return await invalidation.invalidate_tags(self._core, True, self._validate_tags(tags))

    def clear(self) -> WriteResult:
        """Invalidate every region in the namespace. This scans the server's keys to find them.

        Returns:
            A result that is true unless the cache is disabled.

        Raises:
            keyrail.Error: The server did not confirm the invalidation. It is retried in the
                background until the server responds.
        """
        return run_sync(invalidation.clear_all_regions(self._core, False))

    async def aclear(self) -> WriteResult:
        """Invalidate every region in the namespace, from asyncio. See `clear`."""
        return await invalidation.clear_all_regions(self._core, True)

    def stats(self) -> dict[str, Stats]:
        """Return a snapshot of this process's counters for each region, by region name."""
        return self._registry.get_stats()

    def close(self) -> None:
        """Close the connections that the cache owns.

        It first waits up to 2 seconds for failed invalidations to be retried. Later calls raise
        ClosedError until a `with` statement reopens the cache.
        """
        run_sync(self._core.close(False))

    async def aclose(self) -> None:
        """Close the connections that the cache owns, from asyncio. See `close`."""
        await self._core.close(True)

    def __enter__(self) -> Self:
        """Reopen the cache if it is closed. Exiting the outermost `with` block closes it."""
        self._core.reopen()
        self._context_depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._context_depth -= 1
        if self._context_depth <= 0:
            self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self._context_depth -= 1
        if self._context_depth <= 0:
            await self.aclose()

    def _derive_name(self, function: Callable[..., object]) -> tuple[str, ClosureFingerprint]:
        unwrapped_function = get_named_function(function)
        name, closure = get_full_name(unwrapped_function), ClosureFingerprint(unwrapped_function)
        # A wrapper or a closure can hold any state, so only a plain function is identified by its
        # code.
        identity = (
            function
            if closure or unwrapped_function is not function
            else unwrapped_function.__code__
        )
        if self._functions.setdefault(name, identity) != identity:
            raise_name_required(f"another cached function is also named {name}")
        return name, closure

    def _validate_tags(self, tags: tuple[str, ...]) -> tuple[str, ...]:
        for tag in tags:
            if not isinstance(tag, str):
                raise ArgumentError(
                    f"a tag must be a str, not {type(tag).__name__}: pass each tag as an argument"
                )
        for template in self._registry.tag_templates.intersection(tags):
            raise ArgumentError(f"{template!r} is a template, not a tag: format it as an f-string")
        return tags


def _list_templates(tags: Iterable[str], policy: CachePolicy) -> tuple[str, ...]:
    templates = (tags,) if isinstance(tags, str) else tuple(tags)
    return templates if policy.result_tags is None else (*templates, RESULT_TAGS_TAG)


def get_cache_core(cache: Cache) -> CacheCore:
    """Return the internal state of `cache`, for the `key_value` module."""
    return cache._core
