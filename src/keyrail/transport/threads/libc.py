"""Two non-blocking system calls, made without releasing the GIL.

The socket module releases the GIL around every call. Reacquiring it costs two context switches
among busy threads, and 5 ms next to a CPU-bound thread. With these functions a call releases the
GIL only once, to wait for its reply.
"""

import ctypes
import select
import struct
from collections.abc import Callable
from functools import partial

_libc = ctypes.PyDLL(None)

send: Callable[[int, bytes, int, int], int] = ctypes.PYFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int
)(("send", _libc))
"""Takes (descriptor, data, size, flags), and returns the number of bytes sent or -1."""

_poll = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_int)(
    ("poll", _libc)
)


def create_readable_check(descriptor: int) -> Callable[[], int]:
    """Return a function whose result is true if `descriptor` has data, is closed or is invalid."""
    request = ctypes.create_string_buffer(struct.pack("ihh", descriptor, select.POLLIN, 0))
    return partial(_poll, request, 1, 0)
