"""A shop on FastAPI, with a cache, a rate limiter, idempotent orders, a job queue and websockets.

    KEYRAIL_URL=redis://localhost uvicorn examples.fastapi_app:app

Its tests are in test_fastapi_app.py.
"""

import asyncio
import logging
import math
import os
import tempfile
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Request, WebSocket
from pydantic import BaseModel
from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import keyrail

REDIS_URL = os.environ.get("KEYRAIL_URL", "memory://")
DATABASE_URL = os.environ.get("DATABASE_URL") or f"sqlite:///{tempfile.mkdtemp()}/shop.db"

engine = create_engine(DATABASE_URL)
db = keyrail.connect(REDIS_URL, namespace="shop")  # for the endpoints that run in threads
async_db = keyrail.connect_async(REDIS_URL, namespace="shop")
cache = keyrail.Cache(REDIS_URL, namespace="shop", local=1000)

order_limiter = db.rate_limiter("orders", limit=5, period=60, on_outage="allow")
order_idempotency = db.idempotency("orders", ttl=86_400)


class Base(DeclarativeBase):
    pass


class ProductRow(Base):
    __tablename__ = "products"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    price_cents: Mapped[int]


class Product(BaseModel, from_attributes=True):
    id: int
    name: str
    price_cents: int


class Order(BaseModel):
    product_id: int
    email: str


ORDER_STREAM = keyrail.typed("orders", Order)
CONFIRMATIONS = keyrail.typed("confirmations", Order)


@cache.cached(ttl=60, stale=300, tags=["product:{id}"])
def load_product(id: int) -> Product | None:
    with Session(engine) as session:
        row = session.get(ProductRow, id)
        return row and Product.model_validate(row)


@cache.cached(
    ttl=lambda products: 300 if products else 10,
    tags=["product names"],
    result_tags=lambda products: [f"product:{product.id}" for product in products],
)
def search_products(prefix: str) -> list[Product]:
    query = select(ProductRow).where(ProductRow.name.startswith(prefix, autoescape=True))
    with Session(engine) as session:
        return [Product.model_validate(row) for row in session.scalars(query)]


async def confirm_orders(consumer: keyrail.AsyncConsumer[Order]) -> None:
    async for delivery in consumer:
        try:
            async with delivery:  # acknowledges it, or retries it later if the block raises
                await async_db.publish(CONFIRMATIONS, delivery.fields["order"])
        except Exception:
            logging.exception("could not confirm an order")


@asynccontextmanager
async def lifespan(app: FastAPI):
    Base.metadata.create_all(engine)
    with db, cache:
        async with async_db, async_db.consumer(ORDER_STREAM, "confirmers") as consumer:
            worker = asyncio.create_task(confirm_orders(consumer))
            yield
            consumer.stop()
            await worker


app = FastAPI(lifespan=lifespan)


def limit_orders(request: Request) -> None:
    result = order_limiter.hit(request.client.host)
    if not result.allowed:
        raise HTTPException(429, headers={"Retry-After": str(math.ceil(result.retry_after))})


@app.get("/products")
def list_products(prefix: str = "") -> list[Product]:
    return search_products(prefix)


@app.get("/products/{id}")
def get_product(id: int) -> Product:
    if (product := load_product(id)) is None:
        raise HTTPException(404)
    return product


@app.put("/products", status_code=204)
def put_product(product: Product) -> None:
    with Session(engine) as session, session.begin():
        invalidations = keyrail.after_commit(session)
        invalidations.invalidate_tag(cache, f"product:{product.id}")
        row = session.get(ProductRow, product.id)
        if row is None or row.name != product.name:  # it may now match other searches
            invalidations.invalidate_tag(cache, "product names")
        session.merge(ProductRow(**product.model_dump()))


@app.post("/products/refresh")
def refresh_products() -> int:
    """Reload every product into the cache, in one process at a time."""
    try:
        with db.lock("refresh", ttl=10, wait=0, auto_renew=True), Session(engine) as session:
            return len([load_product.refresh(id) for id in session.scalars(select(ProductRow.id))])
    except keyrail.LockBusy:
        raise HTTPException(409, "a refresh is already running") from None


@app.post("/orders", status_code=202, dependencies=[Depends(limit_orders)])
def create_order(order: Order, idempotency_key: Annotated[str, Header()]) -> str:
    """Queue the order once for each Idempotency-Key header, and return its ID."""
    get_product(order.product_id)
    try:
        return order_idempotency.run(
            idempotency_key,
            lambda: db.xadd(ORDER_STREAM, {"order": order}),
            fingerprint=order.model_dump(),
        )
    except keyrail.FingerprintMismatch:
        raise HTTPException(422, "this Idempotency-Key belongs to another order") from None
    except keyrail.Error:
        raise HTTPException(503, "retry with the same Idempotency-Key") from None


@app.websocket("/confirmations")
async def stream_confirmations(websocket: WebSocket) -> None:
    """Send each confirmed order. All websockets share a few connections to Redis."""

    async def forward_messages(subscription: keyrail.AsyncSubscription[Order]) -> None:
        async for item in subscription:
            is_gap = isinstance(item, keyrail.Gap)
            await websocket.send_json({"gap": True} if is_gap else item.data.model_dump())

    async with async_db.subscribe(CONFIRMATIONS) as subscription:
        await websocket.accept()
        forwarder = asyncio.create_task(forward_messages(subscription))
        try:
            async for _ in websocket.iter_text():  # ends when the client disconnects
                pass
        finally:
            forwarder.cancel()
