"""A one-file Django site whose cache is keyrail.

KEYRAIL_URL=redis://localhost python examples/django_app.py runserver
"""

import os
import secrets
import sys

from django.conf import settings
from django.core.cache import cache
from django.core.management import execute_from_command_line
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.cache import cache_page
from django.views.decorators.http import require_POST

settings.configure(
    # Every process that shares the cache needs the same key.
    SECRET_KEY=os.environ.get("SECRET_KEY") or secrets.token_urlsafe(),
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
    ROOT_URLCONF=__name__,
    CACHES={
        "default": {
            "BACKEND": "keyrail.django.RedisCache",
            "LOCATION": os.environ.get("KEYRAIL_URL", "memory://"),
            "KEY_PREFIX": "shop",
            "OPTIONS": {"max_loads": 32},
        }
    },
)

stock = {"teapot": 3}  # represents a database table


def get_stock(request, name):
    stock_count = cache.get_or_set(f"stock:{name}", lambda: stock.get(name, 0), 60)
    return JsonResponse({"in_stock": stock_count})


@require_POST
def restock(request, name):
    stock[name] = stock.get(name, 0) + 1
    cache.delete(f"stock:{name}")  # with a real database: in transaction.on_commit
    return JsonResponse({})


async def count_visit(request):
    await cache.aadd("visits", 0, None)
    return JsonResponse({"visits": await cache.aincr("visits")})


@cache_page(60)
def list_stock(request):
    return JsonResponse(stock)


urlpatterns = [
    path("", list_stock),
    path("visits", count_visit),
    path("stock/<slug:name>", get_stock),
    path("stock/<slug:name>/add", restock),
]

if __name__ == "__main__":
    execute_from_command_line(sys.argv)
