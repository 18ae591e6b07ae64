"""The Django backends that are compared, and a Python environment in which all of them run.

django-vcache needs a newer Python than the project's oldest. So every backend, keyrail's too, is
measured in one cached environment on that Python, with keyrail imported from this checkout.
"""

import os
from pathlib import Path

from benchmarks.web import TTL_SECONDS

ROOT_DIRECTORY = Path(__file__).parents[2]
BACKENDS = {
    "keyrail": "keyrail.django.RedisCache",
    "django-vcache": "django_vcache.backend.ValkeyCache",
    "django-redis": "django_redis.cache.RedisCache",
    "Django": "django.core.cache.backends.redis.RedisCache",
}


def build_cache_settings(library, url):
    """Return the entry of CACHES for `library`, with its default options."""
    return {
        "BACKEND": BACKENDS[library],
        "LOCATION": url,
        "KEY_PREFIX": library,
        "TIMEOUT": TTL_SECONDS,
    }


def get_environment_variables():
    """Return the variables with which any Python imports keyrail and the tools from here."""
    paths = [str(ROOT_DIRECTORY / name) for name in ("src", "tools")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
