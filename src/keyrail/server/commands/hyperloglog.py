"""HyperLogLog commands. A HyperLogLog is a string: a 16-byte header, then the registers.

The header contains "HYLL", one byte for the encoding, three unused bytes, and the cached
cardinality as a 64-bit little-endian integer. The most significant bit of the cardinality is set
when the cached value is stale.
"""

import functools
from collections.abc import Sequence

from keyrail.server.algorithms.hyperloglog import dense, sketch, sparse
from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.replies import OK, Reply

_DENSE_PREFIX, _SPARSE_PREFIX = b"HYLL\0", b"HYLL\1"
_CARDINALITY_OFFSET, _HEADER_BYTES = 8, 16
_STALE_FLAG = 0x80
_EMPTY_VALUE = _SPARSE_PREFIX.ljust(_HEADER_BYTES, b"\0") + sparse.EMPTY_BODY
_MAX_SPARSE_BODY_BYTES = 3000 - _HEADER_BYTES
_MAX_INCREMENTAL_UPDATES = 24

_RegisterUpdates = list[tuple[int, int]]


@command("PFADD")
def pfadd(session: Session, key: bytes, *elements: bytes) -> Reply:
    db = session.db
    data = _get_hyperloglog(db, key)
    updates = list(map(sketch.hash_element, elements))
    if data is not None and data.startswith(_DENSE_PREFIX):
        return _update_dense(db, key, updates)
    old_data = bytes(data or _EMPTY_VALUE)
    new_data = _update_sparse_runs(old_data, updates)
    if new_data is None:
        new_data = _update_decoded_registers(old_data, updates)
    if data is not None and new_data is old_data:
        return 0
    db.put(key, _invalidate_cardinality(new_data), "pfadd", keep_ttl=True)
    return 1


def _update_dense(db: Database, key: bytes, updates: _RegisterUpdates) -> bool:
    buffer, has_changed = db.get_string_buffer(key), False
    for index, rank in updates:
        if patch := dense.build_patch(buffer.data, _HEADER_BYTES, index, rank):
            buffer.write(*patch)
            has_changed = True
    if has_changed:
        buffer.write(0, _invalidate_cardinality(bytes(buffer.data[:_HEADER_BYTES])))
        db.mark_modified(key, buffer, "pfadd")
    return has_changed


def _update_sparse_runs(old_data: bytes, updates: _RegisterUpdates) -> bytes | None:
    """Apply `updates` to the sparse HyperLogLog `old_data` by editing its run-length opcodes.

    Returns None if there are too many updates, or if the result needs the dense encoding.
    """
    if len(updates) > _MAX_INCREMENTAL_UPDATES:
        return None
    body = old_body = old_data[_HEADER_BYTES:]
    for index, rank in updates:
        if rank > sparse.MAX_RANK:
            return None
        body = sparse.increase_register(body, index, rank) or body
    if body is old_body:
        return old_data
    return old_data[:_HEADER_BYTES] + body if len(body) <= _MAX_SPARSE_BODY_BYTES else None


def _update_decoded_registers(old_data: bytes, updates: _RegisterUpdates) -> bytes:
    old_registers = _decode_registers(old_data)
    registers = bytearray(old_registers)
    for index, rank in updates:
        if rank > registers[index]:
            registers[index] = rank
    if registers == old_registers:
        return old_data
    return _encode_registers(old_data, bytes(registers), allow_sparse=True)


@command("PFCOUNT")
def pfcount(session: Session, key: bytes, *other_keys: bytes) -> Reply:
    db = session.db
    if other_keys:
        return sketch.estimate_cardinality(
            sketch.build_histogram(_merge_registers(_get_hyperloglogs(db, (key, *other_keys))))
        )
    data = _get_hyperloglog(db, key) or _EMPTY_VALUE
    if not data[_HEADER_BYTES - 1] & _STALE_FLAG:
        return int.from_bytes(data[_CARDINALITY_OFFSET:_HEADER_BYTES], "little")
    count = sketch.estimate_cardinality(_build_histogram(data))
    buffer = db.get_string_buffer(key)
    buffer.write(_CARDINALITY_OFFSET, count.to_bytes(_HEADER_BYTES - _CARDINALITY_OFFSET, "little"))
    db.mark_modified(key, buffer, "")
    return count


@command("PFMERGE")
def pfmerge(session: Session, *keys: bytes) -> Reply:
    sources = _get_hyperloglogs(session.db, keys)
    all_sparse = all(data.startswith(_SPARSE_PREFIX) for data in sources)
    merged_data = _encode_registers(bytes(sources[0]), _merge_registers(sources), all_sparse)
    session.db.put(keys[0], _invalidate_cardinality(merged_data), "pfadd", keep_ttl=True)
    return OK


def _get_hyperloglog(db: Database, key: bytes) -> bytes | bytearray | None:
    data = db.get_string_view(key)
    if data is None or (
        data.startswith(_DENSE_PREFIX) and len(data) == _HEADER_BYTES + dense.BODY_BYTES
    ):
        return data
    if data.startswith(_SPARSE_PREFIX) and len(data) >= _HEADER_BYTES:
        return data
    raise CommandError("WRONGTYPE Key is not a valid HyperLogLog string value.")


def _get_hyperloglogs(db: Database, keys: Sequence[bytes]) -> list[bytes | bytearray]:
    return [_get_hyperloglog(db, key) or _EMPTY_VALUE for key in dict.fromkeys(keys)]


def _decode_registers(data: bytes | bytearray) -> bytes:
    body = bytes(data[_HEADER_BYTES:])
    return (
        dense.decode_registers(body)
        if data.startswith(_DENSE_PREFIX)
        else sparse.decode_registers(body)
    )


def _build_histogram(data: bytes | bytearray) -> list[int]:
    if data.startswith(_SPARSE_PREFIX):
        return sparse.build_histogram(bytes(data[_HEADER_BYTES:]))
    return sketch.build_histogram(_decode_registers(data))


def _merge_registers(sources: list[bytes | bytearray]) -> bytes:
    return functools.reduce(sketch.merge_registers, map(_decode_registers, sources))


def _encode_registers(old_data: bytes, registers: bytes, allow_sparse: bool) -> bytes:
    """Return a HyperLogLog string with `registers` and the cached cardinality of `old_data`.

    The encoding is sparse if `allow_sparse` is true and `registers` fit, and dense otherwise.
    """
    header_suffix = old_data[len(_SPARSE_PREFIX) : _HEADER_BYTES]
    if allow_sparse and (body := sparse.encode_registers(registers, _MAX_SPARSE_BODY_BYTES)):
        return _SPARSE_PREFIX + header_suffix + body
    return _DENSE_PREFIX + header_suffix + dense.encode_registers(registers)


def _invalidate_cardinality(data: bytes) -> bytes:
    return (
        data[: _HEADER_BYTES - 1]
        + (data[_HEADER_BYTES - 1] | _STALE_FLAG).to_bytes()
        + data[_HEADER_BYTES:]
    )
