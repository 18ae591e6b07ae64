"""A cache backend for Django: `"BACKEND": "keyrail.django.RedisCache"`."""

from keyrail import extras

extras.require_extra("django")

from keyrail.django.backend import RedisCache  # noqa: E402

__all__ = ["RedisCache"]
