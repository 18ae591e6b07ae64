"""MessagePack with class labels: an exact format for values that JSON would change.

A body is `MARKER`, the labels of its classes separated by newlines, a zero byte, and the value.
Scalars, lists, dicts with scalar keys and UTC datetimes are plain MessagePack. Anything else is an
extension whose data is a MessagePack array, where `index` selects a label:

    code            array                                  value
    0  instance     index, argument...                     the adapter's `restore(argument...)`
    1  instances    index, column of arguments...          a list of instances of one class
    2  table        keys, column of values...              a list of dicts with the same keys
    3  model        index, JSON, field names, argument...  a model; those fields come from its JSON
    4  lists        lengths, concatenated items            a list of lists
"""

from collections import deque
from collections.abc import Callable, Iterator, MappingView, Sequence
from contextlib import suppress
from datetime import UTC
from itertools import chain, islice, repeat
from operator import attrgetter, is_
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from keyrail.serialization.adapters import ClassAdapter, get_adapter
from keyrail.serialization.builtin_types import DATE_TYPES, UnsupportedValueError
from keyrail.serialization.class_registry import ClassRegistry
from keyrail.serialization.equality import SCALAR_TYPES, StrictComparator
from keyrail.serialization.inspection import (
    get_cached_property_names,
    get_field_names,
    get_full_name,
    is_pydantic_model,
)
from keyrail.serialization.json_format import PYDANTIC_DUMP_OPTIONS, JsonFormat

MARKER = b"\x01"

_INSTANCE, _INSTANCES, _TABLE, _MODEL, _LISTS = range(5)
_MIN_BATCH_LENGTH = 4
_MAX_CACHED_DECODERS = 256
_INTEGER_RANGE = range(-(2**63), 2**64)
_COLLECTION_TYPES = (list, tuple, set, frozenset, deque, dict)
_ATTRS_HASH_CACHE = "_attrs_cached_hash"

_pack = msgspec.msgpack.Encoder().encode
_get_tzinfo, _get_fold = attrgetter("tzinfo"), attrgetter("fold")


class TaggedFormat:
    def __init__(self, registry: ClassRegistry) -> None:
        self._registry = registry
        self._decoders: dict[bytes, Callable[[bytes], Any]] = {}
        self._generation = registry.generation

    def encode(self, value: object) -> bytes:
        """Return the body for `value`.

        Raise UnsupportedValueError for an unsupported type, or RecursionError for a cycle.
        """
        try:
            encoder = _Encoder()
            data = _pack(encoder.convert(value))
        except (UnsupportedValueError, _FallbackRequired, OverflowError, UnicodeEncodeError):
            encoder = _FallbackEncoder()
            data = _pack(encoder.convert(value))
        labels = [self._registry.register(cls) for cls in encoder.indexes]
        if self._generation != self._registry.generation:
            self._decoders, self._generation = {}, self._registry.generation
        return b"%b%b\0%b" % (MARKER, "\n".join(labels).encode(), data)

    def decode(self, body: bytes) -> Any:
        header, _, data = body.partition(b"\0")
        if (decode := self._decoders.get(header)) is None:
            labels = header.removeprefix(MARKER).decode().splitlines()
            decode = _create_decoder(list(map(self._registry.resolve, labels)))
            if len(self._decoders) >= _MAX_CACHED_DECODERS:
                self._decoders.clear()
            self._decoders[header] = decode
        return decode(data)


def _create_decoder(adapters: list[ClassAdapter]) -> Callable[[bytes], Any]:
    restorers = [adapter.restore for adapter in adapters]

    def decode_extension(code: int, data: memoryview) -> Any:
        arguments = decode(data)
        header = arguments.pop(0)
        if code == _INSTANCE:
            return restorers[header](*arguments)
        if code == _INSTANCES:
            return list(map(restorers[header], *arguments))
        if code == _TABLE:
            return list(map(dict, map(zip, repeat(header), zip(*arguments, strict=True))))
        if code == _LISTS:
            return list(map(list, map(islice, repeat(iter(arguments[0])), header)))
        return _restore_model(adapters[header], *arguments)

    decode = msgspec.msgpack.Decoder(ext_hook=decode_extension).decode
    return decode


