"""The `ifeq` option: modify a string only if it equals an expected value.

Few servers have a command for this, and those differ in syntax. A script behaves the same on all of
them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from keyrail.commands.base.command import Command, R
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec, get_key_name
from keyrail.commands.base.script import build_internal_write, register_internal_script
from keyrail.errors import ArgumentError
from keyrail.serialization.codecs import Text

# ARGV: the expected value, then SET's arguments after the key, or none to delete it.
_WRITE_IF_EQUAL = register_internal_script("""
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
if #ARGV == 1 then return redis.call('DEL', KEYS[1]) end
redis.call('SET', KEYS[1], unpack(ARGV, 2))
return 1
""")


def encode_expected_value(key: KeyOf[T], ifeq: T) -> Text:
    """Encode `ifeq`. Raise ArgumentError for None, which `get` returns for a missing key."""
    if ifeq is None:
        raise ArgumentError(
            "ifeq cannot be None: omit it for no condition, or set with nx=True for a missing key"
        )
    return get_key_codec(key).encode(ifeq)


def build_ifeq_command(
    key: AnyKey, expected_value: Text, set_args: Sequence[Any], parse: Callable[[int], R]
) -> Command[R]:
    """Build a command that runs SET, or DEL if `set_args` is empty, if `key` equals `expected`.

    `parse` receives 1 if the condition was met and 0 otherwise.
    """
    # Pass the plain name: the guard applies a typed key's TTL after a script, but this script
    # cannot create the key, and a failed condition must not give the key an expiry.
    name = get_key_name(key)
    return build_internal_write(_WRITE_IF_EQUAL, [name], (expected_value, *set_args), parse)
