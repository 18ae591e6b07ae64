"""Checked by mypy and pyright, never run."""

from typing import assert_type

import keyrail
from keyrail import Function, Pending
from keyrail.commands.admin.records import SlowCommand
from keyrail.integrations.otel import Telemetry

permit = keyrail.permit("SORT", Function("f"), reason="why", ttl=60, max_reply_bytes=1)
keyrail.permit(reason="why", ttl=60, allow_write=True)  # type: ignore[call-arg]
keyrail.connect(observer=Telemetry())


def check_sync_client(db: keyrail.Client) -> None:
    assert_type(db.with_permit(permit).fcall(Function("f", list[int])), list[int])
    assert_type(db.watch("n", lambda transaction: transaction.incr("n")), Pending[int])
    assert_type(db.admin_by_primary()["a"].slowlog_get(), list[SlowCommand])
    assert_type("FUNCTIONS" in db.capabilities, bool)
    db.smembers("k")  # type: ignore[attr-defined]


async def check_async_client(db: keyrail.AsyncClient) -> None:
    async def run_body(transaction: keyrail.AsyncBatch) -> Pending[int]:
        return transaction.incr("n")

    assert_type(await db.with_permit(permit).watch(["n"], run_body), Pending[int])
    assert_type(await db.admin.slowlog_get(), list[SlowCommand])
    assert_type(await db.capabilities, keyrail.Capabilities)
