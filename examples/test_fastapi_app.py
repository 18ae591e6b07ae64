"""Run with `pytest examples`. pytest.ini gives the application a server before it is imported."""

import fastapi_app as shop
import pytest
from fastapi.testclient import TestClient

TEAPOT = {"id": 1, "name": "Teapot", "price_cents": 2450}
ORDER = {"product_id": 1, "email": "customer@example.com"}


@pytest.fixture
def http():
    with TestClient(shop.app) as http:
        http.put("/products", json=TEAPOT).raise_for_status()
        yield http
    shop.Base.metadata.drop_all(shop.engine)


def post_order(http, idempotency_key, order=ORDER):
    return http.post("/orders", json=order, headers={"Idempotency-Key": idempotency_key})


def test_price_change_invalidates_every_result_that_contains_the_product(http):
    assert http.get("/products?prefix=Tea").json() == [http.get("/products/1").json()] == [TEAPOT]
    assert http.get("/products?prefix=Cup").json() == []
    http.put("/products", json=TEAPOT | {"price_cents": 1990})
    assert shop.search_products.peek("Cup").status == "fresh"
    assert http.get("/products/1").json()["price_cents"] == 1990
    assert http.get("/products?prefix=Tea").json()[0]["price_cents"] == 1990


def test_new_product_appears_in_cached_searches(http):
    assert (http.get("/products/2").status_code, http.get("/products").json()) == (404, [TEAPOT])
    http.put("/products", json={"id": 2, "name": "Cup", "price_cents": 400})
    assert (http.get("/products/2").status_code, len(http.get("/products").json())) == (200, 2)


def test_repeated_order_is_queued_and_confirmed_once(http, keyrail_client):
    with http.websocket_connect("/confirmations") as websocket:
        assert post_order(http, "a").json() == post_order(http, "a").json()
        assert websocket.receive_json() == ORDER
    assert keyrail_client.xlen("shop:orders") == 1
    assert post_order(http, "a", ORDER | {"email": "other@example.com"}).status_code == 422


def test_sixth_order_in_a_minute_is_rejected(http, keyrail_clock):
    assert [post_order(http, key).status_code for key in "abcdef"] == [202] * 5 + [429]
    keyrail_clock.advance(60)
    assert post_order(http, "f").status_code == 202


def test_refresh_runs_in_one_process_at_a_time(http):
    with shop.db.lock("refresh"):
        assert http.post("/products/refresh").status_code == 409
    assert http.post("/products/refresh").json() == 1
    assert shop.load_product.peek(1).status == "fresh"


def test_products_are_served_during_an_outage_and_orders_are_refused(http, keyrail_outage):
    with keyrail_outage():
        assert http.get("/products/1").json() == TEAPOT
        assert post_order(http, "a").status_code == 503
    assert post_order(http, "a").status_code == 202
