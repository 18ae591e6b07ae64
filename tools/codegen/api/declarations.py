"""Read declarations from the source, where annotations still have the names that it gives them."""

import ast
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from codegen.facades import parse_module

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef

MAX_LINE_LENGTH = 80


def find_definition(definition: Any) -> Any:
    """Return the node of a module-level class or function, or None if it is built at run time."""
    nodes = parse_module(definition.__module__).body
    return next((n for n in reversed(nodes) if getattr(n, "name", "") == definition.__name__), None)


def iterate_class_nodes(cls: type) -> Iterator[tuple[str, ast.ClassDef]]:
    """Yield the module name and the node of `cls`, then of each of its bases in keyrail."""
    for base in cls.__mro__:
        if base.__module__.startswith("keyrail.") and (node := find_definition(base)):
            yield base.__module__, node


def find_methods(cls: type) -> dict[str, tuple[str, FunctionNode]]:
    """Return the module name and the node of each method and property of `cls`, by name."""
    methods: dict[str, tuple[str, FunctionNode]] = {}
    for module, class_node in iterate_class_nodes(cls):
        nodes = [node for node in class_node.body if isinstance(node, FunctionNode)]
        nodes += [node for node in nodes if ast.get_docstring(node)]  # preferred among overloads
        own_methods = {node.name: (module, node) for node in nodes}
        methods |= {name: method for name, method in own_methods.items() if name not in methods}
    return methods


def iterate_assignments(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt, str]]:
    """Yield the name, the node and the docstring of each public assignment in `body`."""
    for node, next_node in itertools.pairwise([*body, None]):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            docstring = ast.get_docstring(ast.Module([next_node], [])) or ""
            if not name.startswith("_"):
                yield name, node, docstring


def is_property(node: FunctionNode) -> bool:
    return any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list)


def format_default(node: ast.expr, module: str) -> str:
    """Return the source of the default value `node`, or the value of a constant that it names."""
    value = vars(sys.modules[module]).get(node.id) if isinstance(node, ast.Name) else None
    if type(value) in (int, float):
        return f"{value:_}"
    return repr(value) if type(value) is str else ast.unparse(node)


def format_annotation(node: ast.expr) -> str:
    is_quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return node.value if is_quoted else ast.unparse(node)


def format_field(node: ast.AnnAssign | ast.Assign, module: str) -> str:
    if isinstance(node, ast.Assign):
        return ast.unparse(node)
    default = f" = {format_default(node.value, module)}" if node.value else ""
    return f"{ast.unparse(node.target)}: {format_annotation(node.annotation)}{default}"


def list_parameters(arguments: ast.arguments, module: str) -> list[str]:
    def format_parameter(parameter: ast.arg, default: ast.expr | None = None) -> str:
        annotation = f": {format_annotation(parameter.annotation)}" if parameter.annotation else ""
        assignment = f" = {format_default(default, module)}" if default else ""
        return parameter.arg + annotation + assignment

    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(format_parameter, positional, defaults))
    if arguments.posonlyargs:
        parameters.insert(len(arguments.posonlyargs), "/")
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append("*" + (format_parameter(arguments.vararg) if arguments.vararg else ""))
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append("**" + format_parameter(arguments.kwarg))
    return parameters


def format_signature(prefix: str, parameters: list[str], result: str = "") -> str:
    """Return `prefix(parameters) -> result`, with one parameter on each line if it is long."""
    suffix = f" -> {result}" if result else ""
    if len(line := f"{prefix}({', '.join(parameters)}){suffix}") <= MAX_LINE_LENGTH:
        return line
    lines = "".join(f"    {parameter},\n" for parameter in parameters)
    return f"{prefix}(\n{lines}){suffix}"


def format_function(node: FunctionNode, module: str, *, is_method: bool = False) -> str:
    result = format_annotation(node.returns) if node.returns else ""
    if is_property(node):
        return f"{node.name}: {result}"
    keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    parameters = list_parameters(node.args, module)[is_method:]
    if parameters[:1] == ["/"]:  # it applied only to `self`
        del parameters[0]
    return format_signature(f"{keyword} {node.name}", parameters, result)
