"""`Adapter`, which runs verbs on a guarded client for blocking and asyncio callers."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self, Unpack

import keyrail.adapter.verbs  # noqa: F401 (registers the verbs)
from keyrail.adapter.audit import AuditLog
from keyrail.adapter.output import OutputBudget
from keyrail.adapter.policy import check_prefixes_match_namespace, restrict_policy, to_prefixes
from keyrail.adapter.profiles import MANIFEST, check_profile_allows_adapter
from keyrail.adapter.restrictions import Restrictions
from keyrail.adapter.settings import UrlOverrides, resolve_server_url
from keyrail.adapter.verb import VERBS, Plan, Verb, VerbContext, get_verb
from keyrail.client import (
    MIB,
    AsyncClient,
    Client,
    ClientCore,
    ClientOptions,
    CorePair,
    Policy,
    create_core,
    get_core,
    run_sync,
)
from keyrail.commands.base.arguments import to_list
from keyrail.commands.base.command import Command
from keyrail.commands.base.durations import Duration
from keyrail.errors import ArgumentError, ClosedError, ConfigError, Outcome, ReplyTooLarge

Procedure = Callable[..., Awaitable[Any]]
Arguments = Sequence[Any] | Mapping[str, Any] | None

DEFAULT_TIMEOUT_SECONDS = 5.0
MIN_OUTPUT_BYTES = 1024
_REPLY_FRAMING_BYTES = 64  # the protocol overhead of a reply, in addition to its value


class Adapter:
    """Run a fixed set of Redis operations, called verbs, under limits that the operator sets.

    No connection is opened until the first call.

    Args:
        url: The server's URL, or an existing client. A client's own policy is also enforced, and
            the adapter never closes it. If `url` is None, the server is determined by
            `connection_options` and then by the environment.
        allow_write: Allow verbs that write, pop or publish. By default they are allowed only if
            `allow_write_prefixes` is set.
        allow_prefixes: The prefixes that keys and channels must have, including any namespace.
            None allows all.
        allow_write_prefixes: Allow writes only to keys and channels with these prefixes, including
            any namespace. They are readable even if `allow_prefixes` does not list them.
        deny_verbs: Verbs to refuse. Other verbs are refused where they would have the same effect.
        max_ttl: The maximum TTL of a written key, in seconds or as a timedelta. A larger `ttl` is
            refused, and a write without one lowers the key's TTL to this.
        audit_log: A file to which each call's verb, outcome and error code are appended as a JSON
            line. Values are never logged.
        audit_keys: Also log each call's key or channel.
        namespace: A prefix that is added to every key and channel.
        timeout_s: The timeout of each call in seconds; 5 by default.
        max_output_bytes: The maximum size of the stored data in one result, at least 1,024. A
            larger result is truncated, and names the call that continues it.
        max_value_bytes: The maximum size of a written value.
        security_profile: An AINL security profile. Defaults to AINL_SECURITY_PROFILE.
        **connection_options: `host`, `port`, `db`, `username`, `password` and `ssl`.

    Raises:
        ConfigError: A setting is invalid, or no server is configured.
        PolicyError: The security profile forbids the adapter.
    """

    manifest = MANIFEST

    def __init__(
        self,
        url: str | Client | AsyncClient | None = None,
        *,
        allow_write: bool | None = None,
        allow_prefixes: str | Iterable[str] | None = None,
        allow_write_prefixes: str | Iterable[str] | None = None,
        deny_verbs: str | Iterable[str] | None = None,
        max_ttl: Duration | None = None,
        audit_log: str | os.PathLike[str] | None = None,
        audit_keys: bool = False,
        namespace: str | None = None,
        timeout_s: float | None = None,
        max_output_bytes: int = MIB,
        max_value_bytes: int = MIB,
        security_profile: str | None = None,
        **connection_options: Unpack[UrlOverrides],
    ) -> None:
        check_profile_allows_adapter(security_profile)
        if type(max_output_bytes) is not int or max_output_bytes < MIN_OUTPUT_BYTES:
            raise ConfigError(
                f"max_output_bytes must be an integer of at least {MIN_OUTPUT_BYTES}, "
                f"not {max_output_bytes!r}"
            )
        if audit_keys is not False and (audit_keys is not True or audit_log is None):
            raise ConfigError("audit_keys must be False, or True together with audit_log")
        read_prefixes = to_prefixes("allow_prefixes", allow_prefixes)
        write_prefixes = to_prefixes("allow_write_prefixes", allow_write_prefixes)
        self._restrictions = Restrictions(write_prefixes, _to_verb_names(deny_verbs), max_ttl)
        policy = Policy(
            allow_write=write_prefixes is not None if allow_write is None else allow_write,
            allow_prefixes=read_prefixes and dict.fromkeys(read_prefixes + (write_prefixes or ())),
            max_value_bytes=max_value_bytes,
            max_reply_bytes=max(Policy.max_reply_bytes, 2 * max_output_bytes),
        )
        if isinstance(url, Client | AsyncClient):
            arguments = {"namespace": namespace, "timeout_s": timeout_s, **connection_options}
            if option_names := [name for name, value in arguments.items() if value is not None]:
                raise ConfigError(
                    "namespace, timeout_s and connection options cannot be set when url is a client"
                    f" (got {', '.join(option_names)})"
                )
            client_core = get_core(url)
            core = client_core.with_policy(restrict_policy(client_core.guard.policy, policy))
        else:
            timeout = DEFAULT_TIMEOUT_SECONDS if timeout_s is None else timeout_s
            options = ClientOptions(policy=policy, namespace=namespace, timeout=timeout)
            core = create_core(
                resolve_server_url(url, connection_options), options, asynchronous=False
            )
        check_prefixes_match_namespace("allow_prefixes", read_prefixes, core.guard.scope.prefix)
        check_prefixes_match_namespace(
            "allow_write_prefixes", write_prefixes, core.guard.scope.prefix
        )
        self._audit_log = (
            None if audit_log is None else AuditLog(audit_log, includes_keys=audit_keys)
        )
        is_borrowed = isinstance(url, Client | AsyncClient)
        self._core_pair = CorePair(core, is_borrowed=is_borrowed, owner_name="adapter")
        self._cores = self._core_pair.cores  # for the fast path; empty once the adapter is closed
        self._policy = core.guard.policy
        self._max_output_bytes = min(
            max_output_bytes, core.guard.policy.max_reply_bytes - _REPLY_FRAMING_BYTES
        )
        # The verbs that need nothing from `_run_call` whenever they build a single command.
        self._fast_path_verbs = {
            name: verb
            for name, verb in VERBS.items()
            if not (verb.is_procedure or self._audit_log or name in self._restrictions.denied_verbs)
            and (self._restrictions.is_empty or not verb.spec.is_write)
        }

    @property
    def verbs(self) -> list[str]:
        """The names of the verbs that this adapter's limits allow, sorted."""
        return sorted(
            name
            for name, verb in VERBS.items()
            if (self._policy.allow_write or not verb.spec.is_write)
            and name not in self._restrictions.denied_verbs
        )

    @property
    def allow_prefixes(self) -> tuple[str, ...] | None:
        """The prefixes of readable keys and channels, including any namespace. None allows all."""
        return self._policy.prefixes

    def call(self, verb: str, args: Arguments = None) -> Any:
        """Run a verb.

        Args:
            verb: The verb's name, in any case.
            args: Its arguments, as a list or a mapping. A None argument selects the default,
                except that `ifeq` cannot be None.

        Returns:
            The result, as JSON data.

        Raises:
            ArgumentError: The verb is unknown, or an argument is invalid.
            PolicyError: The adapter's limits refuse the call.
            TransactionError: A step of a transaction failed.
            keyrail.Error: Any other failure. Its `outcome` tells whether the command ran.
        """
        core = self._cores.get(False) or self._open_core(asynchronous=False)
        if type(verb) is str and (definition := self._fast_path_verbs.get(verb)):
            bound_args = definition.bind(args)
            command = definition.function(OutputBudget(self._max_output_bytes), *bound_args)
            if type(command) is Command:
                try:
                    result = core.run_blocking(command)
                    return result if (key := definition.result_key) is None else {key: result}
                except ReplyTooLarge as error:
                    verb, args = _build_smaller_request(definition, bound_args, error)
        return run_sync(self._run_call(core, verb, args))

    async def call_async(self, verb: str, args: Arguments = None) -> Any:
        """Run a verb under asyncio. The arguments, result and exceptions are those of `call`."""
        core = self._cores.get(True) or self._open_core(asynchronous=True)
        if type(verb) is str and (definition := self._fast_path_verbs.get(verb)):
            bound_args = definition.bind(args)
            command = definition.function(OutputBudget(self._max_output_bytes), *bound_args)
            if type(command) is Command:
                try:
                    result = await core.run(command)
                    return result if (key := definition.result_key) is None else {key: result}
                except ReplyTooLarge as error:
                    verb, args = _build_smaller_request(definition, bound_args, error)
        return await self._run_call(core, verb, args)

    def close(self) -> None:
        """Close the connections that the adapter opened. Later calls raise ClosedError."""
        run_sync(self._core_pair.close(asynchronous=False))

    async def aclose(self) -> None:
        """Like `close`, for asyncio."""
        await self._core_pair.close(asynchronous=True)

    async def _run_call(
        self, core: ClientCore, verb: str, args: Arguments, procedure: Procedure | None = None
    ) -> Any:
        """Run any verb, under the restrictions and the audit log."""
        context = VerbContext(core, self._restrictions)
        with self._audit_log.record_call(verb, args) if self._audit_log else nullcontext():
            while True:
                definition = get_verb(verb)
                self._restrictions.check_verb(definition.name)
                bound_args, budget = definition.bind(args), OutputBudget(self._max_output_bytes)
                try:
                    if definition.is_procedure:
                        function = procedure or definition.function
                        return await function(context, budget, *bound_args)
                    command = definition.build_command(context, budget, bound_args)
                    result = await (
                        command.run(core) if isinstance(command, Plan) else core.run(command)
                    )
                    return result if (key := definition.result_key) is None else {key: result}
                except ReplyTooLarge as error:
                    verb, args = _build_smaller_request(definition, bound_args, error)

    def _open_core(self, asynchronous: bool) -> ClientCore:
        # Do not open new connections on behalf of a borrowed client that is already closed.
        if self._core_pair.initial_core.router.closed:
            raise ClosedError("the adapter is closed", outcome=Outcome.NOT_RUN)
        return self._core_pair.get(asynchronous)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Adapter {self._core_pair.initial_core.router.name}>"


