"""One command, its RESP encoding and its reply."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, Generic, TypeVar, cast

import msgspec

from keyrail.catalog import COMMAND_SPECS, CommandSpec
from keyrail.errors import DecodeError, Error
from keyrail.protocol.packing import pack_arguments
from keyrail.protocol.parse_hints import ParsedResult
from keyrail.signals import reraise_if_signalled
from keyrail.transport.error_value import NOT_SENT, ErrorValue

T = TypeVar("T", covariant=True)

_NOT_UTF8 = "the reply is not UTF-8 text; read a binary value through keyrail.typed(name, bytes)"


class Call(msgspec.Struct, Generic[T], eq=False, gc=False):
    """A command that the guard has accepted. An executor sets `reply` to data or an error."""

    spec: CommandSpec
    args: tuple[Any, ...]
    """The arguments as they are sent, including the command name."""
    packet: bytes
    parse: Callable[[Any], T]
    block_seconds: float = 0.0
    """How long the server may block the call. This time is added to the deadline."""
    script: str | None = None
    """The Lua source behind an EVALSHA."""
    follow_up_calls: "tuple[Call[Any], ...]" = ()
    """Calls that are sent directly after this one. If one of them fails, so does this call."""
    confirm: bool = True
    """Whether a write must be confirmed by replicas, on a client with `confirm_writes`."""
    reply: Any = NOT_SENT
    address: str = ""
    transaction_calls: "Sequence[Call[Any]]" = ()
    """For an EXEC, the calls whose replies come inside its own."""
    saved_reply: Any = None
    """The reply of a destructive read, if it arrived but was replaced by an error."""

    @property
    def is_destructive_read(self) -> bool:
        """Whether the reply may be the only copy of data that the command removed."""
        if self.spec.name == "SET":  # only SET ... GET returns a value
            return self.args[3:][-1:] == ("GET",)
        return self.spec.is_destructive_read or any(
            call.is_destructive_read for call in self.transaction_calls
        )

    @property
    def needs_confirmation(self) -> bool:
        return self.confirm and self.spec.is_write and not self.spec.channels

    @property
    def has_ask_redirect(self) -> bool:
        """Whether the last reply was ASK, so that the next attempt goes to the importing node."""
        return (
            type(self.reply) is ErrorValue and self.reply.is_redirect and self.reply.code == "ASK"
        )

    def save_reply(self, reply: Any) -> None:
        """Keep the popped values in `reply` for the exception, before an error replaces it."""
        if self.transaction_calls and type(reply) is list:
            for call, call_reply in zip(self.transaction_calls, reply, strict=False):
                call.save_reply(call_reply)
        elif self.is_destructive_read and type(reply) is not ErrorValue:
            self.saved_reply = reply

    def result(self) -> T:
        """Return the parsed reply, or raise the call's error."""
        reply = self.reply
        if type(reply) is ErrorValue:
            raise self._build_exception(reply)
        if type(reply) is ParsedResult:
            return cast(T, reply.result)
        try:
            return self.parse(reply)
        except DecodeError as error:
            reason = error.reason
        except UnicodeDecodeError:
            reason = _NOT_UTF8
        except Error:
            raise
        except Exception as error:  # a codec or a model's validator may raise anything
            reraise_if_signalled(error)
            reason = f"the reply has an unexpected format ({type(error).__name__})"
        # Raised outside the `except` clauses, so that no chained exception holds the value.
        decode_error = DecodeError(reason, command=self.spec.name, address=self.address)
        if self.is_destructive_read:
            decode_error.reply = reply
        raise decode_error

    def _build_exception(self, error_value: ErrorValue) -> Error:
        error = error_value.to_exception(
            self.spec.name, self.address, self.args[len(self.spec.name_parts) :]
        )
        if self.saved_reply is not None:
            try:
                error.reply = msgspec.structs.replace(self, reply=self.saved_reply).result()
            except DecodeError:
                error.reply = self.saved_reply
        return error

    def __repr__(self) -> str:
        return f"<Call {self.spec.name}>"


def get_raw_reply(reply: Any) -> Any:
    """Return `reply` unchanged. This is the parser of internal calls."""
    return reply


def build_internal_call(name: str | CommandSpec, *args: str | bytes | int | float) -> Call[Any]:
    """Return a call of the internal command `name`, such as HELLO. It bypasses the guard."""
    spec = COMMAND_SPECS[name] if isinstance(name, str) else name
    all_args: tuple[Any, ...] = (*spec.name_parts, *args)
    return Call(
        spec,
        all_args,
        pack_arguments(all_args) if args else _pack_command_name(spec),
        get_raw_reply,
    )


@cache
def _pack_command_name(spec: CommandSpec) -> bytes:
    return pack_arguments(spec.name_parts)


def pack_names(args: tuple[Any, ...]) -> bytes:
    """Encode `args`, whose key names may contain surrogate escapes for non-UTF-8 bytes."""
    try:
        return pack_arguments(args)
    except ValueError:
        return pack_arguments(
            [arg.encode(errors="surrogateescape") if type(arg) is str else arg for arg in args]
        )


def get_specs(calls: Sequence[Call[Any]]) -> set[CommandSpec]:
    """Return the specs of `calls` and of their follow-up calls."""
    specs = set()
    for call in calls:
        specs.add(call.spec)
        if call.follow_up_calls:
            specs |= get_specs(call.follow_up_calls)
    return specs


def has_error(calls: Iterable[Call[Any]]) -> bool:
    for call in calls:  # noqa: SIM110 (`any` with a generator is slower, and batches are long)
        if type(call.reply) is ErrorValue:
            return True
    return False


def fail_calls(calls: Iterable[Call[Any]], error_value: ErrorValue) -> None:
    for call in calls:
        call.reply = error_value
