"""Buffers for output that sockets have not accepted yet.

A message to many subscribers is written to all of them in the same flush. Their buffers share one
copy of it, which the pool counts once.
"""

from collections import deque

_MIN_SHARED_BYTES = 256  # a smaller write costs less as a copy than as a chunk of its own
_MAX_PRIVATE_BYTES = 64 << 10
_FINGERPRINT_BYTES = 1024
_BYTES_PER_CHUNK = 112
_BYTES_PER_REFERENCE = 8


class OutputChunk:
    """`bytes` that buffers can share, or a `bytearray` in which one buffer merges small writes."""

    __slots__ = ("data", "reference_count")

    def __init__(self, data: bytes | bytearray) -> None:
        self.data = data
        self.reference_count = 0


class OutputPool:
    def __init__(self) -> None:
        self.size = 0
        """The bytes of memory that all buffers use."""
        self._recent_chunks: dict[int, OutputChunk] = {}

    def intern_chunk(self, data: bytes) -> OutputChunk:
        """Return a chunk that holds `data`, reusing one created since the last `end_flush`."""
        fingerprint = hash((len(data), data[:_FINGERPRINT_BYTES], data[-_FINGERPRINT_BYTES:]))
        chunk = self._recent_chunks.get(fingerprint)
        if chunk is None or chunk.data != data:
            chunk = self._recent_chunks[fingerprint] = OutputChunk(data)
        return chunk

    def end_flush(self) -> None:
        self._recent_chunks.clear()

    def retain_chunk(self, chunk: OutputChunk) -> None:
        self.size += _BYTES_PER_REFERENCE + (
            0 if chunk.reference_count else _BYTES_PER_CHUNK + len(chunk.data)
        )
        chunk.reference_count += 1

    def release_chunk(self, chunk: OutputChunk) -> None:
        chunk.reference_count -= 1
        self.size -= _BYTES_PER_REFERENCE + (
            0 if chunk.reference_count else _BYTES_PER_CHUNK + len(chunk.data)
        )


class OutputBuffer:
    """One connection's unsent output, in order."""

    __slots__ = ("_offset", "_pool", "chunks", "size")

    def __init__(self, pool: OutputPool) -> None:
        self.chunks: deque[OutputChunk] = deque()
        self.size = 0
        """The total length of the chunks, including any part of the first that has been sent."""
        self._offset = 0  # of the first unsent byte in the first chunk
        self._pool = pool

    def append(self, data: bytes) -> None:
        self.size += len(data)
        if len(data) >= _MIN_SHARED_BYTES:
            chunk = self._pool.intern_chunk(data)
        else:
            last_data = self.chunks[-1].data if self.chunks else None
            if isinstance(last_data, bytearray) and len(last_data) < _MAX_PRIVATE_BYTES:
                last_data += data
                self._pool.size += len(data)
                return
            chunk = OutputChunk(bytearray(data))
        self.chunks.append(chunk)
        self._pool.retain_chunk(chunk)

    def peek(self, max_size: int) -> bytes | memoryview:
        """Return up to `max_size` bytes from the front, without copying a large chunk."""
        views, offset = [], self._offset
        for chunk in self.chunks:
            views.append(view := memoryview(chunk.data)[offset : offset + max_size])
            offset, max_size = 0, max_size - len(view)
            if not max_size:
                break
        return views[0] if len(views) == 1 and not max_size else b"".join(views)

    def consume(self, size: int) -> None:
        """Remove `size` bytes from the front."""
        self._offset += size
        while self.chunks and self._offset >= len(self.chunks[0].data):
            chunk = self.chunks.popleft()
            self._offset -= len(chunk.data)
            self.size -= len(chunk.data)
            self._pool.release_chunk(chunk)
