"""Entries that keyrail 0.2.0 stored are hits, unless they would give a wrong result."""

import json
from pathlib import Path

import pytest

import keyrail
from harness import values
from harness.recorded_values import EXACT, INEXACT
from harness.values import take_snapshot
from keyrail.cache.serializers import SerializerFactory

# Never regenerate this file: it holds what a released version left on servers. A case has two
# schemas where 0.2.0 computed different ones on Python 3.11 and 3.14.
RECORDED = json.loads(Path(__file__).with_name("payloads_0_2_0.json").read_text())


def create_serializer(declared_type):
    return SerializerFactory(None, False).create_for_type(declared_type, 0, vars(values).copy)


@pytest.mark.parametrize("case", EXACT)
def test_lossless_legacy_payload_is_decoded(case):
    declared_type, expected = EXACT[case]
    serializer = create_serializer(declared_type)
    assert serializer.schema.hex() in RECORDED[case]["schemas"]
    value = serializer.load(bytes.fromhex(RECORDED[case]["payload"]), "key")
    assert take_snapshot(value) == take_snapshot(expected)


@pytest.mark.parametrize("case", INEXACT)
def test_lossy_legacy_payload_is_rejected_and_its_replacement_is_decoded(case):
    declared_type, expected = INEXACT[case]
    serializer = create_serializer(declared_type)
    with pytest.raises(keyrail.DecodeError):
        serializer.load(bytes.fromhex(RECORDED[case]["payload"]), "key")
    payload, _ = serializer.dump(expected, "key")
    assert take_snapshot(serializer.load(payload, "key")) == take_snapshot(expected)
