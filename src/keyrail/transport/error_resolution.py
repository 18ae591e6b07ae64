"""Check the provisional classification of an error reply against the call that received it.

A script or function can write and then return the exact text of a refusal, through `redis.pcall`
or `redis.error_reply`. So its error is `not_run` only with one of two proofs that it never started:

1. The text is, in full, one that a server sends before it starts a script, and the script's source
   shows that it cannot have produced that text.
2. A control command gets the same refusal. It has the call's keys and runs no user code, so its
   refusal can only come from the server.

No later command can prove NOSCRIPT, so a script that could return it is always sent as EVAL.
"""

import re
from collections.abc import Sequence
from time import monotonic
from typing import Any

from keyrail.catalog import COMMAND_SPECS, Access
from keyrail.errors import Outcome, ServerError
from keyrail.transport.call import Call, get_raw_reply, pack_names
from keyrail.transport.connection.node import Node, PoolType
from keyrail.transport.error_replies import (
    UNKNOWN_COMMAND,
    can_return_error,
    convert_unsupported,
    is_proxy_failure,
)
from keyrail.transport.error_value import ErrorValue

_SCRIPT_COMMANDS = {"EVAL", "EVAL_RO", "EVALSHA", "EVALSHA_RO", "FCALL", "FCALL_RO"}
# A server checks these before it starts a function, or a script with a shebang. For any other
# script it checks them at each write.
_WRITE_REFUSAL_CODES = {"READONLY", "OOM", "MISCONF", "NOREPLICAS"}
# A slot's migration may advance between a call and its control command.
_SLOT_CODES = {"MOVED", "ASK", "TRYAGAIN"}
# States that end by themselves, while a call that they refused is being retried.
_TEMPORARY_STATE_CODES = {"LOADING", "BUSY", "MASTERDOWN", "CLUSTERDOWN"}
_FUNCTION_NOT_FOUND = "ERR Function not found"
# No command that a script can call replies with these.
_EVAL_ONLY_REFUSAL = re.compile(
    r"NOSCRIPT .*|ERR Error compiling script.*"
    r"|EXECABORT Transaction.*|ERR Protocol error: .*|ERR max number of clients.*"
    r"|(ERR unknown command|unsupported command) ['`](?i:eval).*"
    r"|NOPERM .* run the 'eval\w*' command.*|MASTERDOWN keyrail.*|LOADING keyrail.*"
)
# A server checks these before it dispatches a command. Only READONLY is also a reply to `pcall`.
_DISPATCH_REFUSAL = re.compile(
    r"LOADING \w+ is loading the dataset in memory|(MOVED|ASK) \d+ \S*:\d+"
    r"|BUSY \w+ is busy running a (module command|script\. You can only call \w+ KILL or [A-Z ]+)\."
    r"|TRYAGAIN (Multiple keys request during rehashing of slot|Slot is being trimmed)"
    r"|CLUSTERDOWN (Hash slot not served|The cluster is down( and only accepts read commands)?)"
    r"|READONLY You can't write against a read only replica\."
)


async def resolve_errors(node: Node, calls: Sequence[Call[Any]], deadline: float) -> None:
    """Replace each provisional ErrorValue in the replies to `calls`, which were sent to `node`."""
    unresolved_calls: list[tuple[Call[Any], list[Call[Any]]]] = []
    for call in calls:
        if type(call.reply) is ErrorValue and call.reply.is_provisional:
            if resolved_error := _resolve_error_locally(call, node.is_proxy):
                call.reply = resolved_error
            else:
                unresolved_calls.append((call, _build_controls(call)))
    if not unresolved_calls:
        return
    all_controls = [control for _, controls in unresolved_calls for control in controls]
    await node.get_executor(PoolType.REGULAR, Access.ADVANCED).exchange(all_controls, deadline)
    for call, controls in unresolved_calls:
        error_value: ErrorValue = call.reply
        if any(_is_same_refusal(error_value, control.reply) for control in controls):
            call.reply = convert_unsupported(call).with_outcome(Outcome.NOT_RUN)
        elif error_value.outcome is Outcome.NOT_RUN:
            # The server's state may have changed between `call` and its controls.
            is_retried = (
                call.spec.is_retryable and error_value.is_transient and not error_value.is_redirect
            )
            call.reply = ErrorValue(ServerError, Outcome.UNKNOWN, error_value.reason, is_retried)
        else:  # the error is not a known refusal, and no control got the same error
            is_answered = all(_is_server_reply(control.reply) for control in controls)
            outcome = Outcome.RAN if is_answered else Outcome.UNKNOWN
            call.reply = ErrorValue(ServerError, outcome, error_value.reason)


