"""The log of `keyrail serve`, in which every line starts with a UTC timestamp and a level."""

import logging
import sys
from datetime import UTC, datetime
from typing import TextIO

status_log = logging.getLogger("keyrail.server.status")
"""Reports that the server is ready or on standby. Only this log goes to stdout, for scripts."""


class LineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Prefix every line of `record`, including those of a traceback or a script's message."""
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        prefix = f"{timestamp.removesuffix('+00:00')}Z {record.levelname} "
        return "\n".join(prefix + line for line in super().format(record).splitlines() or [""])


def configure_logging() -> None:
    logging.basicConfig(level=logging.INFO, handlers=[_create_handler(sys.stderr)])
    logging.captureWarnings(True)
    status_log.handlers = [_create_handler(sys.stdout)]
    status_log.propagate = False


def _create_handler(stream: TextIO) -> logging.Handler:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(LineFormatter())
    return handler
