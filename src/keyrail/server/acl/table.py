"""The users of one engine, and the ACL file from which they are loaded."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from keyrail.server.acl.user import (
    DEFAULT_USERNAME,
    InvalidRuleError,
    User,
    build_password_rules,
    create_unrestricted_user,
)
from keyrail.server.protocol.errors import format_argument
from keyrail.server.settings import ServerSettings

MAX_FILE_BYTES = 16 << 20
_USERNAME = re.compile(rb"[^\s\0]+")
_REVISION_COMMENT = re.compile(rb"\s*#\s*revision\b", re.IGNORECASE)


class AclError(Exception):
    """The users cannot be loaded, saved or changed. The message contains no password."""


class UserTable:
    """The users by name. `default` always exists. A change either succeeds or has no effect."""

    def __init__(self, settings: ServerSettings) -> None:
        """Load `settings.acl_file`, if it is set. Raise AclError."""
        self._settings = settings
        self.file_digest: str | None = None
        """The `compute_digest` of the file that was loaded last."""
        self.default_user = create_unrestricted_user(settings.requirepass)
        self.by_name = {DEFAULT_USERNAME: self.default_user}
        self._line_of_password_option = settings.requirepass and self.default_user.format_line()
        if settings.acl_file is not None:
            self.load_file(settings.acl_file)

    @property
    def _allows_all_channels(self) -> bool:
        return self._settings.acl_pubsub_default == "allchannels"

    def authenticate(self, name: bytes, password: bytes) -> User | None:
        """Return the user `name` if it is enabled and accepts `password`."""
        user = self.by_name.get(name)
        return user if user is not None and user.verify_password(password) else None

    def set_user(self, name: bytes, rules: Sequence[bytes]) -> None:
        """Apply `rules` to the user `name`, or to a new one. Raise AclError or InvalidRuleError."""
        if not _USERNAME.fullmatch(name):
            raise AclError("Usernames can't contain spaces or null characters")
        user = User(name, self._allows_all_channels)
        if name in self.by_name:
            user.assign(self.by_name[name])
        user.apply_rules(rules, self._allows_all_channels)
        self._check_password_requirement(user)
        self._store_user(user)

    def set_default_password(self, password: bytes) -> None:
        """Make `password` the only one of the default user. If it is empty, accept any."""
        self.default_user.apply_rules(build_password_rules(password))

    def delete_user(self, name: bytes) -> bool:
        """Delete the user `name`, which is not `default`, and return whether it existed."""
        if (user := self.by_name.pop(name, None)) is not None:
            user.assign(User(name))  # denies the remainder of a transaction that it is running
        return user is not None

    def format_lines(self) -> list[bytes]:
        return [self.by_name[name].format_line() for name in sorted(self.by_name)]

    def load_file(self, path: Path) -> None:
        """Replace all users with those in `path`. Raise AclError.

        If the file does not define `default`, that user is unrestricted and has `requirepass`.
        """
        lines = read_lines(path)
        users = _parse_users(lines, path, self._allows_all_channels)
        password = self._settings.requirepass
        default_user = users.setdefault(DEFAULT_USERNAME, create_unrestricted_user(password))
        if password and default_user.is_open:
            raise AclError(
                f"{path} defines the default user with `nopass`, but the server has a password: "
                "remove one of them"
            )
        self._check_password_requirement(default_user)
        for name in self.by_name.keys() - users.keys():
            self.delete_user(name)
        for user in users.values():
            self._store_user(user)
        self.file_digest = compute_digest(lines)

    def save_file(self, path: Path) -> None:
        """Replace `path` atomically with the current users, keeping its mode. Raise AclError."""
        # An unchanged default user is omitted, so that the password option still controls it.
        lines = [line for line in self.format_lines() if line != self._line_of_password_option]
        path = path.resolve()
        try:
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".keyrail-") as directory:
                temporary_path = Path(directory, path.name)
                temporary_path.touch(0o600)
                with temporary_path.open("wb") as file:
                    file.writelines(line + b"\n" for line in lines)
                    file.flush()
                    os.fsync(file.fileno())
                # A pattern that ends with ")" can break a selector.
                _parse_users(read_lines(temporary_path), temporary_path)
                if path.exists():
                    shutil.copymode(path, temporary_path)
                temporary_path.replace(path)
        except OSError as error:
            raise AclError(f"cannot write {path}: {error.strerror}") from None

    def _check_password_requirement(self, user: User) -> None:
        if user.name == DEFAULT_USERNAME and user.is_open and self._settings.requires_password:
            raise AclError(
                "the default user needs a password, or must be off, when the server listens on a "
                "non-loopback address"
            )

    def _store_user(self, user: User) -> None:
        if user.name in self.by_name:
            self.by_name[user.name].assign(user)  # sessions refer to the existing object
        else:
            self.by_name[user.name] = user


def read_lines(path: Path) -> list[bytes]:
    """Return the lines of the ACL file `path`. Raise AclError."""
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise AclError(f"{path} has {size} bytes, and the limit is {MAX_FILE_BYTES}")
        text = path.read_text("utf-8-sig", "surrogateescape")  # a pattern can have any bytes
    except OSError as error:
        raise AclError(f"cannot read {path}: {error.strerror}") from None
    return text.encode(errors="surrogateescape").splitlines()


def compute_digest(lines: Sequence[bytes]) -> str:
    """Return a hexadecimal digest of an ACL file's users and its `# revision` comments.

    Whitespace, other comments and the order of the lines do not affect it. The PostgreSQL store
    keeps these digests, so a release must not change them.
    """
    significant_lines = sorted(
        b" ".join(words)
        for line in lines
        if (words := line.split()) and (words[0] == b"user" or _REVISION_COMMENT.match(line))
    )
    return hashlib.sha256(b"\n".join(significant_lines)).hexdigest()


def _parse_users(
    lines: Sequence[bytes], path: Path, allows_all_channels: bool = False
) -> dict[bytes, User]:
    """Return the users that `lines` define. Raise AclError, with the number of an invalid line."""
    users: dict[bytes, User] = {}
    for line_number, line in enumerate(lines, 1):
        words = line.split()
        if not words or words[0].startswith(b"#"):
            continue
        location = f"{path}, line {line_number}"
        if len(words) < 2 or words[0] != b"user" or not _USERNAME.fullmatch(words[1]):
            raise AclError(f"{location}: expected `user NAME RULE...`, in UTF-8")
        _, name, *rules = words
        if name in users:
            raise AclError(f"{location}: Duplicate user '{format_argument(name)}' found")
        users[name] = User(name, allows_all_channels)
        try:
            users[name].apply_rules(rules, allows_all_channels)
        except InvalidRuleError as error:
            # Any other rule may be a password, or the part of one that follows a space.
            is_command_rule = error.rule.startswith((b"+", b"-"))
            quoted_rule = f" '{format_argument(error.rule)}'" if is_command_rule else ""
            raise AclError(f"{location}, rule {error.index + 1}{quoted_rule}: {error}") from None
    return users