async def is_still_refused(node: Node, calls: Sequence[Call[Any]], deadline: float) -> bool:
    """Return whether control commands still get the refusal that all of `calls` got.

    A call that needs a control command becomes `unknown` if the refusal ends between the two. So it
    is not retried until the refusal has ended.
    """
    error_value = calls[0].reply
    if type(error_value) is not ErrorValue or error_value.code not in _TEMPORARY_STATE_CODES:
        return False
    if any(call.reply != error_value for call in calls):
        return False
    for call in calls:
        if _resolve_error_locally(call, is_proxy=False) is None:
            controls = _build_controls(call)
            await node.get_executor(PoolType.REGULAR, Access.ADVANCED).exchange(controls, deadline)
            is_refused = any(_is_same_refusal(error_value, control.reply) for control in controls)
            return is_refused or monotonic() >= deadline
    return False


def _resolve_error_locally(call: Call[Any], is_proxy: bool) -> ErrorValue | None:
    """Return the final error of `call`, or None if only a control command can decide it."""
    error_value: ErrorValue = call.reply
    is_script = call.spec.name in _SCRIPT_COMMANDS
    if is_script and error_value.outcome is not Outcome.RAN and not is_proxy_failure(error_value):
        if error_value.reason.startswith("ERR unknown subcommand"):  # EVAL and FCALL have none
            return ErrorValue(ServerError, Outcome.RAN, error_value.reason)
        if (source := _get_source(call)) is None:
            return None
        if error_value.code in _WRITE_REFUSAL_CODES and not source.startswith("#!"):
            return ErrorValue(ServerError, Outcome.RAN, error_value.reason)
        if error_value.code == "NOSCRIPT" and call.script is None:  # the source was sent
            return ErrorValue(ServerError, Outcome.RAN, error_value.reason)
        if not _excludes_refusal(source, error_value.reason):
            return None
    elif error_value.outcome is Outcome.RAN and not error_value.code.isupper():
        # Redis starts its own errors with a code. Scripts, modules and proxies often do not.
        is_core_command = (
            not is_script and "." not in call.spec.name and call.spec.name in COMMAND_SPECS
        )
        if is_proxy or is_core_command:
            return error_value.with_outcome(Outcome.UNKNOWN)
    elif is_script:
        return error_value.with_outcome(error_value.outcome)
    error_value = convert_unsupported(call)
    return error_value.with_outcome(error_value.outcome)


def _get_source(call: Call[Any]) -> str | None:
    """Return the Lua source of `call`, or None if it calls a Redis function."""
    if call.spec.name not in ("EVAL", "EVAL_RO"):
        return call.script
    source = call.args[1]
    return source if isinstance(source, str) else bytes(source).decode(errors="replace")


def _excludes_refusal(source: str, text: str) -> bool:
    """Return whether `text` is a refusal that the script `source` cannot have produced."""
    if can_return_error(source, text):
        return False
    if _EVAL_ONLY_REFUSAL.fullmatch(text):
        return True
    if "pcall" in source and text.startswith("READONLY"):
        return False
    return _DISPATCH_REFUSAL.fullmatch(text) is not None


def _build_controls(call: Call[Any]) -> list[Call[Any]]:
    """Return commands without effect that the server refuses for the same reasons as `call`."""
    name, script_id, args = call.spec.name, call.args[1], call.args
    if call.reply.reason == _FUNCTION_NOT_FOUND and name.startswith("FCALL"):
        return [_build_call(name, script_id, -1)]  # the name is looked up before numkeys is checked
    keys = [args[index] for index in call.spec.keys.find_indexes(args)]
    source = _get_source(call)
    shebang = "#!lua" if source is None else source.partition("\n")[0]
    empty_script = f"{shebang}\nreturn 0" if shebang.startswith("#!") else "return 0"
    controls = [_build_call("EVAL", empty_script, len(keys), *keys)]
    if name not in ("EVAL", "EVAL_RO"):  # no function has this name, and no script this checksum
        controls.append(_build_call(name, "-" * 40, len(keys), *keys))
    return controls


def _build_call(name: str, *args: object) -> Call[Any]:
    spec = COMMAND_SPECS[name]
    return Call(
        spec, (*spec.name_parts, *args), pack_names((*spec.name_parts, *args)), get_raw_reply
    )


def _is_same_refusal(error_value: ErrorValue, control_reply: object) -> bool:
    if type(control_reply) is not ErrorValue or not control_reply.is_provisional:
        return False
    if control_reply.code == "NOSCRIPT":  # its checksum is meant to be unknown
        return False
    if UNKNOWN_COMMAND.match(error_value.reason):  # the text goes on to quote the arguments
        return control_reply.reason.partition(",")[0] == error_value.reason.partition(",")[0]
    if error_value.code in _SLOT_CODES and control_reply.is_redirect:
        return error_value.code == "TRYAGAIN" or _get_slot(error_value) == _get_slot(control_reply)
    return control_reply.reason == error_value.reason


def _get_slot(redirect: ErrorValue) -> list[str]:
    return redirect.reason.split()[1:2]


def _is_server_reply(reply: object) -> bool:
    return type(reply) is not ErrorValue or (reply.is_provisional and not is_proxy_failure(reply))
