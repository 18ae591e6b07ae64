"""Turn operations into blocking, asyncio and batch methods. Their types are in facades.pyi.

A method is compiled on its first lookup, with the parameters of its operation, much as a dataclass
gets its `__init__`. Forwarding `*args` instead would add 10% to the cost of a batched command.
"""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

from keyrail.client.registry import FAMILIES, GROUPS, build_class_name, iterate_operations
from keyrail.transport import iterate_sync, run_sync

AnyFunction = Callable[..., Any]


class MethodTemplates(NamedTuple):
    """The method body for each type of operation, where `{}` stands for the call to it.

    A facade has no method for an operation whose template is None.
    """

    class_prefix: str
    command: str
    coroutine: str | None = None
    generator: str | None = None

    def get_template(self, operation: AnyFunction) -> str | None:
        if inspect.isasyncgenfunction(operation):
            return self.generator
        return self.coroutine if inspect.iscoroutinefunction(operation) else self.command


class _Facade:
    def __init__(self, core: Any) -> None:
        self._core = core


class _LazyMethod:
    """A descriptor that replaces itself with the compiled method on its first lookup."""

    def __init__(self, operation: AnyFunction, template: str) -> None:
        self._operation = operation
        self._template = template

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner

    def __get__(self, instance: object, owner: type) -> Any:
        method = _compile_method(self._operation, self._template)
        setattr(self._owner, method.__name__, method)
        return method.__get__(instance, owner)


def _flatten_pages(pages: AsyncGenerator[Iterable[Any], None]) -> Iterator[Any]:
    return chain.from_iterable(iterate_sync(pages))


async def _flatten_pages_async(pages: AsyncGenerator[Iterable[Any], None]) -> AsyncIterator[Any]:
    async for page in pages:
        for item in page:
            yield item


def _compile_method(operation: AnyFunction, template: str) -> AnyFunction:
    name = operation.__name__
    parameters = [
        parameter.replace(default=parameter.empty, annotation=parameter.empty)
        for parameter in inspect.signature(operation).parameters.values()
    ]
    arguments = []
    if "self._core" not in template:  # the core is the operation's first parameter
        arguments, parameters = ["self._core"], parameters[1:]
    arguments += [
        f"{parameter}={parameter}" if parameter.kind is parameter.KEYWORD_ONLY else str(parameter)
        for parameter in parameters
    ]
    source = (
        f"{'async ' if 'await ' in template else ''}"
        f"def {name}(self, {str(inspect.Signature(parameters))[1:-1]}): "
        f"return {template.format('_operation(' + ', '.join(arguments) + ')')}"
    )
    namespace = {
        "_operation": operation,
        "_run_sync": run_sync,
        "_flatten_pages": _flatten_pages,
        "_flatten_pages_async": _flatten_pages_async,
    }
    exec(compile(source, f"<keyrail {name}>", "exec"), namespace)
    method: AnyFunction = namespace[name]
    for attribute in ("__defaults__", "__kwdefaults__", "__doc__", "__module__"):
        setattr(method, attribute, getattr(operation, attribute))
    return method


@cache
def _build_facade_class(templates: MethodTemplates, group: str = "") -> Any:
    """Return the class with the methods of `group`, or with the top-level methods by default."""
    members: dict[str, object] = {
        operation.__name__: _LazyMethod(operation, template)
        for operation in iterate_operations(GROUPS[group] if group else FAMILIES)
        if (template := templates.get_template(operation))
    }
    if not group:
        members |= {name: _build_group_property(templates, name) for name in GROUPS}
    return type(build_class_name(templates.class_prefix, group), (_Facade,), members)


def _build_group_property(templates: MethodTemplates, group: str) -> object:
    return cached_property(lambda self: _build_facade_class(templates, group)(self._core))


SyncCommands = _build_facade_class(
    MethodTemplates("Sync", "self._core.run_blocking({})", "_run_sync({})", "_flatten_pages({})")
)
AsyncCommands = _build_facade_class(
    MethodTemplates("Async", "await self._core.run({})", "await {}", "_flatten_pages_async({})")
)
BatchCommands = _build_facade_class(MethodTemplates("Batch", "self._core.add_command({})"))
