"""The verb registry. A verb is a function whose annotations give its argument types.

Most verbs are plain functions that take the call's `OutputBudget` and return a `Command`, whose
result is the verb's result. A verb that benefits from several round trips returns a `Plan` instead.
A verb that cannot be one command is a procedure: an `async def` function that takes a
`VerbContext` before the budget, and returns the result itself.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, get_args

from keyrail.adapter.argument_types import ArgumentType, InvalidArgumentError
from keyrail.adapter.output import OutputBudget
from keyrail.adapter.restrictions import Restrictions
from keyrail.catalog import COMMAND_SPECS
from keyrail.client import ClientCore
from keyrail.commands.base.command import Command
from keyrail.errors import ArgumentError
from keyrail.serialization.text import describe_name, describe_text

F = TypeVar("F", bound=Callable[..., Any])
StepBuilder = Callable[..., Awaitable[Command[Any]]]

REQUIRED = inspect.Parameter.empty


class VerbContext(NamedTuple):
    """The client and the limits with which a call runs."""

    core: ClientCore
    restrictions: Restrictions


class Plan(NamedTuple):
    """A call that is the command `step` in a transaction, and the coroutine `run` outside one.

    It must not store a value, because `max_ttl` can be applied only to a single command.
    """

    step: Command[Any]
    run: Callable[[ClientCore], Awaitable[Any]]


class VerbParameter(NamedTuple):
    name: str
    argument_type: ArgumentType
    default: object


class Verb:
    """A registered verb. See `verb` for the arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        command_name: str,
        result_key: str | None,
        build_step: StepBuilder | None,
        fallback: str | None,
        short_form: tuple[str, ...],
    ) -> None:
        self.name = function.__name__.rstrip("_")
        self.function = function
        self.spec = COMMAND_SPECS[command_name]
        self.result_key = result_key
        self.build_step = build_step
        self.fallback = fallback
        self.short_form = short_form
        self.is_procedure = inspect.iscoroutinefunction(function)

    @cached_property
    def parameters(self) -> list[VerbParameter]:
        declared_parameters = list(inspect.signature(self.function).parameters.values())
        return [
            VerbParameter(
                parameter.name, _get_argument_type(parameter.annotation), parameter.default
            )
            for parameter in declared_parameters[1 + self.is_procedure :]
        ]

    @cached_property
    def _native_signatures(self) -> set[tuple[type | None, ...]]:
        """The type signatures of the argument lists that need no conversion."""
        types = tuple(parameter.argument_type.native_type for parameter in self.parameters)
        required_count = sum(parameter.default is REQUIRED for parameter in self.parameters)
        signatures = {types[:length] for length in range(required_count, len(types) + 1)}
        return signatures - {types[: len(self.short_form)]} if self.short_form else signatures

    @property
    def description(self) -> str:
        return " ".join((self.function.__doc__ or "").split())

    @property
    def usage(self) -> str:
        names = (
            parameter.name if parameter.default is REQUIRED else f"[{parameter.name}]"
            for parameter in self.parameters
        )
        return " ".join([self.name, *names])

    def bind(self, args: object) -> list[Any]:
        """Validate and convert `args`, a list or a mapping. A None argument selects the default.

        Trailing defaults may be absent from the returned list. Raises ArgumentError.
        """
        if type(args) is list and tuple(map(type, args)) in self._native_signatures:
            return args
        return self.bind_with_defaults(args)

    def bind_with_defaults(self, args: object) -> list[Any]:
        """Like `bind`, but return a value for every parameter."""
        args_by_name = self._map_by_name(args)
        return [self._convert_argument(parameter, args_by_name) for parameter in self.parameters]

    def bind_parameter(self, parameter: VerbParameter, args: object) -> Any:
        """Like `bind`, but validate and return only the argument for `parameter`."""
        return self._convert_argument(parameter, self._map_by_name(args))

    def name_arguments(self, bound_args: list[Any]) -> dict[str, Any]:
        """Map each parameter's name to its value in `bound_args`, or to its default."""
        return {
            parameter.name: bound_args[index] if index < len(bound_args) else parameter.default
            for index, parameter in enumerate(self.parameters)
        }

    def build_command(
        self, context: VerbContext, budget: OutputBudget, bound_args: list[Any]
    ) -> Command[Any] | Plan:
        """Call a verb that is not a procedure, and apply the context's restrictions to a write."""
        command: Command[Any] | Plan = self.function(budget, *bound_args)
        core, restrictions = context
        if restrictions.is_empty or not self.spec.is_write:
            return command
        named_args = self.name_arguments(bound_args)
        restrictions.check_write(core, self.name, named_args)
        if isinstance(command, Plan):
            return command
        return restrictions.bound_lifetime(core, self.name, named_args, command)

    def _map_by_name(self, args: object) -> Mapping[str, object]:
        names = [parameter.name for parameter in self.parameters]
        if args is None:
            return {}
        if isinstance(args, list | tuple):
            if len(args) > len(names):
                reason = f"too many arguments: got {len(args)}, expected at most {len(names)}"
                raise self._make_usage_error(reason)
            if len(args) == len(self.short_form):
                return dict(zip(self.short_form, args, strict=True))
            return dict(zip(names, args, strict=False))
        if not isinstance(args, Mapping):
            raise self._make_usage_error(
                f"args must be a list or a mapping, not {type(args).__name__}"
            )
        if args.keys() - names:
            unknown_name = next(name for name in args if name not in names)
            # A mapping without any parameter name may be `{key: value}`, and keys are secret.
            describe_unknown = describe_name if args.keys() & names else describe_text
            raise self._make_usage_error(
                "args contains an unknown name; it must use the verb's parameter names"
                f" (got {describe_unknown(unknown_name)})"
            )
        return args

    def _convert_argument(
        self, parameter: VerbParameter, args_by_name: Mapping[str, object]
    ) -> object:
        name, argument_type, default = parameter
        if (argument := args_by_name.get(name)) is None:
            if default is REQUIRED:
                raise self._make_usage_error(f"{name} is missing")
            if argument_type.rejects_null and name in args_by_name:
                raise self._make_usage_error(f"{name} cannot be null; omit it for no condition")
            return default
        try:
            return argument_type.convert(argument)
        except InvalidArgumentError as error:
            raise self._make_usage_error(f"{name} {error}") from None

    def _make_usage_error(self, reason: str) -> ArgumentError:
        return ArgumentError(f"{reason}. Usage: {self.usage}")


