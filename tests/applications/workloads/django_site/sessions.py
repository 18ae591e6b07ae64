"""A session engine with a custom key prefix."""

from django.contrib.sessions.backends import cache


class SessionStore(cache.SessionStore):
    cache_key_prefix = "site.sessions."
