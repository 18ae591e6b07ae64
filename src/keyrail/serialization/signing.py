"""Signed payloads, which are the only ones that are ever unpickled.

A payload is a marker byte, an HMAC-SHA256 of the entry's key and the body, and then the body.
Because the signature covers the key, a payload cannot be moved to another entry.
"""

import hmac
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

from keyrail.errors import DecodeError

_BODY_OFFSET = 33  # the marker byte and the 32-byte signature
_BLOCK_BYTES = sha256().block_size


class Signer:
    """Computes HMAC-SHA256 signatures, from the precomputed hash states of one key (RFC 2104).

    Copying an `hmac` object instead takes about a third longer.
    """

    def __init__(self, key: bytes) -> None:
        key = sha256(key).digest() if len(key) > _BLOCK_BYTES else key
        self._inner_hash, self._outer_hash = (
            sha256(bytes(byte ^ pad for byte in key.ljust(_BLOCK_BYTES, b"\0")))
            for pad in (0x36, 0x5C)
        )

    def sign(self, message: bytes) -> bytes:
        inner_hash, outer_hash = self._inner_hash.copy(), self._outer_hash.copy()
        inner_hash.update(message)
        outer_hash.update(inner_hash.digest())
        return outer_hash.digest()


class PayloadSigner:
    """Signs with the first of `secrets`, and accepts any of them.

    The signature does not cover `marker`, so each marker needs a `purpose` of its own.
    """

    def __init__(self, secrets: Sequence[bytes], purpose: bytes, marker: bytes) -> None:
        self.marker = marker
        self._signers = [Signer(hmac.digest(secret, purpose, "sha256")) for secret in secrets]

    def sign(self, body: bytes, name: str) -> bytes:
        return self.marker + self._signers[0].sign(name.encode() + b"\0" + body) + body

    def verify(self, payload: bytes, name: str) -> bytes:
        """Return the body. Raises DecodeError unless `payload` was signed for the key `name`."""
        signature, body = payload[1:_BODY_OFFSET], payload[_BODY_OFFSET:]
        for signer in self._signers:
            if hmac.compare_digest(signature, signer.sign(name.encode() + b"\0" + body)):
                return body
        raise DecodeError("the entry was not signed for this key with this secret")


class SignedPickleSerializer:
    """Pickles any value. Errors from `pickle` propagate."""

    MARKER = b"p"

    def __init__(self, secrets: Sequence[bytes], purpose: bytes) -> None:
        self._signer = PayloadSigner(secrets, purpose, self.MARKER)

    def serialize(self, value: Any, name: str) -> bytes:
        return self._signer.sign(pickle.dumps(value, 5), name)

    def dump(self, value: Any, name: str) -> tuple[bytes, Any]:
        """Return the payload and a copy of `value` decoded from it."""
        body = pickle.dumps(value, 5)
        return self._signer.sign(body, name), pickle.loads(body)

    def load(self, payload: bytes, name: str) -> Any:
        return pickle.loads(self._signer.verify(payload, name))

    def create_decoder(self, payload: bytes, name: str) -> Callable[[], Any]:
        """Verify `payload` once, and return a function that unpickles a new copy on each call."""
        return partial(pickle.loads, self._signer.verify(payload, name))
