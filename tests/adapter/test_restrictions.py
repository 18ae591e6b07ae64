"""Write prefixes, denied verbs and `max_ttl`."""

import uuid
from datetime import timedelta

import pytest

import keyrail
from keyrail.adapter import Adapter, TransactionError
from keyrail.adapter.effects import expand_denied_verbs
from keyrail.adapter.retention import MAX_EXPIRING_WRITE_ARGUMENTS
from keyrail.adapter.verb import VERBS

DAY_SECONDS = 86_400


@pytest.fixture
def create_restricted_caller(create_caller, scratch):
    return lambda **options: create_caller(
        scratch.url, namespace=scratch.namespace, allow_write=True, **options
    )


def assert_refused(call, verb, *args, match=None):
    """Assert that the call is refused alone, and that a transaction with it runs no step."""
    steps = [{"verb": "incr", "args": [f"{{{args[0]}}}:steps"]}, {"verb": verb, "args": args}]
    for attempt in [(verb, *args), ("transaction", steps)]:
        with pytest.raises(keyrail.PolicyError, match=match) as refusal:
            call(*attempt)
        assert refusal.value.outcome == "not_run"
    assert call("type", f"{{{args[0]}}}:steps") == "none"


def test_write_prefixes_allow_writes_and_reads_only_under_them(
    create_caller, proxy, redis_py_client
):
    call = create_caller(proxy.url, allow_prefixes="app:", allow_write_prefixes="agent:")
    for attempt in [("set", "app:k", "x"), ("publish", "app:c", "x"), ("xack", "app:s", "g", "1")]:
        with pytest.raises(keyrail.PolicyError, match="outside allow_write_prefixes"):
            call(*attempt)
    assert proxy.accepted_count == 0
    redis_py_client.mset({"app:k": "1", "apt:k": "2", "secret": "3"})
    assert call("set", "agent:k", "v") == {"ok": True}
    assert (call("get", "app:k"), call("get", "agent:k")) == ("1", "v")
    assert sorted(call("scan")["keys"]) == ["agent:k", "app:k"]
    with pytest.raises(keyrail.PolicyError):
        call("get", "secret")


def test_write_prefixes_do_not_override_read_only_setting_or_client_policy():
    with keyrail.connect("memory://", policy=keyrail.Policy(allow_prefixes="app:")) as client:
        for adapter in (
            Adapter("memory://", allow_write=False, allow_write_prefixes="agent:"),
            Adapter(client, allow_write_prefixes="agent:"),
        ):
            with pytest.raises(keyrail.PolicyError):
                adapter.call("set", ["agent:k", "v"])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"allow_write_prefixes": []}, "one or more"),
        ({"allow_write_prefixes": ["a:", " "]}, "empty prefix"),
        ({"allow_write_prefixes": "agent:", "namespace": "team"}, "start with the namespace"),
        ({"allow_prefixes": "app:", "namespace": "team"}, "start with the namespace"),
        (
            {"allow_prefixes": "app:", "allow_write_prefixes": "team:agent:", "namespace": "team"},
            "matches allow_prefixes",
        ),
        ({"deny_verbs": ["del"]}, "deny_verbs: unknown verb; valid verbs are decr, delete"),
        ({"max_ttl": 0}, "max_ttl must be finite and more than 0"),
        ({"max_ttl": "1d"}, "max_ttl must be seconds"),
        ({"audit_keys": True}, "together with audit_log"),
        ({"audit_log": "/"}, "cannot open /"),
    ],
)
def test_invalid_limit_raises_config_error(options, expected_message):
    with pytest.raises(keyrail.ConfigError, match=expected_message):
        Adapter("memory://", **options)


