"""A Django view that enqueues a job in its own SQL transaction, and the worker that runs it.

    export PGDATABASE=shop KEYRAIL_URL=redis://localhost:6379
    keyrail serve --store postgresql:// &
    python examples/outbox_app.py init
    python examples/outbox_app.py worker &
    python examples/outbox_app.py runserver &
    curl -X POST localhost:8000/products/teapot/orders

An order, its job and the invalidation of the cached stock are committed together or not at all,
whichever process crashes.
"""

import os
import socket
import sys
import time

import django
from django.conf import settings
from django.core.management import execute_from_command_line
from django.db import IntegrityError, connection, models, transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

import keyrail

settings.configure(
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
    ROOT_URLCONF=__name__,
    # libpq reads the host, user and password from PGHOST, PGUSER and PGPASSWORD.
    DATABASES={
        "default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
    },
)
django.setup()

cache = keyrail.Cache(namespace="shop")
JOBS = keyrail.typed("jobs:confirmations", int)


class Product(models.Model):
    name = models.SlugField(primary_key=True)
    stock = models.PositiveIntegerField()

    class Meta:
        app_label = "shop"


class Order(models.Model):
    id = models.BigAutoField(primary_key=True)
    product = models.ForeignKey(Product, models.PROTECT)
    is_confirmed = models.BooleanField(default=False)

    class Meta:
        app_label = "shop"


@cache.cached(ttl=3600, name="stock")
def load_stock(name: str) -> int | None:
    return Product.objects.filter(name=name).values_list("stock", flat=True).first()


def get_stock(request, name):
    return JsonResponse({"in_stock": load_stock(name)})


@require_POST
def create_order(request, name):
    try:
        with transaction.atomic():
            order = Order.objects.create(product_id=name)
            with keyrail.outbox(connection, namespace="shop") as batch:
                batch.rpush(JOBS, order.id)
                batch.invalidate(load_stock, name)
            Product.objects.filter(name=name).update(stock=models.F("stock") - 1)
    except IntegrityError:  # the rollback has discarded the job too
        return JsonResponse({"error": "not in stock"}, status=409)
    return JsonResponse({"order": order.id}, status=201)


urlpatterns = [
    path("products/<slug:name>", get_stock),
    path("products/<slug:name>/orders", create_order),
]


def create_tables():
    with connection.schema_editor() as editor:
        editor.create_model(Product)
        editor.create_model(Order)
    Product.objects.create(name="teapot", stock=2)


def run_worker():
    """Confirm orders. Run one worker on each host.

    A job stays in the worker's own list until it is done, so it is run again after a crash.
    """
    db = keyrail.connect(namespace="shop")
    active_jobs = keyrail.typed(f"jobs:active:{socket.gethostname()}", int)
    while True:
        try:
            order_id = db.lindex(active_jobs, 0) or db.blmove(JOBS, active_jobs, timeout=5)
            if order_id is not None:
                Order.objects.filter(id=order_id).update(is_confirmed=True)
                print(f"confirmed order {order_id}", flush=True)
                db.lrem(active_jobs, 1, order_id)
        except keyrail.Error as error:  # such as a failover
            print(error, file=sys.stderr)
            time.sleep(1)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["init"]:
            create_tables()
        case ["worker"]:
            run_worker()
        case _:
            execute_from_command_line(sys.argv)
