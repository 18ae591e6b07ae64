"""Stands in for `src/valkey-server CONFIG_FILE`, for the units that start their own servers.

It translates the directives that those units depend on, and runs `keyrail serve` in this process,
whose ID the suite uses to stop it.
"""

import os
import sys
from pathlib import Path

from keyrail.cli import app
from keyrail.server.logs import status_log


def build_serve_arguments(config_file: Path) -> list[str]:
    lines = config_file.read_text("utf-8").splitlines()
    directives = {name: value for name, _, value in (line.partition(" ") for line in lines)}
    directory = Path(directives["dir"])
    arguments = ["serve", "--port", directives["port"]]
    if "user" in directives:
        directives["aclfile"] = "inline.acl"
        (directory / "inline.acl").write_text(f"user {directives['user']}\n", "utf-8")
    if "aclfile" in directives:
        arguments += ["--acl-file", str(directory / directives["aclfile"])]
    if "requirepass" in directives:
        (directory / "password").write_text(directives["requirepass"], "utf-8")
        arguments += ["--password-file", str(directory / "password")]
    if "acl-pubsub-default" in directives:
        arguments += ["--config", f"acl-pubsub-default={directives['acl-pubsub-default']}"]
    return arguments


def print_readiness(_: object) -> bool:
    """Print the words for which the suite waits, when the server logs that it is ready."""
    print(f" PID: {os.getpid()} Server initialized. Ready to accept connections", flush=True)
    return True


if __name__ == "__main__":
    status_log.addFilter(print_readiness)
    app(build_serve_arguments(Path(sys.argv[1])))
