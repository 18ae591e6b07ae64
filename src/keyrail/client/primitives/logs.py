"""The logger of the primitives, for failures that have no caller to be raised to."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import Logger


def get_logger() -> "Logger":
    import logging  # too slow for `import keyrail`

    return logging.getLogger("keyrail.primitives")
