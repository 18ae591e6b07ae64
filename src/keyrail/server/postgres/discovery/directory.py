"""This gateway's view of the gateways that share its schema."""

import ipaddress
import re
import socket
import time
from typing import NamedTuple

import msgspec

from keyrail.server.postgres.config import StoreConfigError
from keyrail.server.postgres.connection import PostgresConnection
from keyrail.server.postgres.lease import TAKEOVER_TIMEOUT_SECONDS


class GatewayRecord(msgspec.Struct, frozen=True):
    host: str
    port: int
    epoch: int = 0
    """The gateway's latest epoch as the owner, or 0 if it has had none."""
    is_running: bool = True
    is_owner: bool = False

    @property
    def address(self) -> tuple[str, int]:
        return self.host, self.port


class GatewayView(NamedTuple):
    own_record: GatewayRecord
    last_owner: GatewayRecord
    """The gateway with the highest epoch, or this one if none is known to have been the owner."""
    peers: list[GatewayRecord]
    """The other running gateways."""
    read_at: float

    @property
    def has_owner(self) -> bool:
        """Whether `last_owner` held the lease when this view was read, and that was recently."""
        age_seconds = time.monotonic() - self.read_at
        return self.last_owner.is_owner and age_seconds < TAKEOVER_TIMEOUT_SECONDS


_decode_records = msgspec.json.Decoder(list[GatewayRecord]).decode


class GatewayDirectory:
    """`refresh` replaces `view` as a whole, so other threads can read it without a lock."""

    def __init__(
        self,
        listen_address: tuple[str, int],
        announced_address: str | None,
        service_name: str,
    ) -> None:
        """`announced_address` is HOST[:PORT]. Raise StoreConfigError if an argument is invalid."""
        if not re.fullmatch(r"[\w.-]{1,128}", service_name, re.ASCII):
            raise StoreConfigError(
                "--service-name must have 1 to 128 letters, digits, dots, hyphens and underscores, "
                f"not {service_name!r}"
            )
        self.service_name = service_name
        host, port = listen_address
        self._host: str | None = None if ipaddress.ip_address(host).is_unspecified else host
        self._listens_on_ipv6 = ":" in host
        if announced_address is not None:
            self._host, port = parse_announced_address(announced_address, port)
        own_record = GatewayRecord(self._host or socket.gethostname(), port)
        self.view = GatewayView(own_record, own_record, [], 0.0)

    def refresh(self, connection: PostgresConnection, owned_epoch: int = 0) -> None:
        """Register this gateway and update `view`. Raise StoreUnavailableError.

        `owned_epoch` is 0 unless this gateway is the owner.
        """
        # While an earlier release is the owner, the schema has no table of gateways.
        if not (owned_epoch or connection.execute("select to_regclass('{schema}.gateways')")):
            return
        self._host = self._host or self._detect_host(connection)
        own_record = GatewayRecord(self._host, self.view.own_record.port)
        parameters = [self._host.encode(), own_record.port.to_bytes(4), owned_epoch.to_bytes(8)]
        [(records_json,)] = connection.query(
            "select {schema}.register_gateway($1, $2, $3)", parameters
        )
        records = _decode_records(records_json)
        owners = [record for record in records if record.epoch]
        self.view = GatewayView(
            own_record,
            max(owners, key=lambda record: record.epoch, default=own_record),
            [peer for peer in records if peer.is_running and peer.address != own_record.address],
            time.monotonic(),
        )

    def mark_owner_down(self) -> None:
        """Report no owner until the next `refresh`."""
        self.view = self.view._replace(read_at=-TAKEOVER_TIMEOUT_SECONDS)

    def _detect_host(self, connection: PostgresConnection) -> str:
        """Return the address of the interface that reaches PostgreSQL, or else the host name."""
        host = connection.get_local_host()
        if host is None or ipaddress.ip_address(host).is_loopback:
            return socket.gethostname()
        return host if (":" in host) == self._listens_on_ipv6 else socket.gethostname()


def parse_announced_address(text: str, default_port: int) -> tuple[str, int]:
    """Parse HOST[:PORT], where an IPv6 address is in brackets. Raise StoreConfigError."""
    match = re.fullmatch(
        r"(?:([\w.-]{1,253})|\[([0-9a-fA-F:.]{2,45})\])(?::([0-9]{1,5}))?", text.strip(), re.ASCII
    )
    if match:
        host, port = match[1] or match[2], int(match[3] or default_port)
        if 0 < port < 1 << 16 and host not in ("0.0.0.0", "::"):
            return host, port
    raise StoreConfigError(
        "--announce must be the HOST or HOST:PORT that clients connect to, such as "
        "gateway-1.internal, 10.0.0.5:6380 or [fd00::5]:6379"
    )
