import dataclasses
import logging
import pickle
import subprocess
import sys

import pytest

import keyrail
from harness.calling import wait_until
from keyrail import Policy, Script
from keyrail.client.policy import guard, permits

MIB = 2**20
RETURN_ONE_SCRIPT = Script("return 1", int)


def create_permit(*operations, **limits):
    return keyrail.permit(*operations, reason="a test", ttl=600, **limits)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda db: db.hgetall("k"), "HGETALL"),
        (lambda db: db.lrange("k", 0, -1), "LRANGE"),
        (lambda db: db.blpop("k", 0.01), "BLPOP"),
        (lambda db: db.subscribe("news").__enter__().close(), "SUBSCRIBE"),
        (lambda db: db.transaction(watch="k").__enter__().__exit__(None, None), "WATCH"),
        (lambda db: db.admin.info(), "INFO"),
    ],
)
def test_strict_policy_requires_a_permit_for_risk_above_r1(connect, proxy, call, name):
    strict_db = connect(proxy.url, policy=Policy(strict=True))
    with pytest.raises(keyrail.PolicyError, match=rf'Policy.strict.*permit\("{name}"'):
        call(strict_db)
    with pytest.raises(keyrail.PolicyError):
        call(strict_db.with_permit(create_permit("HVALS")))
    assert proxy.accepted_count == 0
    call(strict_db.with_permit(create_permit(name.lower())))
    call(connect(proxy.url))
    with pytest.raises(keyrail.PolicyError):
        call(strict_db)


@pytest.mark.parametrize("policy", [Policy(strict=True), Policy(allow_prefixes="app:")])
def test_user_scripts_require_a_permit_and_internal_scripts_do_not(connect, url, policy):
    db = connect(url, namespace="app", policy=policy)
    with db.lock("job"), db.transaction() as transaction:
        transaction.incr("n")
    for client, script in [
        (db, RETURN_ONE_SCRIPT),
        (db.with_permit(create_permit(RETURN_ONE_SCRIPT)), Script("return 2")),
    ]:
        with pytest.raises(keyrail.PolicyError, match="permit"):
            client.evalsha(script)
    with pytest.raises(keyrail.PolicyError, match="permit"):
        db.with_permit(create_permit("EVAL")).fcall(keyrail.Function("f"))
    assert db.with_permit(create_permit(RETURN_ONE_SCRIPT)).evalsha(RETURN_ONE_SCRIPT) == 1
    assert db.with_permit(create_permit("EVAL")).eval("return 2", 0) == 2


@pytest.mark.parametrize(
    ("policy", "call"),
    [
        (Policy(allow_write=False), lambda db: db.set("a:k", "v")),
        (Policy(allow_write=False), lambda db: db.raw("SORT", "a:k", "STORE", "a:to")),
        (Policy(allow_write=False), lambda db: db.admin.function_load("")),
        (Policy(allow_prefixes="a:"), lambda db: db.raw("SMEMBERS", "b:k")),
        (Policy(allow_prefixes="a:"), lambda db: db.raw("SORT", "a:k", "STORE", "b:k")),
        (Policy(allow_prefixes="a:"), lambda db: db.evalsha(RETURN_ONE_SCRIPT, ["b:k"])),
    ],
)
def test_permit_does_not_override_allow_write_or_allow_prefixes(connect, proxy, policy, call):
    broad_permit = create_permit("SET", "SORT", "SMEMBERS", "EVAL", "FUNCTION LOAD")
    with pytest.raises(keyrail.PolicyError, match=r"Policy\.allow_"):
        call(connect(proxy.url, policy=policy).with_permit(broad_permit))
    assert proxy.accepted_count == 0


@pytest.mark.parametrize(
    ("operations", "arguments", "message"),
    [
        (["FLUSHALL"], {}, "does not offer"),
        (["CONFIG SET"], {}, "does not offer"),
        (["SMEMBER"], {}, "command names"),
        ([], {}, "at least one operation or limit"),
        (["SORT"], {"reason": " "}, "reason"),
        (["SORT"], {"ttl": None}, "ttl"),
        (["SORT"], {"ttl": float("inf")}, "ttl"),
        ([], {"allow_write": True}, "unknown limit"),
        ([], {"allow_prefixes": None}, "unknown limit"),
        ([], {"max_reply_bytes": 0}, "max_reply_bytes"),
    ],
)
def test_invalid_permit_arguments_are_rejected(operations, arguments, message):
    with pytest.raises(keyrail.Error, match=message):
        keyrail.permit(*operations, **{"reason": "why", "ttl": 1} | arguments)