@pytest.mark.parametrize(
    ("denied_verb", "other_refused_verbs"),
    [
        ("delete", "hdel json_delete lpop rpop srem zrem"),
        (" LPOP", "rpop delete"),
        ("hdel", "delete"),
        ("get", "getrange incr decr"),
        ("hget", "hmget hscan search vector_search"),
        ("xrange", "xrevrange xread xreadgroup xautoclaim"),
        ("incr", "decr"),
        ("publish", ""),
    ],
)
def test_denied_verb_closes_verbs_with_same_effect(proxy, denied_verb, other_refused_verbs):
    adapter = Adapter(proxy.url, allow_write=True, deny_verbs=denied_verb)
    refused_verbs = {denied_verb.strip().lower(), *other_refused_verbs.split()}
    assert VERBS.keys() - adapter.verbs == refused_verbs
    for verb in refused_verbs:
        for attempt in [(verb.upper(), []), (verb, []), ("transaction", [[{"verb": verb}]])]:
            with pytest.raises(keyrail.PolicyError, match="deny_verbs forbids"):
                adapter.call(*attempt)
    assert proxy.accepted_count == 0


def test_effects_name_only_registered_verbs():
    assert expand_denied_verbs(VERBS).keys() == VERBS.keys()


@pytest.mark.integration
def test_denied_deletion_is_not_possible_through_ttl_overwrite_or_trim(
    create_restricted_caller, scratch
):
    call, db = create_restricted_caller(deny_verbs=["delete"]), scratch.db
    db.set("permanent", "v")
    db.set("expiring", "v", 1000)
    db.hset("hash", "f", "v")
    for key in ("permanent", "expiring"):
        assert_refused(call, "expire", key, 0.001, match="expire sooner")
        assert_refused(call, "set", key, "x", 0.001, match="expire sooner")
        assert_refused(call, "set", key, "x", 500, False, False, "v", match="expire sooner")
    assert_refused(call, "set", "hash", "x", match="not a string")
    assert_refused(call, "xadd", "stream", {"a": 1}, 1, match="maxlen")
    assert_refused(call, "json_merge", "document", "$", {"a": {"b": None}}, match="null")
    assert (db.get("permanent"), db.ttl("permanent"), db.hget("hash", "f")) == ("v", -1, "v")
    assert (db.get("expiring"), db.ttl("expiring") > 900) == ("v", True)


@pytest.mark.integration
def test_writes_that_delete_nothing_succeed_when_deletion_is_denied(create_restricted_caller):
    call = create_restricted_caller(deny_verbs=["delete"])
    results = [
        call("set", key="k", value="a", xx=True),
        call("expire", "k", 100),
        call("set", "k", "a", 100),
        call("set", key="k", value="b", ttl=1, nx=True),
        call("set", key="k", value="b", ttl=1, ifeq="other"),
        call("set", key="k", value="b", ttl=200, ifeq="a"),
        call("expire", "k", 300),
    ]
    assert [result["ok"] for result in results] == [False, False, True, False, False, True, True]
    assert (call("get", "k"), 200 < call("ttl", "k") <= 300) == ("b", True)
    assert (call("set", "k", "c"), call("ttl", "k")) == ({"ok": True}, -1)


def test_step_cannot_shorten_ttl_of_key_that_same_transaction_created():
    adapter = Adapter(f"memory://{uuid.uuid4().hex}", allow_write=True, deny_verbs="delete")
    steps = [{"verb": "rpush", "args": ["k", "v"]}, {"verb": "expire", "args": ["k", 0.001]}]
    with pytest.raises(TransactionError) as exc_info:
        adapter.call("transaction", [steps])
    assert exc_info.value.steps[1]["error"]["code"] == "REFUSED"
    assert adapter.call("ttl", ["k"]) == -1


def test_denied_expire_allows_ttl_only_on_new_key(create_caller):
    call = create_caller(f"memory://{uuid.uuid4().hex}", allow_write=True, deny_verbs="expire")
    assert call("set", "lock", "token", 30, True) == {"ok": True}
    assert_refused(call, "set", "lock", "token", 1, match="effect of expire")


