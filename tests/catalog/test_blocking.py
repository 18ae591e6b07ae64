import pytest

from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.blocking import find_timeout_indexes, get_timeout_scale


@pytest.mark.parametrize(
    ("command", "expected_indexes", "expected_scale"),
    [
        ("BLPOP a b 5", [3], 1),
        ("BLMOVE a b LEFT RIGHT 5", [5], 1),
        ("BZMPOP 5 1 a MIN", [1], 1),
        ("XREAD STREAMS BLOCK a 0 0", [], 1000),
        ("XREAD block 5 COUNT 1 BLOCK 7 STREAMS a 0", [2, 6], 1000),
        ("XREADGROUP GROUP BLOCK BLOCK BLOCK 5 STREAMS a >", [5], 1000),
        ("LPOP a 5", [], 1),
    ],
)
def test_timeout_indexes_and_scale_match_each_blocking_command(
    command, expected_indexes, expected_scale
):
    args = command.split()
    spec = COMMAND_SPECS[args[0]]
    assert find_timeout_indexes(spec, args) == expected_indexes
    assert get_timeout_scale(spec) == expected_scale
