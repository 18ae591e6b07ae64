"""Error replies. Their messages are identical to Redis's, because clients match on them."""

SYNTAX_ERROR = "ERR syntax error"
WRONG_TYPE = "WRONGTYPE Operation against a key holding the wrong kind of value"
NOT_INTEGER = "ERR value is not an integer or out of range"
NOT_POSITIVE = "ERR value is out of range, must be positive"
NOT_FLOAT = "ERR value is not a valid float"
OVERFLOW_ERROR = "ERR increment or decrement would overflow"
DAMAGED_VALUE = "ERR the stored value is damaged, or of a later release's type"
NO_SUCH_KEY = "ERR no such key"
OUT_OF_MEMORY = "OOM command not allowed when used memory > 'maxmemory'."
REPLY_TOO_LARGE = "ERR the reply would exceed the client output buffer limit"


class CommandError(Exception):
    """An error reply, which a handler raises or includes as an element of its reply.

    `message` starts with the error code, and has one character for each byte (Latin-1).
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


def format_argument(argument: bytes, limit: int = 128) -> str:
    """Decode the first `limit` bytes of a client's `argument` for use in an error message."""
    return argument[:limit].decode("latin-1")


def make_arity_error(name: str) -> CommandError:
    """Return the arity error for the command `name`, written as in Redis: "get", "client|list"."""
    return CommandError(f"ERR wrong number of arguments for '{name}' command")