@pytest.mark.integration
def test_max_ttl_applies_to_every_written_key(create_restricted_caller, scratch):
    call = create_restricted_caller(max_ttl=timedelta(days=1))
    writes = [
        ("set", "v"),
        ("incr", 2**60 + 1),
        ("decr",),
        ("hset", {"a": 1, "b": b"\xff"}),
        ("lpush", "v"),
        ("rpush", "v"),
        ("sadd", ["a", "b"]),
        ("zadd", {"a": 1.5, "b": "-inf"}),
        ("xgroup_create", "g"),
        ("xadd", {"a": 1}),
    ]
    results = [call(verb, verb, *args) for verb, *args in writes]
    steps = [{"verb": verb, "args": [f"{{t}}{verb}", *args]} for verb, *args in writes]
    step_results = call("transaction", steps)["results"]
    assert step_results[:-1] == [True, 2**60 + 1, -1, 2, 1, 1, 2, 2, True]
    assert results[:4] == [{"ok": True}, 2**60 + 1, -1, {"updated": 2}]
    ttls = [scratch.db.ttl(key) for key in scratch.db.scan_iter()]
    assert len(ttls) == 2 * len(writes)
    assert all(DAY_SECONDS - 600 < ttl <= DAY_SECONDS for ttl in ttls)
    assert_refused(call, "set", "k", "v", DAY_SECONDS + 1, match=r"exceeds max_ttl \(86400 s\)")
    assert_refused(call, "expire", "set", DAY_SECONDS + 0.5, match="exceeds max_ttl")


@pytest.mark.integration
def test_max_ttl_keeps_shorter_ttl_and_ignores_writes_that_store_nothing(
    create_restricted_caller, scratch
):
    call, db = create_restricted_caller(max_ttl=DAY_SECONDS), scratch.db
    db.set("short", 1, 100)
    db.set("long", 1, 9 * DAY_SECONDS)
    db.set("text", "v")
    db.rpush("list", "a", "b")
    db.xgroup_create("stream", "g", mkstream=True)
    assert [call("incr", "short"), call("incr", "long"), call("lpop", "list")] == [2, 2, "a"]
    assert call("set", key="text", value="x", nx=True) == {"ok": False}
    assert call("set", key="text", value="x", ifeq="other") == {"ok": False}
    assert call("xgroup_create", "stream", "other") == {"ok": True}
    for attempt, code in [
        (("rpush", "text", "x"), "WRONGTYPE"),
        (("incr", "text"), "ERR"),
        (("xgroup_create", "stream", "g"), "BUSYGROUP"),
    ]:
        with pytest.raises(keyrail.ServerError) as exc_info:
            call(*attempt)
        assert (exc_info.value.code, exc_info.value.outcome) == (code, "ran")
    assert (db.ttl("short") <= 100, db.ttl("long") <= DAY_SECONDS) == (True, True)
    assert [db.ttl(key) for key in ("text", "list", "stream")] == [-1] * 3


def test_write_under_max_ttl_has_bounded_argument_count(url):
    members = list(range(MAX_EXPIRING_WRITE_ARGUMENTS))
    with Adapter(url, allow_write=True, max_ttl=60) as adapter:
        assert adapter.call("sadd", ["s", members]) == {"added": len(members)}
        with pytest.raises(keyrail.PolicyError, match="at most 7,000"):
            adapter.call("sadd", ["s", [*members, "x"]])


def test_json_write_under_max_ttl_is_unsupported_on_server_without_json(redis_url):
    with (
        Adapter(redis_url, allow_write=True, max_ttl=60) as adapter,
        pytest.raises(keyrail.UnsupportedError, match="needs JSON"),
    ):
        adapter.call("json_set", ["document", "$", "1"])


def test_command_line_flags_set_every_limit(cli, real_redis, redis_py_client):
    def call(*args):
        flags = "--namespace team --redis-allow-prefix team:app: --deny-verb delete --max-ttl 60"
        flags += f" --redis-allow-write-prefix team:agent: --redis-url {real_redis.url}"
        return cli("call", *args, *flags.split())

    assert call("rpush", "agent:log", "x").json == 1
    assert 0 < redis_py_client.ttl("team:agent:log") <= 60
    for args, flag in [
        (("set", "app:k", "v"), "--redis-allow-write-prefix"),
        (("get", "other"), "--redis-allow-prefix"),
        (("lpop", "agent:log"), "--deny-verb"),
        (("expire", "agent:log", "61"), "--max-ttl"),
    ]:
        result = call(*args)
        assert (result.status, f" {flag}" in result.stderr) == (3, True)
