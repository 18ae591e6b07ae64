"""JSON of a declared type, through Pydantic if the type uses it and through msgspec otherwise."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from keyrail.serialization.inspection import uses_pydantic
from keyrail.serialization.type_graph import TypeGraph
from keyrail.signals import reraise_if_signalled

PYDANTIC_DUMP_OPTIONS = {"by_alias": True, "round_trip": True, "warnings": False}


class JsonFormat(NamedTuple):
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]

    def encode_verified_json(
        self,
        value: object,
        is_equal: Callable[[Any, Any], bool],
        error_types: tuple[type[Exception], ...] = (Exception,),
    ) -> tuple[bytes, Any] | None:
        """Return the JSON of `value` and a copy decoded from it, if `is_equal(value, copy)`.

        Return None otherwise, or if one of `error_types` is raised. That error is discarded,
        because its message may quote the value. A model's serializers and validators can raise
        any exception.
        """
        try:
            text = self.encode(value)
            copy = self.decode(text)
            if is_equal(value, copy):
                return text, copy
        except error_types as error:
            reraise_if_signalled(error)
        return None


UNTYPED_JSON = JsonFormat(msgspec.json.encode, msgspec.json.Decoder().decode)


def create_json_format(value_type: Any, graph: TypeGraph | None = None) -> JsonFormat | None:
    """Return the JSON format of `value_type`, or None if it has no JSON representation.

    `graph`, if passed, must already have described `value_type`.
    """
    if graph is None:
        (graph := TypeGraph()).describe(value_type)
    try:
        if uses_pydantic(value_type):
            adapter = sys.modules["pydantic"].TypeAdapter(value_type)
            encode = partial(adapter.dump_json, **PYDANTIC_DUMP_OPTIONS)
            return JsonFormat(encode, adapter.validate_json)
        if not isinstance(msgspec.inspect.type_info(value_type), msgspec.inspect.CustomType):
            return JsonFormat(msgspec.json.encode, msgspec.json.Decoder(value_type).decode)
    except (TypeError, NameError, RuntimeError):  # Pydantic's errors about a type derive from these
        pass
    finally:
        remove_msgspec_caches(graph.classes)
    return None


def remove_msgspec_caches(classes: set[type]) -> None:
    """Remove the unpicklable attribute that msgspec adds to a class. Decoders do not need it.

    It would stop joblib and Dask from sending a script's classes to their workers.
    """
    for cls in classes:
        if "__msgspec_cache__" in vars(cls):
            with suppress(AttributeError):  # another thread removed it
                type.__delattr__(cls, "__msgspec_cache__")
