"""Encode the result of an idempotent call, and the fingerprint of its request.

A result is stored with the name of its format, so it stays readable when `returns` is added later.
The names and the fingerprint's digest are a stored format.
"""

import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import cache, partial
from hashlib import sha256
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import msgspec

from keyrail.errors import ArgumentError, DecodeError
from keyrail.serialization.codecs import Codec, Text
from keyrail.serialization.inspection import get_closure_variables
from keyrail.signals import reraise_if_signalled

if TYPE_CHECKING:
    from keyrail.serialization.safe import SafeSerializer

UNRECORDED_FORMAT = b"none"
"""The function ran, but its result could not be stored."""

_CODEC_FORMAT = b"codec"
_INFERRED_FORMAT = b"inferred"


def compute_request_digest(fingerprint: object) -> str:
    """Return a digest of `fingerprint` that ignores the order of dict keys, or "" for None."""
    if fingerprint is None:
        return ""
    if isinstance(fingerprint, str):
        fingerprint = fingerprint.encode(errors="surrogatepass")
    if isinstance(fingerprint, bytes):
        return sha256(fingerprint).hexdigest()
    try:
        return sha256(msgspec.json.encode(fingerprint, order="deterministic")).hexdigest()
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        reraise_if_signalled(error)
    raise ArgumentError(
        f"fingerprint must be str, bytes or JSON-serializable (got {type(fingerprint).__name__}); "
        "pass the request's body, or a model's model_dump_json()"
    )


class ResultFormat:
    """Encodes results of `function` with `codec`, or by their own types if `codec` is None."""

    def __init__(self, function: Callable[[], object], codec: Codec[Any] | None) -> None:
        self._function = function
        self._codec = codec

    def encode(self, result: object) -> tuple[bytes, Text] | None:
        """Return the format's name and the payload, or None if `result` cannot be restored."""
        try:
            if self._codec is not None:
                return _CODEC_FORMAT, self._codec.encode(result)
            if dumped_json := _get_json_serializer().dump_json(result):
                return _INFERRED_FORMAT, dumped_json[0]
            payload, _ = self._create_serializer().dump(result, "")
            # A serializer accepts any class that it has written, but another process does not.
            self._create_serializer().load(payload, "")
            return _INFERRED_FORMAT, payload
        except Exception as error:  # a codec may raise anything, and may quote the value
            reraise_if_signalled(error)
            return None

    def decode(self, format_name: bytes, payload: bytes) -> Any:
        """Return the recorded result, or raise DecodeError."""
        if format_name == UNRECORDED_FORMAT:
            raise DecodeError("the function has already run, but its result could not be recorded")
        try:
            if format_name == _INFERRED_FORMAT:
                serializer = _get_json_serializer()
                if not serializer.is_json_payload(payload):
                    serializer = self._create_serializer()
                return serializer.load(payload, "")
            if self._codec is not None:
                return self._codec.decode(payload)
        except Exception as error:
            reraise_if_signalled(error)
        raise DecodeError(
            "the function has already run, but its recorded result cannot be decoded: "
            "its class has changed, or returns= differs from that of the first call"
        )

    def _create_serializer(self) -> "SafeSerializer":
        from keyrail.serialization.safe import SafeSerializer  # too slow for `import keyrail`

        return SafeSerializer(Any, None, partial(_get_visible_names, self._function))


@cache
def _get_json_serializer() -> "SafeSerializer":
    """Return the serializer that all functions share. It is used only for JSON, without classes."""
    from keyrail.serialization.safe import SafeSerializer

    return SafeSerializer(Any, None)


def _get_visible_names(function: Any) -> Mapping[str, object]:
    """Return the variables of `function`, and of the modules that define what it references."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, FunctionType):
        return {}
    closure_variables, module_variables = get_closure_variables(function), function.__globals__
    scopes = [closure_variables, module_variables]
    for value in (
        *closure_variables.values(),
        *map(module_variables.get, function.__code__.co_names),
    ):
        if type(value) is ModuleType:
            scopes.append(vars(value))
        elif type(value) is FunctionType:
            scopes += get_closure_variables(value), value.__globals__
        elif module := sys.modules.get(type(value).__module__):
            scopes.append(vars(module))
    return ChainMap(*scopes)
