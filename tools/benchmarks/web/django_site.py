"""A Django site whose only view reads four times, writes once and increments a counter."""

import os

from django.conf import settings
from django.core.cache import cache
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path

from benchmarks.django_environment import build_cache_settings
from benchmarks.web import USER_COUNT, VALUE

MENU_KEYS = [f"menu:{index}" for index in range(5)]


def get_user_page(request, user_id):
    page = {
        "settings": cache.get("settings"),
        "profile": cache.get(f"profile:{user_id}"),
        "permissions": cache.get(f"permissions:{user_id}"),
        "menu": cache.get_many(MENU_KEYS),
    }
    cache.set(f"last_visit:{user_id}", VALUE)
    cache.incr(f"visits:{user_id}")
    assert all(page.values())
    return JsonResponse(page["profile"])


def fill_cache():
    cache.set_many(dict.fromkeys(["settings", *MENU_KEYS], VALUE))
    for name, value in [("profile", VALUE), ("permissions", VALUE), ("visits", 0)]:
        cache.set_many({f"{name}:{user_id}": value for user_id in range(USER_COUNT)})


settings.configure(
    SECRET_KEY="benchmark",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    CACHES={
        "default": build_cache_settings(
            os.environ["BENCHMARK_LIBRARY"], os.environ["BENCHMARK_URL"]
        )
    },
)
urlpatterns = [path("users/<int:user_id>", get_user_page)]
application = get_wsgi_application()
fill_cache()
