"""A cached function: a region whose keys are the function's arguments."""

import inspect
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from keyrail.cache import invalidation, operations
from keyrail.cache.concurrency.synchronization import is_in_event_loop, start_task
from keyrail.cache.keys.annotations import get_signature
from keyrail.cache.keys.builder import EntryKeys
from keyrail.cache.keys.closures import ClosureFingerprint
from keyrail.cache.keys.identity import SUPPLIED, InvalidationTargets
from keyrail.cache.keys.scheme import KeyScheme, has_receiver
from keyrail.cache.keys.wrapped import WrappedKeyScheme
from keyrail.cache.keys.wrapper_source import list_insertions
from keyrail.cache.lookup import Lookup
from keyrail.cache.operations import get_entry, get_entry_sync, unwrap_result
from keyrail.cache.outcomes import Stats, WriteResult
from keyrail.cache.policy import CachePolicy
from keyrail.cache.region_state import RegionState
from keyrail.cache.registry import RegionRegistry
from keyrail.cache.serializers import ValueSerializer
from keyrail.client import run_sync
from keyrail.errors import ArgumentError
from keyrail.serialization.inspection import get_closure_variables


@dataclass(frozen=True)
class FunctionDefinition:
    """A function with the arguments of `Cache.cached`."""

    function: Any
    name: str
    key: str | None
    tags: tuple[str, ...]
    returns: object
    policy: CachePolicy
    closure: ClosureFingerprint | None
    is_async: bool
    identity: object
    """Definitions of one name share a region's state only if this is equal."""


