"""Select the failed calls to retry, compute the backoff delay, and rewrite calls for a retry."""

import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import inf
from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.blocking import find_timeout_indexes, get_timeout_scale
from keyrail.errors import Outcome
from keyrail.transport.call import Call, pack_names
from keyrail.transport.error_replies import can_return_error
from keyrail.transport.error_value import ErrorValue

_MIN_BLOCK_SECONDS = 0.002  # Redis 6.2 truncates 0.001 to 0, which means no timeout
_INITIAL_BACKOFF_SECONDS = 0.005
_MAX_BACKOFF_SECONDS = 0.25
_random = random.SystemRandom()  # does not disturb the application's seeded generator


def get_backoff_delay(failure_count: int) -> float:
    """Return the seconds to wait after `failure_count` consecutive failures, with jitter."""
    delay = min(_MAX_BACKOFF_SECONDS, _INITIAL_BACKOFF_SECONDS * 2.0 ** min(failure_count, 10))
    return delay * _random.uniform(0.5, 1)


def get_retryable_calls(
    calls: Sequence[Call[Any]],
    atomic: bool,
    get_ordering_keys: Callable[[Call[Any]], Iterable[Hashable]],
) -> list[Call[Any]]:
    """Return those of one caller's `calls` that are safe to retry, in their original order.

    A write must be known not to have run. No call may be moved after a later one that has or may
    have taken effect, unless both only read or `get_ordering_keys` gives them no key in common.
    `atomic` calls are retried all together or not at all.
    """
    retryable_calls: list[Call[Any]] = []
    later_keys: set[Hashable] = set()
    later_write_keys: set[Hashable] = set()
    for call in reversed(calls):
        error_value, keys = call.reply, list(get_ordering_keys(call))
        is_not_run = type(error_value) is ErrorValue and error_value.outcome is Outcome.NOT_RUN
        is_safe = (
            type(error_value) is ErrorValue
            and error_value.is_transient
            and (is_not_run or call.spec.is_retryable)
        )
        if is_safe and (later_keys if call.spec.is_write else later_write_keys).isdisjoint(keys):
            retryable_calls.append(call)
        elif not is_not_run:
            later_keys.update(keys)
            if call.spec.is_write:
                later_write_keys.update(keys)
    return [] if atomic and len(retryable_calls) < len(calls) else retryable_calls[::-1]


def convert_evalsha_to_eval(call: Call[Any]) -> bool:
    """Rewrite `call` in place from EVALSHA to EVAL.

    Returns False, and leaves `call` unchanged, if `call.script` is None.
    """
    if call.script is None:
        return False
    call.spec = COMMAND_SPECS[call.spec.name.replace("SHA", "")]
    call.args = (*call.spec.name_parts, call.script, *call.args[2:])
    call.packet, call.script = pack_names(call.args), None
    return True


def inline_ambiguous_script(call: Call[Any]) -> None:
    """Rewrite `call` from EVALSHA to EVAL if its script could itself return a NOSCRIPT error.

    Such an error is indistinguishable from the server's, so the script would be run a second time.
    """
    if call.script and can_return_error(call.script, "NOSCRIPT"):
        convert_evalsha_to_eval(call)


def reduce_block_timeout(call: Call[Any], elapsed_seconds: float) -> float:
    """Subtract `elapsed_seconds` from a blocking call's timeout. Return the seconds removed."""
    if not 0 < call.block_seconds < inf or not (
        indexes := find_timeout_indexes(call.spec, call.args)
    ):
        return 0.0
    args, index, scale = list(call.args), indexes[-1], get_timeout_scale(call.spec)
    original_seconds = float(args[index]) / scale
    remaining_seconds = max(_MIN_BLOCK_SECONDS, round(original_seconds - elapsed_seconds, 3))
    args[index] = remaining_seconds if scale == 1 else round(remaining_seconds * scale)
    call.block_seconds, call.args = remaining_seconds, tuple(args)
    call.packet = pack_names(call.args)
    return original_seconds - remaining_seconds
