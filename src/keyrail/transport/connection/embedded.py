"""The connection to the embedded engine, shared by the `memory://` streams of both runtimes.

A stream carries RESP, as a socket does. A single call has a fast path: the engine runs it on the
session of an idle connection and returns the reply directly, which leaves that connection
unchanged.
"""

from collections.abc import Callable
from typing import Any

from keyrail.errors import ConfigError, Outcome
from keyrail.protocol.reader import MalformedReply, ReplyReader
from keyrail.server.engine.engine import NOT_HANDLED
from keyrail.server.factory import load_handlers
from keyrail.server.frontends import embedded
from keyrail.server.protocol.replies import EncodedReply
from keyrail.transport.call import Call
from keyrail.transport.error_replies import classify_error
from keyrail.transport.error_value import (
    MALFORMED_REPLY,
    ErrorValue,
    TransportError,
    make_connection_error,
    make_reply_size_error,
    make_timeout_error,
)
from keyrail.transport.runtime import get_wait_seconds

_MAX_UNREAD_BYTES = 32 * 2**20


def load_engine() -> None:
    """Import the command handlers, which the first connection would otherwise wait for."""
    load_handlers()


class EngineConnection:
    def __init__(
        self,
        name: str,
        max_reply_bytes: int,
        on_output: Callable[[bytes], None],
        on_close: Callable[[], None],
    ) -> None:
        self._unread_bytes = 0  # pushed bytes that the stream has not read
        self._is_sending = False
        self._on_output = on_output
        self._on_close = on_close
        try:
            self._connection = embedded.connect_embedded(name, self._handle_output, on_close)
        except embedded.ForkedEngineError as error:
            raise TransportError(ErrorValue(ConfigError, Outcome.NOT_RUN, str(error))) from None
        self._connection.max_reply_bytes = max_reply_bytes
        self.close = self._connection.close

    def send(self, data: bytes, deadline: float) -> None:
        """Run the commands in `data`. If it raises TransportError, none of them has run."""
        self._is_sending = True
        try:
            self._connection.send(data, get_wait_seconds(deadline))
        except embedded.ForkedEngineError as error:
            raise TransportError(ErrorValue(ConfigError, Outcome.NOT_RUN, str(error))) from None
        except TimeoutError:
            raise TransportError(make_timeout_error("waiting for the embedded engine")) from None
        except ConnectionError:
            raise TransportError(make_connection_error(None, Outcome.NOT_RUN)) from None
        finally:
            self._is_sending = False

    def try_execute(self, call: Call[Any], timeout: float) -> bool:
        """Run `call` and set its `reply`, after waiting up to `timeout` seconds for the engine.

        Return False, with nothing run, if the engine stays busy or `call` needs `send`.
        """
        reply = self._connection.execute_in_process(call.packet, timeout)
        if reply is NOT_HANDLED:
            return False
        if type(reply) is EncodedReply:
            reply = _parse_reply(reply.data, call, self._connection.max_reply_bytes)
        call.reply = reply
        return True

    def mark_read(self, data: bytes) -> None:
        if self._unread_bytes:
            self._unread_bytes = max(0, self._unread_bytes - len(data))

    def _handle_output(self, data: bytes) -> None:
        if not self._is_sending:
            # Like Redis, disconnect a subscriber that does not read.
            if self._unread_bytes > _MAX_UNREAD_BYTES:
                self.close()
                self._on_close()
                return
            self._unread_bytes += len(data)
        self._on_output(data)


def _parse_reply(data: bytes, call: Call[Any], max_reply_bytes: int) -> Any:
    try:
        (reply,) = ReplyReader(
            max_reply_bytes, classify_error, make_reply_size_error(max_reply_bytes)
        ).feed(data, (call,))
    except (MalformedReply, ValueError):  # the engine had no memory to encode it
        return MALFORMED_REPLY
    return reply