def _get_argument_type(annotation: object) -> ArgumentType:
    base_type, metadata = get_args(annotation)[:2]
    if isinstance(metadata, ArgumentType):
        return metadata
    return _get_argument_type(base_type)  # the annotation is `X | None`


VERBS: dict[str, Verb] = {}


def verb(
    command_name: str,
    *,
    result_key: str | None = None,
    build_step: StepBuilder | None = None,
    fallback: str | None = None,
    short_form: tuple[str, ...] = (),
) -> Callable[[F], F]:
    """Register the decorated function as a verb. Its docstring is its MCP tool description.

    Args:
        command_name: The catalog command that determines whether the verb writes.
        result_key: If set, the result outside a transaction is `{result_key: result}`.
        build_step: Builds a procedure's command inside a transaction. A procedure without one
            cannot be a transaction step.
        fallback: The verb to run instead when the reply exceeds `Policy.max_reply_bytes`.
        short_form: The parameters that an argument list of exactly this length supplies.
    """

    def register_verb(function: F) -> F:
        registered_verb = Verb(function, command_name, result_key, build_step, fallback, short_form)
        VERBS[registered_verb.name] = registered_verb
        return function

    return register_verb


def get_verb(name: object) -> Verb:
    """Return the verb called `name`, ignoring case. Raises ArgumentError if there is none."""
    matching_verb = VERBS.get(name.strip().lower()) if isinstance(name, str) else None
    if matching_verb is None:
        raise ArgumentError(
            f"unknown verb; valid verbs are {', '.join(sorted(VERBS))} (got {describe_name(name)})"
        )
    return matching_verb
