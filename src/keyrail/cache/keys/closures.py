"""Decide whether the name of a nested function is enough to identify its results.

A function that captures a parameter of its enclosing function differs with each call of that
function. One that captures an object with no key encoding, such as a connection, can depend on any
state. Both require `name=`.

Plain local variables of the enclosing function are treated like module globals. They can still
differ between processes, so they become part of the entries' schema fingerprint and not of their
keys. A difference is then a miss, and an invalidation reaches both versions.
"""

import inspect
import threading
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from keyrail.cache.keys.encoding import UnsupportedKeyError, encode_value
from keyrail.errors import ArgumentError
from keyrail.serialization.inspection import get_closure_variables, get_full_name, is_record

# Objects of these types and modules affect timing or logging, but not a function's result.
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_IGNORED_MODULES = {
    "threading",
    "asyncio.locks",
    "multiprocessing.synchronize",
    "logging",
    "keyrail.cache.cache",
}


def raise_name_required(problem: str) -> NoReturn:
    raise ArgumentError(f"cannot derive a cache name: {problem}. Pass a unique name= to cached()")


class ClosureFingerprint:
    """The closure variables of a cached function, as text for its schema fingerprint.

    It must be created while the function is being defined, because it inspects the enclosing
    frames. Raises ArgumentError if the function requires `name=`.
    """

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._variable_names = {*function.__code__.co_freevars} - {function.__name__, "__class__"}
        self._local_names, self._parameter_names = _inspect_enclosing_frames(function)
        self._descriptions: dict[str, object] = {}
        self.describe_variables()

    def __bool__(self) -> bool:
        return bool(self._variable_names)

    def describe_variables(self) -> str:
        """Return text that encodes each variable's value when it was first found to be bound."""
        for name, value in get_closure_variables(self._function).items():
            if name in self._variable_names and name not in self._descriptions:
                self._descriptions[name] = self._describe_variable(name, value, {self._function})
        return ascii(sorted(self._descriptions.items())) if self._descriptions else ""

    def _describe_variable(
        self, name: str, value: object, visited_functions: set[object]
    ) -> object:
        value_type = type(value)
        if value_type in _LOCK_TYPES or value_type.__module__ in _IGNORED_MODULES:
            return None
        if name in self._parameter_names:
            self._reject_variable(name, "which is a parameter of the enclosing function")
        if name not in self._local_names:
            self._reject_variable(
                name,
                "a variable of a function that has already returned, so keyrail cannot verify "
                "that it is not one of that function's parameters",
            )
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type) and (is_record(value) or "<locals>" not in value.__qualname__):
            return get_full_name(value)
        if isinstance(unwrapped_function := unwrap_function(value), FunctionType):
            variables = (
                {}
                if unwrapped_function in visited_functions
                else get_closure_variables(unwrapped_function)
            )
            visited_functions.add(unwrapped_function)
            return get_full_name(unwrapped_function), [
                self._describe_variable(*variable, visited_functions)
                for variable in variables.items()
            ]
        try:
            return encode_value(value, exact=False)
        except (UnsupportedKeyError, RecursionError):
            self._reject_variable(name, f"a {value_type.__name__} from the enclosing function")

    def _reject_variable(self, name: str, description: str) -> NoReturn:
        raise_name_required(f"{self._function.__name__} depends on {name}, {description}")


def unwrap_function(function: Any) -> Any:
    """Return `function` without its decorators. A bound method is kept, since it has state."""
    return inspect.unwrap(function, stop=inspect.ismethod)


def get_named_function(function: object) -> FunctionType:
    """Return the `def` that `function` is or wraps. Raises ArgumentError if there is none."""
    unwrapped_function = unwrap_function(function)
    if not isinstance(unwrapped_function, FunctionType):
        raise_name_required(
            f"a {type(unwrapped_function).__name__} has state that its name does not identify"
        )
    if unwrapped_function.__name__ == "<lambda>":
        raise_name_required("a lambda has no name")
    return unwrapped_function


def _inspect_enclosing_frames(function: FunctionType) -> tuple[set[str], set[str]]:
    """Return the captured locals and the parameters of the active frames enclosing `function`."""
    local_names, parameter_names = set[str](), set[str]()
    frame = inspect.currentframe() if function.__code__.co_freevars else None
    while frame := frame and frame.f_back:
        code = frame.f_code
        is_enclosing = function.__code__.co_qualname.startswith(f"{code.co_qualname}.<locals>.")
        if is_enclosing and frame.f_globals is function.__globals__:
            arguments = inspect.getargs(code)
            names = {*arguments.args, *filter(None, (arguments.varargs, arguments.varkw))}
            parameter_names |= names - local_names  # an inner function's local shadows it
            local_names |= set(code.co_cellvars) - parameter_names
    return local_names, parameter_names
