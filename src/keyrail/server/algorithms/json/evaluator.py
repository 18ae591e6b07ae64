"""Evaluates JSON paths against a document, within a step budget and a byte budget.

A short path can take time exponential in its length (`$..*..*..*`), or match one large value many
times. An evaluator therefore limits the number of steps and the total size of the matches. Each
limit is a constant plus an amount proportional to the document's length, and exceeding either
raises CommandError.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from keyrail.server.algorithms.json.paths import (
    Comparison,
    Filter,
    FilterQuery,
    Step,
    UnionSelector,
    Wildcard,
)
from keyrail.server.algorithms.json.regex import BoundedRegex
from keyrail.server.algorithms.json.text import (
    Json,
    are_values_equal,
    get_json_type,
    serialize_json,
)
from keyrail.server.protocol.errors import CommandError

Node: TypeAlias = tuple[Json, str | int, int]
"""The location of a value: its container, its name or index in the container, and its depth."""

_BASE_STEP_BUDGET, _STEPS_PER_BYTE = 1_000_000, 4
_BASE_BYTE_BUDGET, _MATCHED_BYTES_PER_BYTE = 16 << 20, 16
_OPERATORS: dict[str, Callable[[Json, Json], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MISSING = object()


class PathEvaluator:
    """Evaluates the paths of one command against a document whose text is `length` bytes."""

    __slots__ = (
        "_length",
        "_match_count",
        "_regexes",
        "_remaining_bytes",
        "_remaining_steps",
        "_root",
    )

    def __init__(self, root: Node, length: int) -> None:
        self._root = root
        self._length = length
        self._remaining_steps = _BASE_STEP_BUDGET + _STEPS_PER_BYTE * length
        self._remaining_bytes = _BASE_BYTE_BUDGET + _MATCHED_BYTES_PER_BYTE * length
        self._match_count = 0
        self._regexes: dict[str, BoundedRegex] = {}

    def find_nodes(self, steps: Sequence[Step]) -> list[Node]:
        nodes = self._apply_steps(steps, self._root)
        self._match_count += len(nodes)
        # No match is longer than the document, so measure only if that bound exceeds the budget.
        if self._match_count * self._length > self._remaining_bytes:
            for container, slot, _ in nodes:
                self._remaining_bytes -= len(serialize_json(container[slot]))
                if self._remaining_bytes < 0:
                    raise CommandError("ERR the path matches the document too many times over")
        return nodes

    def find_values(self, steps: Sequence[Step]) -> list[Json]:
        return [container[slot] for container, slot, _ in self.find_nodes(steps)]

    def _consume_steps(self, step_count: int) -> None:
        self._remaining_steps -= step_count
        if self._remaining_steps < 0:
            raise CommandError("ERR the path takes too many steps to evaluate")

    def _apply_steps(self, steps: Sequence[Step], start: Node) -> list[Node]:
        nodes = [start]
        for step in steps:
            self._consume_steps(len(nodes))
            if type(step) is str:
                nodes = [
                    (value, step, depth + 1)
                    for container, slot, depth in nodes
                    if type(value := container[slot]) is dict and step in value
                ]
            else:
                nodes = [child for node in nodes for child in self._apply_step(step, node)]
            if not nodes:
                break
        return nodes

    def _apply_step(self, step: Step, node: Node) -> list[Node]:
        if step is Wildcard.DESCENDANT:
            nodes: list[Node] = []
            collect_descendants(node, nodes)
            self._consume_steps(len(nodes))
            return nodes
        container, slot, depth = node
        value = container[slot]
        if type(value) is not list and type(value) is not dict:  # a filter tests the scalar itself
            return (
                [node] if isinstance(step, Filter) and self._evaluate_condition(step, node) else []
            )
        nodes = [(value, child_slot, depth + 1) for child_slot in _select_slots(step, value)]
        self._consume_steps(len(step.slots if isinstance(step, UnionSelector) else nodes))
        if isinstance(step, Filter):
            return [child for child in nodes if self._evaluate_condition(step, child)]
        return nodes

    def _evaluate_condition(self, condition: Filter | Comparison, node: Node) -> bool:
        self._consume_steps(1)
        if isinstance(condition, Filter):
            for conditions in condition.alternatives:
                for subcondition in conditions:
                    if not self._evaluate_condition(subcondition, node):
                        break
                else:
                    return True
            return False
        left_operand = self._evaluate_operand(condition.left, node)
        if not condition.operator:
            return left_operand is not _MISSING
        right_operand = self._evaluate_operand(condition.right, node)
        if condition.operator == "=~":
            are_strings = type(left_operand) is type(right_operand) is str
            return are_strings and self._get_or_compile_regex(right_operand).has_match(left_operand)
        if left_operand is _MISSING or get_json_type(left_operand) is not get_json_type(
            right_operand
        ):
            return condition.operator == "!="
        return self._compare_values(left_operand, condition.operator, right_operand)

    def _compare_values(self, left_value: Json, symbol: str, right_value: Json) -> bool:
        """Apply the comparison operator `symbol` to `left_value` and `right_value`.

        Both must have the same JSON type. Arrays and objects support only `==` and `!=`.
        """
        if type(left_value) is list or type(left_value) is dict:
            self._consume_steps(len(serialize_json(left_value)) // 2)
            if symbol not in ("==", "!="):
                return False
            return are_values_equal(left_value, right_value, get_json_type) == (symbol == "==")
        if type(left_value) is str:
            self._consume_steps(min(len(left_value), len(right_value)) // 1024)
        return _OPERATORS[symbol](*((0, 0) if left_value is None else (left_value, right_value)))

    def _evaluate_operand(self, operand: FilterQuery | Json, node: Node) -> Json:
        if not isinstance(operand, FilterQuery):
            return operand
        nodes = self._apply_steps(operand.steps, self._root if operand.absolute else node)
        return nodes[0][0][nodes[0][1]] if len(nodes) == 1 else _MISSING

    def _get_or_compile_regex(self, source: str) -> BoundedRegex:
        if source not in self._regexes:
            self._regexes[source] = BoundedRegex(source, self._consume_steps)
        return self._regexes[source]


def collect_descendants(node: Node, nodes: list[Node]) -> None:
    """Append `node` and all of its descendants to `nodes`."""
    container, slot, depth = node
    value = container[slot]
    nodes.append(node)
    if type(value) is dict or type(value) is list:
        for child_slot in value if type(value) is dict else range(len(value)):
            collect_descendants((value, child_slot, depth + 1), nodes)


def _select_slots(step: Step, container: list[Json] | dict[str, Json]) -> Iterable[str | int]:
    """Return the names or indexes in `container` that `step` selects or its filter must test."""
    if step is Wildcard.CHILD or isinstance(step, Filter):
        return container if isinstance(container, dict) else range(len(container))
    selectors = step.slots if isinstance(step, UnionSelector) else [step]
    if isinstance(container, dict):
        return [name for name in selectors if isinstance(name, str) and name in container]
    size = len(container)
    if isinstance(step, slice):
        return range(size)[step]
    indexes = (
        max(index + size, 0) if index < 0 else index
        for index in selectors
        if isinstance(index, int)
    )
    return [index for index in indexes if index < size]