@pytest.mark.parametrize(
    "change",
    [
        {"operations": ("SORT",)},
        {"budgets": (("allow_write", True),)},
        {"reason": "another"},
        {"expires_at": 2e10},
        {"signature": b""},
        {"signature": None},
    ],
)
def test_altered_permit_is_rejected(change):
    with pytest.raises(keyrail.PolicyError, match="altered"):
        keyrail.connect("memory://").with_permit(
            dataclasses.replace(create_permit("DUMP"), **change)
        )


def test_permit_from_another_process_is_rejected():
    program = (
        "import keyrail, pickle, sys\n"
        "sys.stdout.buffer.write(pickle.dumps(keyrail.permit('DUMP', reason='r', ttl=600)))"
    )
    foreign_permit = pickle.loads(subprocess.check_output([sys.executable, "-c", program]))
    with pytest.raises(keyrail.PolicyError, match="not issued by this process"):
        keyrail.connect("memory://").with_permit(foreign_permit)


def test_client_refuses_commands_after_its_permit_expires(db, monkeypatch):
    issued_permit = create_permit("SMEMBERS")
    view = db.with_permit(issued_permit)
    longer_view = view.with_permit(keyrail.permit("DUMP", reason="a test", ttl=6000))
    assert view.raw("SMEMBERS", "k") == longer_view.raw("SMEMBERS", "k") == []
    for module in (guard, permits):
        monkeypatch.setattr(module, "time", lambda: issued_permit.expires_at)
    for client in (view, longer_view):
        with pytest.raises(keyrail.PolicyError, match="expired"):
            client.raw("SMEMBERS", "k")
    with pytest.raises(keyrail.PolicyError, match="expired"):
        db.with_permit(issued_permit)
    assert db.incr("n") == 1


def test_permit_raises_limits_only_for_its_client_and_never_lowers_them(connect, url):
    db = connect(url, policy=Policy(max_reply_bytes=MIB, max_batch_commands=1))
    large_view = db.with_permit(
        create_permit(max_value_bytes=2 * MIB, max_reply_bytes=3 * MIB),
        create_permit(max_value_bytes=1, max_batch_commands=2),
    )
    with large_view.batch() as batch:
        batch.set("k", "x" * 2 * MIB)
        value = batch.get("k")
    assert len(value.result()) == 2 * MIB
    with pytest.raises(keyrail.ReplyTooLarge):
        db.get("k")
    with pytest.raises(keyrail.PolicyError):
        db.set("k", "x" * 2 * MIB)
    with pytest.raises(keyrail.PolicyError):
        large_view.set("k", "x" * (2 * MIB + 1))


def test_view_shares_connections_unless_reply_limit_differs_and_closes_with_parent(connect, proxy):
    db = connect(proxy.url)
    large_reply_permit = create_permit(max_reply_bytes=64 * MIB)
    with db.with_permit(create_permit("DUMP")) as shared_view:
        separate_view = shared_view.with_permit(large_reply_permit)
        assert shared_view.ping()
    assert (db.ping(), proxy.accepted_count) == (True, 1)
    assert (separate_view.ping(), proxy.accepted_count) == (True, 2)
    db.close()
    wait_until(lambda: proxy.open_connections == 0)
    for client in (shared_view, separate_view, db.with_permit(large_reply_permit)):
        with pytest.raises(keyrail.ClosedError):
            client.ping()


def test_view_keeps_its_parent_client_alive(url):
    assert keyrail.connect(url).with_permit(create_permit("SMEMBERS")).raw("SMEMBERS", "k") == []


def test_permit_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "keyrail.permits"):
        keyrail.permit("sort", reason="nightly export", ttl=60, max_reply_bytes=99)
    assert caplog.messages == ["SORT, max_reply_bytes=99 for 60 s: nightly export"]
