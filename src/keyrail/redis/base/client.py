"""What the blocking and asyncio clients and pipelines share."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar

from redis.client import EMPTY_RESPONSE, NEVER_DECODE
from redis.exceptions import ResponseError

from keyrail.catalog import CommandSpec
from keyrail.errors import Outcome, ServerError
from keyrail.redis.backend import Backend
from keyrail.redis.base.connection import StockClass, resolve_result
from keyrail.redis.base.pool import adopt_pool, split_keyrail_arguments
from keyrail.redis.calls import attach_script_source, has_utf8_source
from keyrail.redis.exceptions import build_call_exception
from keyrail.redis.specs import NESTED_ERROR_SPECS, STATEFUL_SPECS
from keyrail.transport import Call, ErrorValue, has_error, inline_ambiguous_script

QueuedCommand = tuple[tuple[Any, ...], dict[str, Any]]

_NO_ARGUMENTS = ErrorValue(ServerError, Outcome.NOT_RUN, "ERR wrong number of arguments")


class CompletedCall:
    """Presents an answered call to redis-py's `parse_response`, in place of a connection."""

    def __init__(self, backend: Backend, call: Call[Any]) -> None:
        self._resp2_fallback = backend.is_resp2_fallback(call)
        self.legacy_responses = backend.legacy_responses
        self._backend = backend
        self._call = call

    def read_response(self, disable_decoding: bool = False) -> Any:
        return self._backend.codec.convert_reply(self._call, disable_decoding)


class AsyncCompletedCall(CompletedCall):
    async def read_response(self, disable_decoding: bool = False) -> Any:
        return super().read_response(disable_decoding)


class ReplyParsingMixin(StockClass):
    """Applies redis-py's response callbacks to answered calls."""

    completed_call_class: ClassVar[type[CompletedCall]]
    _overrides_parse_response: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._overrides_parse_response |= "parse_response" in vars(cls)

    if not TYPE_CHECKING:  # type checkers keep redis-py's signature

        def set(self, name, value, *args, **options):
            """Send SET, as redis-py's method does, without its slow checks of unused options."""
            if args or options:
                return super().set(name, value, *args, **options)
            return self.execute_command("SET", name, value)

    def register_script(self, script: Any) -> Any:
        """Return a callable `Script`. If the server lacks it, its source is sent instead."""
        registered_script = super().register_script(script)
        attach_script_source(registered_script)
        return registered_script

    def _parse_call(
        self, backend: Backend, call: Call[Any], name: str, options: dict[str, Any]
    ) -> Any:
        """Return the result of `call`, or raise its error. Under asyncio it may be awaitable."""
        if (
            backend.may_lack_resp3
            or self._overrides_parse_response
            or NEVER_DECODE in options
            or EMPTY_RESPONSE in options
        ):
            return self.parse_response(self.completed_call_class(backend, call), name, **options)
        reply, codec = call.reply, backend.codec
        if (
            type(reply) is ErrorValue
            or not codec.returns_raw_replies
            or call.spec in NESTED_ERROR_SPECS
        ):
            reply = codec.convert_reply(call)
        # The keys of redis-py's case-insensitive dict are in upper case, and its `get` is slow.
        callback = dict.get(self.response_callbacks, name.upper())
        if callback is None:
            return reply
        options.pop("keys", None)
        return callback(reply, **options)


class BaseRedis(ReplyParsingMixin):
    """Gives the redis-py client class that follows it in the bases a keyrail pool."""

    pool_classes: ClassVar[dict[type, type]]

    def _initialize(self, args: Sequence[Any], arguments: dict[str, Any]) -> None:
        """Run redis-py's `__init__`, and replace the pool that it was given or has created."""
        overrides = split_keyrail_arguments(arguments)
        super().__init__(*args, **arguments)
        original_pool = self.connection_pool
        pool = adopt_pool(original_pool, self.pool_classes, overrides)
        self.connection_pool: Any = pool
        if overrides:
            self.auto_close_connection_pool = True  # nobody else has this pool
        if pool is not original_pool and arguments.get("credential_provider"):
            original_pool.re_auth_callback = pool.re_auth_callback  # a streaming provider calls it


