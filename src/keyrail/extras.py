"""Error messages for missing optional dependencies."""

import shlex
import sys
from importlib.util import find_spec

EXTRAS = {
    "ainl": ("compiler_v2", "ainativelang~=1.8.1"),
    "django": ("django", "django>=5.2"),
    "mcp": ("mcp", "mcp>=2.4"),
    "otel": ("opentelemetry", "opentelemetry-api>=1.30"),
    "postgres": ("psycopg", "psycopg[binary]>=3.3"),
    "redis": ("redis", "redis>=6.4,<9"),
}
"""For each extra, a module that it installs and the requirement that provides the module."""


def get_install_hint(extra: str) -> str:
    """Return an error message with the command that installs `extra`.

    The command names this interpreter, so it works from any shell. It installs the dependency
    and not `keyrail[extra]`, because keyrail itself may not have come from a package index.
    """
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:
        installer = ["uv", "pip", "install", "--python", sys.executable]
    command = shlex.join([*installer, EXTRAS[extra][1]])
    return f"this needs the extra keyrail[{extra}]; add it with: {command}"


def require_extra(extra: str, error_class: type[Exception] = ImportError) -> None:
    """Raise `error_class`, with the install command, unless `extra` is installed."""
    if find_spec(EXTRAS[extra][0]) is None:
        raise error_class(get_install_hint(extra))
