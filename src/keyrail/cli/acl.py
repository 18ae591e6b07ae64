"""The `keyrail acl` command."""

import json
import os
import secrets
import sys
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from keyrail.client import DEFAULT_SERVER_VERSION, get_account_names, render_acl_file
from keyrail.errors import ConfigError

RepeatedOption = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)]


def acl(
    *,
    namespace: str,
    passwords: Path | None = None,
    capability: RepeatedOption = (),
    pattern: RepeatedOption = (),
    server_version: str = DEFAULT_SERVER_VERSION,
) -> None:
    """Print a Redis ACL file with the accounts that a namespace needs.

    Parameters
    ----------
    namespace
        The application's namespace. Its accounts cannot access other keys or channels.
    passwords
        A JSON file of passwords by user name. Missing passwords are generated and added to it.
        Without this option, new passwords are printed on stderr.
    capability
        Also allow the commands of a capability that not every server has, such as
        STREAM_ACKNOWLEDGE_DELETE. May be repeated.
    pattern
        A pattern that the application passes to psubscribe. The server allows only the
        listed patterns. May be repeated.
    server_version
        The oldest version that will load the file, if that is Redis 6.2 or 7.0. A server refuses
        a file that names a command that it does not have.
    """
    try:
        stored_passwords = _read_passwords(passwords) if passwords and passwords.exists() else {}
        usernames = get_account_names(namespace).values()
        new_passwords = {
            user: secrets.token_urlsafe(32) for user in usernames if user not in stored_passwords
        }
        capabilities = [name.upper() for name in capability]
        acl_text = render_acl_file(
            namespace, stored_passwords | new_passwords, capabilities, pattern, server_version
        )
        if passwords and new_passwords:
            _write_passwords(passwords, stored_passwords | new_passwords)
    except (ConfigError, OSError) as error:
        sys.exit(f"keyrail acl: {error}")
    sys.stdout.buffer.write(acl_text.encode())
    if not passwords:
        print("The file holds only hashes. Keep these passwords:", file=sys.stderr)
        for user, password in new_passwords.items():
            print(user, password, file=sys.stderr)


def _read_passwords(path: Path) -> dict[str, str]:
    schema = dict[str, Annotated[str, msgspec.Meta(min_length=1)]]
    try:
        return msgspec.convert(json.loads(path.read_text(encoding="utf-8-sig")), schema)
    except json.JSONDecodeError as error:  # unlike msgspec's errors, it has a line and a column
        raise ConfigError(f"{path} is not a valid JSON object: {error}") from None
    except (msgspec.MsgspecError, UnicodeError):
        raise ConfigError(f"{path} must be a UTF-8 JSON object of non-empty passwords") from None


def _write_passwords(path: Path, passwords: dict[str, str]) -> None:
    """Write `passwords` with mode 0600. Replace `path` atomically, so a failure loses none."""
    path = path.resolve()
    temporary_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(msgspec.json.format(msgspec.json.encode(passwords)) + b"\n")
    temporary_path.replace(path)
