import random
import tracemalloc

import pytest

from harness.sequences import compare_sequences
from keyrail.server.values.base import Element
from keyrail.server.values.list import List

PLACEHOLDER_VALUES = {
    "key": ["a", "a", "a", "b", "b", "text"],
    "item": ["x", "y", "z", "''"],
    "n": [0, 1, 1, 2, 3, 5, 100, -1, -1, -2, -4, -100, "one", 2**30, -(2**30), 2**63],
    "end": ["LEFT", "right"] * 4 + ["up"],
    "side": ["BEFORE", "after"] * 4 + ["over"],
    "option": ["RANK", "COUNT", "maxlen"],
}


def test_random_list_commands_match_redis(connect_differential):
    templates = """
        LPUSH {key} {item} {item} {item} {item}
        RPUSH {key} {item} {item} {item} {item}
        LPUSH {key} {item}
        RPUSH {key} {item}
        LPUSHX {key} {item} {item}
        RPUSHX {key} {item}
        LPOP {key}
        RPOP {key}
        LPOP {key} {n}
        RPOP {key} {n}
        LLEN {key}
        LRANGE {key} {n} {n}
        LRANGE {key} 0 -1
        LINDEX {key} {n}
        LSET {key} {n} {item}
        LTRIM {key} {n} {n}
        LINSERT {key} {side} {item} {item}
        LREM {key} {n} {item}
        LPOS {key} {item}
        LPOS {key} {item} {option} {n} {option} {n}
        LMOVE {key} {key} {end} {end}
        RPOPLPUSH {key} {key}
        LMPOP 2 {key} {key} {end}
        LMPOP 1 {key} {end} COUNT {n}
        COPY a b REPLACE
    """
    checks = "LRANGE a 0 -1\nLRANGE b 0 -1"
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup="SET text 1", checks=checks
    )


def test_list_argument_errors_match_redis(differential):
    differential.run_commands("""
        RPUSH a x y
        LPOP a 1 2
        LPOS a x RANK
        LPOS a x SIZE 1
        LMPOP 0 a LEFT
        LMPOP x a LEFT
        LMPOP 2 a LEFT
        LMPOP 9223372036854775807 a LEFT
        LMPOP 1 a LEFT COUNT
        LMPOP 1 a LEFT COUNT 1 COUNT 1
        BLMPOP x 0 a LEFT
        BLMPOP x 1 a LEFT
        BLPOP a -1
        BLPOP a soon
        BLPOP a 1e18
        BLMOVE a b UP LEFT x
        BRPOPLPUSH a b -1
    """)


def test_long_list_matches_redis_after_pushes_and_pops_at_both_ends(differential):
    rng = random.Random(1)
    for _ in range(100):
        differential(
            rng.choice(["LPUSH", "RPUSH"]), "a", *rng.choices(range(40), k=rng.randrange(1, 90))
        )
        differential(rng.choice(["LPOP", "RPOP"]), "a", rng.randrange(80))
        differential("LPOS", "a", 7, "RANK", rng.choice([2, -2]), "COUNT", 0, "MAXLEN", 300)
        differential("LREM", "a", rng.randrange(-3, 4), rng.randrange(40))
    differential("LRANGE a 0 -1")


BLOCKING_TEMPLATES = [
    "BLPOP other a {}",
    "BRPOP other a {}",
    "BLMOVE a b LEFT RIGHT {}",
    "BRPOPLPUSH a a {}",
    "BLMPOP {} 2 other a RIGHT COUNT 2",
]


