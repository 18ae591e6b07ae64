"""The adapter's exceptions, and the JSON serialization of any keyrail error."""

from collections.abc import Sequence
from typing import Any

from keyrail.errors import Error, Outcome


class TransactionError(Error):
    """A transaction was sent and at least one step failed. Redis does not roll back the others.

    Attributes:
        steps: One mapping for each step, with its `verb`, its `outcome`, and either its `result` or
            its `error`.
    """

    code = "TRANSACTION_FAILED"
    steps: Sequence[dict[str, Any]] = ()


class NoSuchPath(Error):
    """A JSON write changed nothing, because its path does not exist or has the wrong type."""

    code = "NO_SUCH_PATH"
    outcome = Outcome.RAN


class AuditLogError(Error):
    """The audit log cannot be written, so the call was refused."""

    code = "AUDIT_FAILED"
    outcome = Outcome.NOT_RUN


def describe(error: Error) -> dict[str, Any]:
    """Convert `error` to JSON data.

    Args:
        error: Any keyrail error.

    Returns:
        A mapping with `code`, `outcome` and `message`, plus `steps` for a TransactionError.
    """
    report = {"code": error.code, "outcome": str(error.outcome), "message": str(error)}
    if isinstance(error, TransactionError):
        return {**report, "steps": list(error.steps)}
    return report


def build_error_response(error: Error) -> dict[str, Any]:
    """Return the JSON that the CLI and the MCP server send instead of a result."""
    return {"ok": False, "error": describe(error)}
