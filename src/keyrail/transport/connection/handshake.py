"""Prepare a new connection: protocol version, authentication, client name and database.

The same round trip detects whether the peer is a proxy, and whether it accepts MULTI.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keyrail.errors import (
    AuthError,
    ConfigError,
    DeadlineExceeded,
    Outcome,
    ServerError,
    UnsupportedError,
)
from keyrail.transport.call import Call, build_internal_call
from keyrail.transport.connection.connection import Connection
from keyrail.transport.error_replies import UNKNOWN_COMMAND
from keyrail.transport.error_value import (
    MALFORMED_REPLY,
    ErrorValue,
    TransportError,
    make_timeout_error,
)
from keyrail.transport.url import ConnectionTarget
from keyrail.version import VERSION

_AUTH_ERRORS = {
    "WRONGPASS": "the server refused the user name or password",
    "NOAUTH": "the server requires a password",
    "DENIED": "the server is in protected mode",
}
_SELECT_THROUGH_PROXY = ErrorValue(
    ConfigError,
    Outcome.NOT_RUN,
    "the server is a proxy, where SELECT would switch the database for all of its clients: "
    "use database 0 in the URL, and a namespace",
)


class Credentials(NamedTuple):
    username: str
    password: str

    def __repr__(self) -> str:
        return "<Credentials>"


async def perform_handshake(
    connection: Connection, target: ConnectionTarget, credentials: Credentials, deadline: float
) -> dict[bytes, Any]:
    """Initialize `connection` for `target`, and authenticate it with `credentials`.

    Returns the fields of the HELLO reply, if any, plus `b"proxy"` if the peer is a proxy. Raises
    TransportError with the outcome `not_run`.
    """
    has_credentials = any(credentials)
    auth_args = (
        ["AUTH", credentials.username or "default", credentials.password] if has_credentials else []
    )
    hello = build_internal_call("HELLO", target.options.get("protocol", "3"), *auth_args)
    # A server echoes PING's argument. Envoy answers PING itself, and ignores the argument.
    ping, multi, commit = (
        build_internal_call("PING", "keyrail"),
        build_internal_call("MULTI"),
        build_internal_call("EXEC"),
    )
    optional_calls = [*_build_client_calls(target), ping, multi, commit]
    await connection.exchange([hello, *optional_calls], deadline)
    if connection.is_reusable and _needs_fallback(hello.reply, has_credentials):
        fallback_args = credentials if credentials.username else credentials[1:]
        fallback_call = (
            build_internal_call("AUTH", *fallback_args)
            if has_credentials
            else build_internal_call("PING")
        )
        await _discard_open_transaction(connection, multi, commit, deadline)
        await connection.exchange([fallback_call, *optional_calls], deadline)
        _require_success(connection, fallback_call, commit)
    else:
        _require_success(connection, hello, commit)
    await _discard_open_transaction(connection, multi, commit, deadline)
    connection.transaction_error = _get_transaction_error(multi, commit)

    fields = _parse_hello(hello.reply)
    if ping.reply == b"PONG":
        fields[b"proxy"] = True
    if target.db:
        if b"proxy" in fields:
            raise TransportError(_SELECT_THROUGH_PROXY)
        await _send_required_call(connection, build_internal_call("SELECT", target.db), deadline)
    return fields


def _build_client_calls(target: ConnectionTarget) -> Sequence[Call[Any]]:
    library = {
        "LIB-NAME": target.options.get("lib_name", "keyrail"),
        "LIB-VER": target.options.get("lib_version", VERSION),
    }
    calls = [build_internal_call("CLIENT SETINFO", *item) for item in library.items() if item[1]]
    if name := target.options.get("client_name"):
        calls.append(build_internal_call("CLIENT SETNAME", name))
    return calls


def _parse_hello(reply: object) -> dict[bytes, Any]:
    if type(reply) is list:
        return dict(zip(reply[::2], reply[1::2], strict=False))
    return reply if type(reply) is dict else {}


def _needs_fallback(hello_reply: object, has_credentials: bool) -> bool:
    """Return whether `hello_reply` rejects HELLO, the protocol version or the AUTH option."""
    # "max number of clients", for example, is transient.
    if type(hello_reply) is not ErrorValue or hello_reply.is_transient:
        return False
    if hello_reply.code == "NOAUTH":  # Envoy 1.37 requires AUTH first
        return has_credentials
    return hello_reply.code not in ("", "WRONGPASS", "DENIED")


async def _discard_open_transaction(
    connection: Connection, multi: Call[Any], commit: Call[Any], deadline: float
) -> None:
    if type(multi.reply) is not ErrorValue and _is_unknown_command(commit.reply):
        await _send_required_call(connection, build_internal_call("DISCARD"), deadline)


def _get_transaction_error(multi: Call[Any], commit: Call[Any]) -> ErrorValue | None:
    """Return the error for transactions, from the replies to `multi` and `commit`, or None.

    A refused EXEC is not such an error, because it discards the transaction.
    """
    for call in (multi, commit):
        if _is_unknown_command(call.reply):
            reason = f"transactions require {call.spec.name}, which is unsupported: use a batch"
            return ErrorValue(UnsupportedError, Outcome.NOT_RUN, reason)
    error_value = multi.reply
    if type(error_value) is not ErrorValue:
        return None
    if error_value.is_transient:
        return error_value.with_outcome(Outcome.NOT_RUN)
    reason = (
        f"{error_value.code} the server refused MULTI, so no command of the transaction was sent: "
        "grant this account +multi +exec, as keyrail acl does"
    )
    return ErrorValue(ServerError, Outcome.NOT_RUN, reason)


def _is_unknown_command(reply: object) -> bool:
    return type(reply) is ErrorValue and UNKNOWN_COMMAND.match(reply.reason) is not None


async def _send_required_call(connection: Connection, call: Call[Any], deadline: float) -> None:
    await connection.exchange([call], deadline)
    _require_success(connection, call, call)


def _require_success(connection: Connection, call: Call[Any], last_call: Call[Any]) -> None:
    """Raise TransportError if `call` failed, or `connection` failed before `last_call`'s reply."""
    if type(call.reply) is ErrorValue:
        raise TransportError(_convert_handshake_error(call))
    if not connection.is_reusable:
        error_value = last_call.reply
        raise TransportError(
            (error_value if type(error_value) is ErrorValue else MALFORMED_REPLY).with_outcome(
                Outcome.NOT_RUN
            )
        )


def _convert_handshake_error(call: Call[Any]) -> ErrorValue:
    error_value: ErrorValue = call.reply
    if error_value.error_class is DeadlineExceeded:
        return make_timeout_error("connecting")
    if error_value.error_class is not ServerError or error_value.is_transient:
        return error_value.with_outcome(Outcome.NOT_RUN)
    if error_value.code in _AUTH_ERRORS or call.spec.name == "AUTH":
        reason = _AUTH_ERRORS.get(error_value.code, _AUTH_ERRORS["WRONGPASS"])
        return ErrorValue(AuthError, Outcome.NOT_RUN, reason, server_text=error_value.reason)
    reason = error_value.to_exception(None, "", call.args[1:]).reason
    reason = f"the server refused {call.spec.name}: {reason}"
    return ErrorValue(ConfigError, Outcome.NOT_RUN, reason, server_text=error_value.reason)
