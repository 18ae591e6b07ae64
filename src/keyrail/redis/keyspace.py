"""Commands that take several calls, because of a namespace or a Cluster.

Under a namespace, DBSIZE and FLUSHDB iterate with SCAN, so that they do not block a server that
others share. In a Cluster, a command about all keys or all scripts goes to every primary, and DEL
is split by key.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

from keyrail.catalog import CommandSpec
from keyrail.errors import Error, Outcome
from keyrail.protocol.hash_slots import get_key_slot
from keyrail.protocol.packing import pack_arguments
from keyrail.redis.calls import CallCodec
from keyrail.redis.exceptions import build_refusal, convert_error
from keyrail.redis.guard import RawCommandGuard
from keyrail.redis.specs import get_specs
from keyrail.transport import Call, ErrorValue, Router, TransportError, get_raw_reply, pack_names

MULTI_SLOT_SPECS = get_specs("DEL", "UNLINK")
_SCANNING_SPECS = get_specs("DBSIZE", "FLUSHDB")
_SCAN_COUNT = 1000


def _get_first_reply(replies: list[Any]) -> Any:
    return replies[0]


_REPLY_MERGERS: dict[str, Callable[[list[Any]], Any]] = {
    "DBSIZE": sum,
    "KEYS": lambda replies: [key for keys in replies for key in keys],
    "SCRIPT EXISTS": lambda replies: list(map(min, zip(*replies, strict=True))),
    **dict.fromkeys(["FLUSHALL", "FLUSHDB", "SCRIPT FLUSH", "SCRIPT LOAD"], _get_first_reply),
    **dict.fromkeys(
        ["FUNCTION DELETE", "FUNCTION FLUSH", "FUNCTION LOAD", "FUNCTION RESTORE"], _get_first_reply
    ),
}


def get_composite_specs(guard: RawCommandGuard | None, is_cluster: bool) -> frozenset[CommandSpec]:
    """Return the commands that always need `send_composite_call`."""
    if is_cluster:
        return get_specs("SCAN", *_REPLY_MERGERS)
    return _SCANNING_SPECS if guard and guard.is_confined else frozenset()


async def send_composite_call(
    router: Router, codec: CallCodec, call: Call[Any], timeout: float
) -> None:
    """Set the `reply` of `call` by sending the calls that it stands for, each within `timeout`."""
    if call.spec in _SCANNING_SPECS and codec.guard and codec.guard.is_confined:
        if call.spec.name == "DBSIZE":  # SCAN may return a key twice
            call.reply = len({key async for page in _scan(router, codec, timeout) for key in page})
        else:
            await _unlink_visible_keys(router, codec, call, timeout)
    elif call.spec in MULTI_SLOT_SPECS:
        await _delete_keys(router, call, timeout)
    elif call.spec.name == "SCAN":
        await _scan_cluster(router, call, timeout)
    else:
        await _send_to_primaries(router, call, timeout)


async def _scan(router: Router, codec: CallCodec, timeout: float) -> AsyncIterator[list[bytes]]:
    """Yield pages of the keys that the client can see, without the namespace."""
    cursor = b"0"
    while True:
        call = codec.build_call(("SCAN", cursor, "COUNT", _SCAN_COUNT))
        if router.settings.target.topology == "cluster":
            await _scan_cluster(router, call, timeout)
        else:
            await router.send_call(call, timeout)
        cursor, keys = codec.convert_reply(call, disable_decoding=True)
        yield keys
        if cursor == b"0":
            return


async def _unlink_visible_keys(
    router: Router, codec: CallCodec, call: Call[Any], timeout: float
) -> None:
    has_deleted_keys = False
    try:
        async for keys in _scan(router, codec, timeout):
            if keys:
                unlink = codec.build_call(("UNLINK", *keys))
                await _delete_keys(router, unlink, timeout)
                codec.convert_reply(unlink)
                has_deleted_keys = True
    except Exception as error:
        if has_deleted_keys:
            error.outcome = Outcome.UNKNOWN  # type: ignore[attr-defined]
        raise
    call.reply = b"OK"


async def _delete_keys(router: Router, call: Call[Any], timeout: float) -> None:
    name, *keys = call.args
    keys_by_slot: dict[int, list[Any]] = {}
    if router.settings.target.topology == "cluster":
        for key in keys:
            keys_by_slot.setdefault(get_key_slot(key), []).append(key)
    if len(keys_by_slot) < 2:
        await router.send_call(call, timeout)
        return
    all_args = [(name, *slot_keys) for slot_keys in keys_by_slot.values()]
    slot_calls = [Call(call.spec, args, pack_names(args), get_raw_reply) for args in all_args]
    await router.send_calls(slot_calls, False, timeout)
    _merge_replies(call, slot_calls, sum)


async def _scan_cluster(router: Router, call: Call[Any], timeout: float) -> None:
    try:
        cursor = int(call.args[1])
    except (IndexError, ValueError):
        raise build_refusal("SCAN", "the cursor must be an integer") from None
    try:
        cursor, keys = await router.scan_cluster(cursor, partial(_build_node_scan, call), timeout)
    except Error as error:
        raise convert_error(error) from None
    call.reply = [b"%d" % cursor, keys]


def _build_node_scan(call: Call[Any], cursor: int) -> Call[tuple[int, list[bytes]]]:
    args = (call.args[0], cursor, *call.args[2:])
    return Call(call.spec, args, pack_arguments(args), lambda reply: (int(reply[0]), reply[1]))


async def _send_to_primaries(router: Router, call: Call[Any], timeout: float) -> None:
    try:
        nodes = await router.get_primaries(router.get_deadline(timeout))
    except TransportError as error:
        call.reply, call.address = error.value, router.name
        return
    node_calls = [copy(call) for _ in nodes]
    await router.get_runtime().gather(
        [
            partial(router.send_to_node, node, [node_call], timeout)
            for node, node_call in zip(nodes, node_calls, strict=True)
        ]
    )
    _merge_replies(call, node_calls, _REPLY_MERGERS[call.spec.name])


def _merge_replies(
    call: Call[Any], parts: Sequence[Call[Any]], merge: Callable[[list[Any]], Any]
) -> None:
    """Set the reply of `call` to `merge` of those of `parts`, or to the first error among them."""
    failed_parts = [part for part in parts if type(part.reply) is ErrorValue]
    call.address = (failed_parts or parts)[0].address
    if not failed_parts:
        call.reply = merge([part.reply for part in parts])
    elif len(failed_parts) == len(parts) and len({part.reply.outcome for part in parts}) == 1:
        call.reply = parts[0].reply
    else:
        call.reply = failed_parts[0].reply.with_outcome(Outcome.UNKNOWN)
