"""The guarded client, blocking and asyncio.

This module is the client's internal API. The layers above it (the cache, the Django backend, the
adapter, the CLI, the integrations and the doctor) import only these names, and neither a submodule
nor `keyrail.transport`. Users import from `keyrail` itself.
"""

from keyrail.client.batch import Pending
from keyrail.client.clients import AsyncClient, Client, get_core
from keyrail.client.connect import (
    DEFAULT_TIMEOUT_SECONDS,
    ClientOptions,
    ConnectionOptions,
    create_core,
    restore_core,
)
from keyrail.client.core import ClientCore
from keyrail.client.core_pair import CorePair
from keyrail.client.facades import BatchCommands
from keyrail.client.policy.acl import (
    DEFAULT_SERVER_VERSION,
    get_account_names,
    get_allowed_commands,
    render_acl_file,
)
from keyrail.client.policy.guard import Guard, build_namespace_prefix
from keyrail.client.policy.policy import MIB, Policy
from keyrail.client.policy.validation import validate_command
from keyrail.client.primitives.lock import Lock
from keyrail.client.pubsub.listener import PubSubListener
from keyrail.client.pubsub.messages import Gap
from keyrail.client.scan.cursors import build_scan_command, scan_keyspace
from keyrail.client.scan.iterators import scan_iter
from keyrail.transport import (
    CLOSE_TIMEOUT_SECONDS,
    CONFIRMATION_OPT_OUT_HINT,
    NOT_PRIMARY,
    REPLY_TIMEOUT,
    Address,
    Call,
    ConnectionSettings,
    ConnectionTarget,
    ErrorValue,
    LaneStats,
    Limits,
    Node,
    OneShotEvent,
    PushConnection,
    Router,
    Runtime,
    TransportError,
    WaiterSet,
    build_internal_call,
    fail_calls,
    find_unsupported_specs,
    get_call_error,
    get_certificate_remedy,
    get_lane_stats,
    get_raw_reply,
    identify_server,
    list_first_items,
    make_timeout_error,
    parse_attached_replicas,
    parse_url,
    require_count,
    require_seconds,
    run_sync,
)

__all__ = [
    "CLOSE_TIMEOUT_SECONDS",
    "CONFIRMATION_OPT_OUT_HINT",
    "DEFAULT_SERVER_VERSION",
    "DEFAULT_TIMEOUT_SECONDS",
    "MIB",
    "NOT_PRIMARY",
    "REPLY_TIMEOUT",
    "Address",
    "AsyncClient",
    "BatchCommands",
    "Call",
    "Client",
    "ClientCore",
    "ClientOptions",
    "ConnectionOptions",
    "ConnectionSettings",
    "ConnectionTarget",
    "CorePair",
    "ErrorValue",
    "Gap",
    "Guard",
    "LaneStats",
    "Limits",
    "Lock",
    "Node",
    "OneShotEvent",
    "Pending",
    "Policy",
    "PubSubListener",
    "PushConnection",
    "Router",
    "Runtime",
    "TransportError",
    "WaiterSet",
    "build_internal_call",
    "build_namespace_prefix",
    "build_scan_command",
    "create_core",
    "fail_calls",
    "find_unsupported_specs",
    "get_account_names",
    "get_allowed_commands",
    "get_call_error",
    "get_certificate_remedy",
    "get_core",
    "get_lane_stats",
    "get_raw_reply",
    "identify_server",
    "list_first_items",
    "make_timeout_error",
    "parse_attached_replicas",
    "parse_url",
    "render_acl_file",
    "require_count",
    "require_seconds",
    "restore_core",
    "run_sync",
    "scan_iter",
    "scan_keyspace",
    "validate_command",
]
