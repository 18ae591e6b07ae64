"""Build the client `Policy` that enforces the adapter's write, prefix and size limits."""

import dataclasses
from collections.abc import Iterable

from keyrail.client import Policy
from keyrail.commands.base.arguments import to_list
from keyrail.errors import ConfigError

Prefixes = tuple[str, ...] | None


def to_prefixes(option_name: str, value: str | Iterable[str] | None) -> Prefixes:
    """Return the option's `value` as a tuple. Raises ConfigError if it or a prefix is empty."""
    if value is None:
        return None
    prefixes = tuple(to_list(value))
    if not prefixes or not all(isinstance(prefix, str) and prefix.strip() for prefix in prefixes):
        raise ConfigError(
            f"{option_name} must be one or more strings, and must not contain an empty prefix; "
            "omit it to allow every key"
        )
    return prefixes


def check_prefixes_match_namespace(option_name: str, prefixes: Prefixes, namespace: str) -> None:
    """Raise ConfigError if no key that starts with `namespace` can start with one of `prefixes`."""
    if prefixes and not any(
        prefix.startswith(namespace) or namespace.startswith(prefix) for prefix in prefixes
    ):
        raise ConfigError(
            f"no key in the namespace matches {option_name}: a prefix applies to the full key, so "
            "it must start with the namespace and a colon"
        )


def restrict_policy(client_policy: Policy, adapter_policy: Policy) -> Policy:
    """Return `client_policy`, restricted by the adapter's write, prefix and value size limits.

    Raises ConfigError if the two sets of allowed prefixes are disjoint.
    """
    return dataclasses.replace(
        client_policy,
        allow_write=client_policy.allow_write and adapter_policy.allow_write,
        allow_prefixes=_intersect_prefixes(client_policy.prefixes, adapter_policy.prefixes),
        max_value_bytes=min(client_policy.max_value_bytes, adapter_policy.max_value_bytes),
    )


def _intersect_prefixes(client_prefixes: Prefixes, adapter_prefixes: Prefixes) -> Prefixes:
    """Return prefixes that match exactly the keys that both arguments match. None matches all."""
    if client_prefixes is None or adapter_prefixes is None:
        return client_prefixes or adapter_prefixes
    prefixes = [prefix for prefix in client_prefixes if prefix.startswith(adapter_prefixes)]
    prefixes += [prefix for prefix in adapter_prefixes if prefix.startswith(client_prefixes)]
    if not prefixes:
        raise ConfigError("no key matches both allow_prefixes and the client's allowed prefixes")
    return tuple(prefixes)
