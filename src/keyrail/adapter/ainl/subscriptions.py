"""Subscriptions that stay open between the steps of a run on AINL's asynchronous runtime.

Without them, a workflow that calls `subscribe` in a loop would miss the messages published between
calls. A subscription belongs to one run, so a workflow never receives another run's messages. It is
closed when the run's task finishes or starts another run.
"""

import asyncio

from keyrail.adapter.adapter import Adapter, call_with_procedure
from keyrail.adapter.output import Json, OutputBudget
from keyrail.adapter.verb import VERBS, VerbContext
from keyrail.adapter.verbs.pubsub import collect_messages, open_listener
from keyrail.client import PubSubListener


class WorkflowSubscriptions:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._listeners_by_task: dict[object, tuple[object, dict[str, PubSubListener]]] = {}
        """Maps each task to the ID of its latest run and that run's listeners by channel."""

    async def subscribe(self, run_id: object, args: list[object]) -> object:
        """Run the `subscribe` verb on the run's subscription, which is opened on first use."""

        async def collect_from_run(
            context: VerbContext, budget: OutputBudget, *bound_args: object
        ) -> Json:
            channel, timeout_s, max_messages = VERBS["subscribe"].bind_with_defaults(bound_args)
            listeners = self._get_listeners(run_id)
            if channel not in listeners:
                listeners[channel] = await open_listener(context.core, channel)
            return await collect_messages(
                context.core, budget, listeners[channel], channel, timeout_s, max_messages
            )

        return await call_with_procedure(self._adapter, "subscribe", args, collect_from_run)

    def _get_listeners(self, run_id: object) -> dict[str, PubSubListener]:
        task = asyncio.current_task()
        assert task is not None
        if task not in self._listeners_by_task:
            task.add_done_callback(self._close_listeners)
        elif self._listeners_by_task[task][0] != run_id:
            self._close_listeners(task)
        return self._listeners_by_task.setdefault(task, (run_id, {}))[1]

    def _close_listeners(self, task: object) -> None:
        for listener in self._listeners_by_task.pop(task)[1].values():
            listener.close()
