"""A server, or a Sentinel or Cluster deployment, as the source or the target of a copy.

The transport routes, retries and confirms the calls. They bypass the guard, which refuses RESTORE.

The size of a value is unknown until it is dumped, and a server buffers all replies to a pipeline.
Batches therefore start small, and the sizes seen in one set the key count of the next. As a hard
limit, a batch is read on a connection that discards each reply over its share of 128 MiB, and those
values are then fetched one at a time.
"""

import dataclasses
import functools
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.client import (
    Call,
    ClientCore,
    ClientOptions,
    ErrorValue,
    Node,
    Policy,
    build_internal_call,
    create_core,
    get_raw_reply,
    restore_core,
    run_sync,
    scan_keyspace,
)
from keyrail.errors import ReplyTooLarge, ServerError, UnsupportedError
from keyrail.protocol.info import parse_assignments, parse_info_fields
from keyrail.server.rdb import payloads
from keyrail.server.rdb.constants import STREAM_4
from keyrail.server.rdb.containers import AMBIGUOUS_STRING_SIZES
from keyrail.transfer.compatibility import WRITABLE_VERSIONS, PayloadConverter
from keyrail.transfer.endpoint import (
    MAX_BATCH_BYTES,
    MAX_BATCH_KEYS,
    DumpBatch,
    Inventory,
    KeyDump,
    KeyFailure,
    ModuleSample,
    RestoreResult,
    TransferError,
)

_MAX_PAYLOAD_BYTES = 4 << 30
_REPLY_LIMIT_BY_MAX_KEYS = {1: _MAX_PAYLOAD_BYTES, 32: 4 << 20, MAX_BATCH_KEYS: 128 << 10}
_SCAN_COUNT = MAX_BATCH_KEYS - 24  # a page can have a few more keys than requested
_DEFAULT_MAX_ARGUMENT_BYTES = 512 << 20  # a server closes the connection after a larger one
_CONNECT_TIMEOUT_SECONDS = 5.0
_RELATIVE_TTL_TOLERANCE_MS = 1000
_EMPTY_STRING = b"\x00\x00"  # a type byte and a length
_RESTORE = COMMAND_SPECS["RESTORE"]
_RESTORE_TEMPLATE = (
    b"*%d\r\n$7\r\nRESTORE\r\n$%%d\r\n%%b\r\n$%%d\r\n%%b\r\n$%%d\r\n%%b\r\n$6\r\nABSTTL\r\n%b"
)


