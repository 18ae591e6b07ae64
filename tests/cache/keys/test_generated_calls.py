"""For generated signatures, arguments and invalidations, caching changes no result.

The source of truth changes for all calls that equal some call, which is then invalidated. The
function reports all that it can observe of its arguments, so a shared entry shows as a difference.
"""

import dataclasses
import enum
import functools
import inspect
import uuid
from collections import OrderedDict, namedtuple
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import hypothesis
import hypothesis.strategies as st
import pydantic
import pytest

import keyrail

Pair = namedtuple("Pair", "first second")


class Plan(str, enum.Enum):  # noqa: UP042
    PRO = "pro"


class Level(enum.IntEnum):
    ONE = 1


@dataclasses.dataclass
class Filter:
    value: object
    comment: str = dataclasses.field(default="", compare=False)


class Patch(pydantic.BaseModel):
    name: object = None


NOON = datetime(2024, 1, 1, 12, tzinfo=UTC)
ZONES = [UTC, ZoneInfo("Asia/Tokyo"), timezone(timedelta(hours=1), "CET")]
EQUAL_LEAVES = [
    [None],
    [0, False, 0.0, -0.0, Decimal("0.0")],
    [1, True, 1.0, Decimal("1.00"), Level.ONE],
    [1.5, Decimal("1.5"), Decimal("1.50")],
    ["pro", Plan.PRO],
    ["1"],
    [b"1", bytearray(b"1")],
    [NOON.astimezone(zone) for zone in ZONES],
]


def create_pair_strategy(first_strategy, second_strategy):
    values = st.tuples(first_strategy, second_strategy)
    return values | values.map(Pair._make)


def create_mapping_strategy(first_strategy, second_strategy):
    pairs = st.tuples(
        st.tuples(st.just("a"), first_strategy), st.tuples(st.just("b"), second_strategy)
    )
    ordered_pairs = pairs | pairs.map(lambda items: items[::-1])
    return ordered_pairs.map(dict) | pairs.map(OrderedDict)


def create_patch_strategy(value):
    return value.flatmap(
        lambda name: st.sampled_from([Patch(name=name), *[Patch()] * (name is None)])
    )


# Each element is a strategy whose values are all equal, though not identical.
EQUALITY_CLASSES = st.recursive(
    st.sampled_from(EQUAL_LEAVES).map(st.sampled_from),
    lambda classes: st.one_of(
        classes.map(lambda item: st.lists(item, min_size=1, max_size=1)),
        classes.map(lambda value: st.builds(Filter, value, st.sampled_from("ab"))),
        classes.map(create_patch_strategy),
        st.builds(create_pair_strategy, classes, classes),
        st.builds(create_mapping_strategy, classes, classes),
    ),
    max_leaves=3,
)
RESULTS = st.recursive(
    st.sampled_from([leaf for leaves in EQUAL_LEAVES for leaf in leaves]),
    lambda items: st.one_of(
        st.lists(items, max_size=2),
        st.builds(Pair, items, items),
        st.builds(Filter, items),
        st.dictionaries(st.sampled_from(["b", "a", 1]), items),
    ),
    max_leaves=4,
)


