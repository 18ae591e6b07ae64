"""Create Django cache backends outside a Django project."""

from django.conf import settings

from keyrail.client import run_sync
from keyrail.django import RedisCache, options

if not settings.configured:
    settings.configure(SECRET_KEY="first")


def create_backend(url: str, prefix: str = "", **backend_options: object) -> RedisCache:
    return RedisCache(url, {"KEY_PREFIX": prefix, "OPTIONS": {"timeout": 10} | backend_options})


def close_backends() -> None:
    """Close the connections of all backends in this process."""
    while options._regions:
        _, region = options._regions.pop()
        run_sync(region._core.close(False))
