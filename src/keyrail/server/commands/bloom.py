"""Bloom filter commands (BF.*), compatible with RedisBloom."""

import struct
from collections.abc import Sequence

from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    require_double,
    require_int64,
    require_keyword,
)
from keyrail.server.protocol.errors import CommandError, make_arity_error
from keyrail.server.protocol.replies import OK, Reply, to_boolean_reply
from keyrail.server.values.bloom import BloomFilter, SubFilter

_DEFAULT_ERROR_RATE, _DEFAULT_CAPACITY, _DEFAULT_EXPANSION = 0.01, 100, 2
_MAX_EXPANSION = (1 << 32) - 1
_MAX_DUMP_CHUNK_BYTES = 16 << 20
_NOT_FOUND = "ERR not found"
_BAD_DATA = "ERR received bad data"
_INFO_LABELS = {
    b"CAPACITY": "Capacity",
    b"SIZE": "Size",
    b"FILTERS": "Number of filters",
    b"ITEMS": "Number of items inserted",
    b"EXPANSION": "Expansion rate",
}


def _create_filter(
    session: Session,
    key: bytes,
    error_rate: float = _DEFAULT_ERROR_RATE,
    capacity: int = _DEFAULT_CAPACITY,
    expansion: int = _DEFAULT_EXPANSION,
    scaling: bool = True,
) -> BloomFilter:
    bloom_filter = BloomFilter(expansion, scaling)
    bloom_filter.add_sub_filter(capacity, error_rate)
    session.db.mark_modified(key, bloom_filter, "")
    return bloom_filter


def _require_filter(session: Session, key: bytes) -> BloomFilter:
    bloom_filter = session.db.get(key, BloomFilter)
    if bloom_filter is None:
        raise CommandError(_NOT_FOUND)
    return bloom_filter


@command("BF.RESERVE")
def bf_reserve(
    session: Session,
    key: bytes,
    error_rate_argument: bytes,
    capacity_argument: bytes,
    *arguments: bytes,
) -> Reply:
    if len(arguments) > 3:
        raise make_arity_error("bf.reserve")
    error_rate = require_double(error_rate_argument, "ERR bad error rate")
    if not 0 < error_rate < 1:
        raise CommandError("ERR (0 < error rate range < 1) ")
    capacity = require_int64(capacity_argument, "ERR bad capacity")
    if capacity <= 0:
        raise CommandError("ERR (capacity should be larger than 0)")
    expansion, scaling = None, True
    options = OptionReader(arguments)
    for option in options:
        if require_keyword(option, b"NONSCALING", b"EXPANSION") == b"NONSCALING":
            scaling = False
        else:
            expansion = require_int64(options.read_value("ERR no expansion"), "ERR bad expansion")
    if expansion is not None and not scaling:
        raise CommandError("Nonscaling filters cannot expand")
    if expansion is not None and not 1 <= expansion <= _MAX_EXPANSION:
        raise CommandError("ERR expansion should be greater or equal to 1")
    if session.db.get(key, BloomFilter) is not None:
        raise CommandError("ERR item exists")
    _create_filter(session, key, error_rate, capacity, expansion or _DEFAULT_EXPANSION, scaling)
    return OK


@command("BF.ADD")
def bf_add(session: Session, key: bytes, item: bytes) -> Reply:
    bloom_filter = session.db.get(key, BloomFilter) or _create_filter(session, key)
    if is_added := bloom_filter.add(item):
        session.db.mark_modified(key, bloom_filter, "")
    return to_boolean_reply(is_added)


@command("BF.MADD")
def bf_madd(session: Session, key: bytes, *items: bytes) -> Reply:
    return _add_items(
        session, key, session.db.get(key, BloomFilter) or _create_filter(session, key), items
    )


@command("BF.INSERT")
def bf_insert(session: Session, key: bytes, *arguments: bytes) -> Reply:
    error_rate, capacity, expansion = _DEFAULT_ERROR_RATE, _DEFAULT_CAPACITY, _DEFAULT_EXPANSION
    flags = set()
    options, arity_error = OptionReader(arguments), make_arity_error("bf.insert").message
    for option in options:
        if option == b"ITEMS":
            break
        if option == b"ERROR":
            error_rate = require_double(options.read_value(arity_error), "Bad error rate")
        elif option == b"CAPACITY":
            capacity = require_int64(options.read_value(arity_error), "Bad capacity")
        elif option == b"EXPANSION":
            expansion = require_int64(options.read_value(arity_error), "Bad expansion")
        else:
            flags.add(
                require_keyword(
                    option, b"NOCREATE", b"NONSCALING", error="Unknown argument received"
                )
            )
    if not options.remaining_count:
        raise CommandError(arity_error)
    if not (0 < error_rate < 1 and capacity > 0 and 1 <= expansion <= _MAX_EXPANSION):
        raise CommandError("Bad argument received")
    bloom_filter = (
        _require_filter(session, key) if b"NOCREATE" in flags else session.db.get(key, BloomFilter)
    )
    if bloom_filter is None:
        bloom_filter = _create_filter(
            session, key, error_rate, capacity, expansion, b"NONSCALING" not in flags
        )
    return _add_items(session, key, bloom_filter, options.read_remaining())


