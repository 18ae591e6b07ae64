"""What the blocking and asyncio connection classes share."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import hiredis
from redis import exceptions

from keyrail.errors import ConfigError, Outcome
from keyrail.redis.arguments import KEYRAIL_ARGUMENTS, require_supported_arguments
from keyrail.redis.backend import Backend
from keyrail.redis.exceptions import build_refusal
from keyrail.redis.session import PinnedSession

if TYPE_CHECKING:
    StockClass = Any
else:
    StockClass = object

_TRANSPORT_METHODS = ("_connect", "on_connect", "on_connect_check_health")


async def resolve_result(result: Any) -> Any:
    """Return the `result` of a method that is a coroutine function only under asyncio."""
    return await result if inspect.isawaitable(result) else result


class BaseConnection(StockClass):
    """Replaces the I/O of the redis-py connection class that follows it in the bases."""

    is_asynchronous: ClassVar[bool]
    single_attempt_class: ClassVar[type["BaseSingleAttempt"]]

    def __init__(self, *args: Any, **arguments: Any) -> None:
        self.session = PinnedSession()
        self.pool_reference: weakref.ref[Any] | None = None
        """The pool whose backend this connection uses. Without one it creates its own."""
        self._own_backend: Backend | None = None
        self._arguments = arguments
        self._single_attempt = self.single_attempt_class(self.session)
        require_supported_arguments(arguments)
        super().__init__(
            *args, **{name: arguments[name] for name in arguments.keys() - KEYRAIL_ARGUMENTS}
        )
        self._account = self._get_account()

    @property
    def retry(self) -> Any:
        """The object through which redis-py's own code repeats an operation.

        Only `PubSub` gets the configured one, to resubscribe. It is recognized by its callback.
        """
        is_subscriber = getattr(self, "_connect_callbacks", None)
        return self.configured_retry if is_subscriber else self._single_attempt

    @retry.setter
    def retry(self, retry: Any) -> None:
        self.configured_retry = retry
        self._single_attempt.configured_retry = retry

    @property
    def is_connected(self) -> bool:
        return self.session.is_connected

    def create_backend(self, max_connections: int) -> Backend:
        return Backend(self, self._arguments, max_connections, asynchronous=self.is_asynchronous)

    async def send_commands(
        self, commands: Sequence[tuple[Any, ...]], may_defer: bool = True
    ) -> None:
        """Send `commands`, whose replies `read_response` then returns."""
        if not (self.session.is_connected or self.session.has_state):
            await self._connect_session()
        await self.session.send_commands(commands, self._disconnect_publicly, may_defer)

    def _get_account(self) -> tuple[object, ...]:
        return self.username, self.password, self.db

    def _get_backend(self) -> Backend:
        if (account := self._get_account()) != self._account:  # the caller has assigned to them
            self._account, self.pool_reference, self._own_backend = account, None, None
        if pool := self.pool_reference and self.pool_reference():
            return pool.backend  # type: ignore[no-any-return]
        self._own_backend = self._own_backend or self.create_backend(max_connections=1)
        return self._own_backend

    async def _connect_session(self) -> None:
        backend = self._get_backend()
        if self.session.is_current(backend):
            return
        await self.session.connect(backend)
        self._resp2_fallback = self.session.is_resp2_fallback
        for reference in list(self._connect_callbacks):
            if callback := reference():
                await resolve_result(callback(self))

    async def _disconnect_publicly(self) -> None:
        await resolve_result(self.disconnect())

    async def _read_response(
        self, disable_decoding: bool, timeout: float | None, push_request: bool, must_reply: bool
    ) -> Any:
        """Return the next reply. After `timeout`, raise TimeoutError if `must_reply`."""
        while await self.session.wait_for_reply(timeout):
            reply = self.session.read_reply(disable_decoding)
            if not reply.is_push:
                return reply.value
            result = await resolve_result(self._parser.handle_push_response(reply.value))
            if push_request:
                return result
        if must_reply:
            raise self.session.build_timeout_error()
        return None


class BaseSingleAttempt:
    """Takes the place of a redis-py `Retry`, and never repeats an operation.

    The session has already made every retry that is safe.
    """

    def __init__(self, session: PinnedSession) -> None:
        self._session = session
        self.configured_retry: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.configured_retry, name)

    async def _run_once(
        self, operation: Callable[[], Any], on_failure: Callable[..., Any], options: dict[str, Any]
    ) -> Any:
        try:
            try:
                return await resolve_result(operation())
            except (exceptions.ConnectionError, exceptions.TimeoutError) as error:
                # A pipeline's `on_failure` raises WatchError, which makes its caller run it again.
                outcome = getattr(error, "outcome", Outcome.UNKNOWN)
                if outcome is Outcome.NOT_RUN or not self._session.has_sent_write:
                    failure_count = (1,) if options.get("with_failure_count") else ()
                    await resolve_result(on_failure(error, *failure_count))
                else:
                    self._session.close()
                raise
        except (exceptions.DataError, exceptions.WatchError) as error:
            error.outcome = Outcome.NOT_RUN  # type: ignore[union-attr]
            raise


def unpack_commands(packed_commands: bytes | str | Iterable[bytes]) -> list[tuple[bytes, ...]]:
    """Return the arguments of each command that `pack_command` or `pack_commands` encoded."""
    reader, commands = hiredis.Reader(), []
    is_single_chunk = isinstance(packed_commands, bytes | str)
    chunks: Any = [packed_commands] if is_single_chunk else packed_commands
    try:
        for chunk in chunks:
            reader.feed(chunk)
            while type(args := reader.gets()) is list and args:
                commands.append(tuple(args))
        is_complete = bool(commands) and args is False and not reader.has_data()
    except hiredis.ProtocolError:
        is_complete = False
    if not is_complete:
        raise build_refusal("", "a packed command must consist of complete RESP arrays")
    return commands


def adapt_connection_class(connection_class: type, *keyrail_classes: type) -> type:
    """Return the one of `keyrail_classes` that replaces `connection_class`.

    For an application's subclass of a redis-py class, return a class that derives from both.
    Raises ConfigError if the subclass opens connections in its own way.
    """
    if issubclass(connection_class, BaseConnection):
        return connection_class
    replacements = {subclass.__bases__[-1]: subclass for subclass in keyrail_classes}
    for base in connection_class.__mro__:
        if base is connection_class and base in replacements:
            return replacements[base]
        if base in replacements:
            return type(connection_class.__name__, (connection_class, replacements[base]), {})
        if not vars(base).keys().isdisjoint(_TRANSPORT_METHODS):
            break
    raise ConfigError(
        f"keyrail.redis does not support connection_class={connection_class.__name__}: it must be "
        "one of redis-py's, or a subclass that does not override _connect or on_connect"
    )
