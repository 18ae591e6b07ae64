"""Handle the commands that a proxy such as Envoy accepts but executes incorrectly.

It routes a command by its first argument, so other keys can end up on the wrong shard. It runs a
transaction even if one of its commands was refused, and ignores WATCH. It splits MGET into GETs,
and puts their errors inside the reply. A SCRIPT LOAD through it may not reach a shard before the
EVALSHA that follows.
"""

from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from keyrail.catalog import Access, CommandSpec
from keyrail.errors import Outcome, ServerError, UnsupportedError
from keyrail.protocol.hash_slots import get_hash_tag
from keyrail.transport.call import Call, build_internal_call, fail_calls
from keyrail.transport.connection.connection import Connection
from keyrail.transport.connection.node import Node, PoolType
from keyrail.transport.connection.pool import Checkout
from keyrail.transport.error_replies import convert_unsupported
from keyrail.transport.error_value import MALFORMED_REPLY, ErrorValue, TransportError
from keyrail.transport.retry_policy import convert_evalsha_to_eval

SHARD_COUNT_TTL_SECONDS = 5.0

WATCH_UNSUPPORTED = ErrorValue(
    UnsupportedError,
    Outcome.NOT_RUN,
    "the server is a proxy, which accepts WATCH but does not detect conflicts: use a script",
)
_SPLIT_BY_PROXY = {"MGET", "MSET", "DEL", "UNLINK", "EXISTS", "TOUCH"}
_ROUTING_ARGUMENT = {"EVAL": 3, "EVALSHA": 3, "OBJECT": 2}  # 1 for every other command
_CROSS_SHARD = ErrorValue(
    ServerError,
    Outcome.NOT_RUN,
    "CROSSSLOT the server is a proxy over several shards, and would send all of these keys to the "
    "shard of the first: give them one hash tag, as in {user:1}:a and {user:1}:b",
)

_connected_nodes: WeakSet[Node] = WeakSet()
"""A server without HELLO leaves `Node.hello` empty, as it is before the first connection."""
_shard_counts: WeakKeyDictionary[Node, tuple[float, int | None]] = WeakKeyDictionary()


def allows_fast_path(node: Node, spec: CommandSpec) -> bool:
    """Return whether a single call of the command `spec` may skip this module's checks."""
    return is_known_server(node) or not _needs_inspection(spec)


def is_known_server(node: Node) -> bool:
    """Return whether `node` is known not to be a proxy, so that its calls need no check."""
    return b"proxy" not in node.hello if node.hello else node in _connected_nodes


def _needs_inspection(spec: CommandSpec) -> bool:
    return spec.name == "SCAN" or (bool(spec.keys) and spec.keys.single_index != 1)


async def get_shard_count(node: Node, deadline: float) -> int | None:
    """Return the number of shards behind the proxy `node`, or None if it does not report it.

    Raises TransportError, always `not_run`.
    """
    expires_at, shard_count = _shard_counts.get(node, (0.0, None))
    if monotonic() < expires_at:
        return shard_count
    roles = await _query_proxy(node, Access.ORDINARY, build_internal_call("ROLE"), deadline)
    if type(roles) is ErrorValue and roles.is_transient:
        if not expires_at:
            raise TransportError(roles.with_outcome(Outcome.NOT_RUN))
    else:  # while a shard is down, the previous count stands
        is_list_of_roles = type(roles) is list and all(type(role) is list for role in roles)
        shard_count = len(roles) if is_list_of_roles else None
    _shard_counts[node] = monotonic() + SHARD_COUNT_TTL_SECONDS, shard_count
    return shard_count


async def filter_routable_calls(
    node: Node, access: Access, calls: Sequence[Call[Any]], atomic: bool, deadline: float
) -> Sequence[Call[Any]]:
    """Return the calls that `node` will route correctly, and set an error on the others.

    For a proxy, an EVALSHA that is sent with other calls is rewritten as EVAL. Raises
    TransportError.
    """
    if atomic:
        has_mixed_tags = len(set[bytes]().union(*map(_get_hash_tags, calls))) > 1
        error_value = (
            _CROSS_SHARD
            if has_mixed_tags
            else next(filter(None, map(_get_routing_error, calls)), None)
        )
        errors = dict.fromkeys(calls, error_value) if error_value else {}
    else:
        errors = {call: error_value for call in calls if (error_value := _get_routing_error(call))}
    is_group = atomic or len(calls) > 1
    preloaded_calls = [call for call in calls if call.script and (is_group or call.follow_up_calls)]
    if (errors or atomic or preloaded_calls) and not node.hello:
        # The handshake identifies a proxy.
        await _query_proxy(node, access, build_internal_call("PING"), deadline)
        _connected_nodes.add(node)
    if not node.is_proxy:
        return calls
    for call in preloaded_calls:  # after NOSCRIPT it could only be resent out of order
        convert_evalsha_to_eval(call)
    if not errors:
        return calls
    try:
        if await get_shard_count(node, deadline) == 1:
            return calls
    except TransportError as error:
        errors = dict.fromkeys(errors, error.value)
    for call, error_value in errors.items():
        call.reply = error_value
    return [call for call in calls if call not in errors]