def _restore_model(
    adapter: ClassAdapter,
    json: bytes,
    names: list[str],
    attributes: dict[str, Any],
    *other_arguments: object,
) -> Any:
    validated_model = adapter.cls.model_validate_json(json)  # type: ignore[attr-defined]
    attributes.update({name: getattr(validated_model, name) for name in names})
    return adapter.restore(attributes, *other_arguments)


class _FallbackRequired(Exception):
    """The value needs `_FallbackEncoder`."""


class _Encoder:
    """Converts one value to objects that MessagePack stores exactly."""

    def __init__(self) -> None:
        self.indexes: dict[type, int] = {}

    def convert(self, value: Any) -> Any:
        cls = type(value)
        if cls in SCALAR_TYPES:
            return value
        if cls is list:
            return self._convert_list(value)
        if cls is dict and SCALAR_TYPES.issuperset(map(type, value)):
            if SCALAR_TYPES.issuperset(map(type, value.values())):
                return value
            return dict(zip(value, map(self.convert, value.values()), strict=True))
        if cls is DATE_TYPES[1] and value.tzinfo is UTC and not value.fold:
            return value
        adapter, index = self._add_class(cls)
        _reject_cached_properties(adapter, [value])
        return Ext(_INSTANCE, _pack([index, *map(self.convert, adapter.get_arguments(value))]))

    def _convert_list(self, items: Sequence[Any]) -> Any:
        types = set(map(type, items))
        if types <= SCALAR_TYPES:
            return items
        is_batch = len(types) == 1 and len(items) >= _MIN_BATCH_LENGTH
        batch = self._convert_batch(types.pop(), items) if is_batch else None
        return list(map(self.convert, items)) if batch is None else batch

    def _convert_batch(self, cls: type, items: Sequence[Any]) -> Any:
        """Convert `items`, which all have type `cls`, by column. Return None if impossible."""
        if cls is list:
            return self._convert_lists(items)
        if cls is dict:
            return self._convert_dicts(items)
        if cls is DATE_TYPES[1] and _are_all_utc(items):
            return items
        if issubclass(cls, _COLLECTION_TYPES) and _has_repeated_object(items):
            return None
        adapter, index = self._add_class(cls)
        _reject_cached_properties(adapter, items)
        columns = list(
            map(self._convert_list, zip(*map(adapter.get_arguments, items), strict=True))
        )
        return Ext(_INSTANCES, _pack([index, *columns])) if columns else None

    def _convert_lists(self, lists: Sequence[list[Any]]) -> Any:
        if SCALAR_TYPES.issuperset(map(type, chain.from_iterable(lists))):
            return lists
        if _has_repeated_object(lists):
            return None
        items = self._convert_list(list(chain.from_iterable(lists)))
        return Ext(_LISTS, _pack([list(map(len, lists)), items]))

    def _convert_dicts(self, rows: Sequence[dict[Any, Any]]) -> Any:
        all_keys = list(chain.from_iterable(rows))
        if not {str}.issuperset(map(type, all_keys)):
            return None
        keys = list(rows[0])
        if not keys or all_keys != keys * len(rows):
            return None
        values = list(chain.from_iterable(map(dict.values, rows)))
        columns = [values[index :: len(keys)] for index in range(len(keys))]
        converted_columns = list(map(self._convert_list, columns))
        if all(map(is_, columns, converted_columns)):
            return rows  # plain maps decode faster than a table
        return Ext(_TABLE, _pack([keys, *converted_columns]))

    def _add_class(self, cls: type) -> tuple[ClassAdapter, int]:
        if (adapter := get_adapter(cls)) is None:
            is_unpicklable = issubclass(cls, Iterator | MappingView | memoryview)
            remedy = "Convert it with list() or bytes()" if is_unpicklable else None
            raise UnsupportedValueError(f"an instance of {get_full_name(cls)}", remedy)
        return adapter, self.indexes.setdefault(adapter.cls, len(self.indexes))


def _reject_cached_properties(adapter: ClassAdapter, instances: Sequence[Any]) -> None:
    if adapter.attribute_indexes and (names := get_cached_property_names(adapter.cls)):
        attributes = (getattr(instance, "__dict__", ()) for instance in instances)
        if not names.isdisjoint(chain.from_iterable(attributes)):
            raise _FallbackRequired


