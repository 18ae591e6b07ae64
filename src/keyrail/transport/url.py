"""Parse a server's URL. Error messages omit the URL, since any part of it may be a password."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast
from urllib.parse import unquote

from keyrail.errors import ConfigError
from keyrail.transport.url_options import (
    PERCENT_ENCODING_HINT,
    STRAY_AT_SIGN,
    TLS_OPTIONS,
    parse_options,
)

TopologyType = Literal["standalone", "sentinel", "cluster"]

_URL = re.compile(
    r"(?P<scheme>[A-Za-z+]+)://(?:(?P<account>[^/?]*)@)?(?P<hosts>[^/?]*)"
    r"(?P<path>[^?]*)(?:\?(?P<query>.*))?"
)
_HOST = re.compile(r"(?:\[(?P<v6>[\w:.%]+)\]|(?P<name>[\w.-]*))(?::(?P<port>[0-9]{0,5}))?")
_SCHEME = re.compile(r"(?:redis|valkey)(?P<tls>s)?(?:\+(?P<kind>sentinel|cluster))?")
_UNIX_SCHEMES = ("unix", "socket", "redis+socket", "valkey+socket")
_URL_SEPARATOR = re.compile(r";\s*(?=(?:sentinel|rediss?)://)")


class Address(NamedTuple):
    host: str
    port: int = 0
    scheme: Literal["tcp", "unix", "memory"] = "tcp"

    def __str__(self) -> str:
        if self.scheme != "tcp":
            return f"{self.scheme}://{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class ConnectionTarget:
    """The servers, credentials and options in a URL."""

    topology: TopologyType
    addresses: tuple[Address, ...]
    tls: bool = False
    db: int = 0
    service: str = ""
    username: str = ""
    password: str = field(default="", repr=False)
    options: dict[str, str] = field(default_factory=dict, repr=False)
    has_explicit_db: bool = field(default=False, compare=False)
    """Whether the URL names a database. If not, `db` is 0."""

    @property
    def sentinel_tls(self) -> bool:
        """Whether sentinels use TLS. By default they do if the data nodes do."""
        return self.get_flag("sentinel_tls", default=self.tls)

    @property
    def confirms_writes(self) -> bool:
        """Whether writes wait for replicas when the client has no `confirm_writes` argument."""
        return self.get_flag("confirm_writes", default=self.topology != "standalone")

    def get_flag(self, option_name: str, default: bool) -> bool:
        value = self.options.get(option_name)
        return default if value is None else value == "true"

    def __str__(self) -> str:
        return ",".join(map(str, self.addresses))


def parse_url(url: str | None) -> ConnectionTarget:
    """Parse `url`, or KEYRAIL_URL when it is None. Raises ConfigError."""
    if url is not None:
        return _parse_url_text(url)
    try:
        return _parse_url_text(os.environ.get("KEYRAIL_URL", ""))
    except ConfigError as error:
        raise ConfigError(f"KEYRAIL_URL: {error.reason}") from None


def _parse_url_text(url: str) -> ConnectionTarget:
    parts = _split_url(url)
    if parts["scheme"].lower() == "sentinel":
        return _parse_celery_sentinels(url)
    if _URL_SEPARATOR.search(url):
        raise ConfigError(
            "the URL is a list of URLs: pass one, or use redis+sentinel:// for failover"
        )
    return _create_target(parts, parts["scheme"].lower())


def _parse_celery_sentinels(url: str) -> ConnectionTarget:
    """Parse `url` in Celery's format: one URL per sentinel, separated by ";".

    The path is the database number.
    """
    all_parts = [_split_url(item) for item in _URL_SEPARATOR.split(url.strip().removesuffix(";"))]
    if any(parts["scheme"].lower() != "sentinel" for parts in all_parts):
        raise ConfigError(
            "each URL in the list must start with sentinel://; for TLS use rediss+sentinel://"
        )
    accounts = {parts["account"] for parts in all_parts} - {""}
    if len(accounts) > 1:
        raise ConfigError("the sentinel:// URLs have different credentials for the same data nodes")
    merged_options = {
        "account": next(iter(accounts), ""),
        "hosts": ",".join(parts["hosts"] for parts in all_parts),
        "path": "",
        "query": "&".join(parts["query"] for parts in all_parts),
    }
    for parts in all_parts:
        merged_options["query"] += f"&virtual_host={parts['path'].strip('/')}"
    return _create_target(merged_options, "redis+sentinel")


def _create_target(parts: dict[str, str], scheme: str) -> ConnectionTarget:
    tcp_scheme = _SCHEME.fullmatch(scheme)
    if not (tcp_scheme or scheme == "memory" or scheme in _UNIX_SCHEMES):
        raise ConfigError(
            "the URL's scheme is not one of redis, rediss, valkey, valkeys, unix, redis+socket, "
            "memory, redis+sentinel, sentinel and redis+cluster"
        )
    topology = cast(TopologyType, (tcp_scheme and tcp_scheme["kind"]) or "standalone")
    options = parse_options(parts["query"], is_sentinel=topology == "sentinel")
    # As in redis-py, these options supply what the rest of the URL leaves out.
    defaults = {
        name: options.pop(name, "")
        for name in ("username", "password", "host", "port", "path", "master_name")
    }
    username, _, password = map(unquote, parts["account"].partition(":"))
    path = unquote(parts["path"])
    service, db = "", path.strip("/")
    if tcp_scheme:
        addresses = _parse_addresses(parts["hosts"], topology, defaults["host"], defaults["port"])
    elif scheme == "memory":
        addresses = (Address(parts["hosts"], scheme="memory"),)
    elif (path := path or defaults["path"]) and not parts["hosts"]:
        addresses, db = (Address(path, scheme="unix"),), ""
    else:
        raise ConfigError(
            "a Unix socket URL must have an absolute path, as in unix:///run/redis.sock"
        )
    if topology == "sentinel":
        service, _, db = db.partition("/")
        if service and defaults["master_name"] not in ("", service):
            raise ConfigError("the URL's path and master_name specify two different services")
        if not (service := service or defaults["master_name"]):
            raise ConfigError(
                "a Sentinel URL must specify the service name: redis+sentinel://HOSTS/SERVICE, "
                "or the URL option master_name"
            )
    db_spellings = db, options.pop("db", ""), options.pop("virtual_host", "").strip("/")
    target = ConnectionTarget(
        topology,
        addresses,
        bool(tcp_scheme and tcp_scheme["tls"]),
        _parse_database(*db_spellings),
        service,
        username or defaults["username"],
        password or defaults["password"],
        options,
        any(db_spellings),
    )
    if options.keys() & TLS_OPTIONS and not (target.tls or target.sentinel_tls):
        raise ConfigError("the URL has TLS options but its scheme has no TLS: use rediss://")
    return target


def _split_url(url: object) -> dict[str, str]:
    if not isinstance(url, str):
        raise ConfigError(f"the URL must be a string, not {type(url).__name__}")
    if not url.strip():
        raise ConfigError("url is not set: pass a URL, such as memory://, or set KEYRAIL_URL")
    if re.search("[\ud800-\udfff\ufffd]", unquote(url)):
        raise ConfigError(
            f"the URL is not UTF-8 once decoded; if a password has '%', {PERCENT_ENCODING_HINT}"
        )
    if "#" in url:
        raise ConfigError(
            f"the URL contains a '#'; if that is in a password, {PERCENT_ENCODING_HINT}"
        )
    if url.strip()[0] in "'\"\ufeff":
        raise ConfigError("the URL starts with a quotation mark or a byte order mark: remove it")
    parts = _URL.fullmatch(url.strip())
    if parts is None:
        raise ConfigError("the URL must be one line that starts with a scheme, such as redis://")
    if "@" in parts["path"] and parts["hosts"] and not _URL_SEPARATOR.search(url):
        raise ConfigError(STRAY_AT_SIGN)
    return parts.groupdict(default="")


def _parse_addresses(
    hosts: str, topology: TopologyType, default_host: str, default_port: str
) -> tuple[Address, ...]:
    if "," in hosts and topology == "standalone":
        raise ConfigError(
            "a URL with several hosts must start with redis+sentinel:// or redis+cluster://"
        )
    addresses = []
    for index, text in enumerate(hosts.split(",")):
        match = _HOST.fullmatch(text.strip())
        host = match and (match["v6"] or match["name"])
        if match is None or (not host and "," in hosts):
            raise ConfigError(
                "the URL's host must be NAME, NAME:PORT or [IPV6]:PORT"
                f" (the host at index {index} is invalid)"
            )
        port = int(match["port"] or default_port or (26379 if topology == "sentinel" else 6379))
        if not 0 < port < 65536:
            raise ConfigError(
                "the URL's port must be from 1 to 65535"
                f" (the port at index {index} is out of range)"
            )
        addresses.append(Address(host or default_host or "localhost", port))
    return tuple(addresses)


def _parse_database(*spellings: str) -> int:
    """Return the database number in `spellings`: the URL's path, `db` and `virtual_host`.

    Raises ConfigError if they differ, because other clients disagree on their precedence.
    """
    numbers = set(filter(None, spellings)) or {"0"}
    if len(numbers) > 1:
        raise ConfigError("the URL specifies two different databases")
    if not re.fullmatch(r"[0-9]{1,9}", number := numbers.pop()):
        raise ConfigError(
            "the URL's database must be a number of 1 to 9 digits, as in redis://localhost/0"
        )
    return int(number)