class BasePipeline(ReplyParsingMixin):
    """Sends a pipeline on shared connections, unless it needs a connection of its own."""

    is_asynchronous: ClassVar[bool]

    def execute_command(self, *args: Any, **options: Any) -> Any:
        if (self.watching or args[0] == "WATCH") and not self.explicit_transaction:
            return self.immediate_execute_command(*args, **options)
        self.command_stack.append((args, options))
        return self

    async def _execute_commands(self, is_transaction: bool, raise_on_error: bool) -> list[Any]:
        commands: list[QueuedCommand] = self.command_stack
        if self.watching or not commands or not all(map(has_utf8_source, self.scripts)):
            return await self._execute_on_own_connection(raise_on_error)
        backend: Backend = self.connection_pool.backend
        try:
            calls = backend.build_calls([args for args, _ in commands])
            specs = {call.spec for call in calls}
            if not specs.isdisjoint(STATEFUL_SPECS):
                return await self._execute_on_own_connection(raise_on_error)
            self._attach_script_sources(calls)
            if is_transaction or self.explicit_transaction:
                await self._send_transaction(backend, calls, commands)
            else:
                await backend.send_calls(calls, atomic=False)
            return await self._parse_calls(backend, calls, specs, commands, raise_on_error)
        finally:
            await resolve_result(self.reset())

    async def _execute_on_own_connection(self, raise_on_error: bool) -> list[Any]:
        return await resolve_result(super().execute(raise_on_error))  # type: ignore[no-any-return]

    def _attach_script_sources(self, calls: list[Call[Any]]) -> None:
        """Make the transport load each of `self.scripts` on the node that will run it."""
        if not self.scripts:
            return
        sources = {script.sha.encode(): script.script for script in self.scripts}
        for call in calls:
            if call.spec.name == "EVALSHA" and not call.script and len(call.args) > 1:
                sha = call.args[1]
                source = sources.get(sha.encode() if isinstance(sha, str) else sha)
                call.script = source.decode() if isinstance(source, bytes) else source
                inline_ambiguous_script(call)

    async def _send_transaction(
        self, backend: Backend, calls: list[Call[Any]], commands: list[QueuedCommand]
    ) -> None:
        """Send `calls` in MULTI/EXEC. Raise the error if the server discards the transaction."""
        indexes = []
        for index, (call, (_, options)) in enumerate(zip(calls, commands, strict=True)):
            call.block_seconds = 0.0  # a command never blocks in a transaction
            if call.spec.name.startswith("FT."):  # redis-py decodes every reply inside EXEC's
                options.pop(NEVER_DECODE, None)
            if EMPTY_RESPONSE in options:  # it has no arguments, so the server would reject it
                call.reply = _NO_ARGUMENTS
            else:
                indexes.append(index)
        sent_calls = [calls[index] for index in indexes]
        await backend.send_calls(sent_calls, atomic=True)
        error = sent_calls[0].reply if sent_calls else None
        if type(error) is ErrorValue and error.refused_index is not None:
            exception = build_call_exception(sent_calls[error.refused_index])
            index = indexes[error.refused_index]
            self.annotate_exception(exception, index + 1, commands[index][0])
            raise exception

    async def _parse_calls(
        self,
        backend: Backend,
        calls: list[Call[Any]],
        specs: set[CommandSpec],
        commands: list[QueuedCommand],
        raise_on_error: bool,
    ) -> list[Any]:
        results, has_error_reply = [call.reply for call in calls], False
        indexes: Iterable[int] = range(len(calls))
        callbacks = None
        if (
            backend.codec.returns_raw_replies
            and not (backend.may_lack_resp3 or self._overrides_parse_response)
            and specs.isdisjoint(NESTED_ERROR_SPECS)
            and not has_error(calls)
        ):  # the reply to a command without a callback is then already its result
            names = [args[0] for args, _ in commands]
            callbacks = {
                name: callback
                for name in set(names)
                if (callback := self.response_callbacks.get(name)) is not None
            }
            indexes = compress(indexes, map(callbacks.__contains__, names)) if callbacks else ()
        parse_call, is_asynchronous = self._parse_call, self.is_asynchronous
        for index in indexes:
            args, options = commands[index]
            try:
                if callbacks and not options:
                    result = callbacks[args[0]](results[index])
                else:
                    result = parse_call(backend, calls[index], args[0], options)
                if is_asynchronous and hasattr(result, "__await__"):
                    result = await result
            except ResponseError as error:
                result, has_error_reply = error.with_traceback(None), True
            results[index] = result
        if has_error_reply and raise_on_error:
            self.raise_first_error(commands, results)
        return results
