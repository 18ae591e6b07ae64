"""Verbs for keys of any type, and for the server."""

from typing import Any

from keyrail.adapter.argument_types import ExpectedValue, Name, Seconds, Text
from keyrail.adapter.output import Json, OutputBudget, map_result
from keyrail.adapter.verb import verb
from keyrail.commands import connection, keys
from keyrail.commands.base.command import Command


@verb("DEL", result_key="deleted")
def delete(budget: OutputBudget, key: Name, ifeq: ExpectedValue | None = None) -> Command[Any]:
    """Delete one key of any type. `deleted` is 1 if it was deleted, and 0 otherwise.

    With `ifeq`, delete it only if it is a string with that value, as when releasing a lock.
    """
    return keys.delete(key) if ifeq is None else keys.delete(key, ifeq=ifeq)


@verb("TYPE")
def type_(budget: OutputBudget, key: Name) -> Command[Any]:
    """Return the key's type: string, hash, list, set, zset or stream; none if it does not exist."""
    return keys.type(key)


@verb("TTL")
def ttl(budget: OutputBudget, key: Name) -> Command[Any]:
    """Return the key's time to live in seconds: -1 if it has no expiry, -2 if it does not exist."""
    return keys.ttl(key)


@verb("PEXPIRE", result_key="ok")
def expire(budget: OutputBudget, key: Name, ttl: Seconds) -> Command[Any]:
    """Set the key to expire after `ttl` seconds. `ok` is false if the key does not exist."""
    return keys.expire(key, ttl)


@verb("PING")
def ping(budget: OutputBudget) -> Command[Any]:
    """Return true if the server replies."""
    return connection.ping()


@verb("INFO")
def info(budget: OutputBudget, section: Text | None = None) -> Command[Any]:
    """Return the server's statistics, or one section of them, such as memory."""
    from keyrail.commands.admin import server  # its records are slow to import

    def truncate_report(report: Json) -> Json:
        fields: Json = {}
        for name, value in report.items():
            budget.used_bytes += len(f"{name}{value}")
            if not budget.remaining_bytes:
                return {**fields, "truncated": True}
            fields[name] = value
        return fields

    return map_result(server.info(*(section or "").split()), truncate_report)
