"""The error reply to a request that the gateway did not run, chosen by client library.

Existing clients recover from what a Redis restart sends them: a closed connection, or LOADING.
Celery and RQ exit on any other error. keyrail's own client gets MASTERDOWN, which also makes it
replace its connections before the gateway closes them, so that no retry has an unknown outcome.
"""

from keyrail.server.engine.session import Session
from keyrail.server.protocol.errors import CommandError

STANDBY = "is a standby: another gateway owns the schema, or just did"
READING_KEYS = "is reading its keys from PostgreSQL"
DISCONNECTED = "cannot use PostgreSQL: its log says why"
EPOCH_ENDED = "has lost or left its PostgreSQL store, and the command had no effect"

CONNECTION_COMMANDS = {"auth", "client", "command", "hello", "info", "quit", "reset", "select"}
"""Redis answers these while it is loading, so no client expects LOADING from them."""


def is_keyrail_client(session: Session) -> bool:
    return session.library_name == b"keyrail"


def make_refusal(session: Session, reason: str) -> CommandError:
    """Build the retryable error for `session`. `reason` is one of this module's constants."""
    if is_keyrail_client(session):
        return CommandError(f"MASTERDOWN keyrail {reason}")
    # Every keyrail client classifies "LOADING <name> is loading" as `not_run`, which matters
    # behind a proxy that does not forward the library name.
    return CommandError(f"LOADING keyrail is loading or unavailable: this gateway {reason}")
