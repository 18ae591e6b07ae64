"""An exception from a signal handler is not mistaken for an error in the reply."""

import signal
import sys
from contextlib import contextmanager
from functools import partial
from itertools import count

import pytest

import keyrail
from keyrail.serialization.codecs import Codec

PARSER_FILES = (
    "protocol/reader.py",
    "protocol/long_replies.py",
    "serialization/codecs.py",
    "commands/base/replies.py",
)


@contextmanager
def raise_signal_at(handle_signal, call_index, files=PARSER_FILES):
    """Raise SIGUSR1 on entry to function call number `call_index` within `files`."""
    entries, sent_signals = count(), []

    def trace_call(frame, event, _):
        if (
            event == "call"
            and frame.f_code.co_filename.endswith(files)
            and next(entries) == call_index
        ):
            sent_signals.append(frame.f_code.co_name)
            signal.raise_signal(signal.SIGUSR1)

    previous_handler = signal.signal(signal.SIGUSR1, handle_signal)
    sys.setprofile(trace_call)
    try:
        yield sent_signals
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, previous_handler)


@pytest.mark.parametrize("base", [Exception, ValueError, KeyError, TimeoutError])
@pytest.mark.parametrize("size", [2, 300])
def test_signal_exception_propagates_from_any_parser_function(
    real_redis, redis_py_client, base, size
):
    class TimeLimit(base):
        pass

    def raise_with_named_args(error_class, signum, frame):
        raise error_class

    def raise_with_varargs(*_):
        raise TimeLimit

    key, members = keyrail.Key("z", int)(), [(n, float(n)) for n in range(size)]
    with keyrail.connect(real_redis.url) as db:
        db.zadd(key, members)
        for call_index in range(25):
            assert db.zrange_with_scores(key, 0, -1) == members
            was_raised = False
            with raise_signal_at(
                raise_with_varargs if call_index % 2 else partial(raise_with_named_args, TimeLimit),
                call_index,
            ) as sent_signals:
                try:
                    db.zrange_with_scores(key, 0, -1)
                except TimeLimit:
                    was_raised = True
            assert was_raised == bool(sent_signals), sent_signals
            assert sent_signals or call_index > 3


@pytest.mark.parametrize("key", ["k", "\udcff"])
def test_signal_exception_is_not_converted_to_argument_error(key):
    def handle_signal(*_):
        raise ValueError("time limit")

    with keyrail.connect("memory://") as db:
        db.ping()
        for call_index in count():
            with raise_signal_at(handle_signal, call_index, "protocol/packing.py") as sent_signals:
                try:
                    db.set(key, 1.5, ttl=60)
                except ValueError as error:
                    sent_signals.append(str(error))
            if not sent_signals:
                break
            assert sent_signals[1:] == ["time limit"]
    assert call_index


def test_codec_exception_is_converted_to_decode_error():
    def decode_with_error(raw, missing=None):
        return next(1 // 0 for _ in raw)

    with keyrail.connect("memory://") as db:
        key = keyrail.Key("k", Codec(str, decode_with_error))()
        db.set(key, "secret")
        with pytest.raises(keyrail.DecodeError, match="ZeroDivisionError"):
            db.get(key)
