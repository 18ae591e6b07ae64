"""Read and modify the server's settings for CONFIG GET and CONFIG SET.

There are three types of parameter. Most are fields of `ServerSettings`. `IGNORED_PARAMETERS` are
accepted but have no effect, because they only tune Redis's internals. `READ_ONLY_PARAMETERS` are
reported, and can be set only to their current value.
"""

import dataclasses
import re
from collections.abc import Mapping

from keyrail.server.protocol.numbers import INT64_MAX, parse_integer
from keyrail.server.settings import DATABASE_COUNT, ServerSettings

EVICTION_POLICIES = ("volatile-lru", "allkeys-lru", "noeviction")

FIELD_BY_PARAMETER = {
    field.name.replace("_", "-"): field.name
    for field in dataclasses.fields(ServerSettings)
    if field.name not in ("acl_file", "requires_password", "tuning")
}
IGNORED_PARAMETERS = {
    "active-expire-effort": "1",
    "activedefrag": "no",
    "activerehashing": "yes",
    "dynamic-hz": "yes",
    "hash-max-listpack-entries": "128",
    "hash-max-listpack-value": "64",
    "hll-sparse-max-bytes": "3000",
    "hz": "10",
    "lazyfree-lazy-eviction": "no",
    "lazyfree-lazy-expire": "no",
    "lazyfree-lazy-server-del": "no",
    "lazyfree-lazy-user-del": "no",
    "lazyfree-lazy-user-flush": "no",
    "list-compress-depth": "0",
    "list-max-listpack-size": "-2",
    "maxmemory-samples": "5",
    "sanitize-dump-payload": "yes",
    "set-max-intset-entries": "512",
    "set-max-listpack-entries": "128",
    "set-max-listpack-value": "64",
    "zset-max-listpack-entries": "128",
    "zset-max-listpack-value": "64",
}
READ_ONLY_PARAMETERS = {
    "appendonly": "no",
    "cluster-enabled": "no",
    "databases": str(DATABASE_COUNT),
    "min-replicas-to-write": "0",
    "replica-read-only": "yes",
    "replica-serve-stale-data": "yes",
}
ALIASES = {"lua-time-limit": "busy-reply-threshold", "slave-read-only": "replica-read-only"} | {
    name.replace("listpack", "ziplist"): name
    for name in IGNORED_PARAMETERS
    if "listpack" in name and not name.startswith("set")
}
PARAMETER_NAMES = sorted(
    {*FIELD_BY_PARAMETER, *IGNORED_PARAMETERS, *READ_ONLY_PARAMETERS, *ALIASES}
)

_MINIMUMS = {
    "client-query-buffer-limit": 1 << 20,
    "lua-memory-limit": 8 << 20,
    "maxclients": 1,
    "normal-output-limit": 1 << 20,
    "proto-max-bulk-len": 1 << 20,
    "pubsub-output-limit": 1 << 20,
    "slowlog-log-slower-than": -1,
}
_CHOICES = {
    "acl-pubsub-default": ("allchannels", "resetchannels"),
    "maxmemory-policy": EVICTION_POLICIES,
}
_SIZE_PARAMETERS = {
    "maxmemory",
    "stream-node-max-bytes",
    *(name for name, minimum in _MINIMUMS.items() if minimum > 1),
}
_UNITS = {"": 1, "b": 1, "k": 10**3, "m": 10**6, "g": 10**9, "kb": 2**10, "mb": 2**20, "gb": 2**30}
_EVENT_CLASSES = "g$lshzxetd"


def get_parameter(settings: ServerSettings, name: str) -> bytes:
    name = ALIASES.get(name, name)
    if name in FIELD_BY_PARAMETER:
        value = getattr(settings, FIELD_BY_PARAMETER[name])
        if isinstance(value, bool):
            return b"yes" if value else b"no"
        return value if isinstance(value, bytes) else str(value).encode()
    return settings.tuning.get(name, (IGNORED_PARAMETERS | READ_ONLY_PARAMETERS)[name].encode())


