"""Send calls to servers, and give each call a reply or an error with a known outcome.

The names in `__all__` are the whole interface. Upper layers import no submodule.

    Router      keeps a topology for each process or event loop; `retry` applies the deadline
    Topology    selects the node for a call: standalone, Sentinel or Cluster
    Node        one server: its executors, connecting to it, and its `WriteConfirmer`
    Executor    a `Pool` of exclusive connections, or asyncio's `Multiplexer`
    Connection  matches replies to calls
    Stream      carries bytes: a socket, or the embedded engine

Everything above `Stream` is written once, as coroutines that wait only through a `Runtime`.
"""

from keyrail.transport.call import (
    Call,
    build_internal_call,
    fail_calls,
    get_raw_reply,
    has_error,
    pack_names,
)
from keyrail.transport.connection.node import Node
from keyrail.transport.connection.probe import (
    find_unsupported_specs,
    get_run_id_checksum,
    identify_server,
    probe_capabilities,
)
from keyrail.transport.connection.push_connection import PushConnection
from keyrail.transport.error_replies import convert_unsupported
from keyrail.transport.error_value import (
    CONFIRMATION_OPT_OUT_HINT,
    MALFORMED_REPLY,
    NOT_PRIMARY,
    NOT_SENT,
    REPLY_TIMEOUT,
    ErrorValue,
    TransportError,
    get_certificate_remedy,
    make_timeout_error,
)
from keyrail.transport.factory import create_router, preload_modules
from keyrail.transport.observer import LaneStats, Observer, get_call_error, get_lane_stats
from keyrail.transport.pinned_connection import PinnedConnection
from keyrail.transport.replication.info import parse_attached_replicas
from keyrail.transport.retry import RetryTimer
from keyrail.transport.retry_policy import (
    get_backoff_delay,
    get_retryable_calls,
    inline_ambiguous_script,
)
from keyrail.transport.router import CLOSE_TIMEOUT_SECONDS, Router
from keyrail.transport.runtime import (
    OneShotEvent,
    Runtime,
    WaiterSet,
    iterate_sync,
    list_first_items,
    run_sync,
)
from keyrail.transport.settings import (
    MAX_TIMEOUT_SECONDS,
    ConnectionSettings,
    CredentialsProvider,
    Limits,
    ReadFrom,
    build_settings,
    require_count,
    require_seconds,
)
from keyrail.transport.url import Address, ConnectionTarget, parse_url
from keyrail.transport.watch import Watch

__all__ = [
    "CLOSE_TIMEOUT_SECONDS",
    "CONFIRMATION_OPT_OUT_HINT",
    "MALFORMED_REPLY",
    "MAX_TIMEOUT_SECONDS",
    "NOT_PRIMARY",
    "NOT_SENT",
    "REPLY_TIMEOUT",
    "Address",
    "Call",
    "ConnectionSettings",
    "ConnectionTarget",
    "CredentialsProvider",
    "ErrorValue",
    "LaneStats",
    "Limits",
    "Node",
    "Observer",
    "OneShotEvent",
    "PinnedConnection",
    "PushConnection",
    "ReadFrom",
    "RetryTimer",
    "Router",
    "Runtime",
    "TransportError",
    "WaiterSet",
    "Watch",
    "build_internal_call",
    "build_settings",
    "convert_unsupported",
    "create_router",
    "fail_calls",
    "find_unsupported_specs",
    "get_backoff_delay",
    "get_call_error",
    "get_certificate_remedy",
    "get_lane_stats",
    "get_raw_reply",
    "get_retryable_calls",
    "get_run_id_checksum",
    "has_error",
    "identify_server",
    "inline_ambiguous_script",
    "iterate_sync",
    "list_first_items",
    "make_timeout_error",
    "pack_names",
    "parse_attached_replicas",
    "parse_url",
    "preload_modules",
    "probe_capabilities",
    "require_count",
    "require_seconds",
    "run_sync",
]