def _add_items(
    session: Session, key: bytes, bloom_filter: BloomFilter, items: Sequence[bytes]
) -> Reply:
    """Add `items` to `bloom_filter`, and return one reply per item.

    Stops at the first item that cannot be added. Its error is the last reply.
    """
    results: list[Reply] = []
    try:
        for item in items:
            results.append(to_boolean_reply(bloom_filter.add(item)))
    except CommandError as error:
        results.append(error)
    finally:
        if to_boolean_reply(True) in results:
            session.db.mark_modified(key, bloom_filter, "")
    return results


@command("BF.EXISTS")
def bf_exists(session: Session, key: bytes, item: bytes) -> Reply:
    bloom_filter = session.db.lookup(key)
    return to_boolean_reply(isinstance(bloom_filter, BloomFilter) and item in bloom_filter)


@command("BF.MEXISTS")
def bf_mexists(session: Session, key: bytes, *items: bytes) -> Reply:
    bloom_filter = session.db.lookup(key)
    return [
        to_boolean_reply(isinstance(bloom_filter, BloomFilter) and item in bloom_filter)
        for item in items
    ]


@command("BF.CARD")
def bf_card(session: Session, key: bytes) -> Reply:
    bloom_filter = session.db.get(key, BloomFilter)
    return 0 if bloom_filter is None else bloom_filter.count_items()


@command("BF.INFO")
def bf_info(session: Session, key: bytes, field: bytes | None = None) -> Reply:
    bloom_filter = _require_filter(session, key)
    sub_filter_count = len(bloom_filter.sub_filters)
    capacity = sum(sub_filter.capacity for sub_filter in bloom_filter.sub_filters)
    size = 32 + 64 * sub_filter_count + len(bloom_filter.data)  # as RedisBloom reports it
    values = (
        capacity,
        size,
        sub_filter_count,
        bloom_filter.count_items(),
        bloom_filter.expansion if bloom_filter.scaling else None,
    )
    info = dict(zip(_INFO_LABELS.values(), values, strict=True))
    if field is None:
        return info
    label = _INFO_LABELS[require_keyword(field, *_INFO_LABELS, error="Invalid information value")]
    return {label: info[label]} if session.resp3 else [info[label]]


@command("BF.DEBUG")
def bf_debug(session: Session, key: bytes) -> Reply:
    bloom_filter = _require_filter(session, key)
    lines = [f"size:{bloom_filter.count_items()}"]
    lines += [
        f"bytes:{sub_filter.length} bits:{sub_filter.length * 8} hashes:{sub_filter.hash_count} "
        f"hashwidth:64 capacity:{sub_filter.capacity} size:{sub_filter.item_count} "
        f"ratio:{sub_filter.error_rate:g}"
        for sub_filter in bloom_filter.sub_filters
    ]
    return [line.encode() for line in lines]


@command("BF.SCANDUMP")
def bf_scandump(session: Session, key: bytes, cursor: bytes) -> Reply:
    """Return the header for cursor 0, or else the next chunk of the bit array.

    A nonzero `cursor` is the number of bytes already dumped, plus one.
    """
    bloom_filter = _require_filter(session, key)
    start = require_int64(cursor, "Second argument must be numeric") - 1
    if start == -1:
        return [1, bloom_filter.encode_header()]
    sub_filter = _find_sub_filter(bloom_filter, start)
    if sub_filter is None:
        return [0, b""]
    end = min(start + _MAX_DUMP_CHUNK_BYTES, sub_filter.start + sub_filter.length)
    return [end + 1, bytes(bloom_filter.data[start:end])]


@command("BF.LOADCHUNK")
def bf_loadchunk(session: Session, key: bytes, cursor: bytes, data: bytes) -> Reply:
    end = require_int64(cursor, "ERR Second argument must be numeric") - 1
    if end == 0 and session.db.lookup(key) is None:
        try:
            bloom_filter = BloomFilter.from_elements(data, ())
        except (ValueError, struct.error):
            raise CommandError(_BAD_DATA) from None
    else:
        bloom_filter, start = _require_filter(session, key), end - len(data)
        if start < -1 or end < 0:
            raise CommandError(_BAD_DATA)
        sub_filter = _find_sub_filter(bloom_filter, start)
        if sub_filter is None:
            raise CommandError("ERR invalid offset - no link found")
        if end > sub_filter.start + sub_filter.length:
            raise CommandError("ERR invalid chunk - Too big for current filter")
        bloom_filter.write(start, data)
    session.db.mark_modified(key, bloom_filter, "")
    return OK


def _find_sub_filter(bloom_filter: BloomFilter, offset: int) -> SubFilter | None:
    for sub_filter in bloom_filter.sub_filters:
        if 0 <= offset - sub_filter.start < sub_filter.length:
            return sub_filter
    return None
