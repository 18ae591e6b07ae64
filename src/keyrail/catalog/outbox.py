"""Which commands the transactional outbox accepts. The client, SQL and the gateway all use this."""

from keyrail.catalog.spec import CommandSpec, Risk


def is_administrative(spec: CommandSpec) -> bool:
    return spec.risk is Risk.R3 or "admin" in spec.flags or spec.name == "MIGRATE"


def get_outbox_refusal(spec: CommandSpec) -> str | None:
    """Return the reason why the outbox refuses `spec`, or None if it accepts it."""
    if spec.is_blocking:
        return "it is a blocking command"
    if is_administrative(spec):
        return "it is an administrative command"
    if spec.family == "transactions":
        return "the commands of one SQL transaction are already atomic"
    if spec.name == "SELECT":
        return "use the setting keyrail.outbox_db to choose a database"
    if not spec.is_write:
        return "it is not a write, and the outbox discards replies"
    if spec.name == "EVALSHA":
        return "a failover empties the script cache, so use EVAL or FCALL"
    return None
