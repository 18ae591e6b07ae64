"""Map the arguments of one function, or the key of one region, to entries.

Binding arguments with `inspect` would cost more than the rest of a hit. So a scheme compiles small
functions with the same parameters as the cached function, which return the key's components.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any

from keyrail.cache.keys.annotations import ParameterType
from keyrail.cache.keys.conversions import combine_conversions, is_key_collection, list_conversions
from keyrail.cache.keys.encoding import UnsupportedKeyError, encode_value
from keyrail.cache.keys.identity import (
    SUPPLIED,
    Identity,
    InvalidationTargets,
    Texts,
    encode_argument,
)
from keyrail.cache.keys.tags import create_tag_formatter
from keyrail.cache.keys.templates import Template, format_key_field, format_tag_field
from keyrail.errors import ArgumentError, ConfigError

MAX_TAG_TEMPLATES = 64

_MAX_MEMOIZED_KEYS = 1024
_MAX_MEMOIZED_KEY_LENGTH = 1024


class KeyScheme:
    """Computes identities and invalidation targets for calls with one signature.

    `key` and `tags` are templates over the parameters of `signature`. Annotations are evaluated on
    first use, in the result of `get_namespace`. `get_variable` replaces the check that each field
    names a parameter. Raises ConfigError for an invalid template.
    """

    def __init__(
        self,
        signature: inspect.Signature,
        key: str | None,
        tags: Iterable[str],
        get_namespace: Callable[[], dict[str, Any]] = dict,
        get_variable: Callable[[str], str] | None = None,
    ) -> None:
        self.parameters = signature.parameters
        self._get_namespace = get_namespace
        get_variable = get_variable or self._require_parameter
        self.key_template = None if key is None else Template(key, get_variable, "_kr_format_key")
        self.tag_templates = sorted(
            (
                Template(tag, get_variable, "_kr_format_tag")
                for tag in ([tags] if isinstance(tags, str) else tags)
            ),
            key=lambda template: template.format_string,
        )
        if len(self.tag_templates) > MAX_TAG_TEMPLATES:
            raise ConfigError(
                f"tags must have at most {MAX_TAG_TEMPLATES} templates, "
                f"not {len(self.tag_templates)}"
            )
        template, names = self.key_template, list(self.parameters)
        self._prefix = ascii(key) if template else ""
        self._expressions = template.expressions if template else names
        self._labels = template.labels if template else names
        # Empty until the annotations are resolved, which sends the first call to `_format_key`.
        self._canonical_types: list[set[type]] = [set() for _ in self._expressions]
        self._memo: dict[str, Texts] = {}
        self._compiled_functions: list[FunctionType] = []
        components = "".join(f"{expression}, " for expression in self._expressions)
        self.get_components: Callable[..., tuple[object, ...]] = self._compile_function(
            f"({components})"
        )
        self.identify: Callable[..., Identity] = self._compile_function(
            self._build_identity(components)
        )

    @classmethod
    def create_for_region(cls, tags: Iterable[str]) -> "KeyScheme":
        """Return a region scheme. The templates in `tags` may use any one name for the key."""
        roots: set[str] = set()

        def get_variable(root: str) -> str:
            roots.add(root)
            if len(roots) > 1:
                raise ConfigError(
                    "the tags= templates of a region must use one name for the key, "
                    f"not {sorted(roots)}: use {{key.x}} or {{key[0]}}"
                )
            return "key"

        return cls(inspect.signature(lambda key: None), None, tags, get_variable=get_variable)

    def set_function_name(self, name: str) -> None:
        """Use `name` as the function name in the TypeError for a call with invalid arguments."""
        for function in self._compiled_functions:
            function.__qualname__ = name

    def list_tag_templates(self) -> list[str]:
        """Return the text of each tag template that has a field."""
        return [template.text for template in self.tag_templates if template.expressions]

    @cached_property
    def signature_text(self) -> str:
        """Text that changes whenever the same invalidation could compute a different key."""
        template = self.key_template
        description = [
            (name, int(parameter.kind), _describe_default(parameter.default))
            for name, parameter in self.parameters.items()
            if template is None or name in template.variables
        ]
        type_names = [component_type.name for component_type in self._component_types]
        return ascii((self._prefix, description, type_names))

    def get_targets(self, args: Sequence[object], kwargs: Mapping[str, Any]) -> InvalidationTargets:
        """Return the keys to invalidate for `args` and `kwargs`. Raises ArgumentError."""
        components, targets = self.get_components(*args, **kwargs), InvalidationTargets()
        self.check_annotations(components)
        self.add_targets(targets, components)
        return targets

    def add_targets(self, targets: InvalidationTargets, components: Sequence[Any]) -> None:
        """Add the keys of `components` to `targets`. A single collection also adds its elements."""
        if len(components) == 1 and is_key_collection(collection := components[0]):
            for element in filter(self._component_types[0].accepts, list(collection)):
                self._add_conversions(targets, [element], targets.possible_keys)
            if not _is_encodable(collection):
                return
        self._add_conversions(targets, components, targets.keys)
        converted_components = list(
            map(_convert_to_declared_type, self._component_types, components)
        )
        targets.possible_keys.update(self._format_anchors(converted_components))
        # Code from before an optional parameter was added may have recorded no signature.
        for component_count in range(len(components) - 1, -1, -1):
            parameter = self.parameters.get(self._expressions[component_count])
            if (
                self.key_template
                or not parameter
                or components[component_count] is not parameter.default
            ):
                break
            targets.possible_keys.update(self._format_anchors(components[:component_count]))

    @cached_property
    def _component_types(self) -> list[ParameterType]:
        namespace, parameters = self._get_namespace(), self.parameters
        component_types = [
            ParameterType.resolve(parameters[expression], namespace)
            if expression in parameters
            else ParameterType()
            for expression in self._expressions
        ]
        for types, component_type in zip(self._canonical_types, component_types, strict=True):
            types.update(component_type.canonical_types)
        return component_types

    def _format_key(self, *components: object) -> Texts:
        exact_key = self._format_exact_key(components)
        if (texts := self._memo.get(exact_key)) is None:
            anchors = [text for text in self._format_anchors(components) if text != exact_key]
            texts = (exact_key, *anchors) if anchors else exact_key
            if len(exact_key) <= _MAX_MEMOIZED_KEY_LENGTH:
                if len(self._memo) >= _MAX_MEMOIZED_KEYS:
                    self._memo.clear()
                self._memo[exact_key] = texts
        return texts

    def _format_exact_key(self, components: Sequence[object]) -> str:
        return self._prefix + ascii(tuple(map(encode_argument, components, self._labels)))

    def _format_anchors(self, components: Sequence[object]) -> Iterable[str]:
        """Return the unordered and the canonical encoding of `components`, as key texts.

        keyrail 0.2 invalidates the unordered one.
        """
        unordered_encoding = tuple(encode_value(component, exact=False) for component in components)
        canonical_encoding = tuple(
            map(ParameterType.encode_canonical, self._component_types, components)
        )
        return dict.fromkeys(
            self._prefix + ascii(encoding) for encoding in (unordered_encoding, canonical_encoding)
        )

    def _add_conversions(
        self, targets: InvalidationTargets, components: Sequence[object], keys: set[str]
    ) -> None:
        self._format_exact_key(components)  # raises for an unsupported type
        keys.update(self._format_anchors(components))
        for converted_components in combine_conversions(components):
            targets.possible_keys.update(self._format_anchors(converted_components))

    def check_annotations(self, components: Sequence[object]) -> None:
        """Raise ArgumentError if one of `components` does not match its parameter's annotation."""
        for value, label, declared_type in zip(
            components, self._labels, self._component_types, strict=True
        ):
            if not (
                value is SUPPLIED
                or declared_type.accepts(_convert_to_declared_type(declared_type, value))
            ):
                raise ArgumentError(
                    f"the parameter {label} is annotated as {declared_type.name}, but the "
                    f"caller passes a {type(value).__name__}, so it may match no entry. "
                    "Pass what the function is called with, or correct the annotation"
                )

    def _require_parameter(self, name: str) -> str:
        if name not in self.parameters:
            raise ConfigError(
                f"the field {{{name}}} in a key= or tags= template is not a parameter"
            )
        return name

    def _build_identity(self, components: str) -> str:
        """Return the source code of an expression that computes the `Identity` of `components`."""
        variables = [f"_kr_value{index}" for index in range(len(self._expressions))]
        type_checks = [
            f"_kr_type({variables[index]} := {expression}) in _kr_types{index}"
            for index, expression in enumerate(self._expressions)
        ]
        primitive_key = (
            f"{self._prefix!r} + _kr_ascii(({''.join(f'{name}, ' for name in variables)}))"
        )
        key = f"{primitive_key} if {' and '.join(type_checks) or True} else _kr_key({components})"
        tags = [
            f"_kr_tags{index}({', '.join(template.expressions)})"
            for index, template in enumerate(self.tag_templates)
        ]
        return f"({', '.join([key, *tags])},)"

    def _compile_function(self, expression: str) -> FunctionType:
        """Return a function of the scheme's parameters that evaluates `expression`."""
        scope: dict[str, Any] = {
            "_kr_type": type,
            "_kr_ascii": ascii,
            "_kr_key": self._format_key,
            "_kr_format_key": format_key_field,
            "_kr_format_tag": format_tag_field,
        }
        for index, types in enumerate(self._canonical_types):
            scope[f"_kr_types{index}"] = types
        for index, template in enumerate(self.tag_templates):
            scope[f"_kr_tags{index}"] = create_tag_formatter(template)
        parameters, empty = self.parameters.values(), inspect.Parameter.empty
        bare_parameters = [
            parameter.replace(annotation=empty, default=empty) for parameter in parameters
        ]
        try:
            exec(f"def cached{inspect.Signature(bare_parameters)}: return {expression}", scope)
        except SyntaxError:
            templates = filter(None, (self.key_template, *self.tag_templates))
            raise ConfigError(
                "each field of a key= or tags= template must be a valid attribute name; the "
                f"templates are {[template.text for template in templates]}"
            ) from None
        function: FunctionType = scope["cached"]
        optional_parameters = [
            parameter for parameter in parameters if parameter.default is not empty
        ]
        function.__defaults__ = tuple(
            parameter.default
            for parameter in optional_parameters
            if parameter.kind < parameter.KEYWORD_ONLY
        )
        function.__kwdefaults__ = {
            parameter.name: parameter.default for parameter in optional_parameters
        }
        self._compiled_functions.append(function)
        return function


def has_receiver(signature: inspect.Signature) -> bool:
    return next(iter(signature.parameters), None) in ("self", "cls")


def _convert_to_declared_type(declared_type: ParameterType, value: object) -> object:
    """Return the first conversion of `value` that `declared_type` accepts, or else `value`."""
    if value is SUPPLIED or declared_type.accepts(value) or not _is_encodable(value):
        return value
    conversions = list_conversions(list(value) if type(value) is tuple else value)
    return next(filter(declared_type.accepts, conversions), value)


def _is_encodable(value: object) -> bool:
    try:
        encode_value(value)
    except (UnsupportedKeyError, RecursionError):
        return False
    return True


def _describe_default(default: object) -> object:
    return encode_value(default) if _is_encodable(default) else type(default).__name__