def inspect_replies(node: Node, calls: Sequence[Call[Any]]) -> None:
    """If `node` is a proxy, normalize each MGET reply in `calls`.

    An element error other than WRONGTYPE becomes the reply of the whole call. Otherwise each
    WRONGTYPE element becomes None.
    """
    if not node.hello and type(calls[0].reply) is not ErrorValue:
        _connected_nodes.add(node)
    if not node.is_proxy:
        return
    for call in calls:
        if call.spec.name == "MGET" and type(reply := call.reply) is list:
            errors = [item for item in reply if type(item) is ErrorValue]
            if error_value := next((error for error in errors if error.code != "WRONGTYPE"), None):
                call.reply = error_value
            elif errors:
                call.reply = [None if type(item) is ErrorValue else item for item in reply]


async def exchange_transaction(
    node: Node, access: Access, calls: Sequence[Call[Any]], deadline: float
) -> None:
    """Send `calls`, which end in EXEC, but send EXEC only if every command was queued.

    It uses a dedicated connection, because Envoy refuses MULTI until the previous EXEC on the same
    connection has its reply.
    """
    pool, checkout = node.get_pool(PoolType.TRANSACTION, access), Checkout()
    try:
        await _run_transaction(await pool.acquire(checkout, deadline), calls, deadline)
    except TransportError as error:
        fail_calls(calls, error.value)
    finally:
        pool.release(checkout)


async def _run_transaction(
    connection: Connection, calls: Sequence[Call[Any]], deadline: float
) -> None:
    if connection.transaction_error:
        raise TransportError(connection.transaction_error)
    *prefix, commit = calls
    body = commit.transaction_calls
    await connection.exchange(prefix, deadline)
    # Closing the connection discards the transaction.
    is_intact, connection.is_reusable = connection.is_reusable, False
    if refused_call := next((call for call in body if type(call.reply) is ErrorValue), None):
        raise TransportError(convert_unsupported(refused_call).with_outcome(Outcome.NOT_RUN))
    if not is_intact:
        raise TransportError(MALFORMED_REPLY.with_outcome(Outcome.NOT_RUN))
    await connection.exchange([commit], deadline)
    is_queued = [call.reply == b"QUEUED" for call in body]  # it answers PING and ECHO at once
    if type(commit.reply) is list and len(commit.reply) == sum(is_queued):
        next_result = partial(next, iter(commit.reply))
        commit.reply = [
            next_result() if was_queued else call.reply
            for call, was_queued in zip(body, is_queued, strict=True)
        ]


def _get_routing_error(call: Call[Any]) -> ErrorValue | None:
    """Return the error for `call` if a proxy over several shards would misroute it."""
    spec = call.spec
    if spec.name in _SPLIT_BY_PROXY or not _needs_inspection(spec):
        return None
    positions = spec.keys.find_indexes(call.args)
    routing_index = _ROUTING_ARGUMENT.get(spec.name.partition(" ")[0], 1)
    if spec.name == "SCAN" or (positions and positions[0] != routing_index):
        reason = (
            f"the server is a proxy over several shards, where {spec.name} would omit keys: "
            "connect to the shards directly"
        )
        return ErrorValue(UnsupportedError, Outcome.NOT_RUN, reason)
    return _CROSS_SHARD if len(_get_hash_tags(call)) > 1 else None


def _get_hash_tags(call: Call[Any]) -> set[bytes]:
    return {get_hash_tag(call.args[index]) for index in call.spec.keys.find_indexes(call.args)}


async def _query_proxy(node: Node, access: Access, call: Call[Any], deadline: float) -> Any:
    """Return the reply to `call`, even an error reply. Raise TransportError if there is none."""
    await node.get_executor(PoolType.REGULAR, access).exchange([call], deadline)
    if type(call.reply) is ErrorValue and not call.reply.is_provisional:
        raise TransportError(call.reply.with_outcome(Outcome.NOT_RUN))
    return call.reply
