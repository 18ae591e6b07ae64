"""Verbs for hashes. Unlike in the client, a field name may be binary."""

from typing import Any

from keyrail.adapter.argument_types import Fields, Name, Offset, TextList, Value
from keyrail.adapter.output import OutputBudget, bytes_to_json, replace_parser
from keyrail.adapter.paging import plan_value_read
from keyrail.adapter.verb import Plan, verb
from keyrail.catalog import COMMAND_SPECS
from keyrail.commands import hashes
from keyrail.commands.base.command import Command
from keyrail.errors import ArgumentError


def _encode_field_value(
    budget: OutputBudget, key: str, field: Value, remainder: bytes | None, offset: int = 0
) -> object:
    name = bytes_to_json(field) if isinstance(field, bytes) else field
    return budget.encode_value_from_offset(offset, remainder, "hget", key=key, field=name)


@verb("HGET")
def hget(budget: OutputBudget, key: Name, field: Value, offset: Offset = 0) -> Command[Any] | Plan:
    """Return the value of hash `field` from byte `offset`, or null if it does not exist."""
    command = Command(
        COMMAND_SPECS["HGET"],
        (key, field),
        lambda remainder: _encode_field_value(budget, key, field, remainder, offset),
    )
    return plan_value_read(budget, command, offset) if offset else command


@verb("HMGET")
def hmget(budget: OutputBudget, key: Name, fields: TextList) -> Command[Any]:
    """Return the value of each hash field in `fields`, in order, with null for a missing one."""

    def parse_field_values(raw_values: list[bytes | None]) -> list[object]:
        field_pairs = zip(fields, raw_values, strict=True)
        return budget.encode_all_if_fits(raw_values) or [
            _encode_field_value(budget, key, *pair) for pair in field_pairs
        ]

    return replace_parser(hashes.hmget(key, fields), parse_field_values)


@verb("HSET", result_key="updated", short_form=("key", "fields"))
def hset(
    budget: OutputBudget,
    key: Name,
    field: Value | None = None,
    value: Value | None = None,
    fields: Fields | None = None,
) -> Command[Any]:
    """Set hash `field` to `value`, or set every field in the mapping `fields`.

    `updated` is the number of fields that are new.
    """
    if fields is None and field is not None and value is not None:
        return Command(COMMAND_SPECS["HSET"], (key, field, value), int)
    if fields is None or field is not None or value is not None:
        raise ArgumentError("hset requires either field and value, or fields")
    return hashes.hset(key, mapping=fields)


@verb("HDEL", result_key="deleted")
def hdel(budget: OutputBudget, key: Name, field: Value) -> Command[Any]:
    """Delete hash `field`. `deleted` is 1 if it existed, and 0 otherwise."""
    return Command(COMMAND_SPECS["HDEL"], (key, field), int)
