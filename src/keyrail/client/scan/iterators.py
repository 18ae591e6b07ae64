"""Scan the keyspace or one collection, a page at a time.

An element that exists for the whole scan is returned at least once, and may be returned again.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from functools import partial

from keyrail.client.core import ClientCore
from keyrail.client.scan.cursors import fetch_page, scan_keyspace
from keyrail.commands import collection_scans
from keyrail.commands.base.command import Command, R
from keyrail.commands.base.key import KeyOf, T
from keyrail.errors import ReplyTooLarge

Pages = AsyncGenerator[Iterable[T], None]

DEFAULT_SCAN_COUNT = 1000


async def scan(
    core: ClientCore,
    cursor: int = 0,
    match: str | None = None,
    count: int = DEFAULT_SCAN_COUNT,
    type: str | None = None,
) -> tuple[int, list[str]]:
    """Return the next cursor, which is 0 at the end, and a page of keys that the policy allows.

    Args:
        cursor: 0 to start a scan, or the cursor that the previous call returned.
        match: A glob pattern that the keys must match.
        count: How many keys the server examines, so a page may be empty before the end.
        type: The Redis type that the keys must have, such as "hash".
    """
    return await scan_keyspace(core, cursor, match, count, type)


async def scan_iter(
    core: ClientCore,
    match: str | None = None,
    count: int = DEFAULT_SCAN_COUNT,
    type: str | None = None,
) -> Pages[str]:
    """Iterate over the keys in the namespace that the policy allows, on every primary."""
    async for keys in _iterate_pages(
        lambda cursor, page_size: scan_keyspace(core, cursor, match, page_size, type), count
    ):
        yield keys


async def hscan_iter(
    core: ClientCore, key: KeyOf[T], match: str | None = None, count: int = DEFAULT_SCAN_COUNT
) -> Pages[tuple[str, T]]:
    """Iterate over the (field, value) pairs of a hash."""
    async for page in _iterate_collection_pages(
        core, lambda page_size, cursor: collection_scans.hscan(key, cursor, match, page_size), count
    ):
        yield page.items()


async def sscan_iter(
    core: ClientCore, key: KeyOf[T], match: str | None = None, count: int = DEFAULT_SCAN_COUNT
) -> Pages[T]:
    """Iterate over the members of a set."""
    async for page in _iterate_collection_pages(
        core, lambda page_size, cursor: collection_scans.sscan(key, cursor, match, page_size), count
    ):
        yield page


async def zscan_iter(
    core: ClientCore, key: KeyOf[T], match: str | None = None, count: int = DEFAULT_SCAN_COUNT
) -> Pages[tuple[T, float]]:
    """Iterate over the (member, score) pairs of a sorted set, in no particular order."""
    async for page in _iterate_collection_pages(
        core, lambda page_size, cursor: collection_scans.zscan(key, cursor, match, page_size), count
    ):
        yield page


def _iterate_collection_pages(
    core: ClientCore, build_command: Callable[[int, int], Command[tuple[int, R]]], count: int
) -> AsyncGenerator[R, None]:
    """Yield the pages of one collection. `build_command` takes a page size and a node cursor."""
    return _iterate_pages(
        lambda cursor, page_size: fetch_page(core, cursor, partial(build_command, page_size)), count
    )


async def _iterate_pages(
    fetch: Callable[[int, int], Awaitable[tuple[int, R]]], count: int
) -> AsyncGenerator[R, None]:
    """Yield each page. A page over `max_reply_bytes` is requested again with a smaller `count`."""
    cursor = 0
    while True:
        try:
            cursor, page = await fetch(cursor, count)
        except ReplyTooLarge:
            if count <= 1:
                raise
            count = max(1, count // 8)
            continue
        yield page
        if not cursor:
            return
