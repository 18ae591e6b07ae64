"""Select the serializer for a region or a cached function."""

import inspect
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pickle import PickleError
from types import SimpleNamespace
from typing import Any, Protocol, get_type_hints

from keyrail.cache.keys.annotations import get_signature
from keyrail.errors import ArgumentError, ConfigError
from keyrail.serialization.class_registry import ScopeProvider
from keyrail.serialization.codecs import Codec
from keyrail.serialization.inspection import get_closure_variables
from keyrail.serialization.safe import CodecSerializer, SafeSerializer
from keyrail.serialization.signing import PayloadSigner, SignedPickleSerializer
from keyrail.serialization.type_graph import compute_fingerprint
from keyrail.signals import reraise_if_signalled

_PICKLING_ERRORS = (PickleError, TypeError, AttributeError, ValueError, RecursionError)


class ValueSerializer(Protocol):
    """Converts the values of one region to payloads and back. `name` is the entry's key name."""

    schema: bytes
    """An 8-byte fingerprint. An entry that was written with another schema is incompatible."""

    def dump(self, value: Any, name: str) -> tuple[bytes, Any]:
        """Return the payload of `value` and the value that it deserializes to.

        Raises ArgumentError if `value` is not serializable.
        """

    def load(self, payload: bytes, name: str) -> Any:
        """Deserialize `payload`. Any exception marks the entry `name` as incompatible."""


class SerializerFactory:
    """Creates the serializers of one cache. Entries of another `version` are incompatible."""

    def __init__(self, secret: str | bytes | None, pickle: bool) -> None:
        if not isinstance(pickle, bool):
            raise ConfigError(f"pickle must be True or False, not {type(pickle).__name__}")
        if pickle and not secret:
            raise ConfigError(
                "pickle=True requires secret=, which signs each entry: without a signature, "
                "anyone who can write to Redis could run code in this process"
            )
        secret = secret.encode() if isinstance(secret, str) else secret
        self._signing_secret = secret if pickle else None

    def create_for_type(
        self, value_type: object, version: object, get_scope: ScopeProvider = dict
    ) -> ValueSerializer:
        """Return a serializer for `value_type`, which is a type or a Codec.

        Raises ConfigError if the type is not serializable.
        """
        secret = self._signing_secret
        if isinstance(value_type, Codec):
            codec = CodecSerializer(value_type.encode, value_type.decode, version)
            return _SignedSerializer(codec, secret) if secret else codec
        serializer = SafeSerializer(value_type, version, get_scope)
        if secret:
            return _PickleFallbackSerializer(serializer, secret)
        serializer.check_declared_type()
        return serializer

    def create_for_function(
        self, function: Any, returns: object, version: object
    ) -> ValueSerializer:
        """Return a serializer for `returns`, or for the return annotation if `returns` is None."""
        unwrapped_function = inspect.unwrap(
            function.func if isinstance(function, partial) else function
        )
        module_globals = getattr(unwrapped_function, "__globals__", None) or vars(
            inspect.getmodule(unwrapped_function) or inspect
        )

        def get_scope() -> Mapping[str, object]:
            return ChainMap(get_closure_variables(unwrapped_function), module_globals)

        if returns is None:
            type_parameters = {
                parameter.__name__: parameter
                for parameter in getattr(unwrapped_function, "__type_params__", ())
            }
            returns = _resolve_return_type(
                function,
                module_globals,
                type_parameters | get_closure_variables(unwrapped_function),
            )
        return self.create_for_type(returns, version, get_scope)


class _SignedSerializer:
    """Signs the payloads of another serializer."""

    def __init__(self, serializer: ValueSerializer, secret: bytes) -> None:
        self._serializer = serializer
        self._signer = PayloadSigner([secret], b"keyrail.cache.signed", b"s")
        self.schema = compute_fingerprint("signed", serializer.schema.hex())

    def dump(self, value: Any, name: str) -> tuple[bytes, Any]:
        body, value_copy = self._serializer.dump(value, name)
        return self._signer.sign(body, name), value_copy

    def load(self, payload: bytes, name: str) -> Any:
        return self._serializer.load(self._signer.verify(payload, name), name)


class _PickleFallbackSerializer(_SignedSerializer):
    """Pickles only what `serializer` rejects, so that `pickle=True` changes no other value.

    Pickle fails on local classes, drops pendulum's `fold`, and does not detect a changed class.
    """

    def __init__(self, serializer: SafeSerializer, secret: bytes) -> None:
        super().__init__(serializer, secret)
        self._pickle_serializer = SignedPickleSerializer([secret], b"keyrail.cache.pickle")

    def dump(self, value: Any, name: str) -> tuple[bytes, Any]:
        # Pickled first, because an attempt at Pydantic's JSON consumes any iterator in `value`.
        pickle_result = self._try_pickle(value, name)
        with suppress(ArgumentError):
            return super().dump(value, name)
        try:
            if isinstance(pickle_result, Exception):
                raise pickle_result
            return pickle_result, self._pickle_serializer.load(pickle_result, name)
        except _PICKLING_ERRORS as error:
            reraise_if_signalled(error)
            error_name = type(error).__name__  # its message can quote the value
        raise ArgumentError(
            f"cannot cache this {type(value).__name__}: pickle raised {error_name}. Remove what "
            "cannot be pickled, such as a connection, lock, generator, lambda or local class, "
            "or use a keyrail.Codec"
        )

    def load(self, payload: bytes, name: str) -> Any:
        if payload.startswith(SignedPickleSerializer.MARKER):
            return self._pickle_serializer.load(payload, name)
        return super().load(payload, name)

    def _try_pickle(self, value: Any, name: str) -> bytes | Exception:
        """Return the signed pickle of `value` for the key `name`, or the error if pickling fails.

        The caller raises the error only if the safe serializer also rejects `value`.
        """
        try:
            return self._pickle_serializer.serialize(value, name)
        except Exception as error:  # __reduce__ and __getstate__ can raise anything
            reraise_if_signalled(error)
            return error


def _resolve_return_type(
    function: Any, module_globals: dict[str, Any], local_names: dict[str, object]
) -> object:
    """Return the return annotation of `function`, unevaluated if its evaluation fails."""
    annotation = get_signature(function).return_annotation
    if annotation is inspect.Signature.empty:
        return Any
    # Evaluated alone, because a parameter's annotation may be the one that fails.
    annotated_object = SimpleNamespace(__annotations__={"return": annotation})
    try:
        return get_type_hints(annotated_object, module_globals, local_names, include_extras=True)[
            "return"
        ]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return get_signature(function, as_text=True).return_annotation
