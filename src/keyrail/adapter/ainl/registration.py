"""The class to register in AINL's adapter registry."""

from typing import Any

from runtime.adapters.base import AdapterError, RuntimeAdapter

from keyrail.adapter.adapter import Adapter
from keyrail.adapter.ainl.source import QUOTE_MARKER, TEMPLATE_MARKER, substitute_variables
from keyrail.adapter.ainl.subscriptions import WorkflowSubscriptions
from keyrail.adapter.errors import describe
from keyrail.adapter.profiles import MANIFEST
from keyrail.errors import ArgumentError, Error

Frame = dict[str, object] | None

_STEP_ARGUMENT_DEPTH = 3  # the nesting of X in a transaction's [{"args": [X]}]


class RedisAdapterError(AdapterError):  # type: ignore[misc]  # AINL ships no types
    """A keyrail error, wrapped so that a workflow's `Err` and `Retry` steps can catch it.

    Attributes:
        error: The original `keyrail.Error`.
        code: Its error code.
        outcome: Whether the command ran.
    """

    def __init__(self, error: Error) -> None:
        report = describe(error)
        super().__init__("redis {code}, outcome {outcome}: {message}".format_map(report))
        self.error, self.code, self.outcome = error, error.code, error.outcome


class RedisAdapter(RuntimeAdapter):  # type: ignore[misc]
    """An AINL runtime adapter. Use it as `registry.register("redis", RedisAdapter(adapter))`.

    Args:
        adapter: Runs the verbs. The caller remains responsible for closing it.
    """

    manifest = MANIFEST

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._subscriptions = WorkflowSubscriptions(adapter)

    def call(self, target: str, args: list[Any], context: Frame = None) -> Any:
        """Run one workflow step on the synchronous runtime.

        Args:
            target: The verb's name.
            args: The verb's arguments.
            context: The workflow's variables.

        Returns:
            The verb's result, as JSON data.

        Raises:
            RedisAdapterError: The verb was refused or failed.
        """
        try:
            return self.adapter.call(*_restore_arguments(target, args, context))
        except Error as error:
            raise RedisAdapterError(error) from error

    async def call_async(self, target: str, args: list[Any], context: Frame = None) -> Any:
        """Like `call`, for the asynchronous runtime. A subscription lasts until the run ends."""
        try:
            verb, args = _restore_arguments(target, args, context)
            if verb == "subscribe" and context and (run_id := context.get("_run_id")):
                return await self._subscriptions.subscribe(run_id, args)
            return await self.adapter.call_async(verb, args)
        except Error as error:
            raise RedisAdapterError(error) from error


def _restore_arguments(target: str, args: list[Any], frame: Frame) -> tuple[str, list[Any]]:
    """Return the verb and arguments of a step, without the markers that `prepare` inserted."""
    verb = target.removeprefix(QUOTE_MARKER).lower()
    if verb == "ping":  # AINL's grammar requires a placeholder argument
        return verb, []
    return verb, [
        argument
        if type(argument) is not str or not argument.startswith(QUOTE_MARKER)
        else _restore_text(verb, argument, frame or {})
        for argument in args
    ]


def _restore_text(verb: str, marked_text: str, frame: dict[str, object]) -> str:
    # A variable can hold stored text that imitates the marker, to reveal other variables.
    if not marked_text.startswith(TEMPLATE_MARKER) or marked_text in frame.values():
        return marked_text.removeprefix(QUOTE_MARKER)

    def get_variable(name: str, depth: int) -> object:
        # A null argument selects a default, as in a plain step. Any other null would be data.
        if name not in frame and (verb, depth) != ("transaction", _STEP_ARGUMENT_DEPTH):
            raise ArgumentError(
                f'a literal uses the undefined variable {name}; write "\\u0024{name}" for the text'
            )
        return frame.get(name)

    return substitute_variables(marked_text.removeprefix(TEMPLATE_MARKER), get_variable)
