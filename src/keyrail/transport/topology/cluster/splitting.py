"""Split a multi-key read into one call for each slot, and merge the replies."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from keyrail.catalog import COMMAND_SPECS
from keyrail.protocol.hash_slots import get_key_slot
from keyrail.transport.call import Call, get_raw_reply, pack_names
from keyrail.transport.error_value import MALFORMED_REPLY, ErrorValue, make_reply_size_error
from keyrail.transport.topology.base import Split

_MGET = COMMAND_SPECS["MGET"]
_SPLITTABLE = frozenset({_MGET, COMMAND_SPECS["EXISTS"], COMMAND_SPECS["TOUCH"]})


class SlotCall(Call[Any], kw_only=True, eq=False):
    slot: int


class _SplitCall(NamedTuple):
    original: Call[Any]
    slot_calls: list[SlotCall]
    slots: list[int]
    """The slot of each key of the original call."""


def split_calls(calls: Sequence[Call[Any]], max_reply_bytes: int) -> Split | None:
    splits = {
        call: split_call
        for call in calls
        if call.spec in _SPLITTABLE and (split_call := _split_call(call))
    }
    if not splits:
        return None
    slot_calls = [
        slot_call
        for call in calls
        for slot_call in (splits[call].slot_calls if call in splits else (call,))
    ]
    return Split(slot_calls, partial(_merge_replies, list(splits.values()), max_reply_bytes))


def _split_call(call: Call[Any]) -> _SplitCall | None:
    spec, (name, *keys) = call.spec, call.args
    slots = list(map(get_key_slot, keys))
    keys_by_slot: dict[int, list[Any]] = {slot: [name] for slot in slots}
    if len(keys_by_slot) < 2:
        return None
    for slot, key in zip(slots, keys, strict=True):
        keys_by_slot[slot].append(key)
    slot_calls = [
        SlotCall(spec, args, pack_names(args), get_raw_reply, slot=slot)
        for slot, args in zip(keys_by_slot, map(tuple, keys_by_slot.values()), strict=True)
    ]
    return _SplitCall(call, slot_calls, slots)


def _merge_replies(splits: list[_SplitCall], max_reply_bytes: int) -> None:
    for split_call in splits:
        failed_call = next(
            (
                slot_call
                for slot_call in split_call.slot_calls
                if type(slot_call.reply) is ErrorValue
            ),
            None,
        )
        split_call.original.address = (failed_call or split_call.slot_calls[0]).address
        try:
            split_call.original.reply = (
                failed_call.reply
                if failed_call
                else _merge_slot_replies(split_call, max_reply_bytes)
            )
        except (TypeError, LookupError, AttributeError):
            split_call.original.reply = MALFORMED_REPLY


def _merge_slot_replies(split_call: _SplitCall, max_reply_bytes: int) -> object:
    if split_call.original.spec is not _MGET:
        return sum(slot_call.reply for slot_call in split_call.slot_calls)
    # The usual case: no two keys share a slot.
    if len(split_call.slot_calls) == len(split_call.slots):
        values = [slot_call.reply[0] for slot_call in split_call.slot_calls]
    else:
        replies = {slot_call.slot: slot_call.reply[::-1] for slot_call in split_call.slot_calls}
        values = [replies[slot].pop() for slot in split_call.slots]
    return (
        make_reply_size_error(max_reply_bytes)
        if sum(map(len, filter(None, values))) > max_reply_bytes
        else values
    )
