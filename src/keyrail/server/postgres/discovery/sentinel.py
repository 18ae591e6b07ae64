"""The SENTINEL subcommands that clients use for discovery, and the +switch-master event."""

import hashlib
from collections.abc import Callable
from weakref import WeakSet

from keyrail.catalog import CommandSpec
from keyrail.server.engine.engine import Engine
from keyrail.server.engine.registry import CommandEntry
from keyrail.server.engine.session import Session
from keyrail.server.postgres.discovery.directory import GatewayDirectory, GatewayRecord
from keyrail.server.postgres.lease import TAKEOVER_TIMEOUT_SECONDS
from keyrail.server.protocol.errors import CommandError, format_argument, make_arity_error
from keyrail.server.protocol.replies import NULL_ARRAY, Reply

# Not in the catalog, which lists the commands of a data node.
_SENTINEL = CommandSpec("sentinel", "SENTINEL -2 - read R3 none 2.8 noscript loading stale")
SWITCH_CHANNEL = b"+switch-master"


class SentinelResponder:
    def __init__(self, engine: Engine, directory: GatewayDirectory) -> None:
        """Add the SENTINEL command to `engine`."""
        self.sessions = WeakSet[Session]()
        """The sessions that have sent SENTINEL."""
        self._engine = engine
        self._directory = directory
        self._announced_owner = directory.view.last_owner
        self._subcommands: dict[str, tuple[int, Callable[..., Reply]]] = {
            "ckquorum": (1, self._check_quorum),
            "get-master-addr-by-name": (1, self._get_owner_address),
            "help": (0, self._list_subcommands),
            "master": (1, self._describe_owner),
            "masters": (0, lambda: [self._describe_owner(directory.service_name.encode())]),
            "myid": (0, lambda: _compute_id(directory.view.own_record)),
            "replicas": (1, self._list_replicas),
            "sentinels": (1, self._list_peers),
            "slaves": (1, self._list_replicas),
        }

        def run_sentinel(session: Session, subcommand: bytes, *arguments: bytes) -> Reply:
            self.sessions.add(session)
            return self._run_subcommand(format_argument(subcommand).lower(), arguments)

        engine.commands.add_unlisted_entry(CommandEntry(_SENTINEL, run_sentinel))

    def publish_owner_change(self) -> None:
        """Publish +switch-master if the owner's address has changed since the last call."""
        previous_owner, owner = self._announced_owner, self._directory.view.last_owner
        self._announced_owner = owner
        if owner.is_owner and owner.address != previous_owner.address:
            words = (self._directory.service_name, *previous_owner.address, *owner.address)
            self._engine.broker.publish(SWITCH_CHANNEL, " ".join(map(str, words)).encode())

    def _run_subcommand(self, name: str, arguments: tuple[bytes, ...]) -> Reply:
        standard_name = name.replace("primaries", "masters").replace("primary", "master")  # Valkey
        if standard_name not in self._subcommands:
            raise CommandError(f"ERR unknown subcommand '{name}'. Try SENTINEL HELP.")
        argument_count, handler = self._subcommands[standard_name]
        if len(arguments) != argument_count:
            raise make_arity_error(f"sentinel|{name}")
        return handler(*arguments)

    def _list_subcommands(self) -> Reply:
        return [
            "SENTINEL <subcommand> [<service-name>]. A keyrail gateway supports:",
            *map(str.upper, self._subcommands),
        ]

    def _require_service(self, name: bytes) -> None:
        if name != self._directory.service_name.encode():
            raise CommandError("ERR No such master with that name")

    def _get_owner_address(self, service_name: bytes) -> Reply:
        if service_name != self._directory.service_name.encode():
            return NULL_ARRAY
        owner = self._directory.view.last_owner
        return [owner.host.encode(), b"%d" % owner.port]

    def _describe_owner(self, service_name: bytes) -> Reply:
        self._require_service(service_name)
        view = self._directory.view
        flags = b"master" if view.has_owner else b"s_down,o_down,master,disconnected"
        return _describe_gateway(view.last_owner, service_name, flags) | {
            b"role-reported": b"master",
            b"config-epoch": b"%d" % view.last_owner.epoch,
            b"num-slaves": b"0",
            b"num-other-sentinels": b"%d" % len(view.peers),
            b"quorum": b"1",
        }

    def _list_replicas(self, service_name: bytes) -> Reply:
        """Return no replicas: a standby has no data, so clients must read from the owner."""
        self._require_service(service_name)
        return []

    def _list_peers(self, service_name: bytes) -> Reply:
        self._require_service(service_name)
        peers = self._directory.view.peers
        return [_describe_gateway(peer, _compute_id(peer), b"sentinel") for peer in peers]

    def _check_quorum(self, service_name: bytes) -> Reply:
        self._require_service(service_name)
        if not (peer_count := len(self._directory.view.peers)):
            raise CommandError("NOQUORUM 1 usable Sentinels. No other gateway can take over")
        return f"OK {peer_count + 1} usable Sentinels. Another gateway can take over"


def _compute_id(gateway: GatewayRecord) -> bytes:
    """Return an ID that, like a sentinel's, is the same after a restart."""
    return hashlib.sha256(f"{gateway.host}:{gateway.port}".encode()).hexdigest()[:40].encode()


def _describe_gateway(gateway: GatewayRecord, name: bytes, flags: bytes) -> dict[bytes, bytes]:
    return {
        b"name": name,
        b"ip": gateway.host.encode(),
        b"port": b"%d" % gateway.port,
        b"runid": _compute_id(gateway),
        b"flags": flags,
        b"down-after-milliseconds": b"%d" % (TAKEOVER_TIMEOUT_SECONDS * 1000),
    }
