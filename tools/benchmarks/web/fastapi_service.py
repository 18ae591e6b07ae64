"""A FastAPI service whose only route awaits six cached functions, one after another.

The last one misses in every tenth request.
"""

import itertools
import os
import pickle
import time
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from fastapi import FastAPI

from benchmarks.web import TTL_SECONDS, VALUE

URL = os.environ["BENCHMARK_URL"]
ADDRESS = urlsplit(URL)
SECTIONS = ("settings", "profile", "permissions", "menu", "cart", "feed")
REQUESTS_PER_MISS = 10


async def load_section(id: int) -> dict:
    return VALUE


async def create_keyrail_functions():
    import keyrail

    cache = keyrail.Cache(URL)
    return [cache.cached(ttl=TTL_SECONDS, name=name)(load_section) for name in SECTIONS]


async def create_aiocache_functions():
    import aiocache.serializers

    options = {
        "cache": aiocache.Cache.REDIS,
        "endpoint": ADDRESS.hostname,
        "port": ADDRESS.port,
        "serializer": aiocache.serializers.PickleSerializer(),
    }
    return [
        aiocache.cached(TTL_SECONDS, namespace=name, **options)(load_section) for name in SECTIONS
    ]


async def create_cashews_functions():
    import cashews

    cache = cashews.Cache()
    cache.setup(URL)
    return [cache(TTL_SECONDS, key=f"{name}:{{id}}")(load_section) for name in SECTIONS]


async def create_glide_functions():
    """Return cache-aside functions on the fastest client, with no protection from races."""
    import glide

    config = glide.GlideClientConfiguration(
        [glide.NodeAddress(ADDRESS.hostname, ADDRESS.port)], request_timeout=5000
    )
    client = await glide.GlideClient.create(config)
    expiry = glide.ExpirySet(glide.ExpiryType.SEC, TTL_SECONDS)

    def create_function(name):
        async def get_section(id):
            if payload := await client.get(f"glide:{name}:{id}"):
                return pickle.loads(payload)
            value = await load_section(id)
            await client.set(f"glide:{name}:{id}", pickle.dumps(value), expiry=expiry)
            return value

        return get_section

    return list(map(create_function, SECTIONS))


FUNCTION_FACTORIES = {
    "keyrail": create_keyrail_functions,
    "aiocache": create_aiocache_functions,
    "cashews": create_cashews_functions,
    "glide": create_glide_functions,
}
cached_functions = []
request_numbers = itertools.count(time.time_ns())


@asynccontextmanager
async def connect_cache(_):
    cached_functions.extend(await FUNCTION_FACTORIES[os.environ["BENCHMARK_LIBRARY"]]())
    yield


application = FastAPI(lifespan=connect_cache)


@application.get("/users/{user_id}")
async def get_user_page(user_id: int) -> dict:
    *user_functions, get_feed = cached_functions
    sections = [await get_section(user_id) for get_section in user_functions]
    await get_feed(next(request_numbers) // REQUESTS_PER_MISS)
    return sections[1]
