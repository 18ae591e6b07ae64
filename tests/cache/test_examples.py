import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=["memory", "redis"])
def example_url(request, monkeypatch):
    url = "memory://examples" if request.param == "memory" else request.getfixturevalue("redis_url")
    monkeypatch.setenv("KEYRAIL_URL", url)
    monkeypatch.setattr("keyrail.cache.core.DEFAULT_TIMEOUT_SECONDS", 10)  # the machine may be busy


def test_fastapi_example_passes_its_own_tests():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    result = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True)
    assert (result.returncode, "6 passed" in result.stdout) == (0, True), result.stdout


def test_fastapi_example_queues_an_order_on_each_server(example_url):
    example = runpy.run_path(str(EXAMPLES / "fastapi_app.py"))
    order = {"product_id": 1, "email": "customer@example.com"}
    with TestClient(example["app"]) as http, http.websocket_connect("/confirmations") as websocket:
        http.put("/products", json={"id": 1, "name": "Teapot", "price_cents": 2450})
        assert http.post("/orders", json=order, headers={"Idempotency-Key": "a"}).is_success
        assert websocket.receive_json() == order


DJANGO_CLIENT_SCRIPT = """
import django, django.test, django_app, keyrail.cache.core
keyrail.cache.core.DEFAULT_TIMEOUT_SECONDS = 10
django.setup()
client = django.test.Client(SERVER_NAME="localhost")
def get_pages():
    return [client.get(path).json() for path in ("/", "/stock/teapot", "/visits")]

assert get_pages() == [{"teapot": 3}, {"in_stock": 3}, {"visits": 1}]
django_app.stock["teapot"] = 7
assert get_pages() == [{"teapot": 3}, {"in_stock": 3}, {"visits": 2}]
client.post("/stock/teapot/add")
assert get_pages() == [{"teapot": 3}, {"in_stock": 8}, {"visits": 3}]
"""


def test_django_example_caches_and_invalidates(example_url):
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES)}
    subprocess.run([sys.executable, "-c", DJANGO_CLIENT_SCRIPT], env=environment, check=True)
