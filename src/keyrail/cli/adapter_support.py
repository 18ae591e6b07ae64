"""Code shared by `call`, `run` and `mcp`: the adapter's flags, JSON I/O and exit statuses."""

import gc
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from keyrail import extras
from keyrail.adapter import Adapter
from keyrail.adapter.adapter import get_context
from keyrail.adapter.argument_types import DecimalLiteral, InvalidArgumentError, parse_json
from keyrail.adapter.errors import build_error_response
from keyrail.client import MIB
from keyrail.errors import ArgumentError, ConfigError, Error, Outcome, PolicyError

_EXIT_USAGE, _EXIT_REFUSED = 2, 3
_EXIT_STATUS_BY_OUTCOME = {Outcome.RAN: 1, Outcome.NOT_RUN: 4, Outcome.UNKNOWN: 5}
_FLAG_BY_SETTING = {
    "Policy.allow_write": "--redis-allow-write",
    "Policy.allow_prefixes": "--redis-allow-prefix",
    "Policy.max_value_bytes": "--max-value-bytes",
    "allow_write_prefixes": "--redis-allow-write-prefix",
    "allow_prefixes": "--redis-allow-prefix",
    "deny_verbs": "--deny-verb",
    "max_ttl": "--max-ttl",
    "audit_log": "--audit-log",
    "audit_keys": "--audit-keys",
    "url and host": "--redis-url and --redis-host",
}
_SETTING_NAME = re.compile(rf"(?<!\S)(?:{'|'.join(map(re.escape, _FLAG_BY_SETTING))})\b")


@Parameter(name="*", group="Redis", negative=(), show_default=False)
@dataclass(frozen=True, kw_only=True)
class AdapterFlags:
    """The adapter's connection settings and limits.

    Parameters
    ----------
    redis_url
        The URL of a server, Sentinel or Cluster. Defaults to AINL_REDIS_URL, the settings below,
        or KEYRAIL_URL.
    redis_host
        The server's host. Defaults to AINL_REDIS_HOST.
    redis_port
        The server's port. Defaults to AINL_REDIS_PORT, or 6379.
    redis_db
        The database index. Defaults to AINL_REDIS_DB, or 0.
    redis_user
        The ACL user name. Defaults to AINL_REDIS_USER.
    redis_password
        The password. Defaults to AINL_REDIS_PASSWORD, which is not visible in process lists.
    redis_ssl
        Use TLS. Defaults to AINL_REDIS_SSL.
    redis_timeout_s
        The timeout of each call in seconds; 5 by default.
    redis_allow_write
        Allow verbs that write, pop or publish.
    redis_allow_prefix
        Allow only keys and channels that start with this text, which is not a pattern. May
        be repeated.
    redis_allow_write_prefix
        Allow writes, but only to keys and channels that start with this text. They are also
        readable. May be repeated.
    deny_verb
        Refuse this verb, and other verbs where they would have the same effect. May be repeated.
    namespace
        A prefix, followed by a colon, that is added to every key and channel. The allowed prefixes
        must include it.
    max_ttl
        Make every written key expire within this many seconds.
    audit_log
        Append each call's verb, outcome and error code to this file, as JSON lines.
    audit_keys
        Also log each call's key or channel. Values are never logged.
    max_output_bytes
        The maximum size of the stored data in one result; 1 MiB by default, and 64 KiB for mcp.
    max_value_bytes
        The maximum size of a written value; 1 MiB by default.
    security_profile
        An AINL security profile, which may forbid the adapter. Defaults to AINL_SECURITY_PROFILE.
    """

    redis_url: str | None = None
    redis_host: str | None = None
    redis_port: int | None = None
    redis_db: int | None = None
    redis_user: str | None = None
    redis_password: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    redis_ssl: Annotated[bool | None, Parameter(negative="--no-redis-ssl")] = None
    redis_timeout_s: float | None = None
    redis_allow_write: bool = False
    redis_allow_prefix: Annotated[tuple[str, ...], Parameter(json_list=False)] = ()
    redis_allow_write_prefix: Annotated[tuple[str, ...], Parameter(json_list=False)] = ()
    deny_verb: Annotated[tuple[str, ...], Parameter(json_list=False)] = ()
    namespace: str | None = None
    max_ttl: float | None = None
    audit_log: Path | None = None
    audit_keys: bool = False
    max_output_bytes: int | None = None
    max_value_bytes: int = MIB
    security_profile: str | None = None

    def create_adapter(self, default_max_output_bytes: int = MIB) -> Adapter:
        for prefix in self.redis_allow_prefix + self.redis_allow_write_prefix:
            if prefix.strip() and prefix != prefix.strip().removesuffix("*"):
                note = "is matched exactly, spaces and * included"
                print(f"keyrail: the prefix {prefix!r} {note}", file=sys.stderr)
        max_output_bytes = (
            default_max_output_bytes if self.max_output_bytes is None else self.max_output_bytes
        )
        return Adapter(
            self.redis_url,
            host=self.redis_host,
            port=self.redis_port,
            db=self.redis_db,
            username=self.redis_user,
            password=self.redis_password,
            ssl=self.redis_ssl,
            timeout_s=self.redis_timeout_s,
            allow_write=self.redis_allow_write or None,
            allow_prefixes=self.redis_allow_prefix or None,
            allow_write_prefixes=self.redis_allow_write_prefix or None,
            deny_verbs=self.deny_verb,
            namespace=self.namespace,
            max_ttl=self.max_ttl,
            audit_log=self.audit_log,
            audit_keys=self.audit_keys,
            max_output_bytes=max_output_bytes,
            max_value_bytes=self.max_value_bytes,
            security_profile=self.security_profile,
        )


