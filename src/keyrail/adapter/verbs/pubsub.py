"""Verbs for pub/sub."""

from contextlib import closing
from time import monotonic
from typing import Any

from keyrail.adapter.argument_types import MessageCount, Name, Timeout, Value
from keyrail.adapter.output import (
    ITEM_OVERHEAD_BYTES,
    Json,
    OutputBudget,
    bytes_to_json,
    name_to_json,
)
from keyrail.adapter.verb import VerbContext, verb
from keyrail.client import ClientCore, Gap, PubSubListener
from keyrail.commands import publishing
from keyrail.commands.base.command import Command
from keyrail.commands.base.key import typed


@verb("PUBLISH", result_key="subscribers")
def publish(budget: OutputBudget, channel: Name, message: Value) -> Command[Any]:
    """Publish `message` to `channel`, and return the number of subscribers that received it."""
    return publishing.publish(channel, message)


@verb("SUBSCRIBE")
async def subscribe(
    context: VerbContext,
    budget: OutputBudget,
    channel: Name,
    timeout_s: Timeout = 1,
    max_messages: MessageCount = 10,
) -> Json:
    """Return a channel's messages, waiting until `timeout_s` passes or `max_messages` arrive."""
    core = context.core
    with closing(await open_listener(core, channel)) as listener:
        return await collect_messages(core, budget, listener, channel, timeout_s, max_messages)


async def open_listener(core: ClientCore, channel: str) -> PubSubListener:
    """Return a listener on `channel`, once the server has confirmed the subscription."""
    listener = PubSubListener(core, "")
    try:
        await listener.add_topics([typed(channel, bytes)])
    except BaseException:
        listener.close()
        raise
    return listener


async def collect_messages(
    core: ClientCore,
    budget: OutputBudget,
    listener: PubSubListener,
    channel: str,
    timeout_s: float,
    max_messages: int,
) -> Json:
    """Receive messages from `listener`, and return the result of the `subscribe` verb.

    A message is never truncated, because the caller receives its only copy.
    """
    messages: list[object] = []
    result: Json = {"channel": name_to_json(channel), "messages": messages}
    deadline = monotonic() + timeout_s
    while len(messages) < max_messages and (item := await listener.get_message(deadline)):
        if isinstance(item, Gap):
            result["gap"] = item.reason
            continue
        messages.append(bytes_to_json(item.data))
        budget.used_bytes += len(item.data) + ITEM_OVERHEAD_BYTES
        if not budget.remaining_bytes:
            result["truncated"] = True
            break
    if connection_error := listener.last_error:
        if not messages:  # an empty list would imply that nothing was published
            raise connection_error.to_exception("SUBSCRIBE", core.router.name)
        result["gap"] = "the connection was lost"
    return result
