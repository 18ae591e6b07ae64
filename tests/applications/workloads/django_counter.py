import os

from django.core.cache.backends.redis import RedisCache

cache = RedisCache(os.environ["REDIS_URL"], {})
if cache.add("leader", os.getpid()):
    cache.incr("leaders")
for _ in range(200):
    cache.incr("visits")
