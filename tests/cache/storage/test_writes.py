"""A batch of compare-and-swaps sends equal arguments once, and each key still gets its own."""

import itertools

import pytest

import keyrail
from keyrail.cache.storage import writes
from keyrail.client import get_core


@pytest.mark.parametrize("key_count", [1, 2, 3, 5])
def test_each_swap_uses_its_own_head_value_and_ttl(url, key_count):
    with keyrail.connect(url) as db:
        for head_step, value_step, ttl_step in itertools.product((0, 1), repeat=3):
            indexes = range(key_count)
            names = [f"key{index}" for index in indexes]
            heads = [b"head%d" % (index * head_step) for index in indexes]
            values = [b"value%d" % (index * value_step) for index in indexes]
            ttls = [1000 * (1 + index * ttl_step) for index in indexes]
            db.set("changed", "other")
            swaps = list(map(writes.build_swap, names, heads, values, ttls))
            for extra_swaps in ([("changed", *swaps[0][1:])], []):
                db.mset(dict(zip(names, heads, strict=True)))
                command = writes.build_swap_command(swaps + extra_swaps, True, False)
                assert get_core(db).run_blocking(command) == [1] * key_count + [0] * len(
                    extra_swaps
                )
                assert db.mget([*names, "changed"]) == [*map(bytes.decode, values), "other"]
                assert [round(db.ttl(name), -3) for name in names] == ttls
