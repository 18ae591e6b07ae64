"""Render the entry of one class, function, constant or operation as Markdown blocks."""

import ast
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from codegen.api import declarations
from codegen.api.docstrings import convert_docstring, render_list
from codegen.commands import format_result_type
from codegen.facades import list_declarations, parse_module
from keyrail import Error

INTERNAL_MEMBERS = {
    "CachePolicy": {"from_options", "lifetime"},
    "CustomCommand": {"check_arguments"},
    "Index": {"build_command", "decode_document", "get_field_name"},
    "Policy": {"prefixes"},
    "SearchField": {"build_definition", "get_source"},
    "ServerCode": {"check_keys"},
    "Telemetry": {"attach", "observe", "record_refusal"},
    "VectorField": {"pack"},
}
"""For each class, the members without an underscore that only keyrail itself uses."""


def render_entry(level: int, name: str, declaration: str, docstring: str | None) -> Iterator[str]:
    if not docstring:
        raise ValueError(f"{name} is public, and has no docstring")
    yield f"{'#' * level} `{name}`"
    if declaration:
        yield f"```py\n{declaration}\n```"
    yield convert_docstring(docstring)


def render_definition(path: str) -> Iterator[str]:
    """Yield the entry of the class or function that is imported as `path`."""
    definition = pkgutil.resolve_name(path)
    name = path.rpartition(".")[2]
    if name != definition.__name__:
        return render_entry(2, path, "", f"Another name for `{definition.__name__}`.")
    if not inspect.isclass(definition):
        node = declarations.find_definition(definition)
        signature = declarations.format_function(node, definition.__module__)
        return render_entry(2, path, signature, ast.get_docstring(node))
    if issubclass(definition, Exception):
        return render_exception(path, definition)
    if path.startswith("keyrail.redis."):  # redis-py documents the members
        return render_entry(2, path, "", inspect.cleandoc(definition.__doc__ or ""))
    return render_class(path, definition)


def render_exception(path: str, cls: type[Exception]) -> Iterator[str]:
    node = declarations.find_definition(cls)
    declaration = f"class {cls.__name__}({', '.join(map(ast.unparse, node.bases))})"
    if issubclass(cls, Error):
        declaration += f":\n    code = {cls.code!r}"
    return render_entry(2, path, declaration, ast.get_docstring(node))


def render_class(path: str, cls: type) -> Iterator[str]:
    class_nodes = list(declarations.iterate_class_nodes(cls))
    docstring = ast.get_docstring(class_nodes[0][1]) or ""
    methods = declarations.find_methods(cls)
    hidden_names = {
        name for base in cls.__mro__ for name in INTERNAL_MEMBERS.get(base.__name__, ())
    }
    fields = {
        name: (declarations.format_field(node, module), field_docstring)
        for module, class_node in reversed(class_nodes)
        for name, node, field_docstring in declarations.iterate_assignments(class_node.body)
        if name not in hidden_names
    }
    declaration = f"class {cls.__name__}"
    has_public_constructor = any("Args:" in (ast.get_docstring(n) or "") for _, n in class_nodes)
    if has_public_constructor and "__init__" in methods:
        module, node = methods["__init__"]
        parameters = declarations.list_parameters(node.args, module)[1:]
        declaration = declarations.format_signature(declaration, parameters)
    elif fields:
        declaration += ":" + "".join(f"\n    {field}" for field, _ in fields.values())
    yield from render_entry(2, path, declaration, docstring)
    if text_by_field := {name: text for name, (_, text) in fields.items() if text}:
        yield render_list("Attributes", text_by_field).strip()
    for name, (module, node) in methods.items():
        is_callable = name == "__call__" and ast.get_docstring(node)
        if is_callable or not (name.startswith("_") or name in hidden_names):
            signature = declarations.format_function(node, module, is_method=True)
            yield from render_entry(3, f"{cls.__name__}.{name}", signature, ast.get_docstring(node))


def render_constant(path: str, module: str) -> Iterator[str]:
    """Yield the entry of the constant that is imported as `path`, and assigned in `module`."""
    assignments = declarations.iterate_assignments(parse_module(module).body)
    docstring = next(text for name, _, text in assignments if path.endswith(f".{name}"))
    return render_entry(2, path, "", docstring)


def render_operation(receiver: str, operation: Callable[..., Any]) -> Iterator[str]:
    """Yield the entry of `operation`, as a blocking method of `receiver`, such as "db.json"."""
    signatures = []
    for node in list_declarations(operation):
        has_core_parameter = isinstance(node, ast.AsyncFunctionDef)
        parameters = declarations.list_parameters(node.args, operation.__module__)
        signatures.append(
            declarations.format_signature(
                f"def {node.name}", parameters[has_core_parameter:], format_result_type(node)
            )
        )
    name = f"{receiver}.{operation.__name__}"
    return render_entry(3, name, "\n".join(signatures), inspect.getdoc(operation))
