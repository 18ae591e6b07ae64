"""Convert any keyrail URL to the keyword arguments of a connection pool."""

from dataclasses import replace
from typing import Any

from redis.asyncio.connection import parse_url as parse_stock_asyncio_url
from redis.connection import parse_url as parse_stock_url

from keyrail import transport

_STOCK_SCHEMES = ("redis://", "rediss://", "unix://")
_STRUCTURAL_OPTIONS = ("db", "virtual_host", "host", "port", "path", "master_name")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password", "sentinel_tls")


def parse_url(url: str, *, asynchronous: bool = False) -> dict[str, Any]:
    """Return the pool arguments that `url` specifies. Raises ValueError.

    redis-py parses its own schemes. For the others, the argument `deployment` holds what redis-py's
    arguments cannot express.
    """
    parse_stock = parse_stock_asyncio_url if asynchronous else parse_stock_url
    if isinstance(url, str) and url.lower().startswith(_STOCK_SCHEMES):
        return dict(parse_stock(url))
    target = transport.parse_url(url)
    address = target.addresses[0]
    scheme = "unix" if address.scheme == "unix" else "rediss" if target.tls else "redis"
    query = url.strip().partition("?")[2].partition(";sentinel://")[0]
    arguments: dict[str, Any] = dict(parse_stock(f"{scheme}://?{query}"))
    for name in (*_STRUCTURAL_OPTIONS, *_SENTINEL_OPTIONS):
        arguments.pop(name, None)
    account = {"db": target.db, "username": target.username, "password": target.password}
    arguments |= {name: value for name, value in account.items() if value}
    if address.scheme == "unix":
        arguments["path"] = address.host
    else:
        arguments |= {"host": address.host, "port": address.port}
    if target.topology != "standalone" or address.scheme == "memory":
        options = {name: target.options[name] for name in target.options.keys() & _SENTINEL_OPTIONS}
        arguments["deployment"] = replace(target, db=0, username="", password="", options=options)
    return arguments
