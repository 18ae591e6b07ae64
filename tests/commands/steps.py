"""The notation of `cases`: a step is a call with its expected result, as in `op.get(K) >> A`."""

from dataclasses import dataclass, replace

import keyrail


class KeyPlaceholder(str):
    """A key or channel name, which a test converts to a plain or a typed key."""


class ValuePlaceholder(str):
    """A value that is encoded with a key's codec."""


@dataclass(frozen=True)
class CodecValue:
    """A value type that only `VALUE_CODEC` can encode or decode."""

    text: str


VALUE_CODEC = keyrail.Codec(lambda value: value.text, lambda raw: CodecValue(raw.decode()))


@dataclass(frozen=True)
class Step:
    operation: str
    args: tuple
    kwargs: dict
    expected: object = None

    def __rshift__(self, expected):
        return replace(self, expected=expected)

    def call(self, target, convert):
        """Call the operation on `target`, with `convert` applied to each leaf of the arguments."""
        kwargs = {name: map_leaves(value, convert) for name, value in self.kwargs.items()}
        return getattr(target, self.operation)(*map_leaves(self.args, convert), **kwargs)


class _StepFactory:
    def __getattr__(self, operation):
        return lambda *args, **kwargs: Step(operation, args, kwargs)


op = _StepFactory()


def map_leaves(value, convert):
    if isinstance(value, dict):
        return {map_leaves(key, convert): map_leaves(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(item, convert) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return convert(value)


def to_plain(leaf):
    return str(leaf) if isinstance(leaf, str) else leaf


def to_boxed(leaf):
    return CodecValue(to_plain(leaf)) if isinstance(leaf, ValuePlaceholder) else to_plain(leaf)


def to_typed(leaf):
    return (
        keyrail.typed(to_plain(leaf), VALUE_CODEC)
        if isinstance(leaf, KeyPlaceholder)
        else to_boxed(leaf)
    )


@dataclass(frozen=True)
class Approximate:
    """Matches a number of the same type that is within `tolerance` of `value`."""

    value: float
    tolerance: float


def is_strict_match(actual, expected):
    """Return whether the values are equal and of the same types: True, 1 and 1.0 differ."""
    if isinstance(expected, Approximate):
        has_same_type = type(actual) is type(expected.value)
        return has_same_type and abs(actual - expected.value) <= expected.tolerance
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, dict):
        has_same_keys = actual.keys() == expected.keys()
        return has_same_keys and all(
            is_strict_match(actual[key], expected[key]) for key in expected
        )
    if isinstance(expected, list | tuple):
        return len(actual) == len(expected) and all(map(is_strict_match, actual, expected))
    return actual == expected
