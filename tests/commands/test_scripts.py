import uuid

import pytest

import keyrail
from keyrail import Script

READ = Script("return tonumber(redis.call('GET', KEYS[1]))", int)


def test_source_is_sent_only_after_noscript(connect, proxy, redis_py_client):
    db = connect(proxy.url, namespace="app")
    db.set("n", 7)
    redis_py_client.script_flush()
    assert [db.evalsha(READ, ["n"]) for _ in range(3)] == [7, 7, 7]
    assert proxy.requests.count(b"\r\nEVALSHA\r\n") == 3
    assert proxy.requests.count(b"tonumber") == 1


@pytest.mark.parametrize("mode", ["batch", "transaction"])
def test_uncached_script_runs_in_order_within_a_batch(db, mode):
    script = Script(f"return tonumber(redis.call('GET', KEYS[1])) -- {uuid.uuid4()}", int)
    with getattr(db, mode)() as batch:
        results = [batch.incr("n"), batch.evalsha(script, ["n"]), batch.incr("n")]
    assert [pending_result.result() for pending_result in results] == [1, 1, 2]


@pytest.mark.parametrize(
    ("lua", "returns", "expected"),
    [
        ("{1, 'a'}", tuple[int, str], (1, "a")),
        ("{'a', 'b'}", list[str], ["a", "b"]),
        ("'\\255'", bytes, b"\xff"),
        ("{'\\255', 'a'}", tuple[bytes, str], (b"\xff", "a")),
        ("'1.5'", float, 1.5),
        ("false", bool, False),
        ("nil", str | None, None),
    ],
)
def test_script_result_has_declared_type(db, lua, returns, expected):
    result = db.evalsha(Script(f"return {lua}", returns))
    assert (result, type(result)) == (expected, type(expected))


def test_result_of_wrong_type_has_outcome_ran(db):
    with pytest.raises(keyrail.DecodeError) as caught:
        db.evalsha(Script("return 'many'", int))
    assert caught.value.outcome == "ran"


@pytest.mark.parametrize("text", ["BUSY try later", "NOSCRIPT", "TRYAGAIN soon", "LOADING"])
def test_a_script_that_fails_after_writing_is_not_run_again(db, text):
    with pytest.raises(keyrail.ServerError) as caught:
        db.eval(f"redis.call('INCR', KEYS[1]) return redis.error_reply('{text}')", 1, "n")
    assert (caught.value.outcome, db.get("n")) == ("ran", "1")


def test_read_only_policy_is_enforced_inside_scripts(connect, url):
    connect(url).set("n", 7)
    reader = connect(url, policy=keyrail.Policy(allow_write=False))
    assert reader.evalsha(READ, ["n"]) == 7
    with pytest.raises(keyrail.ServerError):
        reader.eval("return redis.call('DEL', KEYS[1])", 1, "n")
    assert reader.get("n") == "7"
