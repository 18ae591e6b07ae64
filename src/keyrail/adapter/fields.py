"""Encode the fields of a hash or a stream entry as JSON.

Most fields go into the `fields` mapping. A field whose name cannot be a JSON key, because it is
binary, truncated or duplicated, goes into the `other_fields` list, so that no field overwrites
another.
"""

from typing import Any

from keyrail.adapter.output import ITEM_OVERHEAD_BYTES, Json, OutputBudget

FieldPair = tuple[bytes, bytes]


def get_pair_size(pair: FieldPair) -> int:
    """Return the budget that `pair` uses when it is encoded without truncation."""
    return len(pair[0]) + len(pair[1]) + 2 * ITEM_OVERHEAD_BYTES


def encode_fields(
    budget: OutputBudget,
    pairs: list[FieldPair],
    hash_key: str | None = None,
    *,
    encode_all: bool = False,
) -> tuple[Json, int]:
    """Return the JSON for `pairs`, and the number of pairs that it contains.

    Encoding stops when `budget` is exhausted, unless `encode_all` is true. If `hash_key` is set, a
    truncated value includes the `hget` call that reads the remainder.
    """
    fields: Json = {}
    other_fields: list[Json] = []

    def encode_pair(pair: FieldPair) -> None:
        name: Any = budget.encode_value(pair[0])
        if hash_key is not None and (isinstance(name, str) or "base64" in name):
            value = budget.encode_value_from_offset(0, pair[1], "hget", key=hash_key, field=name)
        else:
            value = budget.encode_value(pair[1])
        if isinstance(name, str) and name not in fields:
            fields[name] = value
        else:
            other_fields.append({"name": name, "value": value})

    pair_count = len(
        list(map(encode_pair, pairs))
        if encode_all
        else budget.encode_until_full(pairs, get_pair_size, encode_pair)
    )
    return {"fields": fields, "other_fields": other_fields} if other_fields else {
        "fields": fields
    }, pair_count
