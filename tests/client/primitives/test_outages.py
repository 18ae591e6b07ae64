import pytest

from keyrail.client.primitives.outages import is_outage
from keyrail.transport.error_replies import classify_error


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("LOADING Redis is loading the dataset in memory", True),
        ("NOSCRIPT No matching script. Please use EVAL.", True),
        ("MOVED 1 127.0.0.1:1", True),
        ("upstream failure", True),
        ("ERR max number of clients reached", True),
        (
            "READONLY You can't write against a read only replica. script: 1, on @user_script:1.",
            True,
        ),
        ("ERR Error running script (call to f_1): @user_script:1: -OOM command not allowed", True),
        ("ERR Error running script (call to f_1): @user_script:1: WRONGTYPE Operation", False),
        ("WRONGTYPE Operation against a key holding the wrong kind of value", False),
        ("NOPERM User app has no permissions to run the 'evalsha' command", False),
    ],
)
def test_only_replies_about_the_state_of_the_server_are_outages(reply, expected):
    assert is_outage(classify_error(reply).to_exception("EVALSHA", "")) is expected
