"""The rules that limit what a client may send and receive."""

from collections.abc import Iterable
from dataclasses import dataclass

from keyrail.errors import ConfigError
from keyrail.transport import require_count, require_seconds

MIB = 1024 * 1024


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The commands, keys and sizes that a client allows. Pass it as `connect(policy=...)`.

    A command that violates the policy raises `PolicyError` and is not sent. A policy is immutable;
    `keyrail.permit` grants temporary exceptions.

    Args:
        allow_write: Whether commands that modify data are allowed.
        allow_prefixes: One or more prefixes. Every key and channel, including its namespace, must
            start with one of them. None allows all names.
        strict: If True, only commands of bounded cost (risk R1) run without a permit.
        max_value_bytes: The maximum size of one argument.
        max_command_bytes: The maximum size of one command, with all its arguments.
        max_reply_bytes: The maximum size of a reply. A larger one is discarded while it is read,
            and raises `ReplyTooLarge`. The reply to a pop may reach 513 MiB, so no data is lost.
        max_batch_commands: The maximum number of commands in one batch or transaction.
        max_block_seconds: The maximum `timeout` of a blocking command.

    Raises:
        ConfigError: An argument has the wrong type or is out of range.
    """

    allow_write: bool = True
    allow_prefixes: str | Iterable[str] | None = None
    strict: bool = False
    max_value_bytes: int = MIB
    max_command_bytes: int = 256 * MIB
    max_reply_bytes: int = 16 * MIB
    max_batch_commands: int = 250_000
    max_block_seconds: float = 3600

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("allow_write", "strict") and not isinstance(value, bool):
                raise ConfigError(
                    f"Policy.{name} must be True or False, not {type(value).__name__}"
                )
            if name.endswith(("_bytes", "_commands")):
                require_count(f"Policy.{name}", value)
        require_seconds("Policy.max_block_seconds", self.max_block_seconds)
        object.__setattr__(self, "allow_prefixes", self.prefixes)

    @property
    def prefixes(self) -> tuple[str, ...] | None:
        """`allow_prefixes` as a tuple, or None if all names are allowed."""
        value = self.allow_prefixes
        if value is None:
            return None
        is_collection = isinstance(value, Iterable) and not isinstance(value, str)
        prefixes = tuple(value) if is_collection else (value,)
        if not prefixes or not all(isinstance(prefix, str) and prefix for prefix in prefixes):
            raise ConfigError(
                "Policy.allow_prefixes must be one or more non-empty strings; None allows every key"
                f" (got {type(value).__name__})"
            )
        return tuple(map(str, prefixes))
