"""Error texts of servers outside the test matrix, and texts that no server sends yet."""

import pytest

import keyrail
from keyrail.transport.error_replies import classify_error

DRAGONFLY = [
    ("LOADING Dragonfly is loading the dataset in memory", "not_run"),
    ("NOPERM app has no ACL permissions", "not_run"),
    ("ERR unknown command `HGETDEL`", "not_run"),
    ("ERR Out of memory", "ran"),
]
GARNET = [
    ("ERR unknown command", "not_run"),
    ("ERR This instance has Lua scripting support disabled", "not_run"),
    ("CROSSSLOT Keys in request do not hash to the same slot", "not_run"),
    ("WRONGPASS Invalid password", "not_run"),
]
PROXIES = [
    ("no upstream host", "unknown"),
    ("upstream protocol error", "unknown"),
    ("finished with 2 error(s)", "unknown"),
    ("ERR server connection close", "unknown"),
    ("ERR Connection timed out", "unknown"),
]


@pytest.mark.parametrize(("text", "expected"), [*DRAGONFLY, *GARNET, *PROXIES])
def test_error_text_of_other_servers_is_classified(text, expected):
    assert classify_error(text).outcome == expected


def replace_next_reply(proxy, text):
    replacements = iter([f"-{text}\r\n".encode()])
    proxy.on_reply = lambda data: next(replacements, data)


@pytest.mark.parametrize(
    "text",
    [
        "LOADING please wait",
        "READONLY this node is a replica",
        "OOM no memory is left",
        "MOVED elsewhere",
        "the backend did not reply",
    ],
)
def test_unrecognized_wording_is_unknown_and_the_write_is_not_resent(
    connect, proxy, redis_py_client, text
):
    db = connect(proxy.url)
    db.ping()
    replace_next_reply(proxy, text)
    assert pytest.raises(keyrail.ServerError, db.incr, "counter").value.outcome == "unknown"
    assert redis_py_client.get("counter") == "1"


@pytest.mark.parametrize("text", ["LOADING please wait", "no upstream host"])
def test_read_is_retried_after_a_transient_error(connect, proxy, text):
    db = connect(proxy.url)
    db.set("key", "value")
    replace_next_reply(proxy, text)
    assert db.get("key") == "value"


@pytest.mark.parametrize("shebang", ["", "#!lua\n"])
@pytest.mark.parametrize(
    "text",
    [
        "READONLY You can't write against a read only replica. (in user_script, line 1)",
        "LOADING Redis is loading the dataset in memory at user_script:1",
        "NOPERM No permissions to access a key",
    ],
)
def test_script_is_not_resent_if_a_server_changes_the_error_suffix(
    connect, proxy, redis_py_client, shebang, text
):
    db, source = connect(proxy.url), f"{shebang}return redis.call('INCR', KEYS[1])"
    db.eval(source, 1, "counter")
    replace_next_reply(proxy, text)
    error = pytest.raises(keyrail.ServerError, db.eval, source, 1, "counter").value
    assert error.outcome != "not_run"
    assert redis_py_client.get("counter") == "2"


@pytest.mark.parametrize(
    ("ending", "expected_command"),
    [
        ("return redis.error_reply('ERR bad job: ' .. ARGV[1])", "EVALSHA"),
        ("local ok, err = pcall(error) return {err = 'BUSY try later'}", "EVALSHA"),
        ("return redis.error_reply('NOSCRIPT No matching script.')", "EVAL"),
        ("return redis.error_reply(ARGV[1])", "EVAL"),
        ("return redis.error_reply('NO' .. 'SCRIPT No matching script.')", "EVAL"),
        ("return {err = ARGV[1]}", "EVAL"),
        ("local reply = {} reply['err'] = ARGV[1] return reply", "EVAL"),
    ],
)
def test_script_that_could_return_noscript_is_sent_with_eval(
    connect, proxy, redis_py_client, ending, expected_command
):
    db, source = connect(proxy.url), f"redis.call('INCR', KEYS[1]) {ending}"
    with pytest.raises(keyrail.ServerError) as error_info:
        db.eval(source, 1, "counter", "NOSCRIPT No matching script. Please use EVAL.")
    assert (error_info.value.outcome, redis_py_client.get("counter")) == ("ran", "1")
    assert (b"EVALSHA" in proxy.requests) == (expected_command == "EVALSHA")


def test_script_is_sent_with_eval_after_any_noscript_message(connect, proxy, redis_py_client):
    redis_py_client.script_flush()
    proxy.on_reply = lambda data: data.replace(b"No matching script", b"Unknown checksum")
    assert connect(proxy.url).eval("return redis.pcall('INCR', KEYS[1])", 1, "counter") == 1