class ParameterError(ValueError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(reason)
        self.name = name


def check_fixed_settings(
    settings: ServerSettings, changes: Mapping[str, bytes], fixed_settings: Mapping[str, str]
) -> None:
    """Raise ParameterError if `changes` has a new value for a parameter in `fixed_settings`."""
    updated_settings = dataclasses.replace(settings, tuning={})
    set_parameters(updated_settings, changes)
    for name, reason in fixed_settings.items():
        if get_parameter(updated_settings, name) != get_parameter(settings, name):
            raise ParameterError(name, reason)


def set_parameters(settings: ServerSettings, changes: Mapping[str, bytes]) -> None:
    """Apply all of `changes` to `settings`, or raise ParameterError and apply none."""
    fields, ignored_values = {}, {}
    for original_name, text in changes.items():
        name = ALIASES.get(original_name, original_name)
        try:
            if name in FIELD_BY_PARAMETER:
                fields[FIELD_BY_PARAMETER[name]] = _parse_value(name, text)
            elif name in IGNORED_PARAMETERS:
                ignored_values[name] = text[:64]
            elif text.lower() != READ_ONLY_PARAMETERS[name].encode():
                raise ValueError("can't set immutable config")
        except ValueError as error:
            raise ParameterError(original_name, str(error)) from None
    settings.tuning.update(ignored_values)
    for field, value in fields.items():
        setattr(settings, field, value)


def parse_memory_size(text: str) -> int:
    """Parse `text`, such as "1048576" or "100mb", as a byte count. Raise ValueError if invalid."""
    match = re.fullmatch(r"([0-9]{1,19})([kmg]?b?)", text.lower())
    if match is None:
        raise ValueError("argument must be a memory value")
    return int(match[1]) * _UNITS[match[2]]


def parse_save_schedule(text: str) -> list[tuple[int, int]]:
    """Parse the `save` parameter into pairs of seconds and changes. Raise ValueError if invalid."""
    if not re.fullmatch(r"\s*+([0-9]{1,18}+\s++[0-9]{1,18}+(\s++|$)){0,16}", text):
        raise ValueError("argument must be up to 16 pairs of SECONDS and CHANGES, such as '60 1'")
    numbers = list(map(int, text.split()))
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _parse_value(name: str, value: bytes) -> int | str | bytes:
    if name in ("requirepass", "availability-zone"):
        return value
    text = value.decode("latin-1")
    if name == "import-mode":
        if text.lower() not in ("yes", "no"):
            raise ValueError("argument must be 'yes' or 'no'")
        return text.lower() == "yes"
    if name == "notify-keyspace-events":
        return _normalize_event_classes(text)
    if name == "save":
        return " ".join(f"{seconds} {count}" for seconds, count in parse_save_schedule(text))
    if choices := _CHOICES.get(name):
        if text.lower() not in choices:
            raise ValueError(f"argument(s) must be one of the following: {', '.join(choices)}")
        return text.lower()
    number = parse_memory_size(text) if name in _SIZE_PARAMETERS else parse_integer(value)
    if number is None:
        raise ValueError("argument couldn't be parsed into an integer")
    if not (minimum := _MINIMUMS.get(name, 0)) <= number <= INT64_MAX:
        raise ValueError(f"argument must be between {minimum} and {INT64_MAX} inclusive")
    return number


def _normalize_event_classes(text: str) -> str:
    letters = set(text.replace("A", _EVENT_CLASSES))
    if not letters <= set(_EVENT_CLASSES + "nKEm"):
        raise ValueError("Invalid event class character. Use 'Ag$lshzxeKEtmdn'.")
    normalized_classes = "".join(letter for letter in _EVENT_CLASSES + "nKEm" if letter in letters)
    return normalized_classes.replace(_EVENT_CLASSES, "A")
