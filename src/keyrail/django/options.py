"""Map Django's cache settings to a region, which all backend objects with those settings share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.encoding import force_bytes

from keyrail.cache.key_value import Cache, CachePolicy, KeyValueRegion
from keyrail.client import ConnectionOptions
from keyrail.django.serializer import DjangoSerializer
from keyrail.errors import ConfigError

_CACHE_OPTIONS = {"namespace", "secret", "local", "timeout", *ConnectionOptions.__annotations__}
_LOADER_OPTIONS = {"lease", "queue_timeout", "load_timeout"} | {
    name for name in CachePolicy.__annotations__ if name.startswith("max_")
}
_IGNORED_OPTIONS = {"MAX_ENTRIES", "CULL_FREQUENCY"}

_regions: list[tuple[object, KeyValueRegion]] = []  # not a dict, since settings may be unhashable


def get_or_create_region(
    location: str | Sequence[str], prefix: str, options: Mapping[str, Any]
) -> KeyValueRegion:
    """Return the region for LOCATION, KEY_PREFIX and OPTIONS. Raises ImproperlyConfigured."""
    secrets = [force_bytes(key) for key in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)]
    definition = (location, prefix, dict(options), secrets)
    while True:  # if two threads append a region concurrently, both return the first
        for existing_definition, region in _regions:
            if existing_definition == definition:
                return region
        try:
            _regions.append((definition, _create_region(location, prefix, options, secrets)))
        except ConfigError as error:
            raise ImproperlyConfigured(f"keyrail.django.RedisCache: {error}") from None


def _create_region(
    location: str | Sequence[str], prefix: str, options: Mapping[str, Any], secrets: list[bytes]
) -> KeyValueRegion:
    for name in options.keys() - _CACHE_OPTIONS - _LOADER_OPTIONS - _IGNORED_OPTIONS:
        valid_names = ", ".join(sorted(_CACHE_OPTIONS | _LOADER_OPTIONS))
        raise ConfigError(f"unknown option {name} in OPTIONS; valid options are {valid_names}")
    # Django lists the primary and then replicas, which may lag behind an invalidation.
    urls = re.split(r"[;,]\s*(?=[\w+]+://)", location) if isinstance(location, str) else location
    cache = Cache(next(iter(urls), None) or None, **_filter_options(options, _CACHE_OPTIONS))
    policy_options: Any = {"ttl": 1, **_filter_options(options, _LOADER_OPTIONS)}
    policy = CachePolicy.from_options(policy_options)
    return KeyValueRegion.create(cache, f"django/{prefix}", policy, DjangoSerializer(secrets))


def _filter_options(options: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}
