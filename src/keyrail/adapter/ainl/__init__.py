"""The adapter for workflows on the `ainativelang` (AINL) runtime. Requires the `ainl` extra."""

from keyrail import extras

try:
    from keyrail.adapter.ainl.compiler import compile_workflow
    from keyrail.adapter.ainl.registration import RedisAdapter, RedisAdapterError
except ImportError:
    extras.require_extra("ainl")
    raise
from keyrail.adapter.ainl.source import prepare

__all__ = ["RedisAdapter", "RedisAdapterError", "compile_workflow", "prepare"]
