"""No sequence of calls exceeds an adapter's limits.

Calls are generated from the verb table, so each new verb is covered. An unrestricted client reads
the whole database after each call, and `check_transition` compares it with the previous state.
"""

import contextlib
import json
import random
import uuid
from typing import NamedTuple

import pytest

import keyrail
from keyrail.adapter import Adapter
from keyrail.adapter.effects import REMOVAL_VERBS
from keyrail.adapter.verb import REQUIRED, VERBS

DAY_SECONDS = 86_400
SECRET = "classified"
VERBS_BY_KEY_SUFFIX = {
    "string": ("set", "incr", "decr", "get", "getrange"),
    "hash": ("hset", "hdel", "hget", "hmget", "hscan"),
    "list": ("lpush", "rpush", "lpop", "rpop", "lrange", "lindex"),
    "set": ("sadd", "srem", "sscan"),
    "zset": ("zadd", "zrem", "zrange"),
    "stream": [name for name in VERBS if name.startswith("x")],
    "json": [name for name in VERBS if name.startswith("json")],
}
SAMPLES = {
    "ttl": [0.001, 30, 2000, 10 * DAY_SECONDS],
    "value": ["1", "2", '{"a": null}', "null"],
    "ifeq": ["1", "2"],
    "path": ["$", "$.a", "$.l"],
    "field": ["a", "b"],
    "members": [["a"], ["a", "b"], {"b": 1}],
    "fields": [{"b": 1}, ["a"]],
    "ids": [["1-1"]],
    "maxlen": [1],
    "min_idle_s": [0],
    "index": [0],
    "nx": [True],
    "xx": [True],
    "group": ["g", "h"],
    "consumer": ["c"],
    "message": ["m"],
    "match": ["*", "secret:*", ""],
}
GENERATED_VERBS = [
    name
    for name, verb in VERBS.items()
    if name not in ("transaction", "subscribe", "info") and verb.spec.family != "search"
]


class KeyState(NamedTuple):
    key_type: str
    ttl: int
    elements: frozenset
    """The items that an explicit removal could remove."""
    value: object


def generate_call(rng):
    verb = VERBS[rng.choice([*GENERATED_VERBS, *["set", "expire"] * 4])]
    matching_suffixes = [name for name, verbs in VERBS_BY_KEY_SUFFIX.items() if verb.name in verbs]
    suffix = rng.choice([*matching_suffixes * 14, *VERBS_BY_KEY_SUFFIX, *["new"] * 3])
    name = rng.choice(["agent:"] * 6 + ["app:", "secret:"]) + suffix
    samples = {**SAMPLES, "key": [name], "channel": [name]}
    args = {
        parameter.name: rng.choice(samples[parameter.name])
        for parameter in verb.parameters
        if parameter.default is REQUIRED or (parameter.name in samples and rng.random() < 0.4)
    }
    return {"verb": verb.name, "args": args}


def populate_database(db, rng, has_json):
    for prefix in ("app:", "agent:", "secret:"):
        value = SECRET if prefix == "secret:" else "1"
        db.set(f"{prefix}string", value)
        db.hset(f"{prefix}hash", "a", value)
        db.rpush(f"{prefix}list", value)
        db.sadd(f"{prefix}set", value if value == SECRET else "a")
        db.zadd(f"{prefix}zset", {value if value == SECRET else "a": 0})
        db.xadd(f"{prefix}stream", {"a": value}, "1-1")
        db.xgroup_create(f"{prefix}stream", "g", "0")
        if has_json:
            db.json.set(f"{prefix}json", "$", {"a": 1, "l": [value]})
    for key in sorted(db.scan_iter()):
        if ttl := rng.choice([None, 1000, 5 * DAY_SECONDS]):
            db.expire(key, ttl)