def get_context(adapter: Adapter, *, asynchronous: bool) -> VerbContext:
    """Return the adapter's client and restrictions, for the front ends that describe them."""
    core = adapter._cores.get(asynchronous) or adapter._open_core(asynchronous)
    return VerbContext(core, adapter._restrictions)


async def call_with_procedure(
    adapter: Adapter, verb: str, args: Arguments, procedure: Procedure
) -> Any:
    """Like `adapter.call_async`, but run `procedure` instead of the verb's own function."""
    core = get_context(adapter, asynchronous=True).core
    return await adapter._run_call(core, verb, args, procedure)


def _to_verb_names(deny_verbs: str | Iterable[str] | None) -> list[str]:
    try:
        return [get_verb(name).name for name in to_list(deny_verbs or ())]
    except ArgumentError as error:
        raise ConfigError(f"deny_verbs: {error.reason}") from None


def _build_smaller_request(
    verb: Verb, bound_args: list[Any], error: ReplyTooLarge
) -> tuple[str, dict[str, Any]]:
    """Return the verb and arguments to retry with after a reply exceeded `max_reply_bytes`.

    Raises `error` if the call is a write or cannot request less data.
    """
    args_by_name = verb.name_arguments(bound_args)
    if verb.fallback:
        return verb.fallback, args_by_name
    page_size = args_by_name["count"] if "fetch_count" in args_by_name else 1  # only pages continue
    if verb.spec.is_write or page_size == 1:
        raise error
    return verb.name, {**args_by_name, "count": max(1, page_size // 8)}