class CachedFunction:
    """The state of a cached function. It is pickled as its definition."""

    def __init__(self, registry: RegionRegistry, definition: FunctionDefinition) -> None:
        self._registry = registry
        self._definition = definition
        self.function = function = definition.function
        outermost_function = function.func if isinstance(function, partial) else function
        self._unwrapped = inspect.unwrap(outermost_function)
        signature = get_signature(function)
        self._has_receiver = has_receiver(signature)
        if self._has_receiver and definition.key is None:
            receiver = next(iter(signature.parameters))
            raise ArgumentError(
                f"the parameter {receiver} cannot be part of a cache key: "
                f'name the fields that identify a call, as in key="{{{receiver}.id}}"'
            )
        arguments = signature, definition.key, definition.tags, self._get_namespace
        if hasattr(outermost_function, "__wrapped__"):
            insertions = list_insertions(function) if outermost_function is function else None
            scheme: KeyScheme = WrappedKeyScheme(*arguments, insertions)
        else:
            scheme = KeyScheme(*arguments)
        self._scheme = scheme
        scheme.set_function_name(getattr(function, "__qualname__", definition.name))
        registry.tag_templates.update(scheme.list_tag_templates())
        self.region = registry.get_or_create_region(
            definition.name,
            definition.policy,
            self._create_serializer,
            definition.identity,
            lambda: scheme.signature_text,
        )
        self.region_states: tuple[RegionState, ...] = (self.region,)
        self.core = registry.core
        self._accepts_ttl = any(
            name == "ttl" or parameter.kind is parameter.VAR_KEYWORD
            for name, parameter in signature.parameters.items()
        )
        self.get_entry_keys, self.identify = self.region.get_entry_keys, scheme.identify

    def create_wrapper(self) -> Callable[..., Any]:
        """Return a `def` or `async def` wrapper, so that frameworks can detect whether to await it.

        Its closure holds only `self`, so that it can be pickled by value.
        """

        def call_blocking(*args: Any, **kwargs: Any) -> Any:
            entry_keys, region = self.get_entry_keys(self.identify(*args, **kwargs)), self.region
            if not self.core.enabled:
                return self.function(*args, **kwargs)
            store = region.get_store(False)
            result = get_entry_sync(region, store, entry_keys, self.function, args, kwargs)
            return unwrap_result(result) if type(result) is Lookup else result

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            entry_keys, region = self.get_entry_keys(self.identify(*args, **kwargs)), self.region
            if not self.core.enabled:
                return await self.function(*args, **kwargs)
            result = await get_entry(
                region, region.get_store(True), entry_keys, self.function, args, kwargs
            )
            return unwrap_result(result) if type(result) is Lookup else result

        return call_async if self._definition.is_async else call_blocking

    def invalidate(self, /, *args: Any, **kwargs: Any) -> object:
        """Invalidate the entries of every call whose arguments equal `args` and `kwargs`.

        No call that starts afterwards returns a value that was loaded before. For an async
        function, await the result.

        Returns:
            A result that is true unless the cache is disabled.

        Raises:
            ArgumentError: The arguments cannot match any call.
            keyrail.Error: The server did not confirm the invalidation. It is retried in the
                background until the server responds.
        """
        return self._invalidate_targets(self.get_targets(*args, **kwargs))

    def invalidate_bound(self, /, *args: Any, **kwargs: Any) -> object:
        """Invalidate a call of a method, where `args[0]` is known to be its receiver."""
        return self._invalidate_targets(self.get_bound_targets(*args, **kwargs))

    def get_targets(self, /, *args: Any, **kwargs: Any) -> InvalidationTargets:
        if self._has_receiver and not (args and self._is_receiver(args[0])):
            return self._get_targets_without_receiver(args, kwargs)
        return self.get_bound_targets(*args, **kwargs)

    def get_bound_targets(self, /, *args: Any, **kwargs: Any) -> InvalidationTargets:
        return self._scheme.get_targets(args, kwargs)

    def peek(self, /, *args: Any, **kwargs: Any) -> object:
        """Return what is cached for the call with `args` and `kwargs`, as `Region.peek` does.

        For an async function, await the result.
        """
        entry_keys = self._identify_call("peek", args, kwargs)
        return self._run(operations.peek_entry(self.region, self._definition.is_async, entry_keys))

    def refresh(self, /, *args: Any, **kwargs: Any) -> object:
        """Call the function with `args` and `kwargs` now, and store and return its result.

        Other callers get the previous value until then, and keep it if the function raises. An
        invalidation during the call wins. For an async function, await the result.

        Raises:
            Overloaded: `max_queue`, `max_flights` or `max_waiters` was exceeded.
            DeadlineExceeded: `queue_timeout` or `load_timeout` elapsed.
        """
        entry_keys = self._identify_call("refresh", args, kwargs)
        loader, is_async = partial(self.function, *args, **kwargs), self._definition.is_async
        if not self.core.enabled:
            return loader()
        load_entry = partial(operations.refresh_entry, self.region, is_async, entry_keys, loader)

        async def refresh_async() -> object:
            return unwrap_result(await load_entry())

        return refresh_async() if is_async else unwrap_result(run_sync(load_entry()))

    def put(self, value: object, /, *args: Any, **kwargs: Any) -> object:
        """Store `value` as the result of the call with `args` and `kwargs`, as `Region.put` does.

        The keyword `ttl` overrides the function's `ttl`, unless the function itself accepts that
        keyword. For an async function, await the result.
        """
        ttl = None if self._accepts_ttl else kwargs.pop("ttl", None)
        self.get_bound_targets(*args, **kwargs)  # rejects a value in an argument's position
        entry_keys, is_async = self._identify_call("put", args, kwargs), self._definition.is_async
        return self._run(operations.put_entry(self.region, is_async, entry_keys, value, ttl))

    def clear(self) -> object:
        """Invalidate the entries of all calls with one write. See `invalidate` for the result."""
        return self._invalidate_targets(InvalidationTargets(clears_region=True))

    def stats(self) -> Stats:
        """Return this process's counters for the function."""
        return self.region.get_stats()

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker receives a new function object with each task, and should keep one region.
        return type(self), (self._registry, replace(self._definition, identity=None))

    def _invalidate_targets(self, targets: InvalidationTargets) -> object:
        is_async = self._definition.is_async
        return self._run(invalidation.invalidate_keys(self.region, is_async, targets))

    def _run(self, coroutine: Coroutine[Any, Any, object]) -> object:
        return coroutine if self._definition.is_async else run_sync(coroutine)

    def _identify_call(
        self, method_name: str, args: Sequence[object], kwargs: Mapping[str, Any]
    ) -> EntryKeys:
        return self.get_entry_keys(self.identify(*args, **kwargs))

    def _is_receiver(self, value: object) -> bool:
        """Return whether `value` can be the `self` or the `cls` of the method."""
        class_name = get_defining_class_name(self._unwrapped)
        classes = list(value.__mro__) if isinstance(value, type) else []
        if next(iter(self._scheme.parameters)) == "self" or classes:
            classes += value.__class__.__mro__
        return class_name is None or any(cls.__qualname__ == class_name for cls in classes)

    def _get_targets_without_receiver(
        self, args: Sequence[object], kwargs: Mapping[str, Any]
    ) -> InvalidationTargets:
        """Return the invalidation targets of a method when `args` may lack the receiver.

        Under `classmethod` or another decorator, `invalidate` is not bound to the receiver. The
        first argument may also be a placeholder for the receiver, such as None.
        """
        scheme, receiver = self._scheme, next(iter(self._scheme.parameters))
        try:
            get_signature(self._definition.function).bind(SUPPLIED, *args, **kwargs)
        except TypeError:
            return scheme.get_targets(args, kwargs)
        if scheme.key_template is not None and receiver in scheme.key_template.variables:
            raise ArgumentError(
                f"the cache key uses {receiver}, but invalidate() did not receive it, because "
                "another decorator is applied above cached(). Apply cached() last, or pass "
                f"{receiver} as the first argument"
            )
        results, errors = [], []
        for binding in ((SUPPLIED, *args), args):
            try:
                results.append(scheme.get_targets(binding, kwargs))
            except (TypeError, AttributeError, LookupError) as error:
                errors.append(error)
        if not results:
            raise errors[0]
        return InvalidationTargets.merge(results)

    def _get_namespace(self) -> dict[str, Any]:
        return getattr(self._unwrapped, "__globals__", {}) | get_closure_variables(self._unwrapped)

    def _create_serializer(self) -> ValueSerializer:
        definition = self._definition
        closure_text = definition.closure.describe_variables() if definition.closure else ""
        version = f"{definition.policy.revision}{closure_text}"
        return self._registry.serializers.create_for_function(
            definition.function, definition.returns, version
        )


