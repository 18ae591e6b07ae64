"""Checked by mypy and pyright, never run. Each `type: ignore` marks an expected error."""

from dataclasses import dataclass
from typing import assert_type

import keyrail


@dataclass
class Job:
    address: str


jobs = keyrail.typed("jobs", Job)


def create_job() -> Job:
    return Job("ann")


async def fetch_job() -> Job:
    return Job("ann")


def check_sync_client(db: keyrail.Client) -> None:
    assert_type(db.rate_limiter("api", limit=100, period=60).hit(7).retry_after, float)
    db.rate_limiter("api", 100, 60, on_outage="deny")  # type: ignore[arg-type]
    assert_type(db.idempotency("jobs").run("id", create_job), Job)
    assert_type(db.idempotency("jobs").run("id", create_job, returns=Job), Job)
    assert_type(db.lock("job", auto_renew=True).lost, bool)
    assert_type(db.consumer("jobs", "mailers").get(1), keyrail.Delivery[str] | None)
    db.xadd(jobs, {"job": Job("ann")}, headers={"traceparent": "00"})
    with db.consumer(jobs, "mailers") as consumer:
        for delivery in consumer:
            assert_type(delivery.fields, dict[str, Job])
            assert_type(delivery.headers, dict[str, str])


async def check_async_client(db: keyrail.AsyncClient) -> None:
    assert_type(await db.rate_limiter("api", 100, 60).hit("ann"), keyrail.RateLimitResult)
    assert_type(await db.idempotency("jobs").run("id", fetch_job), Job)
    assert_type(await db.idempotency("jobs").run("id", create_job), Job)
    async with db.consumer(jobs, "mailers") as consumer:
        async for delivery in consumer:
            async with delivery as entered_delivery:
                assert_type(entered_delivery, keyrail.AsyncDelivery[Job])
