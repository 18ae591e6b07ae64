"""The router and codec that one connection pool, and every client of that pool, sends through."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from redis._parsers import Encoder

from keyrail.client import Policy
from keyrail.errors import ConfigError, Error
from keyrail.redis import keyspace
from keyrail.redis.arguments import (
    UNLIMITED_BYTES,
    Arguments,
    create_settings,
    get_protocol,
    get_socket_timeout,
)
from keyrail.redis.calls import CallCodec
from keyrail.redis.exceptions import build_refusal, convert_error, merge_batch_outcomes
from keyrail.redis.guard import RawCommandGuard
from keyrail.redis.specs import SESSION_SPECS, STATEFUL_SPECS, get_specs
from keyrail.transport import (
    MAX_TIMEOUT_SECONDS,
    Call,
    ErrorValue,
    PinnedConnection,
    TransportError,
    create_router,
    has_error,
)

_WAIT_SPECS = get_specs("WAIT", "WAITAOF")
# redis-py's timeout applies to each read from the socket, so a long pipeline may take longer.
_COMMANDS_PER_TIMEOUT = 10_000


class Backend:
    """Sends the commands of one configuration. Its connections close when it is collected.

    `connection` is an unconnected instance of the pool's connection class, built from `arguments`.
    """

    def __init__(
        self, connection: Any, arguments: Arguments, max_connections: int, *, asynchronous: bool
    ) -> None:
        guard = _create_guard(arguments)
        max_reply_bytes = guard.policy.max_reply_bytes if guard else UNLIMITED_BYTES
        settings = create_settings(connection, arguments, max_connections, max_reply_bytes)
        self.router = create_router(
            settings, asynchronous=asynchronous, observer=arguments.get("observer")
        )
        self.timeout = get_socket_timeout(arguments) or float(MAX_TIMEOUT_SECONDS)
        self.is_cluster = settings.target.topology == "cluster"
        self.prefers_replicas = settings.read_from == "replica"
        self.legacy_responses: bool = arguments.get("legacy_responses", True)
        self.may_lack_resp3 = get_protocol(arguments) == 3
        """Cleared once the server is known to have accepted RESP3."""
        encoder: Encoder = connection.encoder
        self.codec = CallCodec(encoder, guard, self.is_cluster)
        self.keyspace_specs = keyspace.get_composite_specs(guard, self.is_cluster)
        """The commands that take several calls, so that a pipeline cannot contain them."""
        self.special_specs = self.keyspace_specs | STATEFUL_SPECS | _WAIT_SPECS
        """The commands that only `send_call` can send."""
        if self.is_cluster:
            self.special_specs |= keyspace.MULTI_SLOT_SPECS
        weakref.finalize(self, self.router.abort).atexit = False

    def build_calls(self, commands: Iterable[tuple[Any, ...]]) -> list[Call[Any]]:
        """Return the calls of a pipeline. Raises DataError or PolicyError."""
        build_call = self.codec.build_call
        calls = [build_call(args) for args in commands]  # `map` would re-enter the interpreter
        if self.keyspace_specs:
            self.refuse_composite_calls(calls)
        if self.codec.guard and calls:
            try:
                self.codec.guard.check_batch_size(calls[-1].spec, len(calls))
            except Error as error:
                raise convert_error(error) from None
        return calls

    def refuse_composite_calls(self, calls: Sequence[Call[Any]]) -> None:
        for call in calls:
            if call.spec in self.keyspace_specs:
                reason = "with a namespace or a Cluster, it cannot be in a pipeline or transaction"
                raise build_refusal(call.spec.name, reason)

    def get_timeout(self, call_count: int) -> float:
        return self.timeout * (1 + call_count // _COMMANDS_PER_TIMEOUT)

    async def send_call(self, call: Call[Any]) -> None:
        """Send any `call` that needs no pinned connection, and set its `reply`."""
        router, spec = self.router, call.spec
        if spec in SESSION_SPECS:
            await self._send_on_new_connection(call)
        elif spec in STATEFUL_SPECS:
            reason = (
                "it would change a connection that other callers share; "
                "use pipeline(), pubsub(), monitor() or client()"
            )
            raise build_refusal(spec.name, reason)
        elif spec in _WAIT_SPECS:  # it must follow the caller's writes on their connection
            block_seconds, call.block_seconds = call.block_seconds, 0.0
            await router.send_call(call, min(self.timeout + block_seconds, MAX_TIMEOUT_SECONDS))
        elif spec in self.special_specs:
            await keyspace.send_composite_call(router, self.codec, call, self.timeout)
        elif self.prefers_replicas and router.can_read_from_replica((call,)):
            await router.read_from_replicas((call,), router.get_deadline(self.timeout))
        else:
            await router.send_call(call, self.timeout)

    async def send_calls(self, calls: Sequence[Call[Any]], atomic: bool) -> None:
        """Send the calls of a pipeline on shared connections, and set the `reply` of each."""
        router, timeout = self.router, self.get_timeout(len(calls))
        if self.prefers_replicas and not atomic and router.can_read_from_replica(calls):
            await router.read_from_replicas(calls, router.get_deadline(timeout))
        else:
            await router.send_calls(calls, atomic, timeout)
        if has_error(calls):
            merge_batch_outcomes(calls)

    def is_resp2_fallback(self, call: Call[Any]) -> bool:
        """Return whether the server that answered `call` refused the requested RESP3."""
        if not self.may_lack_resp3 or type(call.reply) is ErrorValue:
            return False
        node = self.router.find_node(call.address)
        self.may_lack_resp3 = node is not None and node.hello.get(b"proto") != 3
        return self.may_lack_resp3

    async def _send_on_new_connection(self, call: Call[Any]) -> None:
        deadline = self.router.get_deadline(self.timeout)
        try:
            connection = await PinnedConnection.connect(self.router, [call], deadline)
        except TransportError as error:
            call.reply, call.address = error.value, self.router.name
            return
        try:
            await connection.exchange([call], deadline)
        finally:
            connection.close()


def _create_guard(arguments: Arguments) -> RawCommandGuard | None:
    policy: Policy | None = arguments.get("policy")
    namespace, permits = arguments.get("namespace"), arguments.get("permits") or ()
    if policy is None and namespace is None:
        if permits:
            raise ConfigError("permits require a policy or a namespace")
        return None
    observer = arguments.get("observer")
    on_refusal = observer.record_refusal if observer else None
    return RawCommandGuard(policy, namespace, "", on_refusal, permits)
