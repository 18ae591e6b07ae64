"""The connection pool for threads, with a fast path for a single call."""

from time import monotonic
from typing import Any

from keyrail.protocol.reader import MalformedReply
from keyrail.transport.call import Call
from keyrail.transport.connection.pool import Checkout, Pool
from keyrail.transport.error_value import TransportError
from keyrail.transport.runtime import run_sync

# A connection that has been idle for this long is checked for closure before use. For writes this
# is less than a round trip. A read that finds its connection closed is simply retried.
_WRITE_IDLE_CHECK_SECONDS = 50e-6
_READ_IDLE_CHECK_SECONDS = 0.1
_CONTENTION_TTL_SECONDS = 0.05  # busy threads are often all between calls


class ThreadPool(Pool):
    """A `Pool` with a fast path, because GIL contention multiplies per-call overhead."""

    _contended_until = 0.0

    def try_exchange(self, call: Call[Any], deadline: float) -> bool:
        """Send `call` without coroutines. Return False, with nothing sent, if no connection is
        idle.
        """
        checkout, checkouts = Checkout(), self._checkouts
        try:
            checkouts[checkout] = None
            now, caller_count = monotonic(), len(checkouts)
            if caller_count > self._size or self._closed:
                return False
            idle_limit = (
                _READ_IDLE_CHECK_SECONDS if call.spec.is_retryable else _WRITE_IDLE_CHECK_SECONDS
            )
            connection = checkout.connection = self._pop_idle_connection(now - idle_limit)
            if connection is None:
                return False
            if caller_count > 1:
                self._contended_until = now + _CONTENTION_TTL_SECONDS
            stream: Any = connection.stream
            stream.is_sole_caller = now > self._contended_until
            connection.is_reusable = False
            try:
                stream.write(call.packet, deadline)
                replies = connection.reader.feed(stream.read_sync(deadline), (call,))
            except (TransportError, MalformedReply) as cause:
                connection.close_and_fail_calls((call,), cause)
            else:
                if len(replies) == 1 and not connection.reader.is_mid_reply:
                    call.reply, connection.is_reusable = replies[0], True
                    return True
                run_sync(connection.read_replies((call,), replies, deadline))
            if not connection.is_reusable:
                self._handle_lost_connection((call,))
            return True
        finally:
            try:
                self.release(checkout)
            except BaseException:  # a signal handler may have raised before the release
                self.release(checkout)
                raise
