"""Classify an error reply by its text.

The outcome is `not_run` only for a known refusal, matched by its code and its first words. A
refusal's code with other words is `unknown`, so a server that changes its wording cannot cause a
write to be resent. The texts are those of Redis 6.2 to 8.8, Valkey 8 and 9, Dragonfly, Garnet and
Envoy. A script can return any of them, so `error_resolution` checks the result against the call.
"""

import functools
import re
from typing import Any

from keyrail.catalog.capabilities import (
    OLDEST_SUPPORTED_VERSION,
    describe_missing_command,
    parse_version,
)
from keyrail.catalog.options import OptionSpec
from keyrail.errors import Outcome, ServerError, UnsupportedError
from keyrail.transport.call import Call
from keyrail.transport.error_value import ErrorValue

UNKNOWN_COMMAND = re.compile(
    r"ERR unknown command($| ['`])|ERR unknown subcommand '|unsupported command '"
    r"|ERR \w+ subcommand '[^']*' is not supported|ERR This instance has Lua scripting support"
    r"|'\w+' command is not supported within transaction"
)
_TRANSIENT_REFUSAL = re.compile(
    r"LOADING \w+ is loading|BUSY \w+ is busy running|MASTERDOWN (Link with|keyrail)"
    r"|TRYAGAIN (Multiple keys|Slot is being trimmed)"
    r"|CLUSTERDOWN (The cluster is down|Hash slot not served)"
    r"|(MOVED|ASK) \d+ \S*:\d+$|READONLY (You can't write|Can not run script)"
    r"|NOSCRIPT |UNBLOCKED force unblock|ERR max number of clients"
)
# "Wrong number of arguments" is absent: HSET and others report it while they run.
_PERMANENT_REFUSAL = re.compile(
    r"NOAUTH (Authentication|HELLO)|WRONGPASS [Ii]nvalid|NOPERM .*\bno (ACL )?permissions"
    r"|NOPERM (No permissions|ACLs rules changed)|NOREPLICAS Not enough"
    r"|OOM (command not allowed|allow-oom)|MISCONF (Redis|Valkey|Errors)"
    r"|CROSSSLOT Keys in request|EXECABORT Transaction|NOPROTO |DENIED (\w+ is r|R)unning"
    r"|ERR (Function not found$|Error compiling script|Protocol error: )"
    rf"|{UNKNOWN_COMMAND.pattern}"
)
_TRANSIENT_CODE = re.compile(r"(LOADING|BUSY|MASTERDOWN|TRYAGAIN|CLUSTERDOWN|READONLY)( |$)")
_PERMANENT_CODE = re.compile(
    r"(MOVED|ASK|REDIRECT|NOAUTH|NOPERM|NOREPLICAS|OOM|MISCONF|CROSSSLOT|DENIED)( |$)"
)
# The proxy lost its upstream server, before or after it forwarded the command.
_PROXY_FAILURE = re.compile(
    r"upstream (failure|protocol error)|no upstream host|finished with \d+ error"
    r"|null response received from shard"
    r"|ERR (no server (connection )?avaliable|server connection close|deliver request fail)"
    r"|ERR (Connection (timed out|refused|reset by peer)|Broken pipe)$"
)
# The location that a server appends. Valkey 9.1 omits the script's SHA from it.
_RAISED_IN_SCRIPT = re.compile(r" script: (\S+, )?on @")
# Lua returns an error through `redis.error_reply` or an `err` field. This finds those whose first
# words are computed.
_COMPUTED_ERROR = re.compile(
    r"""(error_reply\b|([{.;]|=[^,\n]*,)\s*err\s*=(?!=)|['"]err['"]\s*\]\s*=(?!=))"""
    r"""(?!\s*\(?\s*(['"]|\[\[)\w+ \w)"""
)
_SIGNATURE_LENGTH = 12


def classify_error(text: str) -> ErrorValue:
    """Return the provisional ErrorValue for the error reply `text`."""
    if _RAISED_IN_SCRIPT.search(text):
        outcome, is_transient = Outcome.RAN, False
    elif _TRANSIENT_REFUSAL.match(text):
        outcome, is_transient = Outcome.NOT_RUN, True
    elif _PERMANENT_REFUSAL.match(text):
        outcome, is_transient = Outcome.NOT_RUN, False
    elif _PROXY_FAILURE.match(text) or _TRANSIENT_CODE.match(text):
        outcome, is_transient = Outcome.UNKNOWN, True
    else:
        outcome, is_transient = (
            Outcome.UNKNOWN if _PERMANENT_CODE.match(text) else Outcome.RAN,
            False,
        )
    return ErrorValue(ServerError, outcome, text, is_transient, is_provisional=True)


@functools.lru_cache(maxsize=256)
def can_return_error(source: str, text: str) -> bool:
    """Return whether the Lua `source` may build an error reply that starts as `text` does."""
    signature = text[:_SIGNATURE_LENGTH] if text.startswith("ERR ") else text.partition(" ")[0]
    has_literal = "err" in source and re.search(rf"\b{re.escape(signature)}", source) is not None
    return has_literal or _COMPUTED_ERROR.search(source) is not None


def is_proxy_failure(error_value: ErrorValue) -> bool:
    """Return whether `error_value` is a proxy's error for an upstream that did not reply."""
    return (
        error_value.error_class is ServerError
        and _PROXY_FAILURE.match(error_value.reason) is not None
    )


def convert_unsupported(call: Call[Any]) -> ErrorValue:
    """Return the error of `call`, as an UnsupportedError if the server lacks the command."""
    error_value: ErrorValue = call.reply
    if error_value.error_class is not ServerError:
        return error_value
    if isinstance(call.spec, OptionSpec) and error_value.reason == "ERR syntax error":
        return ErrorValue(UnsupportedError, Outcome.NOT_RUN, describe_missing_command(call.spec))
    if error_value.reason == "ERR This instance has cluster support disabled":
        reason = f"{call.spec.name} needs a Cluster"
        return ErrorValue(UnsupportedError, Outcome.NOT_RUN, reason, server_text=error_value.reason)
    # Redis 6.2 has one text for an unknown subcommand and for a wrong number of arguments.
    is_newer_subcommand = (
        error_value.reason.startswith("ERR Unknown subcommand or")
        and parse_version(call.spec.since) > OLDEST_SUPPORTED_VERSION
    )
    if is_newer_subcommand or UNKNOWN_COMMAND.match(error_value.reason):
        spec = call.spec.command if isinstance(call.spec, OptionSpec) else call.spec
        reason = describe_missing_command(spec)
        if error_value.reason.endswith("within transaction"):
            reason = f"the proxy does not allow {spec.name} in a transaction"
        return ErrorValue(UnsupportedError, Outcome.NOT_RUN, reason, server_text=error_value.reason)
    return error_value
