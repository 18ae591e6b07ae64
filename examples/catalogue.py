"""A product catalogue over SQLite, read through keyrail's cache and guarded client.

It runs on the embedded engine, or on the server that KEYRAIL_URL names.
"""

import asyncio
import os
import sqlite3
from dataclasses import dataclass
from decimal import Decimal

import keyrail

URL = os.environ.get("KEYRAIL_URL") or "memory://"
NAMESPACE = "keyrail-demo"


@dataclass
class Product:
    id: int
    name: str
    price: Decimal


database = sqlite3.connect(":memory:")
database.execute("CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, price TEXT)")
database.execute("INSERT INTO products VALUES (1, 'Teapot', '24.00')")
queries: list[str] = []
database.set_trace_callback(queries.append)

cache = keyrail.Cache(URL, namespace=NAMESPACE)
basket = keyrail.Key("basket:{user}", Product, ttl=60)  # a family of typed keys


@cache.cached(ttl=60)
async def find_product(id: int) -> Product | None:
    await asyncio.sleep(0.05)  # simulates a remote database's latency
    row = database.execute("SELECT name, price FROM products WHERE id = ?", [id]).fetchone()
    return Product(id, row[0], Decimal(row[1])) if row else None


async def main() -> None:
    await find_product.invalidate(1)  # an earlier run may have left it on a real server

    products = await asyncio.gather(*(find_product(1) for _ in range(200)))
    print(f"{len(products)} concurrent callers caused {len(queries)} query: {products[0]}")

    database.execute("UPDATE products SET price = '19.50' WHERE id = 1")
    await find_product.invalidate(1)
    teapot = await find_product(1)
    assert teapot is not None
    print(f"After the invalidation, the price is {teapot.price}")

    async with (
        keyrail.connect_async(URL, namespace=NAMESPACE) as db,
        db.transaction() as transaction,
    ):
        transaction.delete(basket(user="ann"))
        transaction.rpush(basket(user="ann"), teapot)

    read_only = keyrail.Policy(allow_write=False)
    async with keyrail.connect_async(URL, namespace=NAMESPACE, policy=read_only) as reports:
        print(f"Ann's basket holds {await reports.lrange(basket(user='ann'), 0, -1)}")
        try:
            await reports.delete(basket(user="ann"))
        except keyrail.PolicyError as error:
            print(f"Refused: {error}")

    await cache.aclose()


if __name__ == "__main__":
    asyncio.run(main())
