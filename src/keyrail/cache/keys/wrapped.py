"""The key scheme of a function under another decorator.

`functools.wraps` reports the inner function's signature, but the decorator may supply arguments,
such as a database session. Then `listing(2)` means `listing(session, 2)`. Usually the wrapper's
source shows whether it does. Otherwise this scheme binds a call in every possible way: as written,
and with leading arguments supplied. The entry depends on all of those bindings, and an invalidation
covers all of its own.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from keyrail.cache.keys.identity import (
    SUPPLIED,
    Identity,
    InvalidationTargets,
    encode_argument,
    merge_texts,
    to_tuple,
)
from keyrail.cache.keys.scheme import KeyScheme, has_receiver
from keyrail.cache.keys.wrapper_source import Insertion
from keyrail.errors import ArgumentError

T = TypeVar("T")

_BINDING_ERRORS = (TypeError, ValueError, AttributeError, LookupError)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class WrappedKeyScheme(KeyScheme):
    def __init__(
        self,
        signature: inspect.Signature,
        key: str | None,
        tags: Iterable[str],
        get_namespace: Callable[[], dict[str, Any]],
        insertions: list[Insertion] | None,
    ) -> None:
        """Create the scheme. `insertions` is None if the wrappers' arguments are unknown."""
        parameters = list(signature.parameters.values())
        named_parameters = [
            parameter for parameter in parameters if parameter.kind not in _VARIADIC
        ]
        required_parameters = [
            parameter for parameter in named_parameters if parameter.default is parameter.empty
        ]
        relaxed_parameters = [
            parameter.replace(default=SUPPLIED) if parameter in required_parameters else parameter
            for parameter in parameters
        ]
        super().__init__(signature.replace(parameters=relaxed_parameters), key, tags, get_namespace)
        self._positional_names = [
            parameter.name
            for parameter in named_parameters
            if parameter.kind is not parameter.KEYWORD_ONLY
        ]
        self._required_names = {parameter.name for parameter in required_parameters}
        has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._keyword_names = (
            None if has_var_keyword else {parameter.name for parameter in named_parameters}
        )
        self._first_index = int(has_receiver(signature))
        templates = [*filter(None, [self.key_template]), *self.tag_templates]
        variables = {name for template in templates for name in template.variables}
        # Without evidence, a parameter that a template names is taken to come from the caller.
        first_names = self._positional_names[self._first_index :][:1]
        self._may_shift = insertions is None and variables.isdisjoint(first_names)
        self._insertions = [insertion for insertion in insertions or () if insertion.argument_count]
        self._has_var_positional = any(
            parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters
        )
        self._identify_binding, self.identify = self.identify, self._identify_call

    def get_targets(self, args: Sequence[object], kwargs: Mapping[str, Any]) -> InvalidationTargets:
        args = self._insert_supplied_arguments(args)
        if self._list_unknown_keywords(kwargs) or (
            self.key_template is None and self._omits_required_argument(args, kwargs)
        ):
            return InvalidationTargets(clears_region=True)
        bindings = self._apply_to_bindings(self._get_key_components, args, kwargs)
        targets, errors = InvalidationTargets(), []
        for components in bindings:
            self.add_targets(targets, components)
            try:
                self.check_annotations(components)
            except ArgumentError as error:
                errors.append(error)
        if len(errors) == len(bindings):
            raise errors[0]
        return targets

    def _identify_call(self, /, *args: object, **kwargs: object) -> Identity:
        if kwargs and (unknown_names := self._list_unknown_keywords(kwargs)):
            return self._identify_with_options(args, kwargs, unknown_names)
        if not self._may_shift:
            return self._identify_binding(*self._insert_supplied_arguments(args), **kwargs)
        identities = self._apply_to_bindings(self._identify_binding, args, kwargs)
        if len(identities) == 1:
            return identities[0]
        keys, *tag_groups = zip(*identities, strict=True)
        key = merge_texts(keys)
        if self.key_template is not None and len(set(keys)) > 1:
            key = (ascii([to_tuple(texts)[0] for texts in keys]), *key)
        return (key, *map(merge_texts, tag_groups))

    def _identify_with_options(
        self, args: Sequence[object], kwargs: dict[str, object], names: list[str]
    ) -> Identity:
        """Return the identity of a call whose keyword arguments `names` belong to the decorator."""
        options = [(name, kwargs.pop(name)) for name in names]
        key, *tag_groups = self._identify_call(*args, **kwargs)
        if self.key_template is None:
            encoded_options = [(name, encode_argument(value, name)) for name, value in options]
            key = (to_tuple(key)[0] + ascii(encoded_options), *to_tuple(key))
        return (key, *tag_groups)

    def _apply_to_bindings(
        self, function: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, Any]
    ) -> list[T]:
        """Return the result of `function` for each valid binding of `args` and `kwargs`."""
        results, errors = [], []
        for binding in self._iterate_bindings(args):
            try:
                results.append(function(*binding, **kwargs))
            except _BINDING_ERRORS as error:
                if binding is args and not self._omits_required_argument(args, kwargs):
                    raise
                errors.append(error)
        if not results:
            raise errors[0]
        return results

    def _iterate_bindings(self, args: Sequence[object]) -> Iterator[Sequence[object]]:
        yield args
        receiver, remaining_args = args[: self._first_index], args[self._first_index :]
        if self._may_shift and remaining_args:
            bound_count = self._first_index if self._has_var_positional else len(args)
            for supplied_count in range(1, len(self._positional_names) - bound_count + 1):
                yield (*receiver, *[SUPPLIED] * supplied_count, *remaining_args)

    def _insert_supplied_arguments(self, args: Sequence[object]) -> Sequence[object]:
        for position, argument_count in self._insertions:
            args = (*args[:position], *[SUPPLIED] * argument_count, *args[position:])
        return args

    def _get_key_components(self, /, *args: object, **kwargs: object) -> tuple[object, ...]:
        components = self.get_components(*args, **kwargs)
        self._format_exact_key(components)  # raises for a binding that has no key
        return components

    def _format_exact_key(self, components: Sequence[object]) -> str:
        if self.key_template is not None and any(value is SUPPLIED for value in components):
            SUPPLIED.raise_missing_argument()
        return super()._format_exact_key(components)

    def _omits_required_argument(self, args: Sequence[object], kwargs: Mapping[str, Any]) -> bool:
        return bool(self._required_names - {*self._positional_names[: len(args)], *kwargs})

    def _list_unknown_keywords(self, kwargs: Mapping[str, Any]) -> list[str]:
        known_names = self._keyword_names
        return [] if known_names is None else [name for name in kwargs if name not in known_names]