@pytest.mark.parametrize("template", BLOCKING_TEMPLATES)
def test_blocking_list_commands_match_redis(connect_differential, template):
    differential, first_waiter, second_waiter = (
        connect_differential(),
        connect_differential(),
        connect_differential(),
    )
    differential.run_commands(f"MULTI\n{template.format(0)}\nEXEC")
    first_waiter.send_blocking_command(template.format(0))
    second_waiter.send_blocking_command(template.format(0))
    differential.run_commands(
        "SET a text\nDEL a\nMULTI\nRPUSH a gone\nDEL a\nEXEC\nRPUSH a 1 2 3 4 5 6 7"
    )
    first_waiter.read()
    second_waiter.read()
    differential.run_commands(
        f"{template.format(0)}\nLRANGE a 0 -1\nLRANGE b 0 -1\nSET a text\n{template.format(0)}"
    )


def test_blocking_list_command_timeout_replies_match_redis(connect_differential):
    waiters = [connect_differential() for _ in BLOCKING_TEMPLATES]
    for waiter, template in zip(waiters, BLOCKING_TEMPLATES, strict=True):
        waiter.send(template.format(0.01))
    for waiter in waiters:
        waiter.read()


def test_blmove_to_wrong_type_leaves_item_for_next_blocked_client(connect_differential):
    differential, blmove_client, blpop_client = (
        connect_differential(),
        connect_differential(),
        connect_differential(),
    )
    blmove_client.send_blocking_command("BLMOVE a text LEFT LEFT 0")
    blpop_client.send_blocking_command("BLPOP a 0")
    differential.run_commands("SET text 1\nRPUSH a x")
    blmove_client.read()
    blpop_client.read()


@pytest.mark.parametrize(
    "remove_item", [lambda value: value.pop(1, True), lambda value: value.remove([0])]
)
def test_list_memory_is_bounded_at_constant_length(remove_item):
    value = List()
    value.push([b"x"] * 5, at_head=False)
    tracemalloc.start()
    for _ in range(20_000):
        value.push([b"x"], at_head=False)
        remove_item(value)
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/list.py")])
    tracemalloc.stop()
    assert sum(trace.size for trace in snapshot.traces) < 20_000


def create_stored_list(length):
    value = List()
    value.push([b"%d" % number for number in range(length)], at_head=False)
    rows = {element.id: element for element in value.iter_elements()}
    value.dirty = set()
    return value, rows


def commit_rows(value, rows):
    """Apply the dirty elements of `value` to `rows`, and return the number of rows written."""
    dirty_ids, value.dirty = value.dirty, set()
    for row_id in dirty_ids:
        rows.pop(row_id, None)
        if element := value.get_element(row_id):
            rows[row_id] = element
    return len(dirty_ids)


def test_single_item_change_in_long_list_writes_one_row():
    value, rows = create_stored_list(20_000)
    for change in (
        lambda: value.push([b"x"], at_head=True),
        lambda: value.push([b"x"], at_head=False),
        lambda: value.pop(1, at_head=True),
        lambda: value.pop(1, at_head=False),
        lambda: value.replace(7_000, b"x"),
        lambda: value.insert(9_000, b"x"),
        lambda: value.remove([8_000]),
        lambda: value.remove([15_000]),
    ):
        change()
        assert commit_rows(value, rows) == 1
    assert sorted(rows.values()) == list(value.iter_elements())


@pytest.mark.parametrize(
    "get_index",
    [
        lambda number: 1,
        lambda number: 500,
        lambda number: 500 + number,
        lambda number: 999 + number,
    ],
)
def test_repeated_inserts_at_one_index_rewrite_bounded_row_count(get_index):
    value, rows = create_stored_list(1000)
    written_row_count = 0
    for number in range(3000):
        value.insert(get_index(number), b"new %d" % number)
        written_row_count += commit_rows(value, rows)
    assert [row.data for row in sorted(rows.values())] == value.get_range(0, 4000)
    assert written_row_count < 3000 * 30


@pytest.mark.parametrize("ids", [[bytes(12)], [b"\xff" * 12], [b"\x80" * 12] * 2])
def test_list_rows_with_invalid_positions_are_rejected(ids):
    with pytest.raises(ValueError, match="positions"):
        List.from_elements(b"", map(Element, ids))
