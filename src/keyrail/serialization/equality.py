"""Strict equality: the same types, order and state at every level.

Values are compared one level of nesting at a time, which keeps the loops in C.
"""

import marshal
from collections.abc import Callable, Iterable
from datetime import time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import chain, compress
from operator import attrgetter, is_
from typing import Any
from uuid import UUID

import msgspec

from keyrail.serialization.adapters import PYDANTIC_SLOTS, get_adapter, get_slots
from keyrail.serialization.builtin_types import DATE_TYPES
from keyrail.serialization.inspection import get_field_names, is_pydantic_model

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})

_CONTAINER_TYPES = (dict, list, tuple)
_EXACT_EQUALITY_TYPES = frozenset({DATE_TYPES[0], timedelta, UUID})
_TIME_TYPES = frozenset({DATE_TYPES[1], time})
_flatten = chain.from_iterable
_get_fields_set = attrgetter(PYDANTIC_SLOTS[0])
_get_fold, _get_tzinfo = attrgetter("fold"), attrgetter("tzinfo")


class StrictComparator:
    """Compares values with their decoded copies.

    `may_contain_bytes` is whether a copy can contain `bytes` or another buffer.
    """

    def __init__(self, may_contain_bytes: bool = True) -> None:
        # marshal writes every buffer as bytes, so it cannot tell them apart.
        self._can_marshal = not may_contain_bytes

    def is_equal(self, value: object, copy: object) -> bool:
        """Return whether `copy` is indistinguishable from `value`."""
        return self.are_equal([value], [copy])

    def are_equal(self, values: list[Any], copies: list[Any]) -> bool:
        """Return whether each copy is indistinguishable from its value."""
        if (
            values
            and type(values[0]) in _CONTAINER_TYPES
            and self._are_equal_by_marshal(values, copies)
        ):
            return True
        types = list(map(type, values))
        if types != list(map(type, copies)):
            return False
        distinct_types = set(types)
        if distinct_types <= SCALAR_TYPES:
            return values == copies
        if len(distinct_types) == 1:
            return self._compare_instances(types[0], values, copies)
        for group in (SCALAR_TYPES, *({cls} for cls in distinct_types - SCALAR_TYPES)):
            mask = list(map(group.__contains__, types))
            if not self.are_equal(list(compress(values, mask)), list(compress(copies, mask))):
                return False
        return True

    def _are_equal_by_marshal(self, values: list[Any], copies: list[Any]) -> bool:
        """Return True if the values and their copies have identical `marshal` serializations.

        Version 2 of that format records exact types and has no object references.
        """
        try:
            return self._can_marshal and marshal.dumps(values, 2) == marshal.dumps(copies, 2)
        except ValueError:
            return False

    def _compare_instances(self, cls: Any, values: list[Any], copies: list[Any]) -> bool:
        if cls in _CONTAINER_TYPES or (issubclass(cls, tuple) and not cls.__dictoffset__):
            return self._compare_containers(values, copies) and (
                cls is not dict
                or self._compare_items(map(dict.values, values), map(dict.values, copies))
            )
        if cls in _TIME_TYPES:
            return values == copies and self._compare_zones(values, copies)
        if cls is Decimal:  # equal decimals can differ in precision
            return _are_equal_by_key(str, values, copies)
        if (names := _get_attribute_names(cls)) and _have_only_attributes(values, names):
            if is_pydantic_model(cls) and not _are_equal_by_key(_get_fields_set, values, copies):
                return False
            return self._compare_attributes(names, values, copies)
        if cls is set or cls is frozenset:
            return values == copies and self._compare_items(
                values, map(_match_members, values, copies)
            )
        if (
            cls in _EXACT_EQUALITY_TYPES
            or issubclass(cls, Enum)
            or not (adapter := get_adapter(cls))
        ):
            return values == copies
        get_arguments = adapter.get_arguments
        return self._compare_items(map(get_arguments, values), map(get_arguments, copies))

    def _compare_zones(self, values: list[Any], copies: list[Any]) -> bool:
        zones, copied_values = list(map(_get_tzinfo, values)), list(map(_get_tzinfo, copies))
        return _are_equal_by_key(_get_fold, values, copies) and (
            all(map(is_, zones, copied_values)) or self.are_equal(zones, copied_values)
        )

    def _compare_containers(self, values: list[Any], copies: list[Any]) -> bool:
        return _are_equal_by_key(len, values, copies) and self._compare_items(values, copies)

    def _compare_items(self, values: Iterable[Any], copies: Iterable[Any]) -> bool:
        return self.are_equal(list(_flatten(values)), list(_flatten(copies)))

    def _compare_attributes(
        self, names: tuple[str, ...], values: list[Any], copies: list[Any]
    ) -> bool:
        """Compare records with their copies, one attribute at a time.

        Allocating a tuple of attributes per record would trigger the garbage collector.
        """
        for get_attribute in map(attrgetter, names):
            column = list(map(get_attribute, values))
            copied_values = list(map(get_attribute, copies))
            if not (
                self._are_equal_by_marshal(column, copied_values)
                or self.are_equal(column, copied_values)
            ):
                return False
        return True


@lru_cache(maxsize=1024)
def _get_attribute_names(cls: type) -> tuple[str, ...] | None:
    """Return the attributes to compare, or None if `cls` has state other than its fields."""
    names = get_field_names(cls)
    if names is None or issubclass(cls, _CONTAINER_TYPES):
        return None
    if is_pydantic_model(cls):
        return names + PYDANTIC_SLOTS[1:] if get_slots(cls).keys() == {*PYDANTIC_SLOTS} else None
    return names if issubclass(cls, msgspec.Struct) or get_slots(cls).keys() <= {*names} else None


def _are_equal_by_key(
    get_key: Callable[[Any], object], values: list[Any], copies: list[Any]
) -> bool:
    return list(map(get_key, values)) == list(map(get_key, copies))


def _have_only_attributes(records: list[Any], names: tuple[str, ...]) -> bool:
    if not type(records[0]).__dictoffset__:
        return True
    return all(map({*names, "__orig_class__"}.issuperset, map(vars, records)))


def _match_members(members: Iterable[Any], copies: Iterable[Any]) -> Iterable[Any]:
    """Return `copies` in the order of the equal `members`."""
    return map({copy: copy for copy in copies}.get, members)