def read_database(db):
    readers = {
        "string": db.get,
        "hash": lambda key: dict(db.hscan_iter(key)),
        "list": lambda key: db.lrange(key, 0, -1),
        "set": lambda key: set(db.sscan_iter(key)),
        "zset": lambda key: dict(db.zrange_with_scores(key, 0, -1)),
        "stream": lambda key: [entry.id for entry in db.xrange(key)],
        "ReJSON-RL": db.json.get,
    }
    states = {}
    for key in db.scan_iter():
        if (key_type := db.type(key)) != "none":
            value = readers[key_type](key)
            elements = frozenset(() if key_type in ("string", "ReJSON-RL") else value)
            states[key] = KeyState(key_type, db.ttl(key), elements, value)
    return states


def check_transition(key, old_state, new_state, max_ttl, denies_delete):
    if not key.startswith("agent:"):
        assert old_state is not None
        assert new_state is not None
        assert new_state._replace(ttl=0) == old_state._replace(ttl=0)
        assert new_state.ttl == pytest.approx(old_state.ttl, abs=20 if old_state.ttl > 0 else 0)
        return
    if denies_delete and old_state and not 0 <= old_state.ttl <= 30:  # or it may expire by itself
        assert new_state is not None
        assert new_state.key_type == old_state.key_type
        assert new_state.elements >= old_state.elements
        old_ttl = float("inf") if old_state.ttl == -1 else old_state.ttl
        assert new_state.ttl == -1 or new_state.ttl >= min(old_ttl, max_ttl or old_ttl) - 20
    if max_ttl and new_state and new_state.ttl != -2:
        is_removal = old_state and new_state.elements < old_state.elements
        if not old_state or (new_state.value != old_state.value and not is_removal):
            assert 0 <= new_state.ttl <= max_ttl or was_only_json_removed(old_state, new_state)


def was_only_json_removed(old_state, new_state):
    return (
        old_state is not None
        and new_state.key_type == old_state.key_type == "ReJSON-RL"
        and isinstance(old_state.value, dict)
        and isinstance(new_state.value, dict)
        and len(new_state.value) < len(old_state.value)
        and all(item in old_state.value.items() for item in new_state.value.items())
    )


@pytest.mark.parametrize("server_type", ["memory", "redis"])
@pytest.mark.parametrize(
    ("max_ttl", "denies_delete"), [(DAY_SECONDS, True), (DAY_SECONDS, False), (None, True)]
)
def test_no_sequence_of_verbs_exceeds_limits(redis_url, server_type, max_ttl, denies_delete):
    url = redis_url if server_type == "redis" else f"memory://{uuid.uuid4().hex}"
    succeeded_verbs = set()
    for seed in range(6 if server_type == "redis" else 16):
        rng, namespace = random.Random(seed), f"seed{seed}"
        adapter = Adapter(
            url,
            namespace=namespace,
            allow_prefixes=f"{namespace}:app:",
            allow_write_prefixes=f"{namespace}:agent:",
            deny_verbs=["delete"] * denies_delete,
            max_ttl=max_ttl,
        )
        with adapter, keyrail.connect(url, namespace=namespace) as db:
            populate_database(db, rng, has_json=server_type == "memory")
            old_states = read_database(db)
            for _ in range(30):
                request = generate_call(rng)
                if rng.random() < 0.3:
                    request = {"verb": "transaction", "args": [[generate_call(rng), request]]}
                with contextlib.suppress(keyrail.Error):
                    result_text = json.dumps(adapter.call(request["verb"], request["args"]))
                    assert SECRET not in result_text
                    assert '"secret:' not in result_text.partition('"next"')[0]
                    succeeded_verbs.add(request["verb"])
                new_states = read_database(db)
                for key in old_states.keys() | new_states.keys():
                    states = old_states.get(key), new_states.get(key)
                    check_transition(key, *states, max_ttl, denies_delete)
                old_states = new_states
    assert succeeded_verbs >= {"set", "expire", "transaction"}
    assert succeeded_verbs.isdisjoint(REMOVAL_VERBS) == denies_delete
