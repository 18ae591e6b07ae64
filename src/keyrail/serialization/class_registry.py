"""Decides which classes a payload may name.

A payload names a class by a label: its module, its name and a fingerprint of its fields. Nothing is
imported to resolve a label. It resolves only to a class that is one of these:

- a built-in or library type that has a conversion;
- within the declared type, or within the fields of another class that was resolved;
- a subclass of such a class, unless that is a built-in type;
- in the scope of the cached function, or in a module that is;
- named by an annotation that cannot be evaluated;
- a class of a value that this registry's serializer wrote.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from keyrail.errors import DecodeError
from keyrail.serialization.adapters import ClassAdapter, get_adapter
from keyrail.serialization.builtin_types import BUILTIN_CONVERSIONS, UnsupportedValueError
from keyrail.serialization.inspection import (
    get_field_names,
    get_full_name,
    is_class,
    is_named_tuple,
)
from keyrail.serialization.library_types import is_library_class
from keyrail.serialization.type_graph import TypeGraph, compute_fingerprint

ScopeProvider = Callable[[], Mapping[str, object]]

MAX_CLASSES = 4096
"""The limit per registry. When it is reached, the registry is cleared and resolves labels again."""

_BUILTIN_TYPES = {cls.__name__: cls for cls in BUILTIN_CONVERSIONS}


class ClassRegistry:
    """Maps labels to the classes that one serializer's payloads may name.

    `graph` has described the declared type. `get_scope` returns the cached function's variables.
    """

    def __init__(self, graph: TypeGraph, get_scope: ScopeProvider = dict) -> None:
        self._graph = graph
        self._get_scope = get_scope
        self._labels: dict[type, str] = {}
        self._classes: dict[str, type] = {}
        self._untraversed: list[type] = []
        self._traversed = set(graph.classes)
        self.generation = 0
        """Changes whenever a label stops resolving to the same class."""

    def register(self, cls: type) -> str:
        """Allow payloads to name `cls`, and return its label. Raises UnsupportedValueError."""
        if (label := self._labels.get(cls)) is not None:
            return label
        label = self._create_label(cls)
        if (registered_class := self._classes.get(label, cls)) is not cls:
            if not _can_replace_registered_class(cls):
                raise UnsupportedValueError(
                    f"an instance of one of several classes named {get_full_name(cls)}",
                    "Define each class once, at module level, with a unique name",
                )
            self._labels.pop(registered_class, None)
            self.generation += 1
        elif len(self._classes) >= MAX_CLASSES:
            self._labels, self._classes, self._untraversed = {}, {}, []
            self.generation += 1
        elif cls not in BUILTIN_CONVERSIONS:
            self._untraversed.append(cls)
        self._classes[label], self._labels[cls] = cls, label
        return label

    def resolve(self, label: str) -> ClassAdapter:
        """Return the adapter for `label`.

        Raise DecodeError if it names a class that is not allowed or has changed.
        """
        cls = self._classes.get(label) or _BUILTIN_TYPES.get(label)
        if cls is None:
            module_name, _, qualified_name = label.rpartition(":")[0].partition(":")
            cls = self.find_class(
                module_name,
                qualified_name,
                lambda candidate: self._create_label(candidate) == label,
            )
        adapter = get_adapter(cls)
        assert adapter is not None
        return adapter

    def find_class(
        self, module_name: str, qualified_name: str, is_match: Callable[[type], bool]
    ) -> type:
        """Return the first allowed class of that name that satisfies `is_match`, or raise."""
        name = qualified_name.rpartition(".")[2].partition("[")[0]
        candidate: Any
        for candidate in self._iterate_candidates(module_name, qualified_name, name):
            if (
                is_class(candidate)
                and qualified_name in (candidate.__qualname__, candidate.__name__)
                and get_adapter(candidate)
                and is_match(candidate)
            ):
                self.register(candidate)
                return candidate  # type: ignore[no-any-return]
        raise DecodeError(
            "the entry references a class that is unknown in this process or has changed"
        )

    def _iterate_candidates(
        self, module_name: str, qualified_name: str, name: str
    ) -> Iterator[object]:
        """Yield allowed objects, starting with those that are cheapest to find."""
        yield from self._graph.classes.copy()
        scope, module = self._get_scope(), sys.modules.get(module_name)
        yield _find_nested_member(scope, qualified_name)
        yield scope.get(name)
        loaded_class: Any = _find_loaded_class(module_name, qualified_name)
        if is_class(loaded_class) and (
            is_library_class(loaded_class)
            or self._has_declared_base(loaded_class)
            or scope.get(module_name.rpartition(".")[2]) is module
        ):
            yield loaded_class
        while untraversed_classes := self._untraversed[-1:]:
            self._graph.describe(untraversed_classes[0], self._traversed)
            del self._untraversed[-1:]
        yield from self._graph.classes.copy()
        if name in self._graph.unresolved_names:
            yield loaded_class
        yield from list(scope.values())  # imported under another name

    def _has_declared_base(self, cls: type) -> bool:
        bases = self._graph.classes.intersection(cls.__mro__[:-1])
        return not bases <= BUILTIN_CONVERSIONS.keys()

    def _create_label(self, cls: type) -> str:
        if cls in BUILTIN_CONVERSIONS:
            return cls.__name__
        module_name = get_full_name(cls).removesuffix(f".{cls.__qualname__}")
        if is_library_class(cls):
            return f"{module_name}:{cls.__qualname__}:"
        # Nested values have labels of their own, so the names of the fields' types are enough.
        fields = self._graph.describe_fields(cls)
        names = get_field_names(cls) or getattr(cls, "_fields", None)
        bases = [base.__name__ for base in cls.__mro__ if base in BUILTIN_CONVERSIONS]
        return f"{module_name}:{cls.__qualname__}:{compute_fingerprint(fields, names, bases).hex()}"


def _can_replace_registered_class(cls: type) -> bool:
    """Return whether `cls` is a redefinition, or a generated named tuple that has only fields."""
    is_generated_tuple = is_named_tuple(cls) and cls.__bases__ == (tuple,)
    return is_generated_tuple or _find_loaded_class(cls.__module__, cls.__qualname__) is cls


def _find_loaded_class(module_name: str, qualified_name: str) -> object:
    module = sys.modules.get(module_name)
    if not issubclass(type(module), ModuleType):
        return None
    # vars() would execute a module that importlib's LazyLoader has deferred.
    return _find_nested_member(object.__getattribute__(module, "__dict__"), qualified_name)


def _find_nested_member(namespace: Mapping[str, object], qualified_name: str) -> object:
    """Resolve `qualified_name` through `__dict__` lookups.

    `getattr` is not used, because it can import a module or run a descriptor.
    """
    member = None
    for name in qualified_name.split("."):
        member = namespace.get(name)
        namespace = vars(member) if is_class(member) else {}
    return member
