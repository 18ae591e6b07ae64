"""Invalidations whose arguments are resolved now, and that run later.

`after_commit` runs them in this process. The outbox stores their commands in PostgreSQL.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, overload

from keyrail.cache import invalidation, signatures
from keyrail.cache.cache import Cache, get_cache_core
from keyrail.cache.core import CacheCore
from keyrail.cache.decorator import Cached
from keyrail.cache.keys.identity import InvalidationTargets
from keyrail.cache.region import Region
from keyrail.cache.region_state import RegionState
from keyrail.cache.storage import tag_log, writes
from keyrail.commands.base.command import Command
from keyrail.errors import ArgumentError

P = ParamSpec("P")


class Invalidation(Protocol):
    @property
    def core(self) -> CacheCore: ...

    async def run(self, asynchronous: bool) -> None:
        """Send the invalidation. If that fails, it raises keyrail.Error and is retried."""

    def build_commands(self) -> list[Command[Any]]:
        """Return commands that perform the invalidation if one server runs them in order."""


@dataclass(frozen=True)
class _KeyInvalidation:
    region: RegionState
    targets: InvalidationTargets

    @property
    def core(self) -> CacheCore:
        return self.region.core

    async def run(self, asynchronous: bool) -> None:
        await invalidation.invalidate_keys(self.region, asynchronous, self.targets)

    def build_commands(self) -> list[Command[Any]]:
        region = self.region
        if self.targets.clears_region:
            return list(map(writes.build_token_rotation, region.tokens))
        factories = invalidation.create_command_factories(region, self.targets)
        commands = [build_command() for build_command in factories.values()]
        if region.get_signature_text is not None:
            commands.append(signatures.build_conditional_clear(region))
        return commands


@dataclass(frozen=True)
class _TagInvalidation:
    core: CacheCore
    tags: Sequence[str]

    async def run(self, asynchronous: bool) -> None:
        await invalidation.invalidate_tags(self.core, asynchronous, self.tags)

    def build_commands(self) -> list[Command[Any]]:
        key_builder = self.core.key_builder
        digests = list(map(key_builder.get_tag_digest, self.tags))
        names = map(key_builder.get_tag_key_by_digest, digests)
        append_command = tag_log.build_append_tags(key_builder.tag_log_key, digests)
        return [append_command, *map(writes.build_token_rotation, names)]


class DeferredInvalidations(ABC):
    """Collects invalidations. Each method checks its arguments at once, and sends nothing."""

    @overload
    def invalidate(self, target: Region[Any], /, *keys: object) -> None: ...
    @overload
    def invalidate(
        self, target: Cached[P, Any, Any, Any, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    def invalidate(self, target: Any, /, *args: Any, **kwargs: Any) -> None:
        """Add `target.invalidate(*args, **kwargs)`, for a cached function or a region.

        Raises:
            ArgumentError: `target` has another type, or the arguments cannot match any entry.
        """
        self._add_targets(_list_regions(target), target._get_targets(*args, **kwargs))

    def clear(self, target: Region[Any] | Cached[..., Any, Any, Any, Any], /) -> None:
        """Add `target.clear()`, for a cached function or a region."""
        self._add_targets(_list_regions(target), InvalidationTargets(clears_region=True))

    def invalidate_tag(self, cache: Cache, /, *tags: str) -> None:
        """Add `cache.invalidate_tag(*tags)`.

        Raises:
            ArgumentError: `cache` is not a `Cache`, or a tag is not a str or is a template.
        """
        if not isinstance(cache, Cache):
            raise ArgumentError(
                f"the first argument must be a keyrail.Cache, not {type(cache).__name__}"
            )
        if cache._validate_tags(tags) and (core := get_cache_core(cache)).enabled:
            self._add_invalidation(_TagInvalidation(core, tags))

    @abstractmethod
    def _add_invalidation(self, invalidation: Invalidation) -> None: ...

    def _add_targets(self, regions: Sequence[RegionState], targets: InvalidationTargets) -> None:
        for region in regions:
            if region.core.enabled:
                self._add_invalidation(_KeyInvalidation(region, targets))


def merge_invalidations(invalidations: Sequence[Invalidation]) -> list[Invalidation]:
    """Return one invalidation for the keys of each region, and one for the tags of each cache."""
    targets_by_region: dict[RegionState, list[InvalidationTargets]] = {}
    tags_by_core: dict[CacheCore, list[str]] = {}
    for item in invalidations:
        if isinstance(item, _KeyInvalidation):
            targets_by_region.setdefault(item.region, []).append(item.targets)
        else:
            assert isinstance(item, _TagInvalidation)
            tags_by_core.setdefault(item.core, []).extend(item.tags)
    merged: list[Invalidation] = [
        _KeyInvalidation(region, InvalidationTargets.merge(parts))
        for region, parts in targets_by_region.items()
    ]
    merged += [
        _TagInvalidation(core, [*dict.fromkeys(tags)]) for core, tags in tags_by_core.items()
    ]
    return merged


def _list_regions(target: object) -> Sequence[RegionState]:
    if isinstance(target, Region):
        return (target._state,)
    if (cached_function := getattr(target, "_cached_function", None)) is None:
        raise ArgumentError(
            f"target must be a cached function or a Region, not {type(target).__name__}"
        )
    regions: Sequence[RegionState] = cached_function.region_states
    return regions
