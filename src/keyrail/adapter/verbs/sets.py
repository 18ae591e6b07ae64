"""Verbs that modify sets and sorted sets. `sscan` and `zrange` read them."""

from typing import Any

from keyrail.adapter.argument_types import Name, ScoredMembers, ValueList
from keyrail.adapter.output import OutputBudget
from keyrail.adapter.verb import verb
from keyrail.commands import sets, sorted_sets
from keyrail.commands.base.command import Command


@verb("SADD", result_key="added")
def sadd(budget: OutputBudget, key: Name, members: ValueList) -> Command[Any]:
    """Add `members` to a set. `added` is the number that were not already in it."""
    return sets.sadd(key, *members)


@verb("SREM", result_key="removed")
def srem(budget: OutputBudget, key: Name, members: ValueList) -> Command[Any]:
    """Remove `members` from a set. `removed` is the number that were in it."""
    return sets.srem(key, *members)


@verb("ZADD", result_key="added")
def zadd(budget: OutputBudget, key: Name, members: ScoredMembers) -> Command[Any]:
    """Set the scores of sorted set members. `added` is the number of new members.

    `members` maps each member to its score, or is a list in the format that zrange returns.
    """
    return sorted_sets.zadd(key, members)


@verb("ZREM", result_key="removed")
def zrem(budget: OutputBudget, key: Name, members: ValueList) -> Command[Any]:
    """Remove `members` from a sorted set. `removed` is the number that were in it."""
    return sorted_sets.zrem(key, *members)
