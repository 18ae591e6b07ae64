"""Helpers that build commands and pass them through the guard, without a server."""

from types import SimpleNamespace

import keyrail
from keyrail.client.clients import get_core
from keyrail.client.registry import FAMILIES, iterate_operations

OPERATIONS = SimpleNamespace(
    **{operation.__name__: operation for operation in iterate_operations(FAMILIES)}
)


def create_guard(**options):
    return get_core(keyrail.connect("memory://", **options)).guard


prepare_call = create_guard().prepare_call
