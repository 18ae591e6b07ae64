"""Read from a decorator's source which positional arguments it passes to the function it wraps."""

import ast
import inspect
import textwrap
from types import FunctionType
from typing import Any, NamedTuple

from keyrail.serialization.inspection import get_closure_variables


class Insertion(NamedTuple):
    """One wrapper passes `argument_count` arguments of its own, starting at `position`."""

    position: int
    argument_count: int


def list_insertions(function: Any) -> list[Insertion] | None:
    """Return what each wrapper of `function` inserts, outermost first, or None if unknown.

    It is known for a wrapper that only calls `wrapped(*args)` or `wrapped(value, *args)`.
    """
    insertions = []
    while (wrapped := getattr(function, "__wrapped__", None)) is not None:
        if (insertion := _find_insertion(function, wrapped)) is None:
            return None
        insertions.append(insertion)
        function = wrapped
    return insertions


def _find_insertion(wrapper: object, wrapped: object) -> Insertion | None:
    if (definition := _parse_definition(wrapper)) is None:
        return None
    nodes = list(ast.walk(definition))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    positional_names = [
        parameter.arg for parameter in definition.args.posonlyargs + definition.args.args
    ]
    variadic_name = definition.args.vararg.arg if definition.args.vararg else None
    if any(node.id == variadic_name and isinstance(node.ctx, ast.Store) for node in names):
        return None
    wrapped_names = {
        name for name, value in get_closure_variables(wrapper).items() if value is wrapped
    }
    insertions = {
        _match_arguments(node, positional_names, variadic_name)
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in wrapped_names
    }
    return insertions.pop() if len(insertions) == 1 else None


def _match_arguments(
    call: ast.Call, positional_names: list[str], variadic_name: str | None
) -> Insertion | None:
    """Return the `Insertion` that `call` makes, or None if its arguments are not recognized.

    They must be `positional_names`, then any inserted arguments, then `*variadic_name`.
    """
    arguments = list(map(ast.unparse, call.args))
    if arguments[: len(positional_names)] != positional_names or arguments[-1:] != [
        f"*{variadic_name}"
    ]:
        return None
    inserted_arguments = arguments[len(positional_names) : -1]
    if any(argument.startswith("*") for argument in inserted_arguments):
        return None
    return Insertion(len(positional_names), len(inserted_arguments))


def _parse_definition(wrapper: object) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    if not isinstance(wrapper, FunctionType):
        return None
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(wrapper.__code__))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    return definition if definition.name == wrapper.__code__.co_name else None
