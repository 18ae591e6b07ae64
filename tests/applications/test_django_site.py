"""A Django site with cache sessions, `cache_page` and REST framework throttling."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import redis

from harness import servers
from harness.calling import wait_until

WORKLOADS = Path(__file__).with_name("workloads")
CART_PATHS = ["/cart", "/async-cart"]


@contextlib.contextmanager
def run_site(cache_url, directory, **variables):
    environment = os.environ | variables
    environment |= {
        "CACHE_URL": cache_url,
        "DATABASE": str(directory / "site.db"),
        "DJANGO_SETTINGS_MODULE": "django_site.settings",
        "PYTHONPATH": os.pathsep.join([str(WORKLOADS), os.environ.get("PYTHONPATH", "")]),
    }
    django_admin, port = [sys.executable, "-m", "django"], servers.find_free_port()
    subprocess.run([*django_admin, "migrate", "-v0"], env=environment, check=True)
    command = [*django_admin, "runserver", "--noreload", f"{servers.HOST}:{port}"]
    with servers.ServerProcess(command, port, environment) as site:
        yield site


@contextlib.contextmanager
def sign_up(site):
    base_url = f"http://{servers.HOST}:{site.port}"
    with httpx.Client(base_url=base_url, timeout=60, trust_env=False) as browser:
        browser.user_id = browser.get("/sign-up").json()["id"]
        browser.get("/cart?note_size=5").raise_for_status()
        yield browser


def is_session_intact(browser, path="/cart"):
    return browser.get(path).json() == {"user": browser.user_id, "note_size": 5}


@pytest.fixture(scope="module")
def redis_server():
    with servers.create_real_server() as server:
        yield server


@pytest.fixture
def admin(redis_server):
    with redis.Redis(port=redis_server.port) as client:
        yield client


@pytest.fixture(scope="module")
def redis_site(redis_server, tmp_path_factory):
    with run_site(redis_server.url, tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture(scope="module")
def memory_site(tmp_path_factory):
    with run_site("memory://", tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture(params=["memory_site", "redis_site"])
def browser(request):
    with sign_up(request.getfixturevalue(request.param)) as browser:
        yield browser


@pytest.fixture
def redis_browser(redis_site):
    with sign_up(redis_site) as browser:
        yield browser


@pytest.mark.parametrize("path", CART_PATHS)
def test_session_is_valid_until_sign_out(browser, path):
    assert is_session_intact(browser, path)
    cookies = dict(browser.cookies)
    browser.get("/sign-out")
    browser.cookies = cookies
    assert browser.get(path).json() == {"user": None, "note_size": 0}


def test_a_page_is_cached_for_each_url(browser):
    editions = [browser.get(path).json()["edition"] for path in ("/news", "/news", "/news?p=2")]
    assert editions[0] == editions[1] != editions[2]


def test_each_user_is_throttled(browser):
    statuses = [browser.get(f"/users/{browser.user_id}").status_code for _ in range(4)]
    assert statuses == [200, 200, 200, 429]


def test_cached_model_is_invalidated_by_id_from_post_data(browser):
    path, name = f"/users/{browser.user_id}", f"renamed-{browser.user_id}"
    assert browser.get(path).json()["username"] != name
    browser.cookies.clear()  # an anonymous POST needs no CSRF token
    assert browser.post(path, data={"id": browser.user_id, "username": name}).json() == {
        "id": browser.user_id,
        "username": name,
    }


@pytest.mark.parametrize("path", CART_PATHS)
def test_oversized_session_update_fails_and_keeps_stored_session(browser, path):
    assert browser.get(f"{path}?note_size=1200000").status_code == 500
    assert is_session_intact(browser)


def test_oversized_new_session_fails_without_retry_loop(redis_browser, redis_site, admin):
    redis_browser.cookies.clear()
    commands_before = admin.info("stats")["total_commands_processed"]
    assert redis_browser.get("/cart?note_size=1200000").status_code == 500
    assert admin.info("stats")["total_commands_processed"] - commands_before < 50
    assert "exceeds Policy.max_value_bytes" in redis_site.log_file.read_text()


@pytest.mark.parametrize("path", CART_PATHS)
def test_short_server_pause_does_not_affect_session(redis_browser, admin, path):
    admin.client_pause(700)
    assert is_session_intact(redis_browser, path)


@pytest.mark.parametrize("path", CART_PATHS)
def test_server_at_maxmemory_fails_session_writes_but_serves_pages(redis_browser, admin, path):
    edition = redis_browser.get("/news").json()
    admin.config_set("maxmemory", 1)
    try:
        assert redis_browser.get(f"{path}?note_size=9").status_code == 500
        assert redis_browser.get("/news").json() == edition
        assert redis_browser.get("/news?uncached").status_code == 200
    finally:
        admin.config_set("maxmemory", 0)
    assert is_session_intact(redis_browser)


@pytest.mark.parametrize(
    "engine", ["django.contrib.sessions.backends.cache", "django_site.sessions"]
)
def test_outage_fails_session_requests_without_losing_session(proxy, tmp_path, engine):
    with run_site(proxy.url, tmp_path, SESSION_ENGINE=engine) as site, sign_up(site) as browser:
        proxy.refuse_connections()
        for path in CART_PATHS:
            response = browser.get(path)
            assert (response.status_code, "set-cookie" in response.headers) == (500, False)
        assert browser.get("/news").status_code == 200
        proxy.listen()
        wait_until(lambda: browser.get("/cart").status_code == 200)
        assert is_session_intact(browser)


def test_cached_db_sessions_remain_readable_during_outage(proxy, tmp_path):
    engine = "django.contrib.sessions.backends.cached_db"
    with run_site(proxy.url, tmp_path, SESSION_ENGINE=engine) as site, sign_up(site) as browser:
        proxy.refuse_connections()
        assert is_session_intact(browser)
