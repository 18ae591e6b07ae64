import array
import enum
import subprocess
import sys
import tracemalloc

import hiredis
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import keyrail
from keyrail.protocol.packing import SHORT_ARGUMENT_LENGTH, pack_arguments, pack_short_command

short_arguments = st.text() | st.binary() | st.integers() | st.floats()
long_arguments = (st.text(min_size=1) | st.binary(min_size=1)).map(lambda word: word * 20_000)


@given(st.lists(short_arguments | long_arguments, min_size=1, max_size=6))
def test_pack_arguments_matches_hiredis(args):
    assert pack_arguments(args) == hiredis.pack_command(tuple(args))


@given(st.text(), st.none() | st.text() | st.binary())
@example("\U0001f600" * (SHORT_ARGUMENT_LENGTH - 1), "\U0001f600" * (SHORT_ARGUMENT_LENGTH - 1))
def test_pack_short_command_matches_hiredis(key, value):
    args = (b"SET", key) if value is None else (b"SET", key, value)
    assert pack_short_command(*args) == hiredis.pack_command(args)


def test_subclasses_and_memoryviews_are_packed_by_value():
    class Celsius(float):
        def __repr__(self):
            return "warm"

    color_enum = enum.Enum("Colour", {"RED": "red"}, type=str)
    views = memoryview(b"abcd")[::2], memoryview(array.array("H", [0x6161]))
    assert pack_arguments([Celsius(1.5), color_enum.RED, *views]) == pack_arguments(
        ["1.5", "red", "ac", "aa"]
    )


def exits_successfully(source):
    prelude = "import keyrail, signal\ndb = keyrail.connect('memory://')\n"
    return subprocess.run([sys.executable, "-c", prelude + source]).returncode == 0


def test_integer_over_digit_limit_raises_argument_error():
    assert exits_successfully(
        "try: db.set('key', 10 ** 5000)\n"
        "except keyrail.ArgumentError as error: assert error.outcome == 'not_run'\n"
        "else: raise AssertionError"
    )


def test_invalid_argument_of_long_command_raises_argument_error():
    with pytest.raises(keyrail.ArgumentError, match="cannot send range"):
        keyrail.connect("memory://").rpush("key", *["a"] * 2000, range(10**30))


def test_signal_exception_during_number_packing_propagates():
    assert exits_successfully(
        "numbers = [0.1] * 100_000\n"
        "signal.signal(signal.SIGALRM, signal.default_int_handler)\n"
        "for n in range(1, 10):\n"
        "    try:\n"
        "        with db.batch() as batch:\n"
        "            signal.setitimer(signal.ITIMER_REAL, n / 500)\n"
        "            while True: batch.rpush('key', *numbers)\n"
        "    except KeyboardInterrupt: pass"
    )


@pytest.mark.parametrize(
    ("size", "count", "limit_name"),
    [
        (8 << 20, 1, "max_value_bytes"),
        (1 << 20, 300, "max_command_bytes"),
        (4000, 70_000, "max_command_bytes"),
    ],
)
@pytest.mark.parametrize("string_type", [str, type("Markup", (str,), {})])
def test_oversized_command_is_rejected_before_it_is_copied(size, count, limit_name, string_type):
    db, values = keyrail.connect("memory://"), [string_type("x" * size)] * count
    tracemalloc.start()
    try:
        with pytest.raises(keyrail.PolicyError, match=limit_name):
            db.rpush("key", *values)
        assert tracemalloc.get_traced_memory()[1] < (1 << 20) + 100 * count
    finally:
        tracemalloc.stop()
