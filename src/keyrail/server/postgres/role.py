"""The base class of the owner and the standby: a server whose listening socket outlives it."""

import socket
import ssl

from keyrail.server.engine.engine import Engine
from keyrail.server.frontends.tcp_server import TcpServer, new_event_loop

_DRAIN_SECONDS = 0.05


class GatewayRole(TcpServer):
    def __init__(self, engine: Engine, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        super().__init__(engine, listener.dup(), new_event_loop(), tls)

    def stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self.loop.call_soon_threadsafe(self.step_down)

    def step_down(self) -> None:
        """Stop accepting connections, and stop the event loop after a short drain period.

        A request that is in flight during that period gets an error reply. Closing its connection
        immediately would leave its outcome unknown.
        """
        self.loop.remove_reader(self._listener.fileno())
        self.loop.call_later(_DRAIN_SECONDS if self.connections else 0, self.loop.stop)