class MaybeAsyncCachedFunction(CachedFunction):
    """The state of an `async def` under a decorator whose wrapper is a plain `def`.

    The wrapper may return the coroutine or run it, possibly depending on whether an event loop is
    running, and only a call reveals which. Calls that return coroutines use a second region, so
    that a new process never treats one of their hits as a blocking result.
    """

    def __init__(self, registry: RegionRegistry, definition: FunctionDefinition) -> None:
        super().__init__(registry, definition)
        self._async_counterpart = CachedFunction(
            registry, replace(definition, name=f"{definition.name}.async", is_async=True)
        )
        self.region_states += self._async_counterpart.region_states
        self._returns_coroutine: dict[bool, bool] = {}
        """Whether calls have returned a coroutine, keyed by whether an event loop was running."""
        self.function = self._call_and_detect_coroutine

    def create_wrapper(self) -> Callable[..., Any]:
        call_blocking = super().create_wrapper()
        call_async = self._async_counterpart.create_wrapper()

        def dispatch_call(*args: Any, **kwargs: Any) -> Any:
            is_in_loop = is_in_event_loop()
            returns_coroutine = self._returns_coroutine.get(is_in_loop)
            with suppress(_CoroutineReturned):
                if returns_coroutine is None and is_in_loop:  # a blocking read would stall the loop
                    return self._call_and_detect_coroutine(*args, **kwargs)
                if not returns_coroutine:
                    return call_blocking(*args, **kwargs)
            return call_async(*args, **kwargs)

        return dispatch_call

    def stats(self) -> Stats:
        is_async = any(self._returns_coroutine.values())
        return self._async_counterpart.stats() if is_async else super().stats()

    def _identify_call(
        self, method_name: str, args: Sequence[object], kwargs: Mapping[str, Any]
    ) -> EntryKeys:
        raise ArgumentError(
            f"{method_name}() cannot tell whether {self._definition.name} is blocking or async, "
            "because a plain def wraps an async def. Apply cached() directly to the async def"
        )

    def _call_and_detect_coroutine(self, /, *args: Any, **kwargs: Any) -> Any:
        value = self._definition.function(*args, **kwargs)
        is_coroutine = self._returns_coroutine[is_in_event_loop()] = inspect.iscoroutine(value)
        if is_coroutine:
            value.close()
            raise _CoroutineReturned
        return value

    def _invalidate_targets(self, targets: InvalidationTargets) -> object:
        """Start invalidating `targets` immediately, because the caller may not await the result."""
        if is_in_event_loop() and self._returns_coroutine.get(True):
            return start_task(self._invalidate_both_regions(True, targets))
        write_result = run_sync(self._invalidate_both_regions(False, targets))
        return _AwaitableWriteResult(write_result.status, write_result.reason)

    async def _invalidate_both_regions(
        self, asynchronous: bool, targets: InvalidationTargets
    ) -> WriteResult:
        try:
            await invalidation.invalidate_keys(self.region, asynchronous, targets)
        finally:  # each region queues its own retry
            region = self._async_counterpart.region
            write_result = await invalidation.invalidate_keys(region, asynchronous, targets)
        return write_result


class _CoroutineReturned(Exception):
    """Aborts a blocking load whose wrapper returned a coroutine."""


class _AwaitableWriteResult(WriteResult):
    def __await__(self) -> Generator[None, None, WriteResult]:
        yield from ()
        return WriteResult(self.status, self.reason)


def get_defining_class_name(function: object) -> str | None:
    """Return the qualified name of the class whose body defines `function`, if any."""
    parent = getattr(function, "__qualname__", "").rpartition(".")[0]
    return parent if parent and not parent.endswith("<locals>") else None
