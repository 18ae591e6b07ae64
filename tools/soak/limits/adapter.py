"""The adapter's limits, against real Redis. See docs/reference/verbs.md."""

import contextlib
from collections.abc import Iterator

import keyrail
from harness.servers import create_real_server
from keyrail.adapter import Adapter
from soak.limits.registry import LimitEnforced, register_limit
from soak.memory_cap import MIB


@contextlib.contextmanager
def _open_adapter() -> Iterator[tuple[Adapter, keyrail.Client]]:
    """Yield an adapter, and a client that can store larger values than the adapter."""
    with (
        create_real_server() as server,
        Adapter(server.url, allow_write=True) as adapter,
        keyrail.connect(server.url, policy=keyrail.Policy(max_value_bytes=32 * MIB)) as db,
    ):
        yield adapter, db


@register_limit("Adapter max_value_bytes", MIB, "max_value_bytes")
def _set_value(size: int) -> None:
    with _open_adapter() as (adapter, db):
        adapter.call("set", ["key", "x" * size])
        assert db.strlen("key") == size


@register_limit("Adapter max_output_bytes", MIB, "truncated", margin=64)
def _get_large_value(size: int) -> None:
    with _open_adapter() as (adapter, db):
        db.set("key", "x" * size)
        if (first_page := adapter.call("get", ["key"])) != "x" * size:
            remainder = adapter.call(first_page["next"]["verb"], first_page["next"]["args"])
            assert first_page["value"] + remainder == "x" * size
            raise LimitEnforced(f"a value of {size} bytes was truncated")


@register_limit("Adapter count", 10_000, "truncated")
def _read_page(count: int) -> None:
    with _open_adapter() as (adapter, db):
        db.rpush("key", *range(count))
        page = adapter.call("lrange", {"key": "key", "count": count})
        assert len(page["items"]) == 10_000
        if page["truncated"]:
            raise LimitEnforced(f"a page with count={count} was truncated")


@register_limit("Adapter max_messages", 10_000, "max_messages")
def _subscribe_with_max_messages(count: int) -> None:
    with _open_adapter() as (adapter, _):
        assert adapter.call("subscribe", ["channel", 0.01, count])["messages"] == []


@register_limit("Adapter timeout_s", 60, "timeout_s")
def _read_with_timeout(seconds: float) -> None:
    with _open_adapter() as (adapter, db):
        db.xadd("key", {"a": 1})
        assert len(adapter.call("xread", {"key": "key", "timeout_s": seconds})["entries"]) == 1
