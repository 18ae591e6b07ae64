"""The ACL categories of each command, and the access that it needs to each of its keys.

Both follow from a command's family, flags and effect. The tables below hold Redis's exceptions, and
a test compares the result with a live `COMMAND INFO`. A write command that no table names needs
both read and write access, so a new catalog row is never too permissive.
"""

import functools
from collections.abc import Sequence

from keyrail.catalog import COMMAND_SPECS, CommandSpec

READ_ACCESS, WRITE_ACCESS, FULL_ACCESS = 1, 2, 3

CONTAINER_NAMES = frozenset(name.split()[0] for name in COMMAND_SPECS if " " in name)
"""The commands that have subcommands, such as "CLIENT"."""

_CATEGORY_BY_FAMILY = {
    "count_min": "cms",
    "generic": "keyspace",
    "sorted-set": "sortedset",
    "t_digest": "tdigest",
    "top_k": "topk",
    "transactions": "transaction",
}
_FAMILIES_WITHOUT_CATEGORY = {"cluster", "pubsub", "sentinel", "server"}
_CATEGORY_FLAGS = {"admin", "blocking", "pubsub", "write"}
_CATEGORY_OVERRIDES = {  # these replace the family's category
    name: categories.split()
    for categories, names in {
        "admin dangerous": "LASTSAVE ROLE",
        "connection": "ASKING COMMAND READONLY READWRITE WAIT WAITAOF",
        "dangerous": "INFO",
        "keyspace": "DBSIZE",
        "keyspace dangerous": "FLUSHALL FLUSHDB KEYS MIGRATE RESTORE RESTORE-ASKING SWAPDB",
        "list set sortedset dangerous": "SORT SORT_RO",
    }.items()
    for name in names.split()
}

_READ_FLAGS, _WRITE_FLAGS, _BLIND_WRITE_FLAGS = "RO access", "RW access update", "OW update"
_KEY_FLAG_OVERRIDES = {  # a comma separates the first key's flags from those of later keys
    name.replace("|", " "): flags
    for flags, names in {
        "RO": (
            "EXISTS HEXISTS HLEN HSTRLEN LLEN MEMORY OBJECT SCARD SISMEMBER STRLEN TOUCH TYPE "
            "WATCH XLEN ZCARD"
        ),
        "RO access": "XREADGROUP",
        "RW access": "PFCOUNT PFDEBUG",
        "RW access delete": (
            "BLMPOP BLPOP BRPOP BZMPOP BZPOPMAX BZPOPMIN GETDEL HGETDEL LMPOP LPOP MIGRATE RPOP "
            "SPOP ZMPOP ZPOPMAX ZPOPMIN"
        ),
        "RW delete": (
            "HDEL LREM LTRIM SREM XAUTOCLAIM XDEL XGROUP|DELCONSUMER XGROUP|DESTROY XTRIM ZREM "
            "ZREMRANGEBYLEX ZREMRANGEBYRANK ZREMRANGEBYSCORE"
        ),
        "RW insert": (
            "APPEND HSETNX LINSERT LPUSH LPUSHX PFADD RPUSH RPUSHX SADD XGROUP|CREATE "
            "XGROUP|CREATECONSUMER"
        ),
        "RW update": (
            "EXPIRE EXPIREAT GEOADD HEXPIRE HEXPIREAT HMSET HPERSIST HPEXPIRE HPEXPIREAT HSET "
            "HSETEX LSET PERSIST PEXPIRE PEXPIREAT SETRANGE XACK XADD XCLAIM XGROUP|SETID XSETID "
            "ZADD"
        ),
        "OW insert": "MSETNX SETNX",
        "OW update": "MSET PSETEX RESTORE RESTORE-ASKING SETEX",
        "RM delete": "DEL UNLINK",
        "RO access, OW update": "COPY GEORADIUS GEORADIUSBYMEMBER SORT",
        "OW update, RO access": (
            "BITOP GEOSEARCHSTORE SDIFFSTORE SINTERSTORE SUNIONSTORE ZDIFFSTORE ZINTERSTORE "
            "ZRANGESTORE ZUNIONSTORE"
        ),
        "RW access delete, RW insert": "BLMOVE BRPOPLPUSH LMOVE RPOPLPUSH SMOVE",
        "RW access delete, OW update": "RENAME",
        "RW access delete, OW insert": "RENAMENX",
        "RW access insert, RO access": "PFMERGE",
    }.items()
    for name in names.split()
}
_SET, _BITFIELD = COMMAND_SPECS["SET"], COMMAND_SPECS["BITFIELD"]
_SET_OPTIONS_THAT_READ = {b"GET", b"IFEQ", b"IFNE", b"IFDEQ", b"IFDNE"}


class KeyFlags:
    """How a command uses a key: the flags of Redis's key specifications, and the access needed."""

    __slots__ = ("names", "required_access")

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        is_write = not {"insert", "update", "delete"}.isdisjoint(names)
        self.required_access = READ_ACCESS * ("access" in names) | WRITE_ACCESS * is_write
        """A bit mask. If it is 0, either read or write permission is enough."""


@functools.cache
def get_acl_categories(spec: CommandSpec) -> frozenset[str]:
    """Return the names of the ACL categories of `spec`, without the leading "@"."""
    categories = {"fast" if "fast" in spec.flags else "slow", *(_CATEGORY_FLAGS & spec.flags)}
    if "admin" in spec.flags:
        categories.add("dangerous")
    if "readonly" in spec.flags and spec.family != "scripting":
        categories.add("read")
    if overrides := _CATEGORY_OVERRIDES.get(spec.name.split()[0]):
        categories.update(overrides)
    elif spec.family not in _FAMILIES_WITHOUT_CATEGORY and spec.name not in CONTAINER_NAMES:
        categories.add(_CATEGORY_BY_FAMILY.get(spec.family, spec.family))
    return frozenset(categories)


@functools.cache
def get_specs_by_category() -> dict[str, frozenset[CommandSpec]]:
    """Return the commands of every ACL category, in the order of the categories' names."""
    specs = COMMAND_SPECS.values()
    return {
        category: frozenset(spec for spec in specs if category in get_acl_categories(spec))
        for category in sorted(set[str]().union(*map(get_acl_categories, specs)))
    }


def get_key_flags(spec: CommandSpec, arguments: Sequence[bytes]) -> tuple[KeyFlags, KeyFlags]:
    """Return the flags of the first key of the request `arguments`, and those of its later keys."""
    if spec is _SET and (
        len(arguments) == 3 or _SET_OPTIONS_THAT_READ.isdisjoint(map(bytes.upper, arguments[3:]))
    ):
        return _parse_key_flags(_BLIND_WRITE_FLAGS)
    if spec is _BITFIELD and {b"SET", b"INCRBY"}.isdisjoint(map(bytes.upper, arguments[2:])):
        return _parse_key_flags(_READ_FLAGS)
    return _get_fixed_key_flags(spec)


@functools.cache
def _get_fixed_key_flags(spec: CommandSpec) -> tuple[KeyFlags, KeyFlags]:
    flags = _KEY_FLAG_OVERRIDES.get(spec.name) or _KEY_FLAG_OVERRIDES.get(spec.name.split()[0])
    return _parse_key_flags(flags or (_WRITE_FLAGS if spec.is_write else _READ_FLAGS))


@functools.cache
def _parse_key_flags(text: str) -> tuple[KeyFlags, KeyFlags]:
    first_text, _, later_text = text.partition(",")
    return KeyFlags(first_text.split()), KeyFlags((later_text or first_text).split())
