"""Error messages for redis-py names that keyrail does not have, each naming the alternative.

Missing methods are descriptors, because a `__getattr__` would slow down every existing method.
"""

from collections.abc import Collection, Iterable
from typing import NoReturn

from keyrail.catalog import COMMAND_SPECS, Access
from keyrail.errors import ConfigError

_METHOD_HINTS = {
    "smembers": "sscan_iter(key), which reads a set of any size",
    "sdiff": "sdiffstore, then sscan_iter",
    "sinter": "sintercard, or sinterstore and then sscan_iter",
    "sunion": "sunionstore, then sscan_iter",
    "zdiff": "zdiffstore, then zrange",
    "zinter": "zintercard, or zinterstore and then zrange",
    "zunion": "zunionstore, then zrange",
    "keys": "scan_iter(match)",
    "randomkey": "scan",
    "flushall": "scan_iter and unlink, which are limited to the namespace",
    "flushdb": "scan_iter and unlink, which are limited to the namespace",
    "hmset": "hset(key, mapping=...)",
    "substr": "getrange",
    "rpoplpush": "lmove",
    "brpoplpush": "blmove",
    "georadius": "geosearch",
    "georadiusbymember": "geosearch",
    "info": "admin.info",
    "dbsize": "admin.dbsize",
    "time": "admin.time",
    "memory_usage": "admin.memory_usage",
    "xinfo_stream": "admin.xinfo_stream",
    "xinfo_groups": "admin.xinfo_groups",
    "xinfo_consumers": "admin.xinfo_consumers",
    "function_load": "admin.function_load with a permit",
    "pipeline": "batch() or transaction()",
    "multi": "transaction()",
    "pubsub": "subscribe, psubscribe or ssubscribe",
    "register_script": "keyrail.Script and evalsha",
    "script_load": "keyrail.Script and evalsha",
    "fcall_ro": "fcall with a read_only keyrail.Function",
    "eval_ro": "evalsha with a read_only keyrail.Script",
    "evalsha_ro": "evalsha with a read_only keyrail.Script",
    "execute_command": "the command's own method, or raw with a permit (see CustomCommand)",
}
_OPTION_HINTS = {
    **dict.fromkeys(["host", "port", "db", "username", "password", "ssl"], "the URL"),
    **dict.fromkeys(["socket_timeout", "socket_connect_timeout"], "timeout"),
    "decode_responses": "plain keys for text, and keyrail.typed(name, bytes) for bytes",
    "max_connections": "limits=keyrail.Limits(regular=...)",
}
_PACKAGE_HINTS = {
    **dict.fromkeys(["Redis", "StrictRedis", "from_url"], "keyrail.connect(url)"),
    "asyncio": "keyrail.connect_async(url)",
    "RedisCluster": 'keyrail.connect("redis+cluster://...")',
    "Sentinel": 'keyrail.connect("redis+sentinel://...")',
    "RedisError": "keyrail.Error",
    "ConnectionError": "keyrail.ConnectionFailed",
    "TimeoutError": "keyrail.DeadlineExceeded",
    "ResponseError": "keyrail.ServerError",
    "WatchError": "keyrail.ConflictError",
}


class _MigrationHint:
    def __init__(self, hint: str) -> None:
        self._hint = hint

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} {self._hint}")


def add_migration_hints(owner: type, **extra_hints: str) -> None:
    """Add a hint to `owner` for each redis-py method and raw command that it does not have."""
    hints = {name: [hint] for name, hint in (_METHOD_HINTS | extra_hints).items()}
    for spec in COMMAND_SPECS.values():
        if spec.access is Access.RAW:
            hints.setdefault(spec.name.lower(), []).append(f'raw("{spec.name}", ...) with a permit')
    for name in hints.keys() - dir(owner):
        setattr(owner, name, _MigrationHint(f"has no {name}: use {', or '.join(hints[name])}"))


def raise_missing_attribute(name: str) -> NoReturn:
    hint = f": use {_PACKAGE_HINTS[name]}" if name in _PACKAGE_HINTS else ""
    raise AttributeError(f"module 'keyrail' has no attribute {name!r}{hint}")


def require_known_options(option_names: Iterable[str], known_names: Collection[str]) -> None:
    for name in option_names:
        if name in _OPTION_HINTS:
            raise ConfigError(f"keyrail has no option {name}: use {_OPTION_HINTS[name]}")
        if name not in known_names:
            raise ConfigError(f"unknown option {name}; valid options are {', '.join(known_names)}")