def _has_repeated_object(collections: Sequence[Any]) -> bool:
    """Return whether an object occurs twice in `collections`.

    In a reference cycle, the concatenation of such collections would grow with every level.
    """
    return len(set(map(id, collections))) < len(collections)


def _are_all_utc(datetimes: Sequence[Any]) -> bool:
    return all(map(is_, map(_get_tzinfo, datetimes), repeat(UTC))) and not any(
        map(_get_fold, datetimes)
    )


class _FallbackEncoder(_Encoder):
    """A slower encoder that examines each scalar and each attribute.

    It handles integers beyond 64 bits, lone surrogates, cached properties, and model fields that
    only Pydantic can serialize.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_in_cached_property = False

    def convert(self, value: Any) -> Any:
        cls = type(value)
        if _is_plain_scalar(value):
            return value
        if cls is list:
            return list(map(self.convert, value))
        if cls is dict and all(map(_is_plain_scalar, value)):
            return dict(zip(value, map(self.convert, value.values()), strict=True))
        adapter, index = self._add_class(cls)
        json_names: list[str] = []
        arguments = [
            self._convert_attributes(value, argument, json_names)
            if argument_index in adapter.attribute_indexes and type(argument) is dict
            else self.convert(argument)
            for argument_index, argument in enumerate(adapter.get_arguments(value))
        ]
        if json_names:
            json = _dump_model_json(value)
            return Ext(_MODEL, _pack([index, json, json_names, *arguments]))
        return Ext(_INSTANCE, _pack([index, *arguments]))

    def _convert_attributes(
        self, instance: object, attributes: dict[str, Any], json_names: list[str]
    ) -> dict[str, Any]:
        """Convert `attributes`, adding to `json_names` those to restore from the model's JSON."""
        converted_attributes: dict[str, Any] = {}
        cls: Any = type(instance)
        cached_names = get_cached_property_names(cls)
        for name, value in attributes.items():
            if name == _ATTRS_HASH_CACHE:  # a hash is valid in one process only
                converted_attributes[name] = None
            elif name in cached_names:
                with suppress(UnsupportedValueError):  # it is computed again when it is read
                    converted_attributes[name] = self._convert_cached_property(value)
            elif name != "__orig_class__":
                try:
                    converted_attributes[name] = self._convert_value_or_roll_back(value)
                except UnsupportedValueError:
                    if not _round_trips_as_json(instance, name):
                        raise
                    converted_attributes[name] = None
                    json_names.append(name)
        return converted_attributes

    def _convert_cached_property(self, value: object) -> Any:
        """Omit the cached properties within `value`, which often refer back to their owner."""
        if self._is_in_cached_property:
            raise UnsupportedValueError("a nested cached property")
        self._is_in_cached_property = True
        try:
            return self._convert_value_or_roll_back(value)
        finally:
            self._is_in_cached_property = False

    def _convert_value_or_roll_back(self, value: object) -> Any:
        """Convert `value`. On failure, remove the classes that only `value` needed."""
        class_count = len(self.indexes)
        try:
            return self.convert(value)
        except UnsupportedValueError:
            while len(self.indexes) > class_count:
                self.indexes.popitem()
            raise


def _is_plain_scalar(value: Any) -> bool:
    cls = type(value)
    if cls is int:
        return value in _INTEGER_RANGE
    if cls is str:
        return bool(value.isascii() or value.encode(errors="replace").decode() == value)
    return cls in SCALAR_TYPES


def _round_trips_as_json(model: Any, name: str) -> bool:
    """Return whether `name` is a field of a Pydantic model that its own JSON restores exactly."""
    cls: Any = type(model)
    if not (is_pydantic_model(cls) and name in (get_field_names(cls) or ())):
        return False

    def is_field_equal(value: object, copy: object) -> bool:
        return StrictComparator().is_equal(getattr(value, name), getattr(copy, name))

    json_format = JsonFormat(_dump_model_json, model.model_validate_json)
    return json_format.encode_verified_json(model, is_field_equal) is not None


def _dump_model_json(model: Any) -> bytes:
    return str.encode(model.model_dump_json(**PYDANTIC_DUMP_OPTIONS))
