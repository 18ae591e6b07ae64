"""Send calls on one connection, with the MULTI/EXEC, ASKING and SCRIPT LOAD that they need."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from keyrail.errors import ConflictError, Outcome, ServerError
from keyrail.transport.call import Call, build_internal_call, fail_calls
from keyrail.transport.error_replies import convert_unsupported
from keyrail.transport.error_value import MALFORMED_REPLY, NOT_SENT, ErrorValue

Exchange = Callable[[Sequence[Call[Any]], float], Awaitable[None]]

CONFLICT = ErrorValue(ConflictError, Outcome.NOT_RUN, "a watched key changed")


async def send_calls(
    exchange: Exchange, calls: Sequence[Call[Any]], atomic: bool, deadline: float
) -> bool:
    """Send `calls` through the `exchange` of an executor or a connection.

    `atomic` calls form a transaction. Returns False if the server refused MULTI, in which case the
    connection must not be reused.
    """
    special_calls = [
        call
        for call in calls
        if call.script
        or call.follow_up_calls
        or (call.reply is not NOT_SENT and call.has_ask_redirect)
    ]
    if not (special_calls or atomic):
        await exchange(calls, deadline)
        return True
    is_reusable = True
    body = [member for call in calls for member in (call, *call.follow_up_calls)]
    # After NOSCRIPT a script could only be resent out of order, so in a group it is preloaded.
    scripts = {call.script for call in special_calls if call.script and (atomic or len(body) > 1)}
    loads = [build_internal_call("SCRIPT LOAD", script) for script in scripts]
    if atomic:
        multi, commit = build_internal_call("MULTI"), build_internal_call("EXEC")
        commit.transaction_calls = body
        # ASKING lasts until EXEC.
        asking_calls = [build_internal_call("ASKING")] if calls[0].has_ask_redirect else []
        await exchange([*loads, *asking_calls, multi, *body, commit], deadline)
        if type(multi.reply) is ErrorValue and multi.reply.is_provisional:
            _report_non_atomic_execution(body, multi.reply)
            is_reusable = False
        else:
            _unpack_exec_reply(body, commit)
    else:
        await exchange([*loads, *_insert_asking(calls)], deadline)
    for call in special_calls:
        _propagate_related_errors(call, loads)
    return is_reusable


def _insert_asking(calls: Sequence[Call[Any]]) -> Iterator[Call[Any]]:
    for call in calls:
        for member in (call, *call.follow_up_calls):
            if call.has_ask_redirect:
                yield build_internal_call("ASKING")
            yield member


def _unpack_exec_reply(body: Sequence[Call[Any]], commit: Call[Any]) -> None:
    """Replace each QUEUED reply in `body` with the command's own result from `commit`."""
    exec_reply = commit.reply
    if exec_reply is None:
        fail_calls(body, CONFLICT)
    elif type(exec_reply) is ErrorValue:
        fail_calls(body, _get_exec_error(body, exec_reply))
    elif type(exec_reply) is not list or len(exec_reply) != len(body):
        fail_calls(body, MALFORMED_REPLY)
    else:
        for call, reply in zip(body, exec_reply, strict=True):
            # The other commands ran, so this one must not be retried.
            call.reply = replace(reply, is_transient=False) if _is_error(reply) else reply


def _is_error(reply: object) -> bool:
    return type(reply) is ErrorValue


def _get_exec_error(body: Sequence[Call[Any]], exec_reply: ErrorValue) -> ErrorValue:
    """Return the error for a failed EXEC. For EXECABORT, that is the refused command's error."""
    if exec_reply.code != "EXECABORT":
        return exec_reply.with_outcome(exec_reply.outcome)
    index = next((index for index, call in enumerate(body) if _is_error(call.reply)), None)
    error_value = exec_reply if index is None else convert_unsupported(body[index])
    return replace(error_value.with_outcome(Outcome.NOT_RUN), refused_index=index)


def _report_non_atomic_execution(body: Sequence[Call[Any]], refusal: ErrorValue) -> None:
    """Report that MULTI failed with `refusal`, so the commands in `body` ran individually.

    The handshake checks MULTI, so this happens only if the permission is revoked on an open
    connection.
    """
    if not all(_is_error(call.reply) and call.reply.outcome is Outcome.NOT_RUN for call in body):
        reason = f"{refusal.code} the server refused MULTI, so the commands were not atomic"
        for call in body:
            outcome = call.reply.outcome if _is_error(call.reply) else Outcome.RAN
            call.reply = ErrorValue(ServerError, outcome, reason)


def _propagate_related_errors(call: Call[Any], loads: Sequence[Call[Any]]) -> None:
    """Fail `call` if a follow-up call failed, or replace its NOSCRIPT by the SCRIPT LOAD error."""
    if not _is_error(call.reply):
        for follow_up in call.follow_up_calls:
            if _is_error(follow_up.reply):
                reason = (
                    f"the command ran, but its follow-up {follow_up.spec.name} was not confirmed"
                )
                call.save_reply(call.reply)
                call.reply = ErrorValue(follow_up.reply.error_class, Outcome.RAN, reason)
    elif call.reply.code == "NOSCRIPT":
        for load in loads:
            if (
                load.args[-1] == call.script
                and _is_error(load.reply)
                and not load.reply.is_transient
            ):
                call.reply = load.reply.with_outcome(Outcome.NOT_RUN)