@st.composite
def generate_signature(draw):
    parameter = inspect.Parameter
    named_kinds = [
        parameter.POSITIONAL_ONLY,
        parameter.POSITIONAL_OR_KEYWORD,
        parameter.KEYWORD_ONLY,
    ]
    kinds = sorted(draw(st.lists(st.sampled_from(named_kinds), max_size=3)))
    required_count = draw(st.integers(0, len(kinds)))
    parameters = [
        parameter(
            f"p{index}",
            kind,
            default=draw(st.sampled_from([None, False, 1, 1.0]))
            if index >= required_count
            else parameter.empty,
            annotation=draw(st.sampled_from([parameter.empty, bool | object, float | object])),
        )
        for index, kind in enumerate(kinds)
    ]
    if draw(st.booleans()):
        parameters.append(parameter("varargs", parameter.VAR_POSITIONAL))
    if draw(st.booleans()):
        parameters.append(parameter("options", parameter.VAR_KEYWORD))
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def draw_call(data, signature, classes):
    """Draw the args and kwargs of a call to `signature` whose values are in `classes`."""
    args, kwargs = [], {}
    varargs = [data.draw(value) for value in classes["varargs"]] * (
        "varargs" in signature.parameters
    )
    for name, parameter in signature.parameters.items():
        if name == "varargs":
            args += varargs
        elif name == "options":
            for option in data.draw(st.permutations(list(classes["options"]))):
                kwargs[option] = data.draw(classes["options"][option])
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            args.append(data.draw(classes[name]))
        elif parameter.kind is parameter.KEYWORD_ONLY or (
            not varargs and (kwargs or data.draw(st.booleans()))
        ):
            kwargs[name] = data.draw(classes[name])
        else:
            args.append(data.draw(classes[name]))
    for name in list(kwargs):  # an argument that equals its default may be left out
        parameter = signature.parameters.get(name)
        if parameter and parameter.default == kwargs[name] and data.draw(st.booleans()):
            del kwargs[name]
    return args, kwargs


def describe_value(value):
    """Return text for `value` that differs from that of any distinguishable value."""
    if isinstance(value, Patch):
        return f"Patch({describe_value(value.name)}, {value.model_fields_set})"
    if isinstance(value, Filter | dict):
        items = value.items() if isinstance(value, dict) else vars(value).items()
        return f"{type(value).__name__}{[(key, describe_value(item)) for key, item in items]}"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}{list(map(describe_value, value))}"
    return repr(value)


def bind_arguments(signature, args, kwargs):
    bound_arguments = signature.bind(*args, **kwargs)
    bound_arguments.apply_defaults()
    return dict(bound_arguments.arguments)


@pytest.mark.parametrize("url", ["memory", "redis"], indirect=True)
@hypothesis.settings(max_examples=60)
@hypothesis.given(signature=generate_signature(), is_wrapped=st.booleans(), data=st.data())
def test_cached_function_returns_same_results_as_uncached_function(
    url, signature, is_wrapped, data
):
    changes = []

    def compute_result(*args, **kwargs):
        arguments = bind_arguments(signature, args, kwargs)
        values = [value for changed_arguments, value in changes if changed_arguments == arguments]
        return describe_value(arguments), values[-1:]

    compute_result.__signature__ = signature
    function = compute_result
    if is_wrapped:
        function = functools.wraps(compute_result)(
            lambda *args, **kwargs: compute_result(*args, **kwargs)
        )
    call_classes = st.fixed_dictionaries(
        {f"p{index}": EQUALITY_CLASSES for index in range(3)}
        | {
            "varargs": st.lists(EQUALITY_CLASSES, max_size=1),
            "options": st.dictionaries(st.sampled_from("xy"), EQUALITY_CLASSES),
        }
    )
    calls = data.draw(st.lists(call_classes, min_size=1, max_size=2))
    with keyrail.Cache(url, namespace=uuid.uuid4().hex, timeout=10) as cache:
        cached_function = cache.cached(ttl=600, name="compute")(function)
        for _ in range(4):
            written_calls = [draw_call(data, signature, classes) for classes in calls * 2]
            for args, kwargs in written_calls * 2:
                assert describe_value(cached_function(*args, **kwargs)) == describe_value(
                    function(*args, **kwargs)
                )
            loads_before = cached_function.stats().loads
            args, kwargs = draw_call(data, signature, data.draw(st.sampled_from(calls)))
            changes.append((bind_arguments(signature, args, kwargs), data.draw(RESULTS)))
            assert cached_function.invalidate(*args, **kwargs)
            for args, kwargs in written_calls:
                assert describe_value(cached_function(*args, **kwargs)) == describe_value(
                    function(*args, **kwargs)
                )
            assert cached_function.stats().loads > loads_before
        assert cached_function.stats().hits >= cached_function.stats().loads // 2
