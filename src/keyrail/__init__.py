"""keyrail: the safe way to use Redis and Valkey from Python.

Start with `keyrail.connect` for a blocking client, `keyrail.connect_async` for an asyncio client,
or `keyrail.Cache` to cache function results. All errors derive from `keyrail.Error`.
"""

import importlib
from typing import TYPE_CHECKING

from keyrail.catalog import Access
from keyrail.client.batch import AsyncBatch, Batch, Pending
from keyrail.client.capabilities import Capabilities
from keyrail.client.clients import AsyncClient, Client
from keyrail.client.connect import connect, connect_async
from keyrail.client.migration_hints import raise_missing_attribute
from keyrail.client.policy.permits import Permit, permit
from keyrail.client.policy.policy import Policy
from keyrail.client.primitives.consumer.consumers import AsyncConsumer, Consumer
from keyrail.client.primitives.consumer.delivery import AsyncDelivery, Delivery
from keyrail.client.primitives.idempotency import AsyncIdempotency, Idempotency
from keyrail.client.primitives.lock import AsyncLock, Lock
from keyrail.client.primitives.rate_limiter import AsyncRateLimiter, RateLimiter, RateLimitResult
from keyrail.client.pubsub.messages import Gap, Message
from keyrail.client.pubsub.subscription import AsyncSubscription, Subscription
from keyrail.commands.base.custom import CustomCommand
from keyrail.commands.base.key import Key, TypedKey, typed
from keyrail.commands.base.script import Function, Script
from keyrail.commands.entries import StreamEntry
from keyrail.errors import (
    ArgumentError,
    AuthError,
    ClosedError,
    ConfigError,
    ConflictError,
    ConnectionFailed,
    CrossSlotError,
    DeadlineExceeded,
    DecodeError,
    Error,
    FingerprintMismatch,
    LockBusy,
    LockLost,
    Outcome,
    Overloaded,
    PolicyError,
    ReplyTooLarge,
    RequestInProgress,
    ServerError,
    Unconfirmed,
    UnsupportedError,
)
from keyrail.serialization.codecs import Codec
from keyrail.transport import LaneStats, Limits
from keyrail.version import VERSION

if TYPE_CHECKING:
    from keyrail.cache import Cache, Region
    from keyrail.integrations.after_commit import after_commit
    from keyrail.integrations.outbox import Outbox, outbox
else:

    def __getattr__(name: str) -> object:
        """Import the cache on first use, because it accounts for 25% of the import time."""
        if name == "redis":
            return importlib.import_module("keyrail.redis")
        if name not in ("cache", "Cache", "Region", "after_commit", "Outbox", "outbox"):
            raise_missing_attribute(name)
        from keyrail.cache import Cache, Region
        from keyrail.integrations.after_commit import after_commit
        from keyrail.integrations.outbox import Outbox, outbox

        globals().update(Cache=Cache, Region=Region, after_commit=after_commit)
        globals().update(Outbox=Outbox, outbox=outbox)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = VERSION

__all__ = [
    "Access",
    "ArgumentError",
    "AsyncBatch",
    "AsyncClient",
    "AsyncConsumer",
    "AsyncDelivery",
    "AsyncIdempotency",
    "AsyncLock",
    "AsyncRateLimiter",
    "AsyncSubscription",
    "AuthError",
    "Batch",
    "Cache",
    "Capabilities",
    "Client",
    "ClosedError",
    "Codec",
    "ConfigError",
    "ConflictError",
    "ConnectionFailed",
    "Consumer",
    "CrossSlotError",
    "CustomCommand",
    "DeadlineExceeded",
    "DecodeError",
    "Delivery",
    "Error",
    "FingerprintMismatch",
    "Function",
    "Gap",
    "Idempotency",
    "Key",
    "LaneStats",
    "Limits",
    "Lock",
    "LockBusy",
    "LockLost",
    "Message",
    "Outbox",
    "Outcome",
    "Overloaded",
    "Pending",
    "Permit",
    "Policy",
    "PolicyError",
    "RateLimitResult",
    "RateLimiter",
    "Region",
    "ReplyTooLarge",
    "RequestInProgress",
    "Script",
    "ServerError",
    "StreamEntry",
    "Subscription",
    "TypedKey",
    "Unconfirmed",
    "UnsupportedError",
    "after_commit",
    "connect",
    "connect_async",
    "outbox",
    "permit",
    "typed",
]
