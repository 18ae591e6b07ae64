"""A large unloaded value is freed in bounded steps, and a value that is in use is left intact."""

import gc
import sys

import pytest

from keyrail.server.postgres.loading import deallocator
from keyrail.server.values.base import Element
from keyrail.server.values.hash import Hash
from keyrail.server.values.list import INITIAL_POSITION, POSITION_BYTES, List
from keyrail.server.values.member_index import ChecksumIndex
from keyrail.server.values.sorted_set import SortedSet

MEMBER_COUNT = 20_000


def create_value(value_class):
    elements = [
        Element((INITIAL_POSITION + number).to_bytes(POSITION_BYTES), b"data:%d" % number, number)
        for number in range(1, MEMBER_COUNT + 1)
    ]
    value = value_class.from_elements(b"", elements)
    if value_class is not List:
        value.index = ChecksumIndex(value)
    return value


@pytest.mark.parametrize("value_class", [Hash, SortedSet, List])
def test_each_step_frees_a_bounded_part_of_the_value(value_class, monkeypatch):
    monkeypatch.setattr(deallocator, "OBJECTS_PER_STEP", 1000)
    instance, freed_counts = deallocator.Deallocator(), []
    instance.add_value(create_value(value_class))
    gc.collect()
    while instance.pending_objects:
        block_count = sys.getallocatedblocks()
        instance.run_step()
        freed_counts.append(block_count - sys.getallocatedblocks())
    assert sum(freed_counts) > MEMBER_COUNT
    assert max(freed_counts) < MEMBER_COUNT // 2


@pytest.mark.parametrize("value_class", [Hash, SortedSet, List])
def test_value_with_another_reference_is_not_modified(value_class):
    instance, value = deallocator.Deallocator(), create_value(value_class)
    instance.add_value(value)
    assert instance.pending_objects
    while instance.pending_objects:
        instance.run_step()
    assert sum(1 for _ in value.iter_elements()) == len(value) == MEMBER_COUNT
