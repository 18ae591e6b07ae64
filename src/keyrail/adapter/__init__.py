"""A restricted set of Redis operations, called verbs, for workflows and agents.

`Adapter` runs them from Python. `keyrail call`, AINL workflows and the MCP server all use an
`Adapter`, so they share the same verbs, limits and JSON results.
"""

from keyrail.adapter.adapter import Adapter
from keyrail.adapter.errors import TransactionError, describe
from keyrail.adapter.profiles import MANIFEST

__all__ = ["MANIFEST", "Adapter", "TransactionError", "describe"]
