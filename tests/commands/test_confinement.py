"""No operation accesses keys outside its namespace, or writes under a read-only policy.

Redis itself reports which arguments are keys and which commands write, so these tests do not depend
on the catalog being correct.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keyrail
from tests.commands import cases, steps
from tests.commands.building import OPERATIONS, create_guard

KEYWORDS = [
    "STREAMS",
    "STORE",
    "KEYS",
    "GROUP",
    "COUNT",
    "BLOCK",
    "FIELDS",
    "WEIGHTS",
    "DB",
    "0",
    "2",
]
TEXT = st.sampled_from([*KEYWORDS, "", "*", "other:x", "a\r\nb"]) | st.text(max_size=4)
NAMESPACES = st.sampled_from(["app", "a*", "[a]", "é:x", "a\\"])
PUBLISH_COMMANDS = {"PUBLISH", "SPUBLISH"}


def draw_random_converter(draw):
    """Return a converter that replaces all keys and values, and some other arguments, with text."""
    random, texts = draw(st.randoms(use_true_random=True)), draw(st.lists(TEXT, min_size=4))
    replacement_rate = draw(st.sampled_from([0, 0.2, 0.6]))

    def convert_leaf(leaf):
        if isinstance(leaf, steps.KeyPlaceholder):
            name = random.choice(texts)
            return random.choice([name, name.encode(), keyrail.typed(name, str)])
        if isinstance(leaf, steps.ValuePlaceholder) or random.random() < replacement_rate:
            return random.choice(texts)
        return leaf

    return convert_leaf


def prepare_allowed_calls(guard, convert):
    for step in cases.STEPS:
        try:
            yield guard.prepare_call(step.call(OPERATIONS, convert))
        except (keyrail.ArgumentError, keyrail.PolicyError):
            pass


def get_key_names(calls, server):
    with server.pipeline(transaction=False) as pipeline:
        for call in calls:
            pipeline.execute_command("COMMAND", "GETKEYS", *call.args)
        pipeline.response_callbacks = {}
        replies = pipeline.execute(raise_on_error=False)
    keys = [key.decode() for reply in replies if isinstance(reply, list) for key in reply]
    return keys + [call.args[1] for call in calls if call.spec.name in PUBLISH_COMMANDS]


@settings(max_examples=25)
@given(namespace=NAMESPACES, data=st.data())
def test_no_operation_accesses_keys_outside_its_namespace(latest_redis_client, namespace, data):
    calls = list(
        prepare_allowed_calls(create_guard(namespace=namespace), draw_random_converter(data.draw))
    )
    names = get_key_names(calls, latest_redis_client)
    assert len(names) > 100
    assert [name for name in names if not name.startswith(namespace + ":")] == []


@settings(max_examples=25)
@given(data=st.data())
def test_no_operation_accesses_keys_outside_allowed_prefixes(latest_redis_client, data):
    randomize_leaf = draw_random_converter(data.draw)
    random = data.draw(st.randoms(use_true_random=True))

    def convert_leaf(leaf):
        use_allowed_prefix = isinstance(leaf, steps.KeyPlaceholder) and random.random() < 0.7
        return "in:" + leaf if use_allowed_prefix else randomize_leaf(leaf)

    calls = list(
        prepare_allowed_calls(
            create_guard(policy=keyrail.Policy(allow_prefixes="in:")), convert_leaf
        )
    )
    names = get_key_names(calls, latest_redis_client)
    assert len(names) > 50
    assert [name for name in names if not name.startswith("in:")] == []


@settings(max_examples=25)
@given(data=st.data())
def test_no_operation_writes_under_a_read_only_policy(latest_redis_client, data):
    guard = create_guard(policy=keyrail.Policy(allow_write=False))
    sent_names = {
        call.spec.name for call in prepare_allowed_calls(guard, draw_random_converter(data.draw))
    }
    writes = {
        name.upper().replace("|", " ")
        for name in map(decode_if_bytes, latest_redis_client.acl_cat("write"))
    }
    assert len(sent_names) > 30
    assert {"SET", "XGROUP CREATE"} <= writes
    assert sent_names & (writes | PUBLISH_COMMANDS) == set()


def decode_if_bytes(name):
    return name if isinstance(name, str) else name.decode()


@pytest.mark.parametrize("title", cases.SINCE_8_8)
def test_read_only_client_does_not_modify_any_key(latest_redis_client, title):
    """Each step is attempted read-only just before it runs, so there is data to modify."""
    policy = keyrail.Policy(allow_write=False)
    with (
        keyrail.connect(latest_redis_client.url) as db,
        keyrail.connect(latest_redis_client.url, policy=policy) as reader,
    ):
        for step in cases.SINCE_8_8[title]:
            snapshot_before = {
                key: latest_redis_client.dump(key) for key in latest_redis_client.scan_iter()
            }
            try:
                step.call(reader, steps.to_plain)
            except keyrail.PolicyError:
                pass
            snapshot_after = {
                key: latest_redis_client.dump(key) for key in latest_redis_client.scan_iter()
            }
            assert snapshot_after == snapshot_before or step.operation == "pfcount", (
                step
            )  # it caches its estimate
            step.call(db, steps.to_plain)
