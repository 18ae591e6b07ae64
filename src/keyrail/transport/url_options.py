"""The query options of a URL: keyrail's own, and those of redis-py and Celery.

Each option is applied, ignored because it changes nothing here, or refused with the alternative.
No message repeats a value, since any value may be a password.
"""

import ipaddress
import math
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote

from keyrail.errors import ConfigError

PERCENT_ENCODING_HINT = "percent-encode it with urllib.parse.quote(password, safe='')"
STRAY_AT_SIGN = (
    f"the URL contains an unexpected '@'; if a password has '/' or '?', {PERCENT_ENCODING_HINT}"
)


class _Format(NamedTuple):
    description: str
    normalize: Callable[[str], str]
    """Returns the canonical spelling. Raises KeyError or ValueError for an invalid value."""


def _create_choice(description: str, spellings: dict[str, str]) -> _Format:
    """Return the format for `spellings`, which maps each value to its space-separated aliases."""
    canonical_values = {word: value for value, words in spellings.items() for word in words.split()}
    canonical_values |= {value: value for value in spellings}
    return _Format(description, lambda text: canonical_values[text.strip().lower()])


def _normalize_seconds(text: str) -> str:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return text


def _normalize_count(text: str) -> str:
    if int(text) < 0:
        raise ValueError
    return str(int(text))


def _normalize_hostname(text: str) -> str:
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", text):
        ipaddress.ip_address(text)
    return text


_TEXT = _Format("text", str)
_SECONDS = _Format("a number of seconds greater than 0", _normalize_seconds)
_COUNT = _Format("a non-negative integer", _normalize_count)
_BOOLEAN = _create_choice("true or false", {"true": "t yes y on 1", "false": "f no n off 0"})

_GENERAL_OPTIONS = {
    **dict.fromkeys(["db", "virtual_host", "host", "path", "username", "password"], _TEXT),
    "port": _COUNT,
    "client_name": _TEXT,
    "protocol": _create_choice("2 or 3", {"2": "", "3": ""}),
    "timeout": _SECONDS,
    "socket_timeout": _SECONDS,
    "max_connections": _COUNT,
    "confirm_writes": _BOOLEAN,
    "read_from": _create_choice("primary or replica", {"primary": "", "replica": ""}),
    "read_from_replicas": _BOOLEAN,
}
TLS_OPTIONS = {
    **dict.fromkeys(["ssl_ca_certs", "ssl_ca_path", "ssl_ca_data"], _TEXT),
    **dict.fromkeys(["ssl_certfile", "ssl_keyfile", "ssl_password"], _TEXT),
    **dict.fromkeys(["ssl_include_verify_flags", "ssl_exclude_verify_flags"], _TEXT),
    "ssl_cert_reqs": _create_choice(
        "required, optional or none",
        {"required": "cert_required 2", "optional": "cert_optional 1", "none": "cert_none 0"},
    ),
    "ssl_check_hostname": _BOOLEAN,
    "ssl_server_hostname": _Format("a host name, with no port", _normalize_hostname),
    "ssl_min_version": _COUNT,
    "ssl_ciphers": _TEXT,
}
_SENTINEL_OPTIONS = {
    **dict.fromkeys(["master_name", "sentinel_username", "sentinel_password"], _TEXT),
    "sentinel_tls": _BOOLEAN,
}
APPLIED_OPTIONS = _GENERAL_OPTIONS | TLS_OPTIONS | _SENTINEL_OPTIONS

# docs/reference/url-options.md says why each of these has no effect.
IGNORED_OPTIONS = frozenset(
    {
        *("socket_connect_timeout", "connect_timeout"),
        *("health_check_interval", "heartbeat", "socket_keepalive"),
        *("retry_on_timeout", "retry_on_error", "cluster_error_retry_attempts"),
        *("decode_responses", "encoding_errors", "legacy_responses"),
        *("socket_read_size", "lib_name", "lib_version"),
        *("require_full_coverage", "skip_full_coverage_check"),
        *("reinitialize_steps", "dynamic_startup_nodes"),
        "visibility_timeout",
    }
)

_OCSP_DISABLED = _Format(
    "false, because keyrail does not support OCSP",
    lambda text: {"false": "false"}[_BOOLEAN.normalize(text)],
)
# Ignoring any other value would drop a security check, or change the stored bytes.
_FIXED_OPTIONS = {
    "ssl_validate_ocsp": _OCSP_DISABLED,
    "ssl_validate_ocsp_stapled": _OCSP_DISABLED,
    "encoding": _create_choice(
        "utf-8; for another encoding use a keyrail.Codec", {"utf-8": "utf8 utf_8"}
    ),
    "credential_provider": _create_choice("replaced by the credentials argument of connect()", {}),
}
_FORMATS = APPLIED_OPTIONS | _FIXED_OPTIONS | dict.fromkeys(IGNORED_OPTIONS, _TEXT)


def parse_options(query: str, is_sentinel: bool) -> dict[str, str]:
    """Return the effective options in `query`, with canonical values. Raises ConfigError."""
    options: dict[str, str] = {}
    # Not parse_qs, which would turn a password's "+" into a space.
    for pair in filter(None, query.split("&")):
        name, _, encoded_value = pair.partition("=")
        if name not in _FORMATS:
            raise ConfigError(STRAY_AT_SIGN if "@" in query else _describe_unknown_option(name))
        if name in _SENTINEL_OPTIONS and not is_sentinel:
            raise ConfigError(f"the URL option {name} requires a redis+sentinel:// URL")
        if not encoded_value:  # redis-py and Celery treat an empty value as absent
            continue
        try:
            value = _FORMATS[name].normalize(unquote(encoded_value))
        except (KeyError, ValueError):
            value = None  # raised below, so that no chained exception holds the value
        if value is None:
            raise ConfigError(f"the URL option {name} must be {_FORMATS[name].description}")
        # redis-py uses the first value, while whoever appends an option expects the last.
        if name in APPLIED_OPTIONS and options.setdefault(name, value) != value:
            raise ConfigError(f"the URL sets {name} twice, with different values")
    return options


def _describe_unknown_option(name: str) -> str:
    shown_name = f" {name!r}" if re.fullmatch(r"[a-z_]{1,30}", name) else ""
    return f"unknown URL option{shown_name}; the options are {', '.join(sorted(APPLIED_OPTIONS))}"
