"""The signatures of `connect` and `connect_async`."""

import inspect

import pytest

import keyrail
from keyrail.client import ClientOptions


@pytest.mark.parametrize("connect_function", [keyrail.connect, keyrail.connect_async])
def test_every_option_is_an_explicit_documented_parameter(connect_function):
    parameters = inspect.signature(connect_function).parameters
    assert parameters.keys() == {"url", "unknown_options", *ClientOptions.__annotations__}
    assert [name for name in parameters if f"{name}: " not in keyrail.connect.__doc__] == []


@pytest.mark.parametrize("connect_function", [keyrail.connect, keyrail.connect_async])
@pytest.mark.parametrize("option", ClientOptions.__annotations__)
def test_every_option_is_validated(connect_function, option):
    with pytest.raises(keyrail.ConfigError, match=option):
        connect_function("memory://", **{option: object()})


def test_timeout_of_none_is_rejected():
    with pytest.raises(keyrail.ConfigError, match="timeout"):
        keyrail.connect("memory://", timeout=None)
