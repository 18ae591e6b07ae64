"""The pipeline steps of FT.AGGREGATE, and the parsing of its rows.

The server treats a missing numeric field as 0: in a mean, and as the minimum or maximum of a group
in which no document has the field. Each group therefore also counts the documents that have the
field. Means are computed over those documents, and the result is None if there are none.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from keyrail.commands.search.fields import NumericField, Reducer, SearchField, require_identifier
from keyrail.commands.search.indexes import Index
from keyrail.errors import ArgumentError

_FUNCTIONS_NEEDING_VALUES = ("AVG", "MIN", "MAX")


class AggregationPlan:
    def __init__(
        self, index: Index[Any], group_by: Iterable[SearchField], compute: Mapping[str, Reducer]
    ) -> None:
        if not isinstance(compute, Mapping) or any(
            type(reducer) is not Reducer for reducer in compute.values()
        ):
            raise ArgumentError(
                "compute must be a mapping of result names to reducers, such as COUNT or "
                f"price.sum() (got {type(compute).__name__})"
            )
        self._group_fields = list(map(index.get_field_name, group_by))
        self._text_fields = {
            name for name in self._group_fields if type(index.fields[name]) is not NumericField
        }
        self._reducers = {
            require_identifier(name, "a result's name"): (
                function,
                field and index.get_field_name(field),
            )
            for name, (function, field) in compute.items()
        }
        self._columns = [*self._group_fields, *self._reducers]
        if not self._columns or len(set(self._columns)) < len(self._columns):
            raise ArgumentError(
                "group_by and compute must define at least one column, and names must be distinct"
                f" (got {self._columns})"
            )

    def build_steps(self) -> list[str | int]:
        """Return the arguments of FT.AGGREGATE from LOAD up to, but not including, SORTBY."""
        loaded_fields = dict.fromkeys(
            [*self._group_fields, *(field for _, field in self._reducers.values() if field)]
        )
        load_steps = _encode_field_step("LOAD", loaded_fields) if loaded_fields else []
        group_steps = _encode_field_step("GROUPBY", self._group_fields)
        mean_steps: list[str | int] = []
        for name, (function, field) in self._reducers.items():
            if function in _FUNCTIONS_NEEDING_VALUES:
                load_steps += "APPLY", f"exists(@{field})", "AS", f"_has_{name}"
                group_steps += "REDUCE", "SUM", 1, f"@_has_{name}", "AS", f"_n_{name}"
            if function == "AVG":
                group_steps += "REDUCE", "SUM", 1, f"@{field}", "AS", f"_sum_{name}"
                mean = f"@_sum_{name} / (@_n_{name} + (@_n_{name} == 0))"  # NaN would break sorting
                mean_steps += "APPLY", mean, "AS", name
            else:
                operands = (1, f"@{field}") if field else (0,)
                group_steps += "REDUCE", function, *operands, "AS", name
        return [*load_steps, *group_steps, *mean_steps]

    def build_sort_args(self, sort_by: str | None, direction: str) -> list[str]:
        """Return the arguments of SORTBY. The group fields break ties, so pages do not overlap."""
        if sort_by is not None and sort_by not in self._columns:
            raise ArgumentError(f"sort_by must be one of {self._columns}, not {sort_by!r}")
        names = dict.fromkeys([sort_by, *self._group_fields] if sort_by else self._group_fields)
        return [argument for name in names for argument in (f"@{name}", direction)]

    def parse_row(self, raw_row: dict[str, bytes | None]) -> dict[str, Any]:
        return {name: self._parse_cell(name, raw_row) for name in self._columns}

    def _parse_cell(self, name: str, raw_row: dict[str, bytes | None]) -> str | int | float | None:
        value = raw_row.get(name)
        if value is None or raw_row.get(f"_n_{name}") == b"0":
            return None
        if name in self._text_fields:
            return value.decode()
        return int(value) if value.removeprefix(b"-").isdigit() else float(value)


def _encode_field_step(step_name: str, field_names: Collection[str]) -> list[str | int]:
    return [step_name, len(field_names), *map("@{}".format, field_names)]