class ServerEndpoint:
    """An `Endpoint` for `url`. Raises ConfigError if that is invalid."""

    def __init__(self, url: str, timeout: float) -> None:
        options = ClientOptions(timeout=timeout, read_from="primary")
        self._settings = create_core(url, options, asynchronous=False).router.settings
        target = self._settings.target
        self.db_index = target.db if target.has_explicit_db else None
        self.expiry_tolerance_ms = 0
        self._cores: dict[tuple[int, int], ClientCore] = {}
        self._converter = PayloadConverter(
            self._accepts_version, self._pads_back_lengths, self._stores_deduplication
        )
        self._probe_key = f"keyrail:copy:{secrets.token_hex(16)}"
        self._batch_key_count = 1
        self._replace = False
        self._initial_eviction_count = 0
        self._initial_run_ids: set[str] = set()

    # Reading

    def read_inventory(self) -> Inventory:
        key_counts, uncopyable_data = Counter[int](), set()
        for fields in self._query_info():
            for name, value in fields.items():
                if name.startswith("db") and name[2:].isdigit():
                    key_counts[int(name[2:])] += int(parse_assignments(value, ",")["keys"])
            if fields.get("search_number_of_indexes", "0") != "0":
                uncopyable_data.add("search indexes cannot be copied: create them on the target")
        return Inventory(dict(+key_counts), uncopyable_data=sorted(uncopyable_data))

    def scan_dumps(self, db_indexes: Iterable[int]) -> Iterator[DumpBatch]:
        for db_index in db_indexes:
            core, cursor = self._get_core(db_index), 0
            while True:
                cursor, names = run_sync(scan_keyspace(core, cursor, None, _SCAN_COUNT, None))
                keys = [name.encode("utf-8", "surrogateescape") for name in names]
                yield from self.fetch_dumps(db_index, keys)
                if not cursor:
                    break

    def fetch_dumps(self, db_index: int, keys: Sequence[bytes]) -> Iterator[DumpBatch]:
        start = 0
        while batch_keys := keys[start : start + self._batch_key_count]:
            start += len(batch_keys)
            total_bytes = 1
            for batch in self._dump_keys(db_index, batch_keys):
                total_bytes += sum([len(payload) for _, payload, _ in batch.dumps])
                yield batch
            fitting_count = MAX_BATCH_BYTES * len(batch_keys) // total_bytes or 1
            self._batch_key_count = min(fitting_count, 2 * self._batch_key_count, MAX_BATCH_KEYS)

    def _dump_keys(self, db_index: int, keys: Sequence[bytes]) -> Iterator[DumpBatch]:
        """Yield the small values of `keys` in one batch, and then each large one in its own."""
        max_bytes = max(
            limit for max_keys, limit in _REPLY_LIMIT_BY_MAX_KEYS.items() if len(keys) <= max_keys
        )
        dump_calls = _build_key_calls("DUMP", keys)
        expiry_calls = _build_key_calls(self._expiry_command, keys)
        time_calls = [build_internal_call("TIME")] if self._expiry_command == "PTTL" else []
        router = self._get_core(db_index, max_bytes).router
        run_sync(router.send_calls([*dump_calls, *time_calls, *expiry_calls]))
        base_time = sum(_parse_time_ms(call.result()) for call in time_calls)
        dumps, failures, large_keys = [], [], []
        for key, dump_call, expiry_call in zip(keys, dump_calls, expiry_calls, strict=True):
            payload, expiry = dump_call.reply, expiry_call.reply
            if type(payload) is bytes and type(expiry) is int:
                if expiry != -2:  # the key has just expired or been deleted
                    dumps.append((key, payload, 0 if expiry < 0 else base_time + expiry))
            elif _has_error(dump_call, ReplyTooLarge) and len(keys) > 1:
                large_keys.append(key)
            elif payload is not None:
                failed_call = dump_call if type(payload) is ErrorValue else expiry_call
                failures.append(KeyFailure(key, _describe_refusal(failed_call)))
        yield DumpBatch(db_index, dumps, failures)
        for key in large_keys:
            yield from self._dump_keys(db_index, [key])

    @functools.cached_property
    def _expiry_command(self) -> str:
        """PEXPIRETIME, or PTTL before Redis 7.0, whose result depends on when it runs."""
        if not _has_error(self._send_call("PEXPIRETIME", self._probe_key), UnsupportedError):
            return "PEXPIRETIME"
        self.expiry_tolerance_ms = _RELATIVE_TTL_TOLERANCE_MS
        return "PTTL"

    def read_libraries(self) -> dict[bytes, bytes]:
        return {
            name: source
            for node in self._get_primaries()
            for name, source in self._list_libraries(node).items()
        }

    def _list_libraries(self, node: Node) -> dict[bytes, bytes]:
        call = self._send_to_node(node, "FUNCTION LIST", "WITHCODE")
        if _has_error(call, UnsupportedError):
            return {}
        libraries = [
            reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))
            for reply in call.result()
        ]
        return {library[b"library_name"]: library[b"library_code"] for library in libraries}

    # Writing

    def begin_writes(
        self, db_indexes: Iterable[int], module_samples: Sequence[ModuleSample], replace: bool
    ) -> None:
        self._replace, node_fields = replace, self._query_info()
        if any(fields.get("role") == "slave" for fields in node_fields):
            raise TransferError("the target is a replica: copy to its primary")
        self._initial_eviction_count = _count_evictions(node_fields)
        self._initial_run_ids = _get_run_ids(node_fields)
        for db_index in db_indexes:  # connecting selects the database
            self._send_call("PING", db_index=db_index).result()
        if not any(map(self._converter.accepts_version, WRITABLE_VERSIONS)):
            raise TransferError("the target restores no RDB version that keyrail writes")
        for description, payload in module_samples:
            if not self._accepts_payload(self._converter.convert_payload(payload)):
                raise TransferError(f"the target does not know {description}; nothing was copied")

    def write_dumps(self, db_index: int, dumps: list[KeyDump]) -> RestoreResult:
        failures: list[KeyFailure] = []
        dumps, existing_dumps = self._converter.convert_dumps(dumps, failures), []
        router, written_count = self._get_core(db_index).router, 0
        for chunk in _split_by_size(dumps):
            calls = _build_restore_calls(chunk, self._replace)
            run_sync(router.send_calls(calls))
            for dump, call in zip(chunk, calls, strict=True):
                if type(call.reply) is not ErrorValue:
                    written_count += 1
                elif call.reply.code == "BUSYKEY":
                    existing_dumps.append(dump)
                elif len(dump[1]) > _DEFAULT_MAX_ARGUMENT_BYTES:
                    reason = "over 512 MiB, and the target refused it: raise proto-max-bulk-len"
                    failures.append(KeyFailure(dump[0], reason))
                else:
                    failures.append(KeyFailure(dump[0], _describe_refusal(call)))
        return RestoreResult(written_count, existing_dumps, failures)

    def write_library(self, name: bytes, source: bytes) -> str | None:
        options = ["REPLACE"] if self._replace else []
        for node in self._get_primaries():
            existing_source = self._list_libraries(node).get(name)
            if existing_source == source:
                continue
            if existing_source is not None and not self._replace:
                return "the target has different code under its name (--replace overwrites it)"
            call = self._send_to_node(node, "FUNCTION LOAD", *options, source)
            if type(call.reply) is ErrorValue:
                return _describe_refusal(call)
        return None

    def finish_writes(self, failure_counts: Counter[str]) -> str | None:
        node_fields = self._query_info()
        if not self._initial_run_ids <= _get_run_ids(node_fields):
            return (
                "the target restarted or failed over during the copy, and may have lost keys: "
                "run the copy again"
            )
        if (count := _count_evictions(node_fields) - self._initial_eviction_count) > 0:
            return f"the target evicted {count:,} keys during the copy: raise its maxmemory"
        return None

    def _accepts_version(self, version: int) -> bool:
        return self._accepts_payload(payloads.append_trailer(_EMPTY_STRING, version))

    def _accepts_payload(self, payload: bytes) -> bool:
        """Return whether RESTORE accepts `payload`. A time in the past makes it store nothing."""
        call = self._send_call("RESTORE", self._probe_key, 1, payload, "ABSTTL")
        if type(call.reply) is ErrorValue and call.reply.reason.startswith(
            (payloads.INVALID_TRAILER_REPLY, payloads.INVALID_CONTENT_REPLY)
        ):
            return False
        call.result()
        return True

    def _pads_back_lengths(self) -> bool:
        return payloads.find_paddings(self._sample_stream_payload) != {False}

    def _stores_deduplication(self) -> bool:
        return self._sample_stream_payload[0] >= STREAM_4

    @functools.cached_property
    def _sample_stream_payload(self) -> bytes:
        """The server's DUMP of a stream with an ambiguous item, in a key that no client can see."""
        key, value = self._probe_key, b"x" * AMBIGUOUS_STRING_SIZES[0]
        calls = [
            build_internal_call("XADD", key, "1-1", "field", value),
            build_internal_call("DUMP", key),
            build_internal_call("DEL", key),
        ]
        run_sync(self._get_core().router.send_calls(calls, atomic=True))
        payload: bytes = calls[1].result()
        return payload

    # Connections

    def close(self) -> None:
        for core in self._cores.values():
            core.router.abort()

    def _get_core(
        self, db_index: int | None = None, max_reply_bytes: int = _MAX_PAYLOAD_BYTES
    ) -> ClientCore:
        target = self._settings.target
        core_key = target.db if db_index is None else db_index, max_reply_bytes
        if core_key not in self._cores:
            target = dataclasses.replace(target, db=core_key[0])
            settings = dataclasses.replace(
                self._settings, target=target, max_reply_bytes=max_reply_bytes
            )
            self._cores[core_key] = restore_core(Policy(), None, settings, None)
        return self._cores[core_key]

    def _get_primaries(self) -> list[Node]:
        return run_sync(self._get_core().get_primaries("INFO"))

    def _send_call(self, name: str, *args: Any, db_index: int | None = None) -> Call[Any]:
        call = build_internal_call(name, *args)
        run_sync(self._get_core(db_index).router.send_calls([call]))
        return call

    def _send_to_node(self, node: Node, name: str, *args: Any) -> Call[Any]:
        call = build_internal_call(name, *args)
        run_sync(self._get_core().router.send_to_node(node, [call]))
        return call

    def _query_info(self) -> list[dict[str, str]]:
        """Return the INFO fields of each primary."""
        if not self._cores:  # report a wrong address without retrying for the whole timeout
            timeout = min(self._settings.timeout, _CONNECT_TIMEOUT_SECONDS)
            call = build_internal_call("PING")
            run_sync(self._get_core().router.send_calls([call], timeout=timeout))
            call.result()
        target, nodes = self._settings.target, self._get_primaries()
        replies = [self._send_to_node(node, "INFO", "everything").result() for node in nodes]
        if self.db_index is None and not all(b"# Keyspace" in reply for reply in replies):
            raise TransferError(f"{target} does not list its databases: name one in the URL")
        node_fields = list(map(parse_info_fields, replies))
        if node_fields[0].get("cluster_enabled") == "1" and target.topology != "cluster":
            raise TransferError(f"{target} is one node of a cluster: use redis+cluster://")
        return node_fields