DEFAULT_FLAGS = AdapterFlags()


def warn_if_in_memory(adapter: Adapter) -> None:
    """Tell the user of a short-lived command that a memory:// server keeps nothing."""
    target = get_context(adapter, asynchronous=False).core.router.settings.target
    if target.addresses[0].scheme == "memory":
        print(
            "keyrail: memory:// starts empty, and nothing in it outlives this process; "
            "to keep data between commands, run `keyrail serve` and use its redis:// URL",
            file=sys.stderr,
        )


def print_json(data: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(data, enc_hook=str) + b"\n")


def read_text(path: Path) -> str:
    """Read the UTF-8 file `path`, or standard input if it is "-". Raises ArgumentError."""
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        return content.decode("utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ArgumentError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(text: str, flag: str, parse_float: Callable[[str], object] = DecimalLiteral) -> Any:
    """Parse `text`, the value of `flag`: inline JSON, @FILE, or - for standard input."""
    if text == "-" or text.startswith("@"):
        text = read_text(Path(text.removeprefix("@")))
    try:
        return parse_json(text, parse_float)
    except InvalidArgumentError as error:
        raise ArgumentError(f"{flag} {error}") from None


@contextmanager
def prepare_extra_import(extra: str) -> Iterator[None]:
    """Check that `extra` is installed, and suspend garbage collection while the block imports it.

    Raises ConfigError if the extra is missing.
    """
    extras.require_extra(extra, ConfigError)
    gc.disable()  # an import creates many long-lived objects and almost no garbage
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def exit_on_error(*, as_json: bool = True) -> Iterator[None]:
    """Print a keyrail error raised in the block, and exit with the status for its outcome."""
    try:
        yield
    except Error as error:
        error.reason = _SETTING_NAME.sub(lambda name: _FLAG_BY_SETTING[name[0]], error.reason)
        if as_json:
            print_json(build_error_response(error))
        print(f"keyrail: {error}", file=sys.stderr)
        if isinstance(error, ConfigError | ArgumentError):
            sys.exit(_EXIT_USAGE)
        if isinstance(error, PolicyError):
            sys.exit(_EXIT_REFUSED)
        sys.exit(_EXIT_STATUS_BY_OUTCOME[error.outcome])
