"""Turn the arguments of `execute_command` into a `Call`, and its reply into redis-py's value."""

from codecs import lookup
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

from redis.exceptions import DataError

from keyrail.catalog import CommandSpec
from keyrail.catalog.blocking import find_timeout_indexes, get_timeout_scale
from keyrail.errors import Error, Outcome
from keyrail.protocol.packing import SHORT_ARGUMENT_LENGTH, pack_arguments, pack_short_command
from keyrail.redis.exceptions import build_call_exception, build_exception, convert_error
from keyrail.redis.guard import RawCommandGuard
from keyrail.redis.specs import NESTED_ERROR_SPECS, SIMPLE_SPECS, find_spec
from keyrail.signals import reraise_if_signalled
from keyrail.transport import Call, ErrorValue, get_raw_reply, inline_ambiguous_script

_STRING_TYPES = (str, bytes)
_CONTAINER_TYPES = frozenset({ErrorValue, list, dict})


class ScriptSha(str):
    """The SHA-1 of a registered script. It carries the `source`, to be sent after NOSCRIPT."""

    source: str


def has_utf8_source(script: Any) -> bool:
    """Return whether the redis-py `script` is sent as UTF-8, the transport's only encoding."""
    source: str | bytes = script.script
    if isinstance(source, str):
        return source.isascii() or _is_utf8(script.registered_client.get_encoder())
    try:
        source.decode()
    except UnicodeDecodeError:
        return False
    return True


def attach_script_source(script: Any) -> None:
    """Replace the `sha` of the redis-py `script` by a `ScriptSha`, if its source is UTF-8."""
    if isinstance(script.script, str) and has_utf8_source(script):
        script.sha = ScriptSha(script.sha)
        script.sha.source = script.script


class CallCodec:
    """Builds calls and converts replies, for one redis-py `encoder` and optional `guard`."""

    def __init__(self, encoder: Any, guard: RawCommandGuard | None, is_cluster: bool) -> None:
        self.guard = guard
        self.returns_raw_replies = not (guard or encoder.decode_responses)
        """Whether `convert_reply` changes only errors."""
        self._encoder = encoder
        self._is_utf8 = _is_utf8(encoder) and type(encoder).__module__.startswith("redis.")
        self._is_cluster = is_cluster
        self._simple_specs = SIMPLE_SPECS if self._is_utf8 and not guard else {}
        self._decode_string: Callable[[bytes], str] = bytes.decode
        if not (_is_utf8(encoder) and encoder.encoding_errors == "strict"):
            self._decode_string = partial(
                bytes.decode, encoding=encoder.encoding, errors=encoder.encoding_errors
            )

    def build_call(self, args: tuple[Any, ...]) -> Call[Any]:
        """Return the call for `args`. Raises DataError or PolicyError."""
        spec = self._simple_specs.get(args[0])
        if spec is not None and (count := len(args)) > 1 and type(key := args[1]) in _STRING_TYPES:
            try:
                value: Any = args[2] if count == 3 else None
                is_short = type(value) in _STRING_TYPES and len(value) < SHORT_ARGUMENT_LENGTH
                if (
                    (count == 2 or is_short)
                    and type(key) is str
                    and len(key) < SHORT_ARGUMENT_LENGTH
                ):
                    packet = pack_short_command(spec.name_parts[0], key, value)
                    return Call(spec, args, packet, get_raw_reply)
                if spec.keys.single_index or not self._is_cluster:
                    return Call(spec, args, pack_arguments(args), get_raw_reply)
            except (TypeError, ValueError) as error:  # the encoder decides
                reraise_if_signalled(error)
        return self._build_general_call(args)

    def convert_reply(self, call: Call[Any], disable_decoding: bool = False) -> Any:
        """Return the reply to `call` as redis-py's parser would, or raise its error."""
        reply = call.reply
        if type(reply) is ErrorValue:
            # A library that does not expect this error would lose the popped elements.
            if call.saved_reply is None or not _is_pop(call.spec):
                raise build_call_exception(call)
            reply = call.saved_reply
        if self.guard:
            reply = call.parse(reply)
        if call.spec in NESTED_ERROR_SPECS:
            reply = convert_nested_errors(reply)
        if self._encoder.decode_responses and not disable_decoding:
            return self.decode_reply(reply)
        return reply

    def decode_reply(self, reply: Any) -> Any:
        """Return `reply` with all its strings decoded."""
        reply_type, decode_string = type(reply), self._decode_string
        if reply_type is bytes:
            return decode_string(reply)
        if reply_type is dict:
            keys, values = self.decode_reply(list(reply)), self.decode_reply(list(reply.values()))
            return dict(zip(keys, values, strict=True))
        if not isinstance(reply, list):
            return reply
        try:
            return list(map(decode_string, reply))
        except TypeError:
            return list(map(self.decode_reply, reply))

    def _build_general_call(self, original_args: tuple[Any, ...]) -> Call[Any]:
        name, *command_args = original_args
        try:
            args = (*name.split(), *map(self._encode_argument, command_args))
        except DataError as error:
            error.outcome = Outcome.NOT_RUN  # type: ignore[attr-defined]
            raise
        spec = find_spec(args)
        block_seconds = _get_block_seconds(spec, args) if spec.is_blocking else 0.0
        if self.guard is None:
            call = Call(spec, args, pack_arguments(args), get_raw_reply, block_seconds)
        else:
            try:
                call = self.guard.prepare_raw_call(spec, args, block_seconds)
            except Error as error:
                raise convert_error(error) from None
        if spec.name == "EVALSHA" and command_args and type(sha := command_args[0]) is ScriptSha:
            call.script = sha.source
            inline_ambiguous_script(call)
        return call

    def _encode_argument(self, arg: object) -> str | bytes:
        if type(arg) is bytes or (type(arg) is str and self._is_utf8 and arg.isascii()):
            return arg
        return bytes(self._encoder.encode(arg))


def convert_nested_errors(reply: Any) -> Any:
    """Return `reply` with an exception in place of each error in it."""
    reply_type = type(reply)
    if reply_type is ErrorValue:
        return build_exception(reply.with_outcome(Outcome.RAN))
    if reply_type is list and not _CONTAINER_TYPES.isdisjoint(map(type, reply)):
        return list(map(convert_nested_errors, reply))
    if reply_type is dict and not _CONTAINER_TYPES.isdisjoint(map(type, reply.values())):
        return {key: convert_nested_errors(value) for key, value in reply.items()}
    return reply


def _is_utf8(encoder: Any) -> bool:
    return lookup(encoder.encoding).name == "utf-8"


def _is_pop(spec: CommandSpec) -> bool:
    return "POP" in spec.name or spec.name == "XREADGROUP"


def _get_block_seconds(spec: CommandSpec, args: Sequence[Any]) -> float:
    """Return how long the server may block the command: `inf` for a timeout of 0."""
    try:
        timeout = float(args[find_timeout_indexes(spec, args)[-1]]) / get_timeout_scale(spec)
    except (IndexError, ValueError):  # it does not block, or the server will reject it
        return 0.0
    return inf if timeout == 0 else max(0.0, timeout)