def _build_key_calls(name: str, keys: Sequence[bytes]) -> list[Call[Any]]:
    """Return a call of `name` for each key, packed with a template for speed."""
    spec = COMMAND_SPECS[name]
    template = b"*2\r\n$%d\r\n%b\r\n$%%d\r\n%%b\r\n" % (len(name), name.encode())
    return [Call(spec, (name, key), template % (len(key), key), get_raw_reply) for key in keys]


def _build_restore_calls(dumps: list[KeyDump], replace: bool) -> list[Call[Any]]:
    """Return the RESTORE calls, whose `args` hold only what routing and redaction need."""
    template = _RESTORE_TEMPLATE % ((6, b"$7\r\nREPLACE\r\n") if replace else (5, b""))
    calls = []
    for key, payload, expires_at in dumps:
        expiry = b"%d" % expires_at if expires_at else b"0"
        packet = template % (len(key), key, len(expiry), expiry, len(payload), payload)
        calls.append(Call(_RESTORE, ("RESTORE", key), packet, get_raw_reply))
    return calls


def _split_by_size(dumps: list[KeyDump]) -> Iterator[list[KeyDump]]:
    start = size = 0
    for index, (_, payload, _) in enumerate(dumps):
        size += len(payload)
        if size > MAX_BATCH_BYTES and index > start:
            yield dumps[start:index]
            start, size = index, len(payload)
    yield dumps[start:]


def _has_error(call: Call[Any], error_class: type[Exception]) -> bool:
    return type(call.reply) is ErrorValue and call.reply.error_class is error_class


def _describe_refusal(call: Call[Any]) -> str:
    """Return why the server refused `call`. Raise its error if later calls would fail as well."""
    error_value: ErrorValue = call.reply
    error = error_value.to_exception(call.spec.name, call.address, call.args[1:])
    if error_value.is_transient or not isinstance(
        error, ServerError | UnsupportedError | ReplyTooLarge
    ):
        raise error
    return f"{call.spec.name} failed: {error.reason}"


def _parse_time_ms(reply: list[bytes]) -> int:
    return int(reply[0]) * 1000 + int(reply[1]) // 1000


def _get_run_ids(node_fields: list[dict[str, str]]) -> set[str]:
    return {fields["run_id"] for fields in node_fields if "run_id" in fields}


def _count_evictions(node_fields: list[dict[str, str]]) -> int:
    return sum(int(fields.get("evicted_keys", 0)) for fields in node_fields)
