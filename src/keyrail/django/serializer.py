"""The serializer of the Django backend.

Django caches arbitrary objects, so its values are signed pickles. Integers are stored as decimal
digits without a signature instead, so that the server can increment them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keyrail.cache.key_value import INT64_RANGE
from keyrail.serialization.signing import SignedPickleSerializer


class DjangoSerializer:
    """Signs with the first of `secrets`, and accepts any of them."""

    schema = b"django\x00\x01"

    def __init__(self, secrets: Sequence[bytes]) -> None:
        self._pickle_serializer = SignedPickleSerializer(secrets, b"keyrail.django")

    def serialize(self, value: Any, name: str) -> bytes:
        """Return the payload of `value` for the key `name`, or b"" if `value` is None.

        Unlike `dump`, it does not also return a copy of `value`.
        """
        if _needs_pickle(value):
            return self._pickle_serializer.serialize(value, name)
        return _format_integer(value)

    def dump(self, value: Any, name: str) -> tuple[bytes, Any]:
        if _needs_pickle(value):
            return self._pickle_serializer.dump(value, name)
        return _format_integer(value), value

    def load(self, payload: bytes, name: str) -> Any:
        return self.create_decoder(payload, name)()

    def create_decoder(self, payload: bytes, name: str) -> Callable[[], Any]:
        if payload.startswith(SignedPickleSerializer.MARKER):
            return self._pickle_serializer.create_decoder(payload, name)
        return partial(int, payload)


def _needs_pickle(value: object) -> bool:
    return not (value is None or (type(value) is int and value in INT64_RANGE))


def _format_integer(value: int | None) -> bytes:
    return b"" if value is None else b"%d" % value
