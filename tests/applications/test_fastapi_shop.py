"""Tests that a FastAPI service returns the same responses from its cache and its database."""

import importlib
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import event

pytestmark = pytest.mark.parametrize("url", ["memory", "redis"], indirect=True)


@pytest.fixture
def shop(url, tmp_path, monkeypatch):
    """The application's module, imported with new settings."""
    monkeypatch.setenv("SHOP_CACHE_URL", url)
    monkeypatch.setenv("SHOP_DATABASE_URL", f"sqlite:///{tmp_path}/shop.db")
    monkeypatch.setenv("SHOP_SECRET_KEY", "secret")
    monkeypatch.syspath_prepend(Path(__file__).with_name("workloads"))
    yield importlib.import_module("fastapi_shop")
    del sys.modules["fastapi_shop"]


@pytest.fixture
def http(shop):
    with TestClient(shop.app) as http:
        http.post("/users", json={"email": "ann@example.com"}).raise_for_status()
        for title, price in [("Teapot", "24.50"), ("Cup", "4.00")]:
            http.post("/users/1/items", json={"title": title, "price": price}).raise_for_status()
        yield http


@pytest.fixture
def queries(shop, http):
    statements = []
    event.listen(shop.engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    return statements


def test_a_repeated_request_gets_the_same_response_without_a_query(http, queries):
    for path in ("/users/1", "/items/1", "/items", "/items?min_price=10", "/summary", "/items/9"):
        miss_response = http.get(path)
        assert miss_response.status_code == (404 if path == "/items/9" else 200)
        assert queries
        queries.clear()
        hit_response = http.get(path)
        assert (hit_response.status_code, hit_response.content, queries) == (
            miss_response.status_code,
            miss_response.content,
            [],
        )
    assert list(http.get("/summary").json()) == ["item_count", "homepage", "generated_at"]


def test_a_write_is_visible_in_every_cached_response(http):
    def read_prices():
        return (
            http.get("/items/1").json()["price"],
            http.get("/users/1").json()["items"][0]["price"],
            [item["price"] for item in http.get("/items?min_price=20").json()],
        )

    assert read_prices() == ("24.50", "24.50", ["24.50"])
    http.patch("/items/1", json={"price": "19.90"}).raise_for_status()
    assert read_prices() == ("19.90", "19.90", [])


def test_created_row_invalidates_cached_not_found_result(http):
    assert (http.get("/users/2").status_code, http.get("/items/3").status_code) == (404, 404)
    assert http.get("/summary").json()["item_count"] == 2
    http.post("/users", json={"email": "bea@example.com"}).raise_for_status()
    http.post("/users/2/items", json={"title": "Jug", "price": "9.00"}).raise_for_status()
    assert http.get("/users/2").json()["items"] == [http.get("/items/3").json()]
    assert http.get("/summary").json()["item_count"] == 3
