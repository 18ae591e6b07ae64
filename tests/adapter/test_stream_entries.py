"""The fast path for plain stream entries changes neither a page nor its use of the budget."""

from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from keyrail.adapter.output import OutputBudget
from keyrail.adapter.verbs import streams

strings = st.sampled_from([b"", b"a", b"b", "é".encode(), b"\xff", b"x" * 200])
flat_fields = st.lists(st.tuples(strings, strings), max_size=3).map(lambda pairs: [*sum(pairs, ())])
raw_entries = st.lists(st.tuples(st.just(b"1-1"), st.none() | flat_fields), max_size=5)


@given(raw_entries, st.integers(1, 600), st.integers(0, 20))
def test_fast_path_equals_general_path(entries, max_bytes, used_bytes):
    budget, expected_budget = (OutputBudget(max_bytes, used_bytes) for _ in range(2))
    with patch.object(streams, "_encode_plain_entries", return_value=[]):
        expected_entries = streams.encode_entries(expected_budget, entries)
    assert (streams.encode_entries(budget, entries), budget) == (expected_entries, expected_budget)
